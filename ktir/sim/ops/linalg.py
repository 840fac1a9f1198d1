"""`linalg`: every structured op, named or generic, is indexing maps around a body.

The body runs once, on whole tensors that have an axis for each loop.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import inf, prod
from typing import Any, NamedTuple

import numpy as np

from ktir.errors import Error
from ktir.sim.addressing import Selection, Subscript, axis_subscripts, subscript
from ktir.sim.affine import Map
from ktir.sim.decode import Block, Op
from ktir.sim.interpreter import Interpreter, rule
from ktir.sim.memory import Blank, Constant
from ktir.sim.ops.arith import FUNCTIONS
from ktir.sim.ops.spyreop import means, takes_means
from ktir.sim.tensors import Shape, Strided, Value, along, as_tensor

MONOIDS: dict[str, float | None] = {
    "arith.addf": 0.0,
    "arith.mulf": 1.0,
    "arith.addi": 0,
    "arith.muli": 1,
    "arith.maximumf": -inf,
    "arith.minimumf": inf,
    "arith.maxnumf": -inf,
    "arith.minnumf": inf,
    **dict.fromkeys(["arith.maxsi", "arith.minsi", "arith.andi", "arith.ori", "arith.xori"]),
}
"""The ops that may combine in any order, and the value that each ignores."""


class Reduction(NamedTuple):
    """A reduction that has yet to run, so that one between cores can become a part of it."""

    result: Callable[..., Strided]
    """Takes any core axes to reduce as well."""
    joins: np.ufunc | None
    """The function with which it can reduce those."""


@rule("linalg.index")
def index(run: Interpreter, op: Op) -> Value:
    return run.positions[int(op.attributes["dim"])]


@rule("linalg.softmax")
def softmax(run: Interpreter, op: Op, tensor: Strided, _: Strided) -> Value:
    tape, element = run.tape, op.types[0].element
    axes = (op.attributes["dimension"] - len(tensor.shape),)
    largest = tape.reduce(np.maximum, tensor, axes)
    shifted = tape.apply(np.subtract, [tensor, largest], element.wide)
    powers = as_tensor(tape.apply(np.exp, [shifted], element.wide))
    return tape.apply(np.divide, [powers, tape.reduce(np.add, powers, axes)], element)


@rule("linalg")
def structured(run: Interpreter, op: Op, *operands: Any) -> list[Strided | Reduction]:
    if "indexing_maps" not in op.attributes or not op.results:
        raise Error("cannot be simulated")
    maps: Sequence[Map] = op.attributes["indexing_maps"]
    result_maps, (body,) = maps[-len(op.results) :], op.blocks
    shape = loop_sizes(run, op, operands, maps)
    values = [
        _in_loop_space(run, value, map, shape) if type.shape is not None else value
        for value, map, type in zip(operands, maps, op.operand_types, strict=True)
    ]
    written = {loop for map in result_maps for expr in map.results for loop in expr.inputs}
    reduced = tuple(loop for loop in range(len(shape)) if loop not in written)
    outer, rank = run.positions, len(shape) + len(run.grid.shape)
    if any(inner.name == "linalg.index" for inner in op.walk()):
        run.positions = [along(loop, size, rank) for loop, size in enumerate(shape)]
    initial = operands[-len(op.results) :]
    finish = [
        partial(_out_of_loop_space, run, shape, *pair)
        for pair in zip(result_maps, initial, strict=True)
    ]
    try:
        if not prod(shape):
            return list(initial)
        axes = tuple(loop - rank for loop in reduced)
        if reduced and (combiner := monoid_of(body, body.arguments[-1])):
            reduction = _reduction(run, body, combiner, values, shape, axes, finish[0])
            return [reduction if _is_only_sent(op) else reduction.result()]
        if reduced and takes_means(body):
            results = means(run, body, values, shape, axes)
        elif reduced:
            results = _accumulate(run, body, values, shape, reduced)
        else:
            results = run.run(body, values)
        return [each(result) for each, result in zip(finish, results, strict=True)]
    finally:
        run.positions = outer


def _is_only_sent(op: Op) -> bool:
    user = op.only_user
    return user is not None and user.name == "ktdp.inter_tile_produce" and not user.blocks[0].ops


def loop_sizes(run: Interpreter, op: Op, operands: Sequence[Value], maps: Sequence[Map]) -> Shape:
    sizes: dict[int, int] = {}
    for value, map in zip(operands, maps, strict=True):
        for dim, expr in enumerate(map.results):
            loop, size = expr.input, value.shape[dim]
            if loop is not None and sizes.setdefault(loop, size) != size:
                raise Error(f"has sizes {sizes[loop]} and {size} for loop {loop}")
    return tuple(sizes[loop] for loop in range(maps[0].dims))


def _in_loop_space(run: Interpreter, tensor: Strided, map: Map, shape: Shape) -> Strided:
    if map.picks == tuple(range(len(shape))):
        return tensor
    loops = axis_subscripts(len(shape))
    subscripts = [subscript(expr, loops, shape + run.grid.shape) for expr in map.results]
    return run.tape.take(tensor, Selection(shape, subscripts))


def _out_of_loop_space(
    run: Interpreter, shape: Shape, map: Map, initial: Strided, value: Value
) -> Strided:
    tensor, sizes = run.tape.spread(value, shape), run.shape_of(initial)
    if map.picks == tuple(range(len(shape))):
        return tensor
    subscripts = [Subscript()] * len(shape)
    for dim, expr in enumerate(map.results):
        if expr.input is not None and not subscripts[expr.input].steps:
            subscripts[expr.input] = Subscript(0, ((dim, 1),))
        elif sizes[dim] > 1 or expr.inputs:
            return _scattered(run, shape, map, initial, tensor)
    return run.tape.take(tensor, Selection(sizes, subscripts))


def _scattered(
    run: Interpreter, shape: Shape, map: Map, initial: Strided, value: Strided
) -> Strided:
    """Put each element where a result map sends it, as a cast does to stagger its float32 side."""
    written = {loop for expr in map.results for loop in expr.inputs}
    shape = tuple(size if loop in written else 1 for loop, size in enumerate(shape))
    places = np.broadcast_arrays(*map([along(n, size, len(shape)) for n, size in enumerate(shape)]))
    if np.unique(np.reshape(places, (len(places), -1)), axis=1).shape[1] < prod(shape):
        raise Error("has a result map that sends two points to one element")
    loops, result = axis_subscripts(len(shape)), run.tape.duplicate(initial, value.element)
    subscripts = [subscript(expr, loops, shape + run.grid.shape) for expr in map.results]
    run.tape.put(
        result, Selection(shape, subscripts), run.tape.take(value, Selection(shape, loops))
    )
    return result


def monoid_of(body: Block, total: int) -> Op | None:
    """The op that ends a body, if all that the body does with `total` is to combine a term in."""
    if not body.ops or body.yielded != body.ops[-1].results:
        return None
    *earlier, last = body.ops
    uses = (value for op in earlier for inner in op.walk() for value in inner.operands)
    alone = last.name in MONOIDS and last.operands.count(total) == 1
    captured = any(total in block.captured for op in earlier for block in op.blocks)
    return last if alone and total not in uses and not captured else None


def _reduction(
    run: Interpreter,
    body: Block,
    combiner: Op,
    values: list[Strided],
    shape: Shape,
    axes: Shape,
    finish: Callable[[Value], Strided],
) -> Reduction:
    tape, element, function = run.tape, combiner.types[0].element, FUNCTIONS[combiner.name]
    assert isinstance(function, np.ufunc)
    *ops, _ = body.ops
    terms = tuple(value for value in combiner.operands if value != body.arguments[-1])
    last = ops[-1] if ops and ops[-1].results == terms else None
    if function is np.add and last and last.name in ("arith.mulf", "arith.muli"):
        terms = ops.pop().operands
    yielded = run.run(replace(body, ops=ops, yielded=terms), values)
    term, *factors = (tape.spread(value, shape) for value in yielded)
    initial = None if _is_neutral(run, values[-1], MONOIDS[combiner.name]) else values[-1]

    def result(core_axes: Shape = ()) -> Strided:
        if factors and _is_matrix_product(term, factors[0], axes):
            total = tape.contract(term, factors[0], axes + core_axes)
        else:
            product = tape.apply(np.multiply, [term, *factors], element.wide) if factors else term
            total = tape.reduce(function, tape.spread(product, shape), axes + core_axes)
        if initial:
            return finish(tape.apply(function, [initial, total], element))
        return finish(tape.round(total, element) if element.is_narrow else total)

    return Reduction(result, None if initial or element.is_narrow else function)


def _is_matrix_product(left: Strided, right: Strided, axes: Shape) -> bool:
    """A sum is no matrix product if both factors are fastest along a kept axis, as if depthwise."""
    fastest = left.order[-1:]
    return not fastest or fastest != right.order[-1:] or fastest[0] in axes


def _is_neutral(run: Interpreter, initial: Strided, neutral: float | None) -> bool:
    if isinstance(initial.place, Blank):
        return True
    return isinstance(initial.place, Constant) and bool((run.known(initial) == neutral).all())


def _accumulate(
    run: Interpreter, body: Block, values: list[Strided], shape: Shape, reduced: Shape
) -> list[Value]:
    """Runs a reduction that is no monoid's, one term at a time and in order."""
    count, positions = len(body.yielded), list(run.positions)
    if any(isinstance(total.place, Blank) for total in values[-count:]):
        raise Error(
            "reduces into tensor.empty with a body that has no neutral value; fill it first"
        )
    sizes = tuple(1 if loop in reduced else size for loop, size in enumerate(shape))

    def term(value: Strided, point: Shape) -> Value:
        if len(value.shape) <= len(run.grid.shape):
            return value
        subscripts = axis_subscripts(len(shape))
        for loop, position in zip(reduced, point, strict=True):
            subscripts[loop] = Subscript(position)
        return run.tape.take(value, Selection(sizes, subscripts))

    totals = [term(total, (0,) * len(reduced)) for total in values[-count:]]
    for point in np.ndindex(*(shape[loop] for loop in reduced)):
        at = dict(zip(reduced, map(np.asarray, point), strict=True))
        run.positions = [at.get(loop, position) for loop, position in enumerate(positions)]
        totals = run.run(body, [*(term(value, point) for value in values[:-count]), *totals])
    return totals
