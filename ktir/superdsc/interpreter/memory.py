"""A sparse byte-addressed memory in which everything that was never written is poison."""

import os
from bisect import bisect_left, bisect_right
from collections.abc import Sequence

import numpy as np

from ktir.errors import CheckError, Error
from ktir.machine.formats import Array

STICK_BYTES = 128
CORES = 32
LX_BYTES = 2 * 2**20
USABLE_LX_BYTES = 1_625_344
HBM_BYTES = 128 * 2**30
SPAN_BYTES = 65535 * 4096
SCRATCH_BASE = 7 * 2**34
"""`device_mem_allocate` hands out the last segment, which no argument uses."""

POISON = 0xFF
"""A NaN in every float format, and out of range as an index."""

_HOST_BYTES = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def require_host_memory(size: int, what: object) -> None:
    """Refuse what would otherwise get the process killed."""
    if size > _HOST_BYTES // 2:
        raise Error(f"{what}: needs {size} bytes, over half of this computer's memory")


def reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The distance from the first element of a strided array to its last."""
    return sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


class ByteStore:
    """Holds only the ranges that have been touched, each as one array, so that views are strided.

    A view is valid until the next one is taken, since that may join ranges.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._starts: list[int] = []
        self._ends: list[int] = []
        self._ranges: list[Array] = []

    def view(
        self,
        address: int,
        dtype: np.dtype[np.generic],
        shape: Sequence[int],
        strides: Sequence[int],
        user: object,
    ) -> Array:
        """The array at `address`, with strides in bytes. Errors start with `user`."""
        end = address + reach(shape, strides) + dtype.itemsize
        if address < 0 or end > self.size:
            raise Error(f"{user}: bytes {address} to {end} are outside a memory of {self.size}")
        index = self._cover(address, end, user)
        return np.ndarray(shape, dtype, self._ranges[index], address - self._starts[index], strides)

    def _cover(self, start: int, end: int, user: object) -> int:
        """The index of a range that holds [start, end), made by joining those that it touches."""
        first, last = bisect_right(self._ends, start), bisect_left(self._starts, end)
        if first < last:
            if self._starts[first] <= start and end <= self._ends[first]:
                return first
            start, end = min(start, self._starts[first]), max(end, self._ends[last - 1])
            # Room to grow, or a loop that creeps along a buffer would copy it on every trip.
            ceiling = self._starts[last] if last < len(self._starts) else self.size
            end = min(end + (end - start) // 4, ceiling)
        start, end = start // STICK_BYTES * STICK_BYTES, -(-end // STICK_BYTES) * STICK_BYTES
        require_host_memory(end - start + sum(self._ends) - sum(self._starts), user)
        joined = np.full(end - start, POISON, np.uint8)
        for index in range(first, last):
            joined[self._starts[index] - start : self._ends[index] - start] = self._ranges[index]
        self._starts[first:last], self._ends[first:last] = [start], [end]
        self._ranges[first:last] = [joined]
        return first


class MappedBuffers(ByteStore):
    """The memory that one launch may touch: these arrays, at these addresses in rising order."""

    def __init__(self, addresses: Sequence[int], buffers: Sequence[Array]) -> None:
        super().__init__(HBM_BYTES)
        self._starts, self._ranges = list(addresses), list(buffers)
        self._ends = [start + each.size for start, each in zip(addresses, buffers, strict=True)]

    def _cover(self, start: int, end: int, user: object) -> int:
        if start >= SCRATCH_BASE:
            return super()._cover(start, end, user)
        index = bisect_right(self._starts, start) - 1
        if index < 0 or end > self._ends[index]:
            raise CheckError(f"{user}: bytes {start} to {end} are not within a launch's buffer")
        return index


class Scratchpads(ByteStore):
    """Every core's LX, end to end. Only as much as is used is poisoned, since that takes time."""

    def __init__(self) -> None:
        super().__init__(CORES * LX_BYTES)
        self._starts, self._ends, self._ranges = [0], [self.size], [np.empty(self.size, np.uint8)]
        self.clear()

    def clear(self) -> None:
        self._used = 0

    def use(self, end: int) -> None:
        """Makes the first `end` bytes of each core ready for a view."""
        if end > self._used:
            self._ranges[0].reshape(CORES, LX_BYTES)[:, self._used : end] = POISON
            self._used = end
