"""Respelling a `linalg.generic` so that other tools keep its precision, or take it at all."""

from torch_mlir import ir

from ktir.dialect.bindings import attribute_of, body, children, constant, create, segment_sizes
from ktir.upstream.builders import elementwise, producer, replace, users

_ROUNDS_ONCE = ("arith.addf", "arith.subf", "arith.mulf")
"""On float16 inputs, these give the same bits in float16 as in float32 followed by rounding."""


def is_widened_float16(generic: ir.Operation) -> bool:
    """Whether a generic maps elements that were widened from float16 to ones rounded to it."""
    widened = [producer(operand, "arith.extf") for operand in generic.operands[:-1]]
    uses, written = users(generic.result), attribute_of(generic, "indexing_maps")[-1]
    if not all(widened) or [use.name for use in uses] != ["arith.truncf"]:
        return False
    ends = [*(op.operands[0] for op in widened if op), uses[0].result]
    halves = all(isinstance(end.type.element_type, ir.F16Type) for end in ends)
    return halves and bool(written == ir.AffineMap.get_identity(written.n_dims))


def narrow_arithmetic(generic: ir.Operation) -> None:
    """Do one sum, difference or product in float16."""
    ops = children(generic)
    if (
        len(ops) != 2
        or ops[0].name not in _ROUNDS_ONCE
        or list(ops[0].operands) != list(body(generic).arguments)[:-1]
        or ops[1].operands[0] != ops[0].result
        or not is_widened_float16(generic)
    ):
        return
    (rounding,), (*maps, _) = users(generic.result), attribute_of(generic, "indexing_maps")
    attributes = {name: ops[0].attributes[name] for name in ops[0].attributes}

    def element(*elements: ir.Value) -> ir.Value:
        return create(ops[0].name, elements[:-1], [elements[0].type], attributes).result

    with ir.InsertionPoint(generic):
        inputs = [operand.owner.operands[0] for operand in generic.operands[:-1]]
        replace(rounding, elementwise(inputs, maps, rounding.result.type, element))


def hoist_constants(generic: ir.Operation) -> None:
    """Make each float constant in the body an input. ktir-cpu rounds scalars to float16."""
    constants = [op for op in children(generic) if op.name == "arith.constant"]
    constants = [op for op in constants if isinstance(op.result.type, ir.FloatType)]
    if not constants:
        return
    *inputs, start = generic.operands
    *maps, written = attribute_of(generic, "indexing_maps")
    block, elements = body(generic), {}
    with ir.InsertionPoint(generic):
        for op in constants:
            if (number := op.attributes["value"]) not in elements:
                scalar = ir.RankedTensorType.get([], number.type)
                inputs.append(constant(ir.DenseElementsAttr.get_splat(scalar, number)))
                maps.append(ir.AffineMap.get(written.n_dims, 0, []))
                elements[number] = block.add_argument(number.type, op.location)
            replace(op, elements[number])
        # The result's element has to stay the last argument.
        position = len(inputs) - len(elements)
        so_far = block.arguments[position]
        so_far.replace_all_uses_with(block.add_argument(so_far.type, generic.location))
        block.erase_argument(position)
        attributes = {
            "indexing_maps": [*maps, written],
            "iterator_types": generic.attributes["iterator_types"],
            **segment_sizes(len(inputs), 1),
        }
        op = create(generic.name, [*inputs, start], [start.type], attributes, regions=1)
    block.append_to(op.regions[0])
    replace(generic, op.result)
