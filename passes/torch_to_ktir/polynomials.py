"""Polynomials of float32 tensors, for the functions that have no OpFunc."""

from collections.abc import Callable, Sequence

import numpy as np

from ktir.passes.torch_to_ktir.tensor import Tensor
from ktir.support.memo import memoized

Curve = Callable[[float], float]


def horner(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """Evaluates a polynomial, whose coefficients begin with the constant term."""
    total = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * x
    return total + coefficients[0]


def fitted(curve: Curve, x: Tensor, degree: int, low: float, high: float) -> Tensor:
    """Evaluates the polynomial that meets a curve at the Chebyshev points of an interval.

    Far from zero its terms would cancel, so there it is expanded about the interval's middle.
    """
    middle = (low + high) / 2 if low or high > 1 else 0
    return horner(x - middle if middle else x, _fit(curve, degree, low, high, middle))


@memoized
def _fit(curve: Curve, degree: int, low: float, high: float, middle: float) -> list[float]:
    moved = np.vectorize(lambda offset: curve(middle + offset))
    series = np.polynomial.Chebyshev.interpolate(moved, degree, [low - middle, high - middle])
    return [float(c) for c in series.convert(kind=np.polynomial.Polynomial).coef]
