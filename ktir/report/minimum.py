"""The least traffic that any plan of a model must cause."""

from math import prod

from torch_mlir import ir

from ktir.compute import loops_of
from ktir.dialect.attributes import host_info
from ktir.dialect.bindings import attribute_of, body
from ktir.dialect.schedule import Kernel, Schedule, layout_of


def min_ddr_bytes(schedule: Schedule) -> int:
    """Each argument that is used and each result, once, with no padding.

    A tensor counts in the narrower of its host and device formats. A table that is only gathered
    from counts the rows that are read, and an argument that reaches the device by way of a host
    function counts no more than what that function gives.
    """
    others = [step for step in schedule.steps if not isinstance(step, Kernel)]
    read = _elements_read(schedule, others)
    needed: dict[ir.Value, int] = {}
    results: dict[ir.Value, int] = {}
    returned = set(others[-1].operands)
    for op in reversed(others):
        operands = list(op.operands)
        match op.name:
            case "ktir.upload":
                size = read.get(op.result, 0) * _element_bytes(operands[0], op.result)
                needed[operands[0]] = max(needed.get(operands[0], 0), size)
            case "func.call":
                outputs = {value: _host_bytes(value) for value in op.results if value in returned}
                size = sum(outputs.get(value, needed.get(value, 0)) for value in op.results)
                for value in operands:
                    needed[value] = min(needed.get(value, 0) + size, _host_bytes(value))
                results |= outputs
            case "ktir.download" if op.result in returned:
                results[operands[0]] = _elements(operands[0]) * _element_bytes(op.result, *operands)
            case "ktir.write_back":
                size = _elements_written(op) * _element_bytes(operands[1], operands[0])
                results.setdefault(operands[0], size)
    arguments = body(schedule.main).arguments
    return sum(needed.get(value, 0) for value in arguments) + sum(results.values())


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
        if other.name == "ktir.download":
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


def _element_bytes(host: ir.Value, device: ir.Value) -> int:
    return min(host_info(host.type).dtype.itemsize, layout_of(device).format.bits // 8)


def _host_bytes(host: ir.Value) -> int:
    shape, dtype = host_info(host.type)
    return prod(shape) * dtype.itemsize
