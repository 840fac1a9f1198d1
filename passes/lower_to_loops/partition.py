"""Cutting a run of device ops into functions. KTIR has no barrier but the end of a launch."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from ktir.dialect.schedule import DeviceOp
from ktir.opfuncs import Kind

LONG, LONGEST = 32, 128
"""A long run ends before a matmul, so that a model's layers fall in step and share functions."""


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
    """Runs of ops on one number of cores, in which no core need wait for another."""
    runs: list[list[DeviceOp]] = []
    earlier: set[_Use] = set()
    for op in ops:
        cores = op.geometry.fold.cores
        uses = list(_uses(op)) if cores > 1 else []
        limit = LONG if op.geometry.compute.opfunc.kind is Kind.CONTRACTION else LONGEST
        if (
            not runs
            or len(runs[-1]) >= limit
            or cores != runs[-1][0].geometry.fold.cores
            or any(use.races(other) for use in uses for other in earlier)
        ):
            runs.append([])
            earlier.clear()
        runs[-1].append(op)
        earlier.update(uses)
    return runs


def _uses(op: DeviceOp) -> Iterator[_Use]:
    for walk, buffer in zip(op.geometry.walks, op.buffers, strict=True):
        if not buffer.memory.in_lx:
            start, owned, layout = buffer.memory.address, walk.ownership, walk.layout
            private = owned is not None and all(stride for _, stride in owned.core)
            slices = (start, layout.dims, layout.device_size, owned) if private else None
            yield _Use(start, start + buffer.size, walk is op.geometry.result, slices)
