"""The negative log likelihood, which cross entropy ends in, and its gradient."""

from ktir.dialect.aten import Slot
from ktir.passes.torch_to_ktir import moves
from ktir.passes.torch_to_ktir.dims import ClassLoss, Loss
from ktir.passes.torch_to_ktir.dtypes import FLOAT32, INT64
from ktir.passes.torch_to_ktir.indices import on_host
from ktir.passes.torch_to_ktir.primitives import reduce
from ktir.passes.torch_to_ktir.rules.arithmetic import equal
from ktir.passes.torch_to_ktir.table import declare, rule
from ktir.passes.torch_to_ktir.tensor import Tensor, where

declare("cross_entropy_loss", "nll_loss", "nll_loss_nd", "nll_loss2d", dims=ClassLoss())
declare("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div", dims=Loss())
declare("binary_cross_entropy", "binary_cross_entropy_with_logits", "soft_margin_loss", dims=Loss())


def _chosen(
    x: Tensor, target: Tensor, weight: Tensor | None, ignored: int
) -> tuple[int, Tensor, Tensor]:
    """Gives the dim of the classes, a mask of each target's class, and each target's weight.

    The mask is a comparison, since a gather along rows would give each element a stick of its own.
    """
    dim = min(x.rank - 1, 1)
    count, target = x.shape[dim], on_host(target).to(INT64)
    target = target.reshape((*x.shape[:dim], 1, *x.shape[dim + 1 :]))
    skips, classes = equal(target, ignored), moves.arange(x, 0, count).to(FLOAT32)
    safe = where(skips, 0, target)
    label = where(skips, -1, moves.take(classes, 0, safe))  # which refuses a class out of range
    counted = label >= 0
    weights = counted if weight is None else where(counted, moves.take(weight, 0, safe), 0)
    mask = equal(label, classes.reshape((count, *(1,) * (x.rank - 1 - dim))))
    return dim, mask, weights.to(FLOAT32)


@rule("nll_loss_forward", "nll_loss2d_forward", dims=ClassLoss())
def nll_loss(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, *, out: Slot
) -> list[Tensor]:
    if 0 in x.shape:
        return [x.full(out.shape, float("nan") if reduction == Loss.MEAN else 0), x.full((), 0)]
    dim, mask, weights = _chosen(x, target, weight, ignored)
    losses = -reduce("sum", where(mask, x, 0), [dim]).to(FLOAT32) * weights
    if reduction == Loss.NONE and x.rank > 1:
        return [losses.reshape(out.shape), x.full((), 0)]
    loss, total = (reduce("sum", each, range(x.rank)).reshape(()) for each in (losses, weights))
    return [loss / total if reduction == Loss.MEAN else loss, total]


@rule("nll_loss_backward", "nll_loss2d_backward", dims=ClassLoss())
def nll_loss_backward(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    total: Tensor,
) -> Tensor:
    _, mask, weights = _chosen(x, target, weight, ignored)
    grad = grad.to(FLOAT32).reshape(weights.shape if reduction == Loss.NONE else ())
    grad = grad / total.to(FLOAT32) if reduction == Loss.MEAN else grad
    return where(mask, (-grad * weights).to(x.dtype), 0)
