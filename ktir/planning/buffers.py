"""Settling each buffer: the order of its dims, its padding, and whether it may be overwritten."""

from functools import lru_cache
from math import lcm

from ktir.geometry import Geometry
from ktir.layout import UNIT, Layout, round_up
from ktir.opfuncs import Kind
from ktir.planning.dataflow import Dataflow, Node, Origin, Value, copy_of
from ktir.target import Target

Needs = dict[int, tuple[int, int]]


def order_dims(flow: Dataflow, outermost: dict[Value, int], target: Target, joint: bool) -> None:
    """Put indexed dims outermost, and choose the rest for constants or for the joint planner.

    A matmul's batch dims come next, and the longest dim last, where a core's share makes the
    longest bursts. A tensor over the span limit ends with its sticks instead, so that cutting
    its rows is enough to shorten the span.
    """
    buffers = flow.buffers()
    indexed = {buffers[value]: dim for value, dim in outermost.items()}
    batched = _batch_dims(flow, buffers)
    for value, buffer in buffers.items():
        layout = value.layout
        order = layout.order
        if joint or buffer.origin is Origin.CONSTANT:
            is_huge = joint and layout.bytes > target.span_bytes
            order = _for_bursts(layout, batched.get(buffer, frozenset()), is_huge)
        if buffer in indexed:
            order = tuple(sorted(order, key=lambda dim: dim != indexed[buffer]))
        value.layout = _reordered(layout, order)


def _batch_dims(flow: Dataflow, buffers: dict[Value, Value]) -> dict[Value, frozenset[int]]:
    """Pointwise ops pass batch dims on, so that a chain has one order and can work in place."""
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


@lru_cache(maxsize=1 << 14)
def _for_bursts(layout: Layout, batch: frozenset[int], sticks_last: bool) -> tuple[int, ...]:
    lengths = dict(zip(layout.order, layout.device_size, strict=False))
    outer = batch | {UNIT} if layout.has_planes else batch
    keys = {
        d: (sticks_last and d == layout.stick, d not in outer, n, d) for d, n in lengths.items()
    }
    return tuple(sorted(keys, key=lambda dim: keys[dim]))


@lru_cache(maxsize=1 << 14)
def _reordered(layout: Layout, order: tuple[int, ...]) -> Layout:
    return layout.resized({}, order)


def protect_destinations(flow: Dataflow) -> None:
    """Copy each destination whose contents are still wanted, so that all are updated in place."""
    readers, leaving, buffers = flow.readers(), flow.leaving(), flow.buffers()
    written_back = {exit.state for exit in flow.exits if buffers[exit.value] is exit.state}
    nodes = []
    for position, node in enumerate(flow.nodes):
        into = node.into
        if into is not None and (
            readers[into][-1] > position
            or into in node.operands
            or into in leaving
            or into.layout.padding
            or into.origin is Origin.CONSTANT
            or (into.origin is Origin.STATE and into not in written_back)
        ):
            if into.origin is Origin.EMPTY:
                node.into = Value(node.result.layout, Origin.EMPTY, repeats=into.repeats)
            else:
                node.into = Value(node.result.layout)
                nodes.append(node.helper(copy_of(into.layout), [into], node.into))
        nodes.append(node)
    flow.nodes = nodes


def fit_padding(flow: Dataflow) -> None:
    """Pad every buffer to what the padded loops of its readers and writers reach."""
    geometries = [node.geometry for node in flow.nodes]
    if all(map(fits, geometries)):
        return
    buffers = flow.buffers()
    needs: dict[Value, list[Needs]] = {}
    for node, geometry in zip(flow.nodes, geometries, strict=True):
        for value, need in zip(_touched(node), _needs(geometry), strict=True):
            needs.setdefault(buffers[value], []).append(need)
    layouts = {buffer: _grown(buffer.layout, wanted) for buffer, wanted in needs.items()}
    for value, buffer in buffers.items():
        value.layout = layouts.get(buffer, value.layout)


def fitted(geometry: Geometry) -> Geometry:
    """An op as it will be once its buffers hold its own padding."""
    if fits(geometry):
        return geometry
    pairs = zip(geometry.layouts, _needs(geometry), strict=True)
    layouts = tuple(_grown(layout, [need]) for layout, need in pairs)
    return Geometry(geometry.compute, layouts, geometry.fold)


def _touched(node: Node) -> list[Value]:
    return [*node.operands, node.result]


@lru_cache(maxsize=1 << 14)
def _needs(geometry: Geometry) -> tuple[Needs, ...]:
    return tuple(walk.needed_extents() for walk in geometry.walks)


@lru_cache(maxsize=1 << 14)
def fits(geometry: Geometry) -> bool:
    """Whether an op's buffers hold its padding already."""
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
