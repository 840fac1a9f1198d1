"""The table of number formats, by their SuperDSC names.

Poison decodes to a NaN with every payload bit set. Arithmetic hands that payload on, so poison
stays distinct from a NaN that the model computes.
"""

from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from ktir.machine.formats import DL16, DL16_NAN, Array
from ktir.superdsc.interpreter.memory import POISON, STICK_BYTES

_MAGNITUDE = 0x7FFF_FFFF
_BLOCK = 2**15  # elements whose temporaries stay in cache


@dataclass(frozen=True)
class Format:
    name: str
    storage: np.dtype[np.generic]
    encode: Callable[[Array], Array]
    """Rounds values to an array of `storage`."""
    decode: Callable[[Array], Array]
    """Gives float32, or integers as they are."""
    is_float: bool = True
    shared: int = 1
    """How many elements share each `storage` in device memory."""

    @property
    def width(self) -> int:
        return self.storage.itemsize

    @property
    def lanes(self) -> int:
        return STICK_BYTES // self.width * self.shared

    @property
    def poison(self) -> Array:
        return np.full(self.width, POISON, np.uint8).view(self.storage).reshape(())

    def from_bits(self, bits: int) -> Array:
        return self.decode(np.array([bits], f"u{self.width}").view(self.storage)).reshape(())


def split_bytes(packed: Array, axis: int) -> Array:
    """Each byte as two signed 4-bit numbers along an axis, the low bits first."""
    halves = (np.stack([packed & 15, packed >> 4 & 15], axis + 1) ^ 8) - 8
    return halves.reshape(*packed.shape[:axis], -1, *packed.shape[axis + 1 :])


def join_bytes(halves: Array, axis: int) -> Array:
    pairs = halves.reshape(*halves.shape[:axis], -1, 2, *halves.shape[axis + 1 :])
    return np.asarray(pairs.take(0, axis + 1) & 15 | pairs.take(1, axis + 1) << 4)


def is_poison(values: Array) -> Array:
    """Which decoded floats come from memory that nothing wrote."""
    return np.asarray(values.view(np.uint32) & _MAGNITUDE == _MAGNITUDE)


def _encode_dl16(values: Array) -> Array:
    flat = values.reshape(-1)
    stored = np.empty(flat.size, np.uint16)
    for start in range(0, flat.size, _BLOCK):
        block = flat[start : start + _BLOCK].astype(np.float32, copy=False)
        codes = DL16.encode(block)
        if (nan := np.isnan(block)).any():
            codes[nan] = np.where(is_poison(block[nan]), 0xFFFF, DL16_NAN)
        stored[start : start + _BLOCK] = codes
    return stored.reshape(values.shape)


def _lookup(table: Array) -> Callable[[Array], Array]:
    """Gives a function that decodes by a table, a block at a time, which is twice as fast."""

    def decode(stored: Array) -> Array:
        flat, values = stored.reshape(-1), np.empty(stored.size, table.dtype)
        for start in range(0, flat.size, _BLOCK):
            block = slice(start, start + _BLOCK)
            table.take(flat[block], out=values[block], mode="wrap")
        return values.reshape(stored.shape)

    return decode


def _decoded_dl16() -> Array:
    table = DL16.decode(np.arange(2**16, dtype=np.uint16))
    table.view(np.uint32)[0xFFFF] = 0xFFFF_FFFF
    return table


def _encode_fp8(values: Array) -> Array:
    single = np.asarray(values, np.float32)
    codes = np.asarray(single.clip(-448, 448)).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    return np.where(np.isnan(single), np.where(is_poison(single), POISON, 0x7F), codes).astype("u1")


def _decoded_fp8() -> Array:
    table: Array = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    table.view(np.uint32)[POISON] = 0xFFFF_FFFF
    return table


def _quantised(name: str, bits: int) -> Format:
    """An integer has no code to spare for poison, which therefore reads as -1."""
    top = 2 ** (bits - 1)

    def encode(values: Array) -> Array:
        nearest = np.rint(np.asarray(values, np.float32).clip(-top, top - 1))
        return np.asarray(np.nan_to_num(nearest, nan=-1)).astype(np.int8)

    def decode(stored: Array) -> Array:
        return stored.astype(np.float32)

    return Format(name, np.dtype(np.int8), encode, decode, is_float=False, shared=8 // bits)


def _native(name: str, dtype: type[np.generic], is_float: bool = True) -> Format:
    decoded = np.float32 if is_float else dtype
    return Format(
        name,
        np.dtype(dtype),
        lambda values: values.astype(dtype, copy=False),
        lambda stored: stored.astype(decoded, copy=False),
        is_float,
    )


FP16 = Format("SEN169_FP16", np.dtype(np.uint16), _encode_dl16, _lookup(_decoded_dl16()))
FP32 = _native("IEEE_FP32", np.float32)
INT32 = _native("IEEE_INT32", np.int32, is_float=False)
UINT32 = _native("SENUINT32", np.uint32, is_float=False)
FP8 = Format("SEN143_FP8", np.dtype(np.uint8), _encode_fp8, _lookup(_decoded_fp8()))
INT8 = _quantised("SENINT8", 8)
INT4 = _quantised("SENINT4", 4)
NARROW = (FP8, INT8, INT4)

FORMATS = {
    format.name: format
    for format in (
        FP16,
        FP32,
        INT32,
        UINT32,
        *NARROW,
        _native("IEEE_FP16", np.float16),
        _native("BFLOAT16", ml_dtypes.bfloat16),
    )
}
