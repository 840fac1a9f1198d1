"""Time repeated calls of several kinds of model against eager PyTorch.

    python benchmarks/calls.py [--rounds N] [tiny lstm experts int8 fp8 int4 cards]

The peer is the same model in float32. The two sides take turns, and each figure is a median.
"""

import argparse
import copy
import statistics
import time
from functools import partial
from itertools import pairwise

import torch
import transformers
from torch import nn

import ktir

DECODER = {
    "hidden_size": 512,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "vocab_size": 8192,
    "use_cache": False,
}


def tiny():
    return nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.LayerNorm(64)), torch.randn(8, 64)


def lstm():
    return nn.LSTM(64, 128, batch_first=True), torch.randn(8, 200, 64)


def experts():
    config = transformers.MixtralConfig(intermediate_size=1024, num_hidden_layers=1, **DECODER)
    return transformers.MixtralForCausalLM(config), torch.randint(8192, (1, 128))


def llama():
    config = transformers.LlamaConfig(intermediate_size=1536, num_hidden_layers=4, **DECODER)
    return transformers.LlamaForCausalLM(config), torch.randint(8192, (1, 128))


# Each has its model, its options and the error that its median row may have. The median is
# taken because a router's near tie sends a few tokens to other experts in float16.
WORKLOADS = {
    "tiny": (tiny, {}, 1e-2),
    "lstm": (lstm, {}, 1e-2),
    "experts": (experts, {}, 1e-2),
    "int8": (llama, {"quantize": "int8"}, 5e-2),
    "fp8": (llama, {"quantize": "fp8"}, 2e-1),
    "int4": (llama, {"quantize": "int4"}, 4e-1),
    "cards": (llama, {"cards": 4}, 1e-2),
}


def prepare(name):
    """Gives the eager call and ours, once ours has been seen to be right."""
    torch.manual_seed(0)
    make, options, tolerance = WORKLOADS[name]
    model, x = make()
    model, x = model.half().eval(), x.half() if x.is_floating_point() else x
    theirs = partial(copy.deepcopy(model).float(), x.float() if x.is_floating_point() else x)
    ours = partial(ktir.compile(model, (x,), strict=True, **options), x)
    expected, found = (y if isinstance(y, torch.Tensor) else y[0] for y in (theirs(), ours()))
    error = (found - expected).abs().amax(-1).median() / expected.abs().max()
    if not error <= tolerance:
        raise ValueError(f"{name} has an error of {error}")
    return theirs, ours


def milliseconds(call):
    """Gives the median time of a call, over a tenth of a second of them."""
    time.sleep(0.1)  # until the other side's idle threads have stopped spinning
    ends = [time.perf_counter()]
    while ends[-1] - ends[0] < 0.1 or len(ends) < 4:
        call()
        ends.append(time.perf_counter())
    return statistics.median(b - a for a, b in pairwise(ends)) * 1e3


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    print(f"{'':9}{'eager ms':>10}{'ours ms':>10}{'ratio':>8}")
    for name in options.workloads:
        calls = prepare(name)
        rounds = [[*map(milliseconds, calls)] for _ in range(options.rounds)]
        theirs, ours = map(statistics.median, zip(*rounds, strict=True))
        print(f"{name:9}{theirs:10.3f}{ours:10.3f}{ours / theirs:8.2f}", flush=True)


if __name__ == "__main__":
    main()
