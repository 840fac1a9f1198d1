"""The host's tensors during a run, and which of them are as they were on the last one."""

from collections.abc import Hashable, Mapping, Sequence
from types import EllipsisType

import numpy as np

from ktir.dialect.derivations import Derivation
from ktir.dialect.ops import CopyInOp
from ktir.errors import Error
from ktir.machine.formats import Array
from ktir.sim.decode import Op, Type
from ktir.sim.device import Card
from ktir.sim.native.threads import for_each
from ktir.support.changes import Changes
from ktir.support.host import HostCall, HostTensor

LITERAL = "torch.vtensor.literal"

Stamp = tuple[object, ...]
"""A value's recipe, and then the source and the version of each argument that it depends on."""

Where = tuple[slice | EllipsisType | Array, ...]
"""The part of an array that a write goes to."""


class HostValues:
    """A load-time call runs only when a result is needed and its arguments have changed.

    Results that only feed resident buffers are dropped once uploaded. The others are kept.
    """

    _card: Card

    def __init__(self, main: Op, derivations: Mapping[int, Derivation], host_call: HostCall):
        self._body, self._host_call, self.derivations = main.blocks[0], host_call, derivations
        resident = {
            op.results[0] for op in main.walk() if "resident" in op.attributes and op.results
        }
        if any(type.shape is None for type in self._body.types):
            raise Error("the arguments of @main must be host tensors")
        self._loads: dict[int, Op] = {}
        self._last_upload: dict[int, Op] = {}
        self._worth_keeping = set(self._body.yielded)
        for op in main.walk():
            if op.results and op.results[0] in derivations:
                self._loads |= dict.fromkeys(op.results if op.name == "func.call" else (), op)
            elif op.name == CopyInOp.OPERATION_NAME and op.operands[1] in resident:
                self._last_upload[op.operands[0]] = op
            else:
                self._worth_keeping.update(op.operands)
        literals = (op for op in main.walk() if op.name == LITERAL)
        self._literals = {op.results[0]: op.attributes["value"] for op in literals}
        self._kept: dict[int, tuple[Stamp, Array]] = {}
        self._versions: dict[int, tuple[HostTensor, Hashable]] = {}
        self.sources: list[HostTensor] = []
        """The tensors behind the arguments, whose numbers as values are their positions."""
        self.arguments: dict[int, HostTensor] = {}
        self._arrays: dict[int, Array] = {}
        self._writes: dict[int, list[tuple[Where, Array]]] = {}
        """Held back until the run has succeeded."""
        self._types = dict(zip(self._body.arguments, self._body.types, strict=True))

    def hash_ahead(self, arguments: Sequence[int]) -> None:
        """Has all threads hash these arguments, whose versions the call then remembers."""
        for_each(lambda source: source.version(), [self.sources[n] for n in arguments])

    def begin(self, arguments: Sequence[HostTensor], card: Card) -> None:
        if len(arguments) != len(self._types):
            raise Error(f"@main takes {len(self._types)} arguments, but got {len(arguments)}")
        self.end()  # in case an interrupt kept the last run from dropping its writes
        self.arguments, self._card = dict(zip(self._types, arguments, strict=True)), card
        self.sources = [tensor.source() for tensor in arguments]

    def end(self) -> None:
        self.arguments, self.sources, self._versions, self._writes = {}, [], {}, {}
        self._arrays = self._literals.copy()

    def identify(self, value: int) -> Hashable | None:
        """What a value is, whatever its state: the same for any program that computes it."""
        if (derivation := self.derivations.get(value)) is None:
            return None
        return derivation.recipe, *(self.sources[n] for n in derivation.arguments)

    def stamp(self, value: int) -> Stamp | None:
        """None if there is no telling whether the value has changed."""
        if (derivation := self.derivations.get(value)) is None:
            return None
        stamp: list[object] = [derivation.recipe]
        for n in derivation.arguments:
            if n not in self._versions:
                self._versions[n] = self.sources[n], self._card.version(self.sources[n])
            if n in self._writes or self._versions[n][1] is None:
                return None
            stamp.append(self._versions[n])
        return tuple(stamp)

    def array(self, value: int) -> Array:
        if value in self.arguments:
            self._card.read_back([self.sources[value]])
            array = _expect(self.arguments[value].array(), self._types[value], f"argument {value}")
            for where, rows in self._writes.get(value, ()):
                array = array.copy()
                array[where] = rows
            return array
        if value not in self._arrays:
            stamp, kept = self._kept.get(value, (None, None))
            if kept is not None and stamp == self.stamp(value):
                return kept
            if value not in self._loads:
                raise Error("@main passes a pointer or a number where a host tensor belongs")
            self._call(self._loads[value])
        return self._arrays[value]

    def result(self, value: int) -> Array:
        """An array that the caller may keep and change."""
        array = self.array(value)
        return array.copy() if value in self.derivations else array

    def define(self, value: int, array: Array) -> None:
        self._arrays[value] = array

    def call(self, op: Op) -> None:
        if not op.results or op.results[0] not in self._loads:
            self._call(op)
        for value in self._worth_keeping.intersection(op.results):
            self._arrays[value] = self.array(value)

    def uploaded(self, op: Op) -> None:
        value = op.operands[0]
        if value in self._loads and self._last_upload.get(value) is op:
            self._arrays.pop(value, None)

    def write(self, argument: int, where: Where, rows: Array) -> None:
        if argument not in self.arguments:
            raise Error("@main copies back to something that is not one of its arguments")
        if not self.arguments[argument].memory(written=True).flags.writeable:
            raise Error(f"the program writes to argument {argument}, which is read-only")
        self._writes.setdefault(argument, []).append((where, rows))

    def may_wait(self, argument: int) -> bool:
        """Whether a write can be put off: the tensor is written in place, and counts its writes."""
        memory = self.arguments[argument].memory(written=True)
        return bool(memory.size) and memory.flags.writeable and self.stamp(argument) is not None

    def commit(self, changes: Changes) -> None:
        for argument, writes in self._writes.items():
            for where, rows in writes:
                changes.add(self.arguments[argument].write, where, rows)

    def _call(self, op: Op) -> None:
        name = op.attributes["callee"]
        arrays = self._host_call(name, [self.array(value) for value in op.operands])
        for value, array, type in zip(op.results, arrays, op.types, strict=True):
            self._arrays[value] = _expect(np.asarray(array), type, f"a result of @{name}")
            if value in self._worth_keeping and (stamp := self.stamp(value)) is not None:
                self._kept[value] = (stamp, self._arrays[value])


def _expect(array: Array, type: Type, what: str) -> Array:
    if array.shape != type.shape or array.dtype != type.element.storage:
        expected = f"{type.element.storage}{list(type.shape or ())}"
        raise Error(f"{what} must be {expected}, but is {array.dtype}{list(array.shape)}")
    return array
