"""Why an op takes the time that it does, and what the next best choice would take."""

from collections.abc import Iterator
from enum import Enum
from math import prod
from typing import NamedTuple

from ktir import cost
from ktir.machine.backend_checks import lx_rule, whole_loops
from ktir.machine.fold import Fold
from ktir.machine.geometry import Geometry
from ktir.machine.options import SPLIT_ROLES
from ktir.opfuncs import IDENTITY, RESTICKIFY, SHUFFLE, Kind
from ktir.planning.folds.seeds import seeds
from ktir.planning.folds.spans import tile_for_span
from ktir.planning.folds.splits import divisors, is_legal, may_share, refold
from ktir.planning.memory.ownership import lx_ownership
from ktir.report.units import size_text, split_text
from ktir.support.memo import memoized
from ktir.target import Target

MOVES = (IDENTITY, RESTICKIFY, SHUFFLE)


class Home(Enum):
    """The memory that an operand or a result is in, with the reason if the plan shows one."""

    LX = "is in LX"
    RESIDENT = "stays on the card between calls"
    COPIED = "must be in LPDDR5 for the host, another layer or another card"
    INNER = "passes between ops"


class Situation(NamedTuple):
    """All that an explanation depends on. Equal layers share one, and so the work of wording it."""

    geometry: Geometry
    homes: tuple[Home, ...]
    split_apart: tuple[int, ...]
    """The operands, or the result, that other ops divide among the cores in another way."""
    repeats: int
    target: Target
    is_pinned: bool
    plans_lx: bool

    @property
    def in_lx(self) -> tuple[bool, ...]:
        return tuple(home is Home.LX for home in self.homes)


def loop_names(geometry: Geometry) -> dict[int, str]:
    """A matmul's loops are named by their roles, as `splits=` names them."""
    names = {loop: f"d{loop}" for loop in range(len(geometry.sizes))}
    if geometry.compute.opfunc.kind is Kind.CONTRACTION:
        roles = zip(SPLIT_ROLES, geometry.compute.roles(), strict=True)
        names |= {loop: role for role, loops in roles for loop in loops}
    return names


def splits_of(geometry: Geometry) -> dict[str, int]:
    """Gives the cores along each loop, or for a matmul along each role."""
    compute, fold = geometry.compute, geometry.fold
    if compute.opfunc.kind is not Kind.CONTRACTION:
        return {f"d{loop}": fold.split(loop) for loop in range(len(compute.sizes))}
    roles = zip(SPLIT_ROLES, compute.roles(), strict=True)
    return {role: prod(map(fold.split, loops)) for role, loops in roles}


@memoized
def explain(op: Situation) -> str:
    """Gives the bound and its cause, what else holds the op back, and the next best choice."""
    modelled = cost.op_cost(op.geometry, op.in_lx, op.target.calibration)
    cause = f"bound by {modelled.bound}, since {_cause(op, modelled)}"
    return "; ".join([cause, *_handicaps(op), _next_best(op, modelled.time_us * op.repeats)])


def _cause(op: Situation, modelled: cost.Cost) -> str:
    geometry = op.geometry
    if geometry.compute.opfunc is SHUFFLE:
        return "its reader wants the tensor on other cores than those that wrote it"
    if modelled.compute_us > modelled.memory_us:
        work = "multiply-adds" if modelled.macs else "elements"
        return f"each core has {prod(geometry.tile) * geometry.fold.trips * op.repeats:,} {work}"
    streamed = (n for n, home in enumerate(op.homes) if home is not Home.LX)
    position = max(streamed, key=lambda n: geometry.walks[n].traffic)
    walk = geometry.walks[position]
    what = "writes its result" if walk is geometry.result else f"reads operand {position}"
    size = size_text(walk.traffic * op.repeats)
    return f"it {what} ({size}), which {_not_in_lx(op, position)}"


def _not_in_lx(op: Situation, position: int) -> str:
    walk = op.geometry.walks[position]
    if (home := op.homes[position]) is not Home.INNER:
        return str(home.value)
    if not op.plans_lx:
        return "is not in LX because lx_planning is off"
    if rule := lx_rule(walk):
        return f"the back end keeps out of LX ({rule.value[0]})"
    if (box := lx_ownership(op.geometry, position)) is None:
        return "is not in LX because several cores share each part of it"
    if box.bytes > op.target.lx_bytes:
        return (
            f"would take {size_text(box.bytes)} of a core's {size_text(op.target.lx_bytes)} of LX"
        )
    if position in op.split_apart:
        return "is not in LX because its writer and a reader split it differently"
    return "the plan does not keep in LX until its last reader"


def _handicaps(op: Situation) -> list[str]:
    geometry, fold = op.geometry, op.geometry.fold
    useful = prod(geometry.sizes) / prod(geometry.extents)
    is_matmul = geometry.compute.opfunc.kind is Kind.CONTRACTION
    is_swapped = is_matmul and [home is Home.RESIDENT for home in op.homes[:2]] == [True, False]
    findings = {
        "it only moves data": geometry.compute.opfunc in MOVES,
        "its weight is its first input, so m and n have traded places": is_swapped,
        "splits= pins its split": op.is_pinned,
        f"it uses {fold.cores} of {op.target.cores} cores{_few_cores(op)}": fold.cores
        < op.target.cores,
        f"{1 - useful:.0%} of its work is padding": useful < 0.9,
        f"{geometry.partial_sums} cores combine each sum": geometry.partial_sums > 1,
        f"it takes {fold.trips} trips of a time loop": fold.trips > 1,
    }
    return [finding for finding, holds in findings.items() if holds]


def _few_cores(op: Situation) -> str:
    """Says what keeps the op from using more cores, if the planner had no choice."""
    geometry = op.geometry
    loops = range(len(geometry.compute.sizes))
    parts = prod(geometry.units(loop) for loop in loops if may_share(geometry, loop))
    if op.is_pinned or parts >= op.target.cores:
        return ""
    if geometry.index is not None and not geometry.compute.spread:
        return ", as not every back end lets cores share a gather or a scatter"
    if rules := [rule for loop, rule in whole_loops(geometry).items() if geometry.units(loop) > 1]:
        return f", as {rules[0].value[0]}"
    return f", as it has only {parts} {'stick or row' if parts == 1 else 'sticks or rows'} to share"


def _next_best(op: Situation, time_us: float) -> str:
    geometry = op.geometry
    if geometry.compute.opfunc is SHUFFLE:
        other = 2 * _streaming_us(geometry.first.layout.bytes, op.target) * op.repeats
        return f"the next best choice, a round trip through LPDDR5, {_against(other, time_us)}"
    own = splits_of(geometry)
    times = {each: _time_us(op, each) for each in _others(op) if splits_of(each) != own}
    if not times:
        return "no other split is legal"
    best = min(times, key=times.__getitem__)
    name = split_text(splits_of(best)) or "one core"
    return f"the next best split, {name}, {_against(times[best], time_us)}"


def _against(other_us: float, time_us: float) -> str:
    return f"would take {other_us:,.1f} us against {time_us:,.1f}"


def _others(op: Situation) -> Iterator[Geometry]:
    """Gives the folds that the search would start from, and the op's own on fewer cores."""
    geometry, fold = op.geometry, op.geometry.fold
    yield from seeds(refold(geometry, Fold()), None, None, op.target)
    for loop, count in fold.core:
        fewer = {**dict(fold.core), loop: max(divisors(count)[:-1], default=1)}
        other = refold(geometry, Fold(tuple(x for x in fewer.items() if x[1] > 1), fold.time))
        if is_legal(other, op.target) and (tiled := tile_for_span(other, op.target)):
            yield refold(other, tiled)


def _time_us(op: Situation, other: Geometry) -> float:
    """Prices another fold while the op's neighbours keep theirs.

    A tensor stays in LX only if the same cores would still hold it. Otherwise it passes through
    LPDDR5, and the op is also charged for its neighbour's half of that trip.
    """
    kept = tuple(
        in_lx and lx_ownership(other, n) == lx_ownership(op.geometry, n)
        for n, in_lx in enumerate(op.in_lx)
    )
    pairs = zip(op.geometry.walks, op.in_lx, kept, strict=True)
    spilled = sum(walk.traffic for walk, before, after in pairs if before and not after)
    alone = cost.op_cost(other, kept, op.target.calibration).time_us
    return (alone + _streaming_us(spilled, op.target)) * op.repeats


def _streaming_us(size: int, target: Target) -> float:
    return size / target.calibration.ddr_bytes_per_ns / 1000
