"""What the runtime needs from the host, stated without torch."""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import EllipsisType
from typing import Protocol

import numpy as np
import xxhash

from ktir.errors import Error
from ktir.machine.formats import Array

Index = EllipsisType | tuple[slice | Array | EllipsisType, ...]
"""Selects a part of an array."""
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

    def write(self, where: Index, rows: Array) -> None:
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

    def write(self, where: Index, rows: Array) -> None:
        self.values[where] = rows
        self.writes += 1


Digests = dict[HostTensor, tuple[Hashable, bytes]]
_DIGESTS = ContextVar[Digests | None]("digests", default=None)


@contextmanager
def one_look(known: Digests | None = None) -> Iterator[None]:
    """Marks a block that runs none of the user's code, and so hashes each tensor once at most."""
    known = _DIGESTS.get() if known is None else known
    token = _DIGESTS.set({} if known is None else known)
    try:
        yield
    finally:
        _DIGESTS.reset(token)


def digest_of(array: Array) -> bytes:
    """Hashes every byte of an array, in the order of its memory."""
    return xxhash.xxh3_128_digest(array.ravel("K").view(np.uint8).data)


def digest_in_this_call(tensor: HostTensor, counted: Hashable) -> bytes:
    """Hashes a tensor, unless `one_look` has seen it with the same `counted` writes."""
    if (known := _DIGESTS.get()) is None:
        return digest_of(tensor.array())
    if tensor not in known or known[tensor][0] != counted:
        known[tensor] = counted, digest_of(tensor.array())
    return known[tensor][1]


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
