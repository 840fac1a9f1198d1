"""The device's operations. Planning, cost and both back ends read this table.

The SuperDSC interpreter has one of its own, so that it can disagree.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from math import inf, pi, sqrt
from typing import Any, NamedTuple, Protocol, Self, TypeVar

from ktir.layout import Parts
from ktir.machine.formats import FP8, I4, I8, Format


class Kind(Enum):
    """The shape of an op's iteration space, which decides its stick rule."""

    POINTWISE = "every operand puts one loop in the stick, or is broadcast along it"
    CONVERSION = "as pointwise, with a float32 side staggered and a narrow side packed"
    RESTICKIFY = "the input and the result put different loops in the stick"
    SHUFFLE = "the input and the result have one layout, and other cores hold them"
    REDUCTION = "the input sticks on the reduced loop and the result is sparse, or as pointwise"
    WINDOW = "as pointwise, on a loop that is no part of a window"
    CONTRACTION = "the first input sticks on K, the second input and the result on N"


@dataclass(frozen=True)
class Monoid:
    """How a reduction combines values."""

    combine: str
    neutral: float


SUM = Monoid("add", 0.0)
MAX = Monoid("maximum", -inf)
MIN = Monoid("minimum", inf)


ALONG, ACROSS = range(2)


class Packing(NamedTuple):
    """The stick of a narrow operand. Its parts are `ALONG` the stick's dim, or `ACROSS` another.

    A matmul's first input is along K and across M, and its second along N and across K.
    Quantising packs along the last dim of its result, and across the one before.
    """

    format: Format
    parts: Parts

    def over(self, *dims: int) -> Parts:
        """The parts, given what `ALONG` and `ACROSS` stand for."""
        return tuple((dims[role], count) for role, count in self.parts)


LEFT = {
    FP8: Packing(FP8, ((ALONG, 128),)),
    I8: Packing(I8, ((ALONG, 128),)),
    I4: Packing(I4, ((ALONG, 8), (ACROSS, 2), (ALONG, 16))),
}
RIGHT = {
    FP8: Packing(FP8, ((ALONG, 64), (ACROSS, 2))),
    I8: Packing(I8, ((ALONG, 64), (ACROSS, 2))),
    I4: Packing(I4, ((ALONG, 64), (ACROSS, 4))),
}
"""What a narrow matmul asks of its first and its second input."""


@dataclass(frozen=True, eq=False)
class OpFunc:
    """One device operation.

    `meaning(m, *inputs, *constants)` gives one element of the result, or one term of a
    reduction. It is written against `m`, which is NumPy or `ktir.dialect.scalars.Math`.
    """

    name: str
    kind: Kind
    arity: int
    meaning: Callable[..., Any]
    float32: bool = True
    constants: tuple[str, ...] = ()
    monoid: Monoid | None = None
    scale: str | None = None
    """The constant that multiplies the finished reduction."""
    windowed: bool = False
    """Whether the first input is read through sliding windows."""
    packings: tuple[Packing | None, ...] = ()
    """If any operand is narrow, an entry for each input and the result; None is 16-bit."""
    paired: int | None = None
    """The operand, or -1 for the result, of which the op uses two lanes of each sparse stick.

    For an input, `meaning` takes both values. For the result, it takes one more argument before
    the constants, which is the number of the lane.
    """

    @property
    def unit(self) -> str:
        """The matrix unit (PT) or the vector unit, as SuperDSC spells them."""
        return "pt" if self.kind is Kind.CONTRACTION else "sfp"

    def __repr__(self) -> str:
        return self.name


class _Element(Protocol):
    """What a meaning computes with: an array, or a scalar of the IR."""

    def __add__(self, other: Self | float, /) -> Self: ...
    def __radd__(self, other: float, /) -> Self: ...
    def __mul__(self, other: Self | float, /) -> Self: ...
    def __rmul__(self, other: float, /) -> Self: ...
    def __truediv__(self, other: Self | float, /) -> Self: ...


_E = TypeVar("_E", bound=_Element)


class _Math(Protocol[_E]):
    def exp(self, x: _E, /) -> _E: ...
    def log1p(self, x: _E, /) -> _E: ...
    def tanh(self, x: _E, /) -> _E: ...
    def greater(self, a: _E, b: float, /) -> _E: ...
    def where(self, test: _E, yes: _E, no: _E, /) -> _E: ...


def _same(m: object, x: _E, *constants: float) -> _E:
    return x


def _product(m: object, a: _E, b: _E) -> _E:
    return a * b


def _affine(m: object, x: _E, scale: float, shift: float) -> _E:
    return x * scale + shift


def _gelu(m: _Math[_E], x: _E) -> _E:
    return 0.5 * x * (1.0 + m.tanh(x * (sqrt(2 / pi) + 0.044715 * sqrt(2 / pi) * x * x)))


def _softplus(m: _Math[_E], x: _E, beta: float, threshold: float) -> _E:
    return m.where(m.greater(x * beta, threshold), x, m.log1p(m.exp(x * beta)) / beta)


def _moment(m: _Math[_E], x: _E, lane: _E, scale: float, is_centred: float) -> _E:
    return m.where(m.greater(lane, 0.0), x * x, x * 0.0 if is_centred else x)


def _pointwise(name: str, arity: int, meaning: Callable[..., object], **traits: Any) -> OpFunc:
    return OpFunc(name, Kind.POINTWISE, arity, meaning, **traits)


def _comparison(name: str, test: str) -> OpFunc:
    return _pointwise(name, 2, lambda m, a, b: m.where(getattr(m, test)(a, b), 1.0, 0.0))


def _reduction(
    name: str, monoid: Monoid, term: Callable[..., object] = _same, scale: str | None = None
) -> OpFunc:
    constants = (scale,) if scale else ()
    return OpFunc(name, Kind.REDUCTION, 1, term, True, constants, monoid, scale)


def _window(name: str, arity: int, monoid: Monoid, scale: str | None = None) -> OpFunc:
    term = _same if arity == 1 else _product
    constants = (scale,) if scale else ()
    return OpFunc(name, Kind.WINDOW, arity, term, False, constants, monoid, scale, windowed=True)


def _narrow_matmul(name: str, format: Format) -> OpFunc:
    packings = (LEFT[format], RIGHT[format], None)
    return OpFunc(name, Kind.CONTRACTION, 2, _product, False, monoid=SUM, packings=packings)


def _quantise(name: str, packing: Packing) -> OpFunc:
    """The store rounds and saturates. Integers are scaled and shifted first."""
    if packing.format is FP8:
        return OpFunc(name, Kind.CONVERSION, 1, _same, False, packings=(None, packing))
    constants = ("scaleact", "shiftact")
    return OpFunc(name, Kind.CONVERSION, 1, _affine, False, constants, packings=(None, packing))


_TABLE = (
    _pointwise("identity", 1, _same),
    _pointwise("abs", 1, lambda m, x: m.abs(x)),
    _pointwise("neg", 1, lambda m, x: -x),
    _pointwise("exp", 1, lambda m, x: m.exp(x)),
    _pointwise("reciprocal", 1, lambda m, x: 1.0 / x),
    _pointwise("floor", 1, lambda m, x: m.floor(x)),
    _pointwise("relufwd", 1, lambda m, x: m.maximum(x, 0.0)),
    _pointwise("sigmoid", 1, lambda m, x: 1.0 / (1.0 + m.exp(-x))),
    _pointwise("silu", 1, lambda m, x: x / (1.0 + m.exp(-x))),
    _pointwise("sqrt", 1, lambda m, x: m.sqrt(x)),
    _pointwise("rsqrt", 1, lambda m, x: 1.0 / m.sqrt(x)),
    _pointwise("log", 1, lambda m, x: m.log(x), float32=False),
    _pointwise("tanh", 1, lambda m, x: m.tanh(x), float32=False),
    _pointwise("gelufwd", 1, _gelu, float32=False),
    _pointwise("mish", 1, lambda m, x: x * m.tanh(m.log1p(m.exp(x))), float32=False),
    _pointwise(
        "softplus", 1, _softplus, float32=False, constants=("softplusBeta", "softplusThresh")
    ),
    _pointwise(
        "clip",
        1,
        lambda m, x, low, high: m.minimum(m.maximum(x, low), high),
        constants=("clipMin", "clipMax"),
    ),
    _pointwise("fp32toint32", 1, _same),
    _pointwise("add", 2, lambda m, a, b: a + b),
    _pointwise("sub", 2, lambda m, a, b: a - b),
    _pointwise("mul", 2, _product),
    _pointwise("realdiv", 2, lambda m, a, b: a / b),
    _pointwise("maximum", 2, lambda m, a, b: m.maximum(a, b)),
    _pointwise("minimum", 2, lambda m, a, b: m.minimum(a, b)),
    _comparison("equal", "equal"),
    _comparison("notequal", "not_equal"),
    _comparison("greaterequal", "greater_equal"),
    _comparison("lesserequal", "less_equal"),
    _comparison("greaterthan", "greater"),
    _comparison("lesserthan", "less"),
    _pointwise("where3", 3, lambda m, test, a, b: m.where(m.not_equal(test, 0.0), a, b)),
    _reduction("sum", SUM),
    _reduction("mean", SUM, scale="scaling_factor"),
    _reduction("max", MAX),
    _reduction("min", MIN),
    _reduction("absmax", Monoid("maximum", 0.0), lambda m, x: m.abs(x)),
    OpFunc(
        "exx2",
        Kind.REDUCTION,
        1,
        _moment,
        float32=False,
        constants=("exx2scale", "useZeroMean"),
        monoid=SUM,
        scale="exx2scale",
        paired=-1,
    ),
    _pointwise(
        "layernormscale",
        1,
        lambda m, mean, squares, eps: 1.0 / m.sqrt(squares - mean * mean + eps),
        float32=False,
        constants=("eps",),
        paired=0,
    ),
    _pointwise(
        "layernormnorm",
        5,
        lambda m, x, mean, scale, gain, bias: (x - mean) * scale * gain + bias,
        float32=False,
    ),
    _window("maxpoolfwd", 1, MAX),
    _window("avgpoolfwd", 1, SUM, scale="nmap"),
    _window("depthwiseconv2dnative", 2, SUM),
    OpFunc("batchmatmul", Kind.CONTRACTION, 2, _product, False, monoid=SUM),
    _narrow_matmul("batchmatmulfp8", FP8),
    _narrow_matmul("batchmatmulint8", I8),
    _narrow_matmul("batchmatmulint4", I4),
    OpFunc("conv2d", Kind.CONTRACTION, 2, _product, False, monoid=SUM, windowed=True),
    OpFunc("dl16tofp32", Kind.CONVERSION, 1, _same),
    OpFunc("fp32todl16", Kind.CONVERSION, 1, _same),
    OpFunc("fp8todl16", Kind.CONVERSION, 1, _same, False, packings=(LEFT[FP8], None)),
    _quantise("qfp8ch", LEFT[FP8]),
    _quantise("qfp8wt", RIGHT[FP8]),
    _quantise("csqint8ch", LEFT[I8]),
    _quantise("csqint8wt", RIGHT[I8]),
    _quantise("csqint4", LEFT[I4]),
    _quantise("csqint4wt", RIGHT[I4]),
    OpFunc("ReStickifyOpHBM", Kind.RESTICKIFY, 1, _same),
    OpFunc("shuffle", Kind.SHUFFLE, 1, _same),
)

OPFUNCS = {opfunc.name: opfunc for opfunc in _TABLE}
IDENTITY = OPFUNCS["identity"]
RESTICKIFY = OPFUNCS["ReStickifyOpHBM"]
SHUFFLE = OPFUNCS["shuffle"]
MOMENTS, NORM_SCALE, NORM = (OPFUNCS[name] for name in ("exx2", "layernormscale", "layernormnorm"))
"""A fused layer norm. The first leaves a row's mean and mean square in one stick, which the other
two must read where it was written, since a copy of a sparse stick keeps only its first lane."""
BY_PACKINGS = {opfunc.packings: opfunc for opfunc in _TABLE if opfunc.packings}
