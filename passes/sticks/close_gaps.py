from ktir.dialect.ops import ComputeOp
from ktir.machine.backend_checks import is_convolution
from ktir.passes.framework.nodes import node_of, replace_with
from ktir.passes.framework.patterns import Pattern, Rewriter
from ktir.planning.sticks.gaps import without_gaps


class CloseGaps(Pattern):
    """Give each convolution buffers that it visits whole, since the back end takes no gap there.

    Before:  conv2d of 56 columns, in a buffer that a restickify has padded to 64
    After:   conv2d of a copy that has just the 56
    """

    name = "ktir-close-gaps"
    accepts = ("sticks",)
    greedy = False

    def rewrite(self, op: ComputeOp, rewriter: Rewriter) -> bool:
        if not op.compute.opfunc.windowed or not is_convolution((node := node_of(op)).geometry):
            return False
        if len(nodes := without_gaps(node)) == 1:
            return False
        replace_with(nodes, op, rewriter)
        return True
