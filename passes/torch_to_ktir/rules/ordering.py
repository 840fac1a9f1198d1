"""Sorts, the statistics that follow from a sort, searches and histograms."""

from math import isfinite, nan, prod

from ktir.dialect.aten import Slot
from ktir.passes.torch_to_ktir import moves
from ktir.passes.torch_to_ktir.bounds import EXACT
from ktir.passes.torch_to_ktir.dims import Along, Reduction, argument, every_dim
from ktir.passes.torch_to_ktir.dtypes import FLOAT32, is_integral, result_dtype
from ktir.passes.torch_to_ktir.indices import require
from ktir.passes.torch_to_ktir.primitives import reduce
from ktir.passes.torch_to_ktir.rules.arithmetic import (
    equal,
    floor,
    is_finite,
    maximum,
    minimum,
)
from ktir.passes.torch_to_ktir.rules.indexing import gather, ranked, select_along
from ktir.passes.torch_to_ktir.sorting import as_integers, exact_floats, sort
from ktir.passes.torch_to_ktir.table import declare, rule
from ktir.passes.torch_to_ktir.tensor import Operand, Tensor, where
from ktir.passes.torch_to_ktir.values import NoLowering, Shape

_NEXT_FLOAT = 1.25 * 2.0**-24
"""Adding this share of a float32, or taking it off, gives the next float32."""

rule("sort", dims=Along(argument(1)))(sort)
rule("sort.stable", dims=Along(argument(2)))(lambda x, _, *args: sort(x, *args))
rule("argsort", dims=Along(argument(1)))(lambda *args: sort(*args)[1])
rule("argsort.stable", dims=Along(argument(2)))(lambda x, _, *args: sort(x, *args)[1])
declare("msort", dims=Along(lambda _: [0]))


def _count(tests: Tensor, dim: int) -> Tensor:
    return reduce("sum", tests.to(FLOAT32), [dim])


@rule("kthvalue", dims=Reduction(argument(2)))
def kthvalue(x: Tensor, k: int, dim: int, _: bool, *, out: Slot) -> list[Tensor]:
    return [each.slice(dim, k - 1, 1).reshape(out.shape) for each in sort(ranked(x), dim)]


def _median(name: str, skips_nan: bool) -> None:
    @rule(f"{name}.dim", dims=Reduction(argument(1)))
    def along(x: Tensor, dim: int, _: bool, *, out: Slot) -> list[Tensor]:
        """Takes the lower of two middle elements, or the first NaN unless those are skipped."""
        x, dim = ranked(x), x.dim(dim)
        size = x.shape[dim]
        if is_integral(x.dtype):
            return kthvalue(x, (size + 1) // 2, dim, False, out=out)
        numbers = _count(equal(x, x), dim)
        middle = floor((numbers - 1) * 0.5)
        rank = middle if skips_nan else where(numbers < size, numbers, middle)
        value, position = (
            select_along(each.to(FLOAT32), dim, as_integers(rank, 0, size - 1)).reshape(out.shape)
            for each in sort(x, dim)
        )
        return [value, as_integers(position, 0, size - 1)]

    @rule(name, dims=Reduction(every_dim))
    def whole(x: Tensor, *, out: Slot) -> Tensor:
        return x.full((), nan) if 0 in x.shape else along(x.flatten(), 0, False, out=out)[0]


_median("median", skips_nan=False)
_median("nanmedian", skips_nan=True)


def _expect_room(like: Tensor, shape: Shape) -> None:
    if max(shape) >= EXACT or moves.is_bulky(like, prod(shape) // like.format.lanes):
        raise NoLowering("the device would have to compare too many pairs")


@rule("searchsorted.Tensor", "searchsorted.Scalar")
def searchsorted(
    edges: Tensor,
    x: Operand,
    _as_int32: bool,
    right: bool,
    side: str | None = None,
    order: Tensor | None = None,
    *,
    out: Slot,
) -> Tensor:
    """Halves each element's range as PyTorch does, and so agrees even if the edges do not rise."""
    if not (size := edges.shape[-1]):
        return edges.full(out.shape, 0, out.dtype)
    dtype = result_dtype([edges, x])
    x = x if isinstance(x, Tensor) else edges.full((), x, dtype)
    edges, x = (exact_floats(each if is_integral(dtype) else each.to(dtype)) for each in (edges, x))
    x = x if edges.rank > 1 else x.flatten()
    if size >= EXACT // 2:
        raise NoLowering("float32 cannot count so many edges")
    edges = gather(edges, -1, order, False, out=Slot(edges.shape, FLOAT32)) if order else edges
    start, stop = x.full(x.shape, 0), x.full(x.shape, size)
    for _ in range(size.bit_length()):
        middle = floor((start + stop) * 0.5)
        at = as_integers(middle, 0, size - 1)
        edge = gather(edges, -1, at, False, out=Slot(x.shape, FLOAT32))
        is_beyond = edge > x if right or side == "right" else edge >= x
        start = where(is_beyond, start, minimum(middle + 1, stop))
        stop = where(is_beyond, middle, stop)
    return as_integers(start, 0, size).reshape(out.shape)


rule("bucketize.Tensor", "bucketize.Scalar")(
    lambda x, edges, *args, out: searchsorted(edges, x, *args, out=out)
)


@rule("isin.Tensor_Tensor")
def isin(x: Tensor, among: Tensor, _are_unique: bool, inverts: bool) -> Tensor:
    if 0 in among.shape:
        return x.full(x.shape, inverts)
    dtype = result_dtype([x, among])
    x, among = x.to(dtype), among.to(dtype)
    _expect_room(x, (*x.shape, prod(among.shape)))
    found = reduce("max", equal(x.unsqueeze(-1), among.flatten()), [-1]).reshape(x.shape)
    return equal(found, False) if inverts else found


@rule("histc")
def histc(x: Tensor, bins: int, low: Operand, high: Operand) -> Tensor:
    """Compares each element's bin with every bin. Equal limits stand for the data's own."""
    assert not isinstance(low, Tensor) and not isinstance(high, Tensor)
    if is_integral(x.dtype) or not (isfinite(low) and isfinite(high) and low <= high):
        raise NoLowering("PyTorch counts only floats, between limits that are finite and in order")
    if 0 in x.shape:
        return x.full([bins], 0)
    x = x.flatten().to(FLOAT32)
    _expect_room(x, (*x.shape, bins))
    if low == high:
        require(reduce("min", is_finite(x), [0]), "histc needs finite data, or limits")
        low, high = reduce("min", x, [0]), reduce("max", x, [0])
        gap = where(equal(low, high), maximum(maximum(low, -low) * _NEXT_FLOAT, 1), 0)
        low, high = low - gap, high + gap
    else:
        low, high = x.full((), low), x.full((), high)
    own = minimum(floor((x - low) * bins / (high - low)), bins - 1)
    own = where(minimum(x >= low, x <= high), own, -1)
    hits = equal(own, moves.arange(x, 0, bins).to(FLOAT32).unsqueeze(1))
    return _count(hits, 1).reshape([bins])
