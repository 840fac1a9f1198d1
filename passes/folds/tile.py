from torch_mlir import ir

from ktir.dialect.locations import source_of
from ktir.dialect.module import target_of
from ktir.passes.framework.base import Pass
from ktir.passes.framework.dataflow_io import editing
from ktir.passes.sticks.peel_reductions import PeelReductions
from ktir.planning.folds import baseline
from ktir.planning.folds.spans import refuse_overlong
from ktir.planning.planner import fold_each


class Tile(Pass):
    """Put a time loop around each op whose span no split can make legal.

    Before:  mul over 32x8192x17408, which no split brings within the span limit
    After:   the same op in a `ktir.time_loop` of 64 trips, with a fold that says what each takes
    """

    name = "ktir-tile"
    accepts = ("sticks",)

    def run(self, module: ir.Operation) -> None:
        target = target_of(module)
        PeelReductions().run(module)
        with editing(module) as flow:
            refuse_overlong(flow, target, lambda node: source_of(node.source.location))
            fold_each(flow, target, baseline.tile)
