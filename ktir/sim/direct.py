"""Runs of a plan on tensors that are on the card already, with `main` as a list of steps."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from math import prod
from weakref import finalize, ref

import numpy as np

from ktir.dialect.ops import BufferOp, CopyInOp, CopyOutOp, LaunchOp
from ktir.errors import Error
from ktir.machine.formats import Array
from ktir.sim.decode import Op
from ktir.sim.device import Card, Resident
from ktir.sim.elements import NIBBLES
from ktir.sim.faults import Fault
from ktir.sim.function import CoreFunction, Launch, NewTape
from ktir.sim.loading import Loaded
from ktir.sim.memory import Allocation, Memory, Workspace
from ktir.sim.pointers import Pointer
from ktir.sim.ports import Block, Operand, Result, Tiling, Value
from ktir.sim.replay import HOT, MOST_STEPS, Replay
from ktir.sim.run import check_indices, no_buffer
from ktir.sim.simulator import Simulator
from ktir.sim.steps import Action
from ktir.sim.tape import Tape
from ktir.sim.transfer import transfer
from ktir.support.host import HostCall

Located = tuple[Block, int]
"""A block, and the byte at which a view of it starts."""

_MOST_LAUNCHES = 1 << 12


class NotDirect(Error):
    """The plan needs `Simulator.run`, as one that writes to its arguments does."""


class _Stretch:
    """Consecutive launches. They get a replay for each placement of the buffers that may move."""

    def __init__(self, new_tape: NewTape) -> None:
        self.homes, self.written = dict[Allocation, Memory](), set[Allocation]()
        self.moving: list[Allocation] | None = None
        """None until the first run has ended."""
        self._plain_tape = self._hot_tape = new_tape
        self._launches: list[tuple[Op, CoreFunction, Launch]] = []
        self._replays: dict[tuple[int, ...], Replay] = {}

    def add(self, op: Op, function: CoreFunction, pointers: list[Pointer[Allocation]]) -> None:
        function.trace_ahead(pointers, self._plain_tape, no_buffer)
        self.homes.update((pointer.base, pointer.base.memory) for pointer in pointers)
        self._launches.append((op, function, function.prepared(pointers)))

    def heat(self, hot_tape: NewTape) -> None:
        self._hot_tape = hot_tape
        self._replays.clear()

    def __call__(self) -> None:
        placement = tuple([id(buffer.memory) for buffer in self.moving or ()])
        if replay := self._replays.get(placement):
            replay.play()
            return
        replay = Replay(-1 if self.moving is None else MOST_STEPS)
        for op, function, launch in self._launches:
            try:
                trace = launch(
                    self._hot_tape if function.has_small_ops else self._plain_tape, no_buffer
                )
            except Fault as fault:
                raise fault.explain(op) from None
            replay.add(op, trace, ())
            self.written.update(binding.buffer for binding in trace.bindings if binding.written)
        if replay.room >= 0:
            self._replays[placement] = replay
            for buffer in self.moving or ():
                if buffer.memory is not self.homes[buffer]:
                    finalize(buffer.memory, _forget, ref(self), placement)


def _forget(stretch: "ref[_Stretch]", placement: tuple[int, ...]) -> None:
    if alive := stretch():
        alive._replays.pop(placement, None)


class Direct:
    """It makes the launches and the copies that `Simulator.run` would, with all else worked out.

    Plans that share a card or a workspace must take turns.
    """

    def __init__(
        self,
        simulator: Simulator,
        host_call: HostCall,
        constants: Mapping[int, Array],
        card: Card,
        workspace: Workspace,
    ) -> None:
        """`constants` are the arguments that never change, by position."""
        (body,) = simulator.main.blocks
        self._functions, self._host_call = simulator.functions, host_call
        self._loaded = Loaded(card, simulator.main, simulator.target, lambda _: None, defers=True)
        self._new_tape, self._runs = partial(Tape, workspace), 0
        self._stretches: list[_Stretch] = []
        self._values = {n: Value(type) for n, type in zip(body.arguments, body.types, strict=True)}
        self._launches = 0
        self._numbers: dict[int, int] = {}
        self._pointers = dict(self._loaded.pointers)
        self._steps: list[Action] = []
        self._tilings: dict[int, Tiling] = {}
        self._constants = {body.arguments[position] for position in constants}
        self._once: list[Tiling] = []
        """The uploads of constants to resident buffers, which last unless a launch writes there."""
        self._users: defaultdict[int, list[Op]] = defaultdict(list)
        for op in simulator.main.walk():
            for value in op.operands:
                self._users[value].append(op)
        for position, array in constants.items():
            self._values[body.arguments[position]].hold(array)
        given = [value for n, value in enumerate(body.arguments) if n not in constants]
        self._in_place = _written_last(body.ops, body.yielded)
        self._record(body.ops)
        self.arguments = [self._values[n] for n in given]
        self.tilings = [self._tilings.get(n) for n in given]
        """For each argument that is only laid out for launches to read."""
        self.results = list(map(self._result, body.yielded))
        self._may_keep: bool | None = None
        """Whether the launches leave those buffers alone, which the first run shows."""

    def __call__(
        self,
        operands: Sequence[Operand],
        sources: Sequence[Located],
        results: Sequence[Result],
        targets: Sequence[Located],
    ) -> None:
        """A result may lie where an operand does. If this raises, no result has been written."""
        may_keep, self._runs = bool(self._may_keep), self._runs + 1
        if self._runs == HOT:
            hot_tape = partial(self._new_tape, is_hot=True)
            for stretch in self._stretches:
                stretch.heat(hot_tape)
        try:
            for operand, (block, offset) in zip(operands, sources, strict=True):
                operand.open(block, offset, may_keep)
            for result, (block, offset) in zip(results, targets, strict=True):
                result.open(block, offset)
                block.copies.clear()
            for step in self._steps:
                step()
            if self._may_keep is None:
                self._settle()
            for result in results:
                result.flush()
        finally:
            for port in (*operands, *results):
                port.close()

    def _settle(self) -> None:
        """Draws on what the first run has shown the launches to write."""
        written = {buffer for stretch in self._stretches for buffer in stretch.written}
        moving = {each.buffer for each in self._tilings.values() if each.is_worth_keeping}
        for stretch in self._stretches:
            stretch.moving = [*moving.intersection(stretch.homes)]
        self._may_keep = written.isdisjoint(moving)
        done = [each for each in self._once if each.buffer not in written]
        self._steps = [step for step in self._steps if step not in done]

    def _record(self, ops: Iterable[Op]) -> None:
        for op in ops:
            if self._launches > _MOST_LAUNCHES:
                raise NotDirect("its loops are too long")
            match op.name:
                case BufferOp.OPERATION_NAME:
                    if self._pointers[op.results[0]].base.element is NIBBLES:
                        raise NotDirect("it packs two elements into a byte")
                case "arith.constant":
                    self._numbers[op.results[0]] = op.attributes["value"]
                case "affine.apply":
                    self._apply(op)
                case "scf.for":
                    for trip in range(*(self._numbers[n] for n in op.operands)):
                        self._numbers[op.blocks[0].arguments[0]] = trip
                        self._record(op.blocks[0].ops)
                case "torch.vtensor.literal":
                    self._define(op)[0].hold(op.attributes["value"])
                    self._constants.update(op.results)
                case "func.call":
                    given = [self._values[n] for n in op.operands]
                    name = op.attributes["callee"]
                    call = partial(self._call, name, given, self._define(op))
                    if self._constants.issuperset(op.operands):
                        call()
                        self._constants.update(op.results)
                    else:
                        self._steps.append(call)
                case LaunchOp.OPERATION_NAME:
                    self._launch(op)
                case CopyInOp.OPERATION_NAME:
                    self._copy_in(op)
                case CopyOutOp.OPERATION_NAME:
                    self._copy_out(op)
                case _:
                    raise NotDirect(f"it has a {op.name}")

    def _define(self, op: Op) -> list[Value]:
        self._values.update(zip(op.results, map(Value, op.types), strict=True))
        return [self._values[n] for n in op.results]

    def _apply(self, op: Op) -> None:
        given = [self._pointers.get(n) or self._numbers[n] for n in op.operands]
        (result,) = op.attributes["map"](given)
        known = self._pointers if self._pointers.keys() & set(op.operands) else self._numbers
        known[op.results[0]] = result

    def _call(self, name: str, given: Sequence[Value], results: Sequence[Value]) -> None:
        arrays = self._host_call(name, [value.array() for value in given])
        for value, array in zip(results, arrays, strict=True):
            value.hold(array)

    def _launch(self, op: Op) -> None:
        function = self._functions[op.attributes["callee"]]
        pointers = [self._pointers[n] for n in op.operands]
        if not self._stretches or self._steps[-1] is not self._stretches[-1]:
            self._stretches.append(_Stretch(self._new_tape))
            self._steps.append(self._stretches[-1])
        self._stretches[-1].add(op, function, pointers)
        self._launches += 1

    def _copy_in(self, op: Op) -> None:
        source, pointer = op.operands
        value, buffer = self._values[source], self._pointers[pointer].base
        tiling = Tiling(value, buffer, op.attributes["dci"], op.attributes.get("fill"))
        copies = [x for x in self._users[pointer] if x.name.startswith("ktir.copy")]
        if (limit := op.attributes.get("limit")) is not None:
            self._steps.append(lambda: check_indices(op, value.array(), limit))
        elif source in self._constants:
            if type(buffer) is Resident and copies == [op]:
                self._once.append(tiling)
        elif copies == self._users[source] == [op]:
            self._tilings[source] = tiling
        self._steps.append(tiling)

    def _copy_out(self, op: Op) -> None:
        (value,), buffer = self._define(op), self._pointers[op.operands[0]].base
        if sum(prod(nest.sizes) for nest in op.attributes["dci"]) < prod(value.shape):
            raise NotDirect("a copy leaves part of its result alone")
        if op.results[0] not in self._in_place:
            self._steps.append(value.renew)
        pairs = value.pairs(buffer, buffer.memory.origin, op.attributes["dci"])
        self._steps += [transfer(device, own) for own, device in pairs]

    def _result(self, number: int) -> Value:
        value = self._values[number]
        if number in self._in_place:
            return value
        result = Value(value.type)
        self._steps.append(lambda: np.copyto(result.array(), value.array()))
        return result


def _written_last(ops: Sequence[Op], results: Sequence[int]) -> set[int]:
    """Gives the results that can be copied straight to their tensors, as nothing is read later."""
    found = set[int]()
    for op in reversed(ops):
        if op.name == CopyOutOp.OPERATION_NAME:
            found.update(n for n in op.results if results.count(n) == 1)
        elif op.name not in (BufferOp.OPERATION_NAME, "func.return"):
            break
    return found if len(found) == len(results) else set()
