"""What the runtime needs from the host, stated without torch."""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ktir.errors import Error
from ktir.machine.formats import Array

HostCall = Callable[[str, Sequence[Array]], Sequence[Array]]
"""Runs one of a module's host functions, by name."""


class HostTensor(Protocol):
    """An argument of `main`."""

    def array(self) -> Array:
        """The values, which are only to be read."""

    def memory(self, written: bool) -> Array:
        """The tensor's own bytes: those that reading it, or else writing it, would touch."""

    def source(self) -> "HostTensor":
        """The tensor that this one now stands for. It is the same object for every program."""

    def version(self) -> Hashable | None:
        """Something that changes whenever the values do, or None if that cannot be known."""

    def audit(self) -> None:
        """Look at every byte, so that the version shows even a change that nothing has counted."""

    def write(self, where: Any, rows: Array) -> None:
        """Do `tensor[where] = rows`, so that other programs see a new version."""


@dataclass(eq=False)
class ArrayTensor:
    """A NumPy array as a `HostTensor`. Only a `private` array is known not to change."""

    values: Array
    private: bool = False
    writes: int = 0

    def array(self) -> Array:
        return self.values

    def memory(self, written: bool) -> Array:
        return self.values

    def source(self) -> HostTensor:
        return self

    def version(self) -> Hashable | None:
        return self.writes if self.private else None

    def audit(self) -> None:
        pass

    def write(self, where: Any, rows: Array) -> None:
        self.values[where] = rows
        self.writes += 1


def refuse_shared_writes(
    names: Sequence[str], tensors: Sequence[HostTensor], written: Collection[int]
) -> None:
    """A program works on copies, so a write would not show in other elements at that address."""
    if not written:
        return
    read = [tensor.memory(written=False) for tensor in tensors]
    starts, stops = np.array([np.lib.array_utils.byte_bounds(array) for array in read]).T
    for n in written:
        if not (array := tensors[n].memory(written=True)).size:
            continue
        if not array.flags.writeable or _overlaps_itself(array):
            raise Error(f"the model writes to {names[n]}, which is not writable; use a copy")
        for other in np.flatnonzero((starts < stops[n]) & (starts[n] < stops)).tolist():
            if other != n and np.shares_memory(array, read[other]):
                shared = f"which shares memory with {names[other]}"
                raise Error(f"the model writes to {names[n]}, {shared}; use a copy")


def _overlaps_itself(array: Array) -> bool:
    """Strides repeat, so along each dim it is enough to compare the first row with the rest."""
    firsts = (array[(0,) * dim] for dim in range(array.ndim))
    return not array.flags.forc and any(np.shares_memory(x[:1], x[1:]) for x in firsts)
