"""The tensors of caches, which serve another cache once theirs is dropped."""

import os
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field

import torch

from ktir.errors import Error
from ktir.frontend.tensors import private
from ktir.integrations.hugging_face.cache import State


def forms_of(state: State) -> Hashable:
    return tuple((name, each.shape, each.dtype) for name, each in state.items())


def simulated_bytes() -> int:
    """Gives the most cache that this machine can hold, once for the host and once for the card."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


@dataclass(eq=False)
class Loan:
    """Holds tensors for as long as it lives."""

    state: State = field(default_factory=dict)


@dataclass
class Lender:
    """Lends tensors of zeros. Using them again spares the card a new buffer for each sequence."""

    max_length: int
    memory_bytes: int
    """The memory of all the cards together."""
    _spare: dict[Hashable, list[State]] = field(default_factory=dict)

    def lend(self, shapes: State, device: torch.device) -> Loan:
        spare = self._spare.setdefault((forms_of(shapes), device), [])
        state = spare.pop() if spare else self._allocate(shapes, device)
        for tensor in state.values():
            tensor.zero_()
        weakref.finalize(loan := Loan(state), spare.append, state)
        return loan

    def _allocate(self, shapes: State, device: torch.device) -> State:
        size = sum(each.nbytes for each in shapes.values())
        limits = {"the card has": self.memory_bytes, "this machine can simulate": simulated_bytes()}
        for name, limit in limits.items():
            if size > limit and device.type != "meta":
                raise Error(
                    f"with a max_length of {self.max_length:,}, the cache for this batch takes "
                    f"{size:,} bytes, but {name} {limit:,}"
                )
        try:
            with torch.inference_mode(False):
                return {n: private(torch.empty_like(x, device=device)) for n, x in shapes.items()}
        except RuntimeError:
            raise Error(
                f"this machine has too little memory for a cache of {size:,} bytes"
            ) from None
