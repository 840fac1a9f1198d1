"""Pointers that remember their buffer, and function arguments that each launch aims anew."""

from dataclasses import dataclass
from math import inf
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from ktir.errors import Error
from ktir.sim.affine import Table
from ktir.sim.decode import Op
from ktir.sim.faults import Fault
from ktir.sim.grid import Grid
from ktir.sim.memory import Allocation, Place

Base = TypeVar("Base")


@dataclass(frozen=True)
class Pointer(Generic[Base]):
    """So many elements past a base. Only adding an integer keeps it a pointer."""

    base: Base
    offset: Table = 0

    __array_ufunc__ = None

    def __add__(self, other: "Table | Pointer[Base]") -> "Pointer[Base]":
        if isinstance(other, Pointer):
            raise Error("adds two pointers")
        return Pointer(self.base, self.offset + other)

    __radd__ = __add__

    def __mul__(self, other: "Table | Pointer[Base]") -> "Pointer[Base]":
        if isinstance(other, Pointer) or np.any(other != 1):
            raise Error("scales a pointer")
        return self


class Reach(NamedTuple):
    """The bytes that one access touches, counted from its pointer: integers, or a table each."""

    start: Table
    stop: Table
    op: Op
    grid: Grid


class Binding(Place):
    """Where a pointer argument points. Steps read it as they run, so a trace serves any launch."""

    __slots__ = ("buffer", "reaches", "start", "stop", "written")

    def __init__(self, buffer: Allocation, offset: int = 0) -> None:
        self.reaches: list[Reach] = []
        self.start, self.stop, self.written = inf, -inf, False
        self.aim(buffer, offset)

    def aim(self, buffer: Allocation, offset: int) -> None:
        """Point so many bytes into a buffer, which must hold every access traced so far."""
        self.buffer, origin, start = buffer, buffer.memory.origin, buffer.address + offset
        self.bytes, self.offset, self.address = (
            origin.bytes,
            origin.offset + start,
            origin.address + start,
        )
        if offset + self.start < 0 or offset + self.stop > buffer.size:
            for reach in self.reaches:
                self.check(reach)

    @property
    def aimed_at(self) -> tuple[Allocation, int]:
        """The arguments of the latest `aim`."""
        return self.buffer, self.offset - self.buffer.memory.origin.offset - self.buffer.address

    def reach(self, reach: Reach) -> None:
        """Check an access now, and again wherever the pointer is aimed later."""
        start, stop = lowest(reach.start), highest(reach.stop)
        if start < self.start or stop > self.stop:
            self.check(reach)
            self.start, self.stop = min(start, self.start), max(stop, self.stop)
            self.reaches.append(reach)

    def overlaps(self, other: "Binding") -> bool:
        """Whether the accesses traced so far may share a byte, on some core."""
        apart = other.offset - self.offset
        meets = self.start < apart + other.stop and apart + other.start < self.stop
        return meets and self.bytes is other.bytes

    def check(self, reach: Reach) -> None:
        buffer = self.buffer
        start, stop = reach.start + self.offset, reach.stop + self.offset
        if lowest(start) < buffer.address or highest(stop) > buffer.address + buffer.size:
            outside = (start < buffer.address) | (stop > buffer.address + buffer.size)
            touched = buffer.describe(lowest(start), highest(stop))
            message = f"accesses {touched}, outside its buffer {buffer}"
            raise Fault(message, reach.grid.where(outside), reach.op)


def lowest(table: Table) -> int:
    return table if isinstance(table, int) else int(table.min())


def highest(table: Table) -> int:
    return table if isinstance(table, int) else int(table.max())
