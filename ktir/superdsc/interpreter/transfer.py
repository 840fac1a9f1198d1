"""Packs host tensors into a buffer's bytes and back, by the loop nests of a DCI descriptor."""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np

from ktir.errors import CheckError
from ktir.machine.formats import Array
from ktir.superdsc.interpreter.fields import Field
from ktir.superdsc.interpreter.formats import FORMATS, Format, is_poison, join_bytes, split_bytes
from ktir.superdsc.interpreter.memory import reach, require_host_memory
from ktir.support.host import Index

_MAX_LOOPS = 32


@dataclass(frozen=True, eq=False)
class Buffer:
    """A buffer in the card's memory, as a manifest lists it."""

    size: int
    address: int | None = None
    """The buffer's fixed address, if the manifest is too old to list its buffers."""
    recipe: str | None = None
    """A digest of how it is made from `parameters`, if it can stay on the card between calls."""
    parameters: tuple[str, ...] = ()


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
    buffer: Buffer
    length: int
    format: Format
    nests: list[tuple[_Walk, _Walk]]
    """The host side and the device side of each."""

    @staticmethod
    def read(step: Field, buffer: Buffer, shape: tuple[int, ...], to_device: bool) -> "Transfer":
        dci = step["dci"]
        dci["isHostToSen_"].expect(to_device)
        host, device = ("src", "dst") if to_device else ("dst", "src")
        format = dci[f"dataformat_{device}_"].lookup(FORMATS, "format")
        if buffer.size % format.width:
            step["size"].reject(f"a multiple of {format.width}")
        length = buffer.size // format.width * format.shared
        nests = [
            (_walk(nest, host, prod(shape)), _walk(nest, device, length))
            for nest in dci["dcsi_"].elements()
        ]
        copied = sum(prod(walk.sizes) for walk, _ in nests)
        if not prod(shape) <= copied <= length:
            dci["dcsi_"].fail(f"copies {copied} elements of {prod(shape)}, in a buffer of {length}")
        return Transfer(step, shape, buffer, length, format, nests)

    def pack(self, values: Array, fill: float | None) -> Array:
        """Gives the buffer's bytes, whose padding is `fill` or poison."""
        require_host_memory(self.buffer.size, self.step)
        with np.errstate(all="ignore"):
            padding = self.format.poison if fill is None else self.format.encode(np.array(fill))
            stored = np.ascontiguousarray(self.format.encode(values.reshape(-1)))
        elements = np.full(self.length, padding)
        for host, device in self.nests:
            device.over(elements)[...] = host.over(stored)
        return (join_bytes(elements, 0) if self.format.shared > 1 else elements).view(np.uint8)

    def unpack(
        self, data: Array, dtype: np.dtype[np.generic], part: Index, refuses_poison: bool
    ) -> Array:
        """Gives the `part` of the host tensor that an index selects, from the buffer's bytes."""
        elements = data.view(self.format.storage)
        elements = split_bytes(elements, 0) if self.format.shared > 1 else elements
        stored = np.full(prod(self.shape), self.format.poison)
        for host, device in self.nests:
            host.over(stored)[...] = device.over(elements)
        values = np.asarray(self.format.decode(stored.reshape(self.shape)[part]))
        checks = refuses_poison and self.format.is_float
        if checks and (poisoned := np.count_nonzero(is_poison(values))):
            raise CheckError(
                f"{self.step}: {poisoned} of the {values.size} elements of"
                f" {self.step['value'].value!r} come from memory that nothing wrote"
            )
        with np.errstate(all="ignore"):
            return values.astype(dtype)


def _walk(nest: Field, side: str, length: int) -> _Walk:
    sizes = nest["size_"].integers(1)
    if len(sizes) > _MAX_LOOPS:
        nest["size_"].reject(f"at most {_MAX_LOOPS} loops")
    strides = nest[f"stride_{side}_"].integers(count=len(sizes))
    offset = nest[f"offset_{side}_"].integer()
    if (last := offset + reach(sizes, strides)) >= length:
        nest[f"stride_{side}_"].fail(f"reaches element {last} of {length}")
    return _Walk(sizes[::-1], strides[::-1], offset)
