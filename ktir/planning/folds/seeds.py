"""The seeds of the fold search: the few folds with which it is worth starting a chain of ops.

The later ops of a chain take whichever fold reads the boxes that the first one has written.
"""

from collections.abc import Iterator, Mapping, Set
from math import prod

from ktir.cost import op_cost
from ktir.layout import round_up
from ktir.machine.fold import Fold
from ktir.machine.formats import F16
from ktir.machine.geometry import Geometry
from ktir.machine.ring import can_read_shuffled
from ktir.opfuncs import Kind
from ktir.planning.folds.spans import tile_counts, tile_for_span
from ktir.planning.folds.splits import (
    core_digits,
    divisors,
    factorings,
    is_legal,
    pinned_splits,
    refold,
    remaining,
    shareable,
    splittable,
    time_digits,
)
from ktir.planning.memory.ownership import lx_ownership
from ktir.support.memo import memoized
from ktir.target import STICK_BYTES, Target

KEPT = 3
"""This many seeds of each kind are kept."""
MAX_PADDING = 1.25
"""A loop may be padded to this many times its size, if that gives a more even split."""
LX_SHARES = (1, 2, 4)
"""Tiles are sized for this many to fit in LX at once."""

Splits = Mapping[int, int]


@memoized
def seeds(
    whole: Geometry,
    uncut: frozenset[int] | None,
    pin: tuple[int, ...] | None,
    target: Target,
    exact: bool = False,
) -> tuple[Geometry, ...]:
    """Returns the fastest folds for the op alone, and then those that also suit its readers.

    `uncut` has the loops that the readers would rather not have cut, such as the row that a softmax
    sums. It is None if no reader can follow the op's fold. With `exact`, no loop is padded for an
    even split.
    """
    options = (
        [pinned_splits(whole, pin, target)]
        if pin
        else _splits(whole, uncut or set(), target, exact)
    )
    folds = dict.fromkeys(Fold(core_digits(whole, splits, last_fastest=True)) for splits in options)
    split = [g for fold in folds if is_legal(g := refold(whole, fold), target)]
    found = _fastest(split, target, result_in_lx=False)
    # A matmul also gets the split that is best if a shuffle brings its first operand into LX.
    if whole.compute.opfunc.kind is Kind.CONTRACTION:
        fed = [g for g in split if can_read_shuffled(g) and g.first.tile_bytes < target.lx_bytes]
        found += _fastest(fed, target, result_in_lx=True, count=1, first_in_lx=True)
    # A friendly split can keep the result in LX, and cuts none of the `uncut` loops.
    if uncut is not None:
        friendly = [
            g for g in split if lx_ownership(g, -1) and not uncut & dict(g.fold.core).keys()
        ]
        friendly = _fastest(friendly, target, result_in_lx=True, count=2 * KEPT)
        found += friendly[:KEPT]
        if friendly and _finest_tile(friendly[0], uncut) > target.lx_bytes:
            friendly = _sharing_reductions(whole, uncut, target)
        # A chain that gives up on reaching that reduction can still keep its own steps in LX.
        selfish = _fastest([g for g in split if lx_ownership(g, -1)], target, True, count=1)
        for room in filter(None, (target.lx_bytes // share for share in LX_SHARES)):
            for starts, whole_loops in (friendly, uncut), (selfish, frozenset[int]()):
                tiled = (t for g in starts for t in _tilings(g, whole_loops, room))
                found += _fastest([t for t in tiled if is_legal(t, target)], target, True)
    return tuple(dict.fromkeys(found))


def _finest_tile(geometry: Geometry, uncut: frozenset[int]) -> int:
    """Returns the bytes of the smallest tile of the result that holds the `uncut` loops whole."""
    loops = range(len(geometry.sizes))
    extents = tuple(geometry.extents[n] if n in uncut else geometry.grains[n] for n in loops)
    return geometry.result.sticks(extents) * STICK_BYTES


def _sharing_reductions(whole: Geometry, uncut: frozenset[int], target: Target) -> list[Geometry]:
    """Finds splits that cut an `uncut` loop after all, since it is too long for one core's LX.

    The reduction that reads the result can follow such a split if the loop is cut into whole
    sticks, and the cores that share it are adjacent.
    """
    free = [n for n in shareable(whole) if n not in {*uncut, *whole.compute.reduced}]
    folds = []
    for loop in uncut.intersection(whole.compute.parallel):
        sticks = -(-whole.sizes[loop] // max(whole.grains[loop], F16.lanes))
        for count in (n for n in divisors(sticks) if 1 < n <= target.cores):
            left = target.cores // count
            for splits in _greedy({n: _factors(whole, n, left) for n in free}, left):
                folds.append(Fold(((loop, count), *core_digits(whole, splits, last_fastest=True))))
    split = (refold(whole, fold) for fold in folds)
    return [g for g in split if is_legal(g, target) and lx_ownership(g, -1)]


def _fastest(
    candidates: list[Geometry],
    target: Target,
    result_in_lx: bool,
    count: int = KEPT,
    first_in_lx: bool = False,
) -> list[Geometry]:
    """Returns the `count` fastest candidates, each with any time loop that its span needs."""

    def time(geometry: Geometry) -> float:
        in_lx = (first_in_lx, *[False] * (len(geometry.walks) - 2), result_in_lx)
        return op_cost(geometry, in_lx, target.calibration).time_us

    legal = (refold(g, fold) for g in candidates if (fold := tile_for_span(g, target)))
    return sorted(legal, key=time)[:count]


def _splits(whole: Geometry, uncut: Set[int], target: Target, exact: bool) -> list[Splits]:
    factors = {loop: _factors(whole, loop, target.cores, exact) for loop in shareable(whole)}
    friendly = {n: f for n, f in factors.items() if n not in {*uncut, *whole.compute.reduced}}
    search = _widest if whole.compute.opfunc.kind is Kind.CONTRACTION else _greedy
    return [*search(factors, target.cores), *search(friendly, target.cores)]


def _factors(whole: Geometry, loop: int, cores: int, exact: bool = False) -> tuple[int, ...]:
    """Lists the numbers of cores that may share a loop.

    They are its exact divisors and, where those are too few, counts that need a little padding.
    """
    units = whole.units(loop)
    counts = {n for n in divisors(units) if n <= cores}
    if not exact and loop not in whole.compute.reduced:
        # This is the fewest cores that are as fast as all: 200 units are 7 each on 32 cores, and
        # also on 29.
        fewest = -(-units // -(-units // cores))
        even = [
            n
            for n in (*divisors(cores), fewest)
            if n not in counts and round_up(units, n) <= units * MAX_PADDING
        ]
        counts |= {n for n in even if n == fewest or not any(n * 3 / 4 <= c <= n for c in counts)}
    return tuple(sorted(counts))


def _widest(factors: Mapping[int, tuple[int, ...]], cores: int) -> list[Splits]:
    return _wide(list(factorings(factors, cores)))


def _greedy(factors: Mapping[int, tuple[int, ...]], cores: int) -> list[Splits]:
    """Lists splits without trying every combination.

    Each loop in turn goes first, with each count that it can take. The others then take as many of
    the remaining cores as they can, from the outermost loop in.
    """
    found: list[Splits] = [] if factors else [{}]
    for first in factors:
        for count in (n for n in reversed(factors[first]) if n <= cores):
            splits, left = {first: count}, cores // count
            for loop in (loop for loop in factors if loop != first):
                splits[loop] = max(n for n in factors[loop] if n <= left)
                left //= splits[loop]
            found.append(splits)
    return _wide(found)


def _wide(every: list[Splits]) -> list[Splits]:
    """Keeps the splits that use nearly as many cores as any does."""
    most = max(prod(splits.values()) for splits in every)
    return [splits for splits in every if prod(splits.values()) * 4 >= most * 3]


def _tilings(geometry: Geometry, uncut: frozenset[int], room: int) -> Iterator[Geometry]:
    """Yields the op under time loops that make its largest private tile fit in `room` bytes."""
    owned = (lx_ownership(geometry, n) for n in range(len(geometry.walks)))
    is_matmul = geometry.compute.opfunc.kind is Kind.CONTRACTION
    sizes = [ownership.bytes for ownership in owned if ownership]
    size = geometry.result.tile_bytes if is_matmul or not sizes else max(sizes)
    loops = [n for n in splittable(geometry) if n not in {*uncut, *geometry.compute.reduced}]
    for first in loops if size > room else ():
        tiles, left = dict(geometry.fold.time), size
        for loop in dict.fromkeys([first, *loops]):
            if left > room:
                count = next(tile_counts(remaining(geometry, loop), -(-left // room)))
                tiles[loop] = tiles.get(loop, 1) * count
                left = -(-left // count)
        if left <= room:
            yield refold(geometry, Fold(geometry.fold.core, time_digits(tiles)))
