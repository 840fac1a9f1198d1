"""What the driver keeps for one card from call to call: kernels, weights and state."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ktir.machine.formats import Array
from ktir.superdsc.driver.runtime import Runtime
from ktir.superdsc.interpreter.transfer import Transfer
from ktir.support.host import Index


class Resident(NamedTuple):
    allocation: object
    versions: tuple[int, ...]
    """The version that each of its parameters had when it was last up to date."""


@dataclass
class Unread:
    """Changes to a state that are on the card, and that the host has not needed so far."""

    allocation: object
    transfer: Transfer
    rows: dict[int | None, Array] = field(default_factory=dict)
    """Which rows along each dim have changed. The key None stands for the whole tensor."""

    def note(self, dim: int | None, rows: Array | slice) -> None:
        count = 1 if dim is None else self.transfer.shape[dim]
        self.rows.setdefault(dim, np.zeros(count, bool))[rows] = True


class Card:
    """A stored tensor that the model writes is a *state*, and is known here by its identity."""

    def __init__(self, number: int, runtime: Runtime[Any, Any]) -> None:
        self.number, self.runtime = number, runtime
        self.kernels: dict[Path, object] = {}
        self.residents: dict[Hashable, Resident] = {}
        self.constants: dict[Hashable, Array] = {}
        self.states: dict[Hashable, Array] = {}
        """The host's copy of each state that has been written, but for what is `unread`."""
        self.unread: dict[Hashable, Unread] = {}
        self.versions = Counter[Hashable]()
        self.is_midway = False
        """Whether a call has begun to change the state, and has not ended."""

    def download(
        self, allocation: object, transfer: Transfer, dtype: np.dtype[np.generic], part: Index = ...
    ) -> Array:
        data = self.runtime.download(allocation)
        return transfer.unpack(data, dtype, part, refuses_poison=self.runtime.poisons)

    def catch_up(self, identity: Hashable, state: Array) -> None:
        """Reads the rows that the card has changed into `state`, the host's copy.

        The other rows keep their values on the host, which DL16 may have rounded.
        """
        unread = self.unread[identity]
        for dim, rows in unread.rows.items():
            part = part_of(dim, rows)
            state[part] = self.download(unread.allocation, unread.transfer, state.dtype, part)
        self.states[identity] = state
        del self.unread[identity]

    def reset(self) -> None:
        """Forgets every change to the state. The next call uploads what that outdates."""
        if self.is_midway:
            self.residents.clear()
        self.versions.update([*self.states, *self.unread])
        self.states.clear()
        self.unread.clear()
        self.is_midway = False


def part_of(dim: int | None, rows: Array | slice) -> Any:
    """Gives the index of some rows along a dim, or without a dim that of the whole array."""
    return ... if dim is None else (*[slice(None)] * dim, rows)
