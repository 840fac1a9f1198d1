"""`torch.ops.spyre`: the operators that scripts for the card call, in terms of ATen's.

PyTorch takes each one apart before it reaches a device or a graph, so they need no lowerings.
"""

from collections.abc import Callable, Sequence

import torch
from torch.library import Library

_FP8 = torch.float8_e4m3fn
_FP8_LIMIT = torch.finfo(_FP8).max


def _overwrite(
    input: torch.Tensor, output: torch.Tensor, dims: Sequence[int], offsets: Sequence[int]
) -> None:
    for dim, offset in zip(dims, offsets, strict=True):
        output = output.narrow(dim, offset, input.size(dim))
    output.copy_(input)


def _overwritten(
    input: torch.Tensor, output: torch.Tensor, dims: Sequence[int], offsets: Sequence[int]
) -> torch.Tensor:
    _overwrite(input, result := output.clone(), dims, offsets)
    return result


def _copy(src: torch.Tensor, dst: torch.Tensor) -> None:
    dst.copy_(src)


def _to_fp8(input: torch.Tensor) -> torch.Tensor:
    return input.clamp(-_FP8_LIMIT, _FP8_LIMIT).to(_FP8)


def _quantize(input: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """The card multiplies by the reciprocal, which can round otherwise than a division."""
    return _to_fp8(input * scale.reciprocal())


_PLACED = "int[] dims, int[] offsets"
_SCALED = "(Tensor input, Tensor scale) -> Tensor"
_OPERATORS: dict[str, Callable[..., object]] = {
    f"overwrite(Tensor input, Tensor(a!) output, {_PLACED}) -> ()": _overwrite,
    f"overwrite_f(Tensor input, Tensor output, {_PLACED}) -> Tensor": _overwritten,
    "copy_forced(Tensor src, Tensor(a!) dst) -> ()": _copy,
    "opaque_copy_(Tensor value, Tensor acc) -> Tensor": lambda value, acc: value.clone(),
    "qfp8ch(Tensor input) -> Tensor": _to_fp8,
    "qfp8wt(Tensor input) -> Tensor": _to_fp8,
    f"quantize_fp8_with_scale{_SCALED}": _quantize,
    f"quantize_weight_fp8_with_scale{_SCALED}": _quantize,
    f"dequantize_fp8_with_scale{_SCALED}": lambda input, scale: (input.half() * scale).half(),
    # Every tensor that a script holds here has its elements in their standard order.
    "stagger_to_standard_ea(Tensor x) -> Tensor": torch.clone,
}


def register() -> list[Library]:
    library = Library("spyre", "FRAGMENT")
    for schema, function in _OPERATORS.items():
        library.impl(library.define(schema), function, "CompositeImplicitAutograd")
    return [library]
