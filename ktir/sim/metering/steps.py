"""One device op of a kernel, gathered over its blocks, and what the cost model says of it."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from ktir import cost
from ktir.machine.formats import Array
from ktir.sim.decode import Op
from ktir.sim.metering.kinds import is_move, is_restickify
from ktir.sim.metering.traffic import Access, Ring, stream_of
from ktir.target import STICK_BYTES, Calibration

Site = tuple[int, Hashable]
"""The position of an operand, or -1 for the result, and the load or store of the kernel's text."""


@dataclass
class Product:
    """A matrix product. Its sizes are those of one block, and `matrix` joins the blocks."""

    rows: int
    columns: int
    depth: int
    blocks: int = 0
    results: int = 0
    lefts: set[Hashable] = field(default_factory=set)
    rights: set[Hashable] = field(default_factory=set)

    def matrix(self, bits: int) -> cost.Matrix:
        """A left block is used once for each block of columns, and a right one for each of rows."""
        counts = (len(self.rights), len(self.lefts), max(self.results, 1))
        sizes = zip((self.rows, self.columns, self.depth), counts, strict=True)
        rows, columns, depth = (max(size * self.blocks // count, 1) for size, count in sizes)
        return cost.Matrix(rows, columns, depth, bits / 8)


@dataclass(eq=False)
class Step:
    op: Op
    points: Array
    """The points of its iteration space that each core takes."""
    bits: int = 0
    """The width of its first input, as that was stored."""
    result_bits: int = 0
    reads: dict[Site, list[Access]] = field(default_factory=dict)
    writes: dict[Site, list[Access]] = field(default_factory=dict)
    product: Product | None = None
    reduces: bool = False
    partial_sums: int = 1
    shared: int = 0
    """The elements of each core's partial results."""
    ring: Ring | None = None
    """The exchange, if it only moves data between cores."""
    is_sparse: bool = False
    """Whether it has one element in each stick. The vector unit takes the whole stick anyway."""
    copy: Op | None = None
    """For a restickify, the first op that copies its result, and so only says where that goes."""

    def modelled(self, calibration: Calibration) -> tuple[cost.Cost, Array]:
        """Also gives the bytes of LPDDR5 that each core moves."""
        cores, points = len(self.points), int(self.points.max())
        moved = np.zeros(cores, np.int64)
        if self.ring:
            size = points * self.bits // 8
            run, split, is_broadcast, sent = self.ring
            most, broadcast = max(size, sent), size * is_broadcast
            return cost.ring_cost(most, run, split, broadcast, calibration), moved
        streams: dict[Site, cost.Stream] = {}
        for key, accesses in (self.reads | self.writes).items():
            streams[key], own = stream_of(accesses, cores)
            moved += own
        on_matrix_unit = self.product is not None and self.bits <= cost.MEASURED_BITS
        inputs, results = [[streams[key]] for key in self.reads], [streams[k] for k in self.writes]
        if on_matrix_unit:
            inputs = [[streams[k] for k in self.reads if k[0] == side] for side in (0, 1)]
            # What else it reads, such as an initial value, passes through once as its result does.
            results += [streams[key] for key in self.reads if key[0] > 1]
        operands = [*inputs, results]
        work = self._work(points, tuple(map(_joined, operands)), on_matrix_unit)
        return cost.work_cost(work, tuple(not each for each in operands), calibration), moved

    def _work(
        self, points: int, streams: tuple[cost.Stream, ...], on_matrix_unit: bool
    ) -> cost.Work:
        matrix, passes = None, 1.0
        unmeasured = {self.bits, self.result_bits} != {cost.MEASURED_BITS}
        accesses = [each for own in (*self.reads.values(), *self.writes.values()) for each in own]
        unmeasured |= any(each.picked for each in accesses)
        if self.product and on_matrix_unit:
            matrix = self.product.matrix(self.bits)
            arithmetic = cost.matrix_slots(points, matrix.rows, self.bits, self.partial_sums)
            unmeasured |= matrix.rows < cost.FEWEST_MEASURED_ROWS
        else:
            crosses = is_move(self.op) and any(each.crosses_sticks for each in accesses)
            if (crosses or is_restickify(self.op)) and self.bits == self.result_bits:
                passes = cost.restickify_passes(self.bits)
            # The vector unit multiplies in one op and sums in another.
            ops = 2 if self.product else 1
            width = STICK_BYTES if self.is_sparse else max(self.bits, self.result_bits) / 8
            arithmetic = points * passes * ops * width
        return cost.Work(
            cores=int(np.count_nonzero(self.points)),
            trips=1,
            arithmetic=arithmetic,
            partial_sum_bytes=self.shared * self.result_bits // 8,
            macs=int(self.points.sum()) if matrix else 0,
            streams=streams,
            passes=passes,
            matrix=matrix,
            unmeasured=unmeasured,
        )


def _joined(streams: list[cost.Stream]) -> cost.Stream:
    """One operand that lies in several buffers moves as the largest of them does."""
    largest = max(streams, default=cost.Stream(0, 1, 1, 1))
    return largest._replace(bytes=sum(each.bytes for each in streams))
