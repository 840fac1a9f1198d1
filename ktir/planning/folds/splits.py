"""The legal ways to cut an op's loops, which both planners draw on."""

from collections.abc import Iterator, Mapping
from math import isqrt, prod

from ktir.errors import Error
from ktir.machine.backend_checks import convolves_a_gap, tap_loops, whole_loops
from ktir.machine.fold import Digits, Fold
from ktir.machine.geometry import Geometry, geometry_of
from ktir.machine.options import SPLIT_ROLES
from ktir.machine.stick_checks import check_fold
from ktir.support.memo import memoized
from ktir.target import MAX_TRIPS, Target


@memoized
def divisors(number: int) -> tuple[int, ...]:
    low = [n for n in range(1, isqrt(number) + 1) if number % n == 0]
    return tuple(sorted({*low, *(number // n for n in low)}))


def largest_divisor(number: int, limit: int) -> int:
    return max((n for n in divisors(number) if n <= limit), default=1)


def refold(geometry: Geometry, fold: Fold) -> Geometry:
    return geometry_of(geometry.compute, geometry.layouts, fold)


def remaining(geometry: Geometry, loop: int) -> int:
    """Counts the grains of a loop in one core's tile. A fold never cuts within a grain."""
    return geometry.tile[loop] // geometry.grains[loop]


def splittable(geometry: Geometry) -> list[int]:
    """Lists the loops that have more than one grain left, apart from the taps of a window."""
    taps = tap_loops(geometry)
    loops = range(len(geometry.compute.sizes))
    return [loop for loop in loops if loop not in taps and remaining(geometry, loop) > 1]


def shareable(geometry: Geometry) -> list[int]:
    """Lists the splittable loops that cores may share."""
    return [loop for loop in splittable(geometry) if may_share(geometry, loop)]


def may_share(geometry: Geometry, loop: int) -> bool:
    """Tells whether cores may share a loop.

    Only some releases of the back end take a gather or a scatter on several cores, so such an op
    stays on one unless it is marked `spread`.
    """
    allowed = geometry.index is None or geometry.compute.spread
    return allowed and loop not in whole_loops(geometry)


def core_digits(
    geometry: Geometry, splits: Mapping[int, int], last_fastest: bool = False
) -> Digits:
    """Orders splits as the digits of a core's number, from the one that varies fastest.

    A reduced loop comes first, so that the cores which share a sum are neighbours.
    """
    reduced, sign = geometry.compute.reduced, -1 if last_fastest else 1
    loops = sorted(splits, key=lambda loop: (loop not in reduced, sign * loop))
    return tuple((loop, splits[loop]) for loop in loops if splits[loop] > 1)


def time_digits(tiles: Mapping[int, int]) -> Digits:
    return tuple((loop, tiles[loop]) for loop in sorted(tiles, reverse=True) if tiles[loop] > 1)


def is_legal(geometry: Geometry, target: Target) -> bool:
    """Whether the fold is legal, spans aside."""
    try:
        check_fold(geometry, target)
    except Error:
        return False
    fold = geometry.fold
    if fold.time and convolves_a_gap(geometry):
        return False
    return fold.trips <= MAX_TRIPS and all(may_share(geometry, loop) for loop, _ in fold.core)


def factorings(options: Mapping[int, tuple[int, ...]], limit: int) -> Iterator[dict[int, int]]:
    """Yields every way to give each loop one of its factors, with a product of at most `limit`."""
    if not options:
        yield {}
        return
    (loop, factors), *others = options.items()
    for factor in factors:
        if factor <= limit:
            for rest in factorings(dict(others), limit // factor):
                yield {loop: factor, **rest}


def pinned_splits(geometry: Geometry, pin: tuple[int, ...], target: Target) -> dict[int, int]:
    """Share each of a matmul's pinned counts among the loops that have its role."""
    spelled = ", ".join(f"{role}={count}" for role, count in zip(SPLIT_ROLES, pin, strict=True))
    if prod(pin) > target.cores:
        raise Error(f"cannot split {spelled}: the counts multiply to over {target.cores} cores")
    splits: dict[int, int] = {}
    for role, count, loops in zip(SPLIT_ROLES, pin, geometry.compute.roles(), strict=True):
        ways = factorings({loop: divisors(geometry.units(loop)) for loop in loops}, count)
        way = next((way for way in ways if prod(way.values()) == count), None)
        if way is None:
            units = prod(geometry.units(loop) for loop in loops)
            unit = "sticks" if role in "nk" else "rows" if role == "m" else "batches"
            raise Error(f"cannot split {spelled}: {role} must divide its {units} {unit} exactly")
        splits |= way
    return splits
