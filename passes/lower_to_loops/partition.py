"""Cutting a run of device ops into functions. KTIR has no barrier but the end of a launch."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from ktir.dialect.schedule import Buffer, DeviceOp
from ktir.opfuncs import SHUFFLE, SUM

LONGEST = 128
"""The most ops in one function."""


class _Use(NamedTuple):
    """An op's reading or writing of a range of LPDDR5."""

    start: int
    end: int
    writes: bool
    slices: Hashable | None
    """Which bytes each core touches, if no two cores touch the same ones."""

    def races(self, other: "_Use") -> bool:
        overlaps = self.start < other.end and other.start < self.end
        private = self.slices is not None and self.slices == other.slices
        return overlaps and (self.writes or other.writes) and not private


def partition(ops: Sequence[DeviceOp]) -> list[list[DeviceOp]]:
    """Cuts ops into runs on one number of cores, in which no core need wait for another.

    A shuffle reads other cores' LX, and so runs alone.

    No run reads a sum that it made. The last bit of a sum depends on the order of its terms, and
    later ops could magnify that; as it is, any two interpreters agree closely on each function.
    """
    runs: list[list[DeviceOp]] = []
    earlier: set[_Use] = set()
    sums: set[Buffer] = set()
    for op in ops:
        cores = op.geometry.fold.cores
        uses = list(_uses(op)) if cores > 1 else []
        if (
            not runs
            or len(runs[-1]) >= LONGEST
            or cores != runs[-1][0].geometry.fold.cores
            or SHUFFLE in (op.geometry.compute.opfunc, runs[-1][0].geometry.compute.opfunc)
            or not sums.isdisjoint(op.buffers)
            or any(use.races(other) for use in uses for other in earlier)
        ):
            runs.append([])
            earlier.clear()
            sums.clear()
        runs[-1].append(op)
        earlier.update(uses)
        if op.geometry.compute.opfunc.monoid is SUM:
            sums.add(op.buffers[-1])
    return runs


def _uses(op: DeviceOp) -> Iterator[_Use]:
    for walk, buffer in zip(op.geometry.walks, op.buffers, strict=True):
        if not buffer.memory.in_lx:
            start, owned, layout = buffer.memory.address, walk.ownership, walk.layout
            private = owned is not None and all(stride for _, stride in owned.core)
            slices = (start, layout.dims, layout.device_size, owned) if private else None
            yield _Use(start, start + buffer.size, walk is op.geometry.result, slices)
