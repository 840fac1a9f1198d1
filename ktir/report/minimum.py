"""The least traffic and the fewest multiply-adds that any plan of a model must cause."""

from collections import Counter, defaultdict
from math import prod
from typing import NamedTuple

from torch_mlir import ir

from ktir import cost
from ktir.dialect.attributes import host_info
from ktir.dialect.bindings import attribute_of, body, functions
from ktir.dialect.interface import dependences_of, host_bytes
from ktir.dialect.ops import DownloadOp, UploadOp, WriteBackOp
from ktir.dialect.schedule import Buffer, Exchange, Schedule, layout_of
from ktir.opfuncs import Kind
from ktir.report import regions
from ktir.report.demand import Demand
from ktir.report.regions import Box


class Minimum(NamedTuple):
    ddr_bytes: int
    macs: float
    """Narrow ones count as the 16-bit ones that take as long."""


def minimum_of(schedule: Schedule, model_macs: int | None) -> Minimum:
    others = [step for step in schedule.steps if isinstance(step, ir.Operation)]
    sent = (step.source for step in schedule.steps if isinstance(step, Exchange))
    results = {buffer: regions.whole(buffer.layout.shape) for buffer in sent}
    for op in others:
        if isinstance(op.opview, DownloadOp | WriteBackOp):
            buffer, box = schedule.buffers[op.operands[0]], copied_out(op)
            results[buffer] = regions.hull((box, results.get(buffer, box)))
    demand = Demand(schedule, results)
    return Minimum(_bytes(schedule, others, demand), _macs(schedule, demand, model_macs))


def copied_out(op: ir.Operation) -> Box:
    """What leaves the card in an op. Rows that an index lists stand as the first ones."""
    shape = layout_of(op.operands[0]).shape
    box = list(regions.whole(shape))
    if (dim := attribute_of(op, "dim")) is not None:
        listed = prod(host_info(op.operands[-1].type).shape)
        box[dim] &= regions.bits_of(range(*attribute_of(op, "range", (0, listed))))
    return tuple(box)


def _macs(schedule: Schedule, demand: Demand, model_macs: int | None) -> float:
    """Products that lowering adds are no part of the floor. They are taken to be the slowest."""
    by_speedup = Counter[int]()
    for op in schedule.device_ops:
        if op.geometry.compute.opfunc.kind is Kind.CONTRACTION:
            by_speedup[cost.matrix_speedup(op.geometry)] += demand.points(op)
    by_speedup[1] += sum(demand.points(terms) for terms, _ in schedule.float32_products)
    total, left = 0.0, by_speedup.total() if model_macs is None else model_macs
    for speedup, macs in sorted(by_speedup.items(), reverse=True):
        total, left = total + min(macs, left) / speedup, max(left - macs, 0)
    return total


def _bytes(schedule: Schedule, others: list[ir.Operation], demand: Demand) -> int:
    """What the results depend on of each argument, and what is new in each result, unpadded.

    A tensor counts in the narrower of its host and device formats. Where a host function stands
    between it and the device, the smaller side of that function counts.
    """
    read, callees = _uploaded(schedule, others, demand), functions(schedule.function.parent)
    returned = Counter({value: host_bytes(value) for value in others[-1].operands})
    written = Counter[Buffer]()
    for op in reversed(others):
        if op.name == "func.call":
            made_from = dependences_of(callees[attribute_of(op, "callee")])
            for result, positions in zip(op.results, made_from, strict=True):
                for sizes in read, returned:
                    _share(sizes, result, [op.operands[n] for n in positions])
        elif isinstance(op.opview, DownloadOp | WriteBackOp):
            buffer, is_result = schedule.buffers[op.operands[0]], len(op.results) > 0
            host = op.result if is_result else op.operands[1]
            new = min(regions.count(demand.written[buffer]), regions.count([copied_out(op)]))
            size = new * _bits(host, buffer) // 8
            written[buffer] = max(written[buffer], min(size, returned[host]) if is_result else size)
    return sum(read[value] for value in body(schedule.function).arguments) + written.total()


def _uploaded(schedule: Schedule, others: list[ir.Operation], demand: Demand) -> Counter[ir.Value]:
    """The bytes that the device needs of each host tensor, in however many layouts."""
    needed: dict[tuple[ir.Value, tuple[int, ...], int], list[Box]] = defaultdict(list)
    for op in others:
        if isinstance(op.opview, UploadOp):
            host, buffer = op.operands[0], schedule.buffers[op.result]
            needed[host, buffer.layout.shape, _bits(host, buffer)] += demand.read[buffer]
    sizes = Counter[ir.Value]()
    for (host, _, bits), region in needed.items():
        sizes[host] = max(sizes[host], regions.count(region) * bits // 8)
    return sizes


def _share(sizes: Counter[ir.Value], result: ir.Value, sources: list[ir.Value]) -> None:
    """Put a result's bytes down to the tensors that it is made from, as far as those have any."""
    left = sizes[result]
    for source in sources:
        part = min(left, host_bytes(source) - sizes[source])
        sizes[source], left = sizes[source] + part, left - part


def _bits(host: ir.Value, buffer: Buffer) -> int:
    return min(host_info(host.type).dtype.itemsize * 8, buffer.layout.format.bits)
