"""Time ktir-cpu's example kernels here and on ktir-cpu, which must be an importable checkout.

    PYTHONPATH=path/to/ktir-cpu python benchmarks/upstream_kernels.py [--repeats N] [NAME ...]

Parsing is left out on both sides. "first" is our first run, which also traces the kernel.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import ktir

sys.path.insert(0, str(Path(__file__).parents[1] / "test"))
from helpers.peer_kernels import ARGUMENTS, arguments_for, examples_folder, load_peer, worst_error

LARGE = ("matmul_fwd", "softmax_fwd", "layernorm_fwd", "paged_attention", "rope_fwd", "rmsnorm")
TOLERANCE = 1e-2


def timed(run, arguments):
    start = time.perf_counter()
    results = run(**arguments)
    return (time.perf_counter() - start) * 1e3, results


def measure(path, descriptions, repeats):
    """Milliseconds for our first run, our median and the peer's, and the difference in results."""
    text = path.read_text()
    kernel = ktir.load_kernel(text)
    peer, arguments = load_peer(text, kernel.name), arguments_for(kernel, descriptions)
    first, ours = timed(kernel.run, arguments)
    slow, theirs = timed(peer, arguments)
    rounds = repeats if slow > 100 else 10 * repeats
    peer_times = [slow, *(timed(peer, arguments)[0] for _ in range(rounds - 1))]
    our_times = [timed(kernel.run, arguments)[0] for _ in range(max(rounds, 3))]
    medians = map(statistics.median, (our_times, peer_times))
    return first, *medians, worst_error(ours, theirs)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=[""])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    try:
        folder = examples_folder()
    except ImportError as error:
        sys.exit(f"this benchmark needs ktir-cpu: {error}")
    print(f"{'kernel':48}{'first ms':>10}{'ours ms':>10}{'peer ms':>10}{'faster':>9}{'error':>9}")
    ratios = {}
    for name, descriptions in ARGUMENTS.items():
        if any(part in name for part in options.names):
            first, ours, peer, error = measure(folder / name, descriptions, options.repeats)
            ratios[name] = peer / ours
            print(f"{name:48}{first:10.2f}{ours:10.2f}{peer:10.2f}{peer / ours:8.1f}x{error:9.1e}")
            if not error <= TOLERANCE:
                sys.exit(f"{name} differs from ktir-cpu by {error}")
    if large := [ratio for name, ratio in ratios.items() if any(part in name for part in LARGE)]:
        print(
            f"geometric mean of {len(large)} large kernels: {statistics.geometric_mean(large):.0f}x"
        )
    if ratios:
        print(f"least: {min(ratios.values()):.1f}x, on {min(ratios, key=ratios.get)}")


if __name__ == "__main__":
    main()
