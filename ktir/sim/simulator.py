"""Running `main`, the host's program of copies, calls and launches."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from math import prod
from typing import Any

import numpy as np
from torch_mlir import ir

from ktir.dialect.bindings import body, functions, ops_in
from ktir.dialect.derivations import Derivation, derivations_of
from ktir.dialect.layers import layers_of
from ktir.dialect.module import main_of, options_of, stage_of, target_of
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
from ktir.sim.check import CheckedTape, ProgramObserver
from ktir.sim.copies import copy_in, copy_out
from ktir.sim.decode import Op, Type, decode_function
from ktir.sim.device import Card, Resident, Writes
from ktir.sim.elements import DL16, element_named
from ktir.sim.faults import Fault, Unrunnable
from ktir.sim.function import CoreFunction, Launch, NewTape
from ktir.sim.host_values import LITERAL, HostValues, Where
from ktir.sim.interpreter import MAX_OPS
from ktir.sim.layers import with_layers_inlined
from ktir.sim.links import LockStep, Steps, run_together
from ktir.sim.loading import Loaded
from ktir.sim.memory import Allocation, Workspace
from ktir.sim.native.pages import committing
from ktir.sim.pointers import Pointer
from ktir.sim.replay import Replay, Replays
from ktir.sim.tape import Tape
from ktir.support.changes import Changes
from ktir.support.host import HostCall, HostTensor

LaunchHook = Callable[[str, list[Any]], None]
"""Is shown the name of a function and the pointers that it is about to be launched with."""


class Simulator:
    """A module at the `loops` stage, ready to run. Build it inside `mlir_context()`."""

    def __init__(self, module: ir.Operation, host_call: HostCall) -> None:
        module = module.operation
        if (stage := stage_of(module)) != "loops":
            raise Error(f"the simulator runs the loops stage, but this module is at {stage}")
        main, known = decode_function(main_of(module)), functions(module)
        layers = {name: decode_function(layer) for name, layer in layers_of(module).items()}
        self.main = with_layers_inlined(main, layers)
        ops = list(self.main.walk())
        launched = {op.attributes["callee"] for op in ops if op.name == LaunchOp.OPERATION_NAME}
        defined = {name for name, function in known.items() if len(function.regions[0].blocks)}
        if missing := launched - defined:
            raise Error(f"@main launches @{min(missing)}, which has no body")
        self.target = target_of(module)
        decoded = {name: decode_function(known[name]) for name in launched}
        self.functions = {
            name: CoreFunction(op, decoded, self.target.cores) for name, op in decoded.items()
        }
        launches = (
            op for op in reversed(self.main.blocks[0].ops) if op.name == LaunchOp.OPERATION_NAME
        )
        self._untraced = list({op.attributes["callee"]: op for op in launches}.values())
        """The first launch of each function, leaving out those in loops."""
        self._host = HostValues(self.main, _derivations(module, main), host_call)
        targets = {
            op.operands[1]
            for op in ops
            if op.name in (CopyBackOp.OPERATION_NAME, AssignOp.OPERATION_NAME)
        }
        self.written = [n for n, x in enumerate(self.main.blocks[0].arguments) if x in targets]
        """The positions of the arguments that a run changes."""
        self._kept = sorted(_arguments_behind_residents(ops, self._host.derivations))
        self._heavy = _worth_hashing_ahead(self._kept, main.blocks[0].types)
        self._own, self._loaded_for = Card(shared=False), list[HostTensor]()
        self._loaded: Loaded | None = None
        chose_dl16 = options_of(module).numerics == "dl16"
        self._observer, workspace = ProgramObserver(self.target, chose_dl16), Workspace()
        self._plain_tape = partial(Tape, workspace)
        self._hot_tape = partial(Tape, workspace, is_hot=True)
        # A buffer depends on nothing, and would only cut a stretch of the host's ops in two.
        acting = (op for op in self.main.blocks[0].ops if op.name != LITERAL)
        ordered = sorted(acting, key=lambda op: op.name != BufferOp.OPERATION_NAME)
        self._stretches = [(kind, list(ops)) for kind, ops in groupby(ordered, _kind_of)]
        self._checked_tape = partial(CheckedTape, self._observer, workspace)
        self._lock = threading.Lock()

    def run(
        self,
        arguments: Sequence[HostTensor],
        check: bool = False,
        before_launch: LaunchHook | None = None,
        accept: Callable[[list[Array]], None] = lambda results: None,
        card: Card | None = None,
        changes: Changes | None = None,
        writes: Writes = Writes.HOST,
    ) -> list[Array]:
        """Takes all of `main`'s arguments in order. With `check`, a fault raises `CheckError`.

        No argument is written until the run has ended and `accept` has seen its results. Given
        `changes`, the writes wait there. Without a `card` to share, the program has one of its own.
        """
        own = Changes()
        steps = self.steps(arguments, check, before_launch, accept, card, changes or own, writes)
        results = run_together([steps], LockStep(1))
        own.apply()
        return results

    def steps(
        self,
        arguments: Sequence[HostTensor],
        check: bool,
        before_launch: LaunchHook | None,
        accept: Callable[[list[Array]], None],
        card: Card | None,
        changes: Changes,
        writes: Writes,
    ) -> Steps:
        """Runs as one of several cards, which wait for each other at collectives and at the end."""
        card = card or self._own
        with self._lock, card.lock:
            try:
                self._host.begin(arguments, card)
                self._observer.begin()
                tape = self._checked_tape if check else self._plain_tape
                observer = self._observer if check else None
                loaded = self._load(card, defers=writes is not Writes.HOST)
                run = _Run(loaded, self.functions, self._host, tape, observer, writes)
                run.before_launch = before_launch
                if not check and not before_launch:
                    run.replays, run.hot_tape = loaded.replays, self._hot_tape
                    run.replays.begin(self.functions)
                    run.values |= run.replays.values
                run.begin(self.written)
                if self._heavy:
                    self._host.hash_ahead(self._heavy)
                unfilled, loaded.unfilled = loaded.unfilled, []
                with committing(unfilled):
                    if not check:  # the checker follows each op as it is traced
                        self._trace_ahead(loaded)
                    results = yield from run.main(self._stretches, self.main.blocks[0].yielded)
                accept(results)
                yield np.empty(0)
                run.commit(changes)
                return results
            except MemoryError:
                raise Error("this machine has too little memory to simulate the program") from None
            finally:
                self._host.end()

    def _trace_ahead(self, loaded: Loaded) -> None:
        """Traces the functions before any runs, so that their kernels are compiled in one batch."""
        while self._untraced:
            op = self._untraced.pop()
            function = self.functions[op.attributes["callee"]]
            pointers = [loaded.pointers[n] for n in op.operands if n in loaded.pointers]
            if len(pointers) == len(op.operands) == len(function.op.blocks[0].arguments):
                function.trace_ahead(pointers, self._plain_tape, no_buffer)

    def _load(self, card: Card, defers: bool) -> Loaded:
        """Resident buffers are found by their host tensors, so they follow one that is replaced."""
        kept = [*self._kept, *(self.written if defers else ())] if card.shared else []
        sources = [self._host.sources[n] for n in kept]
        if self._loaded is None or sources != self._loaded_for or not self._loaded.is_on(card):
            self._loaded = Loaded(card, self.main, self.target, self._host.identify, defers)
            self._loaded_for = sources
        return self._loaded


def _derivations(module: ir.Operation, main: Op) -> dict[int, Derivation]:
    function, (block,) = main_of(module), main.blocks
    numbers = dict(zip(body(function).arguments, block.arguments, strict=True))
    for op, decoded in zip(ops_in(function), block.ops, strict=False):
        if op.name in ("func.call", "torch.vtensor.literal"):
            numbers.update(zip(op.results, decoded.results, strict=True))
    return {numbers[value]: each for value, each in derivations_of(module).items()}


def _arguments_behind_residents(ops: list[Op], derivations: Mapping[int, Derivation]) -> set[int]:
    resident = {op.results[0] for op in ops if "resident" in op.attributes and op.results}
    copies = (op for op in ops if op.name == CopyInOp.OPERATION_NAME and op.operands[1] in resident)
    values = [op.operands[0] for op in copies]
    return {n for value in values if value in derivations for n in derivations[value].arguments}


def _worth_hashing_ahead(arguments: Sequence[int], types: Sequence[Type]) -> list[int]:
    """Gives the large arguments with the largest first, if they are worth waking a thread for."""
    sizes = {n: prod(types[n].shape or ()) * types[n].element.size for n in arguments}
    large = sorted((n for n in sizes if sizes[n] >= 1 << 17), key=lambda n: -sizes[n])
    return large if sum(sizes[n] for n in large[1:]) >= 1 << 21 else []


@dataclass
class _Run:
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


def _kind_of(op: Op) -> str:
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


_RULES: dict[str, Callable[[_Run, Op], None]] = {
    "arith.constant": _Run.constant,
    "affine.apply": _Run.apply,
    "scf.for": _Run.loop,
    LITERAL: lambda run, op: None,
    "func.call": lambda run, op: run.host.call(op),
    BufferOp.OPERATION_NAME: _Run.buffer,
    LaunchOp.OPERATION_NAME: _Run.launch,
    CopyInOp.OPERATION_NAME: _Run.copy_in,
    CopyOutOp.OPERATION_NAME: _Run.copy_out,
    CopyBackOp.OPERATION_NAME: _Run.copy_back,
    AssignOp.OPERATION_NAME: _Run.assign,
}
_WITHOUT_HOST = {"arith.constant", "affine.apply", "scf.for"}
_WITHOUT_HOST |= {BufferOp.OPERATION_NAME, LaunchOp.OPERATION_NAME}
