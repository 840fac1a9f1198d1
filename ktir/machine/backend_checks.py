"""The rules of `ktir.machine.backend_rules` as they bear on one planned op.

A plan that breaks one still runs in the simulator, as stored plans must. It cannot be exported.
"""

from math import prod

from ktir.errors import Error
from ktir.machine.backend_rules import Rule
from ktir.machine.formats import F32, FP8
from ktir.machine.geometry import Geometry, Walk
from ktir.opfuncs import RESTICKIFY, Kind

MAX_TAPS, MAX_DEPTHWISE_TAPS = 3, 9
"""Along each side of a window."""
_SHAPE_RULES = {
    "conv2d": Rule.CONV_SHAPE,
    "depthwiseconv2dnative": Rule.DEPTHWISE_SHAPE,
    "avgpoolfwd": Rule.POOL_SHAPE,
}


class BrokenRule(Error):
    """A plan has a form that IBM's back end does not take."""


def broken_rule(geometry: Geometry, in_lx: tuple[bool, ...]) -> Rule | None:
    """The first rule that an op breaks, given which of its walks are in LX."""
    compute = geometry.compute
    for loop, rule in whole_loops(geometry).items():
        if geometry.fold.split(loop) > 1:
            return rule
    if is_masked(geometry) and geometry.first.layout.format is F32:
        return Rule.MASK_FORM
    if geometry.index and any(geometry.index.moves.keys() & w.moves for w in _tables(geometry)):
        return Rule.INDEX_FORM
    if compute.opfunc is RESTICKIFY and geometry.first.moves.keys() != geometry.result.moves.keys():
        return Rule.RESTICKIFY_SCALES
    if compute.opfunc.name in _SHAPE_RULES and _is_misshapen(geometry):
        return _SHAPE_RULES[compute.opfunc.name]
    if compute.opfunc.windowed and in_lx[-1]:
        return Rule.WINDOW_RESULT
    return None


def whole_loops(geometry: Geometry) -> dict[int, Rule]:
    """The loops that cores may not share, each with the rule that says so."""
    compute, whole = geometry.compute, {}
    if is_masked(geometry):
        whole[compute.reduced[0]] = Rule.MASK_UNSPLIT
    for walk in geometry.walks:
        if walk.layout.format is FP8:
            rule = Rule.FP8_WEIGHT if walk is geometry.result else Rule.FP8_DEPTH
            whole |= dict.fromkeys(walk.widths.keys() - {walk.lane}, rule)
    for table in _tables(geometry):
        whole |= dict.fromkeys(table.moves, Rule.TABLE_UNSPLIT)
    positions = [position for _, position, _ in compute.windows()]
    if is_convolution(geometry) and any(geometry.first.moves[n].step > 1 for n in positions):
        # After the batch comes the image's other side, if no window slides along that.
        others = [n for n in compute.parallel if n not in (*positions, geometry.result.lane)]
        whole |= dict.fromkeys(positions + others[1:], _SHAPE_RULES[compute.opfunc.name])
    return whole


def is_masked(geometry: Geometry) -> bool:
    lane = geometry.first.lane
    has_tail = lane is not None and geometry.sizes[lane] < geometry.extents[lane]
    return geometry.compute.mask is not None and has_tail


def is_convolution(geometry: Geometry) -> bool:
    opfunc = geometry.compute.opfunc
    return opfunc.windowed and opfunc.arity == 2


def has_gap(walk: Walk) -> bool:
    """Whether one trip skips a part of the buffer, other than at the ends of its outermost dim."""
    geometry, layout = walk.geometry, walk.layout
    sliding = {dim for dim, _, _ in geometry.compute.windows() if walk is geometry.first}
    reach = walk.reach(geometry.per_trip)
    for dim, stored in zip(layout.order, layout.device_size, strict=False):
        visits = prod(walk.count(n, geometry.per_trip[n]) for n in walk.subscripts[dim].loops)
        if (dim not in sliding and visits < reach[dim]) or (
            dim != layout.order[0] and reach[dim] < stored
        ):
            return True
    return False


def _tables(geometry: Geometry) -> list[Walk]:
    return [walk for walk in geometry.walks if walk.indexed is not None]


def _is_misshapen(geometry: Geometry) -> bool:
    compute = geometry.compute
    taps = {tap: compute.sizes[tap] for _, _, tap in compute.windows()}
    if any(geometry.first.moves[tap].step > 1 for tap in taps):
        return True
    if not is_convolution(geometry):
        return len(taps) < 2 or min(taps.values()) < 2
    if any(map(has_gap, geometry.walks)):
        return True
    if compute.opfunc.kind is Kind.CONTRACTION:
        return not 1 < max(taps.values()) <= MAX_TAPS or bool(compute.roles().batch)
    return max(taps.values()) > MAX_DEPTHWISE_TAPS
