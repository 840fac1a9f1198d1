"""Rewriting `main` as the host's program: buffers, copies, time loops and launches."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

from torch_mlir import ir

from ktir.dci import copy_nests
from ktir.dialect.attributes import dci_attribute
from ktir.dialect.bindings import OpError, body, create, functions, index_constant, region_of
from ktir.dialect.locations import join_locations
from ktir.dialect.schedule import Buffer, DeviceOp, Kernel, Schedule
from ktir.geometry import Walk
from ktir.passes.lower_to_loops.function import Step, build_function
from ktir.passes.lower_to_loops.nest import loop_nest
from ktir.passes.lower_to_loops.partition import partition

Motion = tuple[tuple[int, int, int], ...]
"""How a pointer moves: by the sum of `trip // below % factor * stride` over these triples."""


class HostProgram:
    def __init__(self, module: ir.Operation, schedule: Schedule) -> None:
        self.module, self.schedule = module, schedule
        self.taken = set(functions(module))
        self.serial = count()
        self.callees: dict[tuple[Step, ...], ir.Attribute] = {}
        self.pointers: dict[Buffer, ir.Value] = {}

    def build(self) -> None:
        copies: dict[str, Callable[[ir.Operation], None]] = {
            "ktir.upload": self._copy_in,
            "ktir.download": self._copy_out,
            "ktir.write_back": self._copy_back,
            "ktir.empty": lambda op: None,
        }
        steps, buffers = self.schedule.steps, self.schedule.buffers
        for op in (step for step in steps if not isinstance(step, Kernel)):
            if op.name not in copies and any(value in buffers for value in op.operands):
                raise OpError(op, "uses a device tensor on the host; download it first")
        lowered: list[ir.Operation] = []
        for step in steps:
            if isinstance(step, Kernel):
                with ir.InsertionPoint(step.ops[0].op):
                    self._kernel(step)
                lowered += [op.op for op in step.ops]
            elif step.name in copies:
                with ir.InsertionPoint(step), step.location:
                    copies[step.name](step)
                lowered.append(step)
        for op in reversed(lowered):
            op.erase()

    def _pointer(self, buffer: Buffer) -> ir.Value:
        if buffer not in self.pointers:
            attributes = {
                **buffer.memory._asdict(),
                "size": buffer.size,
                "format": buffer.layout.format.name,
                "resident": ir.UnitAttr.get() if buffer.resident else None,
            }
            op = create("ktir.buffer", [], [ir.IndexType.get()], attributes)
            self.pointers[buffer] = op.result
        return self.pointers[buffer]

    def _copy(self, op: ir.Operation, tensor: ir.Value, *kept: str) -> tuple[ir.Value, Any]:
        """The pointer and attributes of a copy."""
        buffer, attributes = self.schedule.buffers[tensor], op.attributes
        dci = dci_attribute(copy_nests(buffer.layout))
        return self._pointer(buffer), {"dci": dci} | {name: attributes.get(name) for name in kept}

    def _copy_in(self, op: ir.Operation) -> None:
        pointer, attributes = self._copy(op, op.result, "fill", "limit")
        create("ktir.copy_in", [op.operands[0], pointer], [], attributes)

    def _copy_out(self, op: ir.Operation) -> None:
        pointer, attributes = self._copy(op, op.operands[0])
        copy = create("ktir.copy_out", [pointer], [op.result.type], attributes)
        op.result.replace_all_uses_with(copy.result)

    def _copy_back(self, op: ir.Operation) -> None:
        source, *host = op.operands
        pointer, attributes = self._copy(op, source, "dim", "range")
        create("ktir.copy_back", [pointer, *host], [], attributes)

    def _kernel(self, kernel: Kernel) -> None:
        for trips, ops in kernel.blocks():
            if trips == 1:
                for run in partition(ops):
                    self._launch(run, trip=None)
                continue
            self._declare_buffers(ops)
            with ops[0].op.location:
                loop = create("scf.for", [index_constant(n) for n in (0, trips, 1)], regions=1)
                with region_of(loop, [ir.IndexType.get()]) as (trip,):
                    for run in partition(ops):
                        self._launch(run, trip)
                    create("scf.yield")

    def _declare_buffers(self, ops: Sequence[DeviceOp]) -> None:
        for op in ops:
            with op.op.location:
                for buffer in op.buffers:
                    self._pointer(buffer)

    def _launch(self, ops: Sequence[DeviceOp], trip: ir.Value | None) -> None:
        self._declare_buffers(ops)
        arguments: dict[tuple[Buffer, Motion], int] = {}
        steps = []
        for op in ops:
            operands = [
                (buffer, () if lx else _motion(walk))
                for walk, buffer, lx in zip(op.geometry.walks, op.buffers, op.in_lx, strict=True)
            ]
            numbers = tuple(arguments.setdefault(operand, len(arguments)) for operand in operands)
            steps.append(Step(loop_nest(op.geometry, op.in_lx), numbers))
        locations = [op.op.location for op in ops]
        with join_locations(locations):
            pointers = [_advance(self.pointers[buffer], by, trip) for buffer, by in arguments]
            attributes = {"callee": self._callee(tuple(steps), locations), "kernel": ops[0].kernel}
            create("ktir.launch", pointers, [], attributes)

    def _callee(self, steps: tuple[Step, ...], locations: list[ir.Location]) -> ir.Attribute:
        if steps not in self.callees:
            stem = steps[0].nest.geometry.compute.opfunc.name
            name = next(name for n in self.serial if (name := f"{stem}_{n}") not in self.taken)
            with ir.InsertionPoint(body(self.module)), locations[0]:
                build_function(name, steps, locations)
            self.callees[steps] = ir.FlatSymbolRefAttr.get(name)
        return self.callees[steps]


def _motion(walk: Walk) -> Motion:
    fold, motion, below = walk.geometry.fold, [], 1
    lanes = walk.layout.format.carrier.lanes
    for loop, factor in fold.time:
        if sticks := walk.slice_strides().get(loop):
            motion.append((below, factor, sticks * fold.split(loop) * lanes))
        below *= factor
    return tuple(motion)


def _advance(pointer: ir.Value, motion: Motion, trip: ir.Value | None) -> ir.Value:
    if not motion:
        return pointer
    expr, time = ir.AffineExpr.get_symbol(0), ir.AffineExpr.get_dim(0)
    for below, factor, stride in motion:
        expr += ir.AffineExpr.get_floor_div(time, below) % factor * stride
    attributes = {"map": ir.AffineMap.get(1, 1, [expr])}
    return create("affine.apply", [trip, pointer], [pointer.type], attributes).result
