"""Measure the joint planner's plans against the floor and against the baseline planner.

    python benchmarks/planner.py [traffic] [models]

Times are modelled. Traffic is counted twice, by the report and from the exported SuperDSC files,
and the two must agree. Exits with 1 if a figure is over its limit.
"""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import geometric_mean

from transformers.utils import logging

import ktir

sys.path.insert(0, str(Path(__file__).parents[1] / "test"))
from helpers import workloads
from helpers.models import CHECKPOINTS, checkpoint, granite_8b
from helpers.traffic import exported_traffic

LEAST_SPEEDUP = 1.3
MOST_OVER_FLOOR = 1.95
"""Under `fast_math`, as a geometric mean."""

# (workload, cores, most traffic over the least, most time over the floor)
LIMITS = {
    "softmax, 16384x4096": (workloads.softmax, 32, 1.05, None),
    "100 pointwise ops, 16384x4096": (workloads.long_chain, 32, 1.05, None),
    "attention, 32x2048x128": (workloads.attention, 32, 3, None),
    "Granite 8B layers, 512 tokens": (partial(workloads.granite_layers, 512), 32, 1.4, 2.1),
    "Granite 8B layers, 1 token": (partial(workloads.granite_layers, 1), 32, 1.05, 1.25),
    "linear, weight 49216x4096": (workloads.prime_linear, 32, None, None),
    "product, 32x8192x17408": (workloads.huge_product, 32, None, None),
    "sum, 98000x4096, one core": (workloads.long_sum, 1, None, None),
}


def traffic() -> bool:
    print(f"{'':32}{'traffic / least':>18}{'time / floor':>18}")
    met = True
    for name, (build, cores, *limits) in LIMITS.items():
        program = ktir.compile(*build(), cores=cores, strict=True)
        report = program.report().to_dict()
        with tempfile.TemporaryDirectory() as folder:
            program.export_superdsc(folder)
            ktir.superdsc.verify(folder)
            if exported_traffic(folder) != report["ddr_bytes"]:
                sys.exit(f"{name}: the export's traffic is not the report's")
        ratios = (
            report["ddr_bytes"] / report["min_ddr_bytes"],
            report["time_us"] / report["floor_us"],
        )
        pairs = list(zip(ratios, limits, strict=True))
        cells = (f"{ratio:.2f}" + (f" (<= {limit})" if limit else "") for ratio, limit in pairs)
        print(f"{name:32}" + "".join(f"{cell:>18}" for cell in cells), flush=True)
        met &= all(limit is None or ratio <= limit for ratio, limit in pairs)
    return met


def models() -> bool:
    print(f"{'':16}  baseline us   joint us  speed-up  joint / floor  fast_math us  / floor")
    builders = {name: partial(checkpoint, name) for name in CHECKPOINTS}
    speedups, fast = [], []
    for name, build in (builders | {"granite 8b": partial(granite_8b, 512)}).items():
        model, inputs = build()
        baseline, joint, loose = (
            ktir.compile(model, (), inputs, strict=True, **options).report().to_dict()
            for options in ({"planner": "baseline"}, {}, {"fast_math": True})
        )
        fast.append(loose["time_us"] / loose["floor_us"])
        speedups.append(baseline["time_us"] / joint["time_us"])
        times = f"{baseline['time_us']:13.0f}{joint['time_us']:11.0f}"
        ratios = f"{speedups[-1]:10.2f}{joint['time_us'] / joint['floor_us']:15.2f}"
        print(f"{name:16}{times}{ratios}{loose['time_us']:14.0f}{fast[-1]:9.2f}", flush=True)
    print(f"geometric mean {geometric_mean(speedups):.2f} (>= {LEAST_SPEEDUP})")
    print(f"over the floor under fast_math {geometric_mean(fast):.3f} (<= {MOST_OVER_FLOOR})")
    is_near_floor = geometric_mean(fast) <= MOST_OVER_FLOOR
    return is_near_floor and geometric_mean(speedups) >= LEAST_SPEEDUP and min(speedups) >= 1


def main() -> None:
    parts = {"traffic": traffic, "models": models}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    results = [parts[name]() for name in parser.parse_args().parts or parts]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
