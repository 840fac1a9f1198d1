from itertools import pairwise

from torch_mlir import ir

from ktir.dialect.bindings import body, users
from ktir.dialect.compute import build_compute, operands_of
from ktir.dialect.layers import is_boundary, is_passed
from ktir.dialect.ops import EXITS, ComputeOp, EmptyOp, TimeLoopOp
from ktir.dialect.regions import block_of, buffer_history, is_read_after
from ktir.opfuncs import IDENTITY
from ktir.passes.framework.nodes import value_of
from ktir.passes.framework.patterns import Pattern, Rewriter, producer
from ktir.planning.dataflow import copy_of


class IsolateCarried(Pattern):
    """Copy what a time loop carries, so that its values can take turns in one buffer.

    Before:  time_loop carrying(%sum = %x) { yield add(%sum, %y) }
    After:   time_loop carrying(%sum = copy(%x)) { yield copy(add(%sum, %y)) }

    The copies also let the stick search give both ends one layout, and `ktir-absorb-copies` then
    removes most of them. Leaves alone: a value that the time loop only writes `into`.
    """

    name = "ktir-isolate-carried"
    accepts = ("graph",)
    roots = (TimeLoopOp,)
    greedy = False

    def rewrite(self, op: TimeLoopOp, rewriter: Rewriter) -> bool:
        loop, arguments = op.operation, list(body(op).arguments)
        end, before = body(op).operations[-1], [*op.operands, *body(op).operations[-1].operands]
        for n, initial in enumerate(list(op.operands)):
            if not _is_given_up(initial, loop):
                loop.operands[n] = _copy(initial)
        copied = [n for n, old in enumerate(arguments) if not _replaces(end.operands[n], old)]
        with ir.InsertionPoint(end):
            for n in copied:  # A value that is itself carried must be read before it is replaced.
                if buffer_history(end.operands[n])[-1] in arguments:
                    end.operands[n] = _copy(end.operands[n])
            for n in copied:
                end.operands[n] = _copy(end.operands[n])
        with ir.InsertionPoint.after(loop):
            for result in (op.results[n] for n in copied):  # Only LPDDR5 reaches the host.
                uses = [(use.owner.operation, use.operand_number) for use in result.uses]
                for user, position in uses:
                    if isinstance(user.opview, EXITS) or is_boundary(user):
                        user.operands[position] = _copy(result)
        return before != [*op.operands, *end.operands]


def _copy(value: ir.Value) -> ir.Value:
    return build_compute(copy_of(value_of(value).layout), [value], value.type)


def _is_fresh_copy(value: ir.Value) -> bool:
    op = producer(value)
    return bool(op and op.compute.opfunc is IDENTITY and len(op.operands) == 1)


def _is_given_up(initial: ir.Value, loop: ir.Operation) -> bool:
    """Whether the time loop may have the value's own buffer."""
    history = buffer_history(initial)
    first = history[-1] if isinstance(history[-1].owner, EmptyOp) else initial
    suits = _is_fresh_copy(first) or isinstance(first.owner, EmptyOp | TimeLoopOp | ir.Block)
    own = history[: history.index(first) + 1]
    return (
        suits
        and not is_passed(first)
        and all(block_of(each) == loop.block and len(users(each)) == 1 for each in own)
    )


def _replaces(value: ir.Value, argument: ir.Value) -> bool:
    """Whether a yielded value is in the argument's buffer, or is a copy that can go there."""
    history = buffer_history(value)
    if history[-1] == argument and len(history) > 1:
        return not any(_outlives(old, new.owner) for new, old in pairwise(history))
    if not _is_fresh_copy(value) or block_of(value) != argument.owner or len(users(value)) > 1:
        return False
    source = buffer_history(value.owner.operands[0])[-1]
    return source not in argument.owner.arguments and not is_read_after(argument, value.owner)


def _outlives(old: ir.Value, writer: ir.OpView) -> bool:
    """Tells whether a value is read by the op that overwrites it, or after that op."""
    reads = isinstance(writer, ComputeOp) and old in operands_of(writer)[0]
    return reads or is_read_after(old, writer)
