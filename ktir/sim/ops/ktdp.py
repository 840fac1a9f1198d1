"""`ktdp`: memory views, access tiles, loads and stores."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from ktir.errors import Error
from ktir.machine.formats import Array
from ktir.sim.addressing import Selection, Subscript, axis_subscripts, subscript, tabulate
from ktir.sim.affine import Map, Set, Table, compact
from ktir.sim.decode import Op
from ktir.sim.elements import DL16, Element
from ktir.sim.faults import Fault, NeedsDF16
from ktir.sim.interpreter import DYNAMIC, Interpreter, Operand, rule
from ktir.sim.ops.arith import stored_element
from ktir.sim.pointers import Pointer, highest, lowest
from ktir.sim.tensors import Shape, Strided, along, dense_strides

_MAX_ELEMENTS = 1 << 48
"""Small enough that no address overflows."""
_MAX_POINTS = 1 << 26


@dataclass
class MemoryView:
    """Memory as a tensor. Unlike a value it is read only by loads, and changes with stores."""

    tensor: Strided
    shape: Shape
    shift: Table = 0
    symbols: Shape = ()
    op: Op | None = None


@dataclass
class DistributedView:
    parts: Sequence[MemoryView]
    shape: Shape


@dataclass
class Tile:
    view: MemoryView | DistributedView
    selection: Selection
    op: Op
    indices: Sequence["Tile"] = ()
    """The tiles from which an indirect tile's indices were read."""


@rule("ktdp.get_compute_tile_id")
def tile_id(run: Interpreter, op: Op) -> list[Array]:
    """With fewer results than the grid has dims, the last result counts through the rest."""
    grid, count = run.grid, len(op.results)
    if count > len(grid.dims):
        return [*grid.coordinates, *[np.asarray(0)] * (count - len(grid.dims))]
    rest = compact(np.asarray(grid.numbers // prod(grid.dims[: count - 1])))
    return [*grid.coordinates[: count - 1], rest]


@rule("ktdp.runtime_arg_extract")
def runtime_arg_extract(run: Interpreter, op: Op, argument: Operand) -> Operand:
    kind = op.attributes["kind"]
    return argument if kind == "value" else np.asarray(op.operand_types[0].detail[kind])


@rule("ktdp.construct_memory_view")
def memory_view(run: Interpreter, op: Op, *operands: Operand) -> MemoryView:
    (pointer,), sizes, steps = op.segments(operands)
    shape = run.sizes(op.attributes["static_sizes"], sizes)
    strides = run.sizes(op.attributes["static_strides"], steps)
    (space, core), element = op.attributes["memory_space"], stored_element(op)
    if not isinstance(pointer, Pointer):
        pointer = Pointer(run.absolute(space == "ct_local"), run.known(pointer))
    buffer = pointer.base.buffer
    if bool(buffer.memory.pitch) != (space == "ct_local"):
        raise Fault(f"views {buffer} as {space} memory", run.grid.where(True))
    if op.types[0].element is DL16 and buffer.element not in (None, DL16):
        raise NeedsDF16(buffer, run.grid.where(True))
    if buffer.element and not buffer.element.carries(element):
        raise Fault(
            f"views {buffer}, which holds {buffer.element}, as {element}", run.grid.where(True)
        )
    if core >= buffer.memory.cores:
        raise Error(f"names the LX of core {core}, but there are {buffer.memory.cores} cores")
    pitch = buffer.memory.pitch // element.size
    core_strides = tuple(pitch * step for step in dense_strides(run.grid.shape, ()))
    shift = pointer.offset if np.ndim(pointer.offset) else int(pointer.offset)
    extent = sum(size * stride for size, stride in zip(shape, strides, strict=True))
    if max(extent, highest(shift), -lowest(shift)) > _MAX_ELEMENTS:
        raise Fault(f"views addresses far outside its buffer {buffer}", run.grid.where(True))
    if core >= 0:
        core_strides = (0,) * len(core_strides)
    offset = max(core, 0) * pitch
    tensor = Strided(pointer.base, offset, shape + run.grid.shape, strides + core_strides, element)
    return MemoryView(tensor, shape, shift, tuple(map(run.uniform, sizes)), op)


@rule("ktdp.construct_distributed_memory_view")
def distributed_view(
    run: Interpreter, op: Op, *views: MemoryView | DistributedView
) -> DistributedView:
    parts = [p for v in views for p in (v.parts if isinstance(v, DistributedView) else [v])]
    ends = [[span.stop for span in _held(part).bounds(part.symbols)] for part in parts]
    return DistributedView(parts, tuple(map(max, zip(*ends, strict=True))))


def _held(view: MemoryView) -> Set:
    assert view.op is not None
    held: Set = view.op.attributes["coordinate_set"]
    if held.symbols > len(view.symbols):
        raise Error(f"has a view with {held.symbols} symbols but {len(view.symbols)} dynamic sizes")
    return held


@rule("ktdp.construct_access_tile")
def access_tile(run: Interpreter, op: Op, *operands: Any) -> Tile:
    (base,), indices, symbols = op.segments(operands)
    points = _points(
        run, op, op.attributes["access_tile_set"], op.attributes["access_tile_order"], symbols
    )
    anchors = op.attributes["base_map"]([_number(run, index) for index in indices])
    points.subscripts = [
        Subscript(anchor + start, steps)
        for anchor, (start, steps) in zip(anchors, points.subscripts, strict=True)
    ]
    return Tile(_as_view(run, base), points, op)


@rule("ktdp.construct_indirect_access_tile")
def indirect_access_tile(run: Interpreter, op: Op, *operands: Any) -> Tile:
    (base,), views, captured, symbols = op.segments(operands)
    attributes, index_views = op.attributes, iter(views)
    points = _points(
        run, op, attributes["variables_space_set"], attributes["variables_space_order"], symbols
    )
    inputs = [*(Subscript(_number(run, value)) for value in captured), *points.subscripts]
    subscripts, tiles, maps = [], [], attributes["per_dim_subscript_maps"]
    for is_indirect, map in zip(attributes["per_dim_subscript_kinds"], maps, strict=True):
        found = [subscript(expr, inputs, points.shape + run.grid.shape) for expr in map.results]
        if is_indirect:
            tiles.append(Tile(next(index_views), replace(points, subscripts=found), op))
            indices = load(run, op, tiles[-1])
            if indices.element.compute.kind not in "iu":
                raise Error(f"reads indices of type {indices.element}")
            found = [Subscript(indices)]
        subscripts += found
    return Tile(_as_view(run, base), replace(points, subscripts=subscripts), op, tiles)


def _number(run: Interpreter, value: Operand) -> Table:
    known = run.known(value)
    return known if np.ndim(known) else int(known)


def _as_view(
    run: Interpreter, base: Strided | MemoryView | DistributedView
) -> MemoryView | DistributedView:
    return MemoryView(base, run.shape_of(base)) if isinstance(base, Strided) else base


def _points(
    run: Interpreter, op: Op, set: Set, order: Map, operands: Sequence[Operand]
) -> Selection:
    """For each position in a tile, the point of the set that `order` sends there."""
    symbols = tuple(map(run.uniform, operands))
    bounds, declared = set.bounds(symbols), op.types[0].shape or ()
    if (picks := order.picks) is not None:
        spans = [bounds[dim] for dim in picks]
        shape = tuple(len(s) if n == DYNAMIC else n for s, n in zip(spans, declared, strict=True))
        axes = axis_subscripts(set.dims)
        points = [axes[picks.index(dim)] for dim in range(set.dims)]
        if set.is_box and shape == tuple(map(len, spans)):
            starts = zip(points, bounds, strict=True)
            return Selection(shape, [point._replace(start=span.start) for point, span in starts])
        if all(s.start >= 0 and s.stop <= n for s, n in zip(spans, shape, strict=True)):
            positions = [tabulate(point, shape + run.grid.shape) for point in points]
            inside = set.contains([*positions, *symbols])
            return Selection(shape, points, None if inside.all() else inside)
    if DYNAMIC in declared or prod(map(len, bounds)) > _MAX_POINTS:
        raise Error("has a set that is too large to list, or too irregular for a dynamic shape")
    # Otherwise the points fill the tile, in the order of their images.
    grid = [along(dim, len(span), set.dims) + span.start for dim, span in enumerate(bounds)]
    inside = np.broadcast_to(set.contains([*grid, *symbols]), tuple(map(len, bounds)))
    listed = [found + span.start for found, span in zip(np.nonzero(inside), bounds, strict=True)]
    if inside.sum() != prod(declared):
        raise Error(f"has a set of {inside.sum()} points for a tile of shape {list(declared)}")
    ranks = np.lexsort(np.broadcast_arrays(*order(listed), listed[0])[-2::-1])
    shape = declared + (1,) * len(run.grid.shape)
    return Selection(declared, [Subscript(compact(p[ranks].reshape(shape))) for p in listed])


def parts_of(run: Interpreter, tile: Tile) -> list[tuple[MemoryView, Selection]]:
    """The views that a tile touches, each with the points that it holds."""
    whole, view = tile.selection, tile.view
    mask = _both(whole.mask, run.active)
    if mask is not None and not mask.any():
        return []
    if isinstance(view, MemoryView):
        return [(view, Selection(whole.shape, whole.subscripts, mask, shift=view.shift))]
    subscripts = [Subscript(_number(run, start), steps) for start, steps in whole.subscripts]
    coordinates = [tabulate(each, whole.shape + run.grid.shape) for each in subscripts]
    homeless = np.asarray(True) if mask is None else mask
    parts: dict[Hashable, tuple[MemoryView, Selection]] = {}
    for part in view.parts:
        inside = compact(np.asarray(homeless & _held(part).contains([*coordinates, *part.symbols])))
        if inside.any():
            homeless = homeless & ~inside
            corner = zip(subscripts, _held(part).bounds(part.symbols), strict=True)
            local = [Subscript(start - span.start, steps) for (start, steps), span in corner]
            selection = Selection(whole.shape, local, inside, shift=part.shift)
            # Parts that differ only in their address, or in their core, make one access.
            key = (part.tensor.place, part.tensor.strides, part.shape)
            first, others = parts.get(key, (part, None))
            selection.across = part.tensor.offset - first.tensor.offset
            parts[key] = first, _union(selection, others) if others else selection
    if homeless.any():
        raise Fault("accesses a point that no part of its view holds", run.grid.where(homeless))
    return list(parts.values())


def _union(first: Selection, second: Selection) -> Selection:
    assert first.mask is not None and second.mask is not None
    chosen = first.mask

    def either(this: Table, that: Table) -> Array:
        return compact(np.asarray(np.where(chosen, this, that)))

    pairs = zip(first.subscripts, second.subscripts, strict=True)
    subscripts = [Subscript(either(a.start, b.start), a.steps) for a, b in pairs]
    mask = compact(np.asarray(first.mask | second.mask))
    shift, across = either(first.shift, second.shift), either(first.across, second.across)
    return Selection(first.shape, subscripts, mask, shift=shift, across=across)


def _both(first: Array | None, second: Array | None) -> Array | None:
    return second if first is None else first if second is None else first & second


@rule("ktdp.load")
def load(run: Interpreter, op: Op, tile: Tile) -> Strided:
    tape, shape, result = run.tape, tile.selection.shape, None
    for view, part in parts_of(run, tile):
        if op is not tile.op and view.op:
            _expect_element(op.types[0].element, view)
        loaded = tape.load(view.tensor, part, (view.op, tile.op))
        if result is not None and part.mask is not None:
            loaded = tape.spread(
                tape.apply(np.where, [part.mask, loaded, result], loaded.element.wide), shape
            )
        result = loaded
    return result or tape.spread(np.zeros((), op.types[0].element.compute), shape)


@rule("ktdp.store")
def store(run: Interpreter, op: Op, value: Strided, tile: Tile) -> None:
    if run.shape_of(value) != tile.selection.shape:
        raise Error(f"stores {list(run.shape_of(value))} in a tile of {list(tile.selection.shape)}")
    for view, part in parts_of(run, tile):
        if view.op is None:
            raise Error("stores through a tile of a tensor, which is a value and cannot change")
        _expect_element(op.operand_types[0].element, view)
        run.tape.store(view.tensor, part, value, (view.op, tile.op))


def _expect_element(element: Element, view: MemoryView) -> None:
    assert view.op is not None
    if element is not (held := view.op.types[0].element):
        raise Error(f"has a tensor of {element} for a view of {held}")
