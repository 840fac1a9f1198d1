"""Torch-Spyre's work division as it was documented in July 2026, kept for comparison."""

from itertools import product
from math import log2, prod

from ktir.machine.fold import Fold
from ktir.machine.geometry import Geometry
from ktir.opfuncs import Kind
from ktir.planning.folds.spans import split_for_span, tile_for_span
from ktir.planning.folds.splits import (
    core_digits,
    divisors,
    largest_divisor,
    may_share,
    pinned_splits,
    refold,
    remaining,
    shareable,
)
from ktir.support.memo import memoized
from ktir.target import Target

Pin = tuple[int, ...] | None


def tile(geometry: Geometry, pin: Pin, target: Target) -> Fold:
    """Returns a fold with the op's pinned split, and a time loop if the span limit needs one."""
    if pin is not None:
        digits = core_digits(geometry, pinned_splits(geometry, pin, target))
        geometry = refold(geometry, Fold(digits, geometry.fold.time))
    elif split_for_span(geometry, target):
        return geometry.fold
    return tile_for_span(geometry, target) or geometry.fold


def reduce_span(geometry: Geometry, pin: Pin, target: Target) -> Fold:
    """Returns a fold with just enough splits to meet the span limit, or else the op's own."""
    return (pin is None and split_for_span(geometry, target)) or geometry.fold


def distribute(geometry: Geometry, pin: Pin, target: Target) -> Fold:
    """Hand out the cores that span reduction has left, without enlarging its splits."""
    return _distribute(geometry, target.cores) if pin is None else tile(geometry, pin, target)


def planned(geometry: Geometry, pin: Pin, target: Target) -> Geometry:
    """Returns the op as it is after `tile`, `reduce_span` and `distribute`."""
    for step in tile, reduce_span, distribute:
        geometry = refold(geometry, step(geometry, pin, target))
    return geometry


@memoized
def _distribute(geometry: Geometry, cores: int) -> Fold:
    compute, fold = geometry.compute, geometry.fold
    is_matmul = compute.opfunc.kind is Kind.CONTRACTION and not compute.opfunc.windowed
    if is_matmul and not fold.core and compute.roles().m:
        return Fold(core_digits(geometry, _matmul_splits(geometry, cores)), fold.time)
    splits, left = dict(fold.core), max(1, cores // fold.cores)
    units = {loop: remaining(geometry, loop) for loop in shareable(geometry) if loop not in splits}
    for loop in sorted(units, key=lambda loop: -units[loop]):
        if loop not in compute.reduced:
            splits[loop] = largest_divisor(units[loop], left)
            left //= splits[loop]
    for loop in units.keys() & compute.reduced:
        splits[loop] = largest_divisor(units[loop], left)
    return Fold(core_digits(geometry, splits), fold.time)


def _matmul_splits(geometry: Geometry, cores: int) -> dict[int, int]:
    """Finds the splits of a matmul that are cheapest under Torch-Spyre's formula.

    The formula has one M, so all the row loops but the innermost count as batch.
    """
    roles, extents = geometry.compute.roles(), geometry.per_trip
    batch, m, k = (*roles.batch, *roles.m[:-1]), roles.m[-1], roles.k[0]
    n = geometry.result.lane
    assert n is not None
    loops = (*batch, m, n, k)
    shape = (prod(extents[loop] for loop in batch), extents[m], extents[n], extents[k])
    shared = not roles.batch or len(roles.m) > 1
    units = (remaining(geometry, loop) if may_share(geometry, loop) else 1 for loop in loops)
    factors = ([d for d in divisors(count) if d <= cores] for count in units)
    best = min(
        (counts for counts in product(*factors) if prod(counts) <= cores),
        key=lambda counts: _july_cost(shape, (prod(counts[:-3]), *counts[-3:]), shared, cores),
    )
    return dict(zip(loops, best, strict=True))


def _july_cost(shape: tuple[int, ...], splits: tuple[int, ...], shared: bool, cores: int) -> float:
    """Returns the microseconds of compute, traffic and partial sums, plus tuned penalties."""
    (batches, rows, columns, depth), (b, m, n, k) = shape, splits
    used, tile_rows, tile_columns = b * m * n * k, rows / m, columns / n

    def excess(ratio: float) -> float:
        return max(0.0, log2(ratio))

    efficiency = min(1.0, (max(1.0, tile_rows / 8) / 5) ** 0.25)
    compute = batches * rows * columns * depth / used / (1.536e6 * efficiency)
    elements = batches * rows * (depth + columns) + (1 if shared else batches) * depth * columns
    fan_out = max(m, n) if shared else n
    traffic = 2 * elements / 204_800 * max(1.0, (fan_out / 8) ** 0.75)
    hops = (k - 1) * batches * rows * columns / (b * m * n) * (1e-3 if shared else 1e-4)
    wanted_m = max(4, min(cores // 2, max(1, rows // 32)))
    penalty = 10 * excess(wanted_m / m) + 30 * excess(16 / tile_rows)
    penalty += 25 * excess(tile_columns / 512) + 150 * log2(cores / used)
    narrow, tall = excess(depth / columns) * log2(n), tile_rows >= 16
    if shared:
        penalty += 10 * narrow + tall * 5 * excess(4096 / columns) * excess(tile_columns / 128)
    else:
        penalty += tall * 20 * narrow + 10 * log2(b)
    return float(compute + traffic + hops + penalty)
