"""Plan whole large models on `meta`. Compile times are set against a peer in the same run.

python benchmarks/sizing.py [sweep] [lone] [listed] [llama] [published] [later] [lora] [--page FILE]
.venv-vllm/bin/python benchmarks/sizing.py [rates] [requests] [served] [--page FILE]
"""

import argparse
import sys
import time
from functools import partial
from itertools import product
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers as hf
from compile_time import show_growth

import ktir
from ktir.target import TORCH_SPYRE_GAP_NS

sys.path.insert(0, str(Path(__file__).parents[1] / "test"))
from helpers.models import granite_8b
from helpers.workloads import meta

PLANNERS = ("joint", "baseline")
LISTED_BY_IBM = {"none": [(1, 16, 3072), (1, 4, 8192), (2, 4, 8192), (4, 32, 32768)]}
LISTED_BY_IBM |= {"fp8": [(1, 16, 3072), (4, 4, 16384), (4, 32, 32768)]}


def timed(run):
    start = time.perf_counter()
    return run(), time.perf_counter() - start


def sweep(options):
    model, inputs = granite_8b()
    torch.export.export(torch.nn.ReLU(), (torch.ones(1),))
    _, export = timed(lambda: torch.export.export(model, (), inputs | {"use_cache": False}))
    sizing, seconds = timed(
        lambda: ktir.size(model, (1, 2, 4), (1, 32), (4096, 32768), (None, "fp8"))
    )
    print(sizing)
    print(f"{len(sizing.rows)} configurations: {seconds:.0f} s, {seconds / export:.1f} exports")
    if options.page:
        sizing.write_html(options.page, "Granite 3 8B")


def lone(_):
    """One configuration, when both tools have run once on something small."""
    model, inputs = granite_8b()
    torch.export.export(torch.nn.ReLU(), (torch.ones(1),))
    ktir.compile(torch.nn.Linear(64, 64).half(), torch.ones(2, 64).half())
    _, export = timed(lambda: torch.export.export(model, (), inputs | {"use_cache": False}))
    _, seconds = timed(lambda: ktir.size(model, 1, 1, 2048))
    print(f"One configuration: {seconds:.2f} s, {seconds / export:.2f} exports (<= 0.5)")


def rates(options):
    """Eight rates on three sizes of replica, once vLLM is imported and the tools have run."""
    model, inputs = granite_8b()
    torch.export.export(torch.nn.ReLU(), (torch.ones(1),))
    small = hf.GraniteConfig(hidden_size=64, num_attention_heads=1, num_hidden_layers=1)
    ktir.size(small, 1, 1, rate=1, prompt=2, output=1, requests=1)
    _, export = timed(lambda: torch.export.export(model, (), inputs | {"use_cache": False}))
    load = {"rate": (0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4), "prompt": 1100, "output": 64}
    sizing, seconds = timed(lambda: ktir.size(model, (1, 2, 4), 32, **load))
    print(sizing)
    print(f"{len(sizing.rows)} rows: {seconds:.1f} s, {seconds / export:.1f} exports (<= 10)")
    if options.page:
        sizing.write_html(options.page, "Granite 3 8B")


def requests(_):
    """Ten times as many requests, of a small model whose programs take little time to plan."""
    small = hf.GraniteConfig(hidden_size=64, num_attention_heads=1, num_hidden_layers=1)

    def run(count):
        ktir.size(small, 1, 8, rate=100, prompt=64, output=16, requests=count)

    run(10)
    show_growth("requests", partial(run, 500), partial(run, 5000))


def served(_):
    """IBM's published run under vLLM: 32 prompts at once. Gaps between launches vary."""
    model, _ = granite_8b()
    load = {"rate": 1e9, "prompt": 1100, "output": 64, "requests": 32}
    for gap in 0, TORCH_SPYRE_GAP_NS:
        target = ktir.Target(launch_gap_ns=gap)
        for row in ktir.size(model, 1, 32, quantize=(None, "fp8"), target=target, **load).rows:
            print(f"Gaps of {gap} ns, {row['format']}: {row['busy_ms'] / 1000:.1f} s")


def listed(_):
    model, _ = granite_8b()
    for quantize, choices in LISTED_BY_IBM.items():
        for choice in choices:
            print(ktir.size(model, *choice, quantize).rows[0])
    print(ktir.size(model, 1, 1, 512))
    print(ktir.size(model, 1, 32, 1100, (None, "fp8")))


def llama(_):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    config = hf.LlamaConfig(**sizes, num_attention_heads=64, num_key_value_heads=8, use_cache=False)
    with torch.device("meta"):
        model, ids = hf.LlamaForCausalLM(config).half().eval(), torch.zeros(1, 128).long()
    torch.export.export(torch.nn.ReLU(), (torch.ones(1),))
    _, four = timed(lambda: ktir.compile(model, (ids,), cards=4))
    _, one = timed(lambda: ktir.compile(model, (ids,), quantize="int8"))
    print(f"Llama 70B: {four:.1f} s for 4 cards, {four / one:.2f} times that for 1 in int8")


def decode_step():
    from simulate import DecodeStep

    model, _ = granite_8b(512)
    model.config.head_dim = 128
    with torch.device("meta"):
        return DecodeStep(model, 576), (torch.zeros(1, 1).long(), torch.zeros(()).long())


def published(_):
    """The two steps whose times on a card are public."""
    (model, inputs), step = granite_8b(512), decode_step()
    prefill = model, (), inputs | {"use_cache": False, "logits_to_keep": 1}
    for (name, call), planner in product({"prefill": prefill, "decode": step}.items(), PLANNERS):
        report = ktir.compile(*call, planner=planner, strict=True).report().to_dict()
        print(f"{name}, {planner}: {report['time_us'] / 1000:.1f} ms", flush=True)


class DenseExperts(torch.nn.Module):
    """Every token goes through each of 128 gated experts, and the results are mixed."""

    def __init__(self):
        super().__init__()
        self.gate, self.up = (torch.nn.Parameter(meta(128, 2816, 704)) for _ in range(2))
        self.down = torch.nn.Parameter(meta(128, 704, 2816))

    def forward(self, x, shares):
        return ((F.gelu(x @ self.gate) * (x @ self.up)) @ self.down * shares).sum(0)


def later(_):
    """Six more published timings, with each program rebuilt from the shapes that they state."""
    step, keys = decode_step(), meta(1, 8, 128, 128)

    def attend(q, k, v, mask=None):
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=q.shape[1] != k.shape[1])

    programs = {
        "decode step": (step, {}),
        "decode step, fp8": (step, {"quantize": "fp8", "quantize_exclude": ["*lm_head"]}),
        "masked attention": (
            (attend, [*(meta(4, 12, 512, 64) for _ in "qkv"), meta(4, 1, 1, 512)]),
            {},
        ),
        "attention": ((attend, [meta(1, 12, 512, 64) for _ in "qkv"]), {}),
        "decode attention": ((attend, [meta(1, 32, 1, 128), keys, keys.clone()]), {}),
        "dense experts": ((DenseExperts(), [meta(512, 2816), meta(128, 512, 1)]), {}),
    }
    for (name, (call, options)), planner in product(programs.items(), PLANNERS):
        report = ktir.compile(*call, **options, planner=planner, strict=True).report().to_dict()
        figures = f"{report['time_us']:,.1f} us, {report['launches']} launches"
        print(f"{name}, {planner}: {figures}", flush=True)


def lora(_):
    """peft keeps adapters in float32, so the precision of products matters."""
    for precision in "high", "highest":
        torch.set_float32_matmul_precision(precision)
        _lora_step(precision)


def _lora_step(precision):
    import peft

    model, inputs = granite_8b(512)
    with torch.device("meta"):
        adapters = peft.LoraConfig(r=16, target_modules=["q_proj", "v_proj"])
        model = peft.get_peft_model(model, adapters).train()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
    step = ktir.compile_training(model, optimizer, strict=True)
    _, seconds = timed(lambda: step(input_ids=inputs["input_ids"], labels=inputs["input_ids"]))
    report = step.report().to_dict()
    sizes = (
        f"{key} {report[f'{key}_bytes'] / 1e9:.2f} GB" for key in ("memory", "weight", "state")
    )
    figures = f"{report['time_us'] / 1000:.0f} ms, {', '.join(sizes)}"
    print(f"LoRA at {precision!r}: {figures}; {seconds:.0f} s to compile", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parts = {part.__name__: part for part in (sweep, lone, listed, llama, published, later, lora)}
    parser.add_argument("parts", nargs="*", default=list(parts))
    parts |= {part.__name__: part for part in (rates, requests, served)}  # these need vLLM
    parser.add_argument("--page", help="where to write the sweep's page")
    options = parser.parse_args()
    for part in options.parts:
        parts[part](options)


if __name__ == "__main__":
    main()
