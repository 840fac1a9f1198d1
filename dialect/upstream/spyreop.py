"""Upstream's `spyreop` dialect: the device's own functions, of scalars in a `linalg` op's body.

The ops differ only in their operands and types, so one table declares them, and the reader, the
printer, the simulator and the export all work from it.
"""

from types import new_class
from typing import Any, NamedTuple

from torch_mlir import ir
from torch_mlir.dialects import ext
from torch_mlir.dialects.ext import Operand, Result

from ktir.dialect.bindings import attribute_of, verifier
from ktir.errors import Error

DF16 = "!spyreop.df16"
DF16_STAND_IN = "tf32"
"""What MLIR knows DF16 by: a type defined in Python can be neither a float nor in a memref.

This float holds every DF16 value, is narrower than `f32`, and has no other use on Spyre.
"""

PREDICATES = ("equal", "notequal", "greaterthan", "greaterequal", "lesserthan", "lesserequal")
"""The predicates of `spyreop.compare`. Each is the name of an OpFunc."""

NUMERIC_CAST = "spyreop.numeric_cast"
CAST_KINDS = {"dl16tofp32": ["f16", "f32"], "fp32todl16": ["f32", "f16"]}
"""The operand's and the result's type for each `kind` of `spyreop.numeric_cast`."""

_HALVES = ("f16", DF16)
_FLOATS = (*_HALVES, "f32")


class Intrinsic(NamedTuple):
    """An op whose operands and results all have one type, unless it is `NUMERIC_CAST`."""

    syntax: str
    """What follows the name: `%` is an operand, `$name` an attribute, and the rest is literal."""
    types: tuple[str, ...]
    """The text leaves the type out if there is only one."""
    opfunc: str | None = None
    """The OpFunc of the same meaning. Its constants are the attributes, in order."""
    results: int = 1

    @property
    def words(self) -> list[str]:
        return self.syntax.split()

    @property
    def attributes(self) -> list[str]:
        return [word[1:] for word in self.words if word[0] == "$"]


INTRINSICS = {
    "spyreop.exp": Intrinsic("%", _FLOATS, "exp"),
    "spyreop.sqrt": Intrinsic("%", _FLOATS, "sqrt"),
    "spyreop.rsqrt": Intrinsic("%", _FLOATS, "rsqrt"),
    "spyreop.reciprocal": Intrinsic("%", _FLOATS, "reciprocal"),
    "spyreop.realdiv": Intrinsic("% , %", _FLOATS, "realdiv"),
    "spyreop.sigmoid": Intrinsic("%", _FLOATS, "sigmoid"),
    "spyreop.silu": Intrinsic("%", _FLOATS, "silu"),
    "spyreop.gelu": Intrinsic("%", _HALVES, "gelufwd"),
    "spyreop.softplus": Intrinsic("% beta $beta threshold $threshold", _HALVES, "softplus"),
    "spyreop.select": Intrinsic("% , % , %", _FLOATS, "where3"),
    "spyreop.compare": Intrinsic("$predicate % , %", _FLOATS),
    "spyreop.constant": Intrinsic("$value", ("f16", "f32")),
    "spyreop.identity": Intrinsic("%", ("f16", "f32", "i32")),
    NUMERIC_CAST: Intrinsic("%", ("f16", "f32")),
    "spyreop.exx2": Intrinsic("%", _FLOATS, results=2),
    "spyreop.layernormscale": Intrinsic("% squares %", _FLOATS),
    "spyreop.layernormnorm": Intrinsic(
        "% squares % scale % weight % bias %", _FLOATS, "layernormnorm"
    ),
    "spyreop.addi32toi32": Intrinsic("% , %", ("i32",)),
    "spyreop.addi64toi64": Intrinsic("% , %", ("i64",)),
    "spyreop.muli32toi32": Intrinsic("% , %", ("i32",)),
    "spyreop.idx32toaddr": Intrinsic("% base % stride %", ("i32",)),
}


class SpyreOp(ext.Dialect, name="spyreop"):
    pass


def _verify(op: ir.Operation) -> None:
    intrinsic, type = INTRINSICS[op.name], op.results[0].type
    spelled = [str(each.type).replace(DF16_STAND_IN, DF16) for each in (*op.operands, *op.results)]
    if op.name == NUMERIC_CAST:
        if (kind := attribute_of(op, "kind")) not in list(CAST_KINDS):
            raise Error(f"expects a kind of {' or '.join(CAST_KINDS)}, but has {kind}")
        if spelled != CAST_KINDS[kind]:
            types = (" -> ".join(each) for each in (CAST_KINDS[kind], spelled))
            raise Error("expects {1} for {0}, but has {2}".format(kind, *types))
        return
    for found in spelled:
        if found not in intrinsic.types:
            raise Error(f"expects {' or '.join(intrinsic.types)}, but has {found}")
        if found != spelled[0]:
            raise Error(f"expects one type throughout, but has {spelled[0]} and {found}")
    for name in intrinsic.attributes:
        attribute, wanted = op.attributes[name], type if name == "value" else ir.F32Type.get()
        if name == "predicate":
            if attribute_of(op, name) not in PREDICATES:
                raise Error(f"expects one of {', '.join(PREDICATES)}, but has {attribute}")
        elif not isinstance(attribute, ir.FloatAttr) or attribute.type != wanted:
            raise Error(f"expects {name} to be an {wanted}, but has {attribute}")
        elif name == "beta" and attribute.value == 0:
            raise Error("expects a beta that is not zero")


def _declare(name: str, intrinsic: Intrinsic) -> None:
    fields = {
        **{f"operand{n}": Operand[Any] for n in range(intrinsic.words.count("%"))},
        **dict.fromkeys(intrinsic.attributes, Any),
        **{f"result{n}": Result[Any] for n in range(intrinsic.results)},
    }
    members = {"__annotations__": fields, "verify_region_invariants": verifier(_verify)}
    new_class(name, (SpyreOp.Operation,), {"name": name}, lambda body: body.update(members))


for _name, _intrinsic in INTRINSICS.items():
    _declare(_name.removeprefix("spyreop."), _intrinsic)
