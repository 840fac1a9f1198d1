"""The device arrives late in a process, and leaves the code round it alone."""

import importlib
import tempfile

import peft
import pytest
import torch
import transformers as hf
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import DataLoader

import ktir


def gradient(_=None):
    x = torch.ones(2, requires_grad=True)
    return torch.autograd.grad((x * 3).sum(), x)[0]


encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
rows, padding = torch.randn(2, 4, 8), torch.tensor([[0, 0, 1, 1], [0, 0, 0, 0]]).bool()
encode = torch.no_grad()(lambda: encoder(rows, src_key_padding_mask=padding))
before = encode(), gradient()
importlib.import_module("ktir.spyre")
assert torch.equal(encode(), before[0])


def from_a_worker(function):
    return next(iter(DataLoader([0], num_workers=1, collate_fn=function, timeout=60)))


x = torch.ones(4, 8).to("spyre").requires_grad_()
(x * 2).sum().backward()
assert torch.equal(x.grad.cpu(), torch.full((4, 8), 2.0))
assert torch.equal(from_a_worker(gradient), before[1])
moved = from_a_worker(lambda _: rows.to("spyre")[1] + 1)
assert moved.device.type == "spyre" and torch.equal(moved.cpu(), rows[1] + 1)
shared = torch.zeros(4).to("spyre").share_memory_()
from_a_worker(lambda _: shared.add_(1).tolist())
assert shared.tolist() == [1] * 4


def fail(*_):
    raise KeyError("from a hook")


for attach in (
    lambda y: x.register_hook(fail),
    lambda y: x.register_post_accumulate_grad_hook(fail),
    lambda y: y.grad_fn.register_hook(fail),
    lambda y: y.grad_fn.register_prehook(fail),
):
    with attach(y := x * 2), pytest.raises(KeyError, match="from a hook"):
        y.sum().backward()

held = torch.accelerator.memory_allocated()
torch.accelerator.reset_peak_memory_stats()
with ktir.profile() as profile:
    y = torch.ones(64, 64).to("spyre")
    total = (y @ y + y).sum().item()
figures = profile.to_dict()
assert (total, figures["uploaded_bytes"], figures["downloaded_bytes"]) == (65 * 4096, 16384, 4)
assert figures["calls"] == 3 and figures["copy_us"] > 0
assert torch.spyre.max_memory_allocated() >= held + 3 * 16384 - 128
del y
assert torch.spyre.memory_allocated() <= held
free, capacity = torch.accelerator.get_memory_info()
assert (capacity - free, capacity) == (torch.spyre.memory_allocated(), ktir.Target().ddr_bytes)
with pytest.raises(torch.OutOfMemoryError, match="spyre is out of memory"):
    torch.empty(capacity, device="spyre")
torch.accelerator.synchronize()

sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes))
with tempfile.TemporaryDirectory() as folder:
    save_file({"rows": rows.to("spyre")}, path := f"{folder}/rows.safetensors")
    with safe_open(path, "pt", device="spyre:0") as file:
        parts = file.get_slice("rows")[1], load_file(path, "spyre")["rows"][1]
    assert all(part.is_spyre and torch.equal(part.cpu(), rows[1]) for part in parts)
    model.save_pretrained(f"{folder}/base")
    tuned = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False))
    tuned.save_pretrained(f"{folder}/adapter")
    for device_map, expected in (None, "cpu"), ("spyre", "spyre"), ("auto", "spyre"):
        base = hf.LlamaForCausalLM.from_pretrained(f"{folder}/base", device_map=device_map)
        loaded = peft.PeftModel.from_pretrained(base, f"{folder}/adapter")
        for ours, saved in zip(loaded.parameters(), tuned.parameters(), strict=True):
            assert ours.device.type == expected and torch.equal(ours.cpu(), saved)
