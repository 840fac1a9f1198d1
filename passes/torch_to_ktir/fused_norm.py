"""A layer norm as the device's own `exx2`, `layernormscale` and `layernormnorm`.

They take the variance as the mean square less the squared mean, each rounded to 10 bits. For a row
whose mean is 10 deviations from zero, that is 30% off. So the mean is taken off beforehand, which
leaves them only what its rounding missed.
"""

from math import frexp, ldexp, sqrt

from ktir.dialect.verifiers import MAX_LOOPS
from ktir.machine.formats import DL16
from ktir.opfuncs import MOMENTS, NORM, NORM_SCALE
from ktir.passes.torch_to_ktir.dtypes import FLOAT16, FLOAT32
from ktir.passes.torch_to_ktir.long_dims import is_long
from ktir.passes.torch_to_ktir.primitives import reduce
from ktir.passes.torch_to_ktir.tensor import Tensor
from ktir.passes.torch_to_ktir.view import common_loops, flat

_DL16_BITS = 10
_MARGIN = 2.0**-8
"""Rounding the two moments moves their difference by less than this share of either."""


def fused_layer_norm(
    x: Tensor, rank: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor] | None:
    """Gives the result, the mean and the reciprocal of the deviation, if these OpFuncs apply."""
    builder, count = x.builder, x.shape[-1]
    is_plain = x.dtype == FLOAT16 and rank == 1 and len(x.view.axes) <= MAX_LOOPS
    if not builder.options.fast_math or not is_plain or is_long(count, builder.target):
        return None
    if len(x.view.dims[-1]) != 1 or not x.view.moves(-1):
        return None
    mean = reduce("mean", x, [-1])
    centred, factor = x - mean, _short_of_reciprocal(count)
    share = factor * count
    gain = _vector(x, weight, 1)
    gain = (gain.to(FLOAT32) if gain.on_host else gain) * sqrt(share)
    vectors = (gain.to(x.dtype), _vector(x, bias, 0))
    views = [centred.view, *(each.dense().view.expand(x.shape) for each in vectors)]
    loops = common_loops(views)
    assert loops is not None
    sizes = flat(loops)
    rows, *affine = (view.regroup(sizes) for view in views)
    moments = builder.apply(MOMENTS, [rows], DL16, [len(sizes) - 1], (factor, 0))
    scale = builder.apply(NORM_SCALE, [moments], DL16, constants=[eps * share])
    operands = [rows, moments.expand(sizes), scale.expand(sizes), *affine]
    result = x.with_view(builder.apply(NORM, operands, x.format).regroup(x.shape))
    return result, mean, x.with_view(scale.regroup(mean.shape)).to(FLOAT32) * sqrt(share)


def _short_of_reciprocal(count: int) -> float:
    """Returns a DL16 number a little below 1 / count, by which `exx2` multiplies its two sums.

    That shrinks the squared mean twice as much as the mean square, so that no rounding can give a
    row of equal values a negative variance. The gain and `eps` make up for it.
    """
    fraction, exponent = frexp((1 - _MARGIN) / count)
    return ldexp(int(ldexp(fraction, _DL16_BITS)), exponent - _DL16_BITS)


def _vector(x: Tensor, given: Tensor | None, default: float) -> Tensor:
    """Returns a gain or a bias, which `layernormnorm` takes even if the model has none."""
    if given is not None:
        return given.to(x.dtype)
    return x.full((1,), default).aten("repeat", x.shape[-1:], shape=x.shape[-1:])
