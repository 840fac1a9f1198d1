"""Fit the cost model to kernel times, and cross-validate it by shape.

    python benchmarks/fit_cost_model.py measurements.csv [-o target.json]

The times are published ones, or those that `ktir probe -o` wrote. Prints the parameters for
`Calibration` and the errors for `MODEL_ERROR`. Exits with 1 if a figure is over its limit.
"""

import argparse
import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import product
from math import prod
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from ktir.compute import Sizes
from ktir.cost import FLOOR_MACS_PER_NS, floor_us, op_cost
from ktir.errors import Error
from ktir.probe.kernels import BATCHED, MATMUL, MEMORY_BOUND, Kernel, matmul, read_timings
from ktir.support.files import atomic_file
from ktir.target import MAX_CORES, Calibration, Target

# (least, first guess, most). Every fit starts here, never from the fitted defaults.
FITTED = {
    "turnaround_ns_per_byte": (1e-4, 0.005, 0.05),
    "conflict_ns": (0.01, 0.1, 1),
    "idle_core_exponent": (0.01, 0.2, 1),
    "link_bytes_per_ns": (10, 50, 200),
    "request_ns": (1, 7.5, 50),
    "pt_macs_per_ns": (500, 1100, FLOOR_MACS_PER_NS),
    "sfu_bytes_per_ns": (5, 16, 200),
    "block_columns": (64, 200, 4096),
    "block_elements": (4096, 50_000, 500_000),
    "staging_bytes": (4096, 50_000, 2_000_000),
    "overlap": (1, 4, 16),
}
# The probe's kernels pin the other three too, and its card may not be the one in the publications.
FITTED_TO_PROBE = FITTED | {
    "ddr_bytes_per_ns": (20, 150, 1000),
    "partial_sum_bytes_per_ns": (5, 48, 500),
    "trip_ns": (1, 200, 50_000),
    "pt_macs_per_ns": (100, 1100, 10_000),
}
FITTED_GROUPS = (MEMORY_BOUND, MATMUL, BATCHED)
ERROR_LIMITS = {MEMORY_BOUND: 0.12, MATMUL: 0.22}
PICK_LIMIT = 0.08

GRANITE_LAYER = {(4096, 4096): 2, (4096, 1024): 2, (4096, 12800): 2, (12800, 4096): 1}
"""How many of a Granite 8B layer's weights have each (K, N)."""


def fit(kernels: Sequence[Kernel], fitted: dict[str, tuple[float, float, float]]) -> Calibration:
    """Least squares on log time, softened because some published runs are plain stalls."""
    kernels = [kernel for kernel in kernels if kernel.group in FITTED_GROUPS]

    def calibration(logs: np.ndarray) -> Calibration:
        return replace(Calibration(), **dict(zip(fitted, np.exp(logs).tolist(), strict=True)))

    def residuals(logs: np.ndarray) -> np.ndarray:
        c = calibration(logs)
        return np.log([kernel.modelled_us(c) / kernel.measured_us for kernel in kernels])

    least, guess, most = np.log(list(fitted.values())).T
    best = least_squares(
        residuals, guess, bounds=(least, most), loss="soft_l1", f_scale=0.1, ftol=1e-4
    )
    return calibration(best.x)


def rms_error(kernels: Sequence[Kernel], times: Sequence[float]) -> float:
    ratios = np.array(times) / [kernel.measured_us for kernel in kernels]
    return float(np.sqrt(np.mean((ratios - 1) ** 2)))


def spell(sizes: Sizes) -> str:
    return "x".join(map(str, sizes))


def report_errors(
    kernels: Sequence[Kernel], full: Calibration, without: dict[Sizes, Calibration]
) -> bool:
    print(f"\n{'RMS relative error':32}{'rows':>6}{'fitted':>9}{'left out':>10}{'limit':>7}")
    met = True
    for group in dict.fromkeys(kernel.group for kernel in kernels):
        rows = [kernel for kernel in kernels if kernel.group == group]
        fitted = rms_error(rows, [row.modelled_us(full) for row in rows])
        left_out = rms_error(rows, [row.modelled_us(without[row.shape]) for row in rows])
        limit = f"{ERROR_LIMITS[group]:7.0%}" if group in ERROR_LIMITS else ""
        print(f"{group:32}{len(rows):6}{fitted:9.1%}{left_out:10.1%}{limit}")
        met &= left_out <= ERROR_LIMITS.get(group, np.inf)
    return met


def report_picks(kernels: Sequence[Kernel], without: dict[Sizes, Calibration]) -> bool:
    print(f"\n{'B x M x K x N':20}{'pick (b m n k)':>16}{'measured us':>13}{'best':>12}{'us':>8}")
    picked_us = best_us = 0.0
    for shape in dict.fromkeys(kernel.shape for kernel in kernels if kernel.swept):
        sweep = [kernel for kernel in kernels if kernel.swept and kernel.shape == shape]
        # Where the model cannot tell two splits apart, it is charged with the slower.
        pick = min(sweep, key=lambda row: (row.modelled_us(without[shape]), -row.measured_us))
        best = min(sweep, key=lambda row: row.measured_us)
        picked_us += pick.measured_us
        best_us += best.measured_us
        print(
            f"{spell(shape):20}{spell(pick.split):>16}{pick.measured_us:13.0f}"
            f"{spell(best.split):>12}{best.measured_us:8.0f}"
        )
    excess = picked_us / best_us - 1
    print(f"The picks total {excess:.1%} above the best; the limit is {PICK_LIMIT:.0%}.")
    return excess <= PICK_LIMIT


def best_split(shape: Sizes, calibration: Calibration) -> tuple[float, Sizes]:
    """The least modelled time of a 2-D matmul over all its exact splits, and that split."""
    _, rows, depth, columns = shape
    choices = (
        [n for n in range(1, MAX_CORES + 1) if units % n == 0]
        for units in (1, rows, columns // 64, depth // 64)
    )
    return min(
        (op_cost(matmul(shape, split), (False,) * 3, calibration).time_us, split)
        for split in product(*choices)
        if prod(split) <= MAX_CORES
    )


def report_granite(kernels: Sequence[Kernel], calibration: Calibration) -> None:
    print("\nThe matmuls of a Granite 8B layer, each at its best modelled split")
    for tokens in (512, 64, 1):
        modelled = measured = 0.0
        weights, splits = 0, []
        for (depth, columns), count in GRANITE_LAYER.items():
            shape = (1, tokens, depth, columns)
            time, split = best_split(shape, calibration)
            sweep = [row.measured_us for row in kernels if row.swept and row.shape == shape]
            modelled += count * time
            measured += count * min(sweep, default=np.inf)
            weights += count * depth * columns
            splits.append(spell(split))
        floor = floor_us(2 * weights, tokens * weights, Target())
        best = f"; best measured {measured:.0f} us" if 0 < measured < np.inf else ""
        print(
            f"{tokens:4} tokens: {modelled:.0f} us, {modelled / floor:.2f} times the floor, "
            f"weights at {2 * weights / modelled / 1000:.0f} GB/s{best} ({', '.join(splits)})"
        )


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measurements", type=Path, help="the CSV file of kernel times")
    parser.add_argument("-o", "--output", type=Path, help="write a file for ktir's --target")
    parser.add_argument("--no-validation", action="store_true", help="only fit, which is quick")
    options = parser.parse_args(argv)
    try:
        kernels, gap_us = read_timings(options.measurements)
    except Error as error:
        parser.error(str(error))
    fitted = FITTED if gap_us is None else FITTED_TO_PROBE  # only the probe times the gap
    full = fit(kernels, fitted)
    print(f"{'parameter':32}{'fitted':>10}{'default':>10}")
    for name in fitted:
        print(f"{name:32}{getattr(full, name):10.5g}{getattr(Calibration(), name):10.5g}")
    if options.output:
        target = {"launch_gap_ns": 1000 * (gap_us or 0), "calibration": asdict(full)}
        with atomic_file(options.output) as file:
            file.write_text(json.dumps(target, indent=2) + "\n")
    if options.no_validation:
        return 0
    without = {
        shape: fit([kernel for kernel in kernels if kernel.shape != shape], fitted)
        for shape in {kernel.shape for kernel in kernels}
    }
    met = report_errors(kernels, full, without) & report_picks(kernels, without)
    report_granite(kernels, full)
    return 0 if met else 1


if __name__ == "__main__":
    raise SystemExit(main())
