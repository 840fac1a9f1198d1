"""The pointwise functions that compiled code has. Each gives the bits that NumPy's path does.

NumPy's own `exp` and `tanh` cannot be called from there, so both paths use ours for float32.
Those are written once, for any `x` that acts as an array of float32.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import e, factorial, log, log2
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import ArrayLike

from ktir.sim.native.jit import Code

Pointwise = Callable[..., ArrayLike]
"""A function of the corresponding elements of arrays, such as a ufunc."""

_ROUNDER = 1.5 * 2**23
"""Added to a float32, this rounds it to a whole number, which is then in the low bits."""
_LN2_HEAD = 0.693145751953125
"""Short enough that its product with an exponent is exact."""


def _reduced(x: Any) -> tuple[Any, Any]:
    """`n` and `rest` such that exp(x) = 2^n (1 + rest)."""
    n = x * log2(e) + _ROUNDER - _ROUNDER
    y = x - n * _LN2_HEAD - n * (log(2) - _LN2_HEAD)
    series: Any = 1 / factorial(7)
    for power in range(6, 1, -1):
        series = y * series + 1 / factorial(power)
    return n, y * y * series + y


def _power_of_two(n: Any) -> Any:
    """The whole number nearest to `n` becomes the exponent."""
    biased = n + (_ROUNDER + 127)
    if isinstance(biased, Vector):
        return Vector(biased.code, biased.code.paste(_AS_EXPONENT, a=biased.name))
    return (biased.view(np.uint32) << 23).view(np.float32)


def exp(x: Any) -> Any:
    """2^n comes as two factors, so that the result may overflow or be subnormal."""
    n, rest = _reduced(np.maximum(-105.0, np.minimum(89.0, x)))
    half = n * 0.5 + _ROUNDER - _ROUNDER
    return (rest + 1.0) * _power_of_two(half) * _power_of_two(n - half)


def tanh(x: Any) -> Any:
    n, rest = _reduced(np.minimum(20.0, abs(x) * 2.0))
    scale = _power_of_two(n)
    less_one = scale * rest + (scale - 1.0)
    return np.copysign(less_one / (less_one + 2.0), x)


OURS: dict[Pointwise, Callable[..., Any]] = {np.exp: exp, np.tanh: tanh}


def _comparison(predicate: str) -> str:
    return f"""
        %holds = arith.cmpf {predicate}, %a, %b : !floats
        %r = arith.select %holds, #1.0, #0.0 : !flags, !floats"""


def _extreme(predicate: str) -> str:
    return f"""
        %wins = arith.cmpf {predicate}, %b, %a : !floats
        %number = arith.select %wins, %b, %a : !flags, !floats
        %nan = arith.cmpf uno, %a, %a : !floats
        %r = arith.select %nan, %a, %number : !flags, !floats"""


_AS_EXPONENT = """
    %word = arith.bitcast %a : !floats to !words
    %shifted = arith.shli %word, #23 : !words
    %r = arith.bitcast %shifted : !words to !floats"""
TEMPLATES: dict[Pointwise, str] = {
    np.add: "%r = arith.addf %a, %b : !floats",
    np.subtract: "%r = arith.subf %a, %b : !floats",
    np.multiply: "%r = arith.mulf %a, %b : !floats",
    np.divide: "%r = arith.divf %a, %b : !floats",
    np.negative: "%r = arith.negf %a : !floats",
    np.abs: "%r = math.absf %a : !floats",
    np.sqrt: "%r = math.sqrt %a : !floats",
    np.copysign: "%r = math.copysign %a, %b : !floats",
    np.maximum: _extreme("uge"),
    np.minimum: _extreme("ule"),
    np.equal: _comparison("oeq"),
    np.not_equal: _comparison("une"),
    np.less: _comparison("olt"),
    np.less_equal: _comparison("ole"),
    np.greater: _comparison("ogt"),
    np.greater_equal: _comparison("oge"),
    np.where: """
        %holds = arith.cmpf une, %a, #0.0 : !floats
        %r = arith.select %holds, %b, %c : !flags, !floats""",
}
"""Functions of `%a`, `%b` and `%c`, all in float32. A boolean is 0 or 1."""


@dataclass(eq=False)
class Vector(NDArrayOperatorsMixin):
    """A value in `code`. Arithmetic on it adds ops there."""

    code: Code
    name: str

    def __array_ufunc__(
        self, function: np.ufunc, method: str, *operands: "Vector | float", **_: object
    ) -> "Vector":
        return self.apply(function, *operands)

    def apply(self, function: Pointwise, *operands: "Vector | float") -> "Vector":
        if function in OURS:
            return OURS[function](*operands)  # type: ignore[no-any-return]
        names = (x.name if isinstance(x, Vector) else self.code.constant(x) for x in operands)
        given = dict(zip("abc", names, strict=False))
        return Vector(self.code, self.code.paste(TEMPLATES[function], 4, **given))
