"""Copies between host tensors and device memory, by the loop nests of a DCI descriptor."""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np

from ktir.errors import CheckError
from ktir.machine.formats import Array
from ktir.superdsc.interpreter.fields import Field
from ktir.superdsc.interpreter.formats import FORMATS, Format, is_poison, join_bytes, split_bytes
from ktir.superdsc.interpreter.memory import HBM_BYTES, STICK_BYTES, ByteStore, reach
from ktir.support.host import Index

_MAX_LOOPS = 32


class _Walk(NamedTuple):
    """One side of a loop nest, outermost loop first, in elements."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def over(self, flat: Array) -> Array:
        strides = [stride * flat.itemsize for stride in self.strides]
        return np.lib.stride_tricks.as_strided(flat[self.offset :], self.sizes, strides)


@dataclass(frozen=True)
class Transfer:
    """A copy step of a manifest, whose nests stay within the host tensor and the buffer."""

    step: Field
    shape: tuple[int, ...]
    address: int
    length: int
    format: Format
    nests: list[tuple[_Walk, _Walk]]
    """The host side and the device side of each."""

    @staticmethod
    def read(step: Field, shape: tuple[int, ...], to_device: bool) -> "Transfer":
        dci = step["dci"]
        dci["isHostToSen_"].expect(to_device)
        host, device = ("src", "dst") if to_device else ("dst", "src")
        format = dci[f"dataformat_{device}_"].lookup(FORMATS, "format")
        address = step["address"].integer(0, HBM_BYTES)
        if address % STICK_BYTES:
            step["address"].reject(f"a multiple of {STICK_BYTES}")
        length = step["size"].integer(format.width, HBM_BYTES - address) // format.width
        length *= format.shared
        nests = [
            (_walk(nest, host, prod(shape)), _walk(nest, device, length))
            for nest in dci["dcsi_"].elements()
        ]
        copied = sum(prod(walk.sizes) for walk, _ in nests)
        if not prod(shape) <= copied <= length:
            dci["dcsi_"].fail(f"copies {copied} elements of {prod(shape)}, in a buffer of {length}")
        return Transfer(step, shape, address, length, format, nests)

    def upload(self, values: Array, memory: ByteStore, fill: float | None) -> None:
        """Whatever the buffer held before is lost, so its padding is `fill` or poison."""
        buffer = self._buffer(memory)
        with np.errstate(all="ignore"):
            buffer[...] = self.format.poison if fill is None else self.format.encode(np.array(fill))
            stored = self.format.encode(values.reshape(-1))
        stored = np.ascontiguousarray(stored)
        for host, device in self.nests:
            device.over(buffer)[...] = host.over(stored)
        if self.format.shared > 1:
            self._memory(memory)[...] = join_bytes(buffer, 0)

    def download(self, memory: ByteStore, dtype: np.dtype[np.generic], part: Index = ...) -> Array:
        """The host tensor, or the `part` of it that an index selects."""
        buffer = self._buffer(memory)
        stored = np.full(prod(self.shape), self.format.poison)
        for host, device in self.nests:
            host.over(stored)[...] = device.over(buffer)
        values: Array = self.format.decode(stored).reshape(self.shape)[part]
        if self.format.is_float and (poisoned := np.count_nonzero(is_poison(values))):
            raise CheckError(
                f"{self.step}: {poisoned} of the {values.size} elements of"
                f" {self.step['value'].value!r} come from memory that nothing wrote"
            )
        with np.errstate(all="ignore"):
            return values.astype(dtype)

    def _buffer(self, memory: ByteStore) -> Array:
        """Returns the buffer's elements: the memory itself, or a copy if elements share bytes."""
        stored = self._memory(memory)
        return split_bytes(stored, 0) if self.format.shared > 1 else stored

    def _memory(self, memory: ByteStore) -> Array:
        storage, count = self.format.storage, self.length // self.format.shared
        return memory.view(self.address, storage, [count], [storage.itemsize], self.step)


def _walk(nest: Field, side: str, length: int) -> _Walk:
    sizes = nest["size_"].integers(1)
    if len(sizes) > _MAX_LOOPS:
        nest["size_"].reject(f"at most {_MAX_LOOPS} loops")
    strides = nest[f"stride_{side}_"].integers(count=len(sizes))
    offset = nest[f"offset_{side}_"].integer()
    if (last := offset + reach(sizes, strides)) >= length:
        nest[f"stride_{side}_"].fail(f"reaches element {last} of {length}")
    return _Walk(sizes[::-1], strides[::-1], offset)
