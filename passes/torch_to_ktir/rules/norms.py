"""Layer, RMS, group and batch norm. Squares are kept in DL16, where they cannot overflow."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from ktir.passes.torch_to_ktir.dtypes import FLOAT16, FLOAT32
from ktir.passes.torch_to_ktir.primitives import reduce
from ktir.passes.torch_to_ktir.rules.arithmetic import rsqrt
from ktir.passes.torch_to_ktir.rules.reductions import moments
from ktir.passes.torch_to_ktir.table import rule
from ktir.passes.torch_to_ktir.tensor import Tensor

Optional = Tensor | None


def _affine(x: Tensor, weight: Optional, bias: Optional) -> Tensor:
    x = x if weight is None else x * weight.to(x.dtype)
    return x if bias is None else x + bias.to(x.dtype)


def _inverse_root(squares: Tensor, eps: float) -> Tensor:
    """In float16, which has one more bit than DL16, if `eps` keeps the result within its range."""
    scale = rsqrt(squares + eps)
    return scale.to(FLOAT16) if squares.dtype == FLOAT16 and eps > 2.0**-30 else scale


def _standardise(x: Tensor, dims: Sequence[int], eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """`x` with mean 0 and variance 1, its mean, and the reciprocal of its deviation."""
    mean, centred, variance = moments(x, dims)
    scale = _inverse_root(variance, eps)
    return (centred * scale).to(x.dtype), mean, scale


def _channels(x: Tensor, vector: Optional) -> Optional:
    return vector and vector.reshape((x.shape[1], *(1,) * (x.rank - 2)))


@rule("native_layer_norm")
def native_layer_norm(
    x: Tensor, shape: Sequence[int], weight: Optional, bias: Optional, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    standard, mean, scale = _standardise(x, range(-len(shape), 0), eps)
    return _affine(standard, weight, bias), mean, scale


@rule("layer_norm")
def layer_norm(x: Tensor, *args: Any) -> Tensor:
    return native_layer_norm(x, *args[:4])[0]


@rule("rms_norm")
def rms_norm(x: Tensor, shape: Sequence[int], weight: Optional, eps: float | None) -> Tensor:
    squares = reduce("mean", x.wide() * x, range(-len(shape), 0))
    scale = _inverse_root(squares, float(np.finfo(FLOAT32).eps) if eps is None else eps)
    return _affine((x * scale).to(x.dtype), weight, None)


@rule("native_group_norm")
def native_group_norm(
    x: Tensor, weight: Optional, bias: Optional, *sizes: Any
) -> tuple[Tensor, Tensor, Tensor]:
    groups, eps = sizes[-2:]
    batch, channels, *space = x.shape
    grouped = x.reshape((batch, groups, channels // groups, *space))
    standard, mean, scale = _standardise(grouped, range(2, grouped.rank), eps)
    result = _affine(standard.reshape(x.shape), _channels(x, weight), _channels(x, bias))
    return result, mean.reshape((batch, groups)), scale.reshape((batch, groups))


@rule("group_norm")
def group_norm(
    x: Tensor, groups: int, weight: Optional, bias: Optional, eps: float, _: bool
) -> Tensor:
    return native_group_norm(x, weight, bias, groups, eps)[0]


def scale_and_shift(
    weight: Optional, bias: Optional, mean: Tensor, variance: Tensor, *, eps: float
) -> tuple[Tensor, Tensor]:
    """What running statistics come to for each channel; at load time, if they are weights."""
    scale = _affine(rsqrt(variance.to(FLOAT32) + eps), weight, None)
    return scale, _affine(-mean.to(FLOAT32) * scale, None, bias)


def _with_running_statistics(
    x: Tensor, weight: Optional, bias: Optional, mean: Tensor, variance: Tensor, eps: float
) -> Tensor:
    scale, shift = scale_and_shift(weight, bias, mean, variance, eps=eps)
    return _affine(x, _channels(x, scale), _channels(x, shift))


@rule("_native_batch_norm_legit_no_training")
def batch_norm_inference(x: Tensor, *args: Any) -> tuple[Tensor, Tensor, Tensor]:
    weight, bias, mean, variance, _, eps = args
    unused = x.full((0,), 0)
    return _with_running_statistics(x, weight, bias, mean, variance, eps), unused, unused


@rule("_native_batch_norm_legit.no_stats")
def batch_norm_training(
    x: Tensor, weight: Optional, bias: Optional, *args: Any
) -> tuple[Tensor, Tensor, Tensor]:
    standard, mean, scale = _standardise(x, [0, *range(2, x.rank)], args[-1])
    result = _affine(standard, _channels(x, weight), _channels(x, bias))
    return result, mean.reshape(x.shape[1:2]), scale.reshape(x.shape[1:2])


@rule("_native_batch_norm_legit_functional")
def batch_norm_tracking(x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """Also gives the new running mean and variance."""
    weight, bias, old_mean, old_variance, training, momentum, eps = args
    if not training:
        results = batch_norm_inference(x, weight, bias, old_mean, old_variance, momentum, eps)
        return *results, old_mean, old_variance
    result, mean, scale = batch_norm_training(x, weight, bias, eps)
    count = prod(x.shape) // x.shape[1]
    variance = moments(x, [0, *range(2, x.rank)])[2].reshape(mean.shape)
    new_mean = old_mean * (1 - momentum) + mean * momentum
    new_variance = old_variance * (1 - momentum) + variance * (momentum * count / (count - 1))
    return result, mean, scale, new_mean, new_variance


@rule("batch_norm")
def batch_norm(x: Tensor, *args: Any) -> Tensor:
    weight, bias, mean, variance, training, _, eps, _ = args
    if training:
        return batch_norm_training(x, weight, bias, eps)[0]
    return _with_running_statistics(x, weight, bias, mean, variance, eps)


@rule("instance_norm")
def instance_norm(x: Tensor, *args: Any) -> Tensor:
    weight, bias, mean, variance, use_input, _, eps, _ = args
    if not use_input:
        return _with_running_statistics(x, weight, bias, mean, variance, eps)
    standard, _, _ = _standardise(x, range(2, x.rank), eps)
    return _affine(standard, _channels(x, weight), _channels(x, bias))
