"""Copies between host arrays and buffers, by DCI descriptors."""

from collections.abc import Iterator, Sequence

import numpy as np

from ktir.machine.dci import Nest
from ktir.machine.formats import Array
from ktir.sim.elements import BYTE, NIBBLES, Element, element_of
from ktir.sim.faults import Fault
from ktir.sim.memory import Allocation, Memory, Place
from ktir.sim.tensors import Shape, Strided
from ktir.sim.transfer import transfer

_NOTHING = np.empty(0, np.uint8)


def device_tensors(
    buffer: Allocation, nests: Sequence[Nest], origin: Place, element: Element
) -> Iterator[Strided]:
    """What each nest covers, in a memory that starts at `origin` and holds these elements."""
    assert buffer.element is not None
    size = buffer.element.size
    for nest in nests:
        last = sum((n - 1) * step for n, step in zip(nest.sizes, nest.device_strides, strict=True))
        if (stop := (nest.device_offset + last + 1) * size) > buffer.size:
            touched = buffer.describe(
                buffer.address + nest.device_offset * size, buffer.address + stop
            )
            raise Fault(f"accesses {touched}, outside its buffer {buffer}")
        offset = buffer.address // size + nest.device_offset
        yield Strided(origin, offset, nest.sizes, nest.device_strides, element)


def _unpacked(buffer: Allocation) -> Allocation:
    """A stand-in for a buffer of int4, in which each element has a byte to itself."""
    packed = buffer.bytes.view(np.int8)
    halves = np.stack([packed << 4 >> 4, packed >> 4], axis=-1)
    return Allocation(
        Memory(Place.of(halves), buffer.memory.pitch), 0, halves.size, BYTE, str(buffer)
    )


class _Copy:
    """The steps of one copy to or from a buffer, for any host array of one element type."""

    def __init__(self, buffer: Allocation, nests: Sequence[Nest], held: Element, is_in: bool):
        assert buffer.element is not None
        if buffer.memory.pitch:
            raise Fault(f"copies between the host and {buffer}, but only LPDDR5 can be reached")
        self._host = Place.of(_NOTHING)
        host = (Strided(self._host, n.host_offset, n.sizes, n.host_strides, held) for n in nests)
        device = device_tensors(buffer, nests, buffer.memory.origin, buffer.element)
        pairs = zip(host, device, strict=True)
        self._steps = [transfer(a, b) if is_in else transfer(b, a) for a, b in pairs]

    def __call__(self, array: Array) -> None:
        host = self._host
        host.bytes, host.address = array.reshape(-1).view(np.uint8), array.ctypes.data
        try:
            for step in self._steps:
                step()
        finally:
            host.bytes = _NOTHING


def _copy(array: Array, buffer: Allocation, nests: Sequence[Nest], is_in: bool) -> None:
    """A card runs one program at a time, so no two threads share a buffer's copies."""
    if (copy := buffer.copies.get(key := (tuple(nests), array.dtype, is_in))) is None:
        copy = buffer.copies[key] = _Copy(buffer, nests, element_of(array.dtype), is_in)
    copy(array)


def copy_in(array: Array, buffer: Allocation, nests: Sequence[Nest], fill: float | None) -> None:
    assert buffer.element is not None
    if buffer.element is NIBBLES:
        copy_in(array, unpacked := _unpacked(buffer), nests, fill)
        buffer.bytes[:] = unpacked.bytes[::2] & 0xF | unpacked.bytes[1::2] << 4
        return
    if fill is not None and not buffer.memory.pitch:
        bytes = buffer.bytes
        whole = len(bytes) - len(bytes) % buffer.element.size
        bytes[:whole].view(buffer.element.storage)[:] = buffer.element.encode(np.asarray(fill))
    _copy(np.ascontiguousarray(array), buffer, nests, is_in=True)


def copy_out(buffer: Allocation, nests: Sequence[Nest], shape: Shape, element: Element) -> Array:
    array = np.zeros(shape, element.storage)
    _copy(array, _unpacked(buffer) if buffer.element is NIBBLES else buffer, nests, is_in=False)
    return array
