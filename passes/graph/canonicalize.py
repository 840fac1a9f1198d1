from torch_mlir import ir

from ktir.dialect.ops import ComputeOp
from ktir.dialect.regions import is_only_read
from ktir.opfuncs import IDENTITY, RESTICKIFY
from ktir.passes.framework.patterns import Pattern, Rewriter, producer


class Canonicalize(Pattern):
    """Remove what has no effect, such as an edit may leave behind.

    Before:  a copy that changes nothing; a restickify and its inverse; an op that nothing reads
    After:   none of them
    Leaves alone: a copy that is then overwritten, or that a time loop carries.
    """

    name = "ktir-canonicalize"
    accepts = ("graph", "sticks")

    def rewrite(self, op: ComputeOp, rewriter: Rewriter) -> bool:
        source = _moved_by(op)
        if source is not None and op.compute.opfunc is RESTICKIFY:
            source = (first := producer(source)) and _moved_by(first)
        if source is None or source.type != op.result.type:
            return False
        if not is_only_read(op.result) or not is_only_read(source):
            return False
        rewriter.replace_op(op, [source])
        return True


def _moved_by(op: ComputeOp) -> ir.Value | None:
    """Returns the operand that an op gives back whole, with each element in its place, if any."""
    compute, source = op.compute, op.operands[0]
    if compute.opfunc not in (IDENTITY, RESTICKIFY) or len(op.operands) > 1:
        return None
    is_whole = source.type.shape == op.result.type.shape and compute.inputs[0] == compute.result
    return source if is_whole else None
