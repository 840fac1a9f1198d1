"""Reductions over any dims, and softmax."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf, prod
from typing import NamedTuple

from ktir.dialect.aten import Slot
from ktir.machine.formats import DL16
from ktir.passes.torch_to_ktir.dims import (
    Along,
    Mean,
    Reduction,
    Sum,
    Variance,
    argument,
    every_dim,
)
from ktir.passes.torch_to_ktir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, limits_of
from ktir.passes.torch_to_ktir.primitives import reduce
from ktir.passes.torch_to_ktir.rules.arithmetic import absolute, exp, maximum, sqrt
from ktir.passes.torch_to_ktir.rules.transcendentals import log
from ktir.passes.torch_to_ktir.table import Place, declare, rule
from ktir.passes.torch_to_ktir.tensor import Operand, Tensor, pointwise, where

Dims = int | Sequence[int] | None

_FLOAT16_MAX = 65504


def dims_of(x: Tensor, dims: Dims) -> list[int]:
    """Lists the dims that an ATen argument names, which are all if it is absent or empty."""
    return [dims] if isinstance(dims, int) else list(dims or range(x.rank))


def _reduction(opfunc: str, whole: str, along: str, dims: Reduction) -> None:
    """Registers the op `whole`, which reduces all dims, and those `along`, which take the dims."""
    place = Place.POSITIONS if opfunc == "sum" else Place.INTEGERS

    @rule(*along.split(), dims=dims, place=place)
    def lower(x: Tensor, dims: Dims, *_: object, out: Slot) -> Tensor:
        return reduce(opfunc, x.to(out.dtype), dims_of(x, dims)).reshape(out.shape)

    all_dims = replace(dims, mixed=every_dim)
    rule(whole, dims=all_dims, place=place)(lambda x, *_, out: lower(x, None, out=out))


_reduction("sum", "sum", "sum.dim_IntList prims.sum", Sum(argument(1), 0))
declare("sum", "sum.dim_IntList", "prims.sum", linear=(0,))
_reduction("mean", "mean", "mean.dim", Mean(argument(1)))
_reduction("max", "max", "amax prims.amax", Reduction(argument(1), -inf))
_reduction("min", "min", "amin prims.amin", Reduction(argument(1), inf))


def _quantifier(name: str, opfunc: str, identity: bool) -> None:
    dims = Reduction(argument(1), identity)

    @rule(name, f"{name}.dim", f"{name}.dims", dims=dims, place=Place.POSITIONS)
    def lower(x: Tensor, dims: Dims = None, *_: object, out: Slot) -> Tensor:
        reduced = () if dims == () else dims_of(x, dims)
        return reduce(opfunc, x.to(BOOL), reduced).reshape(out.shape)


_quantifier("any", "max", False)
_quantifier("all", "min", True)


class Moments(NamedTuple):
    """The moments of `x * unit`, where `unit` is a power of two that keeps squares in range."""

    unit: Operand
    mean: Tensor
    centred: Tensor
    variance: Tensor


def _unit(x: Tensor, dims: Sequence[int], eps: float) -> Operand:
    """Returns the power of two by which to scale `x`, so that float32 holds its squares.

    Float16 needs none. Huge rows are scaled down, and tiny ones up unless `eps` would hide them.
    """
    if x.dtype == FLOAT16 or x.builder.options.fast_math:
        return 1
    peak = reduce("max", absolute(x), dims).to(FLOAT32)
    unit = where(peak > 2.0**40, 2.0**-90, peak.full((), 1))
    return unit if eps > 2.0**-100 else where(peak < 2.0**-40, 2.0**90, unit)


def moments(x: Tensor, dims: Sequence[int], eps: float = 0, centre: bool = True) -> Moments:
    """Gives the mean and variance, in float32 unless `fast_math`.

    Without `centre`, the variance is taken about zero.
    """
    unit = _unit(x, dims, eps)
    scaled = x.precise() * unit
    mean = reduce("mean", scaled, dims)
    centred = scaled - mean if centre else scaled
    if centre and not x.builder.options.fast_math:
        centred -= reduce("mean", centred, dims)  # what rounding took from a mean far from zero
    return Moments(unit, mean, centred, reduce("mean", centred * centred, dims))


def _spread(x: Tensor, dims: Dims, correction: float | None) -> Moments:
    reduced = dims_of(x, dims)
    count = prod(x.shape[dim] for dim in reduced) if x.rank else 1
    freedom = count - (1 if correction is None else correction)
    found = moments(x, reduced)
    return found._replace(variance=found.variance * (count / freedom if freedom > 0 else inf))


@rule("var_mean.correction", dims=Reduction(argument(1)))
def var_mean(
    x: Tensor, dims: Dims, correction: float | None, *_: object, out: Slot
) -> list[Tensor]:
    unit, mean, _centred, variance = _spread(x, dims, correction)
    return [(variance / unit / unit).reshape(out.shape), (mean / unit).reshape(out.shape)]


@rule("var.correction", dims=Variance(argument(1)))
@rule("prims.var", dims=Reduction(argument(1)))
def var(x: Tensor, dims: Dims, correction: float | None, *_: object, out: Slot) -> Tensor:
    return var_mean(x, dims, correction, out=out)[0]


@rule("std.correction", dims=Variance(argument(1), root=True))
def std(x: Tensor, dims: Dims, correction: float | None, _: bool, *, out: Slot) -> Tensor:
    spread = _spread(x, dims, correction)
    return (sqrt(spread.variance) / spread.unit).reshape(out.shape)


declare("var.dim", dims=Variance(argument(1)))
declare("var", dims=Variance(every_dim))
declare("std.dim", dims=Variance(argument(1), root=True))
declare("std", dims=Variance(every_dim, root=True))
declare("var_mean.dim", dims=Reduction(argument(1)))
declare("var_mean", dims=Reduction(every_dim))


def lowest(x: Tensor) -> float:
    """Returns the least value that is not -inf. In DL16, all near the end of the range is -inf."""
    return max(float(limits_of(x.dtype).min), -(2.0**32) if x.format is DL16 else -inf)


def softmax_terms(x: Tensor, dim: int, floor: Operand | None = None) -> tuple[Tensor, Tensor]:
    """Gives the exponentials of `x` less its maximum, and their sum.

    With a `floor` for the maximum, a row that is all -inf gets exponentials of 0 and a sum of 1.
    """
    top = reduce("max", x, [dim])
    top = top if floor is None else maximum(top, floor)
    # Float16 has more bits than bfloat16, and what overflows in it has an exponential of 0.
    shifted = pointwise("sub", x, top, dtype=FLOAT16 if x.dtype == BFLOAT16 else None)
    terms = pointwise("exp", shifted, dtype=x.dtype)
    long = x.rank and x.shape[dim] > _FLOAT16_MAX
    total = reduce("sum", terms.wide() if long else terms, [dim])
    return terms, total if floor is None else maximum(total, 1)


@rule("softmax.int", "_softmax", dims=Along(argument(1), -inf))
def softmax(x: Tensor, dim: int, _: object, *, out: Slot) -> Tensor:
    terms, total = softmax_terms(x.to(out.dtype), dim)
    return terms / total


@rule("_safe_softmax", dims=Along(argument(1), -inf))
def safe_softmax(x: Tensor, dim: int, _: object, *, out: Slot) -> Tensor:
    x = x.to(out.dtype)
    terms, total = softmax_terms(x, dim, lowest(x))
    return terms / total


@rule("log_softmax.int", "_log_softmax", dims=Along(argument(1), -inf))
def log_softmax(x: Tensor, dim: int, _: object, *, out: Slot) -> Tensor:
    """Works in float32, since a 16-bit sum near 1 would round a confident guess's loss to 0."""
    x = x.to(out.dtype).precise()
    shifted = x - reduce("max", x, [dim])
    return shifted - log(reduce("sum", exp(shifted), [dim]))
