from torch_mlir import ir

from ktir.dialect.bindings import foreign_attributes, users
from ktir.dialect.module import target_of
from ktir.dialect.ops import ComputeOp, TimeLoopOp, YieldOp
from ktir.opfuncs import IDENTITY, Kind
from ktir.passes.framework.dataflow_io import refit
from ktir.passes.framework.nodes import node_of, replace_with
from ktir.passes.framework.patterns import Pattern, Rewriter, module_of, producer
from ktir.planning.dataflow import Node
from ktir.planning.sticks.copies import absorbed, overreaches


class AbsorbCopies(Pattern):
    """Let an op write through the map of the copy that is its only reader.

    Before:  %e = exp(%x[i, j]) -> [i, j];  identity(%e[i, j]) into %both[i + 64, j]
    After:   exp(%x[i, j]) into %both[i + 64, j]
    Leaves alone: a copy that the op's stick rule, or one of the back end's, would not allow.
    """

    name = "ktir-absorb-copies"
    accepts = ("sticks",)
    greedy = False

    def rewrite(self, op: ComputeOp, rewriter: Rewriter) -> bool:
        maker = producer(op.operands[0]) if op.compute.opfunc is IDENTITY else None
        if maker is None or len(users(maker.result)) > 1:
            return False
        node, copy = node_of(maker), node_of(op)
        if node.into or node.fold or maker.operation.block != op.operation.block:
            return False
        layouts, ends = (tuple(each.trimmed for each in n.layouts) for n in (node, copy))
        if (compute := absorbed(node.compute, layouts, copy.compute, ends)) is None:
            return False
        node.compute, node.result, node.into = compute, copy.result, copy.into
        if _would_spoil_carried(node, op) or overreaches(node.geometry, target_of(module_of(op))):
            return False
        for name, attribute in foreign_attributes(op).items():
            maker.attributes[name] = attribute
        replace_with([node], op, rewriter)
        rewriter.erase_op(maker)
        return True

    def finish(self, module: ir.Operation) -> None:
        refit(module)


def _would_spoil_carried(node: Node, copy: ComputeOp) -> bool:
    """Tells whether an op, moved to the place of a copy, could read an overwritten value.

    A copy that a time loop yields overwrites a carried value, after others like it have. So the op
    that takes its place may read no carried value but that one, and that one only in place.
    """
    block = copy.operation.block
    ends = [use for use in copy.result.uses if isinstance(use.owner, YieldOp)]
    if not isinstance(block.owner, TimeLoopOp) or not ends:
        return False
    carried = [
        (value.handle, access)
        for value, access in zip(node.operands, node.compute.accesses, strict=False)
        if value.handle in block.arguments
    ]
    own = list(block.arguments)[ends[0].operand_number :][:1]
    in_place = [(argument, node.compute.result) for argument in own]
    return bool(carried) and (
        node.compute.opfunc.kind is not Kind.POINTWISE or any(x not in in_place for x in carried)
    )
