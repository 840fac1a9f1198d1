from torch_mlir import ir

from ktir.dialect.locations import source_of
from ktir.dialect.module import is_searched, options_of, target_of
from ktir.passes.framework.base import Pass
from ktir.passes.framework.dataflow_io import editing
from ktir.passes.sticks.peel_reductions import PeelReductions
from ktir.planning.folds import baseline
from ktir.planning.folds.spans import refuse_overlong
from ktir.planning.planner import fold_all, fold_each


class Tile(Pass):
    """Put time loops around ops, so that intermediates fit in LX and spans stay legal.

    Before:  mul over 32x8192x17408, which no split brings within the span limit
    After:   the same op in a `ktir.time_loop` of 64 trips, with a fold that says what each takes

    In a module that is `ktir.searched`, time loops and splits are searched for together, so a chain
    of ops shares a time loop, and each op has its whole fold. Otherwise an op is tiled only for its
    span.
    """

    name = "ktir-tile"
    accepts = ("sticks",)

    def run(self, module: ir.Operation) -> None:
        target, joint = target_of(module), is_searched(module)
        if not joint:
            PeelReductions().run(module)
        with editing(module) as flow:
            refuse_overlong(flow, target, lambda node: source_of(node.source.location))
            if not joint:
                fold_each(flow, target, baseline.tile)
            elif not all(node.fold for node in flow.nodes):
                fold_all(flow, target, options_of(module).lx_planning, joint)
