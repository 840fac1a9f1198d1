"""Sending an op's result through a tensor of its own, which has a dim for each parallel loop."""

from ktir.compute import Compute, plain_access
from ktir.layout import Layout
from ktir.machine.formats import Format
from ktir.opfuncs import OpFunc
from ktir.planning.dataflow import Node
from ktir.planning.sticks.routes import SPARSE, Stick, layout_with_stick


def staging_layout(node: Node, format: Format) -> Layout:
    loops, lane = node.compute.parallel, node.geometry.result.lane
    stick = Stick(loops.index(lane), node.result.layout.staggered) if lane in loops else SPARSE
    return layout_with_stick(tuple(node.compute.sizes[loop] for loop in loops), format, stick)


def from_staging(compute: Compute, opfunc: OpFunc) -> Compute:
    """Returns the pointwise op that reads staging tensors, and writes where `compute` did."""
    loops = compute.parallel
    result = tuple(
        s._replace(terms=tuple((loops.index(n), step) for n, step in s.terms))
        for s in compute.result
    )
    inputs = (plain_access(range(len(loops))),) * opfunc.arity
    return Compute(opfunc, tuple(compute.sizes[loop] for loop in loops), inputs, result)
