from torch_mlir import ir

from ktir.dialect.module import target_of
from ktir.fold import Fold
from ktir.passes.base import Pass
from ktir.passes.dataflow_io import editing
from ktir.planning import baseline
from ktir.planning.planner import fold_each


class SpanReduction(Pass):
    """Split each op just enough that no core spans more of a tensor than the limit.

    Before:  8192x32768 @ 32768x4096, whose first operand is 512 MiB, on one core
    After:   K split 4 ways and N 2 ways

    Leaves alone: ops with a `plan`, and ops that no split can help.
    """

    name = "ktir-span-reduction"
    accepts = ("sticks",)

    def run(self, module: ir.Operation) -> None:
        target = target_of(module)
        with editing(module) as flow:
            fold_each(flow, target, baseline.reduce_span, planned=lambda fold: Fold(time=fold.time))
