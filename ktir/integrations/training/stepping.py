"""What the host does around the plan of a step, whether it has a model or was loaded."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ktir.errors import Error, UnsupportedError
from ktir.frontend.tensors import TensorLike, to_torch
from ktir.integrations.training.draws import Draw
from ktir.program import Program
from ktir.runtime.variant import Kwargs, Variant
from ktir.support.changes import Changes

LOSS_SCALE, SMALLEST_SCALE = 2.0**10, 2.0**-40


@dataclass(frozen=True)
class Window:
    """The calls that make up one update."""

    size: int
    taken: int = 0
    pending: tuple[str, ...] = ()
    """The parameters that those calls have given a gradient."""

    def __post_init__(self) -> None:
        if type(self.size) is not int or self.size < 1:
            raise Error(f"accumulate must be a positive whole number, but is {self.size!r}")
        if self.taken not in range(self.size):
            raise Error(f"{self.taken!r} calls cannot be part of an update of {self.size}")

    @property
    def is_due(self) -> bool:
        """Whether the next call updates."""
        return self.taken + 1 == self.size

    def after(self, names: Iterable[str]) -> "Window":
        return Window(self.size) if self.is_due else Window(self.size, self.taken + 1, (*names,))


class Inputs(NamedTuple):
    """The arguments of an `Update`, with those among them that each attempt at a step sets."""

    arguments: Kwargs
    scale: Tensor
    draws: list[tuple[Draw, Tensor]]


def inputs_for(
    batch: Sequence[TensorLike],
    rates: Iterable[tuple[float, ...]],
    window: Window,
    draws: Sequence[Draw],
    sizes: Sequence[int],
) -> Inputs:
    """`sizes` are those of the batch that vary."""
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
    device = "meta" if any(getattr(x, "is_meta", False) for x in batch) else "cpu"
    if blanks := [each.blank(sizes, device) for each in draws]:
        arguments["draws"] = blanks
    if window.size > 1:
        arguments["is_due"] = torch.tensor(window.is_due)
    return Inputs(arguments, scale, list(zip(draws, blanks, strict=True)))


def without_overflow(
    program: Program, variant: Variant, inputs: Inputs, check: bool
) -> tuple[Tensor, Changes]:
    """Takes a step with the largest loss scale that does not overflow, and the same dropout.

    Each step begins at the full scale, so that one outlier costs later steps no precision.
    """
    (arguments, scale, draws), rng_state = inputs, torch.get_rng_state()
    while True:
        for draw, blank in draws:
            draw.fill(blank)
        loss, *verdict = program.run(variant, (), arguments, check, changes := Changes())
        if all(verdict):
            return loss, changes
        torch.set_rng_state(rng_state)
        if not loss.isfinite() or scale < SMALLEST_SCALE:
            raise Error(f"the gradients are not finite, with a loss of {loss:g}; nothing changed")
        scale /= 16
