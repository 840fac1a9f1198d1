"""What the host does around the plan of a step, whether it has a model or was loaded."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from ktir.errors import Error, UnsupportedError
from ktir.frontend.tensors import TensorLike, to_torch
from ktir.runtime.variant import Kwargs
from ktir.support.changes import Changes

LOSS_SCALE, SMALLEST_SCALE = 2.0**10, 2.0**-40


def arguments_for(
    batch: Sequence[TensorLike], rates: Iterable[tuple[float, ...]]
) -> tuple[Kwargs, Tensor]:
    """Gives the arguments of an `Update`, and the one among them that scales the loss."""
    if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in batch):
        raise UnsupportedError(
            "the batch requires a gradient, which a step does not give; detach it, or make "
            "what computes it a part of the model"
        )
    scale = torch.tensor(LOSS_SCALE, dtype=torch.float32)
    arguments: Kwargs = {
        "batch": [x if isinstance(x, Tensor) else to_torch(np.asarray(x)) for x in batch],
        "scale": scale,
        "rates": [torch.tensor(each, dtype=torch.float32) for each in rates],
    }
    return arguments, scale


def without_overflow(
    run: Callable[[Changes], list[Tensor]], scale: Tensor
) -> tuple[Tensor, Changes]:
    """Takes a step with the largest loss scale that does not overflow, and the same dropout.

    Each step begins at the full scale, so that one outlier costs later steps no precision.
    """
    dice = torch.get_rng_state()
    while True:
        loss, *verdict = run(changes := Changes())
        if all(verdict):
            return loss, changes
        torch.set_rng_state(dice)
        if not loss.isfinite() or scale < SMALLEST_SCALE:
            raise Error(f"the gradients are not finite, with a loss of {loss:g}; nothing changed")
        scale /= 16
