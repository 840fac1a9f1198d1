"""Settling each buffer: the order of its dims, its padding, and whether it may be overwritten."""

from functools import lru_cache
from math import lcm

from ktir.geometry import Geometry
from ktir.layout import Layout, round_up
from ktir.opfuncs import Kind
from ktir.planning.dataflow import Dataflow, Node, Origin, Value, copy_of

Needs = dict[int, tuple[int, int]]


def order_dims(flow: Dataflow, outermost: dict[Value, int], joint: bool) -> None:
    """Put indexed dims outermost.

    Constants, and all tensors under the joint planner, go on with a matmul's batch dims and end
    with the longest dim, where a core's share makes the longest bursts.
    """
    buffers = flow.buffers()
    indexed = {buffers[value]: dim for value, dim in outermost.items()}
    batched: dict[Value, frozenset[int]] = {}
    for node in flow.nodes:
        if node.compute.opfunc.kind is Kind.CONTRACTION:
            batch = set(node.compute.roles().batch)
            for value, access in zip(_touched(node), node.compute.accesses, strict=True):
                dims = (d for d, s in enumerate(access) if s.loops and batch >= set(s.loops))
                batched[buffers[value]] = batched.get(buffers[value], frozenset()).union(dims)
    for value, buffer in buffers.items():
        is_free = joint or buffer.origin is Origin.CONSTANT
        batch_dims = batched.get(buffer, frozenset()) if is_free else None
        value.layout = _ordered(value.layout, indexed.get(buffer), batch_dims)


@lru_cache(maxsize=1 << 14)
def _ordered(layout: Layout, indexed: int | None, batch: frozenset[int] | None) -> Layout:
    order = list(layout.order)
    if batch is not None:
        lengths = dict(zip(order, layout.device_size, strict=False))
        order.sort(key=lambda dim: (dim not in batch, lengths[dim]))
    return layout.resized({}, sorted(order, key=lambda dim: dim != indexed))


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
    if all(map(_fits, geometries)):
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
    if _fits(geometry):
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
def _fits(geometry: Geometry) -> bool:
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
