"""Pointwise arithmetic, comparisons and masks."""

from collections.abc import Callable
from math import inf

from ktir.dialect.aten import Slot
from ktir.passes.torch_to_ktir.dims import Pointwise, Quotient
from ktir.passes.torch_to_ktir.dtypes import BOOL, FLOAT16, is_integral
from ktir.passes.torch_to_ktir.table import Place, declare, rule
from ktir.passes.torch_to_ktir.tensor import Operand, Tensor, pointwise, where
from ktir.passes.torch_to_ktir.values import NoLowering


def native(opfunc: str, *names: str, place: Place = Place.POSITIONS) -> Callable[..., Tensor]:
    """Registers and returns the rule of ops that are one OpFunc on their operands."""

    def lower(*operands: Operand) -> Tensor:
        return pointwise(opfunc, *operands)

    return rule(*names, dims=Pointwise(), place=place)(lower)


absolute = native("abs", "abs", "prims.abs")
exp = native("exp", "exp", "prims.exp", place=Place.INTEGERS)
floor = native("floor", "floor", "prims.floor")
sqrt = native("sqrt", "sqrt", "prims.sqrt", place=Place.INTEGERS)
rsqrt = native("rsqrt", "rsqrt", "prims.rsqrt", place=Place.INTEGERS)
maximum = native("maximum", "maximum", "prims.maximum")
minimum = native("minimum", "minimum", "prims.minimum")
equal = native("equal", "eq.Tensor", "eq.Scalar", "prims.eq")
not_equal = native("notequal", "ne.Tensor", "ne.Scalar", "prims.ne")
native("maximum", "max.other", place=Place.INTEGERS)
native("minimum", "min.other", place=Place.INTEGERS)
native("neg", "neg", "prims.neg")
declare("neg", "prims.neg", linear=(0,))
native("reciprocal", "reciprocal", "prims.reciprocal", place=Place.INTEGERS)
native("lesserthan", "lt.Tensor", "lt.Scalar", "prims.lt")
native("lesserequal", "le.Tensor", "le.Scalar", "prims.le")
native("greaterthan", "gt.Tensor", "gt.Scalar", "prims.gt")
native("greaterequal", "ge.Tensor", "ge.Scalar", "prims.ge")


def _to_scale(x: Operand, factor: Operand) -> Operand:
    """Widens a float16 `x` if its factor is a tensor of rank 0 in a wider dtype.

    PyTorch does not round such a factor, which may be beyond the range of float16.
    """
    if not isinstance(factor, Tensor) or factor.rank or factor.dtype in (FLOAT16, BOOL):
        return x
    return x.precise() if isinstance(x, Tensor) and x.dtype == FLOAT16 else x


rule("mul.Tensor", "mul.Scalar", "prims.mul", dims=Pointwise(), place=Place.POSITIONS)(
    lambda a, b: _to_scale(a, b) * b
)
rule("div.Tensor", "div.Scalar", dims=Quotient(), place=Place.POSITIONS)(
    lambda a, b: _to_scale(a, b) / b
)


def _scaled(x: Operand, alpha: float) -> Operand:
    if alpha == 1:
        return x
    return x.precise() * alpha if isinstance(x, Tensor) else x * alpha


@rule(
    "add.Tensor", "add.Scalar", "prims.add", dims=Pointwise(), place=Place.POSITIONS, linear=(0, 1)
)
def add(a: Operand, b: Operand, alpha: float = 1, *, out: Slot) -> Tensor:
    return pointwise("maximum" if out.dtype == BOOL else "add", a, _scaled(b, alpha))


@rule(
    "sub.Tensor", "sub.Scalar", "prims.sub", dims=Pointwise(), place=Place.POSITIONS, linear=(0, 1)
)
def sub(a: Operand, b: Operand, alpha: float = 1) -> Tensor:
    return pointwise("sub", a, _scaled(b, alpha))


@rule("rsub.Tensor", "rsub.Scalar", dims=Pointwise(), place=Place.POSITIONS, linear=(0, 1))
def rsub(a: Operand, b: Operand, alpha: float) -> Tensor:
    return sub(b, a, alpha)


@rule("square", dims=Pointwise())
def square(x: Tensor) -> Tensor:
    return x * x


@rule("clamp", "clamp.Tensor", dims=Pointwise(), place=Place.POSITIONS)
@rule("clip", "clip.Tensor", "hardtanh", dims=Pointwise())
def clamp(x: Tensor, low: Operand | None, high: Operand | None = None) -> Tensor:
    if isinstance(low, Tensor) or isinstance(high, Tensor) or is_integral(x.dtype):
        x = x if low is None else maximum(x, low)
        return x if high is None else minimum(x, high)
    bounds = (-inf if low is None else low, inf if high is None else high)
    return pointwise("clip", x, constants=bounds)


rule("clamp_min", "clamp_min.Tensor", dims=Pointwise())(lambda x, low: maximum(x, low))
rule("clamp_max", "clamp_max.Tensor", dims=Pointwise())(lambda x, high: minimum(x, high))


@rule(
    "where.self",
    "where.ScalarSelf",
    "where.ScalarOther",
    "where.Scalar",
    "prims.where",
    dims=Pointwise(),
    place=Place.POSITIONS,
    linear=(1, 2),
)
def select(test: Tensor, a: Operand, b: Operand) -> Tensor:
    return where(test.to(BOOL), a, b)


@rule(
    "masked_fill.Scalar",
    "masked_fill.Tensor",
    dims=Pointwise(),
    place=Place.POSITIONS,
    linear=(0, 2),
)
def masked_fill(x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    return where(mask, value.to(x.dtype) if isinstance(value, Tensor) else x.full((), value), x)


def _logical(opfunc: str, *operands: Operand) -> Tensor:
    truths = (x.to(BOOL) if isinstance(x, Tensor) else bool(x) for x in operands)
    return pointwise(opfunc, *truths)


def _bitwise(opfunc: str, *operands: Operand, out: Slot) -> Tensor:
    if out.dtype != BOOL:
        raise NoLowering("the device has no bitwise arithmetic")
    return _logical(opfunc, *operands)


def _connective(name: str, opfunc: str) -> None:
    bitwise = (f"bitwise_{name}.Tensor", f"bitwise_{name}.Scalar", f"__{name}__.Tensor")
    declare(f"__{name}__.Scalar", f"bitwise_{name}.Scalar_Tensor", dims=Pointwise())
    rule(f"logical_{name}", dims=Pointwise())(lambda a, b: _logical(opfunc, a, b))
    rule(*bitwise, f"prims.bitwise_{name}", dims=Pointwise())(
        lambda a, b, *, out: _bitwise(opfunc, a, b, out=out)
    )


_connective("and", "minimum")
_connective("or", "maximum")
_connective("xor", "notequal")
rule("logical_not", dims=Pointwise())(lambda x: equal(x, False))
rule("bitwise_not", "prims.bitwise_not", dims=Pointwise())(
    lambda x, *, out: _bitwise("equal", x, False, out=out)
)


@rule("isnan", dims=Pointwise())
def isnan(x: Tensor) -> Tensor:
    return not_equal(x, x)


@rule("isinf", dims=Pointwise())
def isinf(x: Tensor) -> Tensor:
    return equal(absolute(x), inf)


@rule("isfinite", "prims.isfinite", dims=Pointwise())
def is_finite(x: Tensor) -> Tensor:
    return absolute(x) < inf
