from ktir.dialect.module import options_of, target_of
from ktir.dialect.ops import ComputeOp
from ktir.passes.framework.nodes import node_of, pins_of, replace_with
from ktir.passes.framework.patterns import Pattern, Rewriter, module_of
from ktir.planning.folds.spans import peeled


class PeelReductions(Pattern):
    """Cut a reduction into pieces whose results are combined, where no fold of it would do.

    Before:  sum over 1024 columns, which span twice the limit however the rows are split
    After:   add(sum over the first 512, sum over the last 512)

    A long masked row is cut too: into whole sticks, which cores can share, and its tail.
    """

    name = "ktir-peel-reductions"
    accepts = ("sticks",)
    greedy = False

    def rewrite(self, op: ComputeOp, rewriter: Rewriter) -> bool:
        if not op.compute.reduced:
            return False
        node, module = node_of(op), module_of(op)
        node.pin = next((counts for _, counts in pins_of(node, options_of(module))), None)
        if len(pieces := peeled(node, target_of(module))) == 1:
            return False
        replace_with(pieces, op, rewriter)
        return True
