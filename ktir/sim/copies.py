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


def host_tensors(array: Array, nests: Sequence[Nest]) -> Iterator[Strided]:
    place, element = Place.of(array), element_of(array.dtype)
    return (Strided(place, n.host_offset, n.sizes, n.host_strides, element) for n in nests)


def _unpacked(buffer: Allocation) -> Allocation:
    """A stand-in for a buffer of int4, in which each element has a byte to itself."""
    packed = buffer.bytes.view(np.int8)
    halves = np.stack([packed << 4 >> 4, packed >> 4], axis=-1)
    return Allocation(
        Memory(Place.of(halves), buffer.memory.pitch), 0, halves.size, BYTE, str(buffer)
    )


def _pairs(
    array: Array, buffer: Allocation, nests: Sequence[Nest]
) -> Iterator[tuple[Strided, Strided]]:
    assert buffer.element is not None
    if buffer.memory.pitch:
        raise Fault(f"copies between the host and {buffer}, but only LPDDR5 can be reached")
    device = device_tensors(buffer, nests, buffer.memory.origin, buffer.element)
    return zip(host_tensors(array, nests), device, strict=True)


def copy_in(array: Array, buffer: Allocation, nests: Sequence[Nest], fill: float | None) -> None:
    assert buffer.element is not None
    if buffer.element is NIBBLES:
        copy_in(array, unpacked := _unpacked(buffer), nests, fill)
        buffer.bytes[:] = unpacked.bytes[::2] & 0xF | unpacked.bytes[1::2] << 4
        return
    pairs = _pairs(np.ascontiguousarray(array), buffer, nests)
    if fill is not None:
        bytes = buffer.bytes
        whole = len(bytes) - len(bytes) % buffer.element.size
        bytes[:whole].view(buffer.element.storage)[:] = buffer.element.encode(np.asarray(fill))
    for host, device in pairs:
        transfer(host, device)()


def copy_out(buffer: Allocation, nests: Sequence[Nest], shape: Shape, element: Element) -> Array:
    array = np.zeros(shape, element.storage)
    source = _unpacked(buffer) if buffer.element is NIBBLES else buffer
    for host, device in _pairs(array, source, nests):
        transfer(device, host)()
    return array
