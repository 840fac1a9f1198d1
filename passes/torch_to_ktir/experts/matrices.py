"""One weight matrix of every expert, as a table that each form of the product reads alike.

The table is `[slabs, rows of a slab, depth]`, with its sticks along the depth. Cores can share only
a gather's indices, so each expert is cut into many slabs. The matrix unit takes them as its first
input, either where they lie or where a gather has left them. So the vectors that they multiply are
columns.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce as fold
from math import gcd, prod
from operator import add
from typing import NamedTuple

from ktir.compute import Choice, Compute
from ktir.cost import PT_ROWS
from ktir.layout import round_up
from ktir.machine.formats import DL16, F16, FP8, I8, Format
from ktir.machine.readings import WORTH_SPREADING
from ktir.opfuncs import BY_PACKINGS, IDENTITY, LEFT, OPFUNCS, RIGHT, Kind
from ktir.passes.torch_to_ktir import moves
from ktir.passes.torch_to_ktir.builder import Builder, storage_shape
from ktir.passes.torch_to_ktir.dtypes import FLOAT16, FLOAT32
from ktir.passes.torch_to_ktir.groups import peaks_of
from ktir.passes.torch_to_ktir.indices import clipped
from ktir.passes.torch_to_ktir.loops import Cut
from ktir.passes.torch_to_ktir.narrow import in_dl16, quantised
from ktir.passes.torch_to_ktir.primitives import matmul, narrow_format, scaled
from ktir.passes.torch_to_ktir.quantize import quantised_weight, scheme_for
from ktir.passes.torch_to_ktir.tensor import Tensor
from ktir.passes.torch_to_ktir.values import Computed, DeviceValue
from ktir.passes.torch_to_ktir.view import View, common_loops, flat
from ktir.target import STICK_BYTES


class Pick(NamedTuple):
    """Which rows of which experts a product takes."""

    blocks: int
    owners: Tensor | None = None
    """The expert of each block. Without them each expert has one, and nothing is gathered."""
    cut: Cut = lambda whole: whole
    """Takes the wanted part of a tensor whose first dims are the blocks and their rows."""
    pieces: int = 1
    """Into how many pieces the depth is cut, so that one of them fits in LX."""

    def of(self, table: Tensor, experts: int) -> Tensor:
        """Gives `[blocks, slabs, rows of a slab, depth]`."""
        slabs = table.shape[0] // experts
        if (owners := self.owners) is None:
            return self.cut(table.reshape((experts, slabs, *table.shape[1:])))
        numbers = owners.unsqueeze(1) * slabs + moves.arange(owners, 0, slabs)
        if not numbers.on_host:
            numbers = numbers.reshape([prod(numbers.shape)]).dense().reshape(numbers.shape)
        rows = moves.take(table, 0, clipped(self.cut(numbers), table.shape[0]))
        step, builder = rows.view.buffer, rows.builder
        if not isinstance(step, Computed):
            return rows
        # The sticks are those that a product in place reads: each scale or bias has its own.
        lane = len(step.shape) - 1 if table.shape[2] > 1 else None
        size = prod(step.shape) * (STICK_BYTES if lane is None else step.format.bits // 8)
        if 2 * size >= WORTH_SPREADING:  # a gate takes two such gathers
            step = builder.compute(
                replace(step.compute, spread=True), step.operands, step.shape, step.format
            )
        assert isinstance(step, Computed)
        builder.choices[step] = Choice(lane)
        return rows.with_view(rows.view._replace(buffer=step))


class Matrices:
    """Weights of `[experts, height, depth]`, with their biases of `[experts, height]`."""

    def __init__(self, weights: Tensor, bias: Tensor | None) -> None:
        self.experts, self.height, depth = weights.shape
        self.slab, self.bias, self._dtype = gcd(self.height, PT_ROWS), bias, weights.dtype
        rows, scales = weights.reshape((self.experts * self.height, depth)), None
        self.format, self.target = weights.format, weights.builder.target
        if scheme := scheme_for(weights, rows):
            self.format = FP8 if scheme is FP8 else I8  # a stick of int4 holds parts of two rows
        # Zeros fill the last stick here, since a gather would not bring an upload's along.
        self.grain = max(self.format.lanes, F16.lanes)
        self.depth = round_up(depth, self.grain)
        rows = moves.pad(rows, [(0, self.depth - depth)], 0)
        if limits := self.format.limits if self.format.is_narrow else None:
            rows, scales = quantised_weight(rows.to(FLOAT32).transpose(), self.format, limits[1])
            rows, scales = rows.transpose(), self._as_table(scales, DL16)
        elif rows.dtype == FLOAT32 and rows.builder.options.rounds_products:
            (rows, scales), self.format = scaled(rows, [-1]), DL16
            scales = self._as_table(scales, scales.format)
        self.row_bytes = self.depth * self.format.bits // 8
        self._table, self._scales = self._as_table(rows, self.format), scales
        self._bias = bias and self._as_table(bias, bias.format)

    def times(self, columns: Tensor, pick: Pick, with_bias: bool = True) -> Tensor:
        """Multiplies `[groups, depth, width]` by the picked rows, of which each group has an equal
        share. The result is `[groups, rows, width]`."""
        groups, depth, width = columns.shape
        if self.format.is_narrow and width == 1:  # a narrow stick needs a loop to walk along it
            with along_columns(columns.builder, 2):
                twice = self.times(columns.expand((groups, depth, 2)), pick, with_bias)
            return twice.slice(2, 0, 1)
        columns = moves.pad(columns, [(0, self.depth - depth), (0, 0)], 0)
        if any(len(axes) > 1 for axes in columns.view.dims) or columns.view.broadcasts:
            columns = columns.dense()

        def picked(table: Tensor) -> Tensor:
            rows = pick.of(table, self.experts)
            return rows.reshape((groups, prod(rows.shape[:-1]) // groups, rows.shape[-1]))

        scales = None
        if self.format.is_narrow:
            columns, scales = _for_quantising(in_dl16(columns), self.format)
        elif self._scales:
            columns, scales = scaled(columns, [1])
        length = self.depth // pick.pieces
        terms = (
            _product(picked(self._table.slice(2, at, length)), columns.slice(1, at, length))
            for at in range(0, self.depth, length)
        )
        result = fold(add, terms)
        if scales and self._scales:
            own = picked(self._scales)
            result = result * (in_dl16(own) if self.format.is_narrow else own) * scales
        result = result.to(self._dtype)
        return result + picked(self._bias) if self._bias and with_bias else result

    def _as_table(self, rows: Tensor, format: Format) -> Tensor:
        count = self.experts * self.height
        shape = (count // self.slab, self.slab, prod(rows.shape) // count)
        stored = (shape[0], *storage_shape(shape[1:]))
        if rows.on_host and rows.host:
            upload = rows.builder.upload(rows.host, stored, format, is_table=True)
            return rows.with_view(View.of(upload, shape))
        return rows.with_view(rows.stored_as(stored, format).regroup(shape))


@contextmanager
def along_columns(builder: Builder, width: int) -> Iterator[None]:
    """Has the arithmetic that is recorded meanwhile keep the columns along its sticks, as the
    products do. With few columns the search would rather fill the sticks, which takes longer."""
    start = len(builder.steps)
    yield
    for step in builder.steps[start:]:
        if isinstance(step, Computed) and step.compute.sizes[-1:] == (width,):
            opfunc = step.compute.opfunc
            if opfunc.kind is Kind.POINTWISE and opfunc is not IDENTITY:
                builder.choices.setdefault(step, Choice(len(step.compute.sizes) - 1))


def _for_quantising(columns: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    """Gives columns that fill a narrow format's range, and the scale of each."""
    assert format.limits is not None
    scales = peaks_of(columns.transpose()).transpose() / format.limits[1]
    return columns / scales, scales


def _product(rows: Tensor, columns: Tensor) -> Tensor:
    """Multiplies `[groups, height, depth]` by `[groups, depth, width]`, in that order."""
    builder, held = rows.builder, rows.view.buffer.format
    if held.bits == 32:
        return matmul(rows, columns)
    shape = groups, _, width = (*rows.shape[:2], columns.shape[2])
    if held.is_narrow:
        opfunc, format = BY_PACKINGS[LEFT[held], RIGHT[held], None], DL16
        packed = quantised(builder, columns.view.permute(range(groups == 1, 3)), RIGHT[held])
        right = View.of(packed, columns.shape)
    else:
        opfunc, format = OPFUNCS["batchmatmul"], narrow_format(rows, columns)
        right = columns.operand(format)
    result = View.of(DeviceValue(storage_shape(shape), format), shape)
    whole = (*shape, rows.shape[2])
    placed = (rows.view, (0, 1, 3)), (right, (0, 3, 2)), (result, (0, 1, 2))
    views = [view.along(dims, 4).expand(whole) for view, dims in placed]
    loops = common_loops(views)
    assert loops is not None
    left_map, right_map, result_map = (view.regroup(flat(loops)).access() for view in views)
    sizes = flat(loops)
    compute = Compute(opfunc, sizes, (left_map, right_map), result_map, reduced=(len(sizes) - 1,))
    step = builder.compute(compute, [rows.view.buffer, right.buffer], result.buffer.shape, format)
    assert isinstance(step, Computed)
    builder.choices[step] = Choice(len(sizes) - 2 if width > 1 else None)
    dtype = FLOAT16 if held.is_narrow else columns.dtype
    return Tensor(builder, shape, dtype, result._replace(buffer=step), is_wide=columns.is_wide)
