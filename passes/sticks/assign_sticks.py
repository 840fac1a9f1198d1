import warnings
from dataclasses import dataclass

from torch_mlir import ir

from ktir.dialect.bindings import OpWarning
from ktir.dialect.module import target_of
from ktir.errors import Error
from ktir.passes.framework.base import Pass
from ktir.passes.framework.dataflow_io import editing
from ktir.planning.dataflow import Dataflow, NodeError
from ktir.planning.folds.splits import pinned_splits
from ktir.planning.sticks.expansion import expand
from ktir.planning.sticks.search import choose_sticks, without_stale_choices
from ktir.planning.ties import add_handovers


@dataclass(frozen=True)
class AssignSticks(Pass):
    """Give every tensor a layout in 128-byte sticks, and restickify where layouts meet.

    Before:  add(x, transpose of y) on tensor<100x200xf16>
    After:   add(x, ReStickifyOpHBM(y)), each with device_size = [4, 100, 64] or its like

    An op follows its `plan`. One that has none, or has been edited so that it no longer fits, is
    planned here.
    """

    name = "ktir-assign-sticks"
    accepts = ("graph",)
    produces = "sticks"

    inputs: bool = False
    """Whether to lay inputs out as their readers want, and let matmul operands trade places."""

    def run(self, module: ir.Operation) -> None:
        with editing(module) as flow:
            drop_stale_plans(flow)
            add_handovers(flow)
            expand(flow, choose_sticks(flow, target_of(module), self.inputs, settled=self.inputs))
            for node in flow.nodes:
                try:
                    if node.pin is not None:
                        pinned_splits(node.geometry, node.pin, target_of(module))
                except Error as error:
                    raise NodeError(node, str(error)) from None


def drop_stale_plans(flow: Dataflow) -> None:
    for node in without_stale_choices(flow):
        message = f"the plan of {node.compute.opfunc} does not fit it, and is made again"
        warnings.warn(OpWarning(node.source, message), stacklevel=1)
        del node.source.attributes["plan"]
