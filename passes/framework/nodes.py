"""One op as the planner's plain data, and back."""

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

from torch_mlir import ir
from torch_mlir.rewrite import PatternRewriter

from ktir.dialect.attributes import (
    Placement,
    fold_attribute,
    layout_type,
    memory_attribute,
    plan_attribute,
    read_memory,
    read_plan,
    tensor_info,
)
from ktir.dialect.bindings import attribute_of, foreign_attributes, functions
from ktir.dialect.compute import create_compute, operands_of, read_compute
from ktir.dialect.layers import is_passed
from ktir.dialect.locations import source_of
from ktir.dialect.ops import COLLECTIVES, EmptyOp, UploadOp
from ktir.dialect.schedule import fold_of
from ktir.layout import Layout
from ktir.machine.options import Options
from ktir.opfuncs import Kind
from ktir.planning.dataflow import Node, Origin, Value
from ktir.support.memo import memoized


def value_of(handle: ir.Value) -> Value:
    origin = origin_of(handle)
    is_table = origin is Origin.CONSTANT and "table" in handle.owner.attributes
    return Value(_layout_or_default(handle.type), origin, handle, is_table=is_table)


@memoized
def _layout_or_default(type: ir.Type) -> Layout:
    shape, format, layout = tensor_info(type)
    return layout or Layout.of(shape, format)


def origin_of(handle: ir.Value) -> Origin:
    if is_passed(handle):
        return Origin.PASSED
    if isinstance(upload := handle.owner, COLLECTIVES):
        return Origin.INPUT
    if not isinstance(upload, UploadOp):
        return Origin.EMPTY if isinstance(upload, EmptyOp) else Origin.COMPUTED
    host, function = upload.operands[0], upload.operation.parent
    is_argument = isinstance(host, ir.BlockArgument)
    stated = function.attributes.get("arg_attrs") if is_argument else None
    fields = {} if stated is None else stated[host.arg_number]
    kind = fields["ktir.kind"].value if "ktir.kind" in fields else None
    if "resident" in upload.attributes:
        return Origin.STATE if kind == "buffer" else Origin.CONSTANT
    if name := None if is_argument else attribute_of(host.owner, "callee"):
        kind = attribute_of(functions(function.parent)[name], "ktir.kind")
    prepared = kind in ("prep", "load")
    rigid = "limit" in upload.attributes or tensor_info(handle.type).format.is_narrow
    return Origin.PREPARED if prepared or rigid else Origin.INPUT


def node_of(op: ir.Operation, read: Callable[[ir.Value], Value] = value_of) -> Node:
    """Reads a device op as a `Node`. `read` finds the `Value` behind each operand."""
    compute, (operands, into), attributes = read_compute(op), operands_of(op), op.attributes
    node = Node(compute, list(map(read, operands)), value_of(op.result), into and read(into))
    node.source, node.is_new = op, False
    if "fold" in attributes:
        node.fold = fold_of(op, len(compute.sizes))
    if "plan" in attributes:
        node.choice = read_plan(attributes["plan"])
    if "memory" in attributes and (memory := read_memory(attributes["memory"])).in_lx:
        node.result.lx_address = memory.address
    return node


def pins_of(node: Node, options: Options) -> list[tuple[str, tuple[int, ...]]]:
    """Lists the pinned splits whose patterns match a matmul's module. The first one counts."""
    opfunc = node.compute.opfunc
    if not options.splits or opfunc.kind is not Kind.CONTRACTION or opfunc.windowed:
        return []
    path = source_of(node.source.location).module
    return [pin for pin in options.splits if fnmatchcase(path, pin[0])]


def build(node: Node) -> ir.Operation:
    """Create a node's op at the insertion point, in place of any that made its result before."""
    result, old = node.result, node.result.handle
    operands, into = [value.handle for value in node.operands], node.into and node.into.handle
    with node.source.location:
        op = create_compute(node.compute, operands, layout_type(result.layout), into)
    for name, attribute in () if node.is_helper else foreign_attributes(node.source).items():
        op.attributes[name] = attribute
    annotate(op, node)
    result.handle = op.result
    if old is not None:
        old.replace_all_uses_with(result.handle)
    return op


def annotate(op: ir.Operation, node: Node) -> None:
    address = node.result.lx_address
    wanted = {
        "fold": node.fold and fold_attribute(node.fold, len(node.compute.sizes)),
        "plan": node.choice and plan_attribute(node.choice),
        "memory": None if address is None else memory_attribute(Placement("lx", address)),
    }
    attributes = op.attributes
    for name, attribute in wanted.items():
        if attribute is not None:
            attributes[name] = attribute
        elif name in attributes:
            del attributes[name]


def replace_with(nodes: Sequence[Node], op: ir.Operation, rewriter: PatternRewriter) -> None:
    """Build nodes in place of an op. One of them must make the op's result."""
    with rewriter.ip:
        for node in nodes:
            build(node)
    rewriter.erase_op(op)
