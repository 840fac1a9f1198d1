"""The host's tensors during a run, and which of them are as they were on the last one."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ktir.dialect.ops import CopyInOp
from ktir.errors import Error
from ktir.machine.formats import Array
from ktir.sim.decode import Op, Type
from ktir.support.host import HostCall, HostTensor


@dataclass(frozen=True, eq=False)
class _Version:
    """One state of one tensor."""

    tensor: HostTensor
    version: Hashable

    def __eq__(self, other: Any) -> bool:
        return self.tensor is other.tensor and bool(self.version == other.version)


Stamp = tuple[_Version, ...]
"""The state of each argument that a value depends on."""


class HostValues:
    """A load-time call runs only when a result is needed and its arguments have changed.

    Results that only feed resident buffers are dropped once uploaded. The others are kept.
    """

    def __init__(
        self, main: Op, kinds: Mapping[str, str], resident: set[int], host_call: HostCall
    ) -> None:
        self._body, self._host_call = main.blocks[0], host_call
        if any(type.shape is None for type in self._body.types):
            raise Error("the arguments of @main must be host tensors")
        self._depends: dict[int, tuple[int, ...]] = {
            value: (value,) for value in self._body.arguments
        }
        self._loads: dict[int, Op] = {}
        self._last_upload: dict[int, Op] = {}
        self._worth_keeping = set(self._body.yielded)
        for op in main.walk():
            is_load = op.name == "func.call" and kinds.get(op.attributes["callee"]) == "load"
            if (is_load or op.name == "torch.vtensor.literal") and all(
                value in self._depends for value in op.operands
            ):
                arguments = {n for value in op.operands for n in self._depends[value]}
                self._depends |= dict.fromkeys(op.results, tuple(arguments))
                self._loads |= dict.fromkeys(op.results if is_load else (), op)
            elif op.name == CopyInOp.OPERATION_NAME and op.operands[1] in resident:
                self._last_upload[op.operands[0]] = op
            else:
                self._worth_keeping.update(op.operands)
        self._kept: dict[int, tuple[Stamp, Array]] = {}
        self._stamps: dict[tuple[int, ...], Stamp | None] = {}
        """Those of this run. An unchanged one is the object from before, and compares at once."""
        self._latest: dict[tuple[int, ...], Stamp] = {}
        self._arguments: dict[int, HostTensor] = {}
        self._arrays: dict[int, Array] = {}
        self._writes: dict[int, list[tuple[Any, Array]]] = {}
        """Held back until the run has succeeded."""
        self._types = dict(zip(self._body.arguments, self._body.types, strict=True))

    def begin(self, arguments: Sequence[HostTensor]) -> None:
        if len(arguments) != len(self._types):
            raise Error(f"@main takes {len(self._types)} arguments, but got {len(arguments)}")
        self._arguments = dict(zip(self._types, arguments, strict=True))

    def end(self) -> None:
        self._arguments, self._arrays, self._stamps, self._writes = {}, {}, {}, {}

    def stamp(self, value: int) -> Stamp | None:
        """None if there is no telling whether the value has changed."""
        if value not in self._depends:
            return None
        # All the quantised weights of a model come from one call, and so share one long stamp.
        arguments = self._depends[value]
        if self._writes and not self._writes.keys().isdisjoint(arguments):
            return None
        if arguments not in self._stamps:
            stamp = tuple(
                _Version(t, t.version()) for t in map(self._arguments.__getitem__, arguments)
            )
            if self._latest.get(arguments) != stamp:
                self._latest[arguments] = stamp
            known = all(each.version is not None for each in stamp)
            self._stamps[arguments] = self._latest[arguments] if known else None
        return self._stamps[arguments]

    def array(self, value: int) -> Array:
        if value in self._arguments:
            array = _expect(self._arguments[value].array(), self._types[value], f"argument {value}")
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
        return array.copy() if value in self._depends else array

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

    def write(self, argument: int, where: Any, rows: Array) -> None:
        if argument not in self._arguments:
            raise Error("@main copies back to something that is not one of its arguments")
        if not self._arguments[argument].memory(written=True).flags.writeable:
            raise Error(f"the program writes to argument {argument}, which is read-only")
        self._writes.setdefault(argument, []).append((where, rows))

    def commit(self) -> None:
        while self._writes:
            argument, writes = self._writes.popitem()
            for where, rows in writes:
                self._arguments[argument].write(where, rows)
        self._stamps.clear()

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
