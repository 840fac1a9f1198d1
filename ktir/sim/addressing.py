"""From subscripts to addresses: strides where they are linear, and a table of rows where not."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np

from ktir.machine.formats import Array
from ktir.sim.affine import Expr, Table, compact
from ktir.sim.decode import Op
from ktir.sim.faults import Fault
from ktir.sim.grid import Grid
from ktir.sim.pointers import Binding, Reach, highest, lowest
from ktir.sim.tensors import Shape, Strided, along
from ktir.support.memo import memoized


class Subscript(NamedTuple):
    """`start + sum(step * position along axis)`.

    The start is an integer, a known table over the tile and the cores, or a tensor of indices.
    """

    start: Any = 0
    steps: tuple[tuple[int, int], ...] = ()


@dataclass
class Selection:
    """For each point of `shape` on each core, one element of a tensor or of a memory view."""

    shape: Shape
    subscripts: Sequence[Subscript]
    mask: Array | None = None
    """The points and cores that take part, if not all do."""
    cores: Array | None = None
    """The core whose elements each core selects, if not its own."""
    shift: Table = 0
    """Elements to add to every address."""
    across: Table = 0
    """Elements from the LX that the view names to the one that holds each point."""


def subscript(expr: Expr, inputs: Sequence[Subscript], shape: Shape) -> Subscript:
    """An affine expression of subscripts whose starts are known. `shape` includes the cores."""
    if expr.input is not None:
        return inputs[expr.input]
    if expr.curved:
        return Subscript(compact(np.asarray(expr([tabulate(each, shape) for each in inputs]))))
    steps = [(axis, step * by) for n, by in expr.steps for axis, step in inputs[n].steps]
    return Subscript(expr([each.start for each in inputs]), tuple(steps))


def axis_subscripts(rank: int) -> list[Subscript]:
    return [Subscript(0, ((axis, 1),)) for axis in range(rank)]


def tabulate(subscript: Subscript, shape: Shape) -> Table:
    terms = (along(axis, shape[axis], len(shape)) * step for axis, step in subscript.steps)
    table: Table = sum(terms, subscript.start)
    return table


@dataclass
class Rows:
    """Elements that strides alone cannot find. A table gives the start of each strided row."""

    base: Strided
    axes: Shape
    """The axes of the table. The others run along a row."""
    table: Array
    mask: Array | None
    indices: list[tuple[Array, int, range]]
    """Indices that are read at run time: their array, stride and allowed values."""
    reach: Reach | None
    """What is touched if all the indices are zero."""
    op: Op
    grid: Grid

    def __post_init__(self) -> None:
        shape, strides = self.base.shape, self.base.strides
        self.row_axes = tuple(axis % len(shape) for axis in self.base.order)
        self.row_axes = tuple(axis for axis in self.row_axes if axis not in self.axes)
        self.row_shape = tuple(shape[axis] for axis in self.row_axes)
        self.row_strides = tuple(strides[axis] for axis in self.row_axes)
        self.table_shape = tuple(n if axis in self.axes else 1 for axis, n in enumerate(shape))
        self.chosen: Array | EllipsisType = ...
        if self.mask is not None:
            self.chosen = self.on_axes(self.mask)

    def on_axes(self, table: Array) -> Array:
        spread = np.broadcast_to(table, self.table_shape)
        return spread.reshape([self.table_shape[axis] for axis in self.axes])

    def offsets(self) -> Array:
        """At run time: the table, with the indices added in."""
        moved: Table = 0
        for indices, stride, allowed in self.indices:
            if self.mask is not None:
                indices = np.where(self.mask, indices, allowed.start)
            if indices.min() < allowed.start or indices.max() >= allowed.stop:
                wrong = (indices < allowed.start) | (indices >= allowed.stop)
                message = f"has index {indices[wrong][0]} for a dim of size {len(allowed)}"
                raise Fault(message, self.grid.where(wrong), self.op)
            moved = moved + indices.astype(np.int64) * stride
        if self.reach and isinstance(place := self.base.place, Binding):
            (start, stop, op, grid), bytes = self.reach, moved * self.base.element.size
            place.check(Reach(start + bytes, stop + bytes, op, grid))
        return np.asarray(self.table + moved)

    def find(self) -> tuple[Array, Array]:
        """At run time: an array with a row starting at every element, and the rows to pick."""
        starts = self.on_axes(self.offsets())[self.chosen]
        place, size = self.base.place, self.base.element.size
        length = sum(
            (n - 1) * step for n, step in zip(self.row_shape, self.row_strides, strict=True)
        )
        shape = (len(place.bytes) // size - length, *self.row_shape)
        strides = [step * size for step in (1, *self.row_strides)]
        window = np.ndarray(shape, self.base.element.storage, place.bytes, 0, strides)
        return window, starts + (self.base.offset + place.offset // size)

    def arranged(self, tensor: Strided) -> Array:
        """A tensor of the selected shape, as an array with the table's axes first."""
        axes = self.axes + self.row_axes
        shape, strides = self.base.shape, tensor.strides_in(self.base.shape)
        return tensor.array(tuple(shape[a] for a in axes), tuple(strides[a] for a in axes))


class Located(NamedTuple):
    elements: Strided | Rows
    pinned: dict[int, int]
    """The core axes on which only one position takes part, and which."""


def locate(source: Strided, selection: Selection, grid: Grid, op: Op) -> Located:
    """Find the selected elements, and refuse any outside the source or outside its buffer."""
    shape, rank = selection.shape + grid.shape, len(selection.subscripts)
    mask = None if selection.mask is None or selection.mask.all() else selection.mask
    if not prod(shape):
        return Located(source.viewed(shape, (0,) * len(shape)), {})
    strides, table, indices = [0] * len(selection.shape), selection.shift, []
    for dim, (start, steps) in enumerate(selection.subscripts):
        size, stride = source.shape[dim], source.strides[dim]
        if isinstance(start, Strided):
            indices.append((start.array(), stride, range(size)))
            continue
        if type(start) is not int and not start.ndim:
            start = int(start)
        low, high = _extremes(start, steps, shape, mask)
        if lowest(low) < 0 or lowest(high) < 0 or highest(high) >= size:  # `high` may wrap round
            span = f"{lowest(low)} to {highest(high)}"
            message = f"accesses positions {span} of dim {dim}, outside its size of {size}"
            raise Fault(message, grid.where((low < 0) | (high >= size)), op)
        table = table + start * stride
        for axis, step in steps:
            strides[axis] += step * stride
    reach = None
    if isinstance(source.place, Binding):
        low, high = _extremes(table, tuple(enumerate(strides)), shape, mask)
        reach = Reach(low * source.element.size, (high + 1) * source.element.size, op, grid)
        if not indices:
            source.place.reach(reach)
    core_strides, table = source.strides[rank:], table + selection.across
    if selection.cores is not None:
        digits = np.unravel_index(selection.cores, grid.shape) if grid.shape else ()
        table = sum((d * stride for d, stride in zip(digits, core_strides, strict=True)), table)
        core_strides = (0,) * len(core_strides)
    strides += core_strides
    pinned = {} if mask is None or indices else _pinned(mask, len(grid.shape))
    for axis, position in pinned.items():
        table = _pin(np.asarray(table), axis, position) + strides[axis] * position
        mask = _pin(np.asarray(mask), axis, position)
        strides[axis] = 0
    if mask is not None and mask.all():
        mask = None
    if mask is None and not indices and (linear := _linear(table)) is not None:
        first, slopes = linear
        for axis, step in enumerate(slopes, -len(slopes)):
            strides[axis] += step
        return Located(source.viewed(shape, tuple(strides), first), pinned)
    table = compact(np.asarray(table))
    varying = [table, *(array for array, _, _ in indices), *([] if mask is None else [mask])]
    axes = {axis for axis, stride in enumerate(strides) if stride < 0}
    axes |= {a for t in varying for a, n in enumerate(t.shape, len(shape) - t.ndim) if n > 1}
    steps = tuple((axis, strides[axis]) for axis in axes)
    table = np.asarray(tabulate(Subscript(table, steps), shape))
    base = Strided(source.place, source.offset, shape, tuple(strides), source.element)
    late = reach if indices else None
    return Located(Rows(base, tuple(sorted(axes)), table, mask, indices, late, op, grid), pinned)


def _extremes(
    start: Table, steps: Sequence[tuple[int, int]], shape: Shape, mask: Array | None
) -> tuple[Table, Table]:
    """Tables of the least and the greatest value of a subscript, where the mask holds."""
    below = above = 0
    tables = [table for table in (start, mask) if isinstance(table, np.ndarray)]
    for axis, step in steps:
        if any(t.ndim >= len(shape) - axis and t.shape[axis - len(shape)] > 1 for t in tables):
            start = start + along(axis, shape[axis], len(shape)) * step
        elif step < 0:
            below += step * (shape[axis] - 1)
        else:
            above += step * (shape[axis] - 1)
    if mask is not None and type(start) is not int:
        start, mask = np.broadcast_arrays(start, mask)
        start = np.where(mask, start, start[mask].min())
    return start + below, start + above


def _pinned(mask: Array, core_axes: int) -> dict[int, int]:
    pinned = {}
    for axis in range(-min(core_axes, mask.ndim), 0):
        others = tuple(other for other in range(-mask.ndim, 0) if other != axis)
        if mask.shape[axis] > 1 and len(used := np.flatnonzero(mask.any(others))) == 1:
            pinned[axis] = int(used[0])
    return pinned


def _pin(table: Array, axis: int, position: int) -> Array:
    varies = table.ndim >= -axis and table.shape[axis] > 1
    return table.take([position], axis) if varies else table


def _linear(table: Table) -> tuple[int, Shape] | None:
    """A table's first entry and its step along each axis, if those account for all of it."""
    if isinstance(table, int) or not table.ndim:
        return int(table), ()
    first = int(table.flat[0])
    steps = _steps(table.shape, (table - first).astype(np.int64).tobytes())
    return None if steps is None else (first, steps)


@memoized
def _steps(shape: Shape, data: bytes) -> Shape | None:
    table = np.frombuffer(data, np.int64).reshape(shape)
    steps = tuple(int(table.take(min(1, n - 1), axis).flat[0]) for axis, n in enumerate(shape))
    expected = tabulate(Subscript(0, tuple(enumerate(steps))), shape)
    return steps if np.array_equal(table, expected) else None
