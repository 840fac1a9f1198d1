"""One run of `main`, the host's program of copies, calls and launches."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np

from ktir.dialect.ops import (
    AssignOp,
    BufferOp,
    CopyBackOp,
    CopyInOp,
    CopyOutOp,
    ExchangeOp,
    LaunchOp,
)
from ktir.errors import Error, RangeWarning, warn
from ktir.machine.formats import Array
from ktir.sim.check import ProgramObserver
from ktir.sim.copies import copy_in, copy_out
from ktir.sim.decode import Op, Type
from ktir.sim.device import Resident, Writes
from ktir.sim.elements import DL16, element_named
from ktir.sim.faults import Fault, Unrunnable
from ktir.sim.function import CoreFunction, Launch, NewTape
from ktir.sim.host_values import LITERAL, HostValues, Where
from ktir.sim.interpreter import MAX_OPS
from ktir.sim.links import Steps
from ktir.sim.loading import Loaded
from ktir.sim.memory import Allocation
from ktir.sim.pointers import Pointer
from ktir.sim.replay import Replay, Replays
from ktir.support.changes import Changes

LaunchHook = Callable[[str, list[Any]], None]
"""Is shown the name of a function and the pointers that it is about to be launched with."""


@dataclass
class Run:
    """One pass through `main`, with the values that its ops have made so far."""

    loaded: Loaded
    functions: dict[str, CoreFunction]
    host: HostValues
    new_tape: NewTape
    observer: ProgramObserver | None
    writes: Writes
    before_launch: LaunchHook | None = None
    replays: Replays | None = None
    """None if somebody is to see each launch."""
    hot_tape: NewTape | None = None
    recording: Replay | None = None
    values: dict[int, Any] = field(default_factory=lambda: defaultdict(_not_a_number))
    """Pointers and integers."""
    budget: int = MAX_OPS
    trip: int | None = None
    """The current trip of the innermost time loop, or None outside one."""
    copied_back: dict[Allocation, int] = field(default_factory=dict)
    """The argument whose new value a buffer still holds."""
    deferred: dict[Op, Array | None] = field(default_factory=dict)
    """The copies back that stay on the card, with their bytes if those are not yet in place."""

    def begin(self, written: Sequence[int]) -> None:
        """State that will be written to the host must be up to date there first."""
        waits = [op for op in self.loaded.homes if self.host.may_wait(op.operands[1])]
        self.deferred = dict.fromkeys(waits)
        at_once = set(written) - {op.operands[1] for op in waits}
        self.loaded.card.read_back([self.host.sources[n] for n in at_once])

    def main(self, stretches: Sequence[tuple[str, list[Op]]], results: Sequence[int]) -> Steps:
        for kind, ops in stretches:
            if kind == "exchange":
                for op in ops:
                    self.receive(op, (yield self.send(op)))
            elif kind == "device" and self.replays:
                self.stretch(ops, self.replays)
            else:
                self.block(ops)
        for complaint in self.observer.ranges.complaints() if self.observer else ():
            warn(complaint, RangeWarning)
        return [self.host.result(value) for value in results]

    def stretch(self, ops: list[Op], replays: Replays) -> None:
        """Runs ops in which the host has no part, by their replay if there is one."""
        if replay := replays.made.get(ops[0]):
            for buffer in self.copied_back.keys() & replay.written if self.copied_back else ():
                del self.copied_back[buffer]
            replay.play()
            return
        self.recording = replay = Replay(replays.room) if replays.room else None
        self.block(ops)
        self.recording = None
        if replay and replay.room >= 0:
            replays.values |= {value: self.values[value] for op in ops for value in op.results}
            replays.made[ops[0]], replays.room = replay, replay.room

    def commit(self, changes: Changes) -> None:
        self.host.commit(changes)
        card, derivations = self.loaded.card, self.host.derivations
        # The device's copy is as new as the host's, so this program need not upload it again.
        for buffer, argument in self.copied_back.items():
            if type(buffer) is Resident and buffer.stamp is None and argument in derivations:
                tensor = self.host.arguments[argument]
                changes.add(card.note_copy, tensor, buffer, derivations[argument].recipe)
        for op, moved in self.deferred.items():
            home, argument = self.loaded.homes[op], op.operands[1]
            if moved is not None:
                changes.add(home.take, moved)
            source, recipe = self.host.sources[argument], derivations[argument].recipe
            changes.add(card.defer, source, home, op.attributes["dci"], op.operand_types[1], recipe)
            if self.writes is Writes.MIRRORED:
                changes.add(card.mirror, source)

    def block(self, ops: Iterable[Op]) -> None:
        for op in ops:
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
            self.block(body.ops)
        self.trip = outer

    def buffer(self, op: Op) -> None:
        self.values[op.results[0]] = self.loaded.pointers[op.results[0]]

    def _prepared(self, op: Op) -> tuple[list[Pointer[Allocation]], Launch]:
        function = self.functions[op.attributes["callee"]]
        pointers = [self.values[n] for n in op.operands if type(self.values[n]) is Pointer]
        if not len(pointers) == len(op.operands) == len(function.op.blocks[0].arguments):
            raise Unrunnable("needs a pointer into a buffer for each argument of its callee", op)
        prepared = pointers, function.prepared(pointers)
        if self.trip is None:
            self.loaded.launches[op] = prepared
        return prepared

    def launch(self, op: Op) -> None:
        pointers, launch = self.loaded.launches.get(op) or self._prepared(op)
        callee, new_tape = op.attributes["callee"], self.new_tape
        if self.before_launch:
            self.before_launch(callee, pointers)
        if self.replays and self.replays.runs == 1:
            self.replays.launches[callee] += 1
        elif self.replays and self.hot_tape and callee in self.replays.hot:
            new_tape = self.hot_tape
        if self.observer:
            self.observer.launch(op, self.trip)
        # State is marked beforehand, since there is no telling how far an interrupted launch got.
        state = self.loaded.updated.intersection(pointer.base for pointer in pointers)
        for buffer in state:
            if type(buffer) is Resident:
                buffer.stamp = None
        try:
            trace = launch(new_tape, no_buffer)
        except BaseException:
            for pointer in pointers if self.writes is Writes.HOST else ():
                self.overwrite(pointer.base)
            raise
        for binding in trace.bindings:
            if binding.written:
                self.overwrite(binding.buffer)
        if self.recording:
            self.recording.add(op, trace, state)

    def overwrite(self, buffer: Allocation) -> None:
        self.copied_back.pop(buffer, None)
        if type(buffer) is Resident:
            buffer.stamp = None

    def copy_in(self, op: Op) -> None:
        source, buffer = op.operands[0], self.values[op.operands[1]].base
        stamp = self.host.stamp(source) if type(buffer) is Resident else None
        if stamp is None or buffer.stamp != stamp:
            array = self.host.array(source)
            if (limit := op.attributes.get("limit")) is not None:
                check_indices(op, array, limit)
            self.overwrite(buffer)
            self.loaded.card.upload(array, buffer, op.attributes["dci"], op.attributes.get("fill"))
            if stamp is not None:
                buffer.stamp = stamp
        if self.observer and buffer.element is DL16 and (array := self.host.array(source)).ndim:
            self.observer.ranges.rounded((op, None), array)
        self.host.uploaded(op)
        if self.observer:
            self.observer.copy_in(buffer, op.attributes["dci"], "fill" in op.attributes)

    def copy_out(self, op: Op) -> None:
        self.host.define(op.results[0], self.download(op, op.types[0]))

    def download(self, op: Op, type: Type) -> Array:
        buffer = self.values[op.operands[0]].base
        array = self.loaded.card.download(buffer, op.attributes["dci"], type)
        if self.observer:
            self.observer.copy_out(buffer, op.attributes["dci"], array.size)
        return array

    def send(self, op: Op) -> Array:
        buffer, dci, count = self.values[op.operands[0]].base, *_fields(op, "dci", "elements")
        with _blamed_on(op):
            if self.observer:
                self.observer.copy_out(buffer, dci, count)
            return copy_out(buffer, dci, (count,), element_named("f32"))

    def receive(self, op: Op, sent: Sequence[Array]) -> None:
        kind, cards, dci, fill = _fields(op, "collective", "cards", "result_dci", "fill")
        if len(sent) != cards:
            raise Unrunnable(f"needs {cards} cards, but runs on {len(sent)}", op)
        self.overwrite(buffer := self.values[op.operands[1]].base)
        with _blamed_on(op):
            copy_in(np.sum(sent, 0) if kind == "all_reduce" else np.stack(sent), buffer, dci, fill)
            if self.observer:
                self.observer.copy_in(buffer, dci, fill is not None)

    def assign(self, op: Op) -> None:
        self.host.write(op.operands[1], (...,), self.host.array(op.operands[0]).copy())

    def copy_back(self, op: Op) -> None:
        pointer, argument, *listed = op.operands
        buffer, type = self.values[pointer].base, op.operand_types[1]
        where: Where = (...,)
        if (dim := op.attributes.get("dim")) is not None:
            rows = self.host.array(*listed) if listed else np.arange(*op.attributes["range"])
            check_indices(op, rows, (type.shape or ())[dim])
            where = (*[slice(None)] * dim, rows.ravel())
        if op in self.deferred:
            if self.observer:
                self.observer.copy_out(buffer, op.attributes["dci"], prod(type.shape or ()))
            # The two have one layout, so on a real card they would just exchange addresses.
            self.deferred[op] = None if buffer is self.loaded.homes[op] else buffer.bytes.copy()
            return
        self.host.write(argument, where, self.download(op, type)[where])
        self.copied_back = {b: a for b, a in self.copied_back.items() if a != argument}
        self.copied_back[buffer] = argument


def kind_of(op: Op) -> str:
    """Tells whether an op needs the other cards, the host, or the device alone."""
    if op.name == ExchangeOp.OPERATION_NAME:
        return "exchange"
    return "device" if all(each.name in _WITHOUT_HOST for each in (op, *op.walk())) else "host"


@contextmanager
def _blamed_on(op: Op) -> Iterator[None]:
    try:
        yield
    except Fault as fault:
        raise fault.explain(op) from None


def _fields(op: Op, *names: str) -> list[Any]:
    return [op.attributes.get(name) for name in names]


def check_indices(op: Op, indices: Array, limit: int) -> None:
    if indices.size and (indices.min() < 0 or indices.max() >= limit):
        wrong = indices[(indices < 0) | (indices >= limit)].flat[0]
        raise Error(f"{op.source}: index {wrong} is out of range for a dim of size {limit}")


def _not_a_number() -> None:
    raise Error("@main uses a result of the host where a pointer or a constant belongs")


def no_buffer(is_lx: bool) -> Allocation:
    raise Fault("views an address that is outside every buffer, since it comes from no pointer")


_RULES: dict[str, Callable[[Run, Op], None]] = {
    "arith.constant": Run.constant,
    "affine.apply": Run.apply,
    "scf.for": Run.loop,
    LITERAL: lambda run, op: None,
    "func.call": lambda run, op: run.host.call(op),
    BufferOp.OPERATION_NAME: Run.buffer,
    LaunchOp.OPERATION_NAME: Run.launch,
    CopyInOp.OPERATION_NAME: Run.copy_in,
    CopyOutOp.OPERATION_NAME: Run.copy_out,
    CopyBackOp.OPERATION_NAME: Run.copy_back,
    AssignOp.OPERATION_NAME: Run.assign,
}
_WITHOUT_HOST = {"arith.constant", "affine.apply", "scf.for"}
_WITHOUT_HOST |= {BufferOp.OPERATION_NAME, LaunchOp.OPERATION_NAME}
