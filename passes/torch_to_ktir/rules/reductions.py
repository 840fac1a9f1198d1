"""Reductions over any dims, and softmax."""

from collections.abc import Sequence
from math import prod
from typing import Any

from ktir.dialect.aten import Slot
from ktir.passes.torch_to_ktir.dtypes import BOOL, FLOAT16
from ktir.passes.torch_to_ktir.primitives import reduce
from ktir.passes.torch_to_ktir.rules.arithmetic import clamp, exp, log, sqrt
from ktir.passes.torch_to_ktir.table import rule
from ktir.passes.torch_to_ktir.tensor import Tensor

Dims = int | Sequence[int] | None

_FLOAT16_MAX = 65504


def dims_of(x: Tensor, dims: Dims) -> list[int]:
    """The dims that an ATen argument names: all of them if it is absent or empty."""
    return [dims] if isinstance(dims, int) else list(dims or range(x.rank))


def _reduction(opfunc: str, whole: str, along: str) -> None:
    """Ops that reduce all dims, and ops that take the dims as their second argument."""

    @rule(*along.split())
    def lower(x: Tensor, dims: Dims, *_: Any, out: Slot) -> Tensor:
        return reduce(opfunc, x.to(out.dtype), dims_of(x, dims)).reshape(out.shape)

    rule(*whole.split())(lambda x, *_, out: lower(x, None, out=out))


_reduction("sum", "sum", "sum.dim_IntList prims.sum")
_reduction("mean", "mean", "mean.dim")
_reduction("max", "max", "amax prims.amax")
_reduction("min", "min", "amin prims.amin")


def _quantifier(name: str, opfunc: str) -> None:
    @rule(name, f"{name}.dim", f"{name}.dims")
    def lower(x: Tensor, dims: Dims = None, *_: Any, out: Slot) -> Tensor:
        reduced = () if dims == () else dims_of(x, dims)
        return reduce(opfunc, x.to(BOOL), reduced).reshape(out.shape)


_quantifier("any", "max")
_quantifier("all", "min")


def moments(x: Tensor, dims: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the differences from it, and the mean of their squares."""
    mean = reduce("mean", x, dims)
    centred = x - mean
    return mean, centred, reduce("mean", centred.wide() * centred, dims)


def _variance(x: Tensor, dims: Dims, correction: float | None) -> tuple[Tensor, Tensor]:
    reduced = dims_of(x, dims)
    count = prod(x.shape[dim] for dim in reduced) if x.rank else 1
    freedom = count - (1 if correction is None else correction)
    mean, _, variance = moments(x, reduced)
    return variance * (count / freedom if freedom > 0 else float("inf")), mean


@rule("var.correction", "prims.var")
def var(x: Tensor, dims: Dims, correction: float | None, *_: Any, out: Slot) -> Tensor:
    return _variance(x, dims, correction)[0].reshape(out.shape)


@rule("std.correction")
def std(x: Tensor, dims: Dims, correction: float | None, _: bool, *, out: Slot) -> Tensor:
    return sqrt(var(x, dims, correction, out=out))


@rule("var_mean.correction")
def var_mean(x: Tensor, dims: Dims, correction: float | None, _: bool, *, out: Slot) -> Any:
    return [moment.reshape(out.shape) for moment in _variance(x, dims, correction)]


def softmax_terms(x: Tensor, dim: int, masked: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """`x` less its maximum, the exponentials of that, and their sum.

    With `masked`, a row that is all -inf gets exponentials of 0 and a sum of 1.
    """
    top = reduce("max", x, [dim])
    if masked:
        top = clamp(top, -_FLOAT16_MAX if x.dtype == FLOAT16 else -(2.0**32))
    shifted = (x if x.dtype == FLOAT16 else x.wide()) - top
    terms = exp(shifted)
    long = x.rank and x.shape[dim] > _FLOAT16_MAX
    total = reduce("sum", terms.wide() if long else terms, [dim])
    return shifted, terms, clamp(total, 1) if masked else total


@rule("softmax.int", "_softmax")
def softmax(x: Tensor, dim: int, _: Any, *, out: Slot) -> Tensor:
    _, terms, total = softmax_terms(x.to(out.dtype), dim)
    return terms / total


@rule("_safe_softmax")
def safe_softmax(x: Tensor, dim: int, _: Any, *, out: Slot) -> Tensor:
    _, terms, total = softmax_terms(x.to(out.dtype), dim, masked=True)
    return terms / total


@rule("log_softmax.int", "_log_softmax")
def log_softmax(x: Tensor, dim: int, _: Any, *, out: Slot) -> Tensor:
    shifted, _, total = softmax_terms(x.to(out.dtype), dim)
    return shifted - log(total)
