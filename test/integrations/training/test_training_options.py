"""Accumulation, lengths that vary, several cards and checkpoints, each against PyTorch's loop."""

import copy
import os
import socket
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn, optim
from torch.export import Dim
from torch.utils.checkpoint import checkpoint

import ktir
from helpers.decoders import decoder
from helpers.training import Classifier, adamw, curve, eager
from ktir.frontend.varying import bucket

LENGTH = Dim("length", max=128)


def sgd(model):
    return optim.SGD(model.parameters(), 0.2)


def assert_follows(model, batches, make=sgd, tolerance=1e-4, **options):
    """Gives the step, and how many plans it compiled."""
    twin = copy.deepcopy(model)
    step = ktir.compile_training(model, make(model), **{"strict": True} | options)
    with ktir.profile() as profile:
        ours = curve(step, batches)
    own = eager(twin, make(twin), options.get("max_grad_norm"), options.get("accumulate", 1))
    torch.testing.assert_close(ours, curve(own, batches), atol=tolerance, rtol=0)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=tolerance, rtol=0)
    return step, profile.to_dict()["compilations"]


def padded(length):
    mask = torch.arange(length) < torch.randint(length // 2, length + 1, (4, 1))
    return torch.randint(1, 9, (4, length)) * mask, mask.long()


def bert():
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
    config = hf.BertConfig(vocab_size=9, num_hidden_layers=1, max_position_embeddings=128, **sizes)
    return hf.BertForSequenceClassification(config), lambda ids: ids[:, 0] % 2


def lora():
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    model = decoder("llama", num_hidden_layers=1, use_cache=False).float()
    return peft.get_peft_model(model, config).train(), lambda ids: ids.where(ids > 0, -100)


@pytest.mark.slow
@pytest.mark.parametrize("option", ["accumulate", "replicas", "cards"])
@pytest.mark.parametrize("case", [bert, lora])
def test_fifty_steps_on_mixed_lengths(case, option):
    torch.manual_seed(0)
    model, labels = case()
    lengths = [70 + n if n % 10 == 9 else int(torch.randint(6, 64, ())) for n in range(50)]
    batches = [
        {"input_ids": ids, "attention_mask": mask, "labels": labels(ids)}
        for ids, mask in map(padded, lengths)
    ]
    varying = {name: {1: LENGTH} for name, x in batches[0].items() if x.ndim == 2}
    twin = copy.deepcopy(model)
    step = ktir.compile_training(
        model, adamw(model), dynamic_shapes=varying, strict=True, **{option: 2}
    )
    with ktir.profile() as profile:
        ours = curve(step, batches)
    theirs = curve(eager(twin, adamw(twin), accumulate=1 + (option == "accumulate")), batches)
    assert (ours - theirs).abs().max() <= 0.02 * theirs[0] < theirs[:5].mean() - theirs[-5:].mean()
    assert profile.to_dict()["compilations"] == 2
    assert bool(step.report().to_dict()["collectives"]) == (option != "accumulate")


def mlp(rows=(8, 8, 8, 8)):
    torch.manual_seed(0)
    model = Classifier(nn.Linear(16, 128), nn.Tanh(), nn.Dropout(0.2), nn.Linear(128, 4))
    return model, [{"x": torch.randn(n, 16), "labels": torch.randint(4, (n,))} for n in rows]


@pytest.mark.slow
def test_accumulation_spans_kinds_of_batch_and_a_save(tmp_path):
    model, batches = mlp([8, 5, 8, 5, 8, 8, 5])
    step, _ = assert_follows(model, batches[:4], adamw, accumulate=3, max_grad_norm=0.3)
    step.save(tmp_path)
    assert torch.equal(curve(ktir.load(tmp_path), batches[4:]), curve(step, batches[4:]))


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (8, {"replicas": 2}),
        pytest.param(5, {"replicas": 4}, marks=pytest.mark.slow),
        (1, {"replicas": 2}),
        (8, {"cards": 2, "tp_plan": {"layers.0": "colwise", "layers.3": "rowwise"}}),
        pytest.param(7, {"cards": 2, "replicas": 2, "accumulate": 2}, marks=pytest.mark.slow),
    ],
)
def test_divided_steps_are_the_whole_one(rows, options, tmp_path):
    model, batches = mlp([rows] * 4)
    batches[1]["labels"][: rows // 2] = -100  # so that the mean of the replicas' means is wrong
    step, _ = assert_follows(model, batches, adamw, max_grad_norm=0.3, **options)
    report, cards = step.report().to_dict(), options.get("cards", 1)
    assert report["cards"] == cards * report["replicas"] == cards * options.get("replicas", 1)
    own_rows = -(-rows // report["replicas"])
    assert report["macs"] == own_rows * 128 * (2 * 16 + 3 * 4) // cards
    step.save(tmp_path)
    assert torch.equal(curve(ktir.load(tmp_path), batches), curve(step, batches))


@pytest.mark.slow
def test_every_rank_of_torchrun_trains_the_whole_model(tmp_path):
    model, batches = mlp()
    model, batches = model.layers, [batch["x"] for batch in batches]
    torch.save((model, batches), tmp_path / "case.pt")
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    script = Path(__file__).parent / "Inputs/training_rank.py"
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *place, script]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*command, tmp_path], check=True, timeout=300, env=environment)
    step = eager(lambda x: model(x).square().mean(), adamw(model), accumulate=2)
    torch.manual_seed(0)
    expected = [step(x=x) for x in batches], model.state_dict()
    for rank in range(2):
        found = torch.load(tmp_path / f"rank{rank}.pt")
        both = dict.fromkeys(("replicas", "cards"), expected)
        torch.testing.assert_close(found, both, atol=1e-4, rtol=0)


def convolutional(momentum=0.1):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8, momentum=momentum), nn.MaxPool2d(2)
    return Classifier(*layers, nn.Flatten(), nn.Linear(32, 3))


def images(*counts):
    return [{"x": torch.randn(n, 3, 4, 4) + n, "labels": torch.randint(3, (n,))} for n in counts]


@pytest.mark.slow
@pytest.mark.parametrize(("momentum", "replicas"), [(None, 1), (0.1, 2)])
def test_batch_norm_spans_the_replicas(momentum, replicas):
    step, _ = assert_follows(convolutional(momentum), images(5, 5, 5), replicas=replicas)
    whole = 2 * 16 * 27 * 8 + 3 * 32 * 3
    assert step.report().to_dict()["macs"] == -(-5 // replicas) * whole


@pytest.mark.slow
def test_a_batch_that_varies_leaves_its_padding_out(monkeypatch):
    monkeypatch.setattr(bucket, "FILLER", torch.nan)
    varying = ({0: Dim("batch", max=8)},) * 2
    assert assert_follows(convolutional(), images(5, 7, 8), dynamic_shapes=varying)[1] == 1


class Sequences(nn.Module):
    def __init__(self, is_causal):
        super().__init__()
        self.qkv, self.is_causal = nn.Linear(16, 48), is_causal

    def forward(self, x):
        heads = (each.unflatten(2, (2, 8)).transpose(1, 2) for each in self.qkv(x).chunk(3, 2))
        y = F.scaled_dot_product_attention(*heads, is_causal=self.is_causal).transpose(1, 2)
        y = y.flatten(2)
        return F.mse_loss(y[:, :-1], x[:, 1:]) + y[:, -1].square().mean()


@pytest.mark.slow
@pytest.mark.parametrize("is_causal", [False, True])
def test_a_length_that_varies_leaves_its_padding_out(is_causal, monkeypatch):
    monkeypatch.setattr(bucket, "FILLER", torch.nan)
    torch.manual_seed(0)
    batches = [{"x": torch.randn(2, n, 16)} for n in (9, 30, 64)]
    assert assert_follows(Sequences(is_causal), batches, dynamic_shapes=({1: LENGTH},))[1] == 1


def test_a_sparse_table_is_trained_as_pytorch_would():
    model = Classifier(nn.Embedding(9, 16, sparse=True), nn.Flatten(), nn.Linear(48, 2))
    batches = [{"x": torch.randint(9, (4, 3)), "labels": torch.randint(2, (4,))} for _ in range(3)]
    assert_follows(model, batches, lambda m: optim.SGD(m.parameters(), 0.1, 0.9), replicas=2)
    with pytest.raises(ktir.Error, match="sparse gradient"):
        ktir.compile_training(model, adamw(model))(**batches[0])


def test_a_sparse_table_that_is_tied_to_a_dense_layer_takes_adam():
    table, head = nn.Embedding(9, 16, sparse=True), nn.Linear(16, 9)
    head.weight = table.weight
    batch = {"x": torch.randint(9, (4,)), "labels": torch.randint(9, (4,))}
    assert_follows(Classifier(table, head), [batch] * 2)


def test_a_sparse_bag_refuses_adam():
    model = Classifier(nn.EmbeddingBag(9, 4, sparse=True))
    with pytest.raises(ktir.Error, match="sparse gradient"):
        ktir.compile_training(model, adamw(model))(torch.randint(9, (2, 3)), torch.tensor([0, 1]))


class Blocks(nn.Module):
    def __init__(self, checkpoints, width):
        super().__init__()
        layers = nn.Linear(64, width), nn.GELU(), nn.Dropout(0.1), nn.Linear(width, 64)
        self.blocks = nn.ModuleList(copy.deepcopy(nn.Sequential(*layers)) for _ in range(4))
        self.checkpoints = checkpoints

    def forward(self, x):
        for block in self.blocks:
            x = x + (checkpoint(block, x, use_reentrant=False) if self.checkpoints else block(x))
        return x.float().square().mean()


@pytest.mark.slow
def test_checkpoints_save_what_the_report_says():
    reports = []
    for checkpoints in False, True:
        with torch.device("meta"):
            model, x = Blocks(checkpoints, 1024).half().eval(), torch.empty(2048, 64).half()
        step = ktir.compile_training(model, sgd(model), args=x)
        reports.append(step.report().to_dict())
    plain, saving = reports
    saved = plain["memory_bytes"] - saving["memory_bytes"]
    assert saved > plain["memory_bytes"] / 3 and "Checkpoints" in str(step.report())
    assert saving["recomputation_saves_bytes"] == pytest.approx(saved, rel=0.2)
    assert plain["recomputation_saves_bytes"] == plain["recomputed_us"] == 0


@pytest.mark.slow
def test_checkpoints_keep_their_dropout_while_a_length_varies():
    model = decoder("llama", use_cache=False, attention_dropout=0.2).float().train()
    model.gradient_checkpointing_enable()
    batches = [
        {"input_ids": ids, "attention_mask": mask, "labels": ids.where(ids > 0, -100)}
        for ids, mask in map(padded, (9, 20, 33))
    ]
    varying = {name: {1: LENGTH} for name in batches[0]}
    assert assert_follows(model, batches, dynamic_shapes=varying)[1] == 1


def test_meta_plans_mixed_precision_as_the_cpu_does():
    figures = []
    for device in "cpu", "meta":
        with torch.device(device):
            model, (batch,) = mlp([8])
        step = ktir.compile_training(model, sgd(model), kwargs=batch, dtype=torch.float16)
        figures.append([step.report().to_dict()[x] for x in ("time_us", "float32_products_us")])
    assert figures[0] == figures[1] and not figures[0][1]


@pytest.mark.slow
def test_checkpoints_on_a_grid_of_cards():
    assert_follows(Blocks(True, 128), [{"x": torch.randn(6, 64)}] * 2, cards=2, replicas=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"accumulate": 0}, "accumulate must be"),
        ({"accumulate": 2.0}, "accumulate must be"),
        ({"replicas": 0}, "replicas must be"),
        ({"replicas": "2"}, "replicas must be"),
        ({"replicas": 4, "cards": 4}, "replicas must be a number from 1 to 2"),
        ({"replicas": 2, "card": ktir.Card()}, "cards"),
        ({"dynamic_shapes": {"x": {0: Dim("batch", max=4)}}}, "8"),
    ],
)
def test_bad_options(options, message):
    model, batches = mlp()
    with pytest.raises(ktir.Error, match=message):
        ktir.compile_training(model, sgd(model), **options)(**batches[0])
