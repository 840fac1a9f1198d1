"""Settling each buffer: the order of its dims, and its padding."""

from collections.abc import Callable
from dataclasses import replace
from math import lcm

from ktir.layout import UNIT, Layout, round_up
from ktir.machine.geometry import Geometry, geometry_of
from ktir.opfuncs import Kind
from ktir.planning.dataflow import WHOLE, Dataflow, Node, Origin, Value
from ktir.planning.ties import tied
from ktir.support.memo import memoized
from ktir.target import Target

Needs = dict[int, tuple[int, int]]


def order_dims(flow: Dataflow, target: Target, joint: bool) -> None:
    """Choose the order of dims for constants, and under the joint planner for every tensor.

    A matmul's batch dims come first, as do those of which each trip takes one position. The longest
    dim comes last, where a core's share makes the longest bursts. A tensor over the span limit ends
    with its sticks instead, so that cutting its rows is enough to shorten the span.
    """
    buffers = laid_out_as(flow)
    batched = _batch_dims(flow, buffers)
    pools = {buffers[each] for each in flow.indexed() if each.origin is Origin.STATE}
    gathered = set[Value]()
    for node in flow.nodes:
        is_relayout = node.compute.opfunc.kind is Kind.RESTICKIFY and node.operands[0] in gathered
        gathered.update([node.result] if is_relayout or node.compute.spread else ())
    for node in (node for node in flow.nodes if node.compute.advances):
        for value, access in zip(_touched(node), node.compute.accesses, strict=True):
            picked = (dim for dim, s in enumerate(access) if s.advances and not s.terms)
            batched[buffers[value]] = batched.get(buffers[value], frozenset()).union(picked)

    def order_of(value: Value, buffer: Value) -> tuple[int, ...]:
        if not joint and buffer.origin is not Origin.CONSTANT:
            return value.layout.order
        layout = value.layout.trimmed
        if flow.shares_weights and buffer in pools:  # Other programs must find it as they expect.
            return tuple(sorted(layout.order, key=lambda dim: (dim == layout.stick, dim)))
        is_huge = joint and layout.bytes > target.span_bytes
        if is_huge and buffer in gathered:  # Cores share its rows, so these must cut its span.
            return tuple(sorted(layout.order, key=lambda dim: -layout.size(dim)))
        return for_bursts(layout, batched.get(buffer, frozenset()), is_huge)

    reorder(flow, order_of)


def reorder(flow: Dataflow, order_of: Callable[[Value, Value], tuple[int, ...]]) -> None:
    """Give each value the order found for it and its buffer, but with an indexed dim outermost."""
    buffers = laid_out_as(flow)
    indexed = {buffers[buffer]: dim for buffer, dim in flow.indexed().items()}
    for value, buffer in buffers.items():
        order = order_of(value, buffer)
        if buffer in indexed:
            order = tuple(sorted(order, key=lambda dim: dim != indexed[buffer]))
        if order != value.layout.order:
            value.layout = _reordered(value.layout, order)


def laid_out_as(flow: Dataflow) -> dict[Value, Value]:
    """Maps each value to the value whose order of dims and padding it must share.

    That is usually the first value in its buffer. But new state lies as the state that it replaces,
    and tensors that are passed to or from a layer lie as the group that they are tied to.
    """
    buffers, indexed, homes = flow.buffers(), flow.indexed(), {}
    for exit in flow.exits if flow.shares_weights else ():
        new, old = buffers[exit.value], buffers.get(exit.replaces)  # type: ignore[arg-type]
        if old and new not in indexed and _stick(old.layout) == _stick(new.layout):
            homes[new] = old
    own = {value: homes.get(buffer, buffer) for value, buffer in buffers.items()}
    ties = tied(flow, own.get)
    return {value: ties.get(buffer, buffer) for value, buffer in own.items()}


def _stick(layout: Layout) -> tuple[object, ...]:
    return layout.shape, layout.format, layout.parts, layout.staggered, layout.has_planes


def _batch_dims(flow: Dataflow, buffers: dict[Value, Value]) -> dict[Value, frozenset[int]]:
    """Finds the dims of each buffer that a matmul uses as its batch.

    Pointwise ops pass these on in both directions, so that a chain has one order of dims and can
    work in place.
    """
    batched: dict[Value, frozenset[int]] = {}
    for node in (*flow.nodes, *reversed(flow.nodes)):
        compute = node.compute
        touched = [(buffers[v], a) for v, a in zip(_touched(node), compute.accesses, strict=True)]
        batch: set[int] = set()
        if compute.opfunc.kind is Kind.CONTRACTION:
            batch.update(compute.roles().batch)
        elif compute.opfunc.kind is Kind.POINTWISE:
            batch.update(n for v, a in touched for dim in batched.get(v, ()) for n in a[dim].loops)
        for buffer, access in touched if batch else ():
            dims = (dim for dim, s in enumerate(access) if s.loops and batch >= set(s.loops))
            batched[buffer] = batched.get(buffer, frozenset()).union(dims)
    return batched


@memoized
def for_bursts(layout: Layout, batch: frozenset[int], sticks_last: bool) -> tuple[int, ...]:
    """Orders dims for long bursts: the batch dims first, and then from shortest to longest."""
    lengths = dict(zip(layout.order, layout.device_size, strict=False))
    outer = batch | {UNIT} if layout.has_planes else batch
    keys = {
        d: (sticks_last and d == layout.stick, d not in outer, n, d) for d, n in lengths.items()
    }
    return tuple(sorted(keys, key=lambda dim: keys[dim]))


@memoized
def _reordered(layout: Layout, order: tuple[int, ...]) -> Layout:
    return layout.resized({}, order)


def refit_padding(flow: Dataflow) -> None:
    """As `fit_padding`, but also give up the padding that no op needs any longer."""
    for value in flow.values():
        value.layout = value.layout.trimmed
    fit_padding(flow)


def fit_padding(flow: Dataflow) -> None:
    """Pad every buffer to what the padded loops of its readers and writers reach."""
    geometries = [node.geometry for node in flow.nodes]
    if all(map(fits, geometries)):
        return
    buffers = laid_out_as(flow)
    needs: dict[Value, list[Needs]] = {}
    for node, geometry in zip(flow.nodes, geometries, strict=True):
        for value, need in zip(_touched(node), _needs(geometry), strict=True):
            needs.setdefault(buffers[value], []).append(need)
    layouts = {buffer: _grown(buffer.layout, wanted) for buffer, wanted in needs.items()}
    for value, buffer in buffers.items():
        if (grown := layouts.get(buffer, value.layout)).device_size != value.layout.device_size:
            value.layout = replace(grown, padding=value.layout.padding)


@memoized
def fitted(geometry: Geometry) -> Geometry:
    """Returns an op as it will be once its buffers have the padding that it needs."""
    if fits(geometry):
        return geometry
    pairs = zip(geometry.layouts, _needs(geometry), strict=True)
    layouts = tuple(_grown(layout, [need]) for layout, need in pairs)
    return Geometry(geometry.compute, layouts, geometry.fold)


def _touched(node: Node) -> list[Value]:
    return [*node.operands, node.result]


@memoized
def _needs(geometry: Geometry) -> tuple[Needs, ...]:
    return tuple(walk.needed_extents() for walk in geometry.walks)


@memoized
def fits(geometry: Geometry) -> bool:
    """Tells whether an op's buffers already have the padding that it needs."""
    whole = geometry_of(geometry.compute, geometry.layouts, WHOLE)
    if geometry is not whole and geometry.extents == whole.extents and not geometry.compute.source:
        return fits(whole)  # The fold has added no padding.
    pairs = zip(geometry.layouts, _needs(geometry), strict=True)
    return all(_grown(layout, [need]) is layout for layout, need in pairs)


def _grown(layout: Layout, needs: list[Needs]) -> Layout:
    extents = {}
    for dim in layout.order:
        grain = layout.grain_of(dim)
        least = max(layout.extent(dim), *(need[dim][0] for need in needs))
        extent = round_up(least, lcm(grain, *(need[dim][1] for need in needs)))
        if extent != layout.extent(dim):
            extents[dim] = extent
    return layout.resized(extents) if extents else layout
