"""All that the driver asks of a card, and the choice of what provides it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from ktir.errors import Error
from ktir.machine.formats import Array
from ktir.machine.options import RUNTIMES
from ktir.superdsc.interpreter.library import Library
from ktir.superdsc.interpreter.runtime import Interpreter

Kernel = TypeVar("Kernel")
Allocation = TypeVar("Allocation")


class Runtime(Protocol[Kernel, Allocation]):
    """One card. Its data are flat arrays of bytes, which it does not convert or rearrange."""

    poisons: bool
    """Whether memory that nothing wrote can be told from a NaN that was computed."""

    def compile(self, bundle: Path, rolled: bool) -> Kernel:
        """Makes a bundle's folder ready to launch. With `rolled`, its loops stay loops."""

    def allocate(self, size: int) -> Allocation:
        """Gives whole sticks of memory, which are freed when nothing refers to them."""

    def upload(self, allocation: Allocation, data: Array) -> None:
        """Overwrites the whole of an allocation."""

    def launch(self, kernel: Kernel, allocations: Sequence[Allocation]) -> None:
        """Starts a kernel on different allocations, after all that was started before."""

    def download(self, allocation: Allocation) -> Array:
        """Waits for every launch, and gives bytes that are valid until the next call."""


class Connection(NamedTuple):
    """The cards that this process runs, and its way to the others."""

    runtimes: dict[int, Runtime[Any, Any]]
    gather: Callable[[Sequence[Array]], Sequence[Array]] = list
    """Gives an array from every card, given one from each of this process's."""


def connect(name: str, cards: int) -> Connection:
    """Opens the runtime of this name, for a program that takes so many cards."""
    if name not in RUNTIMES:
        raise Error(f"runtime must be {' or '.join(map(repr, RUNTIMES))}, but is {name!r}")
    if name == "interpreter":
        library = Library()
        return Connection({card: Interpreter(library) for card in range(cards)})
    from ktir.integrations.torch_spyre import connect_torch_spyre

    return connect_torch_spyre(cards)
