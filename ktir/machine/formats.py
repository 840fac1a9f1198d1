"""The number formats of device memory, and their conversions in plain NumPy."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ktir.target import STICK_BYTES

Array = NDArray[Any]


@dataclass(frozen=True, eq=False, repr=False)
class Format:
    """How one element is stored.

    The card keeps every 16-bit float as DL16. `f16` and `bf16` let the simulator store them as
    PyTorch does instead, so all three share one SuperDSC name and mix freely in an op.
    Formats of 8 bits or fewer are *narrow*: only the matrix unit computes on them.
    """

    name: str
    bits: int
    superdsc: str
    storage: np.dtype[Any]
    """What holds one element outside device memory."""
    limits: tuple[float, float] | None = None
    """The values at which a narrow format saturates."""

    @property
    def lanes(self) -> int:
        """Elements in a stick."""
        return STICK_BYTES * 8 // self.bits

    @property
    def is_narrow(self) -> bool:
        return self.bits <= 8

    @property
    def carrier(self) -> "Format":
        """What pointers and views count. MLIR has no DL16, and nothing points to half a byte."""
        return {DL16: F16, I4: I8}.get(self, self)

    def encode(self, values: Array) -> Array:
        """Round values to this format; the result has dtype `storage`."""
        if self is DL16:
            return _encode_dl16(values)
        with np.errstate(over="ignore", invalid="ignore"):
            if self.limits and np.asarray(values).dtype != self.storage:
                values = np.clip(np.asarray(values, np.float32), *self.limits)
                values = np.rint(values) if self.storage.kind == "i" else values
            return np.asarray(values).astype(self.storage, copy=False)

    def decode(self, stored: Array) -> Array:
        """The stored values as float32, or as they are if they are indices."""
        if self is DL16:
            return _decode_dl16(stored)
        return stored if self is I32 else stored.astype(np.float32, copy=False)

    def __repr__(self) -> str:
        return self.name


F16 = Format("f16", 16, "SEN169_FP16", np.dtype(np.float16))
BF16 = Format("bf16", 16, "SEN169_FP16", np.dtype(ml_dtypes.bfloat16))
DL16 = Format("dl16", 16, "SEN169_FP16", np.dtype(np.uint16))
F32 = Format("f32", 32, "IEEE_FP32", np.dtype(np.float32))
I32 = Format("i32", 32, "IEEE_INT32", np.dtype(np.int32))
FP8 = Format("f8E4M3FN", 8, "SEN143_FP8", np.dtype(ml_dtypes.float8_e4m3fn), (-448.0, 448.0))
I8 = Format("i8", 8, "SENINT8", np.dtype(np.int8), (-128.0, 127.0))
I4 = Format("i4", 4, "SENINT4", np.dtype(np.int8), (-8.0, 7.0))
"""Two share a byte of device memory, the first in the low bits."""

FORMATS = {format.name: format for format in (F16, BF16, DL16, F32, I32, FP8, I8, I4)}

# DL16 has 1 sign, 6 exponent and 9 fraction bits with bias 31, no subnormals and no infinity.
DL16_MAX = 8_573_157_376.0
DL16_FINITE = 8_564_768_768.0
"""The next value down. Exports keep the largest for infinity, so that masks of -inf and of a
dtype's lowest number stay apart."""
DL16_NAN = 0x7FFF
_DROPPED_BITS = 23 - 9
_REBIAS = (127 - 31) << 9


def _encode_dl16(values: Array) -> Array:
    with np.errstate(over="ignore"):
        single = np.asarray(values).astype(np.float32, copy=False)
    bits = single.view(np.int32)
    half_step = 1 << (_DROPPED_BITS - 1)  # ties round away from zero
    code = ((bits & 0x7FFF_FFFF) + (half_step - (_REBIAS << _DROPPED_BITS))) >> _DROPPED_BITS
    code = code.clip(np.int32(0), np.int32(DL16_NAN - 1))
    if (nan := np.isnan(single)).any():
        code = np.where(nan, DL16_NAN, code)
    return np.asarray(code | (bits >> 16 & 0x8000)).astype(np.uint16)


def _decode_dl16(stored: Array) -> Array:
    bits = stored.astype(np.uint32)
    code = bits & 0x7FFF
    magnitude = np.where(code == 0, np.uint32(0), (code + _REBIAS) << _DROPPED_BITS)
    magnitude = np.where(code == DL16_NAN, np.uint32(0x7FC0_0000), magnitude)
    return np.asarray(magnitude | (bits & 0x8000) << 16, np.uint32).view(np.float32)
