"""The one table of element types: how each is stored, computed on, and converted."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ktir.errors import Error
from ktir.machine import formats
from ktir.machine.formats import Array, Format


@dataclass(frozen=True, eq=False, repr=False)
class Element:
    """Values rest in memory as `storage`, and arithmetic sees them as `compute`."""

    name: str
    storage: np.dtype[np.generic]
    compute: np.dtype[np.generic]
    encode: Callable[[Array], Array]
    decode: Callable[[Array], Array]
    widen: str | None = None
    """`decode` as MLIR, from `%stored : !bits` to `%wide : !floats`; see `native.jit.Code`."""
    narrow: str | None = None
    """`encode` as MLIR, from `%wide` to `%stored`."""

    @property
    def size(self) -> int:
        return self.storage.itemsize

    @property
    def is_narrow(self) -> bool:
        return self.storage != self.compute

    @property
    def wide(self) -> "Element":
        """The type that arithmetic on this one is done in."""
        return element_of(self.compute)

    def carries(self, other: "Element") -> bool:
        """Whether a pointer to these may be viewed as those."""
        if self.storage == np.uint8 and other is FP8:  # NumPy's files have no other way to hold it
            return True
        floats = [element.compute.kind == "f" for element in (self, other)]
        return other is self or (self.size == other.size and (other is DL16 or not any(floats)))

    def round(self, values: ArrayLike) -> Array:
        return self.decode(self.encode(np.asarray(values)))

    def __repr__(self) -> str:
        return self.name


def _plain(name: str, storage: DTypeLike, compute: DTypeLike | None = None) -> Element:
    storage, compute = np.dtype(storage), np.dtype(compute or storage)
    return Element(
        name,
        storage,
        compute,
        encode=lambda values: values.astype(storage, copy=False),
        decode=lambda stored: stored.astype(compute, copy=False),
    )


def _device(format: Format, widen: str | None = None, narrow: str | None = None) -> Element:
    compute = format.decode(np.zeros(1, format.storage)).dtype
    return Element(
        format.name, format.storage, compute, format.encode, format.decode, widen, narrow
    )


F32 = _device(
    formats.F32,
    widen="%wide = arith.bitcast %stored : !bits to !floats",
    narrow="%stored = arith.bitcast %wide : !floats to !bits",
)
F16 = _device(
    formats.F16,
    widen="""
        %half = arith.bitcast %stored : !bits to !halves
        %wide = arith.extf %half : !halves to !floats""",
    narrow="""
        %half = arith.truncf %wide : !floats to !halves
        %stored = arith.bitcast %half : !halves to !bits""",
)
BF16 = _device(
    formats.BF16,
    widen="""
        %low = arith.extui %stored : !bits to !words
        %high = arith.shli %low, #16 : !words
        %wide = arith.bitcast %high : !words to !floats""",
    narrow="""
        %word = arith.bitcast %wide : !floats to !words
        %high = arith.shrui %word, #16 : !words
        %odd = arith.andi %high, #1 : !words
        %bias = arith.addi %odd, #0x7FFF : !words
        %biased = arith.addi %word, %bias : !words
        %nearest = arith.shrui %biased, #16 : !words
        %sign = arith.andi %high, #0x8000 : !words
        %quiet = arith.ori %sign, #0x7FC0 : !words
        %nan = arith.cmpf uno, %wide, %wide : !floats
        %code = arith.select %nan, %quiet, %nearest : !flags, !words
        %stored = arith.trunci %code : !words to !bits""",
)
DL16 = _device(
    formats.DL16,
    widen="""
        %word = arith.extui %stored : !bits to !words
        %code = arith.andi %word, #0x7FFF : !words
        %rebiased = arith.addi %code, #0xC000 : !words
        %normal = arith.shli %rebiased, #14 : !words
        %zero = arith.cmpi eq, %code, #0 : !words
        %nan = arith.cmpi eq, %code, #0x7FFF : !words
        %finite = arith.select %zero, #0, %normal : !flags, !words
        %magnitude = arith.select %nan, #0x7FC00000, %finite : !flags, !words
        %low_sign = arith.andi %word, #0x8000 : !words
        %sign = arith.shli %low_sign, #16 : !words
        %signed = arith.ori %magnitude, %sign : !words
        %wide = arith.bitcast %signed : !words to !floats""",
    narrow="""
        %word = arith.bitcast %wide : !floats to !words
        %magnitude = arith.andi %word, #0x7FFFFFFF : !words
        %biased = arith.addi %magnitude, #0x2000 : !words
        %nearest = arith.shrui %biased, #14 : !words
        %rebiased = arith.subi %nearest, #0xC000 : !words
        %flushed = arith.maxsi %rebiased, #0 : !words
        %saturated = arith.minsi %flushed, #0x7FFE : !words
        %nan = arith.cmpf uno, %wide, %wide : !floats
        %code = arith.select %nan, #0x7FFF, %saturated : !flags, !words
        %high = arith.shrui %word, #16 : !words
        %sign = arith.andi %high, #0x8000 : !words
        %signed = arith.ori %code, %sign : !words
        %stored = arith.trunci %signed : !words to !bits""",
)
FP8 = replace(
    _plain("f8E4M3FN", ml_dtypes.float8_e4m3fn, np.float32),
    # Its bits, in a float16's exponent and fraction, spell its value over 256.
    widen="""
        %word = arith.extsi %stored : !bits to !words
        %shifted = arith.shli %word, #7 : !words
        %finite = arith.andi %shifted, #0xBF80 : !words
        %code = arith.andi %word, #0x7F : !words
        %nan = arith.cmpi eq, %code, #0x7F : !words
        %spelled = arith.select %nan, #0x7E00, %finite : !flags, !words
        %short = arith.trunci %spelled : !words to !shorts
        %half = arith.bitcast %short : !shorts to !halves
        %small = arith.extf %half : !halves to !floats
        %factor = arith.sitofp #256 : !words to !floats
        %wide = arith.mulf %small, %factor : !floats""",
    # Adding 2**14 rounds a subnormal to a multiple of 2**-9. Too large a value becomes NaN, 0x7F.
    narrow="""
        %word = arith.bitcast %wide : !floats to !words
        %magnitude = arith.andi %word, #0x7FFFFFFF : !words
        %kept = arith.shrui %magnitude, #20 : !words
        %odd = arith.andi %kept, #1 : !words
        %bias = arith.addi %odd, #0x7FFFF : !words
        %biased = arith.addi %magnitude, %bias : !words
        %nearest = arith.shrui %biased, #20 : !words
        %rebiased = arith.subi %nearest, #960 : !words
        %normal = arith.minsi %rebiased, #0x7F : !words
        %absolute = arith.bitcast %magnitude : !words to !floats
        %lifted = arith.addf %absolute, #16384.0 : !floats
        %lifted_word = arith.bitcast %lifted : !floats to !words
        %subnormal = arith.andi %lifted_word, #0xF : !words
        %is_small = arith.cmpi ult, %magnitude, #0x3C800000 : !words
        %code = arith.select %is_small, %subnormal, %normal : !flags, !words
        %high = arith.shrui %word, #24 : !words
        %sign = arith.andi %high, #0x80 : !words
        %signed = arith.ori %code, %sign : !words
        %stored = arith.trunci %signed : !words to !bits""",
)
WHOLE = replace(
    _plain("i8 as f32", np.int8, np.float32),
    widen="%wide = arith.sitofp %stored : !bits to !floats",
)
"""Bytes that have been cast to floats, but that nothing has had to widen yet."""
NIBBLES = _plain("i4", np.int8)
"""A buffer of int4. Functions see its bytes, and only host copies see its elements."""
BOOL = replace(
    _plain("i1", np.bool_),
    widen="""
        %word = arith.extui %stored : !bits to !words
        %holds = arith.cmpi ne, %word, #0 : !words
        %wide = arith.select %holds, #1.0, #0.0 : !flags, !floats""",
    narrow="""
        %holds = arith.cmpf une, %wide, #0.0 : !floats
        %stored = arith.extui %holds : !flags to !bits""",
)
BYTE = _plain("i8", np.int8)
INDEX = _plain("i64", np.int64)

_TABLE = (
    *(F32, F16, BF16, DL16, FP8, BOOL, BYTE, NIBBLES, INDEX),
    _plain("i16", np.int16),
    _plain("i32", np.int32),
    _plain("f64", np.float64),
    _plain("f8E5M2", ml_dtypes.float8_e5m2, np.float32),
)
# A device format with no entry of its own still works, through its NumPy conversions.
ELEMENTS = (
    {name: _device(format) for name, format in formats.FORMATS.items()}
    | {element.name: element for element in _TABLE}
    | {"index": INDEX}
)


def element_named(name: object) -> Element:
    if name not in ELEMENTS:
        raise Error(f"cannot simulate elements of type {name}")
    return ELEMENTS[str(name)]


@cache
def element_of(dtype: np.dtype[np.generic]) -> Element:
    """The element that a NumPy array of this dtype holds."""
    known = (e for e in _TABLE if e.storage == dtype and e is not DL16)
    return next(known, None) or _plain(dtype.name, dtype)
