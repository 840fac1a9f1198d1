"""Time `ktir.superdsc.run` on real checkpoints, against a run of the same plan in the simulator.

    python benchmarks/run_export.py [--repeats N] [minilm bert vit smollm2 decode]

The first run decodes the bundles and uploads the weights. Later ones only hash the files.
"""

import argparse
import statistics
import tempfile

import torch
from simulate import MODELS, load, milliseconds

import ktir


@torch.no_grad()
def measure(name, repeats):
    model, inputs = load(name)
    program = ktir.compile(model, kwargs=inputs)
    program(**inputs)
    arrays = [x.array() for x in program.variant.signature.flatten((), inputs)]
    with tempfile.TemporaryDirectory() as folder:
        program.export_superdsc(folder)
        calls = (lambda: program(**inputs), lambda: ktir.superdsc.run(folder, *arrays))
        first = milliseconds(calls[1])
        rounds = [[milliseconds(call) for call in calls] for _ in range(repeats)]
    simulated, later = map(statistics.median, zip(*rounds, strict=True))
    ratios = f"{first / simulated:8.1f}x{later / simulated:8.1f}x"
    return f"{name:9}{simulated:14.0f}{first:10.0f}{later:10.0f}{ratios}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print(f"{'':9}{'simulator ms':>14}{'first ms':>10}{'later ms':>10}{'first':>9}{'later':>9}")
    for name in options.models:
        print(measure(name, options.repeats), flush=True)


if __name__ == "__main__":
    main()
