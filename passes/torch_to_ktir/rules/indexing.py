"""Gathers, scatters, concatenation and writes into part of a tensor."""

from collections.abc import Sequence
from math import prod

import numpy as np

from ktir.dialect.aten import Slot
from ktir.passes.torch_to_ktir import moves, segments
from ktir.passes.torch_to_ktir.bounds import EXACT
from ktir.passes.torch_to_ktir.dims import (
    Along,
    Concatenation,
    Gather,
    Index,
    IndexPut,
    Lookup,
    Pad,
    Reduction,
    Scatter,
    Stack,
    Triangle,
    argument,
    last,
)
from ktir.passes.torch_to_ktir.dtypes import BOOL, INT64, is_integral
from ktir.passes.torch_to_ktir.indices import checked, on_host, require, same
from ktir.passes.torch_to_ktir.primitives import reduce
from ktir.passes.torch_to_ktir.segments import FEW, MAX, SUM
from ktir.passes.torch_to_ktir.table import Place, rule
from ktir.passes.torch_to_ktir.tensor import Tensor, where
from ktir.passes.torch_to_ktir.values import NoLowering

Indices = Sequence[Tensor | None]


def ranked(x: Tensor) -> Tensor:
    return x if x.rank else x.reshape([1])


@rule("ktir::required")
def required(x: Tensor, test: Tensor, message: str) -> Tensor:
    require(test, message)
    return x


@rule("embedding", dims=Lookup(), place=Place.DEVICE)
def embedding(table: Tensor, index: Tensor, *_: object) -> Tensor:
    return moves.take(table, 0, index)


@rule("index_select", dims=Gather(argument(1)))
def index_select(x: Tensor, dim: int, index: Tensor, *, out: Slot) -> Tensor:
    return moves.take(ranked(x), dim, index).reshape(out.shape)


@rule("gather", dims=Gather(argument(1)))
def gather(x: Tensor, dim: int, index: Tensor, _: bool, *, out: Slot) -> Tensor:
    x, index = ranked(x), ranked(index)
    for other, size in enumerate(index.shape):
        x = x if other == x.dim(dim) else x.slice(other, 0, size)
    if index.on_host or x.rank == 1 or 0 in x.shape or min(x.shape[dim], index.shape[dim]) > FEW:
        return moves.gather(x, dim, index).reshape(out.shape)
    return select_along(x, x.dim(dim), checked(index, x.shape[dim])).reshape(out.shape)


def select_along(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """Does `torch.gather` by comparing each index with every position, so sticks stay whole."""
    size = x.shape[dim]
    positions = moves.arange(x, 0, size).reshape((size, *(1,) * (x.rank - 1 - dim)))
    hits, how = (
        same(index.unsqueeze(dim + 1), positions, size),
        SUM if is_integral(x.dtype) else MAX,
    )
    chosen = where(hits, x.unsqueeze(dim), x.full((), how.neutral))
    return reduce(how.many, chosen, [dim + 1]).reshape(index.shape)


@rule("flip", "prims.rev", dims=Along(argument(1)))
def flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    return moves.flip(x, dims)


@rule("index_copy", dims=Scatter(argument(1)), linear=(0, 3))
def index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return moves.scatter(ranked(x), dim, index, ranked(source)).reshape(x.shape)


def _linear_index(x: Tensor, indices: Indices) -> tuple[list[int], int, Tensor]:
    """Restates NumPy's advanced indexing as one index into the indexed dims, merged.

    Gives an order of dims that makes those adjacent, where they start in it, and the index.
    """
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if any(index.dtype.itemsize == 1 for index in given.values()):
        raise NoLowering("a mask selects a varying number of elements")
    others = [dim for dim in range(x.rank) if dim not in given]
    start = min(given) if max(given) - min(given) < len(given) else 0
    if prod(x.shape[dim] for dim in given) > EXACT:
        given = {dim: on_host(index) for dim, index in given.items()}
    linear = None
    for dim, index in given.items():
        size, index = x.shape[dim], index.to(INT64)
        if len(given) > 1 or not index.on_host:
            index = checked(index, size, wraps=True)
        else:  # its upload checks it
            index = where(index < 0, index + size, index)
        linear = index if linear is None else linear * size + index
    assert linear is not None
    return [*others[:start], *given, *others[start:]], start, linear


def _merge(x: Tensor, start: int, count: int) -> Tensor:
    stop = start + count
    return x.reshape((*x.shape[:start], prod(x.shape[start:stop]), *x.shape[stop:]))


@rule("index.Tensor", "_unsafe_index.Tensor", dims=Index())
def index(x: Tensor, indices: Indices) -> Tensor:
    order, start, linear = _linear_index(x, indices)
    count = sum(index is not None for index in indices)
    return moves.take(_merge(x.permute(order), start, count), start, linear)


@rule("index_put", "_unsafe_index_put", dims=IndexPut(), linear=(0, 2))
def index_put(x: Tensor, indices: Indices, value: Tensor, accumulate: bool) -> Tensor:
    given = [index for index in indices if index is not None]
    if len(given) == 1 and given[0].dtype == BOOL:
        trailing = x.rank - indices.index(given[0]) - given[0].rank
        own = value.shape[max(value.rank - trailing, 0) :]
        if prod(own) == prod(value.shape):  # every chosen place gets the same
            mask, value = given[0].reshape(given[0].shape + (1,) * trailing), value.reshape(own)
            return where(mask, x + value if accumulate else value.to(x.dtype), x)
    order, start, linear = _linear_index(x, indices)
    moved = x.permute(order)
    rows = _merge(moved, start, len(given))
    shape = (*rows.shape[:start], *linear.shape, *rows.shape[start + 1 :])
    value = value.reshape(value.shape[max(value.rank - len(shape), 0) :]).expand(shape)
    value = _merge(value, start, linear.rank)
    if accumulate:
        rows, keys = rows.movedim(start, 0), linear.reshape([prod(linear.shape)])
        written = segments.accumulate(rows, keys, value.movedim(start, 0)).movedim(0, start)
    else:
        written = moves.scatter(rows, start, linear, value)
    return written.reshape(moved.shape).permute(np.argsort(order).tolist())


@rule("slice_scatter", dims=Along(argument(2)), place=Place.POSITIONS, linear=(0, 1))
def slice_scatter(
    x: Tensor, source: Tensor, dim: int, start: int | None, stop: int | None, step: int
) -> Tensor:
    positions = range(x.shape[dim])[start:stop:step]
    return moves.update(x, moves.box(x.shape, x.dim(dim), positions), source)


@rule("select_scatter", dims=Reduction(argument(2)), place=Place.POSITIONS, linear=(0, 1))
def select_scatter(x: Tensor, source: Tensor, dim: int, index: int) -> Tensor:
    at = range(x.shape[dim])[index]
    return slice_scatter(x, source.unsqueeze(x.dim(dim)), dim, at, at + 1, 1)


@rule("cat", "prims.cat", dims=Concatenation(argument(1)), place=Place.POSITIONS)
@rule("concat", "concatenate", dims=Concatenation(argument(1)))
def cat(tensors: Sequence[Tensor], dim: int, *, out: Slot) -> Tensor:
    return moves.concatenate([x.to(out.dtype) for x in tensors if 0 not in x.shape], dim)


@rule("stack", dims=Stack(), place=Place.POSITIONS)
def stack(tensors: Sequence[Tensor], dim: int, *, out: Slot) -> Tensor:
    return cat([x.unsqueeze(dim) for x in tensors], dim, out=out)


def _widths(pads: Sequence[int]) -> list[tuple[int, int]]:
    return list(zip(pads[::2], pads[1::2], strict=True))[::-1]


_PAD = Pad(lambda x, pads, *_: range(-(len(pads) // 2), 0))


@rule("constant_pad_nd", dims=_PAD, linear=(0, 2))
def constant_pad(x: Tensor, pads: Sequence[int], value: float) -> Tensor:
    return moves.pad(x, _widths(pads), value)


@rule("pad", dims=_PAD, linear=(0, 3))
def pad(x: Tensor, pads: Sequence[int], mode: str, value: float | None) -> Tensor:
    if mode == "constant":
        return constant_pad(x, pads, value or 0)
    for dim, (before, after) in enumerate(_widths(pads), -len(pads) // 2):
        if mode == "circular" and min(before, after) < 0:  # it wraps round what is left
            x = x.slice(dim, max(-before, 0), x.shape[dim] + min(before, 0) + min(after, 0))
            before, after = max(before, 0), max(after, 0)
        if before or after:
            size = x.shape[dim]
            at = moves.arange(x, -before, size + after)
            below, above = {
                "reflect": (-at, 2 * (size - 1) - at),
                "replicate": (0, size - 1),
                "circular": (at + size, at - size),
            }[mode]
            x = moves.take(x, dim, where(at < 0, below, where(at >= size, above, at)))  # type: ignore[arg-type]
    return x


@rule("roll", dims=Along(argument(2)))
def roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int]) -> Tensor:
    if not dims:
        return roll(x.reshape([prod(x.shape)]), shifts, [0]).reshape(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        size = x.shape[dim]
        if cut := -shift % size:
            x = moves.concatenate([x.slice(dim, cut, size - cut), x.slice(dim, 0, cut)], dim)
    return x


def _diagonals(x: Tensor) -> Tensor:
    """Gives the number of the diagonal that each element of a matrix lies on."""
    return moves.arange(x, 0, x.shape[-1]) - moves.arange(x, 0, x.shape[-2]).unsqueeze(1)


@rule("tril", dims=Triangle(last(2)), place=Place.POSITIONS)
def tril(x: Tensor, diagonal: int) -> Tensor:
    return where(_diagonals(x) <= diagonal, x, x.full((), 0))


@rule("triu", dims=Triangle(last(2)), place=Place.POSITIONS)
def triu(x: Tensor, diagonal: int) -> Tensor:
    return where(_diagonals(x) >= diagonal, x, x.full((), 0))
