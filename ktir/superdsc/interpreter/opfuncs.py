"""The table of OpFuncs: what each one computes, and what it asks of its operands."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from math import pi, prod, sqrt
from typing import Any, NamedTuple

import numpy as np

from ktir.machine.formats import Array
from ktir.superdsc.interpreter.formats import (
    FORMATS,
    FP8,
    FP16,
    FP32,
    INT4,
    INT8,
    INT32,
    NARROW,
    Format,
)

DEPTHWISE = "depthwiseconv2dnative"

_HALF = (FP16,)
_FLOATS = (FP16, FP32)
_ANY = tuple(format for format in FORMATS.values() if format not in NARROW)

Stick = tuple[tuple[bool, int], ...]
"""The parts of a stick, innermost first: whether each is of the stick's own dim, and its size."""
_ROW: Stick = ((True, 128),)
_TWO_ROWS: Stick = ((True, 16), (False, 2), (True, 8))
_KERNEL_8: Stick = ((False, 2), (True, 64))
_KERNEL_4: Stick = ((False, 4), (True, 64))
_PLAIN: Stick = ((True, 64),)


class Kind(Enum):
    """Decides the stick rule, and whether dims may be reduced."""

    POINTWISE = auto()
    CONVERSION = auto()
    RESTICKIFY = auto()
    SHUFFLE = auto()
    STICK_REDUCTION = auto()
    NONSTICK_REDUCTION = auto()
    WINDOW = auto()
    TOPK = auto()
    CONTRACTION = auto()

    @property
    def reduces(self) -> bool:
        return self not in (Kind.POINTWISE, Kind.CONVERSION, Kind.RESTICKIFY, Kind.SHUFFLE)


class Space(NamedTuple):
    """An op's iteration space, in which dim n is axes 2n (the slice) and 2n + 1 (the tile).

    The output's stick dim is last. An operand has size 1 on each axis that it does not vary along.
    """

    shape: tuple[int, ...]
    reduced: tuple[int, ...]
    """The axes that the output lacks."""
    created: tuple[int, ...]
    """The axes that only the output has."""

    def spread(self, values: Array) -> Array:
        """Repeat values along the reduced axes, so that a broadcast counts every time."""
        sizes = enumerate(zip(self.shape, values.shape, strict=True))
        return np.broadcast_to(
            values, [all if n in self.reduced else own for n, (all, own) in sizes]
        )


@dataclass(frozen=True)
class OpFunc:
    """`meaning(space, *inputs, *constants)` gives the output, in float32."""

    kind: Kind
    arity: int
    meaning: Callable[..., Array]
    formats: tuple[Format, ...] = _FLOATS
    """What the inputs may be."""
    output_formats: tuple[Format, ...] = ()
    """What the output may be, if that differs."""
    constants: tuple[str, ...] = ()
    optional_constants: tuple[str, ...] = ()
    """Constants that follow `constants`, and are 0 when absent."""
    keeps_bits: bool = False
    paired: int | None = None
    """The operand that holds two values in each stick, not one."""
    sticks: tuple[Stick, ...] = ()
    """For an op on narrow data, the stick of each input and of the output."""

    @property
    def unit(self) -> str:
        return "pt" if self.kind is Kind.CONTRACTION else "sfp"


def _pointwise(arity: int, function: Callable[..., Array], *formats: Any, **traits: Any) -> OpFunc:
    return OpFunc(Kind.POINTWISE, arity, lambda _, *values: function(*values), *formats, **traits)


def _comparison(test: np.ufunc) -> OpFunc:
    return _pointwise(2, lambda a, b: test(a, b).astype(np.float32))


def _reduce(combine: np.ufunc, term: Callable[[Array], Array] = np.asarray) -> Callable[..., Array]:
    def meaning(space: Space, x: Array, scale: float | Array = 1) -> Array:
        return np.asarray(
            combine.reduce(space.spread(term(x)), space.reduced, keepdims=True) * scale
        )

    return meaning


_sum = _reduce(np.add)


def _contract(space: Space, a: Array, b: Array) -> Array:
    """Sum products over the reduced axes, as one batched matrix product."""
    a, b = space.spread(a), space.spread(b)
    k = list(space.reduced)
    free = [axis for axis in range(a.ndim) if axis not in k]
    batch = [axis for axis in free if a.shape[axis] == b.shape[axis]]
    m = [axis for axis in free if a.shape[axis] > b.shape[axis]]
    n = [axis for axis in free if a.shape[axis] < b.shape[axis]]

    def matrices(x: Array, rows: list[int], columns: list[int], absent: list[int]) -> Array:
        sizes = [prod(x.shape[axis] for axis in group) for group in (batch, rows, columns)]
        return x.transpose(batch + rows + columns + absent).reshape(sizes)

    product: Array = matrices(a, m, k, n) @ matrices(b, k, n, m)
    shape = [max(a.shape[axis], b.shape[axis]) for axis in batch + m + n] + [1] * len(k)
    return product.reshape(shape).transpose(np.argsort(batch + m + n + k))


def _top(indices: bool) -> OpFunc:
    def meaning(space: Space, x: Array) -> Array:
        ranks = space.reduced + space.created
        last = tuple(range(-len(ranks), 0))
        x = np.moveaxis(space.spread(x), ranks, last)
        kept, k = x.shape[: last[0]], [space.shape[axis] for axis in space.created]
        x = x.reshape(*kept, -1)
        order = np.argsort(-x, kind="stable")[..., : prod(k)]
        top = order.astype(np.float32) if indices else np.take_along_axis(x, order, -1)
        return np.moveaxis(top.reshape(*kept, *[1] * len(space.reduced), *k), last, ranks)

    return OpFunc(Kind.TOPK, 1, meaning, _FLOATS, _ANY if indices else ())


def _conversion(source: Format, result: Format, digits: tuple[int, int]) -> OpFunc:
    """Element 8g + 4h + l of a block of 64 is lane 4g + l of float32 stick h: g and h swap."""

    def meaning(space: Space, x: Array) -> Array:
        if x.shape[-1] % 64:
            return x
        return x.reshape(*x.shape[:-1], -1, *digits, 4).swapaxes(-2, -3).reshape(x.shape)

    return OpFunc(Kind.CONVERSION, 1, meaning, (source,), (result,))


def _regroup(x: Array, axis: int, digits: tuple[int, int]) -> Array:
    """Element 64h + 8g + l of a narrow run of 128 is at position 16g + 8h + l: g and h swap."""
    x = np.moveaxis(x, axis, -1)
    if x.shape[-1] > 1:
        x = x.reshape(*x.shape[:-1], -1, *digits, 8).swapaxes(-2, -3).reshape(x.shape)
    return np.moveaxis(x, -1, axis)


def _quantise(format: Format, stick: Stick) -> OpFunc:
    def meaning(
        space: Space, x: Array, scale: float | Array = 1, shift: float | Array = 0
    ) -> Array:
        return np.asarray((_regroup(x, -1, (2, 8)) if stick[0][0] else x) * scale + shift)

    constants = () if format is FP8 else ("scaleact", "shiftact")
    return OpFunc(Kind.CONVERSION, 1, meaning, _HALF, (format,), constants, sticks=(_PLAIN, stick))


def _narrow_product(format: Format, left: Stick, right: Stick) -> OpFunc:
    def meaning(space: Space, a: Array, b: Array) -> Array:
        return _contract(space, _regroup(a, -3, (8, 2)), b)  # K is the dim before N

    return OpFunc(Kind.CONTRACTION, 2, meaning, (format,), _HALF, sticks=(left, right, _PLAIN))


def _widen_fp8(space: Space, x: Array) -> Array:
    return _regroup(x, -1, (8, 2))


def _to_index(x: Array) -> Array:
    """An integer's poison is -1, which no gather takes for an index."""
    return np.where(np.isfinite(x), x, -1)


def _moments(space: Space, x: Array, scale: float | Array, zero_mean: float | Array = 1) -> Array:
    mean, squares = _sum(space, x, 0 if zero_mean else scale), _sum(space, x * x, scale)
    return np.concatenate([mean, squares], axis=-1)


def _inverse_deviation(moments: Array, eps: float | Array) -> Array:
    return np.asarray(1 / np.sqrt(moments[..., 1:2] - moments[..., :1] ** 2 + eps))


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _gelu(x: Array) -> Array:
    return x * _sigmoid(2 * sqrt(2 / pi) * (x + 0.044715 * x * x * x))


def _softplus(x: Array, beta: float | Array = 1, threshold: float | Array = 20) -> Array:
    return np.where(x * beta > threshold, x, np.log1p(np.exp(x * beta)) / beta)


_REDUCTIONS = {
    "sum": OpFunc(Kind.STICK_REDUCTION, 1, _sum),
    "mean": OpFunc(Kind.STICK_REDUCTION, 1, _sum, constants=("scaling_factor",)),
    "max": OpFunc(Kind.STICK_REDUCTION, 1, _reduce(np.maximum)),
    "min": OpFunc(Kind.STICK_REDUCTION, 1, _reduce(np.minimum)),
    "absmax": OpFunc(Kind.STICK_REDUCTION, 1, _reduce(np.maximum, np.abs)),
}
_EXX2 = OpFunc(Kind.STICK_REDUCTION, 1, _moments, constants=("exx2scale",), paired=1)

OPFUNCS = {
    "identity": _pointwise(1, np.asarray, (*_ANY, *NARROW), keeps_bits=True),
    "abs": _pointwise(1, np.abs),
    "neg": _pointwise(1, np.negative),
    "exp": _pointwise(1, np.exp),
    "fastexp": _pointwise(1, np.exp, _HALF),
    "log": _pointwise(1, np.log, _HALF),
    "reciprocal": _pointwise(1, np.reciprocal),
    "sqrt": _pointwise(1, np.sqrt),
    "rsqrt": _pointwise(1, lambda x: 1 / np.sqrt(x)),
    "floor": _pointwise(1, np.floor),
    "tanh": _pointwise(1, np.tanh, _HALF),
    "sigmoid": _pointwise(1, _sigmoid),
    "fastsigmoid": _pointwise(1, _sigmoid, _HALF),
    "silu": _pointwise(1, lambda x: x * _sigmoid(x)),
    "gelufwd": _pointwise(1, _gelu, _HALF),
    "mish": _pointwise(1, lambda x: x * np.tanh(_softplus(x)), _HALF),
    "relufwd": _pointwise(1, lambda x: np.maximum(x, 0)),
    "relu6fwd": _pointwise(1, lambda x: np.clip(x, 0, 6), _HALF),
    "clip": _pointwise(1, np.clip, constants=("clipMin", "clipMax")),
    "softplus": _pointwise(1, _softplus, _HALF, constants=("softplusBeta", "softplusThresh")),
    "add": _pointwise(2, np.add),
    "biasadd": _pointwise(2, np.add),
    "sub": _pointwise(2, np.subtract),
    "mul": _pointwise(2, np.multiply),
    "realdiv": _pointwise(2, np.divide),
    "maximum": _pointwise(2, np.maximum),
    "minimum": _pointwise(2, np.minimum),
    "equal": _comparison(np.equal),
    "notequal": _comparison(np.not_equal),
    "greaterequal": _comparison(np.greater_equal),
    "lesserequal": _comparison(np.less_equal),
    "greaterthan": _comparison(np.greater),
    "lesserthan": _comparison(np.less),
    "where3": _pointwise(3, np.where),
    **_REDUCTIONS,
    **{
        f"{name}nonstick": replace(opfunc, kind=Kind.NONSTICK_REDUCTION)
        for name, opfunc in _REDUCTIONS.items()
    },
    "exx2": replace(_EXX2, optional_constants=("useZeroMean",)),
    "exx2_zeromean": _EXX2,
    "layernormscale": _pointwise(1, _inverse_deviation, constants=("eps",), paired=0),
    "layernormnorm": _pointwise(5, lambda x, mean, scale, w, b: (x - mean) * scale * w + b),
    "topkvalue": _top(indices=False),
    "topkindex": _top(indices=True),
    "batchmatmul": OpFunc(Kind.CONTRACTION, 2, _contract, _HALF),
    "batchmatmulfp8": _narrow_product(FP8, _ROW, _KERNEL_8),
    "batchmatmulint8": _narrow_product(INT8, _ROW, _KERNEL_8),
    "batchmatmulint4": _narrow_product(INT4, _TWO_ROWS, _KERNEL_4),
    "conv2d": OpFunc(Kind.CONTRACTION, 2, _contract, _HALF),
    DEPTHWISE: OpFunc(Kind.WINDOW, 2, lambda space, x, w: _sum(space, x * w), _HALF),
    "maxpoolfwd": OpFunc(Kind.WINDOW, 1, _reduce(np.maximum), _HALF),
    "avgpoolfwd": OpFunc(Kind.WINDOW, 1, _sum, _HALF, constants=("nmap",)),
    "dl16tofp32": _conversion(FP16, FP32, (8, 2)),
    "fp32todl16": _conversion(FP32, FP16, (2, 8)),
    "fp32toint32": _pointwise(1, _to_index, (FP32,), (INT32,)),
    "fp8todl16": OpFunc(Kind.CONVERSION, 1, _widen_fp8, (FP8,), _HALF, sticks=(_ROW, _PLAIN)),
    "qfp8ch": _quantise(FP8, _ROW),
    "qfp8wt": _quantise(FP8, _KERNEL_8),
    "csqint8ch": _quantise(INT8, _ROW),
    "csqint8wt": _quantise(INT8, _KERNEL_8),
    "csqint4": _quantise(INT4, _TWO_ROWS),
    "csqint4wt": _quantise(INT4, _KERNEL_4),
    "ReStickifyOpHBM": OpFunc(Kind.RESTICKIFY, 1, lambda _, x: x, _ANY, keeps_bits=True),
    "shuffle": OpFunc(Kind.SHUFFLE, 1, lambda _, x: x, (*_ANY, *NARROW), keeps_bits=True),
}
