"""Giving each convolution buffers that it visits whole, since the back end takes no gap in them.

A restickify onto the width pads the width of its result too: 56 columns become 64. A convolution
would have to skip the last 8, so it reads a copy that has just the 56.
"""

from dataclasses import replace

from ktir.compute import plain_access
from ktir.layout import UNIT
from ktir.machine.backend_checks import has_gap
from ktir.opfuncs import IDENTITY
from ktir.planning.dataflow import Node, Value, copy_of
from ktir.planning.sticks.routes import layout_with_stick, stick_of
from ktir.planning.sticks.staging import from_staging, staging_layout


def without_gaps(node: Node) -> list[Node]:
    """Returns a convolution, with a copy for each operand or result that has a gap."""
    *operands, result = map(has_gap, node.geometry.walks)
    before = [_copy_in(node, position) for position, gap in enumerate(operands) if gap]
    return [*before, node, _copy_out(node)] if result else [*before, node]


def _copy_in(node: Node, position: int) -> Node:
    """Crop an operand to the box that the convolution reads."""
    compute, source = node.compute, node.operands[position]
    access = tuple(
        subscript._replace(offset=0, advances=()) for subscript in compute.inputs[position]
    )
    shape = tuple(subscript.last(compute.sizes) + 1 for subscript in access)
    layout = layout_with_stick(shape, source.layout.format, stick_of(source.layout))
    order = [dim for dim in source.layout.order if dim != UNIT or layout.stick == UNIT]
    cropped = Value(replace(layout.resized({}, order), padding=source.layout.padding))
    copy = copy_of(cropped.layout)
    pairs = zip(copy.result, compute.inputs[position], strict=True)
    box = tuple(read._replace(terms=own.terms) for own, read in pairs)
    node.operands = [cropped if n == position else old for n, old in enumerate(node.operands)]
    inputs = tuple(access if n == position else old for n, old in enumerate(compute.inputs))
    node.compute = replace(compute, inputs=inputs)
    return node.helper(replace(copy, inputs=(box,)), [source], cropped)


def _copy_out(node: Node) -> Node:
    """Let the convolution write a tensor of its own, from which a copy goes where it wrote."""
    staged = Value(staging_layout(node, node.result.layout.format))
    copy = node.helper(from_staging(node.compute, IDENTITY), [staged], node.result, node.into)
    node.compute = replace(node.compute, result=plain_access(node.compute.parallel))
    node.result, node.into = staged, None
    return copy
