"""Byte-addressed memories, the buffers in them, and the simulator's own scratch space."""

import sys
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from ktir.formats import Array
from ktir.sim.elements import Element
from ktir.target import STICK_BYTES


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

    def move_to(self, origin: "Place", offset: int) -> None:
        self.bytes = origin.bytes
        self.offset, self.address = origin.offset + offset, origin.address + offset


class Constant(Place):
    """Bytes that are known while a function is traced, and never change."""

    __slots__ = ()


class Blank(Constant):
    """The contents of `tensor.empty`: zeros, except that a reduction starts afresh from them."""

    __slots__ = ()


def zeroed(size: int) -> Place:
    """Fresh bytes on a stick boundary. The system commits only the pages that get used."""
    if size > sys.maxsize // 2:
        raise MemoryError
    bytes = np.zeros(size + STICK_BYTES, np.uint8)
    return Place(bytes[-bytes.ctypes.data % STICK_BYTES :][:size])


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
class Buffer:
    """What one pointer may reach. Without an `element`, it may be viewed as any type."""

    memory: Memory
    address: int
    size: int
    element: Element | None
    label: str = ""
    """The name that stands for the memory's in messages, if the buffer has one to itself."""

    def describe(self, start: int, stop: int) -> str:
        """Name a range of the memory's bytes."""
        return f"{self.label or self.memory.name} [{start:#x}, {stop:#x})"

    def __str__(self) -> str:
        return self.describe(self.address, self.address + self.size)


class Lease:
    """The use of a block of scratch space, which ends with the last reference to the lease."""

    __slots__ = ("free", "place")

    def __init__(self, place: Place, free: list[Place]) -> None:
        self.place, self.free = place, free

    def __del__(self) -> None:
        self.free.append(self.place)


class Workspace:
    """Scratch space for the values inside functions.

    Steps run in the order in which they were traced, so a block can be lent again as soon as the
    trace drops the value that held it. The most recent block goes first, since it is still cached.
    """

    def __init__(self) -> None:
        self._free: defaultdict[int, list[Place]] = defaultdict(list)

    def lease(self, size: int) -> Lease:
        size = 1 << max(size - 1, STICK_BYTES).bit_length()
        free = self._free[size]
        return Lease(free.pop() if free else zeroed(size), free)
