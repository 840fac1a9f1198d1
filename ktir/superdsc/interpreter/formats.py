"""The table of number formats, by their SuperDSC names.

Poison decodes to a NaN with every payload bit set. Arithmetic hands that payload on, so poison
stays distinct from a NaN that the model computes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from ktir.formats import DL16, DL16_NAN, Array
from ktir.superdsc.interpreter.memory import POISON, STICK_BYTES

_MAGNITUDE = 0x7FFF_FFFF
_BLOCK = 2**15  # elements whose temporaries stay in cache


@dataclass(frozen=True)
class Format:
    name: str
    storage: np.dtype[Any]
    encode: Callable[[Array], Array]
    """Rounds values to an array of `storage`."""
    decode: Callable[[Array], Array]
    """Gives float32, or integers as they are."""
    is_float: bool = True

    @property
    def width(self) -> int:
        return self.storage.itemsize

    @property
    def lanes(self) -> int:
        return STICK_BYTES // self.width

    @property
    def poison(self) -> Array:
        return np.full(self.width, POISON, np.uint8).view(self.storage).reshape(())

    def from_bits(self, bits: int) -> Array:
        return self.decode(np.array([bits], f"u{self.width}").view(self.storage)).reshape(())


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


def _decoded_dl16() -> Array:
    table = DL16.decode(np.arange(2**16, dtype=np.uint16))
    table.view(np.uint32)[0xFFFF] = 0xFFFF_FFFF
    return table


def _native(name: str, dtype: Any, is_float: bool = True) -> Format:
    decoded = np.float32 if is_float else dtype
    return Format(
        name,
        np.dtype(dtype),
        lambda values: values.astype(dtype, copy=False),
        lambda stored: stored.astype(decoded, copy=False),
        is_float,
    )


FP16 = Format("SEN169_FP16", np.dtype(np.uint16), _encode_dl16, _decoded_dl16().__getitem__)
FP32 = _native("IEEE_FP32", np.float32)
INT32 = _native("IEEE_INT32", np.int32, is_float=False)
UINT32 = _native("SENUINT32", np.uint32, is_float=False)

FORMATS = {
    format.name: format
    for format in (
        FP16,
        FP32,
        INT32,
        UINT32,
        _native("IEEE_FP16", np.float16),
        _native("BFLOAT16", ml_dtypes.bfloat16),
    )
}
