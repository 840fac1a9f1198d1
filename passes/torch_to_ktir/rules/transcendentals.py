"""Logarithms, powers, hyperbolic and error functions, from `exp` and `sqrt` in float32."""

import math
from collections.abc import Callable
from math import inf, nan
from statistics import NormalDist

from ktir.dialect.aten import Slot
from ktir.passes.torch_to_ktir.dims import Pointwise
from ktir.passes.torch_to_ktir.dtypes import FLOAT32, is_integral
from ktir.passes.torch_to_ktir.polynomials import fitted, horner
from ktir.passes.torch_to_ktir.rules.arithmetic import (
    absolute,
    equal,
    exp,
    floor,
    isinf,
    maximum,
    minimum,
    rsqrt,
    sqrt,
    square,
)
from ktir.passes.torch_to_ktir.rules.rounding import copysign, in_float32, is_odd, signbit
from ktir.passes.torch_to_ktir.table import Place, rule
from ktir.passes.torch_to_ktir.tensor import Operand, Tensor, pointwise, where

Unary = Callable[[Tensor], Tensor]

_NEAR_ZERO = 1 / 16
"""Below this, a few terms of a series are more exact than a formula that cancels."""
_FEW_PRODUCTS = range(-2, 5)
"""The powers that 16 bits can multiply out without losing more than two bits."""


def unary(*names: str, place: Place = Place.INTEGERS) -> Callable[[Unary], Unary]:
    """Register a function of a float32 tensor, under ATen's name and that of its primitive."""

    def register(function: Unary) -> Unary:
        rule(*names, f"prims.{names[0]}", dims=Pointwise(), place=place)(
            lambda x: function(x.to(FLOAT32))
        )
        return function

    return register


# Exponentials and logarithms


@rule("log", "prims.log", dims=Pointwise(), place=Place.POSITIONS)
def log(x: Tensor) -> Tensor:
    """The device's `log` is 16-bit, so float32 starts from a guess that a series refines."""
    if x.dtype.itemsize == 2 and not is_integral(x.dtype):
        return pointwise("log", x)
    x = x.to(FLOAT32)
    root = absolute(sqrt(x))
    for _ in range(7):
        root = sqrt(root)
    # The 512th root r is near 1, where log(r) is about (r - 1 / r) / 2. Round to quarters.
    guess = floor((sqrt(root) - rsqrt(root)) * 1024 + 0.5) * 0.25
    half = exp(guess * -0.5)
    left = x * half * half
    ratio = (left - 1) / (left + 1)
    refined = guess + ratio * horner(square(ratio), (2, 2 / 3, 2 / 5, 2 / 7))
    return where(isinf(guess), guess, refined)


unary("exp2")(lambda x: exp(x * math.log(2)))
unary("log2")(lambda x: log(x) / math.log(2))
unary("log10")(lambda x: log(x) / math.log(10))


def _near_zero(x: Tensor, series: Tensor, elsewhere: Tensor) -> Tensor:
    return where(absolute(x) < _NEAR_ZERO, x * series, elsewhere)


@unary("expm1")
def expm1(x: Tensor) -> Tensor:
    return _near_zero(x, horner(x, (1, 1 / 2, 1 / 6, 1 / 24)), exp(x) - 1)


@unary("log1p")
def log1p(x: Tensor) -> Tensor:
    return _near_zero(x, horner(x, (1, -1 / 2, 1 / 3, -1 / 4, 1 / 5)), log(x + 1))


@rule("logaddexp", dims=Pointwise())
def logaddexp(a: Tensor, b: Tensor) -> Tensor:
    a, b = in_float32(a, b)
    distance = where(equal(a, b), 0, absolute(a - b))  # infinities cannot be subtracted
    return maximum(a, b) + log1p(exp(-distance))


# Powers


@rule("pow.Tensor_Tensor", "pow.Scalar", "prims.pow", dims=Pointwise(), place=Place.POSITIONS)
def power(base: Operand, exponent: Operand) -> Tensor:
    x, y = in_float32(base, exponent)
    size = where(maximum(equal(y, 0), equal(absolute(x), 1)), 1, exp(log(absolute(x)) * y))
    signed = where(minimum(signbit(x), is_odd(y)), -size, size)
    is_complex = minimum(minimum(x < 0, x > -inf), pointwise("notequal", floor(y), y))
    return where(is_complex, nan, signed)


@rule("pow.Tensor_Scalar", dims=Pointwise(), place=Place.POSITIONS)
def constant_power(x: Tensor, exponent: float, *, out: Slot) -> Tensor:
    x = x.to(out.dtype)
    if exponent in (0.5, -0.5):
        return (sqrt if exponent > 0 else rsqrt)(x)
    if exponent % 1 == 0 and (abs(exponent) <= 64 or is_integral(x.dtype)):
        return _whole_power(x if exponent in _FEW_PRODUCTS else x.precise(), int(exponent))
    if x.builder.options.fast_math and exponent % 1 > 0:
        return exp(log(x) * exponent)
    return power(x, exponent)


def _whole_power(x: Tensor, exponent: int) -> Tensor:
    if exponent < 0:
        return _whole_power(pointwise("reciprocal", x), -exponent)
    if exponent < 2:
        return x if exponent else x.full(x.shape, 1)
    even = square(_whole_power(x, exponent // 2))
    return even * x if exponent % 2 else even


@rule("hypot", "prims.hypot", dims=Pointwise())
def hypot(a: Operand, b: Operand) -> Tensor:
    x, y = in_float32(a, b)
    ratio, longer = slope(x, y)
    return where(maximum(isinf(x), isinf(y)), inf, longer * sqrt(ratio * ratio + 1))


def slope(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Gives the smaller magnitude divided by the larger, and the larger."""
    shorter, longer = (pick(absolute(a), absolute(b)) for pick in (minimum, maximum))
    return where(equal(shorter, longer), longer > 0, shorter / longer), longer


# Hyperbolic functions


def _half_exp(x: Tensor) -> Tensor:
    """Gives exp(x) / 2, even where exp(x) overflows."""
    root = exp(x * 0.5)
    return root * 0.5 * root


unary("cosh")(lambda x: _half_exp(x) + _half_exp(-x))
unary("atanh")(lambda x: (log1p(x) - log1p(-x)) * 0.5)


@unary("sinh")
def sinh(x: Tensor) -> Tensor:
    return _near_zero(x, horner(x * x, (1, 1 / 6, 1 / 120)), _half_exp(x) - _half_exp(-x))


def _log_of_sum(x: Tensor, root: Tensor, logarithm: Unary) -> Tensor:
    """Gives `log(x + root)`, also where the sum or the root, which tends to `x`, would overflow."""
    huge = x > 2.0**30
    return logarithm(where(huge, x, x + root)) + where(huge, math.log(2), x.full((), 0))


unary("acosh")(lambda x: _log_of_sum(x - 1, sqrt(x - 1) * sqrt(x + 1), log1p))


@unary("asinh")
def asinh(x: Tensor) -> Tensor:
    large = copysign(_log_of_sum(absolute(x), sqrt(x * x + 1), log), x)
    return _near_zero(x, horner(x * x, (1, -1 / 6, 3 / 40)), large)


# The error function


def _over_argument(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square)


def _scaled_tail(t: float) -> float:
    x = 2 / t - 2
    return math.erfc(x) * math.exp(x * x) / t


def _inverse_over_argument(depth: float) -> float:
    x = math.sqrt(-math.expm1(-depth * depth))
    return NormalDist().inv_cdf((1 + x) / 2) / math.sqrt(2) / x


@rule("erf", "prims.erf", dims=Pointwise())
def erf(x: Tensor) -> Tensor:
    if x.builder.options.fast_math:  # within 4e-4
        return pointwise("tanh", x * (x * x * 0.10091 + 2 / math.sqrt(math.pi)))
    x = x.to(FLOAT32)
    return where(absolute(x) < 0.5, x * fitted(_over_argument, x * x, 3, 0, 0.25), 1 - erfc(x))


@unary("erfc")
def erfc(x: Tensor) -> Tensor:
    """Unlike 1 - erf, this keeps its relative accuracy far out."""
    t = 2 / (absolute(x) + 2)
    tail = t * fitted(_scaled_tail, t, 8, 1 / 6, 1) * exp(-(x * x))
    return where(x < 0, 2 - tail, tail)


@rule("erfinv", "prims.erf_inv", dims=Pointwise())
def erfinv(x: Tensor) -> Tensor:
    x = x.to(FLOAT32)
    depth = sqrt(absolute(log((1 - x) * (1 + x))))
    inverse = x * fitted(_inverse_over_argument, depth, 14, 0, 4)
    return where(equal(absolute(x), 1), x * inf, inverse)
