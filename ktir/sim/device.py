"""A simulated card: its memories, what they hold, and the copies to and from the host."""

import gc
import threading
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from math import prod
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from ktir.errors import Error
from ktir.machine.dci import Nest
from ktir.machine.formats import Array
from ktir.sim.copies import copy_in, copy_out
from ktir.sim.decode import Type
from ktir.sim.elements import Element
from ktir.sim.memory import Allocation, Memory
from ktir.support.activity import announce
from ktir.support.host import HostTensor
from ktir.target import Target


@dataclass(eq=False)
class Resident(Allocation):
    """A buffer that keeps its bytes between calls."""

    stamp: object = None
    """The host value, and the state of it, that they are a copy of."""

    def take(self, data: Array) -> None:
        self.stamp = None
        self.bytes[: len(data)] = data[: self.size]


class Holding(NamedTuple):
    """What a resident buffer is for. Programs that ask for equal ones get the same buffer."""

    value: Hashable
    element: Element
    size: int
    dci: tuple[Nest, ...]
    fill: float | None = None


@dataclass(eq=False)
class Deferred:
    """A write that the host has yet to see. It stands for the tensor's version until then."""

    buffer: Resident
    dci: Sequence[Nest]
    type: Type
    recipe: str
    outdates: Hashable
    """The version of the host's tensor. If that changes, the host has written it anew."""


class Writes(Enum):
    """Where a run leaves what it writes to a model's state."""

    HOST = auto()
    """Each call copies the rows that it changed to the host, as its plan says."""
    CARD = auto()
    """The state stays on the card until `read_back`."""
    MIRRORED = auto()
    """The state stays on the card, and the simulator keeps the host's tensors equal to it.

    That is the simulator's doing, not the plan's, so it does not count as traffic.
    """


@dataclass(eq=False)
class Card:
    """LPDDR5 and LX. Plans that are loaded on one take turns.

    On a `shared` card, they have one arena for their transient buffers, and one copy of each
    resident buffer that they agree on. The other kind holds one plan, at the plan's own addresses.
    """

    shared: bool = True
    lock: threading.RLock = field(default_factory=threading.RLock)

    def __post_init__(self) -> None:
        self._empty()

    def _empty(self) -> None:
        self.arena, self.lx = Memory.ddr(0), Memory.lx(0, 1)
        self._residents: WeakValueDictionary[Holding, Resident] = WeakValueDictionary()
        self._arenas: WeakKeyDictionary[object, int] = WeakKeyDictionary()
        self._deferred: dict[HostTensor, Deferred] = {}

    @property
    def resident_bytes(self) -> int:
        return sum(buffer.size for buffer in self._residents.values())

    def allocate(
        self, tenant: object, holdings: Collection[Holding], arena: int, lx: int, target: Target
    ) -> Mapping[Holding, Resident]:
        """Room for a program. It is freed when the tenant and the buffers are dropped."""
        if self._needed(holdings, arena) > target.ddr_bytes:
            gc.collect()
        if self._needed(holdings, arena) > target.ddr_bytes and not self._deferred:
            self._empty()  # the host has every value, so other plans can load theirs again
        if (needed := self._needed(holdings, arena)) > target.ddr_bytes:
            raise Error(
                f"the programs that share the card need {needed:,} bytes of LPDDR5, "
                f"but it has {target.ddr_bytes:,}"
            )
        self._arenas[tenant] = arena
        if len(self.arena.origin.bytes) < arena:
            self.arena = Memory.ddr(arena)
        if self.lx.pitch < lx or self.lx.cores < target.cores:
            self.lx = Memory.lx(max(lx, self.lx.pitch), max(target.cores, self.lx.cores))
        return {holding: self._resident(holding) for holding in holdings}

    def _needed(self, holdings: Iterable[Holding], arena: int) -> int:
        new = sum(holding.size for holding in holdings if holding not in self._residents)
        return self.resident_bytes + new + max([arena, *self._arenas.values()])

    def _resident(self, holding: Holding) -> Resident:
        if (buffer := self._residents.get(holding)) is None:
            buffer = Resident(Memory.ddr(holding.size), 0, holding.size, holding.element)
            self._residents[holding] = buffer
        return buffer

    def upload(
        self, array: Array, buffer: Allocation, dci: Sequence[Nest], fill: float | None
    ) -> None:
        """Every byte that reaches the card goes through here."""
        announce("uploaded_bytes", _bytes(array.size, buffer))
        copy_in(array, buffer, dci, fill)

    def download(self, buffer: Allocation, dci: Sequence[Nest], type: Type) -> Array:
        """Every byte that leaves the card goes through here."""
        announce("downloaded_bytes", _bytes(prod(type.shape or ()), buffer))
        return copy_out(buffer, dci, type.shape or (), type.element)

    def version(self, source: HostTensor) -> Hashable | None:
        """Gives the version of a tensor's newest values, whether the host or the card has them."""
        version = source.version()
        if (deferred := self._deferred.get(source)) is None:
            return version
        if deferred.outdates == version:
            return deferred
        del self._deferred[source]
        return version

    def defer(
        self, source: HostTensor, buffer: Resident, dci: Sequence[Nest], type: Type, recipe: str
    ) -> None:
        """Notes that from now on this buffer has the tensor's values."""
        deferred = self._deferred[source] = Deferred(buffer, dci, type, recipe, source.version())
        buffer.stamp = recipe, (source, deferred)

    def mirror(self, source: HostTensor) -> None:
        """Brings a host tensor up to date, without counting that as traffic."""
        if source in self._deferred:
            self._read_back(source, self._deferred[source], is_traffic=False)

    def note_copy(self, tensor: HostTensor, buffer: Resident, recipe: str) -> None:
        """Notes that a buffer has the values which the host's tensor has now."""
        source = tensor.source()
        buffer.stamp = recipe, (source, source.version())

    def read_back(self, tensors: Iterable[HostTensor] | None = None) -> None:
        """Bring these host tensors up to date, or else all of them."""
        with self.lock:
            for source in [*self._deferred] if tensors is None else [t.source() for t in tensors]:
                if source in self._deferred and type(newest := self.version(source)) is Deferred:
                    self._read_back(source, newest)

    def _read_back(self, source: HostTensor, newest: Deferred, is_traffic: bool = True) -> None:
        if newest.buffer.stamp != (newest.recipe, (source, newest)):
            raise Error("a call that failed has spoiled state on the card; write that state anew")
        buffer, dci, type = newest.buffer, newest.dci, newest.type
        with np.errstate(all="ignore"):
            if not is_traffic:
                source.write((...,), copy_out(buffer, dci, type.shape or (), type.element))
            else:
                source.write((...,), self.download(buffer, dci, type))
        del self._deferred[source]
        self.note_copy(source, buffer, newest.recipe)


def _bytes(elements: int, buffer: Allocation) -> int:
    return elements * (buffer.element.size if buffer.element else 1)
