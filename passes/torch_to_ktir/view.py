"""Views of a device tensor that an indexing map can state, and so cost nothing.

Each dim of a view is a list of axes, outermost first, and each axis steps through one dim of the
buffer. Merging the heads of a [12, 128, 32] buffer into a [128, 384] view moves no data:

    dim 0: (128 along buffer dim 1)
    dim 1: (12 along buffer dim 0), (32 along buffer dim 2)

An op that reads the view gets one loop for each axis. A method gives None where no view will do.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from math import prod
from operator import mul
from typing import NamedTuple

from ktir.compute import Access, Advance, Subscript
from ktir.passes.torch_to_ktir.values import DeviceValue, Shape
from ktir.support.memo import memoized


class Axis(NamedTuple):
    """A run of `size` elements, which are `step` apart along one dim of the buffer."""

    size: int
    dim: int | None = None
    """The buffer's dim, or None for a broadcast."""
    step: int = 0


Axes = tuple[Axis, ...]
"""The axes of one dim. None of them has size 1."""


class View(NamedTuple):
    buffer: DeviceValue
    dims: tuple[Axes, ...]
    offsets: Shape
    """Where the view starts in each dim of the buffer."""
    advances: tuple[tuple[int, Advance], ...] = ()
    """How time loops move that start, each in one dim of the buffer."""

    @classmethod
    def of(cls, buffer: DeviceValue, shape: Shape | None = None) -> "View":
        """Views a whole buffer in row-major order, in a shape that splits or merges its dims."""
        dims = tuple(_axes(size, dim, 1) for dim, size in enumerate(buffer.shape))
        view = cls(buffer, dims, (0,) * len(dims))
        return view if shape is None or shape == buffer.shape else view.regroup(shape)

    @classmethod
    def through(cls, buffer: DeviceValue, access: Access, sizes: Shape) -> "View":
        """Views the elements that an indexing map reads, with a dim for each of the op's loops."""
        moves = {loop: (dim, step) for dim, s in enumerate(access) for loop, step in s.terms}
        dims = tuple(_axes(size, *moves.get(loop, (None, 0))) for loop, size in enumerate(sizes))
        advances = tuple((dim, each) for dim, s in enumerate(access) for each in s.advances)
        return cls(buffer, dims, tuple(s.offset for s in access), advances)

    @property
    def shape(self) -> Shape:
        return tuple(prod(axis.size for axis in axes) for axes in self.dims)

    @property
    def axes(self) -> list[Axis]:
        return [axis for axes in self.dims for axis in axes]

    @property
    def broadcasts(self) -> bool:
        return any(axis.dim is None for axes in self.dims for axis in axes)

    @property
    def distinct(self) -> int:
        """Counts the view's elements, without the repeats of its broadcasts."""
        return prod(axis.size for axis in self.axes if axis.dim is not None)

    def moves(self, dim: int) -> bool:
        """Whether the elements can differ along a dim."""
        return any(axis.dim is not None for axis in self.dims[dim])

    @property
    def is_whole(self) -> bool:
        """Tells whether the view holds each element of the buffer once."""
        return not self.broadcasts and prod(self.shape) == prod(self.buffer.shape)

    @property
    def is_row_major(self) -> bool:
        """Tells whether the view is the whole buffer in the buffer's own order."""
        return _coalesce(self.axes) == View.of(self.buffer).axes

    @property
    def is_permutation(self) -> bool:
        """Tells whether the view's dims are the buffer's, in any order."""
        dims = [axes for axes in View.of(self.buffer).dims if axes]
        return not self.broadcasts and sorted(filter(None, self.dims)) == sorted(dims)

    def own_dim(self, dim: int) -> int | None:
        """Returns the dim of the buffer that this dim walks from end to end, if there is one."""
        match self.dims[dim]:
            case (Axis(size, int(own), _),) if size == self.buffer.shape[own]:
                return own
        return None

    def permute(self, order: Sequence[int]) -> "View":
        return self._replace(dims=tuple(self.dims[dim] for dim in order))

    def along(self, loops: Sequence[int], count: int) -> "View":
        """Puts the view's dims at these places among `count` dims, the others being of size 1."""
        placed = dict(zip(loops, self.dims, strict=True))
        return self._replace(dims=tuple(placed.get(loop, ()) for loop in range(count)))

    def expand(self, shape: Shape) -> "View":
        dims = ((),) * (len(shape) - len(self.dims)) + self.dims
        return self._replace(
            dims=tuple(axes or _axes(size) for axes, size in zip(dims, shape, strict=True))
        )

    def reshape(self, shape: Shape) -> "View | None":
        dims = _reshaped(self.dims, tuple(shape))
        return None if dims is None else View(self.buffer, dims, self.offsets, self.advances)

    def regroup(self, shape: Shape) -> "View":
        """Reshapes the view, where the caller knows that this needs no copy."""
        view = self.reshape(shape)
        assert view is not None
        return view

    def slice(self, dim: int, start: int, count: int, step: int = 1) -> "View | None":
        """Takes `count` elements of a dim from `start`, or returns None if no view has them.

        Of 12 heads of 32 that are merged into one dim, 64 from 32 are two whole heads, and 16 from
        40 lie within one. But 32 from 16 straddle two, which no axes can state.
        """
        offsets, kept = list(self.offsets), list[Axis]()
        inner = prod(axis.size for axis in self.dims[dim])
        for axis in self.dims[dim]:
            inner //= axis.size
            first, start = divmod(start, inner)
            if axis.dim is not None:
                offsets[axis.dim] += first * axis.step
            if start + (count - 1) * step < inner:
                continue  # all that is left lies within one step of this axis
            if step % inner == 0:
                kept += _axes(count, axis.dim, axis.step * step // inner)
                count = 1
            elif inner % step == 0 and start < step and count % (inner // step) == 0:
                kept += _axes(count // (inner // step), axis.dim, axis.step)
                count = inner // step
            else:
                return None
        dims = (*self.dims[:dim], tuple(kept), *self.dims[dim + 1 :])
        view = self._replace(dims=dims, offsets=tuple(offsets))
        return view if view.nests() else None

    def first(self, dims: Iterable[int]) -> "View":
        """Cuts these dims down to their first element."""
        cut = set(dims)
        return self._replace(dims=tuple(() if n in cut else a for n, a in enumerate(self.dims)))

    def access(self) -> Access:
        """Returns the indexing map, with a loop for each dim. No dim may have several axes."""
        terms: list[list[tuple[int, int]]] = [[] for _ in self.offsets]
        for loop, axes in enumerate(self.dims):
            for axis in axes:
                if axis.dim is not None:
                    terms[axis.dim].append((loop, axis.step))
        return tuple(
            Subscript(tuple(terms[dim]), at, advances=self._advances(dim) if self.advances else ())
            for dim, at in enumerate(self.offsets)
        )

    def _advances(self, dim: int) -> tuple[Advance, ...]:
        """Adds up the advances along a dim of the buffer, to one for each time loop."""
        merged: dict[int, Advance] = {}
        for own in sorted(advance for at, advance in self.advances if at == dim):
            before = merged.get(own.depth, own._replace(step=0))
            merged[own.depth] = own._replace(step=before.step + own.step)
        return tuple(advance for advance in merged.values() if advance.step)

    def nests(self) -> bool:
        """Whether a map can state the axes that share a dim of the buffer."""
        axes = sorted((a.dim, a.step, a.size) for a in self.axes if a.dim is not None)
        return all(
            dim != other or (outer % step == 0 and outer // step >= size)
            for (dim, step, size), (other, outer, _) in pairwise(axes)
        )


def common_loops(views: Sequence[View]) -> list[Shape] | None:
    """Returns, for each dim of views of one shape, the fewest loops that walk them all.

    If a dim of 24 is the axes (2, 12) in one view and (6, 4) in another, its loops are (2, 3, 4).
    With (2, 12) and (3, 8) no loops suit both, and the result is None.
    """
    loops = []
    for alike in zip(*(view.dims for view in views), strict=True):
        cuts = {cut for axes in alike for cut in accumulate((a.size for a in axes[::-1]), mul)}
        steps = list(pairwise(sorted({1, *cuts}, reverse=True)))
        if any(outer % inner for outer, inner in steps):
            return None
        loops.append(tuple(outer // inner for outer, inner in steps))
    return loops


def flat(loops: Iterable[Shape]) -> Shape:
    return tuple(size for sizes in loops for size in sizes)


@memoized
def _reshaped(given: tuple[Axes, ...], shape: Shape) -> tuple[Axes, ...] | None:
    pending, dims = _coalesce(axis for axes in given for axis in axes), []
    for size in reversed(shape):
        axes: list[Axis] = []
        while size > 1:
            axis = pending.pop()
            if size % axis.size:
                if axis.size % size:
                    return None
                pending.append(Axis(axis.size // size, axis.dim, axis.step * size))
                axis = axis._replace(size=size)
            axes.append(axis)
            size //= axis.size
        dims.append(tuple(reversed(axes)))
    return tuple(reversed(dims))


def _axes(size: int, dim: int | None = None, step: int = 0) -> Axes:
    return () if size == 1 else (Axis(size, dim, step),)


def _coalesce(axes: Iterable[Axis]) -> list[Axis]:
    merged: list[Axis] = []
    for axis in axes:
        if merged and merged[-1].dim == axis.dim and merged[-1].step == axis.step * axis.size:
            axis = axis._replace(size=merged.pop().size * axis.size)
        merged.append(axis)
    return merged
