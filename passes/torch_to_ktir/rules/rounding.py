"""Signs, rounding and remainders, from `floor` and comparisons."""

from dataclasses import replace
from math import ceil as ceiling
from math import frexp, inf, nan, pi

from ktir.dialect.aten import Slot
from ktir.passes.torch_to_ktir.bounds import EXACT
from ktir.passes.torch_to_ktir.dims import Pointwise, Quotient
from ktir.passes.torch_to_ktir.dtypes import FLOAT16, FLOAT32, INT64, is_integral, limits_of
from ktir.passes.torch_to_ktir.indices import clipped, range_of, require
from ktir.passes.torch_to_ktir.primitives import reduce
from ktir.passes.torch_to_ktir.rules.arithmetic import (
    absolute,
    equal,
    floor,
    is_finite,
    isinf,
    isnan,
    maximum,
    minimum,
    not_equal,
)
from ktir.passes.torch_to_ktir.sorting import as_integers
from ktir.passes.torch_to_ktir.table import Place, idiom, rule
from ktir.passes.torch_to_ktir.tensor import Operand, Tensor, pointwise, where
from ktir.passes.torch_to_ktir.values import NoLowering

_LARGEST = float(limits_of(FLOAT32).max)


def in_float32(*operands: Operand) -> list[Tensor]:
    """Makes float32 tensors of tensors and numbers, for a formula that 16 bits would spoil."""
    like = next(x for x in operands if isinstance(x, Tensor))
    return [x.to(FLOAT32) if isinstance(x, Tensor) else like.full((), x, FLOAT32) for x in operands]


@rule("sign", "sgn", "prims.sign", dims=Pointwise())
def sign(x: Tensor) -> Tensor:
    return where(x > 0, 1, where(x < 0, -1, x.full((), 0)))


@rule("signbit", "prims.signbit", dims=Pointwise())
def signbit(x: Tensor) -> Tensor:
    """The reciprocal tells the two zeros apart."""
    return minimum(x, 1 / x) < 0


@rule("angle", dims=Pointwise())
def angle(x: Tensor, *, out: Slot) -> Tensor:
    x = x.to(out.dtype)
    return where(x < 0, pi, where(isnan(x), x, 0))


@rule("copysign.Tensor", "copysign.Scalar", dims=Pointwise())
def copysign(x: Tensor, source: Operand) -> Tensor:
    source = source if isinstance(source, Tensor) else x.full((), source, FLOAT32)
    return where(signbit(source), -absolute(x), absolute(x))


@rule("ceil", "prims.ceil", dims=Pointwise(), place=Place.POSITIONS)
def ceil(x: Tensor) -> Tensor:
    return -floor(-x)


@rule("trunc", "fix", "prims.trunc", dims=Pointwise())
def trunc(x: Tensor) -> Tensor:
    return where(x < 0, ceil(x), floor(x))


@idiom("to.dtype")
def to_integers(x: Tensor, *_: object, out: Slot) -> Tensor | None:
    """Casts floats that are known to be small: float16, or those that have just been clamped."""
    if out.dtype.name not in ("int32", "int64") or is_integral(x.dtype) or 0 in x.shape:
        return None
    limits = (-65504.0, 65504.0) if x.dtype == FLOAT16 else (-inf, inf)
    match x.producer:
        case "aten.clamp", (_, int() | float() as low, int() | float() as high) if low <= high:
            # A limit may have been rounded outwards, to the 8 bits of bfloat16 at worst.
            limits = max(limits[0], low - abs(low) / 128), min(limits[1], high + abs(high) / 128)
    if max(map(abs, limits)) >= EXACT:
        return None
    require(reduce("min", is_finite(x), range(x.rank)), "an infinity or NaN is cast to an integer")
    whole = as_integers(trunc(x.to(FLOAT32)), *map(int, limits))
    return replace(whole, dtype=out.dtype)


@rule("frac", dims=Pointwise())
def frac(x: Tensor) -> Tensor:
    return x - trunc(x)


def is_odd(x: Tensor) -> Tensor:
    return equal(x - floor(x * 0.5) * 2, 1)


@rule("round", "prims.round", dims=Pointwise())
def nearest(x: Tensor) -> Tensor:
    """Ties go to the even neighbour."""
    low = floor(x)
    return where(where(is_odd(low), x - low >= 0.5, x - low > 0.5), low + 1, low)


@rule("round.decimals", dims=Pointwise())
def to_decimals(x: Tensor, decimals: int) -> Tensor:
    x, scale = x.to(FLOAT32), 10.0 ** abs(decimals)
    return nearest(x * scale) / scale if decimals >= 0 else nearest(x / scale) * scale


@rule("fmod.Tensor", "fmod.Scalar", "prims.fmod", dims=Quotient())
def fmod(dividend: Operand, divisor: Operand, *, out: Slot) -> Tensor:
    """Does long division, in digits so short that float32 holds their products with the divisor."""
    if out.dtype.itemsize > 2 or is_integral(out.dtype):
        raise NoLowering(f"the device has no format in which a remainder of {out.dtype} is exact")
    numbers = [
        x if isinstance(x, Tensor) else float(out.dtype.type(x)) for x in (dividend, divisor)
    ]
    a, b = in_float32(*numbers)
    limits = limits_of(out.dtype)
    least = limits.smallest_subnormal if isinstance(numbers[1], Tensor) else abs(numbers[1])
    bits = 22 - limits.nmant
    digits = ceiling((limits.maxexp + 1 - frexp(least)[1]) / bits)
    multiples = [minimum(absolute(b), _LARGEST)]
    for _ in range(0 if a.builder.options.fast_math else digits - 1):
        multiples.append(minimum(multiples[-1] * 2.0**bits, _LARGEST))
    left = absolute(a)
    for multiple in reversed(multiples):
        left -= floor(left / multiple) * multiple
    return where(a < 0, -left, left)


@rule(
    "remainder.Tensor",
    "remainder.Scalar",
    "remainder.Scalar_Tensor",
    "prims.remainder",
    dims=Quotient(),
)
def remainder(dividend: Operand, divisor: Operand, *, out: Slot) -> Tensor:
    if isinstance(divisor, int) and (whole := _whole_quotient(dividend, divisor)):
        return clipped(dividend - whole * divisor, divisor)
    left = fmod(dividend, divisor, out=out)
    return where(sign(left) * divisor < 0, left + divisor, left)


def _whole_quotient(dividend: Operand, divisor: Operand) -> Tensor | None:
    """Gives `dividend // divisor` for small integers and a positive number, or else None."""
    if not isinstance(dividend, Tensor) or not is_integral(dividend.dtype):
        return None
    found = range_of(dividend)
    if type(divisor) is not int or not 0 < divisor < EXACT or not found.within(-EXACT, EXACT):
        return None
    # The clip changes nothing, but tells later ops how large the quotient is.
    ends = (found.low // divisor, found.high // divisor)
    whole = pointwise("clip", floor(dividend.to(FLOAT32) / divisor), constants=ends)
    return Tensor(whole.builder, whole.shape, INT64, whole.view)


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    """Splits a float32 into two of 12 bits, whose products are exact. The method is Veltkamp's."""
    high = x * 4097 - (x * 4097 - x)
    return high, x - high


def _floor_quotient(a: Tensor, b: Tensor) -> Tensor:
    """Gives `a // b`, which is less than `floor(a / b)` if the division has rounded up.

    1 // 0.1 is 9, though 1 / 0.1 rounds to 10. The sign of the exact remainder shows such a case.
    """
    whole = floor(a / b)
    scale = where(absolute(b) > 1, 2.0**-40, b.full((), 2.0**40))  # away from both ends
    (w1, w2), (b1, b2), product = _halves(whole), _halves(b * scale), whole * (b * scale)
    lost = w1 * b1 - product + w1 * b2 + w2 * b1 + w2 * b2
    left = where(equal(whole, 0), a, a * scale - product - lost)
    floored = whole - (left * sign(b) < 0)
    return where(minimum(isinf(a), not_equal(b, 0)), nan, floored)


@rule("div.Tensor_mode", "div.Scalar_mode", dims=Quotient(), place=Place.POSITIONS)
@rule("floor_divide", "floor_divide.Scalar", dims=Quotient())
def divide(dividend: Operand, divisor: Operand, mode: str | None = "floor") -> Tensor:
    if mode and isinstance(dividend, Tensor) and (whole := _whole_quotient(dividend, divisor)):
        if mode == "floor":
            return whole
        return where(minimum(dividend < 0, whole * divisor < dividend), whole + 1, whole)
    a, b = in_float32(dividend, divisor)
    if mode == "floor":
        return floor(a / b) if a.builder.options.fast_math else _floor_quotient(a, b)
    return a / b if mode is None else trunc(a / b)


@rule("prims.div", dims=Quotient(), place=Place.POSITIONS)
def true_divide(a: Operand, b: Operand, *, out: Slot) -> Tensor:
    return divide(a, b, "trunc" if out.dtype.kind in "iu" else None)


@rule("fmax", "prims.fmax", dims=Pointwise())
def fmax(a: Tensor, b: Tensor) -> Tensor:
    return where(maximum(a >= b, isnan(b)), a, b)


@rule("fmin", "prims.fmin", dims=Pointwise())
def fmin(a: Tensor, b: Tensor) -> Tensor:
    return where(maximum(a <= b, isnan(b)), a, b)


@rule("nan_to_num", dims=Pointwise())
def nan_to_num(x: Tensor, nan: float | None, high: float | None, low: float | None) -> Tensor:
    if is_integral(x.dtype):
        return x
    largest = float(limits_of(x.dtype).max)
    finite = where(equal(x, inf), largest if high is None else high, x)
    finite = where(equal(x, -inf), -largest if low is None else low, finite)
    return where(isnan(x), nan or 0, finite)
