"""Layers: the functions of device work that `@main` calls, each compiled once however often.

A layer is a private function with `ktir.kind = "layer"`. It calls no other function. Its ops have
the locations of its first call, so an op at `layers.0.mlp` is at `layers.7.mlp` in a call whose own
location is `layers.7`.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch_mlir import ir

from ktir.dialect.bindings import LAYER, attribute_of, body, create, functions, ops_in
from ktir.dialect.locations import Source, source_of
from ktir.dialect.module import main_of


class Renaming(NamedTuple):
    """Turns the module paths of a layer's ops into those of one call."""

    old: str = ""
    new: str = ""

    @classmethod
    def of(cls, layer: ir.Location, call: ir.Location) -> "Renaming":
        return cls(source_of(layer).module, source_of(call).module)

    def path(self, path: str) -> str:
        is_inside = self.old != self.new and f"{path}.".startswith(f"{self.old}.")
        return self.new + path[len(self.old) :] if is_inside else path

    def source(self, source: Source) -> Source:
        return source._replace(module=self.path(source.module))

    def location(self, location: ir.Location) -> ir.Location:
        if self.old == self.new or not isinstance(location, ir.NameLoc):
            return location
        return ir.Location.name(self.path(location.name_str), location.child_loc)


UNCHANGED = Renaming()


def layers_of(module: ir.Operation) -> dict[str, ir.Operation]:
    known = functions(module).items()
    return {name: each for name, each in known if attribute_of(each, "ktir.kind") == LAYER}


def device_functions(module: ir.Operation) -> list[ir.Operation]:
    """Every function that holds device work: the layers, and then `@main`."""
    return [*layers_of(module).values(), main_of(module)]


def calls_of(module: ir.Operation) -> dict[ir.Operation, ir.Operation]:
    """Each call of a layer in `@main`, in order, with that layer."""
    layers = layers_of(module)
    calls = (op for op in ops_in(main_of(module)) if op.name == "func.call") if layers else ()
    named = ((call, attribute_of(call, "callee")) for call in calls)
    return {call: layers[name] for call, name in named if name in layers}


def is_boundary(op: ir.Operation) -> bool:
    """Whether an op that reads a device tensor passes it to a layer, or back from one."""
    return op.name in ("func.call", "func.return")


def is_passed(value: ir.Value) -> bool:
    """Whether a device tensor is an argument of its layer, or a result of a call."""
    owner = value.owner
    if isinstance(owner, ir.Block):
        return bool(owner.owner.operation.name == "func.func")
    return bool(owner.operation.name == "func.call")


def build_function(name: str, inputs: Sequence[ir.Type], **attributes: object) -> ir.Operation:
    """Builds an empty function, to which `finish_function` gives its results."""
    fields = {"sym_name": name, "function_type": ir.FunctionType.get(inputs, []), **attributes}
    function = create("func.func", attributes=fields, regions=1)
    function.regions[0].blocks.append(*inputs)
    return function


def build_layer(name: str, inputs: Sequence[ir.Type], **attributes: object) -> ir.Operation:
    stated = {"sym_visibility": "private", "ktir.kind": LAYER} | attributes
    return build_function(name, inputs, **stated)


def finish_function(function: ir.Operation, results: Sequence[ir.Value]) -> None:
    with ir.InsertionPoint(body(function)):
        create("func.return", results)
    refresh_type(function)


def refresh_type(function: ir.Operation) -> None:
    """Makes a function's type agree with its arguments and with what it returns."""
    block = body(function)
    results = block.operations[-1].operands
    type = ir.FunctionType.get(list(block.arguments.types), [each.type for each in results])
    function.attributes["function_type"] = ir.TypeAttr.get(type)


def build_call(function: ir.Operation, operands: Sequence[ir.Value]) -> ir.Operation:
    callee = {"callee": ir.FlatSymbolRefAttr.get(attribute_of(function, "sym_name"))}
    return create("func.call", operands, attribute_of(function, "function_type").results, callee)
