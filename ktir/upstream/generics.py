"""Spelling every tensor op as a `linalg.generic` whose body IBM's scheduler can lower.

Before:  load, arith.extf, linalg.fill, a float32 generic that sums, arith.truncf, store
After:   load, a float16 generic that sums onto a splat constant, store
"""

from math import frexp

import numpy as np
from torch_mlir import ir

from ktir.dialect.bindings import attribute_of, body, children, constant, create, erase_unused
from ktir.machine.formats import Array
from ktir.upstream.builders import (
    elementwise,
    empty,
    ops_named,
    producer,
    projection,
    replace,
    spell_copy,
    structured,
    users,
)
from ktir.upstream.intrinsics import use_intrinsics
from ktir.upstream.legality import CASTS

_INDEX_ARITHMETIC = {"arith.addi": np.add, "arith.muli": np.multiply, "arith.cmpi": np.less}
_TANH_SERIES = (-17 / 315, 2 / 15, -1 / 3)
_LEAST_NORMAL_HALF = 2**-14


def spell_as_generics(function: ir.Operation) -> None:
    for fill in ops_named(function, "linalg.fill"):
        with ir.InsertionPoint(fill):
            replace(fill, _splat(fill.result.type, attribute_of(fill.operands[0].owner, "value")))
    for generic in ops_named(function, "linalg.generic"):
        if isinstance(generic.result.type.element_type, ir.F32Type):
            use_intrinsics(generic)
            _absorb_neighbours(generic)
    erase_unused(ops_named(function, *CASTS))
    for op in ops_named(function, *CASTS, "arith.sitofp", "arith.fptosi", "arith.mulf"):
        if isinstance(op.result.type, ir.RankedTensorType):
            with ir.InsertionPoint(op):
                replace(op, _as_generic(op))
    for store in ops_named(function, "ktdp.store"):
        if not producer(store.operands[0], "linalg.generic"):
            spell_copy(store)


def _as_generic(op: ir.Operation) -> ir.Value:
    result = op.result.type

    def element(*elements: ir.Value) -> ir.Value:
        return create(op.name, elements[:-1], [result.element_type]).result

    maps = [ir.AffineMap.get_identity(result.rank)] * len(op.operands)
    return elementwise(list(op.operands), maps, result, element)


def _absorb_neighbours(generic: ir.Operation) -> None:
    """Rebuild a float32 generic together with the casts around it, and with a mean's scale.

    Between 16-bit operands it computes in `f16`, as the device's op does. A copy that has a cast on
    one side becomes that cast. Any other cast is left to get a generic of its own.
    """
    *inputs, start = generic.operands
    maps, last, scale = list(attribute_of(generic, "indexing_maps")), generic, None
    if scaling := _only_user(generic, "arith.mulf"):
        last, scale = scaling, _number_in(scaling.operands[1])
    widenings = [producer(each, "arith.extf") for each in inputs]
    stored = [op.operands[0] if op else each for op, each in zip(widenings, inputs, strict=True)]
    rounding = _only_user(last, "arith.truncf")
    ends = [str(each.type.element_type) for each in (*stored, (rounding or last).result)]
    is_copy = len(children(generic)) == 1
    # Mish has no intrinsic, and its many steps would each round in float16.
    narrows = set(ends) == {"f16"} and not ops_named(generic, "math.log1p")
    if narrows or (is_copy and set(ends) == {"f16", "f32"}):
        inputs, last = stored, rounding or last
    result = last.result.type
    with ir.InsertionPoint(last):
        if mask := _mask(generic):
            real, loops = mask
            dtype = np.float16 if narrows else np.float32
            inputs = [*inputs, constant(ir.DenseElementsAttr.get(real.astype(dtype, order="C")))]
            maps.insert(-1, projection(range(maps[0].n_dims), loops))
        is_reduction = producer(start, "arith.constant")
        start = _splat(result, _number_in(start)) if is_reduction else empty(result)

        def element(*elements: ir.Value) -> ir.Value:
            given = list(elements)
            flag = given.pop(-2) if mask else None
            value = _replay(generic, given, flag, scale)
            if value.type == result.element_type:
                return value
            cast = "arith.truncf" if isinstance(value.type, ir.F32Type) else "arith.extf"
            return create(cast, [value], [result.element_type]).result

        attributes = {"indexing_maps": maps, "iterator_types": generic.attributes["iterator_types"]}
        made = structured(generic.name, inputs, start, attributes, element)
    erase_unused(children(made.owner.operation)[:-1])
    absorbed = [op for op in (generic, scaling) if op and op != last]
    replace(last, made)
    erase_unused(absorbed)


def _only_user(op: ir.Operation, name: str) -> ir.Operation | None:
    found = users(op.result)
    return found[0] if [user.name for user in found] == [name] else None


def _replay(
    generic: ir.Operation, elements: list[ir.Value], is_real: ir.Value | None, scale: float | None
) -> ir.Value:
    """Build a generic's body again, in the float type of these elements."""
    type, copies = elements[0].type, dict(zip(body(generic).arguments, elements, strict=True))
    *ops, end = children(generic)
    for op in ops:
        operands = [copies.get(each, each) for each in op.operands]
        is_float = isinstance(op.result.type, ir.F32Type)
        if scale is not None and op == ops[-1]:
            operands[1] = _scaled(operands[1], scale)
        if op.name == "arith.constant" and is_float:
            value = _number(type, attribute_of(op, "value"))
        elif op.name == "arith.negf":
            value = _op("arith.mulf", operands[0], -1.0)
        elif op.name == "math.tanh":
            value = _tanh(operands[0])
        elif op.name == "arith.select" and is_real and producer(op.operands[0], "arith.cmpi"):
            value = _op("spyreop.select", is_real, *operands[1:])
        else:
            attributes = {name: op.attributes[name] for name in op.attributes}
            results = [type if is_float else op.result.type]
            value = create(op.name, operands, results, attributes).result
        copies[op.result] = value
    return copies[end.operands[0]]


def _scaled(term: ir.Value, scale: float) -> ir.Value:
    """A scale that float16 would hold with few bits is applied as a fraction and a power of two."""
    if isinstance(term.type, ir.F16Type) and abs(scale) < _LEAST_NORMAL_HALF:
        fraction, exponent = frexp(scale)
        return _op("arith.mulf", _op("arith.mulf", term, fraction), 2.0**exponent)
    return _op("arith.mulf", term, scale)


def _tanh(x: ir.Value) -> ir.Value:
    """Builds tanh as sigmoid(2x) - sigmoid(-2x), or near zero, where those cancel, as a series."""
    sigmoids = (_op("spyreop.sigmoid", _op("arith.mulf", x, by)) for by in (2.0, -2.0))
    far, square = _op("arith.subf", *sigmoids), _op("arith.mulf", x, x)
    series = _op("arith.mulf", square, _TANH_SERIES[0])
    for coefficient in _TANH_SERIES[1:]:
        series = _op("arith.mulf", _op("arith.addf", series, coefficient), square)
    near = _op("arith.addf", x, _op("arith.mulf", x, series))
    operands, less = [square, _number(x.type, 0.25)], {"predicate": "lesserthan"}
    return _op(
        "spyreop.select", create("spyreop.compare", operands, [x.type], less).result, near, far
    )


def _mask(generic: ir.Operation) -> tuple[Array, list[int]] | None:
    """Gives a table of the first operand's elements that are not padding, and the table's loops.

    A body may not ask for its position. The result is None if no table can replace the question,
    which is so when the answer differs between cores.
    """
    asked = {attribute_of(op, "dim") for op in ops_named(generic, "linalg.index")}
    if not asked:
        return None
    loops = [expr.position for expr in attribute_of(generic, "indexing_maps")[0].results]
    sizes = zip(loops, generic.operands[0].type.shape, strict=True)
    extents = {loop: size for loop, size in sizes if loop in asked}
    positions = dict(zip(extents, np.indices(tuple(extents.values())), strict=True))
    known: dict[ir.Value, Array] = {}
    for op in children(generic):
        if op.name == "linalg.index":
            known[op.result] = positions[attribute_of(op, "dim")]
        elif op.name == "arith.constant":
            known[op.result] = attribute_of(op, "value")
        elif op.name in _INDEX_ARITHMETIC and all(each in known for each in op.operands):
            known[op.result] = _INDEX_ARITHMETIC[op.name](*(known[each] for each in op.operands))
            if op.name == "arith.cmpi":
                return known[op.result], list(extents)
    return None


def _op(name: str, first: ir.Value, *others: ir.Value | float) -> ir.Value:
    rest = [_number(first.type, each) if isinstance(each, float) else each for each in others]
    return create(name, [first, *rest], [first.type]).result


def _number(type: ir.Type, number: float) -> ir.Value:
    return constant(ir.FloatAttr.get(type, number))


def _splat(type: ir.Type, number: float) -> ir.Value:
    element = ir.FloatAttr.get(type.element_type, number)
    return constant(ir.DenseElementsAttr.get_splat(type, element))


def _number_in(splat: ir.Value) -> float:
    return float(splat.owner.attributes["value"].get_splat_value().value)
