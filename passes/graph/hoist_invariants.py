from ktir.dialect.compute import operands_of
from ktir.dialect.ops import ComputeOp, TimeLoopOp
from ktir.dialect.regions import block_of, is_only_read
from ktir.passes.framework.patterns import Pattern, Rewriter


class HoistInvariants(Pattern):
    """Move an op that gives the same on every trip out of its time loops.

    Before:  time_loop { %w = ReStickifyOpHBM(%weight);  batchmatmul(%h, %w) }
    After:   %w = ReStickifyOpHBM(%weight);  time_loop { batchmatmul(%h, %w) }
    Leaves alone: ops whose results are overwritten in place, carried or yielded.
    """

    name = "ktir-hoist-invariants"
    accepts = ("graph", "sticks")
    roots = (TimeLoopOp,)
    greedy = False

    def rewrite(self, op: TimeLoopOp, rewriter: Rewriter) -> bool:
        block, moved = op.body.blocks[0], False
        for inner in [each for each in block.operations if isinstance(each, ComputeOp)]:
            if _is_fixed(inner) and all(block_of(value) != block for value in inner.operands):
                inner.move_before(op)
                moved = True
        return moved


def _is_fixed(op: ComputeOp) -> bool:
    if op.compute.advances or operands_of(op)[1] is not None or "fold" in op.attributes:
        return False
    return is_only_read(op.result)
