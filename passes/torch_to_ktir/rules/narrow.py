"""Matmuls of int8 and float8, and the casts to and from those types."""

from dataclasses import replace
from functools import reduce
from operator import add
from typing import Any

from ktir.dialect.aten import Slot
from ktir.dialect.locations import source_of
from ktir.errors import UnsupportedError
from ktir.machine.formats import FP8, I8
from ktir.passes.torch_to_ktir.bounds import EXACT
from ktir.passes.torch_to_ktir.dims import Product
from ktir.passes.torch_to_ktir.dtypes import (
    DEVICE_FLOATS,
    FLOAT8,
    FLOAT16,
    FLOAT32,
    INT8,
    INT32,
    DType,
    is_float8,
)
from ktir.passes.torch_to_ktir.narrow import from_float8, in_dl16, narrow_matmul, to_float8
from ktir.passes.torch_to_ktir.primitives import matmul
from ktir.passes.torch_to_ktir.rules.arithmetic import clamp
from ktir.passes.torch_to_ktir.rules.rounding import trunc
from ktir.passes.torch_to_ktir.table import Place, rule
from ktir.passes.torch_to_ktir.tensor import Tensor, pointwise
from ktir.passes.torch_to_ktir.values import NoLowering, Ready

_LARGEST_TERM = 128 * 128
_RUN = EXACT // _LARGEST_TERM
"""Float32 holds any sum of this many products of int8 exactly."""
_LOW_PART = 4096

_LOWERABLE = (
    "What can be lowered is torch._int_mm of int8; torch._scaled_mm of float8_e4m3fn, with a "
    "scale for each tensor or for each row and column; float8_e4m3fn weights that are cast to "
    'a wider float; and quantize="int8", "fp8" or "int4".'
)


def _refusal(x: Tensor, what: str) -> UnsupportedError:
    origin = x.builder.origin
    where = f"{origin.name} at {source_of(origin.location)}"
    return UnsupportedError(f"{where} has {what}, which the device cannot use. {_LOWERABLE}")


def _require(dtype: DType, *operands: Tensor) -> None:
    for x in operands:
        if x.dtype != dtype:
            raise _refusal(x, f"an operand of {x.dtype}")


@rule("_int_mm", narrow=True, dims=Product(), place=Place.DEVICE)
def integer_product(a: Tensor, b: Tensor, *, out: Slot) -> Tensor:
    """The matrix unit rounds its sums to DL16, so it is used only where the options allow that."""
    _require(INT8, a, b)
    if 0 in a.shape:
        return a.full(out.shape, 0, out.dtype)
    if a.builder.options.rounds_products:
        return replace(narrow_matmul(a, b, I8), dtype=out.dtype, is_wide=False)
    return _exact_product(_as_floats(a), _as_floats(b))


def _as_floats(x: Tensor) -> Tensor:
    """The host widens a weight at load time, and the device anything else."""
    is_weight = x.host is not None and x.host.ready is Ready.LOAD
    return (x if is_weight else x.with_view(x.view)).to(FLOAT32)


def _exact_product(a: Tensor, b: Tensor) -> Tensor:
    """Gives the int32 product of float32 matrices that hold int8 values, on the vector unit."""
    depth = a.shape[1]
    if (bound := depth * _LARGEST_TERM) < EXACT:
        # The clip changes no value. It tells `Bounds` that the device holds these exactly.
        return replace(pointwise("clip", matmul(a, b), constants=(-bound, bound)), dtype=INT32)
    # Each run's sum is exact. So are the totals of their high parts and of their low parts.
    highs, lows = [], []
    for start in range(0, depth, _RUN):
        count = min(_RUN, depth - start)
        sums = matmul(a.slice(1, start, count), b.slice(0, start, count))
        highs.append(pointwise("floor", sums / _LOW_PART) * _LOW_PART)
        lows.append(sums - highs[-1])
    high, low = (reduce(add, parts) for parts in (highs, lows))
    # The device goes on with the nearest float32, which is what a cast of the integer gives. If
    # the integer itself is wanted, the host adds the two parts.
    builder = a.builder
    parts = (builder.download(part.view, INT32) for part in (high, low))
    host = builder.aten("add.Tensor", (*parts, 1), high.shape, INT32)
    return Tensor(builder, high.shape, INT32, (high + low).view, host)


@rule("_scaled_mm", narrow=True, dims=Product(bias=4))
def scaled_product(
    a: Tensor,
    b: Tensor,
    *args: *tuple[Tensor, Tensor, Tensor | None, *tuple[object, ...]],
    out: Slot,
) -> Tensor:
    row_scales, column_scales, bias, *_ = args  # PyTorch ignores `scale_result` too
    _require(FLOAT8, a, b)
    if is_float8(out.dtype) and out.dtype != FLOAT8:
        raise _refusal(a, f"a result of {out.dtype}")
    result = narrow_matmul(a, b, FP8) if 0 not in a.shape else a.full(out.shape, 0, FLOAT32)
    for scales, each in (row_scales, (out.shape[0], 1)), (column_scales, (1, out.shape[1])):
        if scales.dtype != FLOAT32 or (scales.shape != each and max(scales.shape, default=1) > 1):
            raise _refusal(a, f"scales of {scales.dtype} and shape {list(scales.shape)}")
        scales = scales if scales.shape == each else scales.reshape((1, 1))
        result = result.to(FLOAT32) * scales if out.dtype == FLOAT32 else result * in_dl16(scales)
    if bias is not None:
        result += (bias if out.dtype == FLOAT32 else in_dl16(bias)).reshape((1, out.shape[1]))
    return to_float8(result) if out.dtype == FLOAT8 else result


@rule("_scaled_mm_v2", narrow=True, macs=Product().macs)
def scaled_product_by_recipe(a: Tensor, b: Tensor, *args: Any, out: Slot) -> Tensor:
    """The shapes of the scales say as much as their recipes do."""
    row_scales, _, _, column_scales, _, _, bias, _, contracted, _ = args
    if len(row_scales) != 1 or len(column_scales) != 1 or tuple(contracted) not in ((), (1, 0)):
        raise _refusal(a, "several levels of scales, or other contracted dims than (1, 0)")
    return scaled_product(a, b, row_scales[0], column_scales[0], bias, out=out)


@rule("ktir::narrow_product", narrow=True, dims=Product(transposed=True))
def narrow_product(x: Tensor, weight: Tensor, rows: Tensor | None, columns: Tensor) -> Tensor:
    """Multiplies by a narrow weight in DL16, whose range holds the product before it is scaled."""
    if rows is None:
        wide = from_float8(weight, FLOAT16).transpose()
        product = matmul(in_dl16(x if x.rank > 1 else x.unsqueeze(0)), wide)
        return (product * in_dl16(columns)).reshape((*x.shape[:-1], weight.shape[0]))
    product = narrow_matmul(in_dl16(x), weight.transpose(), I8 if weight.dtype == INT8 else FP8)
    return product * in_dl16(rows) * in_dl16(columns)


def narrow_cast(x: Tensor, dtype: DType) -> Tensor:
    """Lowers a cast from float8, or to float8 or int8."""
    if x.dtype == FLOAT8 and dtype in DEVICE_FLOATS:
        return from_float8(x, dtype)
    if is_float8(x.dtype) and dtype in DEVICE_FLOATS and x.on_host:
        raise _refusal(x, f"a weight of {x.dtype}")
    if x.dtype in DEVICE_FLOATS and dtype in (FLOAT8, INT8):
        return to_float8(x) if dtype == FLOAT8 else _to_int8(x)
    raise NoLowering(f"the device has no cast from {x.dtype} to {dtype}")


def _to_int8(x: Tensor) -> Tensor:
    """Casts floats to int8.

    Quantising rounds as `round` does. So if the model has just rounded the floats, a matmul is told
    that it may quantise the unrounded ones instead.
    """
    builder, source = x.builder, _before_rounding(x)
    whole = builder.dense((trunc(x) if source is None else x).view)
    if source is not None and x.dtype != FLOAT32:
        builder.unrounded[whole.buffer] = builder.dense(source.view).buffer
    return Tensor(builder, x.shape, INT8, whole)


def _before_rounding(x: Tensor) -> Tensor | None:
    """Returns `y` if `x` is `round(y)`, or `clamp(y)` if it is `clamp(round(y))`, or else None."""
    match x.producer:
        case ("aten.round", (Tensor() as source,)):
            return source
        case ("aten.clamp" | "aten.clip", (Tensor() as inner, *bounds)):
            whole = all(isinstance(bound, int | float) and bound % 1 == 0 for bound in bounds)
            if whole and (unclamped := _before_rounding(inner)):
                return clamp(unclamped, *bounds)
    return None
