"""Byte-addressed memories, the buffers in them, and the simulator's own scratch space."""

import mmap
from bisect import bisect
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from ktir.layout import round_up
from ktir.machine.formats import Array
from ktir.sim.elements import Element
from ktir.target import STICK_BYTES

_ARENA_BYTES = 1 << 26


class Place:
    """A position in an array of bytes."""

    __slots__ = ("address", "bytes", "offset")

    def __init__(self, bytes: Array, offset: int = 0) -> None:
        self.bytes, self.offset = bytes, offset
        self.address: int = bytes.ctypes.data + offset

    @classmethod
    def of(cls, array: Array) -> "Place":
        """The start of a contiguous array."""
        return cls(array.reshape(-1).view(np.uint8))

    def at(self, offset: int) -> "Place":
        place = Place.__new__(Place)  # asking NumPy for the address again would be slow
        place.bytes, place.offset, place.address = (
            self.bytes,
            self.offset + offset,
            self.address + offset,
        )
        return place


class Constant(Place):
    """Bytes that are known while a function is traced, and never change."""

    __slots__ = ()


class Blank(Constant):
    """The contents of `tensor.empty`: zeros, except that a reduction starts afresh from them."""

    __slots__ = ()


def zeroed(size: int) -> Place:
    """Fresh bytes, straight from the system, which commits only the pages that get used."""
    try:
        pages = mmap.mmap(-1, max(size, 1), access=mmap.ACCESS_COPY)
    except (OSError, OverflowError):
        raise MemoryError from None
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return Place(np.frombuffer(pages, np.uint8, size))


@dataclass(eq=False)
class Memory:
    """LPDDR5, or the LX of every core, in which case core `n` has the bytes from `n * pitch`."""

    origin: Place
    pitch: int = 0

    @classmethod
    def ddr(cls, size: int) -> "Memory":
        return cls(zeroed(size))

    @classmethod
    def lx(cls, size: int, cores: int) -> "Memory":
        pitch = (size // STICK_BYTES + 1 | 1) * STICK_BYTES  # odd, to spread over the host's caches
        return cls(zeroed(pitch * cores), pitch)

    @property
    def name(self) -> str:
        return "LX" if self.pitch else "LPDDR5"

    @property
    def cores(self) -> int:
        return len(self.origin.bytes) // self.pitch if self.pitch else 1


@dataclass(eq=False)
class Allocation:
    """What one pointer may reach. Without an `element`, it may be viewed as any type."""

    memory: Memory
    address: int
    size: int
    element: Element | None
    label: str = ""
    """The name that stands for the memory's in messages, if the buffer has one to itself."""
    copies: dict[Hashable, Callable[[Array], None]] = field(default_factory=dict, init=False)
    """The copies to and from the host that have been prepared for it."""

    @property
    def bytes(self) -> Array:
        return self.memory.origin.bytes[self.address : self.address + self.size]

    def describe(self, start: int, stop: int) -> str:
        """Name a range of the memory's bytes."""
        return f"{self.label or self.memory.name} [{start:#x}, {stop:#x})"

    def __str__(self) -> str:
        return self.describe(self.address, self.address + self.size)


Span = tuple[int, int, int]
"""(arena, start, stop)"""


class Lease:
    """The use of some scratch space, which ends with the last reference to the lease."""

    __slots__ = ("__weakref__", "place", "returned", "span")

    def __init__(self, place: Place, span: Span, returned: list[Span]) -> None:
        self.place, self.span, self.returned = place, span, returned

    def __del__(self) -> None:
        self.returned.append(self.span)


class Workspace:
    """Scratch space for the values inside functions.

    Steps run in the order in which they were traced, so bytes can be lent again as soon as the
    trace drops the value that held them. The lowest that fit go first, which keeps the few pages
    in use cached.
    """

    def __init__(self) -> None:
        self._arenas: list[Place] = []
        self._free: list[Span] = []
        self._returned: list[Span] = []

    def lease(self, size: int) -> Lease:
        while self._returned:
            self._release(*self._returned.pop())
        size = round_up(max(size, 1), STICK_BYTES)
        position = next((n for n, (_, a, b) in enumerate(self._free) if b - a >= size), -1)
        if position < 0:
            room = max(size, _ARENA_BYTES)
            self._arenas.append(zeroed(room + STICK_BYTES))  # a vector may be read over the end
            self._free.append((len(self._arenas) - 1, 0, room))
        arena, start, stop = self._free[position]
        self._free[position] = (arena, start + size, stop)
        return Lease(self._arenas[arena].at(start), (arena, start, start + size), self._returned)

    def _release(self, arena: int, start: int, stop: int) -> None:
        first = last = bisect(self._free, (arena, start, stop))
        while first and self._free[first - 1][::2] == (arena, start):
            first -= 1
            start = self._free[first][1]
        while last < len(self._free) and self._free[last][:2] == (arena, stop):
            stop = self._free[last][2]
            last += 1
        self._free[first:last] = [(arena, start, stop)]
