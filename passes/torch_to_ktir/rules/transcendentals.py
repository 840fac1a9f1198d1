"""Functions that have no OpFunc, from `exp`, `log`, `sqrt` and polynomials, mostly in float32."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from math import inf, nan, pi, tau
from statistics import NormalDist

import numpy as np

from ktir.passes.torch_to_ktir.dtypes import FLOAT32
from ktir.passes.torch_to_ktir.rules.arithmetic import (
    absolute,
    equal,
    exp,
    floor,
    log,
    maximum,
    minimum,
    sqrt,
)
from ktir.passes.torch_to_ktir.rules.rounding import copysign, in_float32, is_odd, signbit
from ktir.passes.torch_to_ktir.table import rule
from ktir.passes.torch_to_ktir.tensor import Operand, Tensor, where

Curve = Callable[[float], float]
Unary = Callable[[Tensor], Tensor]

_NEAR_ZERO = 1e-2
"""Below this, three terms of a series are more exact than a formula that cancels."""
_TAU_HEAD = 6.28125
"""The first 8 bits of a whole turn, whose product with up to 65536 turns is exact."""


def _unary(*names: str) -> Callable[[Unary], Unary]:
    """Register a function of a float32 tensor, under ATen's name and that of its primitive."""

    def register(function: Unary) -> Unary:
        rule(*names, f"prims.{names[0]}")(lambda x: function(x.to(FLOAT32)))
        return function

    return register


def _horner(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """A polynomial, given its constant term first."""
    total = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * x
    return total + coefficients[0]


@cache
def _fit(curve: Curve, degree: int, low: float, high: float) -> list[float]:
    """The polynomial that meets a curve at the Chebyshev points of an interval."""
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(curve), degree, [low, high])
    return [float(c) for c in series.convert(kind=np.polynomial.Polynomial).coef]


# Exponentials and logarithms


def ln(x: Tensor) -> Tensor:
    """The device's `log` is 16-bit. Two roots bring float32 into range, and a series refines."""
    rough = log(sqrt(sqrt(x))) * 4
    miss = x * exp(-rough) - 1
    return where(equal(x, 0), -inf, where(x < inf, rough + miss * (1 - miss * 0.5), x))


_unary("exp2")(lambda x: exp(x * math.log(2)))
_unary("log2")(lambda x: ln(x) / math.log(2))
_unary("log10")(lambda x: ln(x) / math.log(10))


@_unary("expm1")
def expm1(x: Tensor) -> Tensor:
    return where(absolute(x) < _NEAR_ZERO, x * _horner(x, (1, 1 / 2, 1 / 6)), exp(x) - 1)


@_unary("log1p")
def log1p(x: Tensor) -> Tensor:
    return where(absolute(x) < _NEAR_ZERO, x * _horner(x, (1, -1 / 2, 1 / 3)), ln(x + 1))


@rule("logaddexp")
def logaddexp(a: Tensor, b: Tensor) -> Tensor:
    a, b = in_float32(a, b)
    distance = where(equal(a, b), 0, absolute(a - b))  # infinities cannot be subtracted
    return maximum(a, b) + log1p(exp(-distance))


@rule("pow.Tensor_Tensor", "pow.Scalar", "prims.pow")
def power(base: Operand, exponent: Operand) -> Tensor:
    x, y = in_float32(base, exponent)
    size = exp(ln(absolute(x)) * y)
    signed = where(minimum(signbit(x), is_odd(y)), -size, size)
    real = where(minimum(x < 0, floor(y) < y), nan, signed)
    return where(maximum(equal(y, 0), equal(x, 1)), 1, real)


@rule("hypot", "prims.hypot")
def hypot(a: Operand, b: Operand) -> Tensor:
    ratio, longer = _ratio(*in_float32(a, b))
    return longer * sqrt(ratio * ratio + 1)


def _ratio(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The smaller magnitude over the larger, and the larger."""
    shorter, longer = (pick(absolute(a), absolute(b)) for pick in (minimum, maximum))
    return where(equal(shorter, longer), longer > 0, shorter / longer), longer


# Hyperbolic functions

_unary("sinh")(lambda x: (expm1(x) - expm1(-x)) * 0.5)
_unary("cosh")(lambda x: (exp(x) + exp(-x)) * 0.5)
_unary("atanh")(lambda x: (log1p(x) - log1p(-x)) * 0.5)
_unary("acosh")(lambda x: ln(x + sqrt(x - 1) * sqrt(x + 1)))


@_unary("asinh")
def asinh(x: Tensor) -> Tensor:
    large = copysign(ln(absolute(x) + hypot(x, 1)), x)
    return where(absolute(x) < _NEAR_ZERO, x * _horner(x * x, (1, -1 / 6)), large)


# Circular functions


def _sine_over_angle(square: float) -> float:
    return math.sin(math.sqrt(square)) / math.sqrt(square)


def _angle_over_tangent(square: float) -> float:
    return math.atan(math.sqrt(square)) / math.sqrt(square)


def _within_a_turn(x: Tensor) -> Tensor:
    """The same angle in [-pi, pi]. It is exact up to 400,000, and beyond that merely in range."""
    for _ in range(2):
        turns = floor(x / tau + 0.5)
        x = x - turns * _TAU_HEAD - turns * (tau - _TAU_HEAD)
    return minimum(maximum(x, -pi), pi)


def _sine(angle: Tensor) -> Tensor:
    """Of an angle in [-pi/2, pi/2]."""
    return angle * _horner(angle * angle, _fit(_sine_over_angle, 4, 0, (pi / 2) ** 2))


@_unary("sin")
def sin(x: Tensor) -> Tensor:
    angle = _within_a_turn(x)
    return _sine(maximum(minimum(angle, pi - angle), -pi - angle))


@_unary("cos")
def cos(x: Tensor) -> Tensor:
    return _sine(pi / 2 - absolute(_within_a_turn(x)))


@rule("atan2", "prims.atan2")
def atan2(rise: Operand, run: Operand) -> Tensor:
    y, x = in_float32(rise, run)
    ratio, _ = _ratio(x, y)
    angle = ratio * _horner(ratio * ratio, _fit(_angle_over_tangent, 6, 0, 1))
    angle = where(absolute(y) > absolute(x), pi / 2 - angle, angle)
    return copysign(where(signbit(x), pi - angle, angle), y)


_unary("tan")(lambda x: sin(x) / cos(x))
_unary("atan")(lambda x: atan2(x, 1))
_unary("asin")(lambda x: atan2(x, sqrt((1 - x) * (1 + x))))
_unary("acos")(lambda x: atan2(sqrt((1 - x) * (1 + x)), x))


# The tails of the error function


def _scaled_tail(t: float) -> float:
    x = 2 / t - 2
    return math.erfc(x) * math.exp(x * x) / t


def _inverse_over_argument(depth: float) -> float:
    x = math.sqrt(-math.expm1(-depth * depth))
    return NormalDist().inv_cdf((1 + x) / 2) / math.sqrt(2) / x


@_unary("erfc")
def erfc(x: Tensor) -> Tensor:
    """Unlike 1 - erf, this keeps its relative accuracy far out."""
    t = 2 / (absolute(x) + 2)
    tail = t * _horner(t, _fit(_scaled_tail, 6, 1 / 6, 1)) * exp(-(x * x))
    return where(x < 0, 2 - tail, tail)


@rule("erfinv", "prims.erf_inv")
def erfinv(x: Tensor) -> Tensor:
    x = x.to(FLOAT32)
    depth = sqrt(-log1p(-(x * x)))
    inverse = x * _horner(depth, _fit(_inverse_over_argument, 8, 0, 4))
    return where(equal(absolute(x), 1), x * inf, inverse)
