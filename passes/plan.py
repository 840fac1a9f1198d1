from torch_mlir import ir

from ktir.dialect.module import options_of, target_of
from ktir.passes.base import Pass
from ktir.passes.dataflow_io import editing, sort_into_phases
from ktir.planning.planner import plan_jointly


class Plan(Pass):
    """Choose sticks, op order, splits and time loops together, for least modelled time.

    Before:  ktir.compute
    After:   ktir.compute {plan = {lane = 1, steps = [{position = 0, core = [[0, 32]]}]}}

    Nothing is recorded under `planner = "baseline"`, or if the baseline's plan is as fast.
    """

    name = "ktir-plan"
    accepts = ("graph",)

    def run(self, module: ir.Operation) -> None:
        options = options_of(module)
        if options.planner == "joint":
            sort_into_phases(module)
            with editing(module) as graph:
                plan_jointly(graph, target_of(module), options.lx_planning)
