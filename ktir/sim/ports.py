"""Tensors that stay on a card between runs, and how a `Direct` run reaches them."""

from collections.abc import Hashable, Sequence
from math import prod
from typing import NamedTuple
from weakref import WeakSet

import numpy as np

from ktir.layout import row_major_strides
from ktir.machine.dci import Nest
from ktir.machine.formats import Array
from ktir.sim.copies import device_tensors
from ktir.sim.decode import Type
from ktir.sim.memory import Allocation, Memory, Place
from ktir.sim.steps import Action
from ktir.sim.tensors import Shape, Strided
from ktir.sim.transfer import transfer
from ktir.target import STICK_BYTES

_WORTH_KEEPING = 1 << 15
_MOST_COPIES = 8
_NOTHING = np.empty(0, np.uint8)


class Block(Place):
    """The memory of one tensor and its views, in the order of their strides."""

    __slots__ = ("__weakref__", "copies", "is_private")

    def __init__(self, bytes: Array) -> None:
        self.bytes, self.offset, self.address = bytes, 0, bytes.ctypes.data
        self.copies: dict[Hashable, Memory | None] = {}
        """Its views in the layouts that plans read. Whoever writes to the block clears this."""
        self.is_private = True
        """Whether every write to it is known, so that it can have copies."""


_with_copies = WeakSet[Block]()


def forget_copies() -> None:
    """Call it before a write to memory whose block is not known."""
    for block in _with_copies:
        block.copies.clear()


class Slot(Place):
    """A place that each run aims anew. Steps read it as they run."""

    __slots__ = ()

    def __init__(self) -> None:
        self.bytes, self.offset, self.address = _NOTHING, 0, 0

    def aim(self, place: Place, offset: int = 0) -> None:
        self.bytes, self.offset = place.bytes, place.offset + offset
        self.address = place.address + offset

    def hold(self, array: Array) -> None:
        self.aim(Place.of(np.ascontiguousarray(array)))


class Value(Slot):
    """A value of `main`, in row-major order."""

    __slots__ = ("element", "shape", "type")

    def __init__(self, type: Type) -> None:
        super().__init__()
        self.type, self.element, self.shape = type, type.element, type.shape or ()

    def renew(self, fill: float | None = None) -> None:
        array = np.empty(prod(self.shape), self.element.storage)
        if fill is not None:
            array.fill(fill)
        self.aim(Place(array.view(np.uint8)))

    def array(self) -> Array:
        return np.ndarray(self.shape, self.element.storage, self.bytes, self.offset)

    def part(self, shape: Shape, start: int = 0) -> Strided:
        return Strided(self, start, shape, tuple(row_major_strides(self.shape)), self.element)

    def pairs(
        self, buffer: Allocation, origin: Place, nests: Sequence[Nest]
    ) -> list[tuple[Strided, Strided]]:
        """Gives the two ends of each nest of a copy between this value and a buffer."""
        assert buffer.element is not None
        own = (Strided(self, n.host_offset, n.sizes, n.host_strides, self.element) for n in nests)
        return list(zip(own, device_tensors(buffer, nests, origin, buffer.element), strict=True))


class Tiling:
    """A `ktir.copy_in`, which lays a value out in sticks. Its buffer may be moved elsewhere."""

    def __init__(
        self, value: Value, buffer: Allocation, nests: Sequence[Nest], fill: float | None
    ) -> None:
        assert buffer.element is not None
        self.buffer, self.form = buffer, (buffer.element, buffer.size, tuple(nests), fill)
        self.is_worth_keeping = buffer.size >= _WORTH_KEEPING
        self.is_done = False
        """Whether the buffer holds the value before the run begins."""
        self._home, self._start = (buffer.memory, buffer.address), Slot()
        alone = Allocation(buffer.memory, 0, buffer.size, buffer.element)
        self._steps = [transfer(*pair) for pair in value.pairs(alone, self._start, nests)]
        self._fill = None if fill is None else buffer.element.encode(np.asarray(fill))
        self.move(None)

    def move(self, memory: Memory | None) -> None:
        """Puts the buffer in a memory of its own, or back where the plan has it."""
        buffer, self.is_done = self.buffer, False
        buffer.memory, buffer.address = (memory, 0) if memory else self._home
        self._start.aim(buffer.memory.origin, buffer.address)

    def __call__(self) -> None:
        if self.is_done:
            return
        if self._fill is not None:
            bytes, size = self.buffer.bytes, self._fill.itemsize
            bytes[: len(bytes) - len(bytes) % size].view(self._fill.dtype)[:] = self._fill
        for step in self._steps:
            step()


class Piece(NamedTuple):
    """A box of a view, and where it starts in the view and in the value. Both count elements."""

    shape: Shape
    view_start: int = 0
    value_start: int = 0


class Port:
    """Joins a value of `main` to views that have certain strides.

    A dense view is used where it lies. Any other, or one that is smaller than the value because
    the plan is for a bucket, goes through a dense copy.
    """

    def __init__(
        self, value: Value, strides: Shape, pieces: Sequence[Piece], is_result: bool
    ) -> None:
        self._value, self._view = value, Slot()
        dense = zip(value.shape, strides, row_major_strides(value.shape), strict=True)
        self._is_whole = list(pieces) == [Piece(value.shape)]
        self._steps: list[Action] = []
        if not self._is_whole or any(size > 1 and a != b for size, a, b in dense):
            for shape, view_start, value_start in pieces:
                view = Strided(self._view, view_start, shape, strides, value.element)
                part = value.part(shape, value_start)
                self._steps.append(transfer(part, view) if is_result else transfer(view, part))

    def close(self) -> None:
        """Lets go of the block, so that it is freed with its tensor."""
        self._value.bytes = self._view.bytes = _NOTHING


class Operand(Port):
    """An argument. A large one that is read twice with no write between stays laid out."""

    def __init__(
        self, value: Value, shape: Shape, strides: Shape, fill: float | None, tiling: Tiling | None
    ) -> None:
        """`tiling` is the value's only use, if it has such a one."""
        super().__init__(value, strides, [Piece(shape)], is_result=False)
        self._fill, self._tiling = None if self._is_whole else fill, tiling
        keeps = tiling and self._is_whole and tiling.is_worth_keeping
        self._form = (shape, strides, value.element, tiling.form) if tiling and keeps else None

    def open(self, block: Block, offset: int, may_keep: bool) -> None:
        if self._form and may_keep and block.is_private:
            self._open_kept(block, offset)
        else:
            self._gather(block, offset)

    def _gather(self, block: Block, offset: int) -> None:
        if not self._steps:
            self._value.aim(block, offset)
            return
        self._view.aim(block, offset)
        self._value.renew(self._fill)
        self._steps[0]()

    def _open_kept(self, block: Block, offset: int) -> None:
        tiling, key, copies = self._tiling, (self._form, offset), block.copies
        assert tiling is not None
        if memory := copies.get(key):
            tiling.move(memory)
        elif key in copies:
            self._gather(block, offset)
            # A vector may be read over the end.
            memory = Memory(Place(np.zeros(tiling.buffer.size + STICK_BYTES, np.uint8)))
            tiling.move(memory)
            tiling()
            copies[key] = memory
            _with_copies.add(block)
        else:
            if len(copies) < _MOST_COPIES:
                copies[key] = None
            self._gather(block, offset)
        tiling.is_done = memory is not None

    def close(self) -> None:
        self._value.bytes = self._view.bytes = _NOTHING
        if self._form and self._tiling:
            self._tiling.move(None)


class Result(Port):
    def __init__(self, value: Value, strides: Shape, pieces: Sequence[Piece]) -> None:
        super().__init__(value, strides, pieces, is_result=True)

    def open(self, block: Block, offset: int) -> None:
        if self._steps:
            self._view.aim(block, offset)
            self._value.renew()
        else:
            self._value.aim(block, offset)

    def flush(self) -> None:
        for step in self._steps:
            step()
