"""Layers whose weight torchao has replaced by a tensor of its own, with values and scales."""

from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ktir.frontend.operators import widened
from ktir.frontend.quantised.schemes import Forward, grouped_linear, narrow_linear, refusal

_HALF_RANGES = {torch.int8: 127.5, torch.float8_e4m3fn: 448.0}
_FIT_4_BITS = [getattr(torch, f"int{bits}") for bits in (1, 2, 3, 4)]
_WEIGHTS_ALONE = {
    *("Int8Tensor", "Float8Tensor", "PrototypeFloat8Tensor", "IntxUnpackedToInt8Tensor"),
    *("MXTensor", "NVFP4Tensor", "CodebookQuantizedTensor", "GGUFQuantizedTensor"),
    "Int8QuantizedTrainingLinearWeight",
}
"""Classes whose layer is a product with `dequantize()`, unless a field says more. Others, such as
BitNet's, quantise their inputs without saying so."""
_READ = {"act_quant_kwargs", "act_quant_scale", "act_quant_zero_point"}
_READ_OF_INPUTS = {"granularity", "mapping_type", "float8_dtype", "mm_config", "kernel_preference"}
"""The last two only choose a kernel."""


class _Granularity(Protocol):
    dim: int
    """Of torchao's granularities, only `PerRow` has a `dim`."""


class _Inputs(Protocol):
    """How torchao quantises a layer's inputs."""

    granularity: _Granularity


class _Weight(Protocol):
    """What torchao's `Int8Tensor` and `Float8Tensor` have in common."""

    shape: torch.Size
    qdata: Tensor
    scale: Tensor
    block_size: list[int]
    act_quant_kwargs: _Inputs | None


def is_quantised(tensor: Tensor) -> bool:
    return type(tensor).__module__.startswith("torchao.")


def forward_for(name: str, layer: nn.Module) -> Forward | None:
    weights: list[Any] = [each for each in layer.parameters(recurse=False) if is_quantised(each)]
    if not weights:
        return None
    if type(layer).forward is not nn.Linear.forward:
        raise refusal(name, f"a quantised {type(layer).__name__}")
    weight, inputs = weights[0], getattr(weights[0], "act_quant_kwargs", None)
    kind = type(weight).__name__
    unread = {field for field in _fields_set(weight) if "act" in field} - _READ
    if unread := unread | (_fields_set(inputs) - _READ_OF_INPUTS):
        raise refusal(name, f"quantised as {kind} with {', '.join(sorted(unread))}")
    if _is_narrow(weight) and (_suits(inputs, weight) if inputs else _is_float8(weight)):
        return lambda layer, x: _narrow(name, weight, x, layer.bias)
    if kind == "Float8Tensor" and _is_in_blocks(weight):
        return lambda layer, x: grouped_linear(
            x, weight.qdata, weight.scale, weight.block_size, layer.bias, None, bool(inputs)
        )
    if kind == "IntxUnpackedToInt8Tensor" and weight.target_dtype in _FIT_4_BITS:
        is_symmetric = _is_zero(weight.zero_point)
        return lambda layer, x: _int4(weight, is_symmetric, x, layer.bias)
    if inputs is None and kind in _WEIGHTS_ALONE:
        return lambda layer, x: F.linear(x, widened(weight.dequantize().to(x.dtype)), layer.bias)
    if inputs is None and kind == "Int4OpaqueTensor" and weight.is_cpu:
        plain = F.linear(torch.eye(weight.shape[1], dtype=weight.dtype), weight).T
        # The packing has a scale and an offset for each of [groups, outputs].
        scales, offsets = weight.scale_and_zero.permute(2, 1, 0).contiguous()
        return lambda layer, x: grouped_linear(
            x, plain.to(x.dtype), scales, weight.block_size, layer.bias, offsets
        )
    raise refusal(name, f"quantised as {kind}{f' with {inputs}' * bool(inputs)}")


def _fields_set(settings: object) -> set[str]:
    fields = getattr(settings, "__dict__", {})
    return {name for name, value in fields.items() if value is not None and value is not False}


def _is_zero(offsets: Tensor | None) -> bool:
    return offsets is None or offsets.is_meta or not offsets.any()


def _is_narrow(weight: _Weight) -> bool:
    if type(weight).__name__ not in ("Int8Tensor", "Float8Tensor"):
        return False
    is_symmetric = _is_zero(getattr(weight, "zero_point", None))
    is_by_row = weight.scale.numel() == 1 or weight.scale.shape == (weight.shape[0], 1)
    return is_symmetric and is_by_row and weight.qdata.dtype in _HALF_RANGES


def _is_float8(weight: _Weight) -> bool:
    return weight.qdata.is_floating_point()


def _suits(inputs: _Inputs, weight: _Weight) -> bool:
    """Whether the layer's inputs are quantised symmetrically, and to the weight's own type."""
    mapping = getattr(getattr(inputs, "mapping_type", None), "name", "SYMMETRIC")
    alike = getattr(inputs, "float8_dtype", torch.int8) == weight.qdata.dtype
    is_symmetric = mapping == "SYMMETRIC" and _is_zero(
        getattr(weight, "act_quant_zero_point", None)
    )
    return alike and is_symmetric and type(inputs.granularity).__name__ in ("PerRow", "PerTensor")


def _is_in_blocks(weight: _Weight) -> bool:
    """Whether the weight is E4M3, and any rounding of inputs is to that, in the same groups."""
    if weight.qdata.dtype != torch.float8_e4m3fn:
        return False
    if (inputs := weight.act_quant_kwargs) is None:
        return True
    groups = tuple(getattr(inputs.granularity, "block_size", ()))
    alike = getattr(inputs, "float8_dtype", None) == weight.qdata.dtype
    return alike and groups == (1, weight.block_size[1])


def _int4(weight: Any, is_symmetric: bool, x: Tensor, bias: Tensor | None) -> Tensor:
    offsets = None if is_symmetric else -weight.zero_point.float() * weight.scale
    wide = weight.dequantize().to(x.dtype)
    return grouped_linear(x, wide, weight.scale, weight.block_size, bias, offsets)


def _narrow(name: str, weight: _Weight, x: Tensor, bias: Tensor | None) -> Tensor:
    inputs, steps = weight.act_quant_kwargs, getattr(weight, "act_quant_scale", None)
    if inputs is not None and steps is None:
        by_row = type(inputs.granularity).__name__ == "PerRow"
        if by_row and inputs.granularity.dim % x.ndim != x.ndim - 1:
            raise refusal(name, f"quantised with inputs by {inputs.granularity}")
        peaks = x.abs().amax(-1 if by_row else (), keepdim=True)
        steps = (peaks / _HALF_RANGES[weight.qdata.dtype]).clamp(min=torch.finfo(torch.float32).eps)
    return narrow_linear(x, weight.qdata, weight.scale, steps, bias)
