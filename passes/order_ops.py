from torch_mlir import ir

from ktir.dialect.bindings import attribute_of
from ktir.dialect.module import is_searched, target_of
from ktir.passes.framework.dataflow_io import editing
from ktir.passes.framework.patterns import Pattern, Rewriter, module_of
from ktir.planning.ordering import order_for_locality


class OrderOps(Pattern):
    """Order ops so that each large tensor is used right after it is made.

    Before:  scores = Q K;  V = x W;  softmax(scores) V
    After:   V = x W;  scores = Q K;  softmax(scores) V
    Leaves alone: a module that is not `ktir.searched`.
    """

    name = "ktir-order-ops"
    accepts = ("sticks",)
    roots = ("func.func",)
    greedy = False

    def rewrite(self, op: ir.OpView, rewriter: Rewriter) -> bool:
        if attribute_of(op, "sym_name") != "main" or not is_searched(module := module_of(op)):
            return False
        with editing(module) as flow:
            before = flow.nodes
            order_for_locality(flow, target_of(module))
        return flow.nodes != before
