"""What the runtime needs from the host, stated without torch."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol

from ktir.formats import Array

HostCall = Callable[[str, Sequence[Array]], Sequence[Array]]
"""Runs one of a module's host functions, by name."""


class HostTensor(Protocol):
    """An argument of `main`."""

    def array(self) -> Array:
        """The values, in the tensor's own memory: writing to them mutates the tensor."""

    def version(self) -> Hashable | None:
        """Something that changes whenever the values do, or None if that cannot be known."""

    def mark_written(self) -> None:
        """Record that `array()` was written to, so that other programs see a new version."""


@dataclass
class ArrayTensor:
    """A NumPy array as a `HostTensor`. Only a `private` array is known not to change."""

    values: Array
    private: bool = False
    writes: int = 0

    def array(self) -> Array:
        return self.values

    def version(self) -> Hashable | None:
        return self.writes if self.private else None

    def mark_written(self) -> None:
        self.writes += 1
