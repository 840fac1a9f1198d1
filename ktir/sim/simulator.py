"""Running `main`, the host's program of copies, calls and launches."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from torch_mlir import ir

from ktir.dialect.bindings import attribute_of, functions
from ktir.dialect.module import main_of, options_of, stage_of, target_of
from ktir.dialect.ops import AssignOp, BufferOp, CopyBackOp, CopyInOp, CopyOutOp, LaunchOp
from ktir.errors import Error, RangeWarning, warn
from ktir.machine.formats import Array
from ktir.sim.check import CheckedTape, ProgramObserver
from ktir.sim.copies import copy_in, copy_out
from ktir.sim.decode import Block, Op, Type, decode_function
from ktir.sim.device import Card
from ktir.sim.elements import DL16
from ktir.sim.faults import Fault, Unrunnable
from ktir.sim.function import CoreFunction, NewTape
from ktir.sim.host_values import HostValues
from ktir.sim.interpreter import MAX_OPS
from ktir.sim.memory import Allocation, Workspace
from ktir.sim.pointers import Pointer
from ktir.sim.tape import Tape
from ktir.support.host import HostCall, HostTensor

LaunchHook = Callable[[str, list[Any]], None]
"""Is shown the name of a function and the pointers that it is about to be launched with."""


class Simulator:
    """A module at the `loops` stage, and the device's memory. Build it inside `mlir_context()`."""

    def __init__(self, module: ir.Operation, host_call: HostCall) -> None:
        module = module.operation
        if (stage := stage_of(module)) != "loops":
            raise Error(f"the simulator runs the loops stage, but this module is at {stage}")
        self._main, known = decode_function(main_of(module)), functions(module)
        ops = list(self._main.walk())
        launched = {op.attributes["callee"] for op in ops if op.name == LaunchOp.OPERATION_NAME}
        defined = {name for name, function in known.items() if len(function.regions[0].blocks)}
        if missing := launched - defined:
            raise Error(f"@main launches @{min(missing)}, which has no body")
        self._target = target_of(module)
        decoded = {name: decode_function(known[name]) for name in launched}
        self._functions = {
            name: CoreFunction(op, decoded, self._target.cores) for name, op in decoded.items()
        }
        kinds = {name: attribute_of(function, "ktir.kind") for name, function in known.items()}
        resident = {op.results[0] for op in ops if "resident" in op.attributes and op.results}
        self._host = HostValues(self._main, kinds, resident, host_call)
        targets = {
            op.operands[1]
            for op in ops
            if op.name in (CopyBackOp.OPERATION_NAME, AssignOp.OPERATION_NAME)
        }
        self.written = [n for n, x in enumerate(self._main.blocks[0].arguments) if x in targets]
        """The positions of the arguments that a run changes."""
        self._device: Card | None = None
        chose_dl16 = options_of(module).numerics == "dl16"
        self._observer, workspace = ProgramObserver(self._target, chose_dl16), Workspace()
        self._plain_tape = partial(Tape, workspace)
        self._checked_tape = partial(CheckedTape, self._observer, workspace)
        self._lock = threading.Lock()

    def run(
        self,
        arguments: Sequence[HostTensor],
        check: bool = False,
        before_launch: LaunchHook | None = None,
        accept: Callable[[list[Array]], None] = lambda results: None,
    ) -> list[Array]:
        """Takes all of `main`'s arguments in order. With `check`, a fault raises `CheckError`.

        No argument is written until the run has ended and `accept` has seen its results.
        """
        with self._lock, np.errstate(all="ignore"):
            try:
                self._host.begin(arguments)
                self._device = self._device or Card(self._main, self._target)
                self._observer.begin()
                tape = self._checked_tape if check else self._plain_tape
                observer = self._observer if check else None
                run = _Run(self._device, self._functions, self._host, tape, observer, before_launch)
                results = run.main(self._main.blocks[0])
                accept(results)
                run.commit()
                return results
            except MemoryError:
                raise Error("this machine has too little memory to simulate the program") from None
            finally:
                self._host.end()


@dataclass
class _Run:
    device: Card
    functions: dict[str, CoreFunction]
    host: HostValues
    new_tape: NewTape
    observer: ProgramObserver | None
    before_launch: LaunchHook | None
    values: dict[int, Any] = field(default_factory=lambda: defaultdict(_not_a_number))
    """Pointers and integers."""
    budget: int = MAX_OPS
    trip: int | None = None
    """That of the innermost time loop that is open."""
    copied_back: dict[Allocation, int] = field(default_factory=dict)
    """The argument whose new value a buffer still holds."""

    def main(self, body: Block) -> list[Array]:
        self.block(body)
        for complaint in self.observer.ranges.complaints() if self.observer else ():
            warn(complaint, RangeWarning)
        return [self.host.result(value) for value in body.yielded]

    def commit(self) -> None:
        self.host.commit()
        # The device's copy is as new as the host's, so this program need not upload it again.
        for buffer, argument in self.copied_back.items():
            if (stamp := self.host.stamp(argument)) is not None and buffer in self.device.resident:
                self.device.uploads[buffer] = (argument, stamp)

    def block(self, block: Block) -> None:
        for op in block.ops:
            if (rule := _RULES.get(op.name)) is None:
                raise Unrunnable("cannot be simulated in @main", op)
            try:
                rule(self, op)
            except Fault as fault:
                raise fault.explain(op) from None

    def constant(self, op: Op) -> None:
        self.values[op.results[0]] = op.attributes["value"]

    def apply(self, op: Op) -> None:
        (self.values[op.results[0]],) = op.attributes["map"]([self.values[n] for n in op.operands])

    def loop(self, op: Op) -> None:
        bounds, (body,) = [self.values[n] for n in op.operands], op.blocks
        if len(bounds) != 3 or any(type(bound) is not int for bound in bounds) or bounds[2] < 1:
            raise Unrunnable("needs constant bounds, a positive step and no carried values", op)
        self.budget -= max(bounds[1] - bounds[0], 0) // bounds[2]
        if self.budget < 0:
            raise Unrunnable(f"would take more than {MAX_OPS} trips", op)
        outer = self.trip
        for trip in range(*bounds):
            self.values[body.arguments[0]] = self.trip = trip
            self.block(body)
        self.trip = outer

    def buffer(self, op: Op) -> None:
        self.values[op.results[0]] = self.device.pointers[op]

    def launch(self, op: Op) -> None:
        function = self.functions[op.attributes["callee"]]
        pointers = [self.values[n] for n in op.operands if type(self.values[n]) is Pointer]
        if not len(pointers) == len(op.operands) == len(function.op.blocks[0].arguments):
            raise Unrunnable("needs a pointer into a buffer for each argument of its callee", op)
        if self.before_launch:
            self.before_launch(op.attributes["callee"], pointers)
        if self.observer:
            self.observer.launch(op, self.trip)
        try:
            trace = function.launch(pointers, self.new_tape, _no_buffer)
        except BaseException:
            self.device.uploads.clear()  # there is no telling what it wrote
            raise
        for binding in trace.bindings:
            if binding.written:
                self.device.uploads.pop(binding.buffer, None)
                self.copied_back.pop(binding.buffer, None)

    def copy_in(self, op: Op) -> None:
        source, buffer = op.operands[0], self.values[op.operands[1]].base
        stamp = self.host.stamp(source) if buffer in self.device.resident else None
        if stamp is None or self.device.uploads.get(buffer) != (source, stamp):
            array = self.host.array(source)
            if (limit := op.attributes.get("limit")) is not None:
                _check_indices(op, array, limit)
            self.device.uploads.pop(buffer, None)
            self.copied_back.pop(buffer, None)
            copy_in(array, buffer, op.attributes["dci"], op.attributes.get("fill"))
            if stamp is not None:
                self.device.uploads[buffer] = (source, stamp)
        if self.observer and buffer.element is DL16 and (array := self.host.array(source)).ndim:
            self.observer.ranges.rounded((op, None), array)
        self.host.uploaded(op)
        if self.observer:
            self.observer.copy_in(buffer, op.attributes["dci"], "fill" in op.attributes)

    def copy_out(self, op: Op) -> None:
        self.host.define(op.results[0], self.download(op, op.types[0]))

    def download(self, op: Op, type: Type) -> Array:
        buffer, shape = self.values[op.operands[0]].base, type.shape or ()
        array = copy_out(buffer, op.attributes["dci"], shape, type.element)
        if self.observer:
            self.observer.copy_out(buffer, op.attributes["dci"], array.size)
        return array

    def assign(self, op: Op) -> None:
        self.host.write(op.operands[1], (...,), self.host.array(op.operands[0]))

    def copy_back(self, op: Op) -> None:
        pointer, argument, *listed = op.operands
        buffer, type = self.values[pointer].base, op.operand_types[1]
        where: tuple[Any, ...] = (...,)
        if (dim := op.attributes.get("dim")) is not None:
            rows = self.host.array(*listed) if listed else np.arange(*op.attributes["range"])
            _check_indices(op, rows, (type.shape or ())[dim])
            where = (*[slice(None)] * dim, rows.ravel())
        self.host.write(argument, where, self.download(op, type)[where])
        self.copied_back = {b: a for b, a in self.copied_back.items() if a != argument}
        self.copied_back[buffer] = argument


def _check_indices(op: Op, indices: Array, limit: int) -> None:
    if indices.size and (indices.min() < 0 or indices.max() >= limit):
        wrong = indices[(indices < 0) | (indices >= limit)].flat[0]
        raise Error(f"{op.source}: index {wrong} is out of range for a dim of size {limit}")


def _not_a_number() -> None:
    raise Error("@main uses a result of the host where a pointer or a constant belongs")


def _no_buffer(is_lx: bool) -> Allocation:
    raise Fault("views an address that is outside every buffer, since it comes from no pointer")


_RULES: dict[str, Callable[[_Run, Op], None]] = {
    "arith.constant": _Run.constant,
    "affine.apply": _Run.apply,
    "scf.for": _Run.loop,
    "torch.vtensor.literal": lambda run, op: run.host.define(op.results[0], op.attributes["value"]),
    "func.call": lambda run, op: run.host.call(op),
    BufferOp.OPERATION_NAME: _Run.buffer,
    LaunchOp.OPERATION_NAME: _Run.launch,
    CopyInOp.OPERATION_NAME: _Run.copy_in,
    CopyOutOp.OPERATION_NAME: _Run.copy_out,
    CopyBackOp.OPERATION_NAME: _Run.copy_back,
    AssignOp.OPERATION_NAME: _Run.assign,
}
