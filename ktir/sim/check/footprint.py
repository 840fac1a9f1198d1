"""The bytes that each core touches in one load or store."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ktir.machine.formats import Array
from ktir.sim.addressing import Rows, Subscript, tabulate
from ktir.sim.affine import Map, Table
from ktir.sim.decode import Op
from ktir.sim.faults import Unrunnable
from ktir.sim.grid import Grid
from ktir.sim.memory import Allocation
from ktir.sim.pointers import Binding
from ktir.sim.tensors import Strided, coalesce
from ktir.target import MAX_CORES


class Footprint:
    """An access as it is traced: rows that start anywhere, each a strided set of dense runs."""

    def __init__(
        self, elements: Strided | Rows, mask: Array | None, grid: Grid, site: tuple[Op, Op, Op]
    ) -> None:
        self.view, self.tile, self.op = site
        self.rows = elements if isinstance(elements, Rows) else None
        base = elements.base if isinstance(elements, Rows) else elements
        assert isinstance(base.place, Binding)
        self.binding, self.size, self.mask, self.grid = base.place, base.element.size, mask, grid
        tabled, rank = self.rows.axes if self.rows else (), len(base.shape) - len(grid.shape)
        moving = [
            axis for axis in range(len(base.shape)) if base.strides[axis] and axis not in tabled
        ]
        sizes, strides = coalesce(
            tuple(base.shape[axis] for axis in moving if axis < rank),
            tuple(base.strides[axis] * self.size for axis in moving if axis < rank),
        )
        self.loops = list(zip(sizes, strides, strict=True))
        self.run = self.size * (self.loops.pop()[0] if strides[-1] == self.size else 1)
        """Bytes in a run."""
        per_core = tuple((axis, base.strides[axis]) for axis in moving if axis >= rank)
        self._table = tabulate(Subscript(base.offset, per_core), base.shape)

    @property
    def writes(self) -> bool:
        return self.op.name == "ktdp.store"

    @cached_property
    def slices(self) -> Array | None:
        """The slice of an LX buffer that each core is meant to hold."""
        if (map := self.tile.attributes.get("ktir.slice")) is None:
            return None
        if not isinstance(map, Map) or len(map.results) != 1 or map.results[0].inputs - {0}:
            raise Unrunnable("expects ktir.slice to map the core to one number", self.tile)
        return np.broadcast_to(map([np.arange(MAX_CORES)])[0], MAX_CORES)

    @cached_property
    def reach(self) -> int:
        """Bytes from a row's first to its last."""
        return self.run + sum((size - 1) * abs(stride) for size, stride in self.loops)

    def now(self, epoch: int) -> "Access":
        cores, starts = self._listed(self.rows.offsets()) if self.rows else self._fixed
        return Access(self, self.binding.buffer, cores, starts + self.binding.offset, epoch)

    @cached_property
    def _fixed(self) -> tuple[Array, Array]:
        return self._listed(0)

    def _listed(self, offsets: Table) -> tuple[Array, Array]:
        mask = True if self.mask is None else self.mask
        cores, starts, mask = np.broadcast_arrays(self.grid.numbers, self._table + offsets, mask)
        return cores[mask], starts[mask] * self.size


@dataclass(slots=True)
class Access:
    """An access as it happens. Addresses count bytes from the start of the buffer's memory."""

    footprint: Footprint
    buffer: Allocation
    cores: Array
    starts: Array
    """The core and the address of each row."""
    epoch: int
    """How many exchanges between cores came before."""

    def runs(self) -> tuple[Array, Array]:
        """The core and the address of each run."""
        starts = self.starts
        for size, stride in self.footprint.loops:
            starts = np.add.outer(starts, np.arange(size) * stride)
        return np.repeat(self.cores, starts.size // len(self.cores)), starts.ravel()

    def holders(self) -> Array:
        """The cores whose LX it touches."""
        if self.footprint.view.attributes["memory_space"][1] < 0:
            return self.cores
        return np.unique(self.runs()[1] // self.buffer.memory.pitch)

    def describe(self, starts: Array | None = None, length: int = 0) -> str:
        """Name the range that holds these runs, or else the whole access."""
        if starts is None:
            starts, length = self.runs()[1], self.footprint.run
        if pitch := self.buffer.memory.pitch:
            starts = starts % pitch
        return self.buffer.describe(int(starts.min()), int(starts.max()) + length)
