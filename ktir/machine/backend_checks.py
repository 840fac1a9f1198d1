"""One function for each rule of `backend_rules` that the plan of a single op can break.

The planners ask these which loops cores may share and what may be in LX. The verifier of the
`scratchpad` stage and the emitter ask them whether a finished op is lawful. The rules on shuffles
are in `ring`, since they compare two folds.
"""

from collections.abc import Callable, Iterable
from math import prod

from ktir.errors import Error
from ktir.machine.backend_rules import Rule
from ktir.machine.formats import F32, FP8
from ktir.machine.geometry import Geometry, Walk
from ktir.opfuncs import RESTICKIFY, Kind
from ktir.support.memo import memoized

MAX_TAPS, MAX_DEPTHWISE_TAPS = 3, 9
"""Along each side of a window."""


class BrokenRule(Error):
    """A plan has a form that IBM's back end does not take."""


@memoized
def broken_rule(geometry: Geometry, in_lx: tuple[bool, ...]) -> Rule | None:
    """The first rule that an op breaks, given which of its walks are in LX."""
    splits = (rule for n, rule in whole_loops(geometry).items() if geometry.fold.split(n) > 1)
    forms = (rule for rule, breaks in _FORMS.items() if breaks(geometry))
    places = (lx_rule(walk) for walk, is_in in zip(geometry.walks, in_lx, strict=True) if is_in)
    return next(filter(None, (*splits, *forms, *places)), None)


@memoized
def whole_loops(geometry: Geometry) -> dict[int, Rule]:
    """The loops that cores may not share, each with the rule that says so."""
    return {loop: rule for rule, loops_of in _WHOLE_LOOPS.items() for loop in loops_of(geometry)}


def lx_rule(walk: Walk) -> Rule | None:
    """The rule that keeps an operand or a result out of LX, if one does."""
    return next((rule for rule, applies in _NOT_IN_LX.items() if applies(walk)), None)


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


# The loops that stay on one core


def tap_loops(geometry: Geometry) -> list[int]:
    return [tap for _, _, tap in geometry.compute.windows()]


def _masked_loop(geometry: Geometry) -> Iterable[int]:
    return geometry.compute.reduced[:1] if is_masked(geometry) else ()


def _several_reduced_loops(geometry: Geometry) -> Iterable[int]:
    compute = geometry.compute
    loops = [n for n in compute.reduced if compute.sizes[n] > 1 and n in geometry.first.moves]
    return loops if compute.opfunc.kind is Kind.REDUCTION and len(loops) > 1 else ()


def _fp8_depth(walks: Iterable[Walk]) -> Iterable[int]:
    """K is the loop that has a part of an fp8 stick besides its lanes."""
    return [n for w in walks if w.layout.format is FP8 for n in w.widths if n != w.lane]


def _table_loops(geometry: Geometry) -> list[int]:
    return [loop for walk in geometry.walks if walk.indexed is not None for loop in walk.moves]


def _strided_image(geometry: Geometry, kind: Kind) -> Iterable[int]:
    """The rows and columns of a convolution of this kind, if it has a stride."""
    compute = geometry.compute
    if not is_convolution(geometry) or compute.opfunc.kind is not kind:
        return ()
    positions = [position for _, position, _ in compute.windows()]
    if all(geometry.first.moves[n].step == 1 for n in positions):
        return ()
    # After the batch comes the image's other side, if no window slides along that.
    others = [n for n in compute.parallel if n not in (*positions, geometry.result.lane)]
    return positions + others[1:]


_WHOLE_LOOPS: dict[Rule, Callable[[Geometry], Iterable[int]]] = {
    Rule.TAPS_UNSPLIT: tap_loops,
    Rule.REDUCED_DIMS: _several_reduced_loops,
    Rule.MASK_UNSPLIT: _masked_loop,
    Rule.FP8_DEPTH: lambda geometry: _fp8_depth(geometry.walks[:-1]),
    Rule.FP8_WEIGHT: lambda geometry: _fp8_depth([geometry.result]),
    Rule.TABLE_UNSPLIT: _table_loops,
    Rule.CONV_SHAPE: lambda geometry: _strided_image(geometry, Kind.CONTRACTION),
    Rule.DEPTHWISE_SHAPE: lambda geometry: _strided_image(geometry, Kind.WINDOW),
}


# The forms that no fold mends


def convolves_a_gap(geometry: Geometry) -> bool:
    return is_convolution(geometry) and any(map(has_gap, geometry.walks))


def _masks_float32(geometry: Geometry) -> bool:
    return is_masked(geometry) and geometry.first.layout.format is F32


def _index_moves_its_table(geometry: Geometry) -> bool:
    return bool(geometry.index and geometry.index.moves.keys() & _table_loops(geometry))


def _restickifies_a_broadcast(geometry: Geometry) -> bool:
    is_restickify = geometry.compute.opfunc is RESTICKIFY
    return is_restickify and geometry.first.moves.keys() != geometry.result.moves.keys()


def _taps(geometry: Geometry) -> list[int]:
    return [geometry.compute.sizes[tap] for tap in tap_loops(geometry)]


def _is_dilated(geometry: Geometry) -> bool:
    return any(geometry.first.moves[tap].step > 1 for tap in tap_loops(geometry))


def _is_misshapen_convolution(geometry: Geometry) -> bool:
    if geometry.compute.opfunc.name != "conv2d":
        return False
    fits = 1 < max(_taps(geometry)) <= MAX_TAPS and not geometry.compute.roles().batch
    return not fits or _is_dilated(geometry) or convolves_a_gap(geometry)


def _is_misshapen_depthwise(geometry: Geometry) -> bool:
    if geometry.compute.opfunc.name != "depthwiseconv2dnative":
        return False
    fits = max(_taps(geometry)) <= MAX_DEPTHWISE_TAPS
    return not fits or _is_dilated(geometry) or convolves_a_gap(geometry)


def _is_misshapen_pool(geometry: Geometry) -> bool:
    if geometry.compute.opfunc.name != "avgpoolfwd":
        return False
    return len(taps := _taps(geometry)) < 2 or min(taps) < 2 or _is_dilated(geometry)


_FORMS: dict[Rule, Callable[[Geometry], bool]] = {
    Rule.MASK_FORM: _masks_float32,
    Rule.INDEX_FORM: _index_moves_its_table,
    Rule.RESTICKIFY_SCALES: _restickifies_a_broadcast,
    Rule.CONV_SHAPE: _is_misshapen_convolution,
    Rule.DEPTHWISE_SHAPE: _is_misshapen_depthwise,
    Rule.POOL_SHAPE: _is_misshapen_pool,
}


# What stays out of LX


def is_split_sum(walk: Walk) -> bool:
    return walk is walk.geometry.result and walk.geometry.partial_sums > 1


def is_partly_visited(walk: Walk) -> bool:
    return walk.ownership is None


def _is_window_result(walk: Walk) -> bool:
    return walk.geometry.compute.opfunc.windowed and walk is walk.geometry.result


def _is_pool_input(walk: Walk) -> bool:
    opfunc = walk.geometry.compute.opfunc
    return opfunc.windowed and opfunc.arity == 1 and walk is walk.geometry.first


_NOT_IN_LX: dict[Rule, Callable[[Walk], bool]] = {
    Rule.WINDOW_RESULT: _is_window_result,
    Rule.POOL_INPUT: _is_pool_input,
    Rule.SPLIT_SUM_RESULT: is_split_sum,
    Rule.LX_GAP: is_partly_visited,
}
