"""Runs of ops that models spell out, and that the device can do in fewer."""

from math import isclose, pi, sqrt
from typing import Any

from ktir.dialect.aten import Slot
from ktir.passes.torch_to_ktir.dtypes import FLOAT32
from ktir.passes.torch_to_ktir.rules.norms import scale_and_shift
from ktir.passes.torch_to_ktir.table import RULES, idiom
from ktir.passes.torch_to_ktir.tensor import Tensor, pointwise

_CUBIC = ("add", "x", ("mul", ("pow", "x", 3), 0.044715), 1)
_GELU = ("mul", ("mul", "x", 0.5), ("add", ("tanh", ("mul", _CUBIC, sqrt(2 / pi))), 1, 1))
_CONVOLUTIONS = ("aten.conv1d", "aten.conv2d", "aten.conv3d")


def _matches(pattern: Any, value: Any, bound: dict[str, Any]) -> bool:
    """A pattern is a number, a name for a value, or (op, patterns of its arguments)."""
    if isinstance(pattern, str):
        return bound.setdefault(pattern, value) is value
    if not isinstance(pattern, tuple):
        return isinstance(value, int | float) and isclose(value, pattern, rel_tol=1e-5)
    if not isinstance(value, Tensor) or value.producer is None:
        return False
    name, args = value.producer
    return name.split(".")[1] == pattern[0] and _all_match(pattern[1:], args, bound)


def _all_match(patterns: tuple[Any, ...], args: tuple[Any, ...], bound: dict[str, Any]) -> bool:
    return len(patterns) == len(args) and all(map(_matches, patterns, args, [bound] * len(args)))


@idiom("mul.Tensor")
def tanh_gelu(*args: Any, out: Slot) -> Tensor | None:
    bound: dict[str, Any] = {}
    if out.dtype != FLOAT32 and _all_match(_GELU[1:], args, bound):
        return pointwise("gelufwd", bound["x"])
    return None


@idiom("batch_norm")
def convolution_and_batch_norm(x: Tensor, *args: Any, out: Slot) -> Tensor | None:
    """With running statistics, the norm folds into the convolution's weights at load time."""
    *statistics, training, _, eps, _ = args
    if training or x.producer is None or x.producer[0] not in _CONVOLUTIONS:
        return None
    name, (image, weight, bias, *settings) = x.producer
    constant = all(tensor.on_host for tensor in (weight, bias, *statistics) if tensor)
    if not constant or image.rank != weight.rank:
        return None
    scale, shift = scale_and_shift(*statistics, eps=eps)
    weight = weight.to(FLOAT32) * scale.reshape((*scale.shape, *(1,) * (weight.rank - 1)))
    bias = shift if bias is None else bias.to(FLOAT32) * scale + shift
    folded: Tensor = RULES[name].lower(
        image, weight.to(x.dtype), bias.to(x.dtype), *settings, out=out
    )
    return folded
