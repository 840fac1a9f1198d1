"""Short spellings for MLIR's Python bindings, which also steer around their slow paths."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any

from torch_mlir import ir

from ktir.dialect.locations import source_of
from ktir.errors import Error

LAYER = "layer"
"""The `ktir.kind` of a function of device work. Functions of other kinds run on the host."""


def to_attribute(value: Any) -> ir.Attribute:
    """The attribute for a plain Python value: a number, string, map, list or dictionary."""
    match value:
        case ir.Attribute():
            return value
        case bool():
            return ir.BoolAttr.get(value)
        case int():
            return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)
        case float():
            return ir.FloatAttr.get_f64(value)
        case str():
            return ir.StringAttr.get(value)
        case ir.AffineMap():
            return ir.AffineMapAttr.get(value)
        case ir.IntegerSet():
            return ir.IntegerSetAttr.get(value)
        case ir.Type():
            return ir.TypeAttr.get(value)
        case Mapping():
            return ir.DictAttr.get({key: to_attribute(item) for key, item in value.items()})
    return ir.ArrayAttr.get([to_attribute(item) for item in value])


def from_attribute(attribute: ir.Attribute) -> Any:
    """The inverse of `to_attribute`, with tuples for lists. Other attributes pass unchanged."""
    match attribute := attribute.maybe_downcast():
        case ir.ArrayAttr():
            return tuple(from_attribute(item) for item in attribute)
        case ir.DenseI64ArrayAttr() | ir.DenseI32ArrayAttr():
            return tuple(attribute)
        case ir.DictAttr():
            return {entry.name: from_attribute(entry.attr) for entry in attribute}
        case ir.BoolAttr() | ir.IntegerAttr() | ir.FloatAttr() | ir.StringAttr():
            return attribute.value
        case ir.AffineMapAttr() | ir.FlatSymbolRefAttr() | ir.TypeAttr():
            return attribute.value
    return attribute


def attribute_of(op: ir.Operation, name: str, default: object = None) -> Any:
    """An op's attribute as a plain value."""
    attribute = op.attributes.get(name)
    return default if attribute is None else from_attribute(attribute)


def create(
    kind: "str | type[ir.OpView]",
    operands: Sequence[ir.Value] = (),
    results: Sequence[ir.Type] = (),
    attributes: Mapping[str, object] | None = None,
    regions: int = 0,
) -> ir.Operation:
    """Build an op at the current insertion point. Attributes that are None are left out."""
    converted = {k: to_attribute(v) for k, v in (attributes or {}).items() if v is not None}
    name = kind if isinstance(kind, str) else kind.OPERATION_NAME
    return ir.Operation.create(
        name, list(results), list(operands), converted, regions=regions
    ).operation


@contextmanager
def region_of(op: ir.Operation, types: Sequence[ir.Type] = ()) -> Iterator[list[ir.Value]]:
    """Give an op's first region a block, and build inside it."""
    block = ir.Block.create_at_start(op.regions[0], list(types))
    with ir.InsertionPoint(block):
        yield list(block.arguments)


def constant(value: ir.Attribute) -> ir.Value:
    return create("arith.constant", [], [value.type], {"value": value}).result


def index_constant(number: int) -> ir.Value:
    return constant(ir.IntegerAttr.get(ir.IndexType.get(), number))


def segment_sizes(*sizes: int) -> dict[str, ir.Attribute]:
    """The attribute that tells an op's variadic and optional operands apart."""
    return {"operandSegmentSizes": ir.DenseI32ArrayAttr.get(list(sizes))}


def ops_in(op: ir.Operation) -> list[ir.Operation]:
    """The ops directly inside an op, in order. Iterating a block is ten times slower."""
    found = []

    def visit(inner: ir.Operation) -> ir.WalkResult:
        if inner == op:
            return ir.WalkResult.ADVANCE
        found.append(inner)
        return ir.WalkResult.SKIP

    op.walk(visit, ir.WalkOrder.PRE_ORDER)
    return found


def children(op: ir.Operation) -> list[ir.Operation]:
    """Lists the ops inside an op, with each kernel and time loop replaced by the ops that it holds.

    The ops of a layer follow its first call, so each op is met once however often it runs.
    """
    found, callees = [], set[str]()
    for inner in ops_in(op):
        name = inner.name
        found += children(inner)[:-1] if name in ("ktir.kernel", "ktir.time_loop") else [inner]
        if name == "func.call" and (callee := attribute_of(inner, "callee")) not in callees:
            callees.add(callee)
            if attribute_of(op, "ktir.kind") != LAYER and (layer := layer_called_by(inner)):
                found += children(layer)[:-1]
    return found


def layer_called_by(call: ir.Operation) -> ir.Operation | None:
    """The layer that a `func.call` directly inside a function calls, if it calls one."""
    module, name = call.parent.parent, attribute_of(call, "callee")
    if module is None or module.name != "builtin.module" or name not in ir.SymbolTable(module):
        return None
    callee = ir.SymbolTable(module)[name].operation
    return callee if attribute_of(callee, "ktir.kind") == LAYER else None


def users(value: ir.Value) -> list[ir.Operation]:
    """The op behind each use of a value."""
    return [use.owner.operation for use in value.uses]


def foreign_attributes(op: ir.Operation) -> dict[str, ir.Attribute]:
    """Returns the attributes of other dialects, such as `my.note`, which passes keep."""
    attributes = op.attributes
    names = (name for name in attributes if "." in name and not name.startswith("ktir."))
    return {name: attributes[name] for name in names}


def functions(module: ir.Operation) -> dict[str, ir.Operation]:
    """A module's functions by name."""
    return {attribute_of(op, "sym_name"): op for op in ops_in(module) if op.name == "func.func"}


def body(op: ir.Operation) -> ir.Block:
    return op.regions[0].blocks[0]


def erase_unused(ops: Iterable[ir.Operation]) -> None:
    """Erase, last first, the ops whose results nothing uses. Erasing any other would crash."""
    for op in reversed(list(ops)):
        if not any(True for result in op.results for _ in result.uses):
            op.erase()


class OpError(Error):
    """An error about one op, which a driver reports as a diagnostic at its location."""

    def __init__(self, op: ir.Operation, message: str) -> None:
        self.location, self.message = op.location, f"'{op.name}' op {message}"
        source = source_of(self.location)
        super().__init__(f"{source}: {self.message}" if any(source) else self.message)


class OpWarning(UserWarning):
    """A warning about one op, which a driver reports as a diagnostic at its location."""

    def __init__(self, op: ir.Operation, message: str) -> None:
        self.location, self.message = op.location, message
        source = source_of(self.location)
        super().__init__(f"{source}: {message}" if any(source) else message)


def verifier(check: Callable[[ir.Operation], None]) -> "staticmethod[[ir.Operation], bool]":
    """Make an op's verifier from a function that raises `ktir.Error` to refuse it.

    Name it `verify_region_invariants`: `verify_invariants` runs before the fields are checked.
    """

    @wraps(check)
    def verify(op: ir.Operation) -> bool:
        try:
            check(op.operation)
        except Error as error:
            op.location.emit_error(f"'{op.operation.name}' op {error}")
            return False
        return True

    return staticmethod(verify)
