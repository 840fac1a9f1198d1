"""A pointer cannot count half bytes, so int4 is loaded and stored as bytes, and shifted."""

from torch_mlir import ir

from ktir.dialect.bindings import constant, create, region_of
from ktir.machine.formats import I8
from ktir.passes.lower_to_loops.nest import NestOperand
from ktir.passes.lower_to_loops.storage import element_type, tensor_of
from ktir.passes.lower_to_loops.structured import generic
from ktir.passes.lower_to_loops.tiles import shape_of


def unpack(stored: ir.Value, view: NestOperand) -> ir.Value:
    """Spreads a loaded tile of int4 to one element in each byte, keeping its sign."""
    if view.nibble is None:
        return stored
    axes = view.element_axes
    result = tensor_of(shape_of(axes), I8)
    operands = [stored, _bytes("[4, 0]", (2,)), create("tensor.empty", [], [result]).result]
    op = generic(axes, operands, [view.axes, (view.nibble,), axes], result)
    with region_of(op, [element_type(I8)] * 3) as (byte, shift, _):
        create("linalg.yield", [_op("shrsi", _op("shli", byte, shift), _number(4))])
    return op.result


def pack(elements: ir.Value, view: NestOperand) -> ir.Value:
    """Joins the elements of a tile of int4 in pairs, for storing. Other tiles stay as they are."""
    if view.nibble is None:
        return elements
    axes, shape = view.element_axes, shape_of(view.axes)
    operands = [elements, _bytes("[0, 4]", (2,)), _bytes("0", shape)]
    op = generic(axes, operands, [axes, (view.nibble,), view.axes], tensor_of(shape, I8))
    with region_of(op, [element_type(I8)] * 3) as (element, shift, byte):
        nibble = _op("shli", _op("andi", element, _number(0xF)), shift)
        create("linalg.yield", [_op("ori", byte, nibble)])
    return op.result


def _op(name: str, left: ir.Value, right: ir.Value) -> ir.Value:
    return create(f"arith.{name}", [left, right], [left.type]).result


def _number(number: int) -> ir.Value:
    return constant(ir.IntegerAttr.get(element_type(I8), number))


def _bytes(contents: str, shape: tuple[int, ...]) -> ir.Value:
    return constant(ir.Attribute.parse(f"dense<{contents}> : {tensor_of(shape, I8)}"))
