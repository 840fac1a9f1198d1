"""Time a training step of an encoder against eager PyTorch in float32.

    python benchmarks/training.py [--rounds N] [--layers N] [--accumulate N] [small minilm bert]

Both sides train the same model with AdamW. They take turns, and each figure is a median. With
--accumulate, a step is that many batches and one update.
"""

import argparse
import copy
import statistics
import time

import torch
from torch import nn

import ktir

# Each has its width, its heads, and the sequences and the tokens of a batch.
SIZES = {"small": (256, 4, 8, 64), "minilm": (384, 12, 8, 128), "bert": (768, 12, 4, 128)}
# Each has the dtype of the parameters, and the one that the step computes in.
FORMATS = {
    "float16": (torch.float16, None),
    "mixed": (torch.float32, torch.float16),
    "float32": (torch.float32, None),
}
TOLERANCE = 2e-2


def loss_of(y):
    return (y.float() - 1).square().mean()


def prepare(name, layers, held, dtype, accumulate=1):
    """Gives the eager step and ours, once their losses have been seen to agree."""
    torch.manual_seed(0)
    width, heads, *batch = SIZES[name]
    layer = nn.TransformerEncoderLayer(width, heads, 4 * width, 0.0, "gelu", batch_first=True)
    model = nn.Sequential(*(copy.deepcopy(layer) for _ in range(layers)))
    twin, x = copy.deepcopy(model), torch.randn(*batch, width)
    optimizer = torch.optim.AdamW(twin.parameters())
    own, narrow = torch.optim.AdamW(model.to(held).parameters()), x.to(held)
    step = ktir.compile_training(
        model, own, loss_of, accumulate=accumulate, dtype=dtype, strict=True
    )

    def eager():
        optimizer.zero_grad()
        for _ in range(accumulate):
            ((loss := loss_of(twin(x))) / accumulate).backward()
        optimizer.step()
        return loss.detach()

    def ours():
        return [step(narrow) for _ in range(accumulate)][-1]

    for _ in range(3):
        torch.testing.assert_close(ours(), eager(), rtol=TOLERANCE, atol=0)
    return eager, ours


def milliseconds(call):
    time.sleep(0.1)  # until the other side's idle threads have stopped spinning
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e3


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sizes", nargs="*", default=SIZES)
    parser.add_argument("--formats", nargs="+", default=FORMATS)
    parser.add_argument("--layers", type=int, default=1)
    parser.add_argument("--accumulate", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    print(f"{'':9}{'format':>9}{'eager ms':>10}{'ours ms':>10}{'ratio':>8}")
    for name in options.sizes:
        for format in options.formats:
            calls = prepare(name, options.layers, *FORMATS[format], options.accumulate)
            rounds = [[*map(milliseconds, calls)] for _ in range(options.rounds)]
            theirs, ours = map(statistics.median, zip(*rounds, strict=True))
            print(f"{name:9}{format:>9}{theirs:10.1f}{ours:10.1f}{ours / theirs:8.2f}", flush=True)


if __name__ == "__main__":
    main()
