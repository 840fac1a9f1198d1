"""Reading a function out of MLIR, once, into plain values."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch_mlir import ir
from torch_mlir._mlir_libs._mlirDialectsLinalg import get_indexing_maps

from ktir.dialect.attributes import host_info, read_dci
from ktir.dialect.bindings import OpError, from_attribute, ops_in
from ktir.dialect.context import mlir_context
from ktir.dialect.layers import UNCHANGED, Renaming
from ktir.dialect.locations import Source, source_of, split_location
from ktir.dialect.upstream.ktdp import (
    AccessTileType,
    MemorySpaceAttr,
    RuntimeArgType,
    TileFutureType,
)
from ktir.dialect.upstream.spyreop import DF16_STAND_IN
from ktir.errors import Error
from ktir.machine.formats import Array
from ktir.sim.affine import decode_map, decode_set
from ktir.sim.elements import DL16, INDEX, Element, element_named, element_of
from ktir.support.memo import memoized

T = TypeVar("T")


class Type(NamedTuple):
    """A scalar has no shape, and a dynamic size is negative."""

    element: Element = INDEX
    shape: tuple[int, ...] | None = None
    detail: Any = None
    """A future's groups, or a run-time argument's hints."""


@dataclass(eq=False, slots=True)
class Op:
    """Values are numbered within their function."""

    name: str
    operands: tuple[int, ...]
    results: tuple[int, ...]
    types: tuple[Type, ...]
    """The types of the results."""
    attributes: dict[str, Any]
    blocks: tuple["Block", ...]
    location: ir.Location
    operand_types: tuple[Type, ...]
    device_op: tuple[int, str] | None = None
    """The position in the function and the OpFunc of the device op that this is a part of."""
    only_user: "Op | None" = None
    """The op of this block that uses its one result, if just one does."""
    last_uses: tuple[int, ...] = ()
    """The values of this op's block that nothing needs afterwards."""
    renaming: Renaming = UNCHANGED
    """For an op of a layer, this gives the module paths of the call that it stands for."""

    @property
    def source(self) -> Source:
        """Locations are slow to read, so only errors do it."""
        with mlir_context():
            return self.renaming.source(source_of(self.location))

    def source_of_part(self, position: int) -> Source | None:
        """A launch has a location for each of its device ops."""
        with mlir_context():
            parts = split_location(self.location)[position:]
            return self.renaming.source(source_of(parts[0])) if parts else None

    def segments(self, values: Sequence[T]) -> list[Sequence[T]]:
        """Split the operands' values into the op's variadic groups."""
        ends = accumulate(self.attributes["operandSegmentSizes"], initial=0)
        return [values[start:end] for start, end in pairwise(ends)]

    def walk(self) -> Iterator["Op"]:
        yield self
        for block in self.blocks:
            for op in block.ops:
                yield from op.walk()


@dataclass(eq=False, slots=True)
class Block:
    arguments: tuple[int, ...] = ()
    types: tuple[Type, ...] = ()
    ops: list[Op] = field(default_factory=list)
    """The block's ops, without its terminator."""
    yielded: tuple[int, ...] = ()
    yielded_types: tuple[Type, ...] = ()
    captured: frozenset[int] = frozenset()
    """The values from outside that the block uses."""


def decode_function(function: ir.Operation) -> Op:
    decoded, position, ops = _Decoder().op(function), 0, []
    for op in decoded.walk():
        ops.append(op)
        if opfunc := op.attributes.get("ktir.opfunc"):  # the store that ends a device op
            while ops:
                ops.pop().device_op = (position, opfunc)
            position += 1
    return decoded


class _Decoder:
    def __init__(self) -> None:
        self.numbers: dict[ir.Value, int] = {}
        self.types: list[Type] = []

    def define(
        self, values: ir.OpResultList | ir.BlockArgumentList
    ) -> tuple[tuple[int, ...], tuple[Type, ...]]:
        types = tuple(_type(type) for type in values.types)
        numbers = tuple(range(len(self.types), len(self.types) + len(types)))
        self.numbers.update(zip(values, numbers, strict=True))
        self.types += types
        return numbers, types

    def op(self, op: ir.Operation) -> Op:
        name = op.name
        operands = tuple(self.numbers[value] for value in op.operands)
        blocks = tuple(self.blocks(op)) if len(op.regions) else ()
        try:
            results, types = self.define(op.results)
            attributes = _attributes(op, name)
        except Error as error:
            raise OpError(op, str(error)) from None
        operand_types = tuple(self.types[number] for number in operands)
        return Op(name, operands, results, types, attributes, blocks, op.location, operand_types)

    def blocks(self, op: ir.Operation) -> Iterator[Block]:
        for region in op.regions:
            if len(region.blocks) > 1:
                raise Error(f"{source_of(op.location)}: cannot simulate branches between blocks")
            if not len(region.blocks) or op.name == "scf.forall.in_parallel":  # no terminator
                yield Block()
                continue
            block = region.blocks[0]
            arguments, types = self.define(block.arguments)
            inner = ops_in(op) if len(op.regions) == 1 else (o.operation for o in block)
            *ops, terminator = (self.op(child) for child in inner)
            yielded = terminator.operands
            captured = _mark_uses(arguments, ops, yielded)
            yield Block(arguments, types, ops, yielded, terminator.operand_types, captured)


def _mark_uses(
    arguments: tuple[int, ...], ops: list[Op], yielded: tuple[int, ...]
) -> frozenset[int]:
    """Returns the values that the ops need from outside their block."""
    own = {*arguments, *(result for op in ops for result in op.results)}
    users: dict[int, Op | None] = dict.fromkeys(yielded)
    for op in reversed(ops):
        used = {*op.operands}.union(*(block.captured for block in op.blocks))
        op.last_uses = tuple(n for n in (used & own).union(op.results) if n not in users)
        op.only_user = users.get(op.results[0]) if len(op.results) == 1 else None
        users |= {value: None if value in users else op for value in used}
    return frozenset(users.keys() - own)


def _attributes(op: ir.Operation, name: str) -> dict[str, Any]:
    attributes = {
        key: read_dci(value) if key in ("dci", "result_dci") else _attribute(value)
        for key, value in op.attributes.items()
    }
    if name.startswith("linalg.") and (maps := get_indexing_maps(op)) is not None:
        attributes["indexing_maps"] = _attribute(maps)
    return attributes


@memoized
def _attribute(attribute: ir.Attribute) -> object:
    match attribute := attribute.maybe_downcast():
        case ir.ArrayAttr():
            return tuple(_attribute(item) for item in attribute)
        case ir.AffineMapAttr():
            return decode_map(attribute.value)
        case ir.IntegerSetAttr():
            return decode_set(attribute)
        case ir.DenseElementsAttr():
            return _dense(attribute)
        case MemorySpaceAttr():
            return from_attribute(attribute.kind), from_attribute(attribute.ct_id)
    return from_attribute(attribute)


def _dense(attribute: ir.DenseElementsAttr) -> Array:
    type = _type(attribute.type)
    storage, shape = type.element.storage, type.shape or ()
    if type.element is DL16:  # no dtype holds it, and MLIR has its value rather than its bits
        storage = DL16.compute
    if attribute.is_splat:
        value = from_attribute(attribute.get_splat_value())
        return np.broadcast_to(np.asarray(value).astype(storage), shape)
    if storage.kind in "iub" or storage in (np.float16, np.float32, np.float64):
        return np.array(attribute).astype(storage).reshape(shape)
    # The bindings give no buffer for floats that NumPy lacks, but the text has every bit.
    text = str(attribute).partition("<")[2].partition(">")[0]
    if text.startswith('"'):
        return np.frombuffer(bytes.fromhex(text[3:-1]), storage).reshape(shape)
    bits = np.dtype(f"u{storage.itemsize}")
    values = [
        np.array(int(word, 16), bits).view(storage) if "x" in word else float(word)
        for word in re.findall(r"[^\s,\[\]]+", text)
    ]
    return np.array(values).astype(storage).reshape(shape)


@memoized
def _type(type: ir.Type) -> Type:
    match type := type.maybe_downcast():
        case ir.RankedTensorType() | ir.MemRefType():
            return Type(_type(type.element_type).element, tuple(type.shape))
        case AccessTileType():
            return _type(from_attribute(type.shape))
        case TileFutureType():
            return Type(detail=_attribute(type.groups))
        case RuntimeArgType():
            hints = {h: from_attribute(getattr(type, h)) for h in ("granularity", "upperbound")}
            return _type(from_attribute(type.scalar))._replace(detail=hints)
        case ir.IntegerType() if type.is_unsigned:
            return Type(element_of(np.dtype(f"uint{max(type.width, 8)}")))
        case ir.IntegerType():
            return Type(element_named(f"i{type.width}"))
    if str(type) == DF16_STAND_IN:
        return Type(DL16)
    if str(type).startswith("!torch."):
        shape, dtype = host_info(type)
        return Type(element_of(dtype), shape)
    return Type(element_named(str(type)))
