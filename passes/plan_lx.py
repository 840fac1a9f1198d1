from torch_mlir import ir

from ktir.dialect.module import options_of, target_of
from ktir.passes.base import Pass
from ktir.passes.dataflow_io import editing
from ktir.planning.scratchpad import plan_scratchpad


class PlanLx(Pass):
    """Keep tensors in LX where their writer and readers give each core the same slice.

    Before:  softmax's five ops, each reading and writing LPDDR5
    After:   a copy of the input and every intermediate with memory = {space = "lx", address}

    A pointwise result takes over an input that dies with it. Nothing is placed if the module's
    `lx_planning` is off.
    """

    name = "ktir-plan-lx"
    accepts = ("spmd",)

    def run(self, module: ir.Operation) -> None:
        with editing(module) as flow:
            joint = any(node.decisions for node in flow.nodes)
            for node in flow.nodes:
                node.decisions = ()
            placed = any(node.result.lx_address is not None for node in flow.nodes)
            if options_of(module).lx_planning and not placed:
                plan_scratchpad(flow, target_of(module), joint)
