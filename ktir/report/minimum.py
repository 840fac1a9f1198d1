"""The least traffic that any plan of a model must cause."""

from math import prod

from torch_mlir import ir

from ktir.compute import loops_of
from ktir.dialect.aten import Slot, leaves, read_function
from ktir.dialect.attributes import host_info
from ktir.dialect.bindings import attribute_of, body, functions
from ktir.dialect.ops import DownloadOp, UploadOp, WriteBackOp
from ktir.dialect.schedule import Kernel, Schedule, layout_of


def min_ddr_bytes(schedule: Schedule) -> int:
    """Each argument that is used and each result, once, with no padding.

    A tensor counts in the narrower of its host and device formats. A table that is only gathered
    from counts the rows that are read, and an argument that reaches the device by way of a host
    function counts no more than what that function makes of it.
    """
    others = [step for step in schedule.steps if not isinstance(step, Kernel)]
    read = _elements_read(schedule, others)
    needed: dict[ir.Value, int] = {}
    results: dict[ir.Value, int] = {}
    returned, callees = set(others[-1].operands), functions(schedule.main.parent)
    for op in reversed(others):
        operands = list(op.operands)
        match op.opview:
            case UploadOp():
                size = _bytes(read.get(op.result, 0), operands[0], op.result)
                needed[operands[0]] = max(needed.get(operands[0], 0), size)
            case _ if op.name == "func.call":
                outputs = {value: _host_bytes(value) for value in op.results if value in returned}
                sizes = [outputs.get(value, needed.get(value, 0)) for value in op.results]
                made = _made_from(callees[attribute_of(op, "callee")])
                for value, positions in zip(operands, made, strict=True):
                    size = needed.get(value, 0) + sum(sizes[position] for position in positions)
                    needed[value] = min(size, _host_bytes(value))
                results |= outputs
            case DownloadOp() if op.result in returned:
                results[operands[0]] = _bytes(_elements(operands[0]), op.result, *operands)
            case WriteBackOp():
                size = _bytes(_elements_written(op), operands[1], operands[0])
                results.setdefault(operands[0], size)
    arguments = body(schedule.main).arguments
    return sum(needed.get(value, 0) for value in arguments) + sum(results.values())


def _made_from(function: ir.Operation) -> list[list[int]]:
    """For each argument of a host function, the results that depend on it."""
    arguments, calls, results = read_function(function)
    sources = {slot: {position} for position, slot in enumerate(arguments)}
    for call in calls:
        used = set[int]().union(*(sources.get(slot, ()) for slot in leaves(call.args, Slot)))
        sources.update(dict.fromkeys(filter(None, call.results), used))
    made: list[list[int]] = [[] for _ in arguments]
    for position, slot in enumerate(results):
        for argument in sources.get(slot, ()):
            made[argument].append(position)
    return made


def _elements_read(schedule: Schedule, others: list[ir.Operation]) -> dict[ir.Value, int]:
    read: dict[ir.Value, int] = {}
    for op in schedule.device_ops:
        compute = op.geometry.compute
        for position, value in enumerate(op.op.operands):
            count = whole = _elements(value)
            access = compute.inputs[position] if position < len(compute.inputs) else ()
            if compute.index is not None and any(subscript.indirect for subscript in access):
                count = prod(
                    compute.sizes[n] for n in {*loops_of(access), *loops_of(compute.index)}
                )
            read[value] = min(read.get(value, 0) + count, whole)
    for other in others:
        if isinstance(other.opview, DownloadOp):
            read[other.operands[0]] = _elements(other.operands[0])
    return read


def _elements_written(write_back: ir.Operation) -> int:
    source, _, *rows = write_back.operands
    if (dim := attribute_of(write_back, "dim")) is None:
        return _elements(source)
    length = layout_of(source).shape[dim]
    start, stop = attribute_of(write_back, "range", (0, length))
    count = prod(host_info(rows[0].type).shape) if rows else stop - start
    return int(_elements(source) // length * min(count, length))


def _elements(device: ir.Value) -> int:
    return prod(layout_of(device).shape)


def _bytes(elements: int, host: ir.Value, device: ir.Value) -> int:
    bits = min(host_info(host.type).dtype.itemsize * 8, layout_of(device).format.bits)
    return elements * bits // 8


def _host_bytes(host: ir.Value) -> int:
    shape, dtype = host_info(host.type)
    return prod(shape) * dtype.itemsize
