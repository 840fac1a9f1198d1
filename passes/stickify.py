from torch_mlir import ir

from ktir.dialect.module import target_of
from ktir.passes.base import Pass
from ktir.passes.dataflow_io import editing, sort_into_phases
from ktir.planning.planner import adopt_decisions, stickify
from ktir.planning.stick_search import choose_sticks


class Stickify(Pass):
    """Give every tensor a layout in 128-byte sticks, and restickify where layouts meet.

    Before:  add(x, transpose of y) on tensor<100x200xf16>
    After:   add(x, ReStickifyOpHBM(y)), each with device_size = [4, 100, 64] or its like

    An op with a `plan` follows it. With no plans, inputs keep their default layouts.
    """

    name = "ktir-stickify"
    accepts = ("graph",)
    produces = "sticks"

    def run(self, module: ir.Operation) -> None:
        sort_into_phases(module)
        with editing(module) as graph:
            joint = any(node.choice is not None for node in graph.nodes)
            flow = stickify(graph, choose_sticks(graph, joint), target_of(module), joint)
            graph.constants = [value for value in flow.values() if value.literal is not None]
            adopt_decisions(graph, flow)
            graph.nodes, graph.exits = flow.nodes, flow.exits
