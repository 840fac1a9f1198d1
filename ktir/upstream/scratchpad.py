"""Taking LX out of a function. Upstream leaves LX to its scheduler, and has only SSA values."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from torch_mlir import ir

from ktir.dialect.affine import box
from ktir.dialect.bindings import OpError, attribute_of, body, create, to_attribute
from ktir.dialect.upstream.ktdp import LX_ROW, MemorySpaceAttr
from ktir.layout import row_major_strides
from ktir.upstream.builders import (
    DISTRIBUTED,
    access_tile,
    arrange,
    box_shape,
    extract,
    outermost,
    producer,
    replace,
    reshape,
    spell_copy,
    tensor_like,
    users,
)


class Digit(NamedTuple):
    extent: int
    stride: int


class Access(NamedTuple):
    """A load or a store of a box."""

    op: ir.Operation
    tile: ir.Operation
    view: ir.Operation
    shape: list[int]

    @property
    def sizes(self) -> list[int]:
        """What the box spans over all trips: itself if it stays at zero, or else its view."""
        return self.shape if self.starts_at_zero else attribute_of(self.view, "static_sizes")

    @property
    def digits(self) -> list[Digit]:
        pairs = zip(self.sizes, attribute_of(self.view, "static_strides"), strict=True)
        return [Digit(extent, stride) for extent, stride in pairs if extent > 1]

    @property
    def starts_at_zero(self) -> bool:
        anchor = [producer(index, "arith.constant") for index in self.tile.operands[1:]]
        return all(op is not None and attribute_of(op, "value") == 0 for op in anchor)


def bytes_moved(pointer: ir.Value) -> int:
    """The most that forwarding a pointer can add to a function's live tensors."""
    return sum(
        prod(access.sizes) * access.view.result.type.element_type.width // 8
        for access in accesses_of(pointer)
    )


def forward(pointer: ir.Value) -> bool:
    """Give the one value stored through a pointer straight to its loads, if all of them can.

    One that reads through overlapping windows, or past what was stored, cannot.
    """
    accesses = accesses_of(pointer)
    stores = [access for access in accesses if access.op.name == "ktdp.store"]
    loads = [access for access in accesses if access.op.name == "ktdp.load"]
    if len(stores) != 1 or not stores[0].starts_at_zero:
        return False
    (store,) = stores
    if not all(
        outermost(store.op) == store.op
        and store.op.is_before_in_block(outermost(load.op))
        and load.view.result.type.element_type == store.view.result.type.element_type
        and _align(store.digits, load.digits)
        for load in loads
    ):
        return False
    # A copy that the plan makes into or out of the buffer would vanish with its load or store.
    for op in (store.op, *(user for load in loads for user in users(load.op.result))):
        if "ktir.opfunc" in op.attributes and producer(op.operands[0], "ktdp.load"):
            spell_copy(op)
    for load in loads:
        with ir.InsertionPoint(outermost(load.op)):
            whole = _as_loaded(store, load)
        with ir.InsertionPoint(load.op):
            replace(load.op, extract(whole, load.shape, dict(enumerate(load.tile.operands[1:]))))
    store.op.erase()
    return True


def _as_loaded(store: Access, load: Access) -> ir.Value:
    aligned = _align(store.digits, load.digits)
    assert aligned
    stored, loaded = aligned
    # A digit's label is its stride, or a number below zero if it only repeats the data.
    want = [stride or -1 - position for position, (_, stride) in enumerate(loaded)]
    extents = {stride: 1 for _, stride in stored}
    extents |= {label: digit.extent for label, digit in zip(want, loaded, strict=True)}
    have = [stride for _, stride in stored]
    value, kept = store.op.operands[0], [extents[label] for label in have]
    if kept != (whole := [extent for extent, _ in stored]):
        value = extract(reshape(value, whole), kept, {})
    return reshape(arrange(value, have, want, extents), load.sizes)


def _align(stored: list[Digit], loaded: list[Digit]) -> tuple[list[Digit], list[Digit]] | None:
    """Cut both at each other's strides, so that each loaded digit lies within a stored one."""
    cuts = sorted({digit.stride for digit in (*stored, *loaded)}, reverse=True)
    stored_cut, loaded_cut = _cut(stored, cuts), _cut(loaded, cuts)
    if stored_cut is None or loaded_cut is None:
        return None
    room = {stride: extent for extent, stride in stored_cut if stride}
    fits = len(room) == len(stored_cut)
    fits &= all(extent <= room.pop(stride, 0) for extent, stride in loaded_cut if stride)
    return (stored_cut, loaded_cut) if fits else None


def _cut(digits: Sequence[Digit], cuts: Sequence[int]) -> list[Digit] | None:
    result = []
    for extent, stride in digits:
        for cut in cuts:
            if stride < cut < stride * extent:
                if cut % stride or stride * extent % cut:
                    return None
                result.append(Digit(stride * extent // cut, cut))
                extent = cut // stride
        result.append(Digit(extent, stride))
    return result


def spill(function: ir.Operation, pointer: ir.Value, elements: int) -> None:
    """Point into global memory instead, at a row of so many elements for each core."""
    (cores,) = attribute_of(function, "grid")
    with ir.InsertionPoint.at_block_begin(body(function)):
        core = create("ktdp.get_compute_tile_id", results=[ir.IndexType.get()]).result
    for access in accesses_of(pointer):
        with ir.InsertionPoint(access.op):
            view, shape = _with_core_dim(access.view, cores, elements), [1, *access.shape]
            tile = access_tile(view, [core, *access.tile.operands[1:]], shape)
            if access.op.name == "ktdp.store":
                create("ktdp.store", [reshape(access.op.operands[0], shape), tile])
                access.op.erase()
            else:
                row = create("ktdp.load", [tile], [tensor_like(view, shape)]).result
                replace(access.op, reshape(row, access.shape))


def spill_shuffled(pointer: ir.Value, elements: int) -> bool:
    """Spills a pointer that is viewed as a shuffle does: on every core, in order."""
    views = users(pointer)
    joined = {op for view in views for result in view.results for op in users(result)}
    if [op.name for op in joined] != [DISTRIBUTED]:
        return False
    (whole,) = joined
    first, sizes = whole.operands[0].owner, list(whole.result.type.shape)
    own, strides = attribute_of(first, "static_sizes"), attribute_of(first, "static_strides")
    cores = [total // size for total, size in zip(sizes, own, strict=True)]
    named = [part.owner.attributes["memory_space"] for part in whole.operands]
    lx = to_attribute("ct_local")
    if named != [MemorySpaceAttr.get(lx, to_attribute(core)) for core in range(prod(cores))]:
        raise OpError(whole, "cannot be exported: its parts must be the LX of each core in turn")
    steps = zip(cores, row_major_strides(cores), strides, strict=True)
    with ir.InsertionPoint(whole):
        across = [apart * elements if count > 1 else stride for count, apart, stride in steps]
        replace(whole, global_view(first, sizes, across, elements))
    for view in views:
        view.erase()
    return True


def _with_core_dim(view: ir.Operation, cores: int, elements: int) -> ir.Value:
    sizes = [cores, *attribute_of(view, "static_sizes")]
    return global_view(view, sizes, [elements, *attribute_of(view, "static_strides")], elements)


def global_view(
    view: ir.Operation, sizes: list[int], strides: list[int], lx_row: int | None
) -> ir.Value:
    """A view of global memory that has the pointer and the element type of another view."""
    attributes = {
        "static_sizes": ir.DenseI64ArrayAttr.get(sizes),
        "static_strides": ir.DenseI64ArrayAttr.get(strides),
        "coordinate_set": box(tuple(sizes)),
        "memory_space": MemorySpaceAttr.get(to_attribute("global"), to_attribute(-1)),
        LX_ROW: lx_row,
        "operandSegmentSizes": view.attributes["operandSegmentSizes"],
    }
    result = ir.MemRefType.get(sizes, view.result.type.element_type)
    return create(view.name, list(view.operands), [result], attributes).result


def accesses_of(pointer: ir.Value) -> list[Access]:
    """The loads and stores through a pointer into LX."""
    accesses = []
    for view in users(pointer):
        if view.name != "ktdp.construct_memory_view" or len(view.operands) > 1:
            raise OpError(view, "cannot be exported: an LX pointer may only start a static view")
        for tile in users(view.result):
            ops = users(tile.result) if (shape := box_shape(tile)) else []
            if not shape or any(op.name not in ("ktdp.load", "ktdp.store") for op in ops):
                raise OpError(tile, "cannot be exported: only boxes of LX may be loaded or stored")
            accesses += [Access(op, tile, view, shape) for op in ops]
    return accesses
