"""Scatters of single elements, scatters that accumulate, and bags of embeddings."""

from math import inf, prod
from typing import Any

from ktir.dialect.aten import Slot
from ktir.passes.torch_to_ktir import moves
from ktir.passes.torch_to_ktir.dims import LookupGradient, Scatter, argument
from ktir.passes.torch_to_ktir.dtypes import FLOAT32, INT64, is_integral
from ktir.passes.torch_to_ktir.indices import checked, clipped, same
from ktir.passes.torch_to_ktir.primitives import reduce
from ktir.passes.torch_to_ktir.rules.indexing import index_put, ranked, select_along
from ktir.passes.torch_to_ktir.rules.rearrangements import placed
from ktir.passes.torch_to_ktir.rules.transcendentals import constant_power
from ktir.passes.torch_to_ktir.segments import (
    FEW,
    MAX,
    MIN,
    PRODUCT,
    SUM,
    accumulate,
    column,
    count_up_to,
    totals,
)
from ktir.passes.torch_to_ktir.table import rule
from ktir.passes.torch_to_ktir.tensor import Operand, Tensor, pointwise, where
from ktir.passes.torch_to_ktir.values import HostWork, NoLowering

_REDUCTIONS = {"sum": SUM, "add": SUM, "mean": SUM, "amax": MAX, "amin": MIN}
_REDUCTIONS |= {"prod": PRODUCT, "multiply": PRODUCT}
_BAG_MODES = ("sum", "mean", "amax")


def _reduced(x: Tensor, index: Tensor, rows: Tensor, name: str, with_own: bool = True) -> Tensor:
    """Does `accumulate` by PyTorch's name for a reduction. `with_own` is its `include_self`."""
    how = _REDUCTIONS[name]
    if (name == "mean" or how is PRODUCT) and is_integral(x.dtype):
        raise NoLowering(f"the device has no scatter that takes the {name} of {x.dtype}")
    if how is PRODUCT:  # in 16 bits, a partial product may overflow
        x, rows = x.to(FLOAT32), rows.to(FLOAT32)
    if with_own and name != "mean":
        return accumulate(x, index, rows, how)
    index = column(index, rows).compact(keep=[0])
    none = x.full((x.shape[0], *index.shape[1:]), 0, FLOAT32)
    counts = accumulate(none, index, none.full(index.shape, 1))
    total = accumulate(x if with_own else where(counts > 0, how.neutral, x), index, rows, how)
    return total / pointwise("maximum", counts + int(with_own), 1) if name == "mean" else total


def _scatter(
    x: Tensor, dim: int, index: Tensor, source: Operand, name: str = "", with_own: bool = True
) -> Tensor:
    """Scatters into the corner of `x` that the index covers, with the reduction `name` if any."""
    if 0 in index.shape:
        return x
    base, index, dim = ranked(x), ranked(index), x.dim(dim)
    rows = ranked(source) if isinstance(source, Tensor) else x.full(index.shape, source)
    corner, part = list(map(range, index.shape)), base
    for n, size in enumerate(index.shape):
        rows, part = rows.slice(n, 0, size), part if n == dim else part.slice(n, 0, size)
    corner[dim] = range(base.shape[dim])
    part, index, rows = (each.movedim(dim, 0) for each in (part, index, rows.to(x.dtype)))
    written = (
        _reduced(part, index, rows, name, with_own) if name else _overwritten(part, index, rows)
    )
    return moves.update(base, corner, written.movedim(0, dim)).reshape(x.shape)


def _overwritten(x: Tensor, index: Tensor, rows: Tensor) -> Tensor:
    """Gives `x` after `x[index[j, k], k] = rows[j, k]`. Of several for one place, the last wins."""
    size, count = x.shape[0], index.shape[0]
    index = checked(index, size)
    if min(size, count) > FEW:
        operands = x, moves.linear_positions(x.shape, 0, index), rows
        line, places, values = (each.reshape([prod(each.shape)]) for each in operands)
        return moves.scatter(line, 0, places, values).reshape(x.shape)
    hits = same(index.unsqueeze(1), column(moves.arange(x, 0, size), x), size)
    if not rows.view.moves(0):
        return where(reduce("max", hits, [0]).reshape(x.shape), rows.slice(0, 0, 1), x)
    numbers = column(moves.arange(x, 0, count), hits)
    last = reduce("max", where(hits, numbers, -1), [0]).reshape(x.shape)
    return where(last >= 0, select_along(rows, 0, clipped(last, count)), x)


@rule("scatter.src", "scatter.value", dims=Scatter(argument(1)), linear=(0, 3))
def scatter(x: Tensor, dim: int, index: Tensor, source: Operand, *, out: Slot) -> Tensor:
    if not index.on_host:
        return _scatter(x, dim, index, source)
    source = source if isinstance(source, Tensor) else x.full(index.shape, source)
    return placed("scatter.src", x, (dim, index), source, (), out)


rule("scatter_add", linear=(0, 3))(
    lambda x, dim, index, source: _scatter(x, dim, index, source, "sum")
)
rule("scatter.reduce", "scatter.value_reduce", "scatter_reduce.two", dims=Scatter(argument(1)))(
    lambda *args: _scatter(*args)
)


@rule("index_reduce")
def index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, name: str, with_own: bool = True
) -> Tensor:
    if 0 in source.shape:
        return x
    base, rows = (ranked(each).movedim(dim, 0) for each in (x, source))
    return _reduced(base, ranked(index), rows, name, with_own).movedim(0, dim).reshape(x.shape)


@rule("index_add", linear=(0, 3))
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float) -> Tensor:
    return index_reduce(x, dim, index, source if alpha == 1 else source * alpha, "sum")


@rule("put", linear=(0, 2))
def put(x: Tensor, index: Tensor, source: Tensor, adds: bool) -> Tensor:
    if 0 in index.shape:
        return x
    line, places, values = (each.reshape([prod(each.shape)]) for each in (x, index, source))
    return index_put(line, [places], values, adds).reshape(x.shape)


@rule("embedding_renorm")
def embedding_renorm(table: Tensor, index: Tensor, limit: float, order: float) -> Tensor:
    """Shortens the rows that are named. One that is named twice is written twice, alike."""
    if not 0 < order < inf:
        raise NoLowering(f"the device has no renorm of order {order}")
    if 0 in index.shape:
        return table
    index = checked(index.reshape([prod(index.shape)]), table.shape[0], wraps=True)
    rows = moves.take(table, 0, index).to(FLOAT32)
    like = Slot(rows.shape, FLOAT32)
    powers = constant_power(pointwise("abs", rows), order, out=like)
    norms = constant_power(reduce("sum", powers, [1]), 1 / order, out=like)
    return moves.scatter(table, 0, index, rows * where(norms > limit, limit / (norms + 1e-7), 1))


@rule("embedding_dense_backward", dims=LookupGradient())
def embedding_gradient(
    grad: Tensor, index: Tensor, size: int, padding: int, by_frequency: bool, *, out: Slot
) -> Tensor:
    index, zeros = index.reshape([prod(index.shape)]), grad.full(out.shape, 0)
    if 0 in index.shape:
        return zeros
    rows = grad.reshape((*index.shape, out.shape[1]))
    if padding >= 0:
        rows = where(column(pointwise("equal", index, padding), rows), 0, rows)
    return _reduced(zeros, index, rows, "mean" if by_frequency else "sum", not by_frequency)


def _bag_length(offsets: Tensor, count: int, bags: int) -> int | None:
    """Returns the length that all bags share, if the offsets are an `arange`."""
    source, length = offsets.host and offsets.host.source, count // bags
    if isinstance(source, HostWork) and source.call.name == "aten.arange.start_step":
        start, _, step = source.call.args[:3]
        return length if (start, step, length * bags) == (0, length, count) else None
    return None


@rule("embedding_bag", "embedding_bag.padding_idx", "_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    table: Tensor, index: Tensor, offsets: Tensor, *settings: Any, out: Slot
) -> list[Tensor | None]:
    """The three results that only the gradient reads are left out."""
    _, mode, _, weights, _, padding = (*settings, None)[:6]
    (bags, width), count, name = out.shape, prod(index.shape), _BAG_MODES[mode or 0]
    if index.rank != 1 or 0 in out.shape:
        raise NoLowering("its indices are not one list, or there is no bag")
    if not count:
        return [table.full(out.shape, 0), None, None, None]
    how, rows = _REDUCTIONS[name], moves.take(table, 0, index, spread=True)
    rows = rows if weights is None else rows * column(weights, rows)
    counted = table.full([count, 1], 1, INT64)
    # The public op counts a negative index from the end. To the others it means none.
    is_public = table.builder.origin.name.startswith("aten.embedding_bag")
    if pads := padding is not None and (padding >= 0 or is_public):
        counted = column(pointwise("notequal", index, padding % table.shape[0]), rows)
        rows = where(counted, rows, how.neutral)
    sizes: Operand
    if length := _bag_length(offsets, count, bags):
        total = reduce(how.many, rows.reshape((bags, length, width)), [1]).reshape(out.shape)
        sizes = reduce("sum", counted.to(FLOAT32).reshape((bags, length)), [1]) if pads else length
    else:
        keys, wanted = _bag_numbers(offsets.to(INT64), count), moves.arange(table, 0, bags)
        total = totals(keys, rows, wanted, bags + 1, how, ordered=True)
        sizes = column(count_up_to(keys, wanted) - count_up_to(keys, wanted - 1), total)
        sizes = totals(keys, counted.to(FLOAT32), wanted, bags + 1, SUM, True) if pads else sizes
    if isinstance(sizes, Tensor) and name != "sum":
        total = where(sizes > 0, total / sizes if name == "mean" else total, 0)
    elif name == "mean":
        total = total / sizes
    return [total, None, None, None]


def _bag_numbers(offsets: Tensor, count: int) -> Tensor:
    """Gives the bag of each index. Offsets must start at 0, never fall, and stay in the list."""
    steps = offsets.shape[0] - 1
    checked(offsets.slice(0, 0, 1), 1)
    checked(offsets, count + 1)
    if steps:
        checked(offsets.slice(0, 1, steps) - offsets.slice(0, 0, steps), count + 1)
    return count_up_to(offsets, moves.arange(offsets, 0, count)) - 1
