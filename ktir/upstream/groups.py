"""Arranging generics as IBM's scheduler extracts them: loads, then one computation, then a store.

Before:  load 1x4x64, tensor.reshape to 4x64, a generic over (d0, d1), tensor.reshape, store 1x4x64
After:   load 1x4x64, a generic over (d0, d1, d2) in which d0 takes one step, store 1x4x64
"""

from collections.abc import Iterator, Sequence

from torch_mlir import ir

from ktir.dialect.bindings import attribute_of, body, children, create, segment_sizes, to_attribute
from ktir.dialect.upstream.ktdp import LX_ROW
from ktir.upstream.builders import (
    access_tile,
    box_shape,
    empty,
    ops_named,
    producer,
    projection,
    replace,
    tensor_like,
    users,
)
from ktir.upstream.legality import CASTS
from ktir.upstream.scratchpad import accesses_of, global_view


def fuse(pointer: ir.Value) -> bool:
    """Give the value stored through a pointer to its one load, if the scheduler can fuse the two.

    It fuses a pointwise op into the pointwise op that comes next, unless either is a cast.
    """
    accesses = sorted(accesses_of(pointer), key=lambda access: access.op.name)
    if [access.op.name for access in accesses] != ["ktdp.load", "ktdp.store"]:
        return False
    load, store = accesses
    if store.op.parent != load.op.parent or not store.op.is_before_in_block(load.op):
        return False
    value, (reader, *others) = store.op.operands[0], users(load.op.result)
    stores = ops_named(store.op.parent.operation, "ktdp.store")
    following = stores[stores.index(store.op) + 1]
    if (
        others
        or (value.type, store.digits) != (load.op.result.type, load.digits)
        or not (store.starts_at_zero and load.starts_at_zero)
        or following.operands[0] not in list(reader.results)
        or not all(map(_is_fusable, (value.owner.operation, reader)))
    ):
        return False
    replace(load.op, value)
    store.op.erase()
    return True


def _is_fusable(op: ir.Operation) -> bool:
    is_parallel = "reduction" not in str(op.attributes["iterator_types"])
    return is_parallel and not ops_named(op, *CASTS)


def form_groups(function: ir.Operation) -> None:
    for generic in ops_named(function, "linalg.generic"):
        _absorb_layouts(generic)
    for store in (op for op in children(function) if op.name == "ktdp.store"):
        # The scheduler takes away all that lies between a group's first load and its store, so no
        # address that another group needs may be computed there.
        for op in _tree(store.operands[0]):
            op.move_before(store)


def _tree(value: ir.Value) -> Iterator[ir.Operation]:
    """The loads and the generics that make a value, each after its operands."""
    if op := producer(value, "linalg.generic") or producer(value, "ktdp.load"):
        for operand in op.operands:
            yield from _tree(operand)
        yield op


def _absorb_layouts(generic: ir.Operation) -> None:
    """Move into a generic's maps the core's dim of each spilled operand, and each transposition."""
    *inputs, start = generic.operands
    maps, iterators = attribute_of(generic, "indexing_maps"), generic.attributes["iterator_types"]
    last = next((op for op in users(generic.result) if op.name == "tensor.reshape"), generic)
    added = int(last != generic)
    loops = range(added + len(iterators))
    shift, core = projection(loops, loops[added:]), ir.AffineExpr.get_constant(0)
    subscripts = [[expr.compose(shift) for expr in each.results] for each in maps]
    with ir.InsertionPoint(last):
        if added:
            core = ir.AffineExpr.get_dim(0)
            iterators = [ir.Attribute.parse("#linalg.iterator_type<parallel>"), *iterators]
            start = _like(start, last.result.type)
            subscripts[-1].insert(0, core)
        for position, operand in enumerate(inputs):
            if reshape := producer(operand, "tensor.reshape"):
                inputs[position] = reshape.operands[0]
                subscripts[position].insert(0, core)
            inputs[position], order = _in_memory_order(inputs[position])
            subscripts[position] = [subscripts[position][dim] for dim in order]
        attributes = {
            "indexing_maps": [ir.AffineMap.get(len(loops), 0, each) for each in subscripts],
            "iterator_types": iterators,
            **segment_sizes(len(inputs), 1),
        }
        made = create(generic.name, [*inputs, start], [start.type], attributes, regions=1)
    body(generic).append_to(made.regions[0])
    for op in ops_named(made, "linalg.index"):
        op.attributes["dim"] = to_attribute(attribute_of(op, "dim") + added)
    replace(last, made.result)
    if added:
        generic.erase()


def _like(start: ir.Value, type: ir.Type) -> ir.Value:
    if (splat := producer(start, "arith.constant")) is None:
        return empty(type)
    value = ir.DenseElementsAttr.get_splat(type, splat.attributes["value"].get_splat_value())
    return create(splat.name, [], [type], {"value": value}).result


def _in_memory_order(value: ir.Value) -> tuple[ir.Value, Sequence[int]]:
    """Load a box with its strides falling and without repeats. Also gives the dims that it kept."""
    dims, load = list(range(value.type.rank)), producer(value, "ktdp.load")
    if load is None or not (shape := box_shape(tile := load.operands[0].owner.operation)):
        return value, dims
    view, *anchor = tile.operands
    sizes, strides = (attribute_of(view.owner, name) for name in ("static_sizes", "static_strides"))
    order = sorted((dim for dim in dims if strides[dim]), key=lambda dim: -strides[dim])
    if order in (dims, []):
        return value, dims
    sizes, strides, anchor, shape = (
        [each[dim] for dim in order] for each in (sizes, strides, anchor, shape)
    )
    view = global_view(view.owner.operation, sizes, strides, attribute_of(view.owner, LX_ROW))
    tile = access_tile(view, anchor, shape)
    return create(load.name, [tile], [tensor_like(value, shape)]).result, order
