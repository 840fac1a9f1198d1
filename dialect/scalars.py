"""The namespace in which an OpFunc's meaning writes itself out as `arith` and `math` ops."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from torch_mlir import ir

from ktir.dialect.bindings import constant, create
from ktir.errors import Error
from ktir.support.memo import memoized

# arith.cmpf's predicates. As in NumPy, only "not equal" holds for a NaN.
_OEQ, _OGT, _OGE, _OLT, _OLE, _UNE = 1, 2, 3, 4, 5, 13


@memoized
def _number(text: str) -> ir.Attribute:
    """Cached by text, since 0.0 and -0.0 are equal."""
    return ir.FloatAttr.get_f32(float(text))


def value_of(operand: "Scalar | float") -> ir.Value:
    if isinstance(operand, Scalar):
        return operand.value
    return constant(_number(repr(operand)))


def _emits(name: str, reflected: bool = False) -> Callable[..., "Scalar"]:
    def emit(*operands: "Scalar | float") -> "Scalar":
        values = [value_of(operand) for operand in operands][:: -1 if reflected else 1]
        return Scalar(create(name, values, [values[-1].type]).result)

    return emit


def _compares(predicate: int) -> Callable[..., "Scalar"]:
    def emit(*operands: "Scalar | float") -> "Scalar":
        values, truth = [value_of(operand) for operand in operands], ir.IntegerType.get_signless(1)
        return Scalar(create("arith.cmpf", values, [truth], {"predicate": predicate}).result)

    return emit


@dataclass(frozen=True)
class Scalar:
    """An SSA value on which Python's operators build ops at the insertion point."""

    value: ir.Value

    __add__, __radd__ = _emits("arith.addf"), _emits("arith.addf", reflected=True)
    __sub__, __rsub__ = _emits("arith.subf"), _emits("arith.subf", reflected=True)
    __mul__, __rmul__ = _emits("arith.mulf"), _emits("arith.mulf", reflected=True)
    __truediv__, __rtruediv__ = _emits("arith.divf"), _emits("arith.divf", reflected=True)
    __neg__ = _emits("arith.negf")


class _Functions(type):
    def __getattr__(cls, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        known = ", ".join(sorted(each for each in vars(cls) if not each.startswith("_")))
        raise Error(
            f"an OpFunc's meaning uses '{name}', which ktir.dialect.scalars.Math cannot lower; "
            f"add it there, or use {known}"
        )


class Math(metaclass=_Functions):
    """NumPy's names for the functions that the OpFunc table uses. Pass the class itself."""

    add = _emits("arith.addf")
    multiply = _emits("arith.mulf")
    maximum = _emits("arith.maximumf")
    minimum = _emits("arith.minimumf")
    where = _emits("arith.select")
    abs = _emits("math.absf")
    exp = _emits("math.exp")
    floor = _emits("math.floor")
    log = _emits("math.log")
    log1p = _emits("math.log1p")
    rint = _emits("math.roundeven")
    sqrt = _emits("math.sqrt")
    tanh = _emits("math.tanh")
    equal = _compares(_OEQ)
    not_equal = _compares(_UNE)
    greater = _compares(_OGT)
    greater_equal = _compares(_OGE)
    less = _compares(_OLT)
    less_equal = _compares(_OLE)
