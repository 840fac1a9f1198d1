from dataclasses import dataclass

from torch_mlir import ir

from ktir.dialect.module import options_of, target_of
from ktir.passes.framework.base import Pass
from ktir.passes.framework.dataflow_io import editing
from ktir.planning.memory.scratchpad import plan_scratchpad


@dataclass(frozen=True)
class PlanLx(Pass):
    """Keep tensors in LX where their writer and readers give each core the same slice.

    Before:  softmax's five ops, each reading and writing LPDDR5
    After:   a copy of the input and every intermediate with an address in `#ktir.lx`

    A pointwise result takes over an input that dies with it. Nothing is placed if the module's
    `lx_planning` is off.
    """

    name = "ktir-plan-lx"
    accepts = ("spmd",)

    search: bool = False
    """Whether to place short stays first and to add copies and shuffles that save time."""

    def run(self, module: ir.Operation) -> None:
        with editing(module) as flow:
            placed = any(node.result.lx_address is not None for node in flow.nodes)
            if options_of(module).lx_planning and not placed:
                plan_scratchpad(flow, target_of(module), self.search)
