"""The plain checker of a finished plan's addresses."""

from bisect import bisect_left
from copy import copy
from dataclasses import dataclass, replace
from heapq import heappop, heappush

from torch_mlir import ir

from ktir.dialect.bindings import OpError, attribute_of
from ktir.dialect.compute import operands_of
from ktir.dialect.layers import is_boundary
from ktir.dialect.ops import ComputeOp, EmptyOp
from ktir.dialect.regions import yielded_by
from ktir.dialect.schedule import (
    Buffer,
    DeviceOp,
    Group,
    Kernel,
    LayerCall,
    Schedule,
    TimeLoop,
    fold_of,
)
from ktir.machine.backend_checks import is_partly_visited, is_split_sum
from ktir.machine.backend_rules import Rule
from ktir.machine.ring import can_read_shuffled
from ktir.opfuncs import SHUFFLE, Kind
from ktir.planning.memory.transfers import Medium, transfer
from ktir.target import STICK_BYTES, Target


@dataclass
class _Life:
    op: ir.Operation
    first: float
    last: float


def refusal(op: ir.Operation, message: str) -> OpError:
    """Makes an error at an op. Device ops all have one name, so it adds the OpFunc and cores."""
    if isinstance(op.opview, ComputeOp):
        message += f" (in '{attribute_of(op, 'opfunc')}'"
        if "fold" in op.attributes:
            last = fold_of(op, len(attribute_of(op, "sizes"))).cores - 1
            message += f" on cores 0-{last}" if last else " on core 0"
        message += ")"
    return OpError(op, message)


def verify_memory(schedule: Schedule, target: Target) -> None:
    for layer in schedule.layers:
        verify_memory(layer, target)
    writers: dict[Buffer, DeviceOp] = {}
    for op in schedule.device_ops:
        _check_lx_use(op, writers, schedule, target)
    lives = {buffer: life for buffer, life in _lifetimes(schedule).items() if not buffer.is_passed}
    for space, limit in ("lx", target.lx_bytes), ("ddr", target.ddr_bytes):
        own = {buffer: life for buffer, life in lives.items() if buffer.memory.space == space}
        for buffer, life in own.items():
            start, end = buffer.memory.address, buffer.memory.address + buffer.size
            if start % STICK_BYTES or end > limit:
                rule = f"whole sticks within {limit} bytes"
                raise refusal(
                    life.op, f"takes {space} bytes [{start}, {end}), which are not {rule}"
                )
            if space == "lx" and buffer not in writers:
                raise refusal(life.op, "cannot make a tensor in LX")
        _check_overlaps(own)


def _check_lx_use(
    op: DeviceOp, writers: dict[Buffer, DeviceOp], schedule: Schedule, target: Target
) -> None:
    geometry, into = op.geometry, operands_of(op.op)[1]
    *operands, result = op.buffers
    if into is not None and (schedule.buffers[into] is not result or result.memory.in_lx):
        raise refusal(op.op, "must have its destination's memory, which must be in LPDDR5")
    if geometry.compute.opfunc is SHUFFLE and (op.trips or not all(op.in_lx)):
        raise refusal(op.op, f"breaks {Rule.SHUFFLE_LOOP if op.trips else Rule.SHUFFLE_FORM}")
    for position, (buffer, walk) in enumerate(zip(operands, geometry.walks, strict=False)):
        if writer := writers.get(buffer):
            where = f"[{buffer.memory.address}, {buffer.memory.address + buffer.size})"
            is_tiled = writer.geometry.fold.trips > 1
            if writer.kernel != op.kernel or (is_tiled and writer.loop != op.loop):
                raise refusal(
                    op.op, f"reads LX {where} that another kernel or time loop has written"
                )
            held = writer.geometry.result.ownership
            assert held is not None
            wanted = None if position == len(geometry.compute.inputs) else walk.ownership
            way = transfer(buffer.layout, held, wanted, target.calibration).medium
            if way is not Medium.FREE:
                advice = "; a shuffle could bring it" if way is Medium.RING else ""
                message = f"reads a slice of LX {where} that its core does not own{advice}"
                raise refusal(op.op, message)
            if writer.geometry.compute.opfunc is SHUFFLE and not can_read_shuffled(geometry):
                readers = "a pointwise op or a matmul, with no index and no split sum"
                raise refusal(op.op, f"reads a shuffle's result, but is not {readers}")
    if result.memory.in_lx:
        if is_split_sum(geometry.result) or is_partly_visited(geometry.result):
            raise refusal(op.op, "cannot keep a split sum, or part of a tensor, in LX")
        if writers.setdefault(result, op).geometry.result.ownership != geometry.result.ownership:
            raise refusal(op.op, "gives the cores other slices than the value that it replaces has")


def _lifetimes(schedule: Schedule) -> dict[Buffer, _Life]:
    """Finds the first and the last step at which each buffer is needed. Each op is one step."""
    lives: dict[Buffer, _Life] = {}
    now, frames = 0, {layer: _frame(layer) for layer in schedule.layers}

    def touch(buffer: Buffer, op: ir.Operation, first: float, last: float) -> None:
        if buffer.resident:
            first, last = 0, float("inf")
        life = lives.setdefault(buffer, _Life(op, first, last))
        life.first, life.last = min(life.first, first), max(life.last, last)

    def visit(group: Group) -> None:
        nonlocal now
        start = now
        for step in group.body:
            if isinstance(step, TimeLoop):
                _check_carried(step, schedule)
                visit(step)
                continue
            # `exp` may write over its input, if nothing reads that later. Such an input ends half
            # a step before the result begins, so that the two do not count as overlapping.
            for buffer in step.buffers:
                touch(buffer, step.op, now, now - 0.5 * _is_replaced(step, buffer))
            now += 1
        for op in group.ops if isinstance(group, TimeLoop) else ():
            for buffer in op.buffers:  # only an LX tile made inside can die within a trip
                if not buffer.memory.in_lx or lives[buffer].first < start:
                    touch(buffer, op.op, start, now - 1)

    for step in schedule.steps:
        if isinstance(step, Kernel):
            visit(step)
            continue
        op = step if isinstance(step, ir.Operation) else step.op
        values = () if isinstance(op.opview, EmptyOp) else (*op.operands, *op.results)
        for buffer in filter(None, map(schedule.buffers.get, values)):
            if buffer.memory.in_lx:
                other = "a layer" if is_boundary(op) else "the host"
                raise refusal(op, f"cannot copy between {other} and LX")
            touch(buffer, op, now, now)
        for buffer in frames[step.layer] if isinstance(step, LayerCall) else ():
            touch(copy(buffer), op, now, now)
        now += 1
    return lives


def _frame(layer: Schedule) -> list[Buffer]:
    """Returns one buffer that covers all that a layer has in LPDDR5, or none if it has nothing."""
    if not (own := [buffer for buffer in layer.own_buffers if not buffer.memory.in_lx]):
        return []
    first = min(own, key=lambda buffer: buffer.memory.address)
    return [replace(first, size=layer.end - first.memory.address)]


def _check_carried(loop: TimeLoop, schedule: Schedule) -> None:
    for initial, after in zip(loop.op.operands, yielded_by(loop.op), strict=False):
        if schedule.buffers[initial] is not schedule.buffers[after]:
            raise refusal(loop.op, "must yield each carried value in the memory that it came in")


def _is_replaced(op: DeviceOp, buffer: Buffer) -> bool:
    """Tells whether an op safely writes its result over this operand, in LX."""
    result, written = op.buffers[-1], op.geometry.result
    return (
        buffer is not result
        and buffer.memory == result.memory
        and buffer.memory.in_lx
        and op.geometry.compute.opfunc.kind is Kind.POINTWISE
        and all(
            (walk.lane, walk.strides(in_lx=True)) == (written.lane, written.strides(in_lx=True))
            for other, walk in zip(op.buffers, op.geometry.walks, strict=True)
            if other is buffer
        )
    )


def _check_overlaps(lives: dict[Buffer, _Life]) -> None:
    """Sweep through time, with the live ranges sorted by address."""
    live: list[tuple[int, int]] = []
    deaths: list[tuple[float, tuple[int, int]]] = []
    for buffer, life in sorted(lives.items(), key=lambda item: item[1].first):
        while deaths and deaths[0][0] < life.first:
            del live[bisect_left(live, heappop(deaths)[1])]
        start, end = taken = (buffer.memory.address, buffer.memory.address + buffer.size)
        place = bisect_left(live, taken)
        for low, high in live[max(place - 1, 0) : place + 1]:
            if low < end and start < high:
                own = f"{buffer.memory.space} bytes [{start}, {end})"
                raise refusal(
                    life.op, f"takes {own}, which overlap a live buffer's [{low}, {high})"
                )
        live.insert(place, taken)
        heappush(deaths, (life.last, taken))
