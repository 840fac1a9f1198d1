"""PyTorch's fused optimisers, which `Trainer` asks for, as the plain ones' ops on the device."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.optim.adam import adam
from torch.optim.sgd import sgd

Tensors = list[torch.Tensor]


def _unscaled(
    grads: Sequence[torch.Tensor], scale: torch.Tensor | None, found_inf: torch.Tensor | None
) -> bool:
    """Divides the gradients by a `GradScaler`'s scale, and says whether the step is to be taken."""
    if found_inf is not None and found_inf.item():
        return False
    for grad in grads if scale is not None else ():
        grad.div_(scale)  # type: ignore[arg-type]
    return True


def _adam(
    *state: Tensors,
    lr: torch.Tensor | float,
    grad_scale: torch.Tensor | None = None,
    found_inf: torch.Tensor | None = None,
    **options: Any,
) -> None:
    """The caller of the fused op has counted the step already, which the plain one does itself."""
    params, grads, means, squares, largest, steps = state
    if _unscaled(grads, grad_scale, found_inf):
        before = [step.cpu() - 1 for step in steps]
        adam(params, grads, means, squares, largest, before, False, lr=float(lr), **options)


def _sgd(
    params: Tensors,
    grads: Tensors,
    momenta: Tensors,
    *,
    lr: torch.Tensor | float,
    is_first_step: bool,
    grad_scale: torch.Tensor | None = None,
    found_inf: torch.Tensor | None = None,
    **options: Any,
) -> None:
    if _unscaled(grads, grad_scale, found_inf):
        new: list[torch.Tensor | None] = [None] * len(params) if is_first_step else [*momenta]
        sgd(params, grads, new, foreach=False, lr=float(lr), **options)
        for momentum, first in zip(momenta, new, strict=False) if is_first_step else ():
            assert first is not None
            momentum.copy_(first)


_STEMS: dict[str, Callable[..., None]] = {
    "_fused_adam_": partial(_adam, decoupled_weight_decay=False),
    "_fused_adamw_": partial(_adam, decoupled_weight_decay=True),
    "_fused_sgd_": _sgd,
}
FUSED = {stem + end: step for stem, step in _STEMS.items() for end in ("", ".tensor_lr")}
