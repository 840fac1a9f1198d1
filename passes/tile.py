from torch_mlir import ir

from ktir.dialect.module import target_of
from ktir.fold import Fold
from ktir.passes.base import Pass
from ktir.passes.dataflow_io import editing
from ktir.planning import baseline
from ktir.planning.planner import fold_each
from ktir.planning.spans import peel_reductions, refuse_overlong


class Tile(Pass):
    """Put time loops around ops, so that intermediates fit in LX and spans stay legal.

    Before:  mul over 32x8192x17408, which no split brings within the span limit
    After:   the same op with `loop = 0` and a fold of 64 trips

    Chains of ops share the loops that their `plan` gives. An op without one is tiled only for
    its span; a reduction whose long dim is the reduced one is cut into pieces instead.
    """

    name = "ktir-tile"
    accepts = ("sticks",)

    def run(self, module: ir.Operation) -> None:
        target = target_of(module)
        with editing(module) as flow:
            refuse_overlong(flow, target)
            peel_reductions(flow, target)
            fold_each(flow, target, baseline.tile, planned=lambda fold: Fold(time=fold.time))
