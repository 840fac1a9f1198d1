from torch_mlir import ir

from ktir.dialect.locations import source_of
from ktir.dialect.module import options_of, target_of
from ktir.passes.framework.base import Pass
from ktir.passes.framework.dataflow_io import editing
from ktir.planning.folds.spans import refuse_overlong
from ktir.planning.planner import search_folds


class SearchFolds(Pass):
    """Search for the splits and time loops of all ops together, for the least modelled time.

    Before:  a chain of ops over tensors that are larger than LX, on one core
    After:   the chain in one `ktir.time_loop`, with each op split alike over 32 cores

    Folds that the ops already have stand, unless one is missing or needs more cores than there are.
    """

    name = "ktir-search-folds"
    accepts = ("sticks",)
    produces = "spmd"

    def run(self, module: ir.Operation) -> None:
        target = target_of(module)
        with editing(module) as flow:
            refuse_overlong(flow, target, lambda node: source_of(node.source.location))
            if not all(node.fold and node.fold.cores <= target.cores for node in flow.nodes):
                search_folds(flow, target, options_of(module).lx_planning)
