"""Time real checkpoints in the simulator against eager PyTorch in float32.

    python benchmarks/simulate.py [--repeats N] [minilm bert vit smollm2 decode]

"decode" is one step of SmolLM2 with a key-value cache of 256 tokens. Each model gets a process of
its own, so that its memory can be told apart. The memory columns need Linux.
"""

import argparse
import copy
import gc
import multiprocessing
import re
import statistics
import sys
import time
from pathlib import Path

import torch
from transformers import StaticCache
from transformers.utils import logging

import ktir

sys.path.insert(0, str(Path(__file__).parents[1] / "test"))
from helpers.models import checkpoint

MODELS = ("minilm", "bert", "vit", "smollm2", "decode")
TOLERANCE = 2e-2
MEBIBYTE = 1 << 20


class DecodeStep(torch.nn.Module):
    """A step through a decoder whose key-value cache is in this module's buffers."""

    def __init__(self, model, length=256, batch=1):
        super().__init__()
        self.model, self.length, config = model, length, model.config
        shape = (batch, config.num_key_value_heads, length, config.head_dim)
        for name in self.names():
            self.register_buffer(name, torch.zeros(shape, dtype=model.dtype))

    def names(self):
        layers = range(self.model.config.num_hidden_layers)
        return [f"{kind}_{layer}" for layer in layers for kind in ("keys", "values")]

    def forward(self, input_ids, position):
        cache, buffers = (
            StaticCache(config=self.model.config, max_cache_len=self.length),
            iter(self.names()),
        )
        for layer in cache.layers:
            layer.keys, layer.values = (getattr(self, next(buffers)) for _ in range(2))
            layer.device, layer.is_initialized = position.device, True
            layer.cumulative_length = position.clone()
        return self.model(input_ids, cache=cache, use_cache=True, logits_to_keep=1).logits


def load(name):
    if name != "decode":
        return checkpoint(name)
    model, inputs = checkpoint("smollm2")
    return DecodeStep(model), {"input_ids": inputs["input_ids"][:, :1], "position": torch.tensor(0)}


def milliseconds(run):
    time.sleep(0.15)  # until the other side's idle threads have stopped spinning
    start = time.perf_counter()
    run()
    return (time.perf_counter() - start) * 1e3


def memory(field):
    status = Path("/proc/self/status")
    found = re.search(rf"{field}:\s*(\d+) kB", status.read_text()) if status.exists() else None
    return int(found[1]) * 1024 / MEBIBYTE if found else float("nan")


def pool(program):
    """The LPDDR5 that the plan uses beyond its weights."""
    pattern = r'"ktir.buffer"\(\) {address = (\d+) (.*)size = (\d+) : i64, space = "ddr"'
    buffers = re.findall(pattern, program.ir("loops", pretty=False))
    end = max(int(address) + int(size) for address, _, size in buffers)
    return (end - sum(int(size) for _, flags, size in buffers if "resident" in flags)) / MEBIBYTE


def first_tensor(result):
    return (result if isinstance(result, torch.Tensor) else result[0]).float()


@torch.no_grad()
def measure(name, repeats, runs):
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    model, inputs = load(name)
    eager = copy.deepcopy(model).float()
    wide = {key: x.float() if x.is_floating_point() else x for key, x in inputs.items()}
    expected = first_tensor(eager(**wide))
    weights = sum(p.numel() for p in model.parameters()) * 2 / MEBIBYTE
    program = ktir.compile(model, kwargs=inputs)
    gc.collect()
    before = memory("RssAnon")
    first = milliseconds(lambda: program(**inputs))
    program(**inputs)
    used = memory("RssAnon") - before
    for _ in range(runs):
        program(**inputs)
    growth = memory("RssAnon") - before - used
    difference = first_tensor(program(**inputs)) - expected
    if not (error := difference.abs().max() / expected.abs().max()) <= TOLERANCE:
        raise ValueError(f"{name} has an error of {error}")
    program.check(**inputs)
    calls = (lambda: eager(**wide), lambda: program(**inputs), lambda: program.check(**inputs))
    rounds = [[milliseconds(call) for call in calls] for _ in range(repeats)]
    theirs, plain, checked = map(statistics.median, zip(*rounds, strict=True))
    return (
        f"{name:9}{theirs:9.1f}{plain:9.1f}{plain / theirs:7.2f}x{checked / plain:8.1f}x"
        f"{first:9.0f}{weights:9.0f}{pool(program):6.0f}{used:8.0f}{growth:8.1f}{error:9.1e}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--runs", type=int, default=100, help="over which memory must not grow")
    options = parser.parse_args()
    print(f"{'':9}{'eager':>9}{'plain':>9}{'plain /':>8}{'check /':>9}{'first':>9}", end="")
    print(f"{'weights':>9}{'pool':>6}{'used':>8}{'growth':>8}{'error':>9}")
    print(f"{'':9}{'ms':>9}{'ms':>9}{'eager':>8}{'plain':>9}{'ms':>9}", end="")
    print(f"{'MiB':>9}{'MiB':>6}{'MiB':>8}{'MiB':>8}")
    for name in options.models:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(pool.apply(measure, (name, options.repeats, options.runs)), flush=True)


if __name__ == "__main__":
    main()
