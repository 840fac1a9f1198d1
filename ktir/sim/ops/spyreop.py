"""`spyreop`: each intrinsic computes in float32, and rounds once to its type."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from types import SimpleNamespace

import numpy as np

from ktir.dialect.upstream.spyreop import INTRINSICS, NUMERIC_CAST
from ktir.errors import Error
from ktir.machine.formats import Array
from ktir.opfuncs import OPFUNCS
from ktir.sim.decode import Block, Op
from ktir.sim.elements import BOOL
from ktir.sim.interpreter import Interpreter, Operand, rule
from ktir.sim.native.functions import OURS
from ktir.sim.ops import arith
from ktir.sim.tensors import Shape, Value

LAYER_NORM_EPSILON = 1e-5
"""`layernormscale` has no attribute for it. This is the value in IBM's reference interpreter."""


def _scale(mean: Array, squares: Array) -> Array:
    return np.asarray(1 / np.sqrt(squares - mean * mean + LAYER_NORM_EPSILON))


_MATH = SimpleNamespace(**vars(np) | {name: OURS[getattr(np, name)] for name in ("exp", "tanh")})
"""This is NumPy with the simulator's own functions, so that an intrinsic has the bits of `math`."""

_FUNCTIONS: dict[str, arith.Ufunc] = {
    "spyreop.layernormscale": _scale,
    "spyreop.idx32toaddr": lambda index, base, stride: base + stride * index,
}
_INTEGER_OPS = {
    "spyreop.addi32toi32": "arith.addi",
    "spyreop.addi64toi64": "arith.addi",
    "spyreop.muli32toi32": "arith.muli",
}

rule("spyreop.constant")(arith.constant)
rule(NUMERIC_CAST)(arith.convert)


@rule("spyreop.identity")
def identity(run: Interpreter, op: Op, operand: Operand) -> Operand:
    return operand


@rule("spyreop")
def opfunc(run: Interpreter, op: Op, *operands: Value) -> Value:
    intrinsic = INTRINSICS[op.name]
    constants = [op.attributes[name] for name in intrinsic.attributes]
    meaning = OPFUNCS[intrinsic.opfunc or constants.pop()].meaning  # `compare` names its own
    return run.tape.apply(
        lambda *xs: meaning(_MATH, *xs, *constants), operands, op.types[0].element
    )


@rule(*_FUNCTIONS)
def function(run: Interpreter, op: Op, *operands: Value) -> Value:
    return run.tape.apply(_FUNCTIONS[op.name], operands, op.types[0].element)


@rule(*_INTEGER_OPS)
def integer(run: Interpreter, op: Op, *operands: Operand) -> Operand:
    return arith.elementwise(run, replace(op, name=_INTEGER_OPS[op.name]), *operands)


@rule("spyreop.select")
def select(run: Interpreter, op: Op, condition: Value, this: Value, that: Value) -> object:
    """Runs a select as a choice, so that the checker sees which value is ignored."""
    holds = run.tape.apply(lambda x: x != 0, [condition], BOOL)
    return run.choose(holds, this, that, op.types[0])


@rule("spyreop.exx2")
def stray_means(run: Interpreter, op: Op, operand: Value) -> None:
    raise Error("must be the whole body of a linalg op that reduces one of its inputs")


def takes_means(body: Block) -> bool:
    """Whether a reduction's body is one `exx2`, which stands for the reduction as a whole."""
    if [op.name for op in body.ops] != ["spyreop.exx2"]:
        return False
    (op,), inputs = body.ops, body.arguments[: -len(body.yielded)]
    return op.operands[0] in inputs and set(body.yielded) <= set(op.results)


def means(
    run: Interpreter, body: Block, values: Sequence[Value], shape: Shape, axes: Shape
) -> list[Value]:
    """What such a body yields: the mean along these axes, and the mean of squares."""
    (op,), tape = body.ops, run.tape
    element, terms = op.types[0].element, values[body.arguments.index(op.operands[0])]
    squares = tape.apply(np.square, [terms], element.wide)
    sums = [tape.reduce(np.add, tape.spread(each, shape), axes) for each in (terms, squares)]
    count = prod(sums[0].shape[axis] for axis in axes)
    results = [tape.apply(lambda total: total / count, [each], element) for each in sums]
    return [results[op.results.index(value)] for value in body.yielded]
