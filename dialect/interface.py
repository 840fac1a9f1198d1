"""What `main` asks of the host: its arguments, and the functions that it calls."""

from typing import NamedTuple

from torch_mlir import ir

from ktir.dialect.aten import read_function
from ktir.dialect.attributes import HostInfo, host_info
from ktir.dialect.bindings import attribute_of, body, children, functions
from ktir.dialect.locations import Source, source_of
from ktir.dialect.module import main_of
from ktir.errors import Error

_REASONS = {
    "load": "it depends on no input",
    "prep": "it prepares indices, masks or positions",
    "host": "it has no lowering",
}


class Argument(NamedTuple):
    name: str
    kind: str
    info: HostInfo


class HostWork(NamedTuple):
    """One ATen op that is not on the device. `kind` is "load", "prep" or "host"."""

    kind: str
    op: str
    source: Source
    reason: str


def arguments_of(module: ir.Operation) -> list[Argument]:
    main = main_of(module)
    values = list(body(main).arguments)
    attributes = attribute_of(main, "arg_attrs") or [{}] * len(values)
    arguments = [
        Argument(
            str(stated.get("ktir.name", f"arg{position}")),
            str(stated.get("ktir.kind", "input")),
            host_info(value.type),
        )
        for position, (value, stated) in enumerate(zip(values, attributes, strict=True))
    ]
    names = set()
    for name, kind, _ in arguments:
        if kind not in ("input", "weight", "buffer"):
            raise Error(f"the ktir.kind of {name} must be input, weight or buffer, not {kind}")
        if (name, kind == "input") in names:
            raise Error(f"@main has two arguments named {name}")
        names.add((name, kind == "input"))
    return arguments


def host_work_of(module: ir.Operation) -> list[HostWork]:
    known = functions(module)
    work = []
    for call in children(main_of(module)):
        if call.name == "func.call":
            function = known[name := attribute_of(call, "callee")]
            kind = str(attribute_of(function, "ktir.kind", "host"))
            reason = str(attribute_of(function, "ktir.reason", _REASONS.get(kind, "")))
            if kind == "host":  # named for the model's op, whatever it was decomposed into
                ops = [
                    (str(op), call.location) for op in attribute_of(function, "ktir.ops", [name])
                ]
            else:
                ops = [(inner.name, inner.location) for inner in read_function(function).calls]
            work += [HostWork(kind, op, source_of(location), reason) for op, location in ops]
    return work
