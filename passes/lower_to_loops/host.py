"""Rewriting `main` and its layers as buffers, copies, time loops and launches."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import count, groupby
from typing import Any

from torch_mlir import ir

from ktir.dialect.attributes import dci_attribute
from ktir.dialect.bindings import (
    body,
    create,
    foreign_attributes,
    functions,
    index_constant,
    region_of,
)
from ktir.dialect.host_program import Copy, CopyBack, CopyIn, CopyOut, host_program
from ktir.dialect.layers import build_call, refresh_type
from ktir.dialect.locations import join_locations
from ktir.dialect.module import options_of
from ktir.dialect.ops import BufferOp, CopyBackOp, CopyInOp, CopyOutOp, ExchangeOp, LaunchOp
from ktir.dialect.schedule import (
    Buffer,
    DeviceOp,
    Exchange,
    Group,
    Kernel,
    LayerCall,
    Schedule,
    TimeLoop,
)
from ktir.machine.dci import copy_nests
from ktir.machine.geometry import Walk
from ktir.passes.lower_to_loops.function import BoundNest, build_function
from ktir.passes.lower_to_loops.nest import LoopNest, loop_nest
from ktir.passes.lower_to_loops.partition import partition
from ktir.passes.lower_to_loops.products import product_nest

Motion = tuple[tuple[int, int, int, int], ...]
"""How a pointer moves: by the sum of `trip[depth] // below % factor * stride` over these."""
Operand = tuple[Buffer, Motion]


class HostLowering:
    def __init__(self, module: ir.Operation, schedule: Schedule) -> None:
        self.module, self.schedule = module, schedule
        self.taken = set(functions(module))
        self.serial = count()
        self.uses = Counter(buffer for op in schedule.device_ops for buffer in op.buffers)
        self.callees: dict[tuple[BoundNest, ...], ir.Attribute] = {}
        self.pointers: dict[Buffer, ir.Value] = {}
        self.kernel_notes: dict[str, ir.Attribute] = {}

    def build(self) -> None:
        for layer in self.schedule.layers:
            self._layer(layer)
        self._function(self.schedule)

    def _layer(self, layer: Schedule) -> None:
        """Rewrites a layer to take a pointer for each argument, and to return nothing.

        Its results are in buffers that the caller passes, as `ktir-hoist-copies` has arranged.
        """
        block, count = body(layer.function), len(layer.parameters)
        for buffer in layer.parameters:
            self.pointers[buffer] = block.add_argument(ir.IndexType.get(), layer.function.location)
        end = block.operations[-1]
        with ir.InsertionPoint(end), end.location:
            create("func.return")
        self._function(layer, dropped=[end.operation])
        for _ in range(count):
            block.erase_argument(0)
        refresh_type(layer.function)

    def _function(self, schedule: Schedule, dropped: Sequence[ir.Operation] = ()) -> None:
        kept = set()
        for step in list(host_program(schedule)):
            if isinstance(step, Kernel):
                self.kernel_notes = foreign_attributes(step.op)
                with ir.InsertionPoint(step.op):
                    self._group(step, trips=())
            elif isinstance(step, CopyIn | CopyOut | CopyBack):
                with ir.InsertionPoint(step.copy.op), step.copy.op.location:
                    self._copy(step, step.copy)
            elif isinstance(step, Exchange):
                with ir.InsertionPoint(step.op), step.op.location:
                    self._exchange(step)
            elif isinstance(step, LayerCall):
                with ir.InsertionPoint(step.op), step.op.location:
                    build_call(step.layer.function, [*map(self._pointer, step.buffers)])
            elif step not in dropped:
                kept.add(step)
        for each in reversed(schedule.steps):
            if (op := each if isinstance(each, ir.Operation) else each.op) not in kept:
                op.erase()

    def _pointer(self, buffer: Buffer) -> ir.Value:
        if buffer not in self.pointers:
            attributes = {
                **buffer.memory._asdict(),
                "size": buffer.size,
                "format": buffer.layout.format.name,
                "resident": ir.UnitAttr.get() if buffer.resident else None,
            }
            self.pointers[buffer] = create(BufferOp, [], [ir.IndexType.get()], attributes).result
        return self.pointers[buffer]

    def _copy(self, step: CopyIn | CopyOut | CopyBack, copy: Copy) -> None:
        pointer = self._pointer(copy.buffer)
        fields: dict[str, object] = {
            "dci": dci_attribute(copy.nests),
            **foreign_attributes(copy.op),
        }
        match step:
            case CopyIn(_, fill, limit):
                host = copy.op.operands[0]  # as it is now: a download may have been lowered since
                create(CopyInOp, [host, pointer], [], fields | {"fill": fill, "limit": limit})
            case CopyOut():
                made = create(CopyOutOp, [pointer], [copy.host.type], fields)
                copy.host.replace_all_uses_with(made.result)
            case CopyBack(_, dim, _, part):
                operands = [pointer, *copy.op.operands[1:]]
                create(CopyBackOp, operands, [], fields | {"dim": dim, "range": part})

    def _exchange(self, step: Exchange) -> None:
        fields = {
            "collective": step.collective,
            "elements": step.elements,
            "cards": options_of(self.module).cards,
            "dci": dci_attribute(copy_nests(step.source.layout)),
            "result_dci": dci_attribute(copy_nests(step.result.layout)),
            "fill": step.fill,
        }
        pointers = [self._pointer(step.source), self._pointer(step.result)]
        create(ExchangeOp, pointers, [], fields | foreign_attributes(step.op))

    def _group(self, group: Group, trips: tuple[ir.Value, ...]) -> None:
        """Lowers a kernel's or a time loop's body. `trips` has the counter of each open loop."""
        for _, run in groupby(group.body, type):
            steps: list[Any] = list(run)
            if isinstance(steps[0], DeviceOp):
                for ops in partition(steps):
                    self._launch(ops, trips)
            else:
                for loop in steps:
                    self._loop(loop, trips)

    def _loop(self, loop: TimeLoop, trips: tuple[ir.Value, ...]) -> None:
        self._declare_buffers(loop.ops)
        with loop.op.location:
            bounds = [index_constant(n) for n in (0, loop.trips, 1)]
            op = create("scf.for", bounds, [], foreign_attributes(loop.op), regions=1)
            with region_of(op, [ir.IndexType.get()]) as (trip,):
                self._group(loop, (*trips, trip))
                create("scf.yield")

    def _declare_buffers(self, ops: Sequence[DeviceOp]) -> None:
        for op in ops:
            with op.op.location:
                for buffer in op.buffers:
                    self._pointer(buffer)

    def _nests(self, ops: Sequence[DeviceOp]) -> Iterator[tuple[DeviceOp, LoopNest, list[Operand]]]:
        """Yields each op with its nest and operands. A product's two ops yield only the second."""
        pending = list(reversed(ops))
        while pending:
            op = pending.pop()
            is_private = pending and self.uses[op.buffers[-1]] == 2
            if is_private and (nest := product_nest(op, pending[-1])):
                total = pending.pop()
                yield total, nest, [*_operands(op)[:-1], _operands(total)[-1]]
            else:
                yield op, loop_nest(op.geometry, op.in_lx), _operands(op)

    def _launch(self, ops: Sequence[DeviceOp], trips: tuple[ir.Value, ...]) -> None:
        self._declare_buffers(ops)
        arguments: dict[Operand, int] = {}
        steps, locations, notes = [], [], dict(self.kernel_notes)
        for op, nest, operands in self._nests(ops):
            numbers = tuple(arguments.setdefault(operand, len(arguments)) for operand in operands)
            steps.append(BoundNest(nest, numbers))
            locations.append(op.op.location)
        for op in ops:
            notes |= foreign_attributes(op.op)
        with join_locations(locations):
            pointers = [_advance(self.pointers[buffer], by, trips) for buffer, by in arguments]
            attributes = {"callee": self._callee(tuple(steps), locations), "kernel": ops[0].kernel}
            create(LaunchOp, pointers, [], attributes | notes)

    def _callee(self, steps: tuple[BoundNest, ...], locations: list[ir.Location]) -> ir.Attribute:
        if steps not in self.callees:
            stem = steps[0].nest.geometry.compute.opfunc.name
            name = next(name for n in self.serial if (name := f"{stem}_{n}") not in self.taken)
            with ir.InsertionPoint(body(self.module)), locations[0]:
                build_function(name, steps, locations)
            self.callees[steps] = ir.FlatSymbolRefAttr.get(name)
        return self.callees[steps]


def _operands(op: DeviceOp) -> list[Operand]:
    return [
        (buffer, () if buffer.memory.in_lx else _motion(walk, op.trips))
        for walk, buffer in zip(op.geometry.walks, op.buffers, strict=True)
    ]


def _motion(walk: Walk, trips: tuple[int, ...]) -> Motion:
    fold, lanes, below = walk.geometry.fold, walk.layout.format.carrier.lanes, 1
    motion = [(depth, 1, trips[depth], sticks * lanes) for depth, sticks in walk.advances.items()]
    for loop, factor in fold.time:
        if sticks := walk.slice_strides().get(loop):
            motion.append((len(trips) - 1, below, factor, sticks * fold.split(loop) * lanes))
        below *= factor
    return tuple(motion)


def _advance(pointer: ir.Value, motion: Motion, trips: tuple[ir.Value, ...]) -> ir.Value:
    if not motion:
        return pointer
    # A pointer stays inside its buffer, so one that moves back starts that far on.
    retreat = sum(-min(stride, 0) * (factor - 1) for _, _, factor, stride in motion)
    expr = ir.AffineExpr.get_symbol(0) + retreat
    for depth, below, factor, stride in motion:
        expr += ir.AffineExpr.get_floor_div(ir.AffineExpr.get_dim(depth), below) % factor * stride
    attributes = {"map": ir.AffineMap.get(len(trips), 1, [expr])}
    return create("affine.apply", [*trips, pointer], [pointer.type], attributes).result
