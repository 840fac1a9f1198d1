"""Layers of the compressed-tensors library, whether it has compressed them yet or not."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ktir.frontend.operators import widened
from ktir.frontend.quantised.schemes import Forward, grouped_linear, narrow_linear, refusal

if TYPE_CHECKING:
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme


@contextmanager
def staying_compressed() -> Iterator[None]:
    """The library would widen all of a model at its first call, and move tensors at each."""
    with ExitStack() as stack:
        if library := sys.modules.get("compressed_tensors"):
            stack.enter_context(patch.object(library.ModelCompressor, "decompress_model"))
            stack.enter_context(library.offload.disable_onloading())
            # It would remember tensors that have no values, and give them to later calls.
            helpers = library.quantization.utils.helpers
            if plain := getattr(getattr(helpers, "_calculate_range", None), "__wrapped__", None):
                stack.enter_context(patch.object(helpers, "_calculate_range", plain))
        yield


def _scheme_of(layer: nn.Module) -> "QuantizationScheme | None":
    is_applied = getattr(layer, "quantization_status", None) is not None
    is_enabled = is_applied and getattr(layer, "quantization_enabled", True)
    return getattr(layer, "quantization_scheme", None) if is_enabled else None


def has_cache_scales(layer: nn.Module) -> bool:
    """Whether this is attention that rounds its keys and values to fp8, and nothing else.

    The library gives such a layer a `kv_cache`, and one that rounds its queries too an `impl`.
    """
    if (
        not (scheme := _scheme_of(layer))
        or not hasattr(layer, "kv_cache")
        or hasattr(layer, "impl")
    ):
        return False
    args = scheme.input_activations
    is_fp8 = args.type == "float" and args.num_bits == 8 and args.symmetric
    return is_fp8 and not args.dynamic and args.strategy in ("tensor", "attn_head")


def layers_with_cache_scales(model: nn.Module) -> dict[int, str]:
    """Gives the paths of the layers with a `k_scale` and a `v_scale`, by their place in a cache."""
    paths: dict[int, str] = {}
    for path, layer in model.named_modules():
        if has_cache_scales(layer):
            number = getattr(layer, "layer_idx", None)
            if number is None or paths.setdefault(number, path) != path:
                raise refusal(path, "attention with cache scales but no cache layer of its own")
    return paths


def forward_for(name: str, layer: nn.Module) -> Forward | None:
    # The library's own rounding of keys and values is traced as it is.
    if not (scheme := _scheme_of(layer)) or has_cache_scales(layer):
        return None
    weights, inputs = scheme.weights, scheme.input_activations
    if type(layer).forward is not nn.Linear.forward or weights is None:
        raise refusal(name, f"a quantised {type(layer).__name__}")
    if scheme.output_activations is None and not weights.dynamic:
        if _is_narrow(weights) and (weights.type == "float" if inputs is None else _suit(scheme)):
            return partial(_narrow, name)
        if _is_in_blocks(layer, scheme):
            return partial(_in_blocks, name)
        if inputs is None and weights.type == "int":
            return _widened
    described = ((role, getattr(scheme, role)) for role in _ROLES)
    parts = (f"{role} in {_spelled(args)}" for role, args in described if args)
    raise refusal(name, f"quantised with {' and '.join(parts)}")


_ROLES = ("weights", "input_activations", "output_activations")


def _spelled(args: "QuantizationArgs") -> str:
    kind, strategy = (getattr(each, "value", each) for each in (args.type, args.strategy))
    return f"{'' if args.symmetric else 'asymmetric '}{kind}{args.num_bits} by {strategy}"


def _is_narrow(args: "QuantizationArgs") -> bool:
    return args.num_bits == 8 and args.symmetric and args.strategy in ("tensor", "channel", "token")


def _suit(scheme: "QuantizationScheme") -> bool:
    inputs = scheme.input_activations
    return _is_narrow(inputs) and inputs.type == scheme.weights.type


def _block_of(layer: Any, weights: "QuantizationArgs") -> tuple[int, int]:
    """Gives the numbers of outputs and of inputs that share a scale."""
    rows, columns = weights.block_structure or (
        layer.out_features if weights.strategy == "tensor" else 1,
        weights.group_size if weights.strategy == "group" else layer.in_features,
    )
    return rows, columns


def _is_in_blocks(layer: nn.Module, scheme: "QuantizationScheme") -> bool:
    """Whether the weight is float8 in blocks, and any rounding of inputs is in the same groups."""
    weights, inputs = scheme.weights, scheme.input_activations
    both = filter(None, (weights, inputs))
    if not all(each.type == "float" and each.num_bits == 8 and each.symmetric for each in both):
        return False
    if weights.strategy not in ("block", "group") or weights.scale_dtype == torch.uint8:
        return False
    wanted = (True, "group", _block_of(layer, weights)[1])
    return inputs is None or (inputs.dynamic, inputs.strategy, inputs.group_size) == wanted


def _in_blocks(name: str, layer: Any, x: Tensor) -> Tensor:
    from compressed_tensors.quantization import quantize

    scheme, weight, scales = layer.quantization_scheme, layer.weight, layer.weight_scale
    if inputs := scheme.input_activations:
        _scale_dtype(name, inputs, x)
    if weight.dtype != (dtype := scheme.weights.pytorch_dtype()):
        weight = quantize(weight, scales, None, scheme.weights, dtype)
    block = _block_of(layer, scheme.weights)
    return grouped_linear(x, weight, scales, block, layer.bias, rounds_inputs=bool(inputs))


def _scale_dtype(name: str, inputs: "QuantizationArgs", x: Tensor) -> torch.dtype:
    """Another rounding of dynamic scales would round every input differently, and the device has
    just one 16-bit float."""
    rounded: torch.dtype = inputs.scale_dtype or x.dtype
    if rounded not in (x.dtype, torch.float32, torch.float64):
        raise refusal(name, f"quantised with scale_dtype={rounded} for inputs of {x.dtype}")
    return rounded


def _narrow(name: str, layer: Any, x: Tensor) -> Tensor:
    scheme, weight, scales = layer.quantization_scheme, layer.weight, layer.weight_scale
    inputs, dtype = scheme.input_activations, scheme.weights.pytorch_dtype()
    if weight.dtype != dtype:
        weight = weight.float() / scales
        weight = weight.round().clamp(-128, 127) if dtype == torch.int8 else weight.clamp(-448, 448)
        weight = weight.to(dtype)
    if inputs is None or not inputs.dynamic:
        return narrow_linear(x, weight, scales, inputs and layer.input_scale, layer.bias)
    rounded = _scale_dtype(name, inputs, x)
    # The library's own formula takes a minimum and a maximum, and so passes over `x` twice.
    peaks = x.abs().amax(-1 if inputs.strategy == "token" else (), keepdim=True)
    steps = peaks / (127.5 if dtype == torch.int8 else torch.finfo(dtype).max)
    # A row of zeros gets a step that `x`'s dtype can hold.
    least = max(torch.finfo(rounded).eps, torch.finfo(x.dtype).tiny * torch.finfo(x.dtype).eps)
    steps = torch.where(steps == 0, least, steps)
    return narrow_linear(x, weight, scales, steps, layer.bias)


def _widened(layer: Any, x: Tensor) -> Tensor:
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import fake_quantize

    scheme, state = layer.quantization_scheme, dict(layer.named_parameters(recurse=False))
    if "weight_packed" in state or not layer.weight.is_floating_point():
        format = getattr(scheme.format, "value", scheme.format)
        state["weight_shape"] = torch.Size((layer.out_features, layer.in_features))
        state = BaseCompressor.get_value_from_registry(format).decompress(state, scheme)
        weight = state["weight"]
    else:
        zeros, overall = state.get("weight_zero_point"), state.get("weight_global_scale")
        weight = fake_quantize(layer.weight, layer.weight_scale, zeros, scheme.weights, overall)
    weight, scales, weights = weight.to(x.dtype), layer.weight_scale, scheme.weights
    is_plain = "weight_global_scale" not in state and weights.strategy != "tensor_group"
    if weights.num_bits > 4 or not is_plain:
        return F.linear(x, widened(weight), layer.bias)
    offsets = None if weights.symmetric else -state["weight_zero_point"].float() * scales
    return grouped_linear(x, weight, scales, _block_of(layer, weights), layer.bias, offsets)
