"""Ops that mix the positions of a batch, spelled as sums that can be padded or divided.

A batch norm's statistics and a loss's count of labels are then sums like any other, so they leave
padding out, and they span the replicas.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

from ktir.frontend.torch_private import BatchNorm, OpOverload, decomposition_table, schema_of
from ktir.passes.torch_to_ktir.dims import Dims, Loss
from ktir.passes.torch_to_ktir.table import op_named

aten = torch.ops.aten


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """PyTorch's, for each backward op that would be decomposed anyway, but only after padding."""
    table: dict[Any, Callable[..., Any]] = {}
    for op, expand in decomposition_table.items():
        if isinstance(op, OpOverload) and "_backward" in op.name():
            record, names = op_named(str(op)), [x.name for x in schema_of(op).arguments]
            is_unknown = record.lower is None and type(record.dims) is Dims
            if is_unknown and torch.Tag.pointwise not in op.tags:
                is_loss = "reduction" in names and "margin" not in op.name()
                table[op] = (
                    partial(_as_a_sum, expand, names.index("reduction")) if is_loss else expand
                )
    for op in aten.nll_loss_forward.default, aten.nll_loss2d_forward.default:
        table[op] = partial(_nll_loss, op)
    for view, spelled in (aten.slice_backward, _of_a_slice), (aten.select_backward, _of_a_select):
        table[view.default] = partial(spelled, decomposition_table[view.default])
    return table


def _of_a_slice(
    usual: Callable[..., Tensor], grad: Tensor, sizes: list[int], dim: int, *bounds: int
) -> Tensor:
    """Along a dim that varies, it is a border of zeros, whose far side may vary too."""
    start, _, step = bounds
    if not isinstance(size := sizes[dim], torch.SymInt) or step != 1 or start < 0:
        return usual(grad, sizes, dim, *bounds)
    inner = [0, 0] * (grad.ndim - 1 - dim % grad.ndim)
    return F.pad(grad, [*inner, start, size - start - grad.shape[dim]])


def _of_a_select(
    usual: Callable[..., Tensor], grad: Tensor, sizes: list[int], dim: int, index: int
) -> Tensor:
    if not isinstance(size := sizes[dim], torch.SymInt):
        return usual(grad, sizes, dim, index)
    is_chosen = torch.arange(size, device=grad.device) == (index + size if index < 0 else index)
    upright = [-1, *[1] * (grad.ndim - dim % len(sizes))]
    return torch.where(is_chosen.reshape(upright), grad.unsqueeze(dim), 0)


def _as_a_sum(expand: Callable[..., Any], at: int, *args: Any, **kwargs: Any) -> Any:
    """The gradient of a mean loss, without `1.0 / n`, which a bucket could not count."""
    grad, x, *_ = args
    if (*args, *[Loss.MEAN] * at)[at] != Loss.MEAN:
        return expand(*args, **kwargs)
    before = (*args, None)[1:at]  # a weight may have been left out
    return expand(grad / x.numel(), *before, Loss.SUM, *args[at + 1 :], **kwargs)


def _nll_loss(
    op: OpOverload, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> Any:
    if reduction == Loss.NONE or x.ndim == 1:
        return NotImplemented
    loss = op(x, target, weight, Loss.NONE, ignored)[0].float().sum()
    counted = target != ignored
    weights = counted if weight is None else weight[target * counted].float() * counted
    total = weights.sum().float()
    return (loss / total if reduction == Loss.MEAN else loss).to(x.dtype), total.to(x.dtype)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """As `F.batch_norm`, but the momentum may be a tensor."""
    dims, channels = [0, *range(2, input.ndim)], [-1, *[1] * (input.ndim - 2)]
    if not training and running_mean is not None and running_var is not None:
        centred, variance = input.float() - running_mean.reshape(channels), running_var.float()
    elif not training or (count := input.numel() // input.shape[1]) <= 1:
        return F.batch_norm(input, running_mean, running_var, weight, bias, training, 0.0, eps)
    else:
        mean = input.float().mean(dims)
        centred = input.float() - mean.reshape(channels)
        variance = (centred * centred).mean(dims)
        with torch.no_grad():
            for old, new in (running_mean, mean), (running_var, variance * count / (count - 1)):
                if old is not None:
                    old.copy_(old + (new - old) * momentum)
    scale = (variance + eps).rsqrt()
    result = centred * (scale if weight is None else scale * weight).reshape(channels)
    return (result if bias is None else result + bias.reshape(channels)).to(input.dtype)


def cumulative_averages() -> AbstractContextManager[object]:
    """With `momentum=None`, PyTorch reads the count of batches into Python. Here it is a tensor."""
    usual = BatchNorm.forward

    def forward(norm: Any, input: Tensor) -> Tensor:
        counts = norm.training and norm.track_running_stats and norm.num_batches_tracked is not None
        if norm.momentum is not None or not counts:
            return usual(norm, input)
        norm._check_input_dim(input)
        share = 1 / norm.num_batches_tracked.add_(1).float()
        state = norm.running_mean, norm.running_var, norm.weight, norm.bias
        return batch_norm(input, *state, True, share, norm.eps)

    return patch.object(BatchNorm, "forward", forward)
