from torch_mlir import ir

from ktir.dialect.bindings import create, users
from ktir.dialect.compute import build_compute, operands_of
from ktir.dialect.ops import EXITS, ComputeOp, EmptyOp, WriteBackOp
from ktir.dialect.regions import block_of, buffer_history, is_read_after
from ktir.passes.framework.dataflow_io import refit
from ktir.passes.framework.nodes import value_of
from ktir.passes.framework.patterns import Pattern, Rewriter
from ktir.planning.dataflow import Origin, Value, copy_of


class ProtectDestinations(Pattern):
    """Copy each destination whose contents are still wanted, so that all are updated in place.

    Before:  %y = identity(%row) into %x;  add(%x, %y)
    After:   %y = identity(%row) into copy(%x);  add(%x, %y)

    A weight is wanted on the next call, and so is state, unless this write is what replaces it.
    """

    name = "ktir-protect-destinations"
    accepts = ("sticks",)
    greedy = False

    def rewrite(self, op: ComputeOp, rewriter: Rewriter) -> bool:
        if (into := operands_of(op)[1]) is None or not _is_wanted(old := value_of(into), op):
            return False
        if old.origin is Origin.EMPTY and block_of(into) == op.operation.block:
            with ir.InsertionPoint(into.owner):
                fresh = create(EmptyOp, [], [op.result.type]).result
        else:
            fresh = build_compute(copy_of(old.layout), [into], op.result.type)
        op.operands[-1] = fresh
        return True

    def finish(self, module: ir.Operation) -> None:
        refit(module)


def _is_wanted(old: Value, op: ComputeOp) -> bool:
    """Tells whether anything needs the contents of a destination after the op has written it."""
    into = old.handle
    return (
        block_of(into) != op.operation.block  # the next trip wants it
        or is_read_after(into, op)
        or into in operands_of(op)[0]
        or any(isinstance(user.opview, EXITS) for user in users(into))
        or bool(old.layout.padding)
        or old.origin in (Origin.CONSTANT, Origin.PASSED)
        or (old.origin is Origin.STATE and not _is_written_back(into))
    )


def _is_written_back(state: ir.Value) -> bool:
    writes = (op.opview for op in users(state.owner.host) if isinstance(op.opview, WriteBackOp))
    return any(buffer_history(write.source)[-1] == state for write in writes)
