"""The interpreter as a runtime for the driver."""

from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np

from ktir.machine.formats import Array
from ktir.superdsc.interpreter.execute import execute
from ktir.superdsc.interpreter.library import Library
from ktir.superdsc.interpreter.memory import (
    HBM_BYTES,
    POISON,
    STICK_BYTES,
    ByteStore,
    MappedBuffers,
    Scratchpads,
    require_host_memory,
)
from ktir.superdsc.interpreter.transfer import Buffer

_GAP_BYTES = 2**22 + STICK_BYTES
"""The distance between buffers. It is an odd number of sticks, so it aligns them to no more."""


class _Launcher:
    poisons = True

    def __init__(self, library: Library) -> None:
        self._library, self._lx = library, Scratchpads()

    def compile(self, bundle: Path, rolled: bool) -> Path:
        self._library.bundle(bundle)
        return bundle

    def _run(self, bundle: Path, addresses: Sequence[int], hbm: ByteStore) -> None:
        self._lx.clear()
        for op, symbols in self._library.calls(bundle, addresses):
            execute(op, symbols, hbm, self._lx, strict=True)


class Interpreter(_Launcher):
    """A runtime in which each allocation is an array, and a launch reaches only those it is given.

    Allocations get addresses that have nothing to do with the plan's, with gaps between them.
    So a bundle that counts on its buffers' places, or leaves one of them, is caught.
    """

    def allocate(self, size: int) -> Array:
        require_host_memory(size, "a buffer")
        return np.full(size, POISON, np.uint8)

    def upload(self, allocation: Array, data: Array) -> None:
        allocation[...] = data

    def launch(self, kernel: Path, allocations: Sequence[Array]) -> None:
        spans = (each.size + _GAP_BYTES for each in allocations)
        addresses = [*accumulate(spans, initial=_GAP_BYTES)][:-1]
        self._run(kernel, addresses, MappedBuffers(addresses, allocations))

    def download(self, allocation: Array) -> Array:
        return allocation


class PlannedMemory(_Launcher):
    """A runtime for exports from before version 5, which do not say where each buffer ends.

    It has one memory, in which every buffer is at the address that the plan gave it.
    """

    def __init__(self, library: Library) -> None:
        super().__init__(library)
        self._hbm = ByteStore(HBM_BYTES)

    def upload(self, allocation: Buffer, data: Array) -> None:
        self.download(allocation)[...] = data

    def launch(self, kernel: Path, allocations: Sequence[Buffer]) -> None:
        self._run(kernel, [each.address or 0 for each in allocations], self._hbm)

    def download(self, allocation: Buffer) -> Array:
        address, size = allocation.address or 0, allocation.size
        return self._hbm.view(address, np.dtype(np.uint8), [size], [1], "a copy")
