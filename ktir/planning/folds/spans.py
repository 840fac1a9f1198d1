"""Keeping each core's reach into a tensor within the span limit.

Splitting over cores is tried first, then a time loop. Where the long dim is a reduced one, the
reduction is cut into pieces whose results are combined. No fold cuts a stick or a window, so where
those step along the long dim, the buffer's dims are reordered instead.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from math import prod

from ktir.compute import Compute, Subscript, plain_access
from ktir.errors import UnsupportedError
from ktir.layout import round_up
from ktir.machine.backend_checks import is_masked
from ktir.machine.fold import Fold
from ktir.machine.formats import DL16
from ktir.machine.geometry import Geometry, Walk
from ktir.opfuncs import OPFUNCS, SUM, Kind
from ktir.planning.dataflow import Dataflow, Node, Value
from ktir.planning.folds.splits import (
    core_digits,
    divisors,
    is_legal,
    refold,
    remaining,
    splittable,
    time_digits,
)
from ktir.planning.memory.buffers import fitted, laid_out_as
from ktir.planning.sticks.staging import from_staging, staging_layout
from ktir.support.memo import memoized
from ktir.target import Target

MAX_OVERSHOOT = 4
"""How many times more trips than needed an exact tiling may take before padding is preferred."""
LEAST_STICKS = 8
"""Cutting off a row's tail adds two ops, and pays only if each core gets this many sticks."""


def overlong(geometry: Geometry, target: Target) -> Walk | None:
    """Returns the walk of the first operand or result whose span is over the limit, if any is."""
    if max(layout.bytes for layout in geometry.layouts) * 8 <= target.span_bytes:
        return None
    return next((walk for walk in fitted(geometry).walks if walk.span > target.span_bytes), None)


def finest(geometry: Geometry) -> Geometry:
    """Returns the op cut as finely as it can be, with one grain of each loop in a trip."""
    tiles = {loop: geometry.units(loop) for loop in splittable(refold(geometry, Fold()))}
    return refold(geometry, Fold(time=time_digits(tiles)))


def _may_overreach(flow: Dataflow, target: Target) -> bool:
    return any(value.layout.bytes * 8 > target.span_bytes for value in flow.values())


def move_unsplittable_dims_inward(flow: Dataflow, target: Target) -> None:
    """In each buffer that no fold would span legally, put the dims that can be cut first."""
    if not _may_overreach(flow, target):
        return
    buffers = laid_out_as(flow)
    walks: dict[Value, list[Walk]] = {}
    for node in flow.nodes:
        pairs = zip((*node.operands, node.result), finest(node.geometry).walks, strict=True)
        for value, walk in pairs:
            walks.setdefault(buffers[value], []).append(walk)
    orders = {
        buffer: _rigid_last(buffer.layout.order, own)
        for buffer, own in walks.items()
        if any(walk.span > target.span_bytes for walk in own)
    }
    for value, buffer in buffers.items():
        if buffer in orders:
            value.layout = value.layout.resized({}, orders[buffer])


def _rigid_last(order: tuple[int, ...], walks: list[Walk]) -> list[int]:
    """Reorders a buffer's dims: an indexed one, those that a fold can cut to 1, and the rigid ones.

    A dim is rigid if even the finest tile takes several of its positions. Among rigid dims, the one
    of which a tile takes the smallest share goes first.
    """
    indexed = {walk.indexed for walk in walks}
    lengths = dict(zip(order, walks[0].layout.device_size, strict=False))
    reaches = [walk.reach(walk.geometry.tile) for walk in walks]
    most = {dim: max(reach[dim] for reach in reaches) for dim in order}
    return sorted(order, key=lambda d: (d not in indexed, most[d] > 1, most[d] / lengths[d]))


def refuse_overlong(flow: Dataflow, target: Target, line_of: Callable[[Node], object]) -> None:
    for node in flow.nodes if _may_overreach(flow, target) else ():
        if walk := overlong(finest(node.geometry), target):
            raise UnsupportedError(
                f"{node.compute.opfunc} at {line_of(node)} spans {walk.span:,} bytes of a tensor "
                f"of shape {list(walk.layout.shape)} however it is split, over the limit of "
                f"{target.span_bytes:,}; cut the tensor into smaller ones"
            )


@memoized
def split_for_span(geometry: Geometry, target: Target) -> Fold | None:
    """Returns the fold with the smallest splits that meet the span limit, or None if none do.

    It cuts the loops that walk each tensor's outermost dims first.
    """
    while walk := overlong(geometry, target):
        loop, fold = _outer_loop(walk), geometry.fold
        if loop is None:
            return None
        per_trip = remaining(geometry, loop) * fold.split(loop)
        folds = (
            Fold(core_digits(geometry, dict(fold.core) | {loop: count}), fold.time)
            for count in divisors(per_trip)
            if count > fold.split(loop)
        )
        if (smaller := _first_to_shorten(geometry, walk, loop, folds, target)) is None:
            return None
        geometry = smaller
    return geometry.fold


@memoized
def tile_for_span(geometry: Geometry, target: Target) -> Fold | None:
    """Adds to the op's splits the fewest trips that meet the span limit, if any do."""
    while walk := overlong(geometry, target):
        loop, fold = _outer_loop(walk), geometry.fold
        if loop is None:
            return None
        least = -(-walk.span // target.span_bytes) * fold.tiles(loop)
        counts = tile_counts(remaining(geometry, loop) * fold.tiles(loop), least)
        folds = (Fold(fold.core, time_digits(dict(fold.time) | {loop: n})) for n in counts)
        if (smaller := _first_to_shorten(geometry, walk, loop, folds, target)) is None:
            return None
        geometry = smaller
    return geometry.fold


def tile_counts(units: int, least: int) -> Iterator[int]:
    """Yields trip counts of at least `min(least, units)`, best first. Some need padding."""
    least = min(least, units)
    exact = [count for count in divisors(units) if count >= least]
    near = [count for count in exact if count <= least * MAX_OVERSHOOT]
    return chain(near, range(least, min(units, 2 * least) + 1), exact[len(near) :])


def _first_to_shorten(
    geometry: Geometry, walk: Walk, loop: int, folds: Iterator[Fold], target: Target
) -> Geometry | None:
    """Returns the op under the first legal fold that makes the walk fit, or exhausts the loop."""
    position = walk.geometry.walks.index(walk)
    for fold in folds:
        candidate = refold(geometry, fold)
        if is_legal(candidate, target) and (
            remaining(candidate, loop) == 1
            or fitted(candidate).walks[position].span <= target.span_bytes
        ):
            return candidate
    return None


def _outer_loop(walk: Walk) -> int | None:
    """Returns the loop with the longest stride through the buffer, of those that can be cut."""
    strides = walk.strides()
    loops = [loop for loop in splittable(walk.geometry) if loop in strides]
    return max(loops, key=lambda loop: strides[loop], default=None)


def peeled(node: Node, target: Target) -> list[Node]:
    """Returns the ops that compute a reduction in pieces, or just the op if it needs no cutting.

    A reduction is cut in two if that is the only way to meet the span limit, or if its masked tail
    keeps cores idle. Each piece may then be cut again.
    """
    compute = node.compute
    if compute.opfunc.kind not in (Kind.REDUCTION, Kind.CONTRACTION) or node.fold:
        return [node]
    if compute.opfunc.paired is not None:  # no op adds both lanes
        return [node]
    geometry = node.geometry
    loop = compute.roles().k[0] if compute.opfunc.kind is Kind.CONTRACTION else compute.reduced[0]
    middle = _before_tail(geometry, loop, target) or _half_for_span(node, loop, target)
    if middle is None:
        return [node]
    monoid, format = compute.opfunc.monoid, node.result.layout.format
    assert monoid is not None
    # A partial sum may be beyond float16's range when the total is not.
    layout = staging_layout(node, DL16 if monoid is SUM and format.bits == 16 else format)
    halves = []
    for start, end in (0, middle), (middle, compute.sizes[loop]):
        piece = replace(_piece(compute, loop, start, end), result=plain_access(compute.parallel))
        halves.append(node.helper(piece, node.operands, Value(layout)))
    combine = from_staging(compute, OPFUNCS[monoid.combine])
    total = node.helper(combine, [half.result for half in halves], node.result, node.into)
    return [*peeled(halves[0], target), *peeled(halves[1], target), replace(total, is_helper=False)]


def _before_tail(geometry: Geometry, loop: int, target: Target) -> int | None:
    """Returns where to cut a masked loop so that cores can share its first part, if that pays.

    Cores cannot share a masked loop, so a few long rows would leave most of them idle. A row of 786
    sticks is cut into 768 whole ones, which 32 cores share, and a masked tail of 18.
    """
    rows = prod(geometry.units(n) for n in geometry.compute.parallel)
    is_long = geometry.units(loop) >= LEAST_STICKS * target.cores >= 2 * LEAST_STICKS * rows
    even = geometry.grains[loop] * target.cores
    return geometry.sizes[loop] // even * even if is_masked(geometry) and is_long else None


def _half_for_span(node: Node, loop: int, target: Target) -> int | None:
    """Returns the middle of a reduced loop, if only cutting it can meet the span limit."""
    geometry = node.geometry
    if (
        geometry.units(loop) == 1
        or (node.pin is None and split_for_span(geometry, target))
        or tile_for_span(geometry, target)
        or not tile_for_span(_with_piece(geometry, loop), target)
    ):
        return None
    return round_up(geometry.sizes[loop] // 2, geometry.grains[loop])


def _with_piece(geometry: Geometry, loop: int) -> Geometry:
    """Returns the op restricted to one grain of a loop."""
    piece = _piece(geometry.compute, loop, 0, geometry.grains[loop])
    return Geometry(piece, geometry.layouts, geometry.fold)


def _piece(compute: Compute, loop: int, start: int, end: int) -> Compute:
    def shifted(subscript: Subscript) -> Subscript:
        step = dict(subscript.terms).get(loop, 0)
        return subscript._replace(offset=subscript.offset + start * step)

    return replace(
        compute,
        sizes=(*compute.sizes[:loop], end - start, *compute.sizes[loop + 1 :]),
        inputs=tuple(tuple(map(shifted, access)) for access in compute.inputs),
        mask=compute.mask if end == compute.sizes[loop] else None,
    )
