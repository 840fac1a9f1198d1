"""Sines, cosines and their inverses, from polynomials in float32."""

import math
from fractions import Fraction
from math import pi

from ktir.machine.formats import DL16, F16
from ktir.passes.torch_to_ktir.dims import Pointwise
from ktir.passes.torch_to_ktir.polynomials import fitted
from ktir.passes.torch_to_ktir.rules.arithmetic import absolute, floor, sqrt
from ktir.passes.torch_to_ktir.rules.rounding import copysign, in_float32, is_odd, signbit
from ktir.passes.torch_to_ktir.rules.transcendentals import slope, unary
from ktir.passes.torch_to_ktir.table import Place, rule
from ktir.passes.torch_to_ktir.tensor import Operand, Tensor, where

_INVERSE_PI = Fraction(0x517CC1B7_27220A94_FE13ABE8_FA9A6EE0_6DB14ACC_9E21C820, 2**192)
_DIGIT_BITS = 12


def _sine_over_fraction(square: float) -> float:
    return math.sin(pi * math.sqrt(square)) / math.sqrt(square)


def _angle_over_tangent(square: float) -> float:
    return math.atan(math.sqrt(square)) / math.sqrt(square)


def _pieces(place: int) -> tuple[float, float, float]:
    """Gives 2**place / pi modulo 2 in three pieces: ten bits, ten more, and the rest."""
    halves = Fraction(2) ** place * _INVERSE_PI % 2
    middle, low = halves % Fraction(1, 2**9), halves % Fraction(1, 2**19)
    return float(halves - middle), float(middle - low), float(low)


def _half_turns(x: Tensor) -> list[Tensor]:
    """Gives |x| / pi less whole turns, as three terms, of which the first two are exact.

    This is Payne and Hanek's reduction. `x` is cut into digits, and the product of each with a
    piece of its place's value fits float32. Under `fast_math`, angles end at 2**25.
    """
    bits = {F16: 16, DL16: 33}.get(x.view.buffer.format, 128)
    bits = min(bits, 25) if x.builder.options.fast_math else bits
    left, terms = absolute(x), list[Tensor]()
    for place in reversed(range(1 - _DIGIT_BITS, bits, _DIGIT_BITS)):
        digit = floor(left * 2.0**-place)
        left -= digit * 2.0**place
        parts = [digit * piece for piece in _pieces(place)]
        terms = [a + b for a, b in zip(terms, parts, strict=True)] if terms else parts
    return [terms[0], terms[1], terms[2] + left / pi]


def _sine(x: Tensor, phase: float) -> Tensor:
    """Gives sin(|x| + phase * pi)."""
    high, middle, low = _half_turns(x)
    whole = floor(high + middle + (phase + 0.5))
    fraction = high - whole + phase + middle + low
    sine = fraction * fitted(_sine_over_fraction, fraction * fraction, 4, 0, 0.27)
    return where(is_odd(whole), -sine, sine)


@unary("sin", place=Place.POSITIONS)
def sin(x: Tensor) -> Tensor:
    return where(x < 0, -_sine(x, 0), _sine(x, 0))


@rule("atan2", "prims.atan2", dims=Pointwise())
def atan2(rise: Operand, run: Operand) -> Tensor:
    y, x = in_float32(rise, run)
    ratio, _ = slope(x, y)
    angle = ratio * fitted(_angle_over_tangent, ratio * ratio, 7, 0, 1)
    angle = where(absolute(y) > absolute(x), pi / 2 - angle, angle)
    return copysign(where(signbit(x), pi - angle, angle), y)


cos = unary("cos", place=Place.POSITIONS)(lambda x: _sine(x, 0.5))
unary("tan")(lambda x: sin(x) / cos(x))
unary("atan")(lambda x: atan2(x, 1))
unary("asin")(lambda x: atan2(x, sqrt((1 - x) * (1 + x))))
unary("acos")(lambda x: atan2(sqrt((1 - x) * (1 + x)), x))
