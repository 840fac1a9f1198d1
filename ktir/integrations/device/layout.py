"""`tensor.device_tensor_layout()`, as Torch-Spyre spells it."""

from typing import NamedTuple

import torch

from ktir.integrations.device.memory import NAME
from ktir.layout import Layout
from ktir.machine.formats import F16, F32, FP8, I8, I32

_FORMATS = {
    **dict.fromkeys((torch.float16, torch.bfloat16, torch.bool), F16),
    **dict.fromkeys((torch.int32, torch.int64), I32),
    torch.float32: F32,
    torch.int8: I8,
    torch.float8_e4m3fn: FP8,
}


class SpyreTensorLayout(NamedTuple):
    device_size: list[int]
    stride_map: list[int]
    device_dtype: str

    def elems_per_stick(self) -> int:
        return self.device_size[-1]


def device_tensor_layout(tensor: torch.Tensor) -> SpyreTensorLayout | None:
    """The default layout for its shape and dtype, or None if it is not on the device."""
    if tensor.device.type != NAME:
        return None
    if (format := _FORMATS.get(tensor.dtype)) is None:
        raise RuntimeError(f"the card has no format for {tensor.dtype}")
    layout = Layout.of(tensor.shape, format)
    return SpyreTensorLayout(list(layout.device_size), list(layout.stride_map), format.superdsc)
