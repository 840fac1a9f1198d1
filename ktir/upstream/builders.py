"""Building the tensor ops and tiles that the export's rewrites share."""

from collections.abc import Callable, Mapping, Sequence
from math import prod

import numpy as np
from torch_mlir import ir

from ktir.dialect.affine import box
from ktir.dialect.bindings import constant, create, region_of, segment_sizes, to_attribute
from ktir.dialect.upstream.ktdp import tile_type
from ktir.dialect.upstream.ktdp_verifiers import DYNAMIC

Labels = Sequence[int]
"""A number for each dim of a tensor, such as the loop that runs along it."""


def ops_named(root: ir.Operation, *names: str) -> list[ir.Operation]:
    """The ops inside `root`, in order: those with these names, or all of them."""
    found = []

    def visit(op: ir.Operation) -> ir.WalkResult:
        if op != root and (not names or op.name in names):
            found.append(op)
        return ir.WalkResult.ADVANCE

    root.walk(visit, ir.WalkOrder.PRE_ORDER)
    return found


def producer(value: ir.Value, name: str) -> ir.Operation | None:
    """The op that defines a value, if it has this name."""
    owner = value.owner.operation if isinstance(value, ir.OpResult) else None
    return owner if owner is not None and owner.name == name else None


def outermost(op: ir.Operation) -> ir.Operation:
    """The op in the function's own block that is, or holds, this one."""
    while op.parent.name != "func.func":
        op = op.parent.operation
    return op


def users(value: ir.Value) -> list[ir.Operation]:
    return [use.owner.operation for use in value.uses]


DISTRIBUTED = "ktdp.construct_distributed_memory_view"


def transfers(pointer: ir.Value) -> tuple[list[ir.Operation], list[ir.Operation]]:
    """The ops that read through a pointer, if only for indices, and those that write through it."""
    reads: list[ir.Operation] = []
    writes: list[ir.Operation] = []
    views = [result for op in users(pointer) for result in op.results]
    views += {op.result for view in views for op in users(view) if op.name == DISTRIBUTED}
    for view in views:
        for tile in (op for op in users(view) if op.name != DISTRIBUTED):
            for op in (op for result in tile.results for op in users(result)):
                is_write = op.name == "ktdp.store" and tile.operands[0] == view
                (writes if is_write else reads).append(op)
    return reads, writes


def replace(op: ir.Operation, value: ir.Value) -> None:
    op.result.replace_all_uses_with(value)
    op.erase()


def tensor_like(value: ir.Value, shape: Sequence[int]) -> ir.Type:
    return ir.RankedTensorType.get(list(shape), value.type.element_type)


def empty(type: ir.Type) -> ir.Value:
    return create("tensor.empty", results=[type]).result


def reshape(value: ir.Value, shape: Sequence[int]) -> ir.Value:
    while earlier := producer(value, "tensor.reshape"):
        value = earlier.operands[0]
    if value.type.shape == list(shape):
        return value
    sizes = ir.DenseElementsAttr.get(np.array(shape, np.int64), type=ir.IndexType.get())
    return create("tensor.reshape", [value, constant(sizes)], [tensor_like(value, shape)]).result


def extract(value: ir.Value, shape: Sequence[int], offsets: Mapping[int, ir.Value]) -> ir.Value:
    """A slice that starts at 0 in the dims that have no offset."""
    if value.type.shape == list(shape):
        return value
    starts = [DYNAMIC if dim in offsets else 0 for dim in range(len(shape))]
    attributes = {
        "static_offsets": ir.DenseI64ArrayAttr.get(starts),
        "static_sizes": ir.DenseI64ArrayAttr.get(list(shape)),
        "static_strides": ir.DenseI64ArrayAttr.get([1] * len(shape)),
        **segment_sizes(1, len(offsets), 0, 0),
    }
    operands = [value, *(offsets[dim] for dim in sorted(offsets))]
    return create("tensor.extract_slice", operands, [tensor_like(value, shape)], attributes).result


def projection(loops: Labels, kept: Labels) -> ir.AffineMap:
    return ir.AffineMap.get(len(loops), 0, [ir.AffineExpr.get_dim(loops.index(k)) for k in kept])


def structured(
    name: str,
    inputs: Sequence[ir.Value],
    start: ir.Value,
    attributes: Mapping[str, object],
    element: Callable[..., ir.Value],
) -> ir.Value:
    """A linalg op, whose body `element` builds from one element of each operand."""
    operands = [*inputs, start]
    attributes = {**attributes, **segment_sizes(len(inputs), 1)}
    op = create(name, operands, [start.type], attributes, regions=1)
    with region_of(
        op, [getattr(each.type, "element_type", each.type) for each in operands]
    ) as elements:
        create("linalg.yield", [element(*elements)])
    return op.result


def elementwise(
    inputs: Sequence[ir.Value],
    maps: Sequence[ir.AffineMap],
    result: ir.Type,
    element: Callable[..., ir.Value],
) -> ir.Value:
    attributes = {
        "indexing_maps": [*maps, ir.AffineMap.get_identity(result.rank)],
        "iterator_types": [ir.Attribute.parse("#linalg.iterator_type<parallel>")] * result.rank,
    }
    return structured("linalg.generic", inputs, empty(result), attributes, element)


def spell_copy(store: ir.Operation) -> None:
    """Pass the value that is stored through a generic that only copies it."""
    value = store.operands[0]
    maps = [ir.AffineMap.get_identity(value.type.rank)]
    with ir.InsertionPoint(store):
        store.operands[0] = elementwise([value], maps, value.type, lambda element, _: element)


def arrange(value: ir.Value, have: Labels, want: Labels, extents: Mapping[int, int]) -> ir.Value:
    """Transpose and broadcast. The result's elements are in order, but its shape is unspecified."""
    have, want = ([label for label in side if extents[label] > 1] for side in (have, want))
    if have == want:
        return value
    source = reshape(value, [extents[label] for label in have])
    result = tensor_like(value, [extents[label] for label in want])
    return elementwise([source], [projection(want, have)], result, lambda element, _: element)


def merge(
    value: ir.Value, have: Labels, groups: Sequence[Labels], extents: Mapping[int, int]
) -> ir.Value:
    """A tensor with one dim for each group of labels."""
    ordered = arrange(value, have, [label for group in groups for label in group], extents)
    return reshape(ordered, [prod(extents[label] for label in group) for group in groups])


def access_tile(view: ir.Value, anchor: Sequence[ir.Value], shape: Sequence[int]) -> ir.Value:
    identity = ir.AffineMap.get_identity(len(shape))
    attributes = {
        "base_map": identity,
        "access_tile_order": identity,
        "access_tile_set": box(tuple(shape)),
        **segment_sizes(1, len(shape), 0),
    }
    name = "ktdp.construct_access_tile"
    return create(name, [view, *anchor], [tile_type(tuple(shape))], attributes).result


def box_shape(tile: ir.Operation | None) -> list[int] | None:
    """The shape of a tile of the kind that `access_tile` builds."""
    if tile is None or tile.name != "ktdp.construct_access_tile":
        return None
    shape: list[int] = tile.result.type.params[0].maybe_downcast().value.shape
    identity = to_attribute(ir.AffineMap.get_identity(len(shape)))
    found = [tile.attributes[key] for key in ("base_map", "access_tile_order", "access_tile_set")]
    return shape if found == [identity, identity, box(tuple(shape))] else None
