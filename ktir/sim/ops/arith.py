"""`arith`, `math` and `affine`: functions of corresponding elements, of scalars or of tensors."""

import math
from collections.abc import Callable
from functools import reduce

import numpy as np

from ktir.errors import Error
from ktir.machine.formats import Array
from ktir.sim.decode import Op
from ktir.sim.elements import BYTE, WHOLE, Element, element_named
from ktir.sim.interpreter import Interpreter, Operand, rule
from ktir.sim.pointers import Pointer
from ktir.sim.tensors import Strided, Value

Ufunc = Callable[..., Array]


def _bits(values: Array) -> Array:
    return values.view(f"u{values.itemsize}") if values.dtype.kind == "i" else values


def _signed(values: Array) -> Array:
    return -values.astype(np.int8) if values.dtype == np.bool_ else values


def _unsigned(function: Ufunc) -> Ufunc:
    return lambda *operands: function(*map(_bits, operands))


def _ordered(function: Ufunc) -> Ufunc:
    return lambda a, b: function(a, b) & (a == a) & (b == b)


def _negated(function: Ufunc) -> Ufunc:
    return lambda a, b: ~function(a, b)


def _each(function: Callable[[float], float]) -> Ufunc:
    return np.vectorize(function, otypes=[np.float64])


FUNCTIONS: dict[str, Ufunc] = {
    "arith.addf": np.add,
    "arith.subf": np.subtract,
    "arith.mulf": np.multiply,
    "arith.divf": np.divide,
    "arith.remf": np.fmod,
    "arith.negf": np.negative,
    "arith.maximumf": np.maximum,
    "arith.minimumf": np.minimum,
    "arith.maxnumf": np.fmax,
    "arith.minnumf": np.fmin,
    "arith.addi": np.add,
    "arith.subi": np.subtract,
    "arith.muli": np.multiply,
    "arith.divsi": lambda a, b: (a - np.fmod(a, b)) // b,
    "arith.divui": _unsigned(np.floor_divide),
    "arith.floordivsi": np.floor_divide,
    "arith.ceildivsi": lambda a, b: -(-a // b),
    "arith.ceildivui": _unsigned(lambda a, b: a // b + (a % b > 0)),
    "arith.remsi": np.fmod,
    "arith.remui": _unsigned(np.remainder),
    "arith.maxsi": np.maximum,
    "arith.minsi": np.minimum,
    "arith.maxui": _unsigned(np.maximum),
    "arith.minui": _unsigned(np.minimum),
    "arith.andi": np.bitwise_and,
    "arith.ori": np.bitwise_or,
    "arith.xori": np.bitwise_xor,
    "arith.shli": np.left_shift,
    "arith.shrsi": np.right_shift,
    "arith.shrui": _unsigned(np.right_shift),
    **dict.fromkeys(["arith.extsi", "arith.index_cast"], _signed),
    **dict.fromkeys(["arith.extui", "arith.index_castui", "arith.uitofp"], _bits),
    **dict.fromkeys(["arith.fptosi", "arith.fptoui"], lambda x: x.astype(np.int64)),
    "math.absf": np.abs,
    "math.absi": np.abs,
    "math.rsqrt": lambda x: 1 / np.sqrt(x),
    "math.powf": np.power,
    "math.fpowi": lambda x, n: x ** n.astype(x.dtype),
    "math.fma": lambda a, b, c: a.astype(np.float64) * b + c,
    "math.erf": _each(math.erf),
    "math.erfc": _each(math.erfc),
    "math.round": lambda x: np.trunc(x) + np.where(abs(x - np.trunc(x)) >= 0.5, np.sign(x), 0),
    "math.roundeven": np.rint,
    "math.clampf": np.clip,
    **{f"math.a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2")},
    **{f"math.a{name}": getattr(np, f"arc{name}") for name in ("sinh", "cosh", "tanh")},
    **{
        f"math.{name}": getattr(np, name)
        for names in (
            "exp exp2 expm1 log log2 log10 log1p sqrt cbrt sin cos tan sinh cosh tanh",
            "floor ceil trunc copysign isnan isinf isfinite",
        )
        for name in names.split()
    },
}

_ORDERINGS = (np.less, np.less_equal, np.greater, np.greater_equal)
_ORDERED = (
    *(lambda a, b: np.zeros_like(a, bool), np.equal),
    *(np.greater, np.greater_equal, np.less, np.less_equal),
    *(_ordered(np.not_equal), _ordered(lambda a, b: np.asarray(True))),
)
# In the order of MLIR's enums. Each unordered comparison is the negation of an ordered one.
_PREDICATES: dict[str, tuple[Ufunc, ...]] = {
    "arith.cmpi": (np.equal, np.not_equal, *_ORDERINGS, *map(_unsigned, _ORDERINGS)),
    "arith.cmpf": (
        *_ORDERED,
        *(_negated(_ORDERED[opposite]) for opposite in (6, 5, 4, 3, 2)),
        *(np.not_equal, _negated(_ORDERED[7]), _negated(_ORDERED[0])),
    ),
}
_DIVISIONS = {name for name in FUNCTIONS if name[-1] == "i" and ("div" in name or "rem" in name)}


@rule(*FUNCTIONS)
def elementwise(run: Interpreter, op: Op, *operands: Operand) -> Operand:
    values = [operand for operand in operands if not isinstance(operand, Pointer)]
    if len(values) < len(operands):
        return _pointer_arithmetic(run, op, operands[0], operands[-1])
    divisor = values[-1]
    if (
        op.name in _DIVISIONS
        and not isinstance(divisor, Strided)
        and not run.among_active(divisor).all()
    ):
        raise Error("divides by zero")
    element = op.types[0].element
    if op.name == "arith.shli" and element is BYTE:  # NumPy shifts bytes one at a time
        factor = run.tape.apply(np.left_shift, [np.ones((), np.int8), values[1]], BYTE)
        return run.tape.apply(np.multiply, [values[0], factor], BYTE)
    return run.tape.apply(FUNCTIONS[op.name], values, element)


def _pointer_arithmetic(run: Interpreter, op: Op, first: Operand, second: Operand) -> Operand:
    match op.name:
        case "arith.addi" if isinstance(first, Pointer):
            return first + run.known(second)
        case "arith.addi" if isinstance(second, Pointer):
            return second + run.known(first)
        case "arith.subi" if isinstance(first, Pointer):
            return first + -run.known(second)
        case "arith.index_cast" | "arith.index_castui":
            return first
    raise Error("uses a pointer as a number")


def _apply(run: Interpreter, op: Op, function: Ufunc, *operands: Operand) -> Value:
    values = [operand for operand in operands if not isinstance(operand, Pointer)]
    if len(values) < len(operands):
        raise Error("uses a pointer as a number")
    return run.tape.apply(function, values, op.types[0].element)


@rule(*_PREDICATES)
def compare(run: Interpreter, op: Op, left: Operand, right: Operand) -> Value:
    return _apply(run, op, _PREDICATES[op.name][op.attributes["predicate"]], left, right)


@rule("arith.select")
def select(run: Interpreter, op: Op, condition: Value, this: object, that: object) -> object:
    return run.choose(condition, this, that, op.types[0])


@rule("arith.constant")
def constant(run: Interpreter, op: Op) -> Value:
    (type,), value = op.types, op.attributes["value"]
    if type.shape is None:
        return np.asarray(value).astype(type.element.compute)
    if not isinstance(value, np.ndarray):
        raise Error("has a value that is not dense")
    per_core = value.reshape(type.shape + (1,) * len(run.grid.shape))
    return run.tape.spread(per_core, type.shape)


@rule("arith.extf", "arith.truncf", "arith.convertf")
def convert(run: Interpreter, op: Op, value: Value) -> Value:
    given, wanted = op.operand_types[0].element, stored_element(op)
    if not isinstance(value, Strided):
        return wanted.round(value)
    if given.compute != wanted.compute:
        return run.tape.apply(np.asarray, [value], wanted)
    return run.tape.round(value, wanted) if wanted.is_narrow else value


@rule("arith.sitofp")
def to_float(run: Interpreter, op: Op, value: Operand) -> Value:
    if isinstance(value, Strided) and value.element is BYTE and op.types[0].element is WHOLE.wide:
        return run.tape.reinterpret(value, WHOLE)
    return _apply(run, op, _signed, value)


def stored_element(op: Op) -> Element:
    """The result's element type, unless `ktir.format` names one that MLIR lacks."""
    return element_named(op.attributes.get("ktir.format", op.types[0].element.name))


@rule("arith.trunci")
def truncate(run: Interpreter, op: Op, value: Operand) -> Value:
    to_bit = op.types[0].element.storage == np.bool_
    return _apply(run, op, (lambda x: x & 1) if to_bit else np.asarray, value)


@rule("arith.bitcast", "tensor.bitcast")
def bitcast(run: Interpreter, op: Op, value: Operand) -> Value:
    given, wanted = op.operand_types[0].element, op.types[0].element
    return _apply(run, op, lambda x: wanted.decode(given.encode(x).view(wanted.storage)), value)


@rule("affine.apply", "affine.min", "affine.max")
def affine(run: Interpreter, op: Op, *operands: Operand) -> object:
    map = op.attributes["map"]
    if op.name == "affine.apply" and any(isinstance(operand, Pointer) for operand in operands):
        return map([o if isinstance(o, Pointer) else run.known(o) for o in operands])[0]
    pick = np.minimum if op.name == "affine.min" else np.maximum
    return _apply(run, op, lambda *inputs: reduce(pick, map(inputs)), *operands)
