"""Products and running totals, which have no OpFunc, in a logarithmic number of steps."""

from collections.abc import Callable
from operator import add, mul

from ktir.dialect.aten import Slot
from ktir.passes.torch_to_ktir import moves
from ktir.passes.torch_to_ktir.dims import Along, Reduction, argument, every_dim
from ktir.passes.torch_to_ktir.dtypes import FLOAT32, INT64, is_integral
from ktir.passes.torch_to_ktir.loops import Trip, empty, repeat, written
from ktir.passes.torch_to_ktir.primitives import reduce
from ktir.passes.torch_to_ktir.recompute import afresh
from ktir.passes.torch_to_ktir.rules.arithmetic import equal, isnan, maximum, minimum
from ktir.passes.torch_to_ktir.rules.reductions import Dims, dims_of
from ktir.passes.torch_to_ktir.rules.transcendentals import logaddexp
from ktir.passes.torch_to_ktir.table import Place, rule
from ktir.passes.torch_to_ktir.tensor import Tensor, where
from ktir.passes.torch_to_ktir.values import NoLowering

Combine = Callable[[Tensor, Tensor], Tensor]

LOOPED, LEAST_ROW = range(8, 4097), 4096
"""A scan of such a length, over rows of so many elements, takes a time loop and one pass."""


def _accumulator(x: Tensor, out: Slot) -> Tensor:
    return x.to(out.dtype) if is_integral(out.dtype) else x.to(out.dtype).to(FLOAT32)


def _factors(x: Tensor, out: Slot) -> Tensor:
    if is_integral(out.dtype):
        raise NoLowering("float32 would round a product of integers")
    return _accumulator(x, out)


def _scan(combine: Combine, x: Tensor, dim: int) -> Tensor:
    """Gives the running totals along a dim.

    Each step combines an element with the one 1, 2, 4 and so on before it, and so doubles the run
    that the element covers. Wide rows take a time loop instead, which passes over them just once.
    """
    size, covered = x.shape[dim] if x.rank else 1, 1
    if size in LOOPED and x.view.distinct >= LEAST_ROW * size and not is_integral(x.dtype):
        return _scan_in_time(combine, x, dim)
    while covered < size:
        later = combine(x.slice(dim, 0, size - covered), x.slice(dim, covered, size - covered))
        x = moves.concatenate([x.slice(dim, 0, covered), later], dim)
        covered *= 2
    return x


def _scan_in_time(combine: Combine, x: Tensor, dim: int) -> Tensor:
    def step(trip: Trip, total: Tensor, totals: Tensor) -> tuple[Tensor, Tensor]:
        total = combine(total, afresh(trip.slice(x, dim, 1, start=1)))
        return total, trip.write(totals, dim, total, start=1)

    first, totals = afresh(x.slice(dim, 0, 1)), empty(x, x.shape)
    return repeat(x.shape[dim] - 1, step, first, written(totals, totals.slice(dim, 0, 1), first))[1]


@rule("prod.dim_int", "prims.prod", dims=Reduction(argument(1), 1))
def product(x: Tensor, dims: Dims, *_: object, out: Slot) -> Tensor:
    if 0 in x.shape:
        return x.full(out.shape, 1, out.dtype)
    return reduce("prod", _factors(x, out), dims_of(x, dims)).reshape(out.shape)


rule("prod", dims=Reduction(every_dim, 1))(lambda x, _, *, out: product(x, None, out=out))
rule("cumsum", dims=Along(argument(1), 0), place=Place.POSITIONS, linear=(0,))(
    lambda x, dim, _, *, out: _scan(add, _accumulator(x, out), dim)
)
rule("cumprod", dims=Along(argument(1), 1))(
    lambda x, dim, _, *, out: _scan(mul, _factors(x, out), dim)
)
rule("logcumsumexp")(lambda x, dim, *, out: _scan(logaddexp, _accumulator(x, out), dim))


def _running_extreme(name: str, combine: Combine) -> None:
    @rule(name)
    def lower(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        """The position is that of the latest element to equal the best so far."""
        best, line = _scan(combine, x, dim), x.shape[x.dim(dim) :]
        places = moves.arange(x, 0, line[0] if line else 1).to(FLOAT32)
        places = places.reshape([size if n == 0 else 1 for n, size in enumerate(line)])
        latest = _scan(maximum, where(maximum(equal(x, best), isnan(x)), places, 0), dim)
        return best, Tensor(x.builder, x.shape, INT64, latest.view)


_running_extreme("cummax", maximum)
_running_extreme("cummin", minimum)
