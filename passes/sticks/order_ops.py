from torch_mlir import ir

from ktir.dialect.module import target_of
from ktir.passes.framework.base import Pass
from ktir.passes.framework.dataflow_io import editing
from ktir.planning.ordering import order_for_locality


class OrderOps(Pass):
    """Order ops so that each large tensor is used right after it is made.

    Before:  scores = Q K;  V = x W;  softmax(scores) V
    After:   V = x W;  scores = Q K;  softmax(scores) V
    Leaves alone: the order of a read and a later write into the same tensor.
    """

    name = "ktir-order-ops"
    accepts = ("sticks",)

    def run(self, module: ir.Operation) -> None:
        with editing(module) as flow:
            order_for_locality(flow, target_of(module))
