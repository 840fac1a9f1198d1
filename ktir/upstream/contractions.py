"""Naming a matrix product as one. As a `linalg.generic`, ktir-cpu would hold all of its terms."""

from collections.abc import Mapping
from math import prod
from typing import NamedTuple

from torch_mlir import ir

from ktir.dialect.bindings import attribute_of, body, children, create, to_attribute
from ktir.upstream.builders import (
    Labels,
    arrange,
    elementwise,
    empty,
    merge,
    producer,
    projection,
    replace,
    reshape,
    structured,
    tensor_like,
)


class Operand(NamedTuple):
    value: ir.Value
    loops: Labels


class Roles(NamedTuple):
    batch: Labels
    m: Labels
    n: Labels
    k: Labels


class Contraction(NamedTuple):
    left: Operand
    right: Operand
    total: Operand
    factor: ir.Value
    roles: Roles
    extents: Mapping[int, int]


def is_contraction(generic: ir.Operation) -> bool:
    return _match(generic) is not None


def name_contraction(generic: ir.Operation) -> None:
    """Rewrite a sum of products, whose first factor may be masked, around `linalg.matmul`."""
    if (found := _match(generic)) is None:
        return
    left, right, total, factor, roles, extents = found
    with ir.InsertionPoint(generic):
        if factor != body(generic).arguments[0]:
            left = _masked(generic, left, factor)
        start = _start(total, [roles.batch] * bool(roles.batch) + [roles.m, roles.n], extents)
        result = _product(left, right, start, roles, extents)
        result = arrange(result, [*roles.batch, *roles.m, *roles.n], total.loops, extents)
        replace(generic, reshape(result, total.value.type.shape))


def _match(generic: ir.Operation) -> Contraction | None:
    maps = attribute_of(generic, "indexing_maps")
    if len(maps) != 3 or not all(each.is_projected_permutation for each in maps):
        return None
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
        return None
    return Contraction(left, right, total, factor, roles, extents)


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
