"""The function that each core runs for a sequence of device ops."""

from collections.abc import Sequence
from typing import NamedTuple

from torch_mlir import ir

from ktir.dialect.affine import box, inequalities
from ktir.dialect.bindings import (
    constant,
    create,
    index_constant,
    region_of,
    segment_sizes,
    to_attribute,
)
from ktir.dialect.scalars import Math, Scalar, value_of
from ktir.dialect.upstream.ktdp import TileFutureType
from ktir.machine.formats import F16, F32, Format
from ktir.opfuncs import SHUFFLE, Monoid
from ktir.passes.lower_to_loops.nest import BOTH_LANES, LoopNest, NestOperand, keeps_bits
from ktir.passes.lower_to_loops.nibbles import pack, unpack
from ktir.passes.lower_to_loops.shuffles import build_shuffle
from ktir.passes.lower_to_loops.storage import Shape, element_type, narrow, tensor_of, widen
from ktir.passes.lower_to_loops.structured import generic
from ktir.passes.lower_to_loops.tiles import Addresses, shape_of

_EQUAL, _LESS = 0, 2  # arith.cmpi's predicates


class BoundNest(NamedTuple):
    """One op of a function, and which argument points to each of its operands."""

    nest: LoopNest
    arguments: tuple[int, ...]


def build_function(name: str, steps: Sequence[BoundNest], locations: Sequence[ir.Location]) -> None:
    pointers = [ir.IndexType.get()] * (1 + max(max(step.arguments) for step in steps))
    attributes = {
        "sym_name": name,
        "function_type": ir.FunctionType.get(pointers, []),
        "grid": [steps[0].nest.geometry.fold.cores],
    }
    addresses = Addresses()
    with region_of(create("func.func", attributes=attributes, regions=1), pointers) as arguments:
        for step, location in zip(steps, locations, strict=True):
            with location:
                _build_op(step.nest, [arguments[n] for n in step.arguments], addresses)
        create("func.return")


def _build_op(nest: LoopNest, pointers: list[ir.Value], addresses: Addresses) -> None:
    geometry, result = nest.geometry, nest.result
    opfunc, shape = geometry.compute.opfunc, shape_of(result.element_axes)
    if opfunc is SHUFFLE:
        build_shuffle(geometry, pointers[0], pointers[1], addresses)
        return

    def tile(view: NestOperand, pointer: ir.Value) -> ir.Value:
        if nest.index is None or view.rows is None:
            return addresses.tile(view, pointer)
        return addresses.indirect_tile(view, pointer, nest.index, pointers[-2])

    def load(view: NestOperand, pointer: ir.Value) -> ir.Value:
        stored = tensor_of(shape_of(view.axes), view.format)
        return create("ktdp.load", [tile(view, pointer)], [stored]).result

    def store(value: ir.Value) -> None:
        create("ktdp.store", [value, destination], attributes={"ktir.opfunc": opfunc.name})

    def finish(value: ir.Value) -> None:
        if opfunc.scale is not None:
            scale = geometry.compute.constants[opfunc.constants.index(opfunc.scale)]
            value = Math.multiply(Scalar(value), Scalar(_filled(shape, scale))).value
        store(pack(narrow(value, shape, result.format), result))

    loaded = [load(*operand) for operand in zip(nest.inputs, pointers, strict=False)]
    destination = tile(result, pointers[-1])
    if keeps_bits(geometry):
        store(loaded[0])
        return
    inputs = [
        widen(unpack(value, view), shape_of(view.element_axes), view.format)
        for value, view in zip(loaded, nest.inputs, strict=True)
    ]
    value = _generic(nest, inputs, addresses)
    if opfunc.monoid is None or geometry.partial_sums == 1:
        finish(value)
        return
    total = _combine_partials(value, nest, opfunc.monoid)
    loop, group = geometry.fold.core[0]
    is_last = _compare(_EQUAL, addresses.slice(geometry.fold, loop), addresses.constant(group - 1))
    with region_of(create("scf.if", [is_last], regions=2)):
        finish(total)
        create("scf.yield")


def _generic(nest: LoopNest, inputs: list[ir.Value], addresses: Addresses) -> ir.Value:
    """Builds the `linalg.generic` that computes one core's tile of the result, in float32."""
    geometry, shape = nest.geometry, shape_of(nest.result.element_axes)
    compute, monoid = geometry.compute, geometry.compute.opfunc.monoid
    lane = geometry.first.lane
    origin = None
    if compute.mask is not None and lane is not None and geometry.fold.split(lane) > 1:
        origin = addresses.origin(geometry.fold, lane, geometry.tile[lane])
    start = _empty(shape) if monoid is None else _filled(shape, monoid.neutral)
    spans = [view.element_axes for view in (*nest.inputs, nest.result)]
    if compute.opfunc.paired == 0:
        inputs, spans = _lanes_of(inputs[0], shape_of(spans[0])), [spans[0][:-1]] * 2 + spans[1:]
    elif compute.opfunc.paired is not None:
        lanes = constant(ir.Attribute.parse(f"dense<[0.0, 1.0]> : {tensor_of((2,), F16)}"))
        inputs, spans = [*inputs, widen(lanes, (2,), F16)], [*spans[:-1], (BOTH_LANES,), spans[-1]]
    op = generic(nest.axes, [*inputs, start], spans, tensor_of(shape))
    with region_of(op, [element_type(F32)] * (len(inputs) + 1)) as arguments:
        *elements, so_far = map(Scalar, arguments)
        if compute.mask is not None and lane is not None:
            elements[0] = Math.where(_is_real(nest, lane, origin), elements[0], compute.mask)
        term = (nest.term or compute.opfunc).meaning(Math, *elements, *compute.constants)
        if monoid is not None:
            term = getattr(Math, monoid.combine)(so_far, term)
        create("linalg.yield", [_saturated(term, nest.result.format).value])
    return op.result


def _lanes_of(pairs: ir.Value, shape: Shape) -> list[ir.Value]:
    """Takes apart a tile whose last dim has the two values of each stick."""
    *outer, count = shape

    def lane(position: int) -> ir.Value:
        attributes = {
            "static_offsets": ir.DenseI64ArrayAttr.get([0] * len(outer) + [position]),
            "static_sizes": ir.DenseI64ArrayAttr.get([*outer, 1]),
            "static_strides": ir.DenseI64ArrayAttr.get([1] * len(shape)),
            **segment_sizes(1, 0, 0, 0),
        }
        return create("tensor.extract_slice", [pairs], [tensor_of(tuple(outer))], attributes).result

    return list(map(lane, range(count)))


def _saturated(number: Scalar, format: Format) -> Scalar:
    """Clamps and rounds a number for a narrow format, which the casts of `arith` do not do."""
    if format.limits is None:
        return number
    number = Math.minimum(Math.maximum(number, format.limits[0]), format.limits[1])
    return Math.rint(number) if format.storage.kind == "i" else number


def _is_real(nest: LoopNest, loop: int, origin: ir.Value | None) -> Scalar:
    """Whether a generic's current point comes before the padding of a loop."""
    index, position = ir.IndexType.get(), origin
    for dim, axis in enumerate(nest.axes):
        if axis.loop == loop:
            term = create("linalg.index", [], [index], {"dim": dim}).result
            if axis.step > 1:
                term = create("arith.muli", [term, index_constant(axis.step)], [index]).result
            if position is not None:
                term = create("arith.addi", [position, term], [index]).result
            position = term
    return Scalar(_compare(_LESS, position, index_constant(nest.geometry.sizes[loop])))


def _combine_partials(partial: ir.Value, nest: LoopNest, monoid: Monoid) -> ir.Value:
    """Reduce over each group of adjacent cores. Only a group's last core has the result."""
    shape, size = shape_of(nest.result.axes), nest.geometry.partial_sums
    tensor, groups = tensor_of(shape), box((nest.geometry.fold.cores // size,))
    place = ir.AffineExpr.get_dim(0) - ir.AffineExpr.get_symbol(0) * size
    produce = create(
        "ktdp.inter_tile_produce",
        results=[TileFutureType.get(to_attribute([tensor]), groups)],
        attributes={"producer_tiles_per_group": inequalities(1, 1, [place, size - 1 - place])},
        regions=1,
    )
    with region_of(produce, [ir.IndexType.get()]):
        create("ktdp.yield_partial", [partial])
    last = ir.IntegerSet.get(1, 1, [place - (size - 1)], [True])
    operands = [produce.result, _filled(shape, monoid.neutral)]
    attributes = {"consumer_tiles_per_group": last}
    reduce = create("ktdp.inter_tile_reduce", operands, [tensor], attributes, regions=1)
    with region_of(reduce, [tensor, tensor]) as pair:
        create("ktdp.yield_reduced", [getattr(Math, monoid.combine)(*map(Scalar, pair)).value])
    return reduce.result


def _compare(predicate: int, left: ir.Value, right: ir.Value) -> ir.Value:
    truth = ir.IntegerType.get_signless(1)
    return create("arith.cmpi", [left, right], [truth], {"predicate": predicate}).result


def _empty(shape: Shape) -> ir.Value:
    return create("tensor.empty", results=[tensor_of(shape)]).result


def _filled(shape: Shape, number: float) -> ir.Value:
    operands = [value_of(number), _empty(shape)]
    fill = create("linalg.fill", operands, [tensor_of(shape)], segment_sizes(1, 1), regions=1)
    with region_of(fill, [element_type(F32)] * 2) as (value, _):
        create("linalg.yield", [value])
    return fill.result
