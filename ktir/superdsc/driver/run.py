"""Takes one card through the steps of one call."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ktir.errors import Error
from ktir.machine.formats import DL16_FINITE, DL16_MAX, Array
from ktir.machine.shards import CARD
from ktir.superdsc.driver.card import Card, Resident, Unread, part_of
from ktir.superdsc.driver.plan import Plan
from ktir.superdsc.interpreter.fields import Field
from ktir.superdsc.interpreter.manifest import (
    Call,
    Cast,
    CopyIn,
    CopyOut,
    Exchange,
    Launch,
    Step,
    WriteBack,
)
from ktir.superdsc.interpreter.stored import HostType
from ktir.superdsc.interpreter.transfer import Buffer, Transfer


class Run:
    """One call of a plan on one card, with the values and allocations that end with the call."""

    def __init__(self, plan: Plan, card: Card) -> None:
        self._plan, self._card, self._runtime = plan, card, card.runtime
        self._type_of, self._stored = plan.manifest.type_of, plan.manifest.stored[card.number]
        self._values: dict[str, Array] = {CARD: np.array([card.number], np.int64)}
        self._allocations: dict[Buffer, Any] = {}
        # A launch could change what the host has yet to read, so it is read now.
        for name in plan.state - plan.homes.keys():
            self._catch_up(name)

    def define(self, name: Field, value: Array) -> None:
        if (given := HostType(value.shape, value.dtype)) != self._type_of(name):
            name.fail(f"{name.value!r} must be {self._type_of(name)}, but is {given}")
        self._values[name.value] = value
        if name.value in self._plan.kept:
            self._card.constants[self._constant_key(name.value)] = value

    def value(self, name: Field) -> Array:
        """Gives a host value, and first reads or makes it if it is stored or constant."""
        text, plan, card = name.value, self._plan, self._card
        if text in self._values:
            return self._values[text]
        if text in plan.kept and (key := self._constant_key(text)) in card.constants:
            return card.constants[key]
        if text in plan.makers:
            self.take(plan.makers[text])
            return self._values[text]
        if text not in self._stored:
            name.fail(f"nothing has given {text!r} a value")
        self._catch_up(text)
        value = self._as_on_host(text)
        if text in plan.kept:
            self.define(name, value)
        return value

    def take(self, step: Step) -> None:
        """Takes any step but an exchange, for which there are `send` and `receive`."""
        match step:
            case CopyIn():
                self._copy_in(step)
            case Launch():
                self._launch(step)
            case Call():
                self._call(step)
            case Cast(value, result):
                self.define(result, _converted(self.value(value), self._type_of(result).dtype))
            case CopyOut(value, transfer):
                self.define(value, self._download(transfer, self._type_of(value).dtype))
            case WriteBack():
                self._write_back(step)

    def send(self, step: Exchange) -> Array:
        return self._download(step.source, np.dtype(np.float32))

    @np.errstate(all="ignore")
    def receive(self, step: Exchange, sent: Sequence[Array]) -> None:
        self._upload(step.result, np.sum(sent, 0) if step.sums else np.stack(sent), step.fill)

    def release(self, buffers: Sequence[Buffer]) -> None:
        for buffer in buffers:
            self._allocations.pop(buffer, None)

    def _allocation(self, buffer: Buffer) -> Any:
        if buffer.address is not None:  # it is from an old export, and `PlannedMemory` takes it
            return buffer
        if buffer not in self._allocations:
            self._allocations[buffer] = self._runtime.allocate(buffer.size)
        return self._allocations[buffer]

    def _upload(self, transfer: Transfer, values: Array, fill: float | None) -> None:
        self._runtime.upload(self._allocation(transfer.buffer), transfer.pack(values, fill))

    def _download(self, transfer: Transfer, dtype: np.dtype[np.generic], part: Any = ...) -> Array:
        return self._card.download(self._allocation(transfer.buffer), transfer, dtype, part)

    def _copy_in(self, step: CopyIn) -> None:
        buffer = step.transfer.buffer
        if held := self._card.residents.get(self._plan.residents.get(buffer)):
            self._allocations[buffer] = held.allocation
            if held.versions == self._versions(buffer):
                return
        values = self.value(step.value)
        if step.limit is not None:
            _check_indices(values, step.limit, step.value)
        if step.saturate is not None:
            values = _in_range(values, step.saturate)
        self._upload(step.transfer, values, step.fill)
        if buffer in self._plan.residents:
            self._hold(buffer)

    def _launch(self, step: Launch) -> None:
        kernels = self._card.kernels
        if step.bundle not in kernels:
            kernels[step.bundle] = self._runtime.compile(step.bundle, step.rolled)
        allocations = [self._allocation(buffer) for buffer in step.buffers]
        self._card.is_midway |= not self._plan.overwritten.isdisjoint(step.buffers)
        self._runtime.launch(kernels[step.bundle], allocations)

    def _call(self, step: Call) -> None:
        values = [self.value(name) for name in step.arguments]
        try:
            returned = self._plan.host(step.function.value, values)
        except Error as error:
            step.function.fail(str(error))
        if len(returned) != len(step.results):
            step.function.fail(f"returns {len(returned)} values, not {len(step.results)}")
        for name, value in zip(step.results, returned, strict=True):
            self.define(name, value)

    def _write_back(self, step: WriteBack) -> None:
        (name, source, dim, rows), card = step, self._card
        shape, dtype = self._type_of(name)
        identity = self._plan.identities.get(name.value)
        changed = self.value(rows).reshape(-1) if isinstance(rows, Field) else rows
        if isinstance(rows, Field) and dim is not None:
            _check_indices(np.asarray(changed), shape[dim], rows)
        if identity is not None:
            card.is_midway = True
            card.versions[identity] += 1
        if isinstance(source, Transfer) and name.value in self._plan.homes:
            unread = Unread(self._allocation(source.buffer), source)
            card.unread.setdefault(identity, unread).note(dim, changed)
            self._hold(source.buffer)
            return
        target, part = self.value(name), part_of(dim, changed)
        if not target.flags.writeable:
            name.fail(f"the model writes to {name.value!r}, which is read-only")
        if isinstance(source, Transfer):
            target[part] = self._download(source, dtype, part)
        else:
            target[part] = _converted(self.value(source)[part], dtype)
        if identity is not None:
            card.states[identity] = target

    def _hold(self, buffer: Buffer) -> None:
        """Records that a resident is up to date."""
        resident = Resident(self._allocations[buffer], self._versions(buffer))
        self._card.residents[self._plan.residents[buffer]] = resident

    def _versions(self, buffer: Buffer) -> tuple[int, ...]:
        identities = map(self._plan.identities.get, buffer.parameters)
        return tuple(self._card.versions[identity] for identity in identities)

    def _catch_up(self, name: str) -> None:
        if (identity := self._plan.identities.get(name)) in self._card.unread:
            self._card.catch_up(identity, self._as_on_host(name))

    def _as_on_host(self, name: str) -> Array:
        """Gives a stored tensor with those of its changes that the host has seen."""
        state = self._card.states.get(self._plan.identities.get(name))
        return self._stored[name].read(self._plan.manifest.types[name]) if state is None else state

    def _constant_key(self, name: str) -> Hashable:
        return self._plan.identities.get(name) or (self._plan, name)


@np.errstate(all="ignore")
def _converted(values: Array, dtype: np.dtype[np.generic]) -> Array:
    return values.astype(dtype)


def _in_range(values: Array, saturates: bool) -> Array:
    """Gives what DL16 gets. Unless the host saturates first, whatever is too large becomes NaN."""
    if saturates and values.dtype == np.float16:
        return values  # only its infinities are too large, and encoding saturates those
    single = _converted(values, np.dtype(np.float32))
    if saturates:
        return np.where(np.isinf(single), single, single.clip(-DL16_FINITE, DL16_FINITE))
    return np.where(np.abs(single) > DL16_MAX, np.float32("nan"), single)


def _check_indices(values: Array, limit: int, name: Field) -> None:
    if not np.issubdtype(values.dtype, np.integer):
        name.fail(f"{name.value!r} must hold integers, but has dtype {values.dtype}")
    if (wrong := values[(values < 0) | (values >= limit)]).size:
        name.fail(f"index {wrong[0]} in {name.value!r} is out of range for a size of {limit}")
