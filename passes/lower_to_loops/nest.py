"""One device op as a loop nest with plain strides, which is all that upstream KTIR can state."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from ktir.layout import Layout
from ktir.machine.formats import I4, Format
from ktir.machine.geometry import Geometry, Walk
from ktir.opfuncs import IDENTITY, RESTICKIFY, OpFunc
from ktir.support.memo import memoized


class Axis(NamedTuple):
    """One digit of a loop's counter. A core takes `extent` steps of `step` iterations along it.

    A loop along a stick has a digit for sticks and one for lanes, so 256 float16 are 4 steps of 64
    and 64 steps of 1. It has more digits if its elements are not in order, as when staggered.
    """

    loop: int
    step: int
    extent: int
    split: int = 1
    """How many cores lie side by side along it."""


UNIT_AXIS = Axis(loop=-1, step=1, extent=1)
"""This axis stands in for a loop under a scalar, and under an offset that no stride divides."""
BOTH_LANES = Axis(loop=-2, step=1, extent=2)
"""This axis runs along a sparse stick that holds two values. It comes last in such a tile."""


class Dim(NamedTuple):
    """A dim of a memory view. A core's tile begins at `start + slice * axis.extent`."""

    axis: Axis
    stride: int
    start: int = 0
    slices: int = 1

    @property
    def size(self) -> int:
        return self.start + self.slices * self.axis.extent


@dataclass(frozen=True, eq=False)
class NestOperand:
    """What one trip of an op sees of one operand. Strides count elements, or bytes of int4."""

    walk: Walk
    in_lx: bool
    dims: tuple[Dim, ...]
    """The dims that loops move. A gather or a scatter has `rows` in front of these."""
    axes: tuple[Axis, ...]
    """The dims of a core's tile."""
    nibble: Axis | None = None
    """The axis between the halves of each byte of int4, which the tile itself lacks."""

    @property
    def element_axes(self) -> tuple[Axis, ...]:
        return self.axes if self.nibble is None else (self.nibble, *self.axes)

    @property
    def format(self) -> Format:
        return self.walk.layout.format

    @property
    def rows(self) -> tuple[int, int] | None:
        """The size and stride of the dim that an index operand selects along."""
        layout, dim = self.walk.layout, self.walk.indexed
        return None if dim is None else (layout.size(dim), layout.stride(dim) * self.format.lanes)


@dataclass(frozen=True, eq=False)
class LoopNest:
    geometry: Geometry
    axes: tuple[Axis, ...]
    """The result's axes in the order in which they lie in memory, then the reduced ones."""
    inputs: tuple[NestOperand, ...]
    index: NestOperand | None
    result: NestOperand
    term: OpFunc | None = None
    """The op that makes each term of a sum from the `inputs`, if the two ops are one nest."""


def is_move(geometry: Geometry) -> bool:
    return geometry.compute.opfunc in (IDENTITY, RESTICKIFY)


def keeps_bits(geometry: Geometry) -> bool:
    """Whether the op is a bare load and store."""
    return is_move(geometry) and geometry.first.layout.format is geometry.result.layout.format


@memoized
def loop_nest(geometry: Geometry, in_lx: tuple[bool, ...]) -> LoopNest:
    """States an op as a nest over the digits of its loops. `in_lx` says where each operand is."""
    compute = geometry.compute
    every = [axis for loop in range(len(compute.sizes)) for axis in _digits(geometry, loop)]
    dims = [_dims(walk, lx, every) for walk, lx in zip(geometry.walks, in_lx, strict=True)]
    pair = Dim(BOTH_LANES, stride=1)
    if compute.opfunc.paired == -1:
        dims[-1] += (pair,)
    written = [dim.axis for dim in dims[-1]]
    others = dict.fromkeys([*(dim.axis for own in dims for dim in own), *every])
    others = dict.fromkeys(axis for axis in others if axis not in written)
    parallel = (*(axis for axis in others if axis.loop not in compute.reduced), *written)
    axes = (*parallel, *(axis for axis in others if axis.loop in compute.reduced))

    def view(position: int, spanned: tuple[Axis, ...] | None) -> NestOperand:
        """Describes one operand. Given `spanned`, its tile has those axes, repeating if need be."""
        walk, own = geometry.walks[position], dims[position]
        nibble = _nibble(walk)
        if nibble is not None:
            own = tuple(dim._replace(stride=dim.stride // 2) for dim in own if dim.axis != nibble)
            spanned = spanned and tuple(axis for axis in spanned if axis != nibble)
        if spanned is not None and walk.indexed is None:
            known = {dim.axis: dim for dim in own}
            own = tuple(known.get(axis, Dim(axis, stride=0)) for axis in spanned)
        elif walk.indexed is not None:
            spanned = parallel
        return NestOperand(
            walk, in_lx[position], own, spanned or tuple(d.axis for d in own), nibble
        )

    source = parallel if keeps_bits(geometry) else None
    inputs = tuple(view(position, source) for position in range(len(compute.inputs)))
    if compute.opfunc.paired == 0:
        (own,) = inputs
        inputs = (replace(own, dims=(*own.dims, pair), axes=(*own.axes, BOTH_LANES)),)
    index = None if compute.index is None else view(-2, None)
    return LoopNest(geometry, axes, inputs, index, view(-1, parallel))


def _digits(geometry: Geometry, loop: int) -> list[Axis]:
    """Cut a loop wherever some operand's stride changes, most significant digit first."""
    cuts = {1}
    for walk in (walk for walk in geometry.walks if loop in walk.widths):
        dim, nibble = walk.moves[loop].dim, _nibble(walk)
        counted = _as_counted(walk)
        cuts.update((walk.layout.grain_of(dim), counted.grain_of(dim)))
        cuts.update(digit.step for digit in counted.digits(dim))
        if nibble is not None and nibble.loop == loop:
            cuts.add(nibble.extent)
    steps = sorted((cut for cut in cuts if cut <= geometry.tile[loop]), reverse=True)
    spans = [geometry.tile[loop], *steps]
    return [
        Axis(loop, step, span // step, geometry.fold.split(loop) if step == steps[0] else 1)
        for step, span in zip(steps, spans, strict=False)
    ]


def _dims(walk: Walk, in_lx: bool, axes: list[Axis]) -> tuple[Dim, ...]:
    """Returns a dim for each axis that moves an operand, in the order of its device dims."""
    layout, lanes, sticks = walk.layout, walk.layout.format.lanes, walk.strides(in_lx)

    def placed(axis: Axis) -> tuple[int, int]:
        """Returns the device dim along which an axis moves, and its stride in elements."""
        outer, lane = axis.step, 0
        if axis.loop in walk.widths:
            outer, lane = _as_counted(walk).locate(walk.moves[axis.loop].dim, axis.step)
        dim = layout.order.index(walk.moves[axis.loop].dim) if outer else len(layout.order)
        return dim, outer * sticks[axis.loop] * lanes + lane

    moving = {axis: placed(axis) for axis in axes if axis.loop in sticks}
    offset = 0 if in_lx else (walk.offset - walk.retreat) * lanes
    dims = []
    for axis in sorted(moving, key=lambda axis: (moving[axis][0], -moving[axis][1])):
        stride = moving[axis][1]
        start, offset = divmod(offset, stride) if stride >= lanes else (0, offset)
        dims.append(Dim(axis, stride, start, 1 if in_lx else axis.split))
    if offset or not dims:
        dims.insert(0, Dim(UNIT_AXIS, lanes, offset // lanes))
    return tuple(dims)


def _as_counted(walk: Walk) -> Layout:
    """Returns the layout in whose order an op's loops count an operand's elements.

    Most ops count a staggered dim by its elements, but a restickify counts its stored positions.
    """
    by_position = walk.layout.staggered and walk.geometry.compute.opfunc is RESTICKIFY
    return replace(walk.layout, staggered=False) if by_position else walk.layout


def _nibble(walk: Walk) -> Axis | None:
    if walk.layout.format is not I4:
        return None
    innermost, _ = walk.layout.parts[-1]
    return Axis(next(n for n in walk.widths if walk.moves[n].dim == innermost), step=1, extent=2)
