"""What stands between a kernel and IBM's dataflow scheduler, by our reading of its source.

The rules are those of its legality check, and what its later passes assume without checking.
"""

from collections.abc import Iterator, Mapping
from enum import Enum
from itertools import dropwhile
from typing import NamedTuple

from torch_mlir import ir

from ktir.sim.decode import Block, Op, decode_function
from ktir.sim.metering.kinds import matrix_factors
from ktir.upstream.builders import ops_named

CASTS = ("arith.extf", "arith.truncf")

_IN_BODIES = {
    *("arith.addf", "arith.subf", "arith.mulf", "arith.addi", "arith.index_castui"),
    *("arith.maximumf", "arith.minimumf", "arith.maxnumf", "math.absf"),
    *("arith.cmpf", "arith.select", "arith.constant"),
}
_WITH_BODIES = ("linalg.generic", "linalg.reduce")
_NAMED = ("linalg.add", "linalg.sub", "linalg.mul", "linalg.max", "linalg.min")


class Need(Enum):
    """What a kernel needs and the scheduler lacks."""

    MATMUL = "matmul"
    CARRIED_LOOP = "carried loop"
    EXCHANGE = "exchange"
    OP = "op"
    CAST = "cast"
    GROUP = "group"


class Obstacle(NamedTuple):
    need: Need
    op: Op
    reason: str

    @property
    def message(self) -> str:
        return f"'{self.op.name}' op {self.reason}"


def obstacles_in(module: ir.Operation) -> dict[str, list[Obstacle]]:
    """The obstacles in each function that has a body. A function that has none meets the rules."""
    defined = (op for op in ops_named(module, "func.func") if len(op.regions[0].blocks))
    found: dict[str, list[Obstacle]] = {}
    for function in map(decode_function, defined):
        makers = {value: op for op in function.walk() for value in op.results}
        obstacles = found.setdefault(function.attributes["sym_name"], [])
        obstacles += _in_block(function.blocks[0], makers)
    return found


def _in_block(block: Block, makers: Mapping[int, Op]) -> Iterator[Obstacle]:
    for op in block.ops:
        if found := _refusal(op):
            yield Obstacle(found[0], op, found[1])
        elif op.name in _WITH_BODIES:
            yield from _in_body(op, block, makers)
        for inner in op.blocks if op.name.startswith("scf.") else ():
            yield from _in_block(inner, makers)
    yield from _in_groups(block, makers)


def _refusal(op: Op) -> tuple[Need, str] | None:
    if op.name == "scf.while" or (op.name == "scf.for" and op.results):
        return Need.CARRIED_LOOP, "carries values from one trip to the next"
    if op.name.startswith(("ktdp.inter_tile_", "ktdp.construct_distributed_")):
        return Need.EXCHANGE, "passes data between cores"
    if matrix_factors(op):
        return Need.MATMUL, "is a matrix product"
    if op.name == "linalg.fill":
        return Need.OP, "is refused; start from a splat arith.constant"
    if op.name.startswith("linalg.") and op.name not in (*_WITH_BODIES, *_NAMED):
        return Need.OP, "is refused; write it as a linalg.generic"
    if op.name == "tensor.reshape":
        return Need.OP, "has no lowering; put the new shape in a view or in indexing maps"
    if op.name in CASTS and op.types[0].shape is not None:
        return Need.CAST, "must be in a linalg.generic of its own"
    return None


def _in_body(op: Op, block: Block, makers: Mapping[int, Op]) -> Iterator[Obstacle]:
    maker = makers.get(op.operands[0])
    for inner in list(op.walk())[1:]:
        if inner.name in CASTS:
            types = {type.element.name for type in (*inner.operand_types, *inner.types)}
            if types != {"f16", "f32"}:
                yield Obstacle(Need.CAST, inner, "must convert between f16 and f32")
            elif not _is_cast(op):
                yield Obstacle(Need.CAST, inner, "must be all that its linalg.generic does")
            elif inner.name == "arith.extf":
                if not all(_may_touch_cast(each, block, makers) for each in _users(op, block)):
                    yield Obstacle(Need.CAST, inner, "must have its result stored, not computed on")
            elif maker and not _may_touch_cast(maker, block, makers):
                yield Obstacle(Need.CAST, inner, "must have its input loaded, not computed")
        elif inner.name not in _IN_BODIES and not inner.name.startswith("spyreop."):
            yield Obstacle(Need.OP, inner, "is refused in the body of a linalg op")


def _lone_unary(op: Op | None) -> Op | None:
    """The op that a generic applies to its one input, if it does nothing else."""
    if op is None or op.name != "linalg.generic" or len(op.operands) != 2:
        return None
    (body,) = op.blocks
    chain = [(each.operands, each.results) for each in body.ops]
    return body.ops[0] if chain == [(body.arguments[:1], body.yielded)] else None


def _is_cast(op: Op | None) -> bool:
    inner = _lone_unary(op)
    return inner is not None and inner.name in CASTS


def _may_touch_cast(op: Op, block: Block, makers: Mapping[int, Op]) -> bool:
    """Tells whether an op may stand next to a cast.

    Among linalg ops, only another cast may, or one function of each element between two casts.
    """
    if _is_cast(op) or not op.name.startswith("linalg."):
        return True
    if not _lone_unary(op):
        return False
    read, written = op.attributes["indexing_maps"]
    in_place = read.picks == written.picks and len(read.picks or ()) == read.dims
    readers = _users(op, block)
    return in_place and bool(readers) and all(map(_is_cast, [makers.get(op.operands[0]), *readers]))


def _users(op: Op, block: Block) -> list[Op]:
    ops = (inner for each in block.ops for inner in each.walk())
    return [each for each in ops if not {*op.results}.isdisjoint(each.operands)]


def _computes(op: Op) -> bool:
    return op.name.startswith(("linalg.", "arith.", "math.")) and op.name != "arith.constant"


def _in_groups(block: Block, makers: Mapping[int, Op]) -> Iterator[Obstacle]:
    """The scheduler moves each run of ops, from a load to its store, into a function of its own."""
    place = {op: position for position, op in enumerate(block.ops)}
    for store in (op for op in block.ops if op.name == "ktdp.store"):
        ancestors, pending = set[Op](), [store.operands[0]]
        while pending:
            if (op := makers.get(pending.pop())) and op not in ancestors:
                ancestors.add(op)
                pending += op.operands if op.name != "ktdp.load" else ()
        if any(op.name.startswith(("scf.", "ktdp.inter_tile_")) for op in ancestors):
            continue  # the value comes from something that is refused already
        loads = [op for op in ancestors if op.name == "ktdp.load"]
        maker = makers.get(store.operands[0])
        if not loads or not all(load in place for load in loads):
            yield Obstacle(Need.GROUP, store, "must store what comes from loads in its own block")
        elif maker in loads:
            yield Obstacle(Need.GROUP, store, "stores a load; spell a copy as a linalg.generic")
        elif maker and any(map(_computes, _users(maker, block))):
            yield Obstacle(Need.GROUP, store, "stores a value that is also computed on")
        else:
            first, end = min(map(place.__getitem__, loads)), place[store] + 1
            yield from _escapes(block.ops[first:end], block.ops[end:])


def _escapes(group: list[Op], rest: list[Op]) -> Iterator[Obstacle]:
    """The ops of a group whose results are needed after it. A load or a region ends it."""
    later = list(dropwhile(lambda op: op.name != "ktdp.load" and not op.blocks, rest))
    used = {value for op in later for inner in op.walk() for value in inner.operands}
    for op in group:
        if used.intersection(op.results):
            reason = "lies between a load and its store, but is used after that store"
            yield Obstacle(Need.GROUP, op, reason)
