"""Lowering a call of a layer, whose ops are lowered once for all the calls that are alike.

The layer is lowered on stand-ins for its operands. Its device work becomes a function. What
`SharedWork` leaves to `main` is recorded again there for each call, and the function takes the
results.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from torch_mlir import ir

from ktir.dialect.aten import LAYER_CALL, AtenFunction, Call, Slot
from ktir.dialect.layers import Renaming
from ktir.passes.torch_to_ktir.builder import Builder, storage_shape
from ktir.passes.torch_to_ktir.dtypes import DEVICE_FLOATS
from ktir.passes.torch_to_ktir.emit import live_steps
from ktir.passes.torch_to_ktir.shared_work import SharedWork
from ktir.passes.torch_to_ktir.state import write_back
from ktir.passes.torch_to_ktir.tensor import Tensor
from ktir.passes.torch_to_ktir.values import (
    Computed,
    DeviceValue,
    Final,
    Host,
    HostWork,
    Invocation,
    Layer,
    Parameter,
    Ready,
    Returned,
    Upload,
    WriteBack,
)
from ktir.passes.torch_to_ktir.view import View

if TYPE_CHECKING:
    from ktir.passes.torch_to_ktir.lowering import Lowering


class _Unsuited(Exception):
    """A call cannot remain a call, so the layer's ops are lowered in its place."""


class StateOutOfTurn(Exception):
    """A call that must be inlined has state that an earlier call has already updated in place."""


class LayerCalls:
    """Lowers the calls of layers in one `main`, and keeps each lowered layer for later calls."""

    def __init__(
        self,
        lowering: "Lowering",
        function: AtenFunction,
        mutated: Mapping[Slot, Slot],
        in_turn: bool,
    ) -> None:
        """`mutated` has the argument of `main` that each of some results replaces.

        With `in_turn`, several calls may update one of those.
        """
        self._lowering, self._mutated = lowering, mutated
        self._lowered: dict[Hashable, _Lowered | None] = {}
        self._earlier = _updates_in_turn(function, mutated, lowering.readers)
        if not in_turn:
            self._earlier = {new: x for new, x in self._earlier.items() if mutated.get(new) is x}
        self._begun: set[Host] = set()
        """The state that calls have updated so far."""

    def lower(self, call: Call, operands: Sequence[Tensor]) -> list[Tensor]:
        (function,) = call.bodies
        renaming = Renaming.of(function.location, call.location)
        try:
            writes = self._writes(call, operands)
            key = id(function), *writes.items(), *map(_kind_of, operands)
            if key not in self._lowered:
                self._lowered[key] = None  # which it stays, if the layer is unsuited
                self._lowered[key] = _Lowered(self._lowering, function, operands, writes)
            if lowered := self._lowered[key]:
                self._begun.update(filter(None, (operands[n].host for n in writes.values())))
                return lowered.call(operands, renaming.location)
        except _Unsuited:
            pass
        if any(each.host in self._begun for each in operands):
            raise StateOutOfTurn
        for slot, tensor in zip(function.arguments, operands, strict=True):
            self._lowering.define(slot, replace(tensor, producer=None))
        for inner in function.calls:
            self._lowering.lower(inner._replace(location=renaming.location(inner.location)))
        return list(map(self._lowering.tensor, function.results))

    def _writes(self, call: Call, operands: Sequence[Tensor]) -> dict[int, int]:
        """Maps each result that is the new value of some state to the operand that is its old one.

        Such state is updated where it lies only if calls alone do all the work on it.
        """
        writes = {}
        for position, result in enumerate(call.results):
            if result in self._earlier:
                writes[position] = call.args.index(self._earlier[result])
                if not _is_argument(operands[writes[position]]):
                    raise _Unsuited
            elif result and result in self._mutated and result.dtype.kind not in "iu":
                raise _Unsuited
        return writes


def _updates_in_turn(
    function: AtenFunction, mutated: Mapping[Slot, Slot], readers: Mapping[Slot, int]
) -> dict[Slot, Slot]:
    """Finds the state that is passed from call to call, and that nothing else reads.

    For `s1 = layer(s0)` and `s2 = layer(s1)`, where `s2` replaces `s0`, it gives {s2: s1, s1: s0}.
    """
    calls = (call for call in function.calls if call.name.startswith(LAYER_CALL))
    makers = {slot: call for call in calls for slot in call.results}
    found: dict[Slot, Slot] = {}
    for result, state in mutated.items():
        chain: dict[Slot, Slot] = {}
        slot: Slot | None = result
        while slot and slot in makers and readers[slot] == 1 and slot.dtype.kind not in "iu":
            call = makers[slot]
            if before := state if state in call.args else _written_into(call, slot):
                chain[slot] = before
            slot = before
        if slot is state and readers[state] == 1:
            found |= chain
    return found


def _written_into(call: Call, result: Slot) -> Slot | None:
    """Gives the operand of a call of which a result is a changed copy, if there is one.

    It follows the first operand of each op back from the result, as from `index_put(cache, ...)`.
    """
    (layer,) = call.bodies
    makers = {each.results[0]: each.args[0] for each in layer.calls if each.results and each.args}
    slot = layer.results[call.results.index(result)]
    while isinstance(before := makers.get(slot), Slot):
        slot = before
    is_alike = slot in layer.arguments and (slot.shape, slot.dtype) == (result.shape, result.dtype)
    return call.args[layer.arguments.index(slot)] if is_alike else None


def _is_argument(tensor: Tensor) -> bool:
    """Whether a tensor is a weight, some state or integers, just as `main` was given them."""
    host = tensor.host
    if host is None or host.kind is None or not (tensor.on_host or host.mutated):
        return False
    return tensor.view == Tensor.of(tensor.builder, host).view


def _kind_of(tensor: Tensor) -> Hashable:
    """Returns all that lowering can tell of an operand, as a key under which to reuse a layer.

    Rules look into what the host has computed, as into a mask for its band. So only the calls that
    have the very same value are alike.
    """
    host, buffer = tensor.host, tensor.view.buffer
    if host is not None and _is_argument(tensor):
        return host.ready, host.kind, host.mutated, host.learned
    if tensor.on_host:
        return host, tensor.view, tensor.is_wide
    if tensor.dtype not in DEVICE_FLOATS or (isinstance(buffer, Upload) and buffer.host.mutated):
        raise _Unsuited  # integers would lose their bounds, and state its place
    return buffer.format, tensor.is_wide


def _stand_in(builder: Builder, tensor: Tensor) -> Tensor:
    if tensor.host is not None and _is_argument(tensor):
        return Tensor.of(builder, replace(tensor.host))
    if tensor.on_host:
        return replace(tensor, builder=builder, producer=None)
    parameter = Parameter(storage_shape(tensor.shape), tensor.view.buffer.format)
    view = View.of(parameter, tensor.shape)
    return Tensor(builder, tensor.shape, tensor.dtype, view, None, tensor.is_wide)


class _Lowered:
    """A layer, lowered for one kind of operands."""

    def __init__(
        self,
        outer: "Lowering",
        function: AtenFunction,
        operands: Sequence[Tensor],
        writes: Mapping[int, int],
    ) -> None:
        self._outer, self._written = outer, writes
        builder = Builder(outer.builder.options, outer.builder.target, function.location)
        inner = type(outer)(builder, function)
        self._stand_ins = [_stand_in(builder, each) for each in operands]
        for slot, tensor in zip(function.arguments, self._stand_ins, strict=True):
            inner.define(slot, tensor)
        for call in function.calls:
            inner.lower(call)
        self._results = list(map(inner.tensor, function.results))
        self._macs, self._checks = inner.macs - builder.hidden_macs, builder.checks

        backs: list[WriteBack] = []
        self._returned: dict[int, DeviceValue] = {}
        for position, result in enumerate(self._results):
            if position in writes and (state := self._stand_ins[writes[position]].host):
                backs.append(write_back(result, state))
            elif result.host is None:
                self._returned[position] = _own_buffer(result)
        roots = [*self._returned.values(), *(x for w in backs for x in (w.source, w.rows))]
        hosted = [*self._checks, *(each.host for each in self._results if each.host)]
        steps, _ = live_steps(builder.steps, [*roots, *hosted])
        pairs = zip(self._stand_ins, operands, strict=True)
        differing = [x.host for x, operand in pairs if x.host and x.host is not operand.host]
        self._shared = SharedWork(builder, steps, roots, differing)
        is_late = any(host.ready > Ready.DATA for host in hosted)
        if is_late or any(work.ready > Ready.PREP for work in self._shared.on_host):
            raise _Unsuited  # the host would have to stop the layer half way

        common = self._shared.on_device
        steps, live = live_steps(builder.steps, roots, self._shared.is_passed)
        passed = [x.view.buffer for x in self._stand_ins if x.host is None]
        passed += [step for step in common if step in live]
        hosts = [*(x for x in live if isinstance(x, Host)), *(each.argument for each in backs)]
        self._layer = Layer(
            [*passed, *(host for host in dict.fromkeys(hosts) if host.literal is None)],
            [step for step in steps if not isinstance(step, HostWork) and step not in common],
            live,
            list(self._returned.values()),
            backs,
            builder.choices,
            function.location,
        )

    def call(
        self, operands: Sequence[Tensor], relocated: Callable[[ir.Location], ir.Location]
    ) -> list[Tensor]:
        builder = self._outer.builder
        hosts: dict[Host, Host] = {}
        passed: dict[DeviceValue, DeviceValue] = {}
        for stand_in, operand in zip(self._stand_ins, operands, strict=True):
            if stand_in.host is None:
                passed[stand_in.view.buffer] = builder.dense(operand.view).buffer
            elif operand.host is not None:
                hosts[stand_in.host] = operand.host

        def actual(host: Host) -> Host:
            return hosts.get(host, host)

        self._shared.record(builder, hosts, passed, relocated)
        builder.checks += map(actual, self._checks)
        self._outer.macs += self._macs

        given = [actual(x) if isinstance(x, Host) else passed[x] for x in self._layer.parameters]
        builder.steps.append(invocation := Invocation(self._layer, given, builder.origin))
        results = []
        for position, result in enumerate(self._results):
            if position in self._written:  # the layer writes it back, so `main` sees no change
                results.append(operands[self._written[position]])
            elif result.host is not None:
                results.append(Tensor.of(builder, actual(result.host)))
            else:
                buffer, number = self._returned[position], [*self._returned].index(position)
                view = View.of(
                    Returned(buffer.shape, buffer.format, invocation, number), result.shape
                )
                results.append(
                    Tensor(builder, result.shape, result.dtype, view, None, result.is_wide)
                )
        return results


def _own_buffer(result: Tensor) -> DeviceValue:
    """Returns a result in row-major order, in a buffer that one of the layer's ops has written."""
    if result.dtype not in DEVICE_FLOATS:
        raise _Unsuited
    builder = result.builder
    view = builder.dense(result.view)
    if isinstance(view.buffer, Computed | Final | Returned):
        return view.buffer
    return builder.copy(
        view, view._replace(buffer=DeviceValue(view.buffer.shape, view.buffer.format))
    )
