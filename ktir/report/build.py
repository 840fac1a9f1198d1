"""Reading a report off a planned module."""

from collections.abc import Callable, Sequence
from functools import cache
from math import prod

from torch_mlir import ir

from ktir import cost
from ktir.dialect.aten import read_function
from ktir.dialect.attributes import host_info
from ktir.dialect.bindings import attribute_of, children
from ktir.dialect.interface import host_functions, host_op_calls, host_work_of, weight_bytes_of
from ktir.dialect.module import model_macs, options_of, target_of
from ktir.dialect.ops import UploadOp
from ktir.dialect.schedule import Buffer, DeviceOp, Kernel, Schedule, read_schedule
from ktir.layout import UNIT, Layout
from ktir.machine.formats import DL16
from ktir.machine.geometry import Geometry
from ktir.machine.options import SPLIT_ROLES
from ktir.machine.readings import readings_of
from ktir.opfuncs import IDENTITY, RESTICKIFY, SHUFFLE, Kind
from ktir.passes.torch_to_ktir.macs import macs_of
from ktir.report.card import card_use
from ktir.report.minimum import minimum_of
from ktir.report.report import LxRange, OpEntry, Report
from ktir.target import Target

_MOVES = (IDENTITY, RESTICKIFY, SHUFFLE)


def build_report(
    module: ir.Operation, stages: Sequence[str], ir_of: Callable[[str], str]
) -> Report:
    """`module` is at the `scratchpad` stage. The page asks `ir_of` for the text of `stages`."""
    planned, target = read_schedule(module), target_of(module)
    schedule = planned.as_run()
    ops, narrowed = schedule.device_ops, _narrowed(schedule)
    readers = {buffer: op for op in reversed(ops) for buffer in op.buffers[:-1]}
    describe = cache(_describe)  # repeated layers share their geometries
    kernels = (step for step in schedule.steps if isinstance(step, Kernel))
    unrolled = {k.ops[0].kernel: sum(prod(op.trips) for op in k.ops) for k in kernels if k.ops}
    readings, entries = cache(readings_of), []
    for op in ops:
        source, opfunc = op.source, op.geometry.compute.opfunc
        entries.append(
            describe(op.geometry, op.in_lx, op.repeats, target)._replace(
                source=str(source),
                module=source.module,
                kernel=op.kernel,
                unconfirmed=tuple(
                    each.label for each in readings(op.geometry, op.in_lx, unrolled[op.kernel])
                ),
                narrowed=not opfunc.float32 and any(b in narrowed for b in op.buffers[:-1]),
                cause=_cause(op, readers.get(op.buffers[-1])) if opfunc is RESTICKIFY else None,
            )
        )
    products = _float32_products(schedule)
    least = minimum_of(schedule, stated := model_macs(module))
    hosted = [read_function(function) for _, function in host_op_calls(module)]
    return Report(
        target=target,
        options=options_of(module),
        ops=entries,
        kernels=sum(isinstance(step, Kernel) for step in schedule.steps),
        min_ddr_bytes=least.ddr_bytes,
        macs=sum(each.macs for each in entries) if stated is None else stated,
        floor_us=cost.floor_us(*least, target),
        card=card_use(module, planned, target),
        weights=weight_bytes_of(module),
        widened_weights=sum(
            attribute_of(op, "name") == "torch.ktir.widened"
            for function in host_functions(module).values()
            for op in children(function)
            if op.name == "torch.operator"
        ),
        float32_products_us=sum(
            entry.time_us for op, entry in zip(ops, entries, strict=True) if op in products
        ),
        host_macs=sum(macs_of(call) for function in hosted for call in function.calls),
        host_work=host_work_of(module),
        lx=_lx_ranges(ops),
        stages=tuple(stages),
        ir_of=ir_of,
    )


def _describe(geometry: Geometry, in_lx: tuple[bool, ...], repeats: int, target: Target) -> OpEntry:
    """All of an op's entry that does not depend on where it is in the model."""
    modelled, fold = cost.op_cost(geometry, in_lx, target.calibration), geometry.fold
    compute = geometry.compute
    names = {loop: f"d{loop}" for loop in range(len(geometry.sizes))}
    splits = {names[loop]: fold.split(loop) for loop in range(len(compute.sizes))}
    if compute.opfunc.kind is Kind.CONTRACTION:
        roles = dict(zip(SPLIT_ROLES, compute.roles(), strict=True))
        names |= {loop: role for role, loops in roles.items() for loop in loops}
        splits = {role: prod(map(fold.split, loops)) for role, loops in roles.items()}
    return OpEntry(
        opfunc=compute.opfunc.name,
        sizes=compute.sizes,
        splits=splits,
        fold=tuple((names[loop], factor) for loop, factor in fold.core),
        cores=fold.cores,
        trips=fold.trips * repeats,
        memory=tuple("lx" if resident else "ddr" for resident in in_lx),
        time_us=modelled.time_us * repeats,
        compute_us=modelled.compute_us * repeats,
        memory_us=modelled.memory_us * repeats,
        ddr_bytes=modelled.ddr_bytes * repeats,
        macs=modelled.macs * repeats,
        bound=modelled.bound,
        why="; ".join([f"bound by {modelled.bound}", *_handicaps(geometry, target)]),
        extrapolated=modelled.extrapolated,
        speedup=cost.matrix_speedup(geometry),
    )


def _handicaps(geometry: Geometry, target: Target) -> list[str]:
    fold, useful = geometry.fold, prod(geometry.sizes) / prod(geometry.extents)
    findings = {
        "it only moves data": geometry.compute.opfunc in _MOVES,
        f"it uses {fold.cores} of {target.cores} cores": fold.cores < target.cores,
        f"{1 - useful:.0%} of its work is padding": useful < 0.9,
        f"{geometry.partial_sums} cores combine each sum": geometry.partial_sums > 1,
        f"it takes {fold.trips} trips of a time loop": fold.trips > 1,
    }
    return [finding for finding, holds in findings.items() if holds]


def _float32_products(schedule: Schedule) -> set[DeviceOp]:
    """The ops of products on the vector unit, with the moves that pack their sums into sticks."""
    found = {op for pair in schedule.float32_products for op in pair}
    sums = {op.buffers[-1] for op in found}
    movers = (op for op in schedule.device_ops if op.geometry.compute.opfunc in _MOVES)
    return found | {op for op in movers if op.buffers[0] in sums}


def _narrowed(schedule: Schedule) -> set[Buffer]:
    """The buffers that hold float32 values rounded to DL16."""
    found = set()
    for step in schedule.steps:
        if isinstance(step, ir.Operation):
            upload = step.opview
            if isinstance(upload, UploadOp) and host_info(upload.host.type).dtype == "float32":
                found.add(schedule.buffers[step.result])
        for op in step.ops if isinstance(step, Kernel) else ():
            opfunc = op.geometry.compute.opfunc
            moved = opfunc in _MOVES and op.buffers[0] in found
            if moved or (opfunc.kind is Kind.CONVERSION and not opfunc.packings):
                found.add(op.buffers[-1])
    return {buffer for buffer in found if buffer.layout.format is DL16}


def _cause(restickify: DeviceOp, reader: DeviceOp | None) -> str:
    before, after = (_sticks(restickify.buffers[n].layout) for n in (0, -1))
    needs = reader.geometry.compute.opfunc.name if reader else "a copy to the host"
    return f"{needs} needs {after}, but it arrives as {before}"


def _sticks(layout: Layout) -> str:
    along = "one element per stick" if layout.stick == UNIT else f"sticks along dim {layout.stick}"
    return f"{'x'.join(map(str, layout.shape)) or 'a scalar'} with {along}"


def _lx_ranges(ops: list[DeviceOp]) -> list[LxRange]:
    ranges: dict[Buffer, LxRange] = {}
    for position, op in enumerate(ops):
        for buffer in op.buffers:
            if buffer.memory.in_lx:
                first = ranges[buffer].first if buffer in ranges else position
                ranges[buffer] = LxRange(buffer.memory.address, buffer.size, first, position)
    return list(ranges.values())
