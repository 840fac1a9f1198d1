"""What each op of a kernel is to the cost model: device work, or only another way to address."""

from math import prod

from ktir.sim.decode import Op

_CASTS = {
    *("arith.extf", "arith.truncf", "arith.sitofp", "arith.uitofp", "arith.fptosi", "arith.fptoui"),
    *("arith.extsi", "arith.extui", "arith.trunci", "arith.bitcast", "arith.index_cast"),
    *("spyreop.numeric_cast", "spyreop.identity"),
}
_BIT_OPS = {"arith.shli", "arith.shrsi", "arith.shrui", "arith.andi", "arith.ori"}
_FEWEST_LANES = 32
_LOOPS = ("scf.for", "scf.while", "scf.parallel", "scf.forall")


def is_work(op: Op) -> bool:
    """Whether an op is a device op. Casts, masks and broadcasts are a part of their neighbours."""
    if not op.types or op.types[0].shape is None:
        return False
    if op.name.startswith(("arith.", "math.")):
        return op.name not in _CASTS and op.name != "arith.constant"
    if not op.name.startswith("linalg.") or regroups_nibbles(op):
        return False
    return not op.blocks or is_restickify(op) or is_move(op) or not (_is_copy(op) or _is_mask(op))


def is_move(op: Op) -> bool:
    """Whether an op is a copy that neither rearranges nor converts, and so only moves data."""
    if op.name not in ("linalg.generic", "linalg.copy") or op.blocks[0].ops:
        return op.name == "ktdp.store"
    return _loops(op, 0) == _loops(op, -1)


def regroups_nibbles(op: Op) -> bool:
    """Whether an op only splits each byte into two int4 values, or joins two into a byte.

    Upstream has no int4, so a kernel does this around ops that take such sticks as they are.
    """
    if op.name != "linalg.generic" or len(op.results) != 1:
        return False
    ends = op.operand_types[0], op.types[0]
    fewer, more = sorted(abs(prod(each.shape or ())) for each in ends)
    names = {inner.name for inner in op.blocks[0].ops} - {"arith.constant"}
    is_bytes = all(each.element.size == 1 for each in ends)
    return is_bytes and more == 2 * fewer and bool(names) and names <= _BIT_OPS


def _is_copy(op: Op) -> bool:
    return all(inner.name in _CASTS for inner in op.blocks[0].ops)


def _is_mask(op: Op) -> bool:
    """Whether an op only replaces the elements at some positions with a constant."""
    (body,) = op.blocks
    readers = [inner.name for inner in body.ops if {*inner.operands} & {*body.arguments}]
    return readers == ["arith.select"] and any(inner.name == "linalg.index" for inner in body.ops)


def is_restickify(op: Op) -> bool:
    """Whether an op is a copy that changes which elements share a stick."""
    if "indexing_maps" not in op.attributes or not _is_copy(op):
        return False
    read, written = (_loops(op, position) for position in (0, -1))
    sizes = dict(zip(written[::-1], (op.types[0].shape or ())[::-1], strict=False))
    shared = [loop for loop in written if loop in read and sizes.get(loop) != 1]
    lanes = 1
    for new, old in zip(shared[::-1], (n for n in read[::-1] if n in shared), strict=False):
        if lanes < _FEWEST_LANES and new != old:
            return True
        lanes *= abs(sizes.get(new, 1))
    return False


def scales(op: Op) -> bool:
    """Whether an op only multiplies, as the last step of a mean does."""
    ops = op.blocks[0].ops if op.name == "linalg.generic" else [op]
    return [each.name for each in ops] == ["arith.mulf"]


def _loops(op: Op, position: int) -> list[int]:
    results = op.attributes["indexing_maps"][position].results
    return [loop for expr in results for loop in sorted(expr.inputs)]


def loops_of(op: Op) -> list[set[int]]:
    """The loops that move each operand of a structured op."""
    return [set(_loops(op, position)) for position in range(len(op.operands))]


def matrix_factors(op: Op) -> tuple[int, int] | None:
    """The positions of the left and the right operand, if an op is a matrix product."""
    if "indexing_maps" not in op.attributes or len(op.results) != 1:
        return None
    (body,) = op.blocks
    makers = {inner.results[0]: inner for inner in body.ops if inner.results}
    add = makers.get(body.yielded[0])
    if (
        not add
        or add.name not in ("arith.addf", "arith.addi")
        or body.arguments[-1] not in add.operands
    ):
        return None
    multiply = next((makers[value] for value in add.operands if value in makers), None)
    if not multiply or multiply.name not in ("arith.mulf", "arith.muli"):
        return None
    # Each value stands for the first operand that it depends on.
    origins = {value: position for position, value in enumerate(body.arguments[:-1])}
    for value, inner in makers.items():
        if known := [origins[each] for each in inner.operands if each in origins]:
            origins[value] = min(known)
    if len({origins.get(value) for value in multiply.operands} - {None}) != 2:
        return None
    first, second = (origins[value] for value in multiply.operands)
    left, right, result = (_loops(op, position) for position in (first, second, -1))
    is_depthwise = left[-1:] == right[-1:] and {*left[-1:]} <= {*result}
    if is_depthwise or {*left} == {*right} or not {*left} & {*right} - {*result}:
        return None
    return (second, first) if {*result[-1:]} <= {*left} - {*right} and result else (first, second)


def is_time_loop(op: Op) -> bool:
    """Whether each trip of a loop runs device ops anew.

    A loop around a single op only walks through that op's blocks, which the cost model cuts itself.
    """
    if op.name not in _LOOPS:
        return False
    names = [inner.name for inner in op.walk()]
    return _count_work(op) > 1 or names.count("ktdp.store") > 1 or "func.call" in names


def _count_work(op: Op) -> int:
    if not op.name.startswith("scf.") and op.name != "ktdp.inter_tile_produce":
        return is_work(op)
    return sum(_count_work(inner) for block in op.blocks for inner in block.ops)
