"""Reading a report off a planned module."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cache
from math import prod

from torch_mlir import ir

from ktir import cost
from ktir.dialect.aten import read_function
from ktir.dialect.attributes import host_info
from ktir.dialect.bindings import attribute_of, children
from ktir.dialect.interface import host_functions, host_op_calls, host_work_of, weight_bytes_of
from ktir.dialect.module import model_macs, options_of, target_of
from ktir.dialect.ops import EmptyOp, UploadOp
from ktir.dialect.schedule import (
    Buffer,
    DeviceOp,
    Exchange,
    Kernel,
    LayerCall,
    Schedule,
    read_schedule,
)
from ktir.layout import UNIT, Layout
from ktir.machine.formats import DL16
from ktir.machine.options import Options
from ktir.machine.readings import readings_of
from ktir.opfuncs import RESTICKIFY, Kind
from ktir.passes.torch_to_ktir.macs import macs_of
from ktir.report.card import card_use
from ktir.report.minimum import minimum_of
from ktir.report.recomputation import recomputation_of
from ktir.report.report import LxRange, OpEntry, Report
from ktir.report.why import MOVES, Home, Situation, loop_names, splits_of
from ktir.target import Target


def build_report(
    module: ir.Operation,
    stages: Sequence[str],
    ir_of: Callable[[str], str],
    keeps_state: bool = False,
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
    situations = _situations(schedule, _crossing(planned, schedule), options_of(module), target)
    for op, situation in zip(ops, situations, strict=True):
        source, opfunc = op.source, op.geometry.compute.opfunc
        entries.append(
            describe(situation)._replace(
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
        card=card_use(module, planned, target, keeps_state),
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
        recomputation=recomputation_of(schedule, [entry.time_us for entry in entries]),
        host_macs=sum(macs_of(call) for function in hosted for call in function.calls),
        host_work=host_work_of(module),
        lx=_lx_ranges(ops),
        stages=tuple(stages),
        ir_of=ir_of,
    )


def _crossing(planned: Schedule, as_run: Schedule) -> set[Buffer]:
    """Gives the buffers that the host copies, that cards exchange, or that a layer is passed."""
    found = {x for step in planned.steps if isinstance(step, LayerCall) for x in step.buffers}
    for step in as_run.steps:
        if isinstance(step, Exchange):
            found |= {step.source, step.result}
        elif isinstance(step, ir.Operation) and not isinstance(step.opview, EmptyOp):
            values = (*step.operands, *step.results)
            found |= {as_run.buffers[value] for value in values if value in as_run.buffers}
    return found


def _situations(
    schedule: Schedule, crossing: set[Buffer], options: Options, target: Target
) -> Iterator[Situation]:
    """Gives all that each op's explanation needs, which is worded only if it is asked for."""
    ops, boxes = schedule.device_ops, defaultdict[Buffer, set[object]](set)
    for op in ops:
        for buffer, walk in zip(op.buffers, op.geometry.walks, strict=True):
            if not (buffer.memory.in_lx or buffer.resident):
                boxes[buffer].add(walk.ownership)

    def home(buffer: Buffer) -> Home:
        if buffer.memory.in_lx or buffer.resident:
            return Home.RESIDENT if buffer.resident else Home.LX
        return Home.COPIED if buffer in crossing else Home.INNER

    for op in ops:
        opfunc = op.geometry.compute.opfunc
        pins = options.splits if opfunc.kind is Kind.CONTRACTION and not opfunc.windowed else ()
        yield Situation(
            op.geometry,
            tuple(map(home, op.buffers)),
            tuple(n for n, buffer in enumerate(op.buffers) if len(boxes.get(buffer, ())) > 1),
            op.repeats,
            target,
            any(fnmatchcase(op.source.module, pattern) for pattern, _ in pins),
            options.lx_planning,
        )


def _describe(situation: Situation) -> OpEntry:
    """All of an op's entry that does not depend on where it is in the model."""
    geometry, in_lx, repeats = situation.geometry, situation.in_lx, situation.repeats
    modelled, fold = cost.op_cost(geometry, in_lx, situation.target.calibration), geometry.fold
    compute, names = geometry.compute, loop_names(geometry)
    return OpEntry(
        opfunc=compute.opfunc.name,
        sizes=compute.sizes,
        splits=splits_of(geometry),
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
        situation=situation,
        extrapolated=modelled.extrapolated,
        speedup=cost.matrix_speedup(geometry),
    )


def _float32_products(schedule: Schedule) -> set[DeviceOp]:
    """The ops of products on the vector unit, with the moves that pack their sums into sticks."""
    found = {op for pair in schedule.float32_products for op in pair}
    sums = {op.buffers[-1] for op in found}
    movers = (op for op in schedule.device_ops if op.geometry.compute.opfunc in MOVES)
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
            moved = opfunc in MOVES and op.buffers[0] in found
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
