"""The modelled time of one op. The planner minimises it and the report prints it."""

from collections.abc import Mapping
from math import prod
from typing import NamedTuple

from ktir.geometry import Geometry, Walk
from ktir.opfuncs import Kind
from ktir.target import STICK_BYTES, Calibration, Target

MODEL_ERROR: Mapping[str, float] = {}


class Cost(NamedTuple):
    time_us: float
    compute_us: float
    memory_us: float
    ddr_bytes: int
    macs: int
    bound: str
    extrapolated: bool


def floor_us(min_ddr_bytes: int, macs: int, target: Target) -> float:
    """The time that no plan can beat, at the published rates."""
    return max(min_ddr_bytes / 150, macs / (1140 * target.cores)) / 1000


def op_cost(geometry: Geometry, in_lx: tuple[bool, ...], calibration: Calibration) -> Cost:
    """The cost of all the trips of an op; `in_lx` says which of its walks are in LX."""
    c, tile, trips = calibration, geometry.tile, geometry.fold.trips
    passes = [1] * len(in_lx)
    macs = 0
    if geometry.compute.opfunc.kind is Kind.CONTRACTION:
        roles = geometry.compute.roles()
        rows = prod(tile[loop] for loop in roles.m)
        columns = tile[geometry.result.lane or 0]
        passes[:2] = -(-columns // 256), -(-rows // (32768 // min(columns, 256)))
        macs = prod(geometry.extents)
        rate = c.pt_macs_per_ns * rows / (-(-rows // 8) * 8) / min(geometry.partial_sums, 2)
        compute, unit = prod(tile) / rate, "matrix unit"
    else:
        size = prod(tile) * max(layout.format.bits for layout in geometry.layouts) / 8
        compute, unit = size / c.sfu_bytes_per_ns, "vector unit"
    if geometry.partial_sums > 1:
        compute += geometry.result.sticks(tile) * STICK_BYTES / c.partial_sum_bytes_per_ns
    compute *= trips
    ddr_bytes = 0
    read = written = bus = link = 0.0
    for walk, resident, count in zip(geometry.walks, in_lx, passes, strict=True):
        if not resident:
            ddr_bytes += walk.traffic
            burst, size = _burst(walk) * STICK_BYTES, walk.traffic * count
            bus += size * max(1 / c.ddr_bytes_per_ns, c.request_ns / burst)
            own = walk.sticks(tile) * STICK_BYTES * count * trips
            link += own * max(1 / c.core_bytes_per_ns, c.core_request_ns / burst)
            if walk is geometry.result:
                written += size
            else:
                read += size
    memory = max(link, bus + c.turnaround_ns_per_byte * min(read, written))
    time = (compute**c.overlap + memory**c.overlap) ** (1 / c.overlap) + trips * c.trip_ns
    bound = unit if compute > memory else "LPDDR5 bandwidth"
    return Cost(time / 1000, compute / 1000, memory / 1000, ddr_bytes, macs, bound, True)


def _burst(walk: Walk) -> int:
    run, tile = 1, walk.geometry.tile
    for stride, loop in sorted((stride, loop) for loop, stride in walk.strides().items()):
        if stride <= run:
            run += stride * (walk.count(loop, tile[loop]) - 1)
    return min(run, 32)
