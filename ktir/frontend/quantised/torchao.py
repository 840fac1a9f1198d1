"""Layers whose weight torchao has replaced by a tensor of its own, with values and scales."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ktir.frontend.operators import widened
from ktir.frontend.quantised.schemes import Forward, narrow_linear, refusal

_HALF_RANGES = {torch.int8: 127.5, torch.float8_e4m3fn: 448.0}
_EXTRAS = ("act_pre_scale", "activation_quantization", "reduce_range")
_INPUT_EXTRAS = ("hp_value_lb", "hp_value_ub", "reduce_range")


def is_quantised(tensor: Tensor) -> bool:
    return type(tensor).__module__.startswith("torchao.")


def forward_for(name: str, layer: nn.Module) -> Forward | None:
    weights: list[Any] = [each for each in layer.parameters(recurse=False) if is_quantised(each)]
    if not weights:
        return None
    if type(layer).forward is not nn.Linear.forward:
        raise refusal(name, f"a quantised {type(layer).__name__}")
    weight, inputs = weights[0], getattr(weights[0], "act_quant_kwargs", None)
    if not (_sets(weight, _EXTRAS) or _sets(inputs, _INPUT_EXTRAS)):
        if _is_narrow(weight) and (_suits(inputs, weight) if inputs else _is_float8(weight)):
            return lambda layer, x: _narrow(weight, x, layer.bias)
        if inputs is None and "dequantize" in vars(type(weight)):
            return lambda layer, x: F.linear(
                x, widened(weight.dequantize().to(x.dtype)), layer.bias
            )
        if inputs is None and weight.is_cpu and "Opaque" in type(weight).__name__:
            plain = F.linear(torch.eye(weight.shape[1], dtype=weight.dtype), weight).T
            return lambda layer, x: F.linear(x, widened(plain.to(x.dtype)), layer.bias)
    raise refusal(name, f"quantised as {type(weight).__name__}{f' with {inputs}' * bool(inputs)}")


def _sets(settings: Any, names: tuple[str, ...]) -> bool:
    return any(
        (value := getattr(settings, n, None)) is not None and value is not False for n in names
    )


def _is_narrow(weight: Any) -> bool:
    if type(weight).__name__ not in ("Int8Tensor", "Float8Tensor"):
        return False
    zeros = getattr(weight, "zero_point", None)
    is_symmetric = zeros is None or zeros.is_meta or not zeros.any()
    is_by_row = weight.scale.numel() == 1 or weight.scale.shape == (weight.shape[0], 1)
    return is_symmetric and is_by_row and weight.qdata.dtype in _HALF_RANGES


def _is_float8(weight: Any) -> bool:
    return bool(weight.qdata.is_floating_point())


def _suits(inputs: Any, weight: Any) -> bool:
    """Whether the layer's inputs are quantised symmetrically, and to the weight's own type."""
    mapping = getattr(getattr(inputs, "mapping_type", None), "name", "SYMMETRIC")
    alike = getattr(inputs, "float8_dtype", torch.int8) == weight.qdata.dtype
    grain = type(getattr(inputs, "granularity", None)).__name__
    return alike and mapping == "SYMMETRIC" and grain in ("PerRow", "PerTensor")


def _narrow(weight: Any, x: Tensor, bias: Tensor | None) -> Tensor:
    inputs, steps = weight.act_quant_kwargs, getattr(weight, "act_quant_scale", None)
    if inputs is not None and steps is None:
        by_row = type(inputs.granularity).__name__ == "PerRow"
        peaks = x.abs().amax(-1 if by_row else (), keepdim=True)
        steps = (peaks / _HALF_RANGES[weight.qdata.dtype]).clamp(min=torch.finfo(torch.float32).eps)
    return narrow_linear(x, weight.qdata, weight.scale, steps, bias)
