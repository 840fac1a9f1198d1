from torch_mlir import ir

from ktir.dialect.module import target_of
from ktir.passes.framework.base import Pass
from ktir.passes.framework.dataflow_io import editing
from ktir.planning.folds.spans import move_unsplittable_dims_inward


class MoveUnsplittableDimsInward(Pass):
    """Where no fold could bring a span within the limit, move the dims that none can cut inward.

    Before:  a restickify that takes 64 rows at a time, of a tensor whose rows are outermost
    After:   the same, with the rows innermost
    """

    name = "ktir-move-unsplittable-dims-inward"
    accepts = ("sticks",)

    def run(self, module: ir.Operation) -> None:
        with editing(module) as flow:
            move_unsplittable_dims_inward(flow, target_of(module))
