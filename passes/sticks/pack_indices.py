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

LX_SHARE = 8
"""The rows for one stick of a shared gather's indices may take one part in this many of LX."""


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
    """Tells whether an op can read this operand as indices that are packed into sticks.

    The op must read the whole list, in whole sticks or in less than one, and no fold may need to
    cut a stick of it.
    """
    if not isinstance(op, ComputeOp) or not op.compute.index or operand != len(op.compute.inputs):
        return False
    (subscript,) = op.compute.index
    if op.compute.spread and all(each.step % I32.lanes == 0 for each in subscript.advances):
        subscript = subscript._replace(advances=())
    if not subscript.terms or subscript != Subscript.of(loop := subscript.loops[0]):
        return False
    count = op.compute.sizes[loop]
    geometry, target = node_of(op).geometry, target_of(module_of(op))
    if op.compute.spread:
        # On each trip, each core takes whole sticks of indices, and their rows must suit its LX.
        rows = I32.lanes * geometry.result.layout.bytes // count
        is_even = count % (I32.lanes * target.cores) == 0
        return is_even and rows * LX_SHARE <= target.lx_bytes
    fits = not overlong(geometry, target)
    return (count < I32.lanes or count % I32.lanes == 0) and fits
