from torch_mlir import ir

from ktir.dialect.module import target_of
from ktir.passes.framework.base import Pass
from ktir.passes.framework.dataflow_io import editing
from ktir.planning.folds import baseline
from ktir.planning.planner import fold_each


class SpanReduction(Pass):
    """Split each op just enough that no core spans more of a tensor than the limit.

    Before:  8192x32768 @ 32768x4096, whose first operand is 512 MiB, on one core
    After:   K split 4 ways and N 2 ways

    Leaves alone: ops that no split can help.
    """

    name = "ktir-span-reduction"
    accepts = ("sticks",)

    def run(self, module: ir.Operation) -> None:
        with editing(module) as flow:
            fold_each(flow, target_of(module), baseline.reduce_span)
