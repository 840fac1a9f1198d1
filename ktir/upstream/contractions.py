"""Naming a matrix product as one. As a `linalg.generic`, ktir-cpu would hold all of its terms."""

from collections.abc import Mapping
from math import prod
from typing import NamedTuple

from torch_mlir import ir

from ktir.dialect.bindings import attribute_of, body, children, create, to_attribute
from ktir.passes.lower_to_loops.structured import region_of
from ktir.passes.lower_to_loops.tiles import index_constant
from ktir.upstream.builders import (
    Labels,
    access_tile,
    arrange,
    box_shape,
    elementwise,
    empty,
    extract,
    merge,
    producer,
    projection,
    replace,
    reshape,
    structured,
    tensor_like,
    transfers,
)

BLOCK_ELEMENTS = 1 << 16
"""Larger operands are taken a block of K at a time: a core's live tensors must fit in its LX."""


class Operand(NamedTuple):
    value: ir.Value
    loops: Labels


class Roles(NamedTuple):
    batch: Labels
    m: Labels
    n: Labels
    k: Labels


def name_contraction(generic: ir.Operation) -> None:
    """Rewrite a sum of products, whose first factor may be masked, around `linalg.matmul`."""
    maps = attribute_of(generic, "indexing_maps")
    if len(maps) != 3 or not all(each.is_projected_permutation for each in maps):
        return
    left, right, total = (
        Operand(value, [expr.position for expr in each.results])
        for value, each in zip(generic.operands, maps, strict=True)
    )
    extents = {
        loop: extent
        for value, loops in (left, right, total)
        for loop, extent in zip(loops, value.type.shape, strict=True)
    }
    factor, roles = _first_factor(generic), _roles(left, right, total, extents)
    if factor is None or roles is None or not _varies_with(generic, left):
        return
    with ir.InsertionPoint(generic):
        if factor != body(generic).arguments[0]:
            left = _masked(generic, left, factor)
        start = _start(total, [roles.batch] * bool(roles.batch) + [roles.m, roles.n], extents)
        result = _in_blocks(left, right, start, roles, extents)
        result = arrange(result, [*roles.batch, *roles.m, *roles.n], total.loops, extents)
        replace(generic, reshape(result, total.value.type.shape))


def _first_factor(generic: ir.Operation) -> ir.Value | None:
    """The `x` of a body that yields `so_far + x * second`, and uses neither of those elsewhere."""
    _, second, so_far = body(generic).arguments
    add = producer(children(generic)[-1].operands[0], "arith.addf")
    multiply = add and add.operands[0] == so_far and producer(add.operands[1], "arith.mulf")
    if not multiply or multiply.operands[1] != second:
        return None
    return multiply.operands[0] if len([*second.uses, *so_far.uses]) == 2 else None


def _roles(
    left: Operand, right: Operand, total: Operand, extents: Mapping[int, int]
) -> Roles | None:
    roles = Roles(batch=[], m=[], n=[], k=[])
    present = {(1, 1, 1): "batch", (1, 0, 1): "m", (0, 1, 1): "n", (1, 1, 0): "k"}
    for loop in (loop for loop in extents if extents[loop] > 1):
        role = present.get((loop in left.loops, loop in right.loops, loop in total.loops))
        if role is None:
            return None
        getattr(roles, role).append(loop)
    return roles if roles.k else None


def _varies_with(generic: ir.Operation, left: Operand) -> bool:
    """Whether the body asks only for the positions of the first operand's elements."""
    asked = [attribute_of(op, "dim") for op in children(generic) if op.name == "linalg.index"]
    return set(asked) <= set(left.loops)


def _masked(generic: ir.Operation, left: Operand, factor: ir.Value) -> Operand:
    """The first factor of every term, as a tensor."""

    def element(stored: ir.Value, _: ir.Value) -> ir.Value:
        copies = {body(generic).arguments[0]: stored}
        for op in children(generic):
            attributes = {name: op.attributes[name] for name in op.attributes}
            if op.name == "linalg.index":
                attributes["dim"] = to_attribute(left.loops.index(attribute_of(op, "dim")))
            operands = [copies.get(operand, operand) for operand in op.operands]
            copies[op.result] = create(op.name, operands, [op.result.type], attributes).result
            if op.result == factor:
                break
        return copies[factor]

    identity = projection(left.loops, left.loops)
    return Operand(elementwise([left.value], [identity], left.value.type, element), left.loops)


def _start(total: Operand, groups: list[Labels], extents: Mapping[int, int]) -> ir.Value:
    if (fill := producer(total.value, "linalg.fill")) is None:
        return merge(*total, groups, extents)
    shape = [prod(extents[loop] for loop in group) for group in groups]
    blank = empty(tensor_like(total.value, shape))
    return structured(fill.name, [fill.operands[0]], blank, {}, lambda value, _: value)


def _in_blocks(
    left: Operand, right: Operand, start: ir.Value, roles: Roles, extents: Mapping[int, int]
) -> ir.Value:
    loop, elements = roles.k[0], sum(prod(each.value.type.shape) for each in (left, right))
    extent = extents[loop]
    fitting = range(1, BLOCK_ELEMENTS * extent // elements + 1)
    step = max((step for step in fitting[:extent] if extent % step == 0), default=1)
    if step == extent:
        return _product(left, right, start, roles, extents)
    bounds = [index_constant(number) for number in (0, extent, step)]
    op = create("scf.for", [*bounds, start], [start.type], regions=1)
    with region_of(op, [ir.IndexType.get(), start.type]) as (offset, so_far):
        left, right = (
            Operand(_block(value, loops.index(loop), offset, step), loops)
            for value, loops in (left, right)
        )
        create("scf.yield", [_product(left, right, so_far, roles, {**extents, loop: step})])
    return op.result


def _block(value: ir.Value, dim: int, offset: ir.Value, extent: int) -> ir.Value:
    """Part of a tensor along one dim. What comes from memory is loaded and widened only then."""
    shape = [extent if each == dim else size for each, size in enumerate(value.type.shape)]
    result = tensor_like(value, shape)
    if widen := producer(value, "arith.extf"):
        return create(widen.name, [_block(widen.operands[0], dim, offset, extent)], [result]).result
    load = producer(value, "ktdp.load")
    tile = load and producer(load.operands[0], "ktdp.construct_access_tile")
    source = box_shape(tile) and producer(tile.operands[0], "ktdp.construct_memory_view")
    if not source or transfers(source.operands[0])[1]:  # a later load might see a store
        return extract(value, shape, {dim: offset})
    view, *anchor = tile.operands
    anchor[dim] = create("arith.addi", [anchor[dim], offset], [offset.type]).result
    return create(load.name, [access_tile(view, anchor, shape)], [result]).result


def _product(
    left: Operand, right: Operand, start: ir.Value, roles: Roles, extents: Mapping[int, int]
) -> ir.Value:
    batch = [roles.batch] * bool(roles.batch)
    inputs = [
        merge(*left, [*batch, roles.m, roles.k], extents),
        merge(*right, [*batch, roles.k, roles.n], extents),
    ]
    *outer, m, n, k = loops = range(3 + len(batch))
    maps = [projection(loops, [*outer, *dims]) for dims in ((m, k), (k, n), (m, n))]
    name = "linalg.batch_matmul" if batch else "linalg.matmul"
    return structured(name, inputs, start, {"indexing_maps": maps}, _multiply_add)


def _multiply_add(left: ir.Value, right: ir.Value, so_far: ir.Value) -> ir.Value:
    term = create("arith.mulf", [left, right], [left.type]).result
    return create("arith.addf", [so_far, term], [left.type]).result
