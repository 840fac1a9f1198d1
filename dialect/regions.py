"""Putting ops into kernels and time loops, taking them out, and following values through them."""

from collections import Counter
from collections.abc import Mapping, Sequence

from torch_mlir import ir

from ktir.dialect.bindings import attribute_of, body, create, from_attribute, ops_in, users
from ktir.dialect.compute import operands_of
from ktir.dialect.layers import is_boundary
from ktir.dialect.ops import ComputeOp, KernelOp, TimeLoopOp, YieldOp


def enclose(
    ops: Sequence[ir.Operation],
    kind: type[ir.OpView],
    attributes: Mapping[str, object] | None = None,
    carried: Sequence[tuple[ir.Value, ir.Value]] = (),
) -> ir.Operation:
    """Move adjacent ops into a new one, which yields whatever is used after them.

    `carried` pairs a value that they read with the one that takes its place on the next trip.
    """
    inside = [nested for op in ops for nested in _nested(op)]
    reads = Counter(value for op in inside for value in op.operands)
    made = (value for op in ops for value in op.results)
    escaping = [value for value in made if sum(1 for _ in value.uses) > reads[value]]
    # IRDL takes only so many changes of type in a list, so values of one type go together.
    by_type: dict[ir.Type, list[ir.Value]] = {}
    for value in escaping:
        by_type.setdefault(value.type, []).append(value)
    nexts = [after for _, after in carried]
    yielded = [*nexts, *(v for values in by_type.values() for v in values if v not in nexts)]

    with ir.InsertionPoint(ops[0]), ops[0].location:
        initial, types = [before for before, _ in carried], [value.type for value in yielded]
        group = create(kind, initial, types, attributes, regions=1)
        block = group.regions[0].blocks.append(*types[: len(carried)])
        for value, result in zip(yielded, group.results, strict=True):
            value.replace_all_uses_except(result, inside)
        for op in ops:
            block.append(op)
        for value, argument in zip(initial, block.arguments, strict=True):
            for op in inside:
                op.replace_uses_of_with(value, argument)
        with ir.InsertionPoint(block):
            create(YieldOp, yielded)
    return group


def dissolve(group: ir.Operation) -> None:
    """The inverse of `enclose`. What is left of a time loop is its first trip."""
    *ops, end = ops_in(group)
    for argument, value in zip(body(group).arguments, group.operands, strict=True):
        argument.replace_all_uses_with(value)
    for result, value in zip(group.results, end.operands, strict=True):
        result.replace_all_uses_with(value)
    for op in ops:
        op.move_before(group)
    group.erase()


def erase_empty_groups(op: ir.Operation) -> None:
    """Erase the kernels and time loops in an op that a rewrite has left with only their yield."""
    for group in ops_in(op):
        if not isinstance(group.opview, KernelOp | TimeLoopOp):
            continue
        erase_empty_groups(group)
        if len(body(group).operations) > 1:
            continue
        arguments, yielded, values = list(body(group).arguments), yielded_by(group), group.operands
        for _ in range(attribute_of(group, "trips", 1)):  # carried values may trade places
            carried = dict(zip(arguments, values, strict=False))
            values = [carried.get(value, value) for value in yielded]
        for result, value in zip(group.results, values, strict=True):
            result.replace_all_uses_with(value)
        group.erase()


def yielded_by(group: ir.Operation) -> list[ir.Value]:
    return list(body(group).operations[-1].operands)


def _nested(op: ir.Operation) -> list[ir.Operation]:
    return [op, *(n for inner in ops_in(op) for n in _nested(inner))] if op.regions else [op]


def tiles(loop: ir.Operation) -> bool:
    """Whether a time loop tiles its ops, and does not repeat them."""
    first = body(loop).operations[0]
    return "fold" in first.attributes and from_attribute(first.attributes["fold"].factors)[3] > 1


def outermost(op: ir.Operation, block: ir.Block) -> ir.Operation:
    """The op itself, or the one around it, that lies directly in a block."""
    op = op.operation
    return op if op.block == block else outermost(op.parent, block)


def top_level(op: ir.Operation) -> ir.Operation:
    """The op itself, or the one around it, that lies directly in a function."""
    return op if op.parent.name == "func.func" else top_level(op.parent)


def passed_back(layer: ir.Operation) -> list[int | None]:
    """For each result of a layer, the position of the argument whose buffer it is in, if any."""
    positions = {argument: n for n, argument in enumerate(body(layer).arguments)}
    return [positions.get(buffer_history(value)[-1]) for value in yielded_by(layer)]


def overwritten_by(value: ir.Value) -> ir.Value | None:
    """The value whose buffer this one has taken: its destination, what its time loop was given to
    carry, or else what its kernel or time loop yields."""
    owner = value.owner
    if isinstance(owner, ComputeOp):
        return operands_of(owner)[1]
    if not isinstance(owner, TimeLoopOp | KernelOp):
        return None
    number = value.result_number
    return owner.operands[number] if number < len(owner.operands) else yielded_by(owner)[number]


def is_overwritten(value: ir.Value) -> bool:
    """Whether an op writes into a value, or a time loop carries it."""
    for use in value.uses:
        op = use.owner
        is_destination = isinstance(op, ComputeOp) and use.operand_number == len(operands_of(op)[0])
        if is_destination or isinstance(op, TimeLoopOp):
            return True
    return False


def is_only_read(value: ir.Value) -> bool:
    """Whether a value is neither overwritten, nor yielded, nor passed to or from a layer."""
    passed_on = any(isinstance(op.opview, YieldOp) or is_boundary(op) for op in users(value))
    return not passed_on and not is_overwritten(value)


def inner_value(value: ir.Value) -> ir.Value:
    """The value itself or, if a kernel or a time loop only hands it out, the one yielded."""
    owner = value.owner
    if isinstance(owner, TimeLoopOp | KernelOp) and value.result_number >= len(owner.operands):
        return inner_value(yielded_by(owner)[value.result_number])
    return value


def buffer_history(value: ir.Value) -> list[ir.Value]:
    """A value, and each that held its buffer before, latest first."""
    history = [value]
    while (earlier := overwritten_by(history[-1])) is not None:
        history.append(earlier)
    return history


def is_read_after(value: ir.Value, op: ir.Operation) -> bool:
    """Whether anything reads a value that `op`'s own block holds, later than `op` does."""
    op = op.operation
    return any(op.is_before_in_block(outermost(user, op.block)) for user in users(value))


def block_of(value: ir.Value) -> ir.Block:
    owner = value.owner
    return owner if isinstance(owner, ir.Block) else owner.operation.block
