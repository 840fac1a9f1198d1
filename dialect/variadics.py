"""Variadic operands and results whose values may differ in type.

IRDL, which is behind every dialect defined in Python, binds a variadic's constraint to the first
type that it meets and holds the other values to it. So `mixed_types` declares an op to IRDL as a
row of anonymous variadics. For the moment in which IRDL looks, the op's segment sizes put each run
of equal types in a variadic of its own. Builders, accessors and text see only the declared fields.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects import ext, irdl

from ktir.dialect.bindings import verifier
from ktir.errors import Error

MAX_RUNS = 64

_SIDES = {"operand": ext.OperandDef, "result": ext.ResultDef}


def mixed_types(op_class: Any) -> Any:
    """Decorate an op's class. Its own checks belong in `verify_region_invariants`, which runs later."""
    declared = {
        side: [field for field in op_class._fields if isinstance(field, kind)]
        for side, kind in _SIDES.items()
    }
    mixed = {side: fields for side, fields in declared.items() if _variadics(fields)}
    for side in mixed:
        kind = _SIDES[side]
        runs = [kind(f"{side}{run}", irdl.Variadicity.variadic, Any) for run in range(MAX_RUNS)]
        op_class._fields = [f for f in op_class._fields if not isinstance(f, kind)] + runs
    check = getattr(op_class, "verify_region_invariants", lambda op: True)

    def spread(op: ir.Operation) -> None:
        _restore(op, mixed)  # an earlier verification may have failed half way
        for side, fields in mixed.items():
            name, types = f"{side}SegmentSizes", [value.type for value in getattr(op, f"{side}s")]
            sizes = op.attributes.get(name)
            _check_fields(side, fields, types, sizes)
            runs = [len(list(run)) for _, run in groupby(types)]
            if len(runs) > MAX_RUNS:
                raise Error(f"has more than {MAX_RUNS} {side}s that differ in type")
            op.attributes[f"ktir.{name}"] = ir.UnitAttr.get() if sizes is None else sizes
            op.attributes[name] = ir.DenseI32ArrayAttr.get(runs + [0] * (MAX_RUNS - len(runs)))

    def restore_and_check(op: ir.OpView) -> bool:
        _restore(op.operation, mixed)
        return bool(check(op))

    op_class.verify_invariants = verifier(spread)
    op_class.verify_region_invariants = staticmethod(restore_and_check)
    return op_class


def _variadics(fields: Sequence[Any]) -> int:
    return sum(field.variadicity != irdl.Variadicity.single for field in fields)


def _restore(op: ir.Operation, sides: dict[str, Any]) -> None:
    attributes = op.attributes
    for name in (f"{side}SegmentSizes" for side in sides):
        if (sizes := attributes.get(f"ktir.{name}")) is not None:
            del attributes[f"ktir.{name}"]
            attributes[name] = sizes
            if isinstance(sizes, ir.UnitAttr):
                del attributes[name]


def _check_fields(side: str, fields: Sequence[Any], types: Sequence[ir.Type], sizes: Any) -> None:
    """What IRDL would have checked: how many values each field has, and their kind of type."""
    single = [field.variadicity == irdl.Variadicity.single for field in fields]
    if sizes is None and _variadics(fields) == 1:
        counts = [1 if one else len(types) - sum(single) for one in single]
    else:
        counts = list(sizes) if isinstance(sizes, ir.DenseI32ArrayAttr) else []
    fits = len(counts) == len(fields) and sum(counts) == len(types)
    remaining = iter(types)
    for position, field in enumerate(fields):
        most = len(types) if field.variadicity == irdl.Variadicity.variadic else 1
        if not fits or not single[position] <= counts[position] <= most:
            names = ", ".join(field.name for field in fields)
            raise Error(
                f"has {len(types)} {side}s, which its segment sizes do not split into {names}"
            )
        for found in (next(remaining) for _ in range(counts[position])):
            if field.constraint is not Any and not isinstance(
                found.maybe_downcast(), field.constraint
            ):
                raise Error(
                    f"expects {field.constraint.type_name} for {field.name}, but has {found}"
                )
