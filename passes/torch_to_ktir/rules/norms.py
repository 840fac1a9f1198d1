"""Layer, RMS, group and batch norm."""

from collections.abc import Sequence
from math import prod

import numpy as np

from ktir.passes.torch_to_ktir.dims import Along, every_dim
from ktir.passes.torch_to_ktir.dtypes import FLOAT16, FLOAT32
from ktir.passes.torch_to_ktir.fused_norm import fused_layer_norm
from ktir.passes.torch_to_ktir.primitives import reduce
from ktir.passes.torch_to_ktir.rules.arithmetic import maximum, rsqrt
from ktir.passes.torch_to_ktir.rules.reductions import moments
from ktir.passes.torch_to_ktir.table import rule
from ktir.passes.torch_to_ktir.tensor import Operand, Tensor, pointwise, where

Optional = Tensor | None
Statistics = tuple[Optional, Optional, Tensor, Tensor]
"""The weight, the bias, and the running mean and variance, which only training may lack."""

_HIDES_A_FLUSH = 2.0**-21
"""Beside an `eps` this large, a square that DL16 flushes would be rounded away in any case."""
_GAIN = 2.0**12
"""Lifts the square of the least float16 into DL16's range."""
_EXACT_TERMS = 2**13
"""Up to this many copies of a float16 add up exactly in float32."""


def _affine(x: Tensor, weight: Optional, bias: Optional) -> Tensor:
    x = x if weight is None else x * weight.to(x.dtype)
    return x if bias is None else x + bias.to(x.dtype)


def _standardise(
    x: Tensor, dims: Sequence[int], eps: float, centre: bool = True
) -> tuple[Tensor, Tensor, Tensor]:
    """Gives `x` with mean 0 and variance 1, its mean, and the reciprocal of its deviation."""
    unit, mean, centred, variance = moments(x, dims, eps, centre)
    least = unit * eps * unit
    if isinstance(least, Tensor) and eps > 0:  # a row of one huge value has nothing else
        least = maximum(least, float(np.finfo(FLOAT32).tiny))
    scale = rsqrt(variance + least)
    return (centred * scale).to(x.dtype), mean / unit, scale * unit


def _standardise_rows(
    x: Tensor, rank: int, eps: float, centre: bool = True
) -> tuple[Tensor, Tensor, Tensor]:
    """Standardises the last `rank` dims. Float16 stays in 16 bits, with its squares in DL16.

    That is exact enough for an RMS norm, and for a layer norm under `fast_math`.
    """
    dims, careful = range(-rank, 0), not x.builder.options.fast_math
    if x.dtype != FLOAT16:
        return _standardise(x, dims, eps, centre)
    unit: Operand = 1
    least: Operand = _visible(eps)
    if careful and eps < _HIDES_A_FLUSH:
        small = reduce("absmax", x, dims) < 0.5
        unit = where(small, _GAIN, x.full((), 1))
        least = pointwise("where3", small.wide(), _visible(eps * _GAIN**2), least, dtype=FLOAT16)
    x *= unit
    mean = reduce("mean", x, dims)
    centred = x - mean if centre else x
    scale = rsqrt(reduce("mean", centred.wide() * centred, dims) + least).to(FLOAT16)
    return centred * scale, mean / unit, scale.to(FLOAT32) * unit


def _standardise_widened(x: Tensor, rank: int, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """Standardises float16 rows in float32. To round each step would double BERT's error."""
    dims, count, wide = range(-rank, 0), prod(x.shape[-rank:]), x.to(FLOAT32)
    # A row of equal values must come to exactly zero, which it may not by way of 1 / count.
    mean = pointwise("realdiv", reduce("sum", wide, dims), count)
    centred = wide - mean
    if count > _EXACT_TERMS:
        centred -= reduce("mean", centred, dims)
    scale = rsqrt(reduce("mean", centred * centred, dims) + eps)
    return centred * scale, mean, scale


def _visible(eps: float) -> float:
    """Raises a tiny `eps` to one that DL16 does not flush, and whose inverse root fits float16."""
    return eps and max(eps, 2.0**-30)


def _channels(x: Tensor, vector: Optional) -> Optional:
    return vector and vector.reshape((x.shape[1], *(1,) * (x.rank - 2)))


_NORMALISED = Along(lambda x, shape, *_: range(-len(shape), 0))


@rule("native_layer_norm", dims=_NORMALISED)
def native_layer_norm(
    x: Tensor, shape: Sequence[int], weight: Optional, bias: Optional, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    if fused := fused_layer_norm(x, len(shape), weight, bias, _visible(eps)):
        return fused
    is_widened = x.dtype == FLOAT16 and not x.builder.options.fast_math
    standardise = _standardise_widened if is_widened else _standardise_rows
    standard, mean, scale = standardise(x, len(shape), eps)
    return _affine(standard, weight, bias).to(x.dtype), mean, scale


@rule("layer_norm", dims=_NORMALISED)
def layer_norm(
    x: Tensor, shape: Sequence[int], weight: Optional, bias: Optional, eps: float, _: bool
) -> Tensor:
    return native_layer_norm(x, shape, weight, bias, eps)[0]


@rule("rms_norm", dims=_NORMALISED)
def rms_norm(x: Tensor, shape: Sequence[int], weight: Optional, eps: float | None) -> Tensor:
    eps = float(np.finfo(FLOAT32).eps) if eps is None else eps
    return _affine(_standardise_rows(x, len(shape), eps, centre=False)[0], weight, None)


@rule("native_group_norm")
def native_group_norm(
    x: Tensor, weight: Optional, bias: Optional, *sizes: *tuple[*tuple[int, ...], int, float]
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
    """Turns running statistics into a scale and a shift, at load time if they are weights."""
    scale = _affine(rsqrt(variance.to(FLOAT32) + eps), weight, None)
    return scale, _affine(-mean.to(FLOAT32) * scale, None, bias)


def _with_running_statistics(
    x: Tensor, weight: Optional, bias: Optional, mean: Tensor, variance: Tensor, eps: float
) -> Tensor:
    """The mean comes off first, since a large one would cancel against the shift."""
    scale, _ = scale_and_shift(weight, bias, mean, variance, eps=eps)
    centred = x - mean.reshape((x.shape[1], *(1,) * (x.rank - 2)))
    return _affine(centred, _channels(x, scale), _channels(x, bias))


@rule("_native_batch_norm_legit_no_training")
def batch_norm_inference(
    x: Tensor, *args: *tuple[*Statistics, float, float]
) -> tuple[Tensor, Tensor, Tensor]:
    weight, bias, mean, variance, _, eps = args
    unused = x.full((0,), 0)
    return _with_running_statistics(x, weight, bias, mean, variance, eps), unused, unused


@rule("_native_batch_norm_legit.no_stats")
def batch_norm_training(
    x: Tensor, weight: Optional, bias: Optional, *args: *tuple[bool, float, float]
) -> tuple[Tensor, Tensor, Tensor]:
    standard, mean, scale = _standardise(x, [0, *range(2, x.rank)], args[-1])
    result = _affine(standard, _channels(x, weight), _channels(x, bias))
    return result, mean.reshape(x.shape[1:2]), scale.reshape(x.shape[1:2])


@rule("_native_batch_norm_legit_functional")
def batch_norm_tracking(
    x: Tensor, *args: *tuple[*Statistics, bool, float, float]
) -> tuple[Tensor, ...]:
    """Also gives the new running mean and variance."""
    weight, bias, old_mean, old_variance, training, momentum, eps = args
    if not training:
        results = batch_norm_inference(x, weight, bias, old_mean, old_variance, momentum, eps)
        return *results, old_mean, old_variance
    result, mean, scale = batch_norm_training(x, weight, bias, True, momentum, eps)
    count = prod(x.shape) // x.shape[1]
    unit, _, _, variance = moments(x, [0, *range(2, x.rank)], eps)
    variance = (variance / unit / unit).reshape(mean.shape)
    new_mean = old_mean * (1 - momentum) + mean * momentum
    new_variance = old_variance * (1 - momentum) + variance * (momentum * count / (count - 1))
    return result, mean, scale, new_mean, new_variance


def _mixed_by_batch_norm(x: Tensor, *args: object) -> Sequence[int]:
    """Each channel has its own weights. In training, its statistics come from all other dims."""
    _weight, _bias, _mean, _variance, training, *_ = args
    return every_dim(x) if training else [1]


@rule("batch_norm", dims=Along(_mixed_by_batch_norm))
def batch_norm(x: Tensor, *args: *tuple[*Statistics, bool, float, float, bool]) -> Tensor:
    weight, bias, mean, variance, training, _, eps, _ = args
    if training:
        return batch_norm_training(x, weight, bias, True, 0, eps)[0]
    return _with_running_statistics(x, weight, bias, mean, variance, eps)


@rule("instance_norm")
def instance_norm(x: Tensor, *args: *tuple[*Statistics, bool, float, float, bool]) -> Tensor:
    weight, bias, mean, variance, use_input, _, eps, _ = args
    if not use_input:
        return _with_running_statistics(x, weight, bias, mean, variance, eps)
    standard, _, _ = _standardise(x, range(2, x.rank), eps)
    return _affine(standard, _channels(x, weight), _channels(x, bias))
