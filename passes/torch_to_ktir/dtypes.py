"""PyTorch's dtypes and their promotion, stated without torch."""

from collections.abc import Iterable
from functools import reduce
from typing import Any, Protocol

import ml_dtypes
import numpy as np

DType = np.dtype[Any]

BOOL = np.dtype(np.bool_)
INT8 = np.dtype(np.int8)
INT32 = np.dtype(np.int32)
INT64 = np.dtype(np.int64)
FLOAT8 = np.dtype(ml_dtypes.float8_e4m3fn)
FLOAT16 = np.dtype(np.float16)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)

DEVICE_FLOATS = (FLOAT16, BFLOAT16, FLOAT32)
DEVICE_DTYPES = (*DEVICE_FLOATS, BOOL, INT32, INT64)
"""What a device op may give. It holds booleans and integers, such as positions, as floats."""

SCALAR_TYPES: dict[DType, int] = {
    **{
        np.dtype(name): code
        for code, name in enumerate(
            ("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
        )
    },
    np.dtype(np.complex64): 9,
    np.dtype(np.complex128): 10,
    BOOL: 11,
    BFLOAT16: 15,
    np.dtype(ml_dtypes.float8_e5m2): 23,
    FLOAT8: 24,
}
"""The number by which an ATen argument names each dtype."""


def is_integral(dtype: DType) -> bool:
    """Tells whether a dtype is an integer or a boolean."""
    return dtype.kind in "biu"


def limits_of(dtype: DType) -> Any:
    """Returns a float dtype's `finfo`, also for bfloat16."""
    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def is_float8(dtype: DType) -> bool:
    return dtype.name.startswith("float8")


def _category(dtype: DType) -> int:
    return 0 if dtype == BOOL else 1 if is_integral(dtype) else 2


def _promote(a: DType, b: DType) -> DType:
    if a == b or _category(a) != _category(b):
        return max(a, b, key=_category)
    return FLOAT32 if {a, b} == {FLOAT16, BFLOAT16} else np.promote_types(a, b)


def number_dtype(number: float) -> DType:
    return BOOL if isinstance(number, bool) else INT64 if isinstance(number, int) else FLOAT32


class Typed(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> DType: ...


def result_dtype(operands: Iterable[Typed | float]) -> DType:
    """Promotes as `torch.result_type` does.

    A tensor of rank 0, and then a number, counts only if it is of a higher category (boolean,
    integer, float). So float16 times a float32 of rank 0 is float16, but int64 times 0.5 is
    float32.
    """
    tiers: tuple[list[DType], ...] = ([], [], [])
    for operand in operands:
        if isinstance(operand, int | float):
            tiers[2].append(number_dtype(operand))
        else:
            tiers[0 if operand.shape else 1].append(operand.dtype)
    return max((reduce(_promote, tier) for tier in tiers if tier), key=_category)
