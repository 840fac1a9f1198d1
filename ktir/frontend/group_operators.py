"""The operators for weights that have a scale for each group of their inputs."""

from typing import Any

import torch
from torch import Tensor

from ktir.errors import UnsupportedError

_AT_ONCE = 2**17
"""So many elements stay in the host's cache while every candidate is tried on them."""


@torch.library.custom_op("ktir::int4_scales", mutates_args=())
def int4_scales(groups: Tensor, tops: list[float], least: float) -> Tensor:
    """Searches for the scale with which each row of float32 is best rounded to -8 to 7.

    Each of `tops` is a candidate, which takes the row's peak to `-top`, so that the side with the
    peak has the level that the other lacks. Large weights matter most, so each squared error is
    weighted by the magnitude of its weight. A peak under `least` counts as that.
    """
    scales = []
    for rows in groups.flatten(0, -2).split(max(_AT_ONCE // groups.shape[-1], 1)):
        low, high = rows.amin(-1, keepdim=True), rows.amax(-1, keepdim=True)
        peaks = torch.where(high > -low, high, low)
        peaks = torch.where(peaks.abs() < least, least, peaks)
        units = rows / peaks
        misses = ((units * -top).round_().clamp_(-8, 7).div_(top).add_(units) for top in tops)
        sizes = units.abs()
        errors = [each.square_().mul_(sizes).sum(-1) for each in misses]
        best = torch.tensor(tops, dtype=rows.dtype)[torch.stack(errors, -1).argmin(-1)]
        scales.append(peaks[:, 0] / -best)
    return torch.cat(scales).reshape(groups.shape[:-1])


@torch.library.custom_op("ktir::one_per_group", mutates_args=())
def one_per_group(numbers: Tensor, size: int) -> Tensor:
    """Gives the one number that fills each run of `size` along the last dim."""
    groups = numbers.reshape(*numbers.shape[:-1], -1, size)
    if not torch.allclose(groups, groups[..., :1], rtol=0, atol=0, equal_nan=True):
        raise ValueError(f"a weight's scales are not in groups of {size}")
    return groups[..., 0].clone()


@torch.library.custom_op("ktir::grouped_product", mutates_args=())
def grouped_product(
    x: Tensor, weight: Tensor, scales: Tensor, offsets: Tensor | None, size: int, rounds: bool
) -> Tensor:
    """A linear layer of a checkpoint, whose weight has a scale for each `size` inputs.

    A weight of float8 is yet to be scaled, and with `rounds` each group of `x` is rounded to that
    type too. Any other has been widened: it is `values * scales + offsets`, for values of 4 bits.
    The scales and offsets have the weight's shape, so that cards divide them as they divide it.
    """
    left, right = x.float(), _scaled(weight, scales)
    if rounds:
        groups, top = left.unflatten(-1, (-1, size)), torch.finfo(weight.dtype).max
        steps = groups.abs().amax(-1, keepdim=True).clamp_min(torch.finfo().eps) / top
        left = ((groups / steps).to(weight.dtype).float() * steps).flatten(-2)
    return (left @ right.T).to(x.dtype)


def _scaled(weight: Tensor, scales: Tensor) -> Tensor:
    return weight.float() * scales if weight.dtype.itemsize == 1 else weight.float()


def _save_weight(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])


def _input_gradient(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """Gives the gradient for `x`, with which adapters before the layer are trained."""
    if any(ctx.needs_input_grad[1:]):
        raise UnsupportedError("a quantised layer's weight cannot be trained; freeze the layer")
    weight, scales = ctx.saved_tensors
    wide = _scaled(weight, scales).to(gradient.dtype) if weight.dtype.itemsize == 1 else weight
    return gradient @ wide, *[None] * 5


grouped_product.register_fake(lambda x, weight, *_: x.new_empty(*x.shape[:-1], len(weight)))
grouped_product.register_autograd(_input_gradient, setup_context=_save_weight)
