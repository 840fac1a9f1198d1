"""Moves the tiles of all cores between memory and arrays in the axes of an op's `Space`."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import numpy as np

from ktir.errors import CheckError
from ktir.machine.formats import Array
from ktir.superdsc.interpreter.memory import CORES, HBM_BYTES, LX_BYTES, ByteStore, reach
from ktir.superdsc.interpreter.operation import Operand

Slices = tuple[slice, ...]


def _interleave(slices: tuple[int, ...], tile: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for pair in zip(slices, tile, strict=True) for size in pair)


def slice_strides(operand: Operand, starts: Array) -> list[int] | None:
    """Gives the stride of each slice axis, if one compact strided view can reach every tile."""
    starts = starts - starts.flat[0]
    steps = [
        int(starts.flat[prod(starts.shape[axis + 1 :])]) if count > 1 else 0
        for axis, count in enumerate(starts.shape)
    ]
    regular = np.array_equal(
        starts.ravel(), steps @ np.indices(starts.shape).reshape(len(steps), -1)
    )
    compact = reach(starts.shape, steps) <= CORES * max(operand.footprint, LX_BYTES)
    return steps if regular and compact and min(steps) >= 0 else None


@dataclass
class Tiles:
    """An operand at known addresses. `index` holds the pages, if the operand is indexed."""

    operand: Operand
    memory: ByteStore
    starts: Array
    steps: list[int] | None
    """What `slice_strides` gives for these starts."""
    index: Array | None = None

    def load(self) -> Array:
        """A copy of the stored elements. Cores that share a tile share one entry."""
        steps = self.steps
        if steps is not None:
            return self._load((slice(None),) * (2 * len(steps)), self.starts, steps)
        values = np.empty(self.full_shape, self.operand.format.storage)
        for where, start in self._each_core():
            values[where] = self._load(where, start, [0] * start.ndim)
        return values

    def store(self, values: Array) -> None:
        values = np.broadcast_to(values, self.full_shape)
        steps = self.steps
        if steps is not None and self.index is None:
            view = self._view(self.starts, steps)[0]
            view[...] = values.reshape(view.shape)
            return
        for where, start in self._each_core():
            view = self._view(start, [0] * start.ndim)
            if self.index is None:
                view[0] = values[where].reshape(view.shape[1:])
            else:
                tile = self._in_digits(values[where])
                np.put_along_axis(view, self._pages(where), tile, axis=0)

    def _load(self, where: Slices, starts: Array, steps: list[int]) -> Array:
        starts = starts[tuple(slice(None if step else 1) for step in steps)]
        view = self._view(starts, steps)
        shape = _interleave(starts.shape, self.operand.shape)
        if self.index is None:
            return np.array(view[0], order="C").reshape(shape)
        pages = self._pages(where)
        shape = np.broadcast_shapes(shape, self._index_of(where).shape)
        return np.take_along_axis(view, pages, axis=0).reshape(shape)

    @property
    def full_shape(self) -> tuple[int, ...]:
        shape = _interleave(self.starts.shape, self.operand.shape)
        return shape if self.index is None else np.broadcast_shapes(shape, self.index.shape)

    def _each_core(self) -> Iterator[tuple[Slices, Array]]:
        for position in np.ndindex(self.starts.shape):
            own = tuple(slice(n, n + 1) for n in position)
            yield tuple(part for n in own for part in (n, slice(None))), self.starts[own]

    def _view(self, starts: Array, steps: list[int]) -> Array:
        """Axes: the page, then for each dim its slice and its digits."""
        operand = self.operand
        pages = 1 if self.index is None else self._page_count()
        axes = [(pages, operand.page or 0)]
        for count, step, digits in zip(starts.shape, steps, operand.digits.values(), strict=True):
            axes += [(count, step), *(digits or [(1, 0)])]
        shape, strides = zip(*axes, strict=True)
        start = int(starts.flat[0])
        return self.memory.view(start, operand.format.storage, shape, strides, operand.addresses)

    def _page_count(self) -> int:
        assert self.index is not None and self.operand.page is not None
        last = int(self.index.max())
        if last * self.operand.page >= HBM_BYTES:
            raise CheckError(
                f"{self.operand.node}: index {last} is outside the device's memory,"
                " or comes from memory that nothing wrote"
            )
        return last + 1

    def _index_of(self, where: Slices) -> Array:
        assert self.index is not None
        sizes = zip(where, self.index.shape, strict=True)
        return self.index[tuple(part if size > 1 else slice(None) for part, size in sizes)]

    def _pages(self, where: Slices) -> Array:
        return self._in_digits(self._index_of(where))

    def _in_digits(self, values: Array) -> Array:
        """Reshape from the axes of the space to those of `_view`."""
        shape = [1]
        for dim, digits in enumerate(self.operand.digits.values()):
            slices, tile = values.shape[2 * dim : 2 * dim + 2]
            parts = [size if tile > 1 else 1 for size, _ in digits]
            shape += [slices, *(parts or [tile])]
        return values.reshape(shape)
