"""Replacing ops of the `graph` stage by arithmetic on the tensors that lowering rules use.

A `Reader` wraps the values that an op reads as the leaves of a `Builder`. What the arithmetic then
records is built ahead of that op, except for the work that a layer leaves to `@main`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch_mlir import ir

from ktir.dialect.aten import read_literal
from ktir.dialect.attributes import host_info, tensor_info
from ktir.dialect.bindings import OpError, attribute_of, body, ops_in, to_attribute, users
from ktir.dialect.compute import operands_of, read_compute
from ktir.dialect.layers import Renaming, build_call, calls_of, refresh_type
from ktir.dialect.module import main_of, options_of, target_of
from ktir.dialect.ops import ComputeOp, TimeLoopOp, UploadOp, WriteBackOp
from ktir.passes.torch_to_ktir.builder import Builder
from ktir.passes.torch_to_ktir.dtypes import DType, is_integral
from ktir.passes.torch_to_ktir.emit import Emitter, argument_attributes, live_steps, type_of
from ktir.passes.torch_to_ktir.shared_work import SharedWork
from ktir.passes.torch_to_ktir.tensor import Tensor
from ktir.passes.torch_to_ktir.values import (
    Computed,
    DeviceValue,
    Host,
    HostWork,
    NoLowering,
    Origin,
    Parameter,
    Ready,
    Repeat,
    Upload,
    Work,
)
from ktir.passes.torch_to_ktir.view import View

Item = Host | DeviceValue


class Reader:
    """Wraps the values of one function, each once."""

    def __init__(self, function: ir.Operation, ready: dict[ir.Value, Ready]) -> None:
        """`ready` has the host tensors that are there before any device work starts."""
        module = function.parent
        self.builder = Builder(options_of(module), target_of(module), function.location)
        self.values: dict[Item, ir.Value] = {}
        """The value in the IR that each leaf stands for."""
        self._ready, self._fields = ready, attribute_of(function, "arg_attrs", ())
        self._hosts: dict[ir.Value, Host] = {}
        self._buffers: dict[tuple[ir.Value, int], DeviceValue] = {}
        self._loops: dict[ir.Operation, Repeat] = {}

    def host(self, value: ir.Value) -> Host:
        if value not in self._hosts:
            host = Host(*host_info(value.type), ready=self._ready.get(value, Ready.DATA))
            if _maker(value).name == "torch.vtensor.literal":
                host = Host(host.shape, host.dtype, read_literal(_maker(value)))
            else:
                self.values[host] = value
            if isinstance(value, ir.BlockArgument) and self._fields:
                host.kind = self._fields[value.arg_number].get("ktir.kind")
            is_written = any(isinstance(user.opview, WriteBackOp) for user in users(value))
            host.mutated = is_written or host.kind == "buffer"
            self._hosts[value] = host
        return self._hosts[value]

    def buffer(self, value: ir.Value, depth: int = 0) -> DeviceValue:
        """Wraps a device tensor, with the ops that lead to it as far back as `depth`."""
        if (value, depth) not in self._buffers:
            self._buffers[value, depth] = buffer = self._wrapped(value, depth)
            self.values.setdefault(buffer, value)
        return self._buffers[value, depth]

    def _wrapped(self, value: ir.Value, depth: int) -> DeviceValue:
        (shape, format, _), maker = tensor_info(value.type), _maker(value)
        if isinstance(maker.opview, UploadOp) and "limit" not in maker.attributes:
            # It stays an upload, so that it can be made in another form instead.
            return self.builder.upload(self.host(maker.operands[0]), shape, format)
        holder = maker if isinstance(value, ir.BlockArgument) else maker.parent
        loop = next(reversed(self.loops_at(holder)), None)
        if not (depth and isinstance(maker.opview, ComputeOp)) or operands_of(maker)[1] is not None:
            return Parameter(shape, format, loop)
        operands = tuple(self.buffer(operand, depth - 1) for operand in maker.operands)
        origin = Origin(maker.name, maker.location)
        return Computed(shape, format, read_compute(maker), operands, None, origin, loop)

    def tensor(self, view: View, dtype: DType) -> Tensor:
        """Wraps a view. The host may go on working on a mask or a weight that it uploads whole."""
        tensor, buffer = Tensor(self.builder, view.shape, dtype, view), view.buffer
        if not isinstance(buffer, Upload) or (host := buffer.host).dtype != dtype:
            return tensor
        is_early = host.ready <= (Ready.PREP if is_integral(dtype) else Ready.LOAD)
        if not is_early or not (own := tensor.compact()).view.is_row_major:
            return tensor
        return Tensor.of(self.builder, host).reshape(own.shape).expand(view.shape)

    def loops_at(self, op: ir.Operation) -> dict[Repeat, ir.Operation]:
        """Gives the time loops around an op's body, outermost first."""
        if not isinstance(op.opview, TimeLoopOp):
            return {}
        outer = self.loops_at(op.parent)
        loop = Repeat(attribute_of(op, "trips"), tuple(outer), Origin(op.name, op.location))
        return outer | {self._loops.setdefault(op, loop): op}


def _maker(value: ir.Value) -> ir.Operation:
    """Gives the op that has a value as its result, or as an argument of its block."""
    owner = value.owner
    return (owner.owner if isinstance(owner, ir.Block) else owner).operation


Lower = Callable[[ir.Operation, Reader], Sequence[Tensor]]


class _Site(NamedTuple):
    """An op, the steps to build ahead of it, and what is wanted of those."""

    op: ir.Operation
    steps: list[Work]
    items: list[Item]


def replace_ops(module: ir.Operation, kind: type[ir.OpView], lower: Lower) -> None:
    """Replaces each op of a kind by the tensors that `lower` gives for it, if it gives any."""
    main, calls = main_of(module), calls_of(module)
    ready, start = _early_values(main)
    reader, sites = Reader(main, ready), list[_Site]()
    layers: dict[ir.Operation, _Layer] = {}
    for layer in dict.fromkeys(calls.values()):
        own = [call for call in calls if calls[call] == layer]
        columns = zip(*(call.operands for call in own), strict=True)
        passed = dict(zip(body(layer).arguments, columns, strict=True))
        latest = {x: max(ready.get(each, Ready.DATA) for each in passed[x]) for x in passed}
        inner = Reader(layer, latest)
        ops = (op for op in _nested_ops(layer) if isinstance(op.opview, kind))
        if found := [site for op in ops if (site := _lowered(op, inner, lower))]:
            layers[layer] = _Layer(layer, passed, inner, found)
    for op in _nested_ops(main):
        if calls.get(op) in layers:
            sites.append(layers[calls[op]].operands_for(op, reader))
        elif isinstance(op.opview, kind) and (site := _lowered(op, reader, lower)):
            sites.append(site)
    if not sites:
        return

    roots = [item for site in sites for item in site.items]
    steps, live = live_steps(reader.builder.steps, roots, reader.values.__contains__)
    emitter = Emitter(module, reader.values, reader.builder.choices)
    with emitter.before(start, {}):
        emitter.emit([step for step in steps if isinstance(step, HostWork)], live, roots)
    built = _build(sites, reader, emitter, live)
    for op in (op for op in built if op in calls):
        built[op] = layers[calls[op]].call(op, built[op])
    _substitute(built)


class _Layer:
    """A layer whose ops are replaced. It gains an argument for each result of its `SharedWork`."""

    def __init__(
        self,
        function: ir.Operation,
        passed: dict[ir.Value, tuple[ir.Value, ...]],
        reader: Reader,
        sites: Sequence[_Site],
    ) -> None:
        """`passed` has, for each argument, the operand of each call."""
        block = body(function)
        builder, roots = reader.builder, [item for site in sites for item in site.items]

        self._function = function
        self._leaves = {x: at.arg_number for x, at in reader.values.items() if at in passed}
        alike = {x for x in self._leaves if len(set(passed[reader.values[x]])) == 1}
        steps, _ = live_steps(builder.steps, roots, reader.values.__contains__)
        differing = [x for x in reader.values if isinstance(x, Host) and x not in alike]
        differing += (x for x in alike if isinstance(x, Host) and x.mutated)
        buffers = [x for x in alike if isinstance(x, DeviceValue)]
        self._shared = shared = SharedWork(builder, steps, roots, differing, buffers)
        _, live = live_steps(steps, roots, lambda x: x in reader.values or shared.is_passed(x))
        hosts = [x for x in live if isinstance(x, Host) and x.source is not None]
        self._added: list[Item] = [*(x for x in shared.on_device if x in live), *hosts]

        given = {x: block.add_argument(type_of(x), function.location) for x in self._added}
        emitter = Emitter(function.parent, reader.values | given, builder.choices)
        _substitute(_build(sites, reader, emitter, {x: None for x in live if x not in given}))
        fields = [*attribute_of(function, "arg_attrs", [{}] * len(passed))]
        fields += map(argument_attributes, self._added)
        self._kept = [n for n, value in enumerate(block.arguments) if users(value)]
        for position in reversed(range(len(fields))):
            if position not in self._kept:
                block.erase_argument(position)
        function.attributes["arg_attrs"] = to_attribute([fields[n] for n in self._kept])
        refresh_type(function)

    def operands_for(self, call: ir.Operation, main: Reader) -> _Site:
        """Records in `@main` what one call must pass besides its present operands."""
        leaves, first = self._leaves.items(), len(main.builder.steps)
        hosts = {x: main.host(call.operands[n]) for x, n in leaves if isinstance(x, Host)}
        passed = {x: main.buffer(call.operands[n]) for x, n in leaves if not isinstance(x, Host)}
        renaming = Renaming.of(self._function.location, call.location)
        self._shared.record(main.builder, hosts, passed, renaming.location)
        items = [hosts[x] if isinstance(x, Host) else passed[x] for x in self._added]
        return _Site(call, main.builder.steps[first:], items)

    def call(self, old: ir.Operation, added: Sequence[ir.Value]) -> list[ir.Value]:
        operands = [*old.operands, *added]
        with ir.InsertionPoint(old), old.location:
            return list(build_call(self._function, [operands[n] for n in self._kept]).results)


def _early_values(main: ir.Operation) -> tuple[dict[ir.Value, Ready], ir.Operation]:
    """Finds the host tensors that more host work may read, and the op before which that can go."""
    arguments, ready = body(main).arguments, {}
    for value, fields in zip(arguments, attribute_of(main, "arg_attrs", ()), strict=False):
        if fields.get("ktir.kind") == "weight":
            ready[value] = Ready.LOAD
    integers = (x for x in arguments if x not in ready and is_integral(host_info(x.type).dtype))
    ready |= dict.fromkeys(integers, Ready.PREP)
    symbols, kinds = ir.SymbolTable(main.parent), {"load": Ready.LOAD, "prep": Ready.PREP}
    for op in ops_in(main):
        callee = symbols[attribute_of(op, "callee")] if op.name == "func.call" else op
        if (kind := attribute_of(callee, "ktir.kind")) not in kinds:
            break
        ready |= dict.fromkeys(op.results, kinds[kind])
    return ready, op


def _nested_ops(op: ir.Operation) -> list[ir.Operation]:
    return [x for each in ops_in(op) for x in (_nested_ops(each) if each.regions else [each])]


def _lowered(op: ir.Operation, reader: Reader, lower: Lower) -> _Site | None:
    builder, first = reader.builder, len(reader.builder.steps)
    builder.origin, builder.open_loops = Origin(op.name, op.location), [*reader.loops_at(op.parent)]
    results: list[Item] = []
    try:
        for tensor, old in zip(lower(op, reader), op.results, strict=False):
            shape, format, _ = tensor_info(old.type)
            results.append(builder.dense(builder.convert(tensor.view, format), shape).buffer)
    except NoLowering as refusal:
        raise OpError(op, f"cannot be tiled: {refusal}") from None
    builder.open_loops = []
    return _Site(op, builder.steps[first:], results) if results else None


def _build(
    sites: Sequence[_Site], reader: Reader, emitter: Emitter, live: dict[object, None]
) -> dict[ir.Operation, list[ir.Value]]:
    """Builds the live device work of each site, and gives the values that are wanted there."""
    built = {}
    for op, steps, items in sites:
        with emitter.before(op, reader.loops_at(op.parent)):
            emitter.emit([x for x in steps if x in live and not isinstance(x, HostWork)], live, ())
            built[op] = [emitter.value(item) for item in items]
    return built


def _substitute(built: dict[ir.Operation, list[ir.Value]]) -> None:
    """Replaces the results of ops, and erases those ops and whatever only they have read."""
    # A later op's new values may be an earlier op's results, so the last op goes first.
    for op, values in reversed(built.items()):
        for old, new in zip(op.results, values, strict=True):
            old.replace_all_uses_with(new)
    dead = list(built)
    while dead:
        op = dead.pop()
        makers = {_maker(value) for value in op.operands if not isinstance(value, ir.BlockArgument)}
        op.erase()
        pure = (x for x in makers if _is_pure(x))
        dead += (x for x in pure if not any(True for _ in x.result.uses))


def _is_pure(op: ir.Operation) -> bool:
    return isinstance(op.opview, ComputeOp | UploadOp) or op.name == "torch.vtensor.literal"
