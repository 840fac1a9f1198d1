"""A value on every core at once: strides over a place, with the core's digits as the last axes.

A 16x64 tile on a grid of 4x8 has shape (16, 64, 8, 4). An axis along which the value does not
change has stride 0, so what cores share is stored, converted and computed once. Axes are aligned
from the right, as in NumPy, which makes a scalar broadcast against any tensor.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np
from numpy.typing import ArrayLike

from ktir.errors import Error
from ktir.machine.formats import Array
from ktir.sim.elements import Element, element_of
from ktir.sim.memory import Constant, Lease, Place
from ktir.support.memo import memoized

Shape = tuple[int, ...]


@dataclass(eq=False)
class Strided:
    """Offsets and strides count elements. Nothing is copied or converted until someone must."""

    place: Place
    offset: int
    shape: Shape
    strides: Shape
    element: Element
    rounding: Element | None = None
    """A narrower type that the stored values have yet to be rounded to."""
    lease: Lease | None = None
    grades: "Strided | None" = None
    """In a checked run, how far each element can be trusted. None means entirely."""

    @classmethod
    def constant(cls, values: ArrayLike) -> "Strided":
        array = np.asarray(values)
        distinct = np.array(array[tuple(slice(None if s else 1) for s in array.strides)], order="C")
        strides = dense_strides(distinct.shape, tuple(range(array.ndim)))
        return cls(Constant.of(distinct), 0, array.shape, strides, element_of(array.dtype))

    @property
    def extents(self) -> Shape:
        """The shape, with 1 along the axes where nothing changes."""
        return extents(self.shape, self.strides)

    @property
    def count(self) -> int:
        return prod(self.extents)

    @property
    def order(self) -> Shape:
        """The axes that move, outermost in memory first, numbered from the right."""
        return _order(self.shape, self.strides)

    def is_dense_along(self, run: Shape, step: int = 1) -> bool:
        """Whether these axes, if there are any, walk elements that lie `step` apart."""
        dense = dense_strides(self.shape, run)
        return bool(run) and all(self.strides[axis] == dense[axis] * step for axis in run)

    def viewed(self, shape: Shape, strides: Shape, offset: int = 0) -> "Strided":
        offset += self.offset
        return Strided(self.place, offset, shape, strides, self.element, self.rounding, self.lease)

    def sliced(self, axis: int, start: int, stop: int) -> "Strided":
        shape = list(self.shape)
        shape[axis] = stop - start
        return self.viewed(tuple(shape), self.strides, start * self.strides[axis])

    def strides_in(self, shape: Shape) -> Shape:
        """The strides once broadcast to a shape."""
        if shape == self.shape:
            return self.strides
        own = (stride * (size > 1) for size, stride in zip(self.shape, self.strides, strict=True))
        return (0,) * (len(shape) - len(self.shape)) + tuple(own)

    def array(self, shape: Shape | None = None, strides: Shape | None = None) -> Array:
        """The stored elements in NumPy, without their repeats unless a shape is given."""
        size = self.element.size
        return np.ndarray(
            self.extents if shape is None else shape,
            self.element.storage,
            self.place.bytes,
            self.place.offset + self.offset * size,
            [stride * size for stride in (self.strides if strides is None else strides)],
        )


Value = Strided | Array
"""An array is a value that is known while tracing, as all index arithmetic is."""


def as_tensor(value: Value) -> Strided:
    return value if isinstance(value, Strided) else Strided.constant(value)


@memoized
def extents(shape: Shape, strides: Shape) -> Shape:
    return tuple(n if stride or not n else 1 for n, stride in zip(shape, strides, strict=True))


@memoized
def _order(shape: Shape, strides: Shape) -> Shape:
    moving = [axis for axis in range(-len(shape), 0) if shape[axis] > 1 and strides[axis]]
    return tuple(sorted(moving, key=lambda axis: -abs(strides[axis])))


@memoized
def dense_strides(shape: Shape, order: Shape) -> Shape:
    """Strides that pack a shape with its axes in this order, after any that the order omits."""
    rank = len(shape)
    listed = [axis % rank for axis in order if axis >= -rank]
    strides, step = [0] * rank, 1
    for axis in reversed([axis for axis in range(rank) if axis not in listed] + listed):
        if shape[axis] != 1:
            strides[axis] = step
            step *= shape[axis]
    return tuple(strides)


@memoized
def coalesce(shape: Shape, *strides: Shape) -> tuple[Shape, ...]:
    """The fewest loops that walk these arrays together, in the memory order of the first.

    Returns the loops' sizes, then each array's strides.
    """
    loops = [loop for loop in zip(shape, *strides, strict=True) if loop[0] != 1]
    merged: list[Shape] = []
    for size, *steps in sorted(loops, key=lambda loop: [-abs(step) for step in loop[1:]]):
        if merged and list(merged[-1][1:]) == [step * size for step in steps]:
            size *= merged.pop()[0]
        merged.append((size, *steps))
    return tuple(zip(*merged or [(1, *(0 for _ in strides))], strict=True))


@memoized
def is_injective(shape: Shape, strides: Shape) -> bool:
    """True if each stride steps over all that the smaller ones reach."""
    reach = 0
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if size > 1 and stride <= reach:
            return False
        reach += stride * (size - 1)
    return True


def innermost_run(shape: Shape, axes: Shape, lanes: int) -> Shape:
    """Gives the fewest last axes that make up whole vectors of `lanes`, or none if no axes do.

    A kernel walks those as one loop. A stick of float32 may have axes of 8 and 4, for example.
    """
    runs = (axes[start:] for start in reversed(range(len(axes))))
    return next((run for run in runs if prod(shape[axis] for axis in run) % lanes == 0), ())


def broadcast(shapes: Iterable[Shape]) -> Shape:
    return _broadcast(frozenset(shapes))


@memoized
def _broadcast(shapes: frozenset[Shape]) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(map(_common_size, columns))


def _common_size(sizes: Sequence[int]) -> int:
    if len(distinct := set(sizes) - {1}) > 1:
        raise Error(f"has operands whose sizes {sorted(distinct)} do not match")
    return distinct.pop() if distinct else 1


def along(axis: int, size: int, rank: int) -> Array:
    """0, 1, ... along one axis of an array of this rank."""
    return np.arange(size).reshape([size if n == axis % rank else 1 for n in range(rank)])


def reshaped_strides(shape: Shape, strides: Shape, new_shape: Shape) -> Shape | None:
    """Strides for the same row-major sequence of elements in another shape, if there are any."""
    runs = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size != 1]
    found, (length, step) = [], (1, 0)
    for size in reversed(new_shape):
        if not size:
            return (0,) * len(new_shape)
        while length % size:
            more, stride = runs.pop()
            if length > 1 and stride != step * length:
                return None
            length, step = length * more, step if length > 1 else stride
        found.append(step if size > 1 else 0)
        length, step = length // size, step * size
    return tuple(reversed(found))
