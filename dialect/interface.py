"""What `main` asks of the host: its arguments, and the functions that it calls."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

from torch_mlir import ir

from ktir.dialect.aten import Slot, leaves, read_function
from ktir.dialect.attributes import HostInfo, host_info
from ktir.dialect.bindings import LAYER, attribute_of, body, from_attribute, functions, ops_in
from ktir.dialect.locations import Source, source_of
from ktir.dialect.module import main_of, options_of
from ktir.errors import Error
from ktir.machine.shards import CARD, Shard
from ktir.support.memo import memoized

_REASONS = {
    "load": "it depends on no input",
    "prep": "it prepares indices, masks, positions or patches",
    "host": "it has no lowering",
}


class Argument(NamedTuple):
    name: str
    kind: str
    info: HostInfo
    """What one card takes."""
    shard: Shard | None = None
    """How the model's tensor is divided, if the cards do not all take the whole of it."""

    @property
    def whole(self) -> HostInfo:
        """The model's tensor."""
        shape, dtype = self.info
        return HostInfo(self.shard.whole(shape) if self.shard else shape, dtype)


class HostWork(NamedTuple):
    """One ATen op that is not on the device. `kind` is "load", "prep" or "host"."""

    kind: str
    op: str
    source: Source
    reason: str


class WeightBytes(NamedTuple):
    """The sizes on the host of the weights that `main` uses, and of those that host ops hold."""

    total: int
    in_host_ops: int


def arguments_of(module: ir.Operation) -> list[Argument]:
    main = main_of(module)
    infos, cards = list(map(host_info, body(main).arguments.types)), options_of(module).cards
    attributes = _stated(main.attributes.get("arg_attrs")) or [{}] * len(infos)
    arguments = [
        Argument(
            str(stated.get("ktir.name", f"arg{position}")),
            str(stated.get("ktir.kind", "input")),
            info,
            Shard.read(stated["ktir.shard"], info.shape, cards) if "ktir.shard" in stated else None,
        )
        for position, (info, stated) in enumerate(zip(infos, attributes, strict=True))
    ]
    names = set()
    for name, kind, *_ in arguments:
        if kind not in ("input", "weight", "buffer"):
            raise Error(f"the ktir.kind of {name} must be input, weight or buffer, not {kind}")
        if (name, kind == "input") in names:
            raise Error(f"@main has two arguments named {name}")
        names.add((name, kind == "input"))
    return arguments


@memoized
def _stated(attributes: ir.Attribute | None) -> Sequence[Mapping[str, object]]:
    return () if attributes is None else from_attribute(attributes)


def model_arguments_of(module: ir.Operation) -> list[Argument]:
    """Lists the model's own arguments: whole, and without the number that identifies a card."""
    return [each._replace(info=each.whole) for each in arguments_of(module) if each.name != CARD]


def host_work_of(module: ir.Operation) -> list[HostWork]:
    work = []
    for call, function in _calls(module):
        name = attribute_of(call, "callee")
        kind = str(attribute_of(function, "ktir.kind", "host"))
        reason = str(attribute_of(function, "ktir.reason", _REASONS.get(kind, "")))
        if kind == "host":  # named for the model's op, whatever it was decomposed into
            ops = [(str(op), call.location) for op in attribute_of(function, "ktir.ops", [name])]
        else:
            ops = [(inner.name, inner.location) for inner in read_function(function).calls]
        work += [HostWork(kind, op, source_of(location), reason) for op, location in ops]
    return work


def host_op_calls(module: ir.Operation) -> list[tuple[ir.Operation, ir.Operation]]:
    """Each graph break: the call, and the function that it calls."""
    return [pair for pair in _calls(module) if attribute_of(pair[1], "ktir.kind", "host") == "host"]


def weight_bytes_of(module: ir.Operation) -> WeightBytes:
    """A host op also holds the weights from which its operands were made at load time."""
    arguments = zip(body(main_of(module)).arguments, arguments_of(module), strict=True)
    used = {value for value, each in arguments if each.kind == "weight" and any(value.uses)}
    weights = defaultdict(set, {value: {value} for value in used})
    breaks = host_op_calls(module)
    for call, function in _calls(module) if breaks else ():
        if attribute_of(function, "ktir.kind") == "load":
            for result, positions in zip(call.results, dependences_of(function), strict=True):
                weights[result].update(*(weights[call.operands[n]] for n in positions))
    held = {weight for call, _ in breaks for value in call.operands for weight in weights[value]}
    return WeightBytes(sum(map(host_bytes, used)), sum(map(host_bytes, held)))


def dependences_of(function: ir.Operation) -> list[list[int]]:
    """For each result of a host function, the positions of the arguments that it depends on."""
    arguments, calls, results, _ = read_function(function)
    sources = {slot: {position} for position, slot in enumerate(arguments)}
    for call in calls:
        used = set[int]().union(*(sources.get(slot, ()) for slot in leaves(call.args, Slot)))
        sources.update(dict.fromkeys(filter(None, call.results), used))
    return [sorted(sources.get(slot, ())) for slot in results]


def host_bytes(host: ir.Value) -> int:
    shape, dtype = host_info(host.type)
    return prod(shape) * dtype.itemsize


def _calls(module: ir.Operation) -> list[tuple[ir.Operation, ir.Operation]]:
    known, ops = functions(module), ops_in(main_of(module))
    on_host = {name: f for name, f in known.items() if attribute_of(f, "ktir.kind") != LAYER}
    named = ((op, attribute_of(op, "callee")) for op in ops if op.name == "func.call")
    return [(op, on_host[name]) for op, name in named if name in on_host]


def host_functions(module: ir.Operation) -> dict[str, ir.Operation]:
    kinds = {name: (f, attribute_of(f, "ktir.kind")) for name, f in functions(module).items()}
    return {name: f for name, (f, kind) in kinds.items() if kind not in (None, LAYER)}
