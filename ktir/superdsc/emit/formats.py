"""How SuperDSC spells our number formats, their sticks and their constants."""

from collections.abc import Mapping
from math import copysign, isinf, prod
from typing import NamedTuple

import numpy as np

from ktir.layout import Layout
from ktir.machine.backend_rules import DCI_CONVERSIONS
from ktir.machine.formats import DL16, DL16_FINITE, DL16_MAX, F32, I32, Format
from ktir.opfuncs import IDENTITY, OpFunc

_HOST_NAMES = {
    "bool": "BOOL",
    "float16": "IEEE_FP16",
    "bfloat16": "BFLOAT16",
    "float32": "IEEE_FP32",
    "float8_e4m3fn": "SEN143_FP8",
    "int8": "SENINT8",
    "int16": "SENINT16",
    "int32": "IEEE_INT32",
    "int64": "IEEE_INT64",
}


class Stick(NamedTuple):
    """What a stick holds: its parts from the inside out, as dims and counts of elements."""

    dims: tuple[str, ...]
    sizes: tuple[int, ...]

    def lanes(self, dim: str) -> int:
        return prod(size for own, size in zip(self.dims, self.sizes, strict=True) if own == dim)


def stick_of(layout: Layout, names: Mapping[int, str]) -> Stick:
    """`names` has the name of each of the tensor's dims that is in the stick."""
    dims, sizes = zip(*reversed(layout.parts), strict=True)
    return Stick(tuple(names[dim] for dim in dims), sizes)


def operand_format_name(format: Format, opfunc: OpFunc, is_index: bool) -> str:
    """Integers go by other names as indices, and where they are only moved."""
    if is_index:
        return "SENUINT32"
    return F32.superdsc if format is I32 and opfunc is IDENTITY else format.superdsc


def host_format_name(dtype: np.dtype[np.generic]) -> str:
    return _HOST_NAMES[dtype.name]


def dci_dtype(dtype: np.dtype[np.generic], format: Format, to_device: bool) -> np.dtype[np.generic]:
    """The host's side of a DCI: the tensor's own dtype if the runtime converts between that and
    the format, and otherwise one that the host casts it through."""
    pair = (_HOST_NAMES.get(dtype.name), format.superdsc)
    if (pair if to_device else pair[::-1]) in DCI_CONVERSIONS:
        return dtype
    return np.dtype(np.int64 if format is I32 else np.float32)


def word_length(format: Format) -> float:
    return format.bits / 8 if format.bits % 8 else format.bits // 8


def constant_bits(value: float, format: Format) -> int:
    """The bit pattern of an op's constant: IEEE single in a float32 op, and otherwise DL16."""
    if format is F32:
        return int(F32.encode(np.array(value)).view(np.uint32))
    return int(DL16.encode(np.array(value)))


def saturate(value: float, format: Format) -> float:
    """The nearest finite value. An infinite mask or fill would turn into NaN on the card."""
    largest = DL16_MAX if isinf(value) else DL16_FINITE
    largest = float(np.finfo(np.float32).max) if format is F32 else largest
    return copysign(largest, value) if abs(value) > largest else value
