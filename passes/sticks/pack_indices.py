from torch_mlir import ir

from ktir.compute import Subscript
from ktir.dialect.attributes import layout_type
from ktir.dialect.module import target_of
from ktir.dialect.ops import ComputeOp, UploadOp
from ktir.dialect.schedule import layout_of
from ktir.layout import UNIT, Layout
from ktir.machine.formats import I32
from ktir.passes.framework.nodes import node_of
from ktir.passes.framework.patterns import Pattern, Rewriter, module_of
from ktir.planning.folds.spans import overlong


class PackIndices(Pattern):
    """Upload indices 32 to a stick, as Torch-Spyre does, where every reader can take them so.

    Before:  64 indices in 64 sticks
    After:   64 indices in 2 sticks
    Leaves alone: a list of 100, which could be padded only with indices that pick further rows.
    """

    name = "ktir-pack-indices"
    accepts = ("sticks",)
    roots = (UploadOp,)
    greedy = False

    def rewrite(self, op: UploadOp, rewriter: Rewriter) -> bool:
        layout = layout_of(op.result)
        if layout.format is not I32 or layout.stick != UNIT or len(layout.shape) != 1:
            return False
        if not all(_takes_packed(use.owner, use.operand_number) for use in op.result.uses):
            return False
        op.result.set_type(layout_type(Layout.of(layout.shape, I32)))
        return True


def _takes_packed(op: ir.OpView, operand: int) -> bool:
    """It reads one whole list, in whole sticks or in less than one, and needs no time loop."""
    if not isinstance(op, ComputeOp) or not op.compute.index or operand != len(op.compute.inputs):
        return False
    if op.compute.spread:  # each core would need a whole stick of them
        return False
    (subscript,) = op.compute.index
    if not subscript.terms or subscript != Subscript.of(loop := subscript.loops[0]):
        return False
    count = op.compute.sizes[loop]
    fits = not overlong(node_of(op).geometry, target_of(module_of(op)))
    return (count < I32.lanes or count % I32.lanes == 0) and fits
