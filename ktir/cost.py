"""The modelled time of one op. The planner minimises it and the report prints it.

An op occupies three things at once: the cores' arithmetic units, LPDDR5, and the link between
each core and LPDDR5. The busiest sets the time. docs/cost-model.md explains the terms.
"""

from collections.abc import Mapping
from math import inf, log2, prod
from typing import NamedTuple

from ktir.layout import round_up
from ktir.machine.geometry import Geometry, Walk
from ktir.machine.ring import is_late_form
from ktir.opfuncs import Kind
from ktir.support.memo import memoized
from ktir.target import MAX_CORES, STICK_BYTES, Calibration, Target

MODEL_ERROR: Mapping[str, float] = {
    "memory-bound ops": 0.095,
    "2-D matmuls": 0.131,
    "batched matmuls": 0.480,
}
"""Cross-validated RMS relative error, as benchmarks/fit_cost_model.py prints it."""

FLOOR_BYTES_PER_NS = 150
FLOOR_MACS_PER_NS = 1140

BURST_STICKS = 32
PT_ROWS = 8
CORELETS = 2
MEASURED_BITS = 16
FEWEST_MEASURED_ROWS = 32

# Torch-Spyre's fit to its timings of shuffles
RING_SPLITS = (2, 8)
RING_RUN_NS = (-1.14, 3.92)
RING_BYTES_PER_NS = 547


class Cost(NamedTuple):
    time_us: float
    compute_us: float
    memory_us: float
    ddr_bytes: int
    """The traffic that the plan states; passes that the back end adds count as time alone."""
    macs: int
    """Multiply-adds on the matrix unit, without those on padding."""
    bound: str
    """What takes longest."""
    extrapolated: bool
    """Whether no published timing is of an op like this one."""


def matrix_speedup(geometry: Geometry) -> int:
    """How many times the 16-bit rate an op multiplies at.

    No rate is published for narrow formats. This is derived from what their sticks hold.
    """
    if geometry.compute.opfunc.kind is not Kind.CONTRACTION:
        return 1
    return MEASURED_BITS // geometry.first.layout.format.bits


def floor_us(min_ddr_bytes: int, macs: float, target: Target) -> float:
    """The time that no plan can beat. Narrow `macs` count as the 16-bit ones that take as long."""
    bus = max(FLOOR_BYTES_PER_NS, target.calibration.ddr_bytes_per_ns)
    core = max(FLOOR_MACS_PER_NS, target.calibration.pt_macs_per_ns)
    return max(min_ddr_bytes / bus, macs / (core * target.cores)) / 1000


def op_cost(geometry: Geometry, in_lx: tuple[bool, ...], calibration: Calibration) -> Cost:
    """The cost of all the trips of an op; `in_lx` says which of its walks are in LX."""
    if geometry.compute.opfunc.kind is Kind.SHUFFLE:
        return _shuffle_cost(geometry, calibration)
    return work_cost(_work(geometry), in_lx, calibration)


def work_cost(work: "Work", in_lx: tuple[bool, ...], c: Calibration) -> Cost:
    """The cost of an op that is no shuffle, whether a plan or a kernel describes its work."""
    if work.matrix:
        unit, rate = "matrix unit", c.pt_macs_per_ns
        passes, batches = work.matrix.blocking(c)
    else:
        unit, rate = "vector unit", c.sfu_bytes_per_ns
        passes, batches = (work.passes,) * len(in_lx), inf
    compute = work.arithmetic / rate + work.partial_sum_bytes / c.partial_sum_bytes_per_ns

    ddr_bytes = 0
    read = written = bus = link = 0.0
    for stream, resident, count in zip(work.streams, in_lx, passes, strict=True):
        if resident:
            continue
        ddr_bytes += stream.bytes
        moved = stream.bytes * count
        requests = moved / (min(stream.run, stream.run_per_batch * batches) * STICK_BYTES)
        bus += moved / c.ddr_bytes_per_ns + requests * stream.slices * c.conflict_ns
        link += (moved / c.link_bytes_per_ns + requests * c.request_ns) / stream.slices
        if stream is work.streams[-1]:
            written = moved
        else:
            read += moved
    bus += min(read, written) * c.turnaround_ns_per_byte
    bus *= (MAX_CORES / work.cores) ** c.idle_core_exponent

    memory = max(bus, link)
    longer, shorter = max(compute, memory), min(compute, memory)
    busy = longer * (1 + (shorter / longer) ** c.overlap) ** (1 / c.overlap) if shorter else longer
    time = busy + work.trips * c.trip_ns
    bound = unit if compute > memory else "LPDDR5 bandwidth" if bus >= link else "core bandwidth"
    unmeasured = work.unmeasured or (work.matrix is not None and in_lx[1])
    return Cost(time / 1000, compute / 1000, memory / 1000, ddr_bytes, work.macs, bound, unmeasured)


def _shuffle_cost(geometry: Geometry, c: Calibration) -> Cost:
    """The side whose boxes cut the tensor into shorter runs sets the pace."""
    run, split = min(map(_ring_run, geometry.walks), key=lambda side: (side[0], -side[1]))
    size = max(walk.tile_bytes for walk in geometry.walks)
    is_late = is_late_form(geometry)
    cost = ring_cost(size, run, split, geometry.result.tile_bytes if is_late else 0, c)
    unmeasured = cost.extrapolated or geometry.first.layout.format.bits != MEASURED_BITS
    return cost._replace(extrapolated=unmeasured)


def ring_cost(size: int, run: int, split: int, broadcast: int, c: Calibration) -> Cost:
    """The cost of bringing each core `size` bytes from `split` others, in runs of `run` bytes.

    The fit is of exchanges. A broadcast is slower, so its bytes take at least the link's time.
    """
    fitted = min(max(split, RING_SPLITS[0]), RING_SPLITS[1])
    busy = size / run * (RING_RUN_NS[0] + RING_RUN_NS[1] * log2(fitted))
    busy = max(busy + size * fitted / RING_BYTES_PER_NS, broadcast / c.link_bytes_per_ns)
    unmeasured = broadcast > 0 or split != fitted
    return Cost((busy + c.trip_ns) / 1000, 0.0, busy / 1000, 0, 0, "the ring", unmeasured)


def _ring_run(walk: Walk) -> tuple[int, int]:
    """The bytes of a core's box that are adjacent in the whole tensor, and the split that ends
    them."""
    run, split = STICK_BYTES, 1
    for dim, count in reversed(walk.reach(walk.geometry.tile).items()):
        run, split = run * count, walk.geometry.fold.split(dim)
        if split > 1:
            break
    return run, split


class Stream(NamedTuple):
    """What one operand asks of LPDDR5, if that is where it is."""

    bytes: int
    slices: float
    """How many different parts the cores want at once. Cores that share one read it together."""
    run: int
    """Adjacent sticks that one request can fetch."""
    run_per_batch: int
    """How many of those belong to a single matrix of a batch."""


class Matrix(NamedTuple):
    """One core's part of one matrix product."""

    rows: int
    columns: int
    depth: int
    element_bytes: float

    def blocking(self, c: Calibration) -> tuple[tuple[float, ...], float]:
        """Passes over each operand, and how many matrices of a batch are fetched together.

        A core accumulates one block of its result at a time, so it reads the left operand for
        each column of blocks and the right operand for each row of them.
        """
        columns = min(self.columns, c.block_columns)
        rows = min(self.rows, c.block_elements / columns)
        footprint = ((rows + columns) * self.depth + rows * columns) * self.element_bytes
        return (self.columns / columns, self.rows / rows, 1), max(1, c.staging_bytes / footprint)


class Work(NamedTuple):
    """All that an op's cost takes from its geometry, or from a kernel's loads and stores."""

    cores: int
    trips: int
    arithmetic: float
    """For one core: 16-bit multiply-add slots on the matrix unit, or bytes on the vector unit."""
    partial_sum_bytes: int
    macs: int
    streams: tuple[Stream, ...]
    passes: float
    matrix: Matrix | None
    unmeasured: bool


def matrix_slots(macs: int, rows: int, bits: int, partial_sums: int) -> float:
    """The 16-bit slots of the matrix unit that one core's multiply-adds take."""
    slots = macs // rows * round_up(rows, PT_ROWS)
    # A core that shares its sums with others runs at the rate of one corelet.
    return slots / (MEASURED_BITS // bits) * (CORELETS if partial_sums > 1 else 1)


def restickify_passes(bits: int) -> float:
    """A restickify moves 16 bits of each element at a time."""
    return max(1, bits / MEASURED_BITS)


@memoized
def _work(geometry: Geometry) -> Work:
    compute, tile, trips = geometry.compute, geometry.tile, geometry.fold.trips
    kind, partial_sums = compute.opfunc.kind, geometry.partial_sums
    bits = geometry.first.layout.format.bits
    unmeasured = (
        compute.opfunc.windowed
        or compute.index is not None
        or geometry.spare is not None
        or any(layout.format.bits != MEASURED_BITS for layout in geometry.layouts)
    )
    batch: tuple[int, ...] = ()
    matrix, macs, passes = None, 0, 1.0
    if kind is Kind.CONTRACTION:
        roles, lane = compute.roles(), geometry.result.lane
        batch, macs = roles.batch, prod(compute.sizes)
        rows = prod(tile[loop] for loop in roles.m)
        depth = prod(tile[loop] for loop in compute.reduced)
        matrix = Matrix(rows, 1 if lane is None else tile[lane], depth, bits / 8)
        arithmetic = matrix_slots(prod(tile), rows, bits, partial_sums)
        unmeasured |= prod(geometry.per_trip[loop] for loop in roles.m) < FEWEST_MEASURED_ROWS
    else:
        if kind is Kind.RESTICKIFY:
            passes = restickify_passes(bits)
        arithmetic = prod(tile) * passes * max(bits, geometry.result.layout.format.bits) / 8
    shared_sticks = geometry.result.sticks(tile) if partial_sums > 1 else 0
    return Work(
        cores=geometry.fold.cores,
        trips=trips,
        arithmetic=arithmetic * trips,
        partial_sum_bytes=shared_sticks * STICK_BYTES * trips,
        macs=macs,
        streams=tuple(_stream(walk, batch, trips) for walk in geometry.walks),
        passes=passes,
        matrix=matrix,
        unmeasured=unmeasured,
    )


def _stream(walk: Walk, batch: tuple[int, ...], trips: int) -> Stream:
    tile = walk.geometry.tile
    run, run_per_batch = 1, BURST_STICKS
    for stride, loop in sorted((stride, loop) for loop, stride in walk.strides().items()):
        if stride > run or run >= BURST_STICKS:
            break
        count = walk.count(loop, tile[loop])
        if loop in batch and count > 1:
            run_per_batch = min(run_per_batch, run)
        run += stride * (count - 1)
    slices = walk.traffic / (walk.sticks(tile) * STICK_BYTES * trips)
    return Stream(walk.traffic, slices, min(run, BURST_STICKS), run_per_batch)
