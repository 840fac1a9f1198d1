"""Variadic operands and results whose values may differ in type.

IRDL, which is behind every dialect defined in Python, binds a variadic's constraint to the first
type that it meets and holds the other values to it. So `mixed_types` declares an op to IRDL as a
row of anonymous variadics. For the moment in which IRDL looks, the op's segment sizes put each run
of equal types in a variadic of its own. Builders, accessors and text see only the declared fields.
"""

from collections.abc import Sequence
from functools import cache, partial
from itertools import groupby, islice
from typing import Any, TypeVar

from torch_mlir import ir
from torch_mlir.dialects import ext, irdl

from ktir.dialect.bindings import verifier
from ktir.errors import Error

MAX_RUNS = 64

OpClass = TypeVar("OpClass", bound=type[ir.OpView])


def mixed_types(op_class: OpClass) -> OpClass:
    """Decorate an op's class. Its own checks belong in `verify_region_invariants`."""
    sides = [_Side(op_class, "operand", ext.OperandDef), _Side(op_class, "result", ext.ResultDef)]
    sides = [side for side in sides if side.variadics]
    for side in sides:
        side.name_by_position(op_class)
        side.declare_runs(op_class)
    check = getattr(op_class, "verify_region_invariants", lambda op: True)

    def spread(op: ir.Operation) -> None:
        for side in sides:
            side.spread(op)

    def restore_and_check(op: ir.OpView) -> bool:
        for side in sides:
            side.restore(op.attributes)
        return bool(check(op))

    vars(restore_and_check)["optional"] = getattr(check, "optional", {})  # for the reference
    op_class.verify_invariants = verifier(spread)
    op_class.verify_region_invariants = staticmethod(restore_and_check)
    return op_class


def unsegmented(op_class: OpClass) -> OpClass:
    """Decorate the class of an op with one optional or variadic operand, which comes last."""
    _Side(op_class, "operand", ext.OperandDef).name_by_position(op_class)
    return op_class


class _Side:
    """An op's operands, or its results."""

    def __init__(
        self, op_class: type[ir.OpView], name: str, kind: type[ext.OperandDef | ext.ResultDef]
    ) -> None:
        self.name, self.kind = name, kind
        self.sizes, self.saved = f"{name}SegmentSizes", f"ktir.{name}SegmentSizes"
        self.fields = [field for field in op_class._fields if isinstance(field, kind)]
        self.single = [field.variadicity == irdl.Variadicity.single for field in self.fields]
        self.variadics = self.single.count(False)
        self.runs = cache(self._runs)

    def name_by_position(self, op_class: type[ir.OpView]) -> None:
        """The bindings' accessors read segment sizes, which a lone last variadic does not need."""
        if self.variadics == 1 and not self.single[-1]:
            for position, field in enumerate(self.fields):
                setattr(op_class, field.name, property(partial(self._field, position)))

    def _field(self, position: int, op: ir.OpView) -> ir.Value | list[ir.Value] | None:
        values = list(getattr(op.operation, f"{self.name}s"))[position:]
        is_list = self.fields[position].variadicity == irdl.Variadicity.variadic
        return values if is_list else next(iter(values), None)

    def declare_runs(self, op_class: type[ir.OpView]) -> None:
        names = (f"{self.name}{run}" for run in range(MAX_RUNS))
        runs = [self.kind(name, irdl.Variadicity.variadic, Any) for name in names]
        op_class._fields = [f for f in op_class._fields if not isinstance(f, self.kind)] + runs

    def spread(self, op: ir.Operation) -> None:
        attributes = op.attributes
        self.restore(attributes)  # an earlier verification may have failed half way
        sizes = attributes.get(self.sizes)
        runs = self.runs(tuple(value.type for value in getattr(op, f"{self.name}s")), sizes)
        attributes[self.saved] = ir.UnitAttr.get() if sizes is None else sizes
        attributes[self.sizes] = runs

    def restore(self, attributes: ir.OpAttributeMap) -> None:
        if (sizes := attributes.get(self.saved)) is None:
            return
        del attributes[self.saved]
        attributes[self.sizes] = sizes
        if isinstance(sizes, ir.UnitAttr):
            del attributes[self.sizes]

    def _runs(self, types: Sequence[ir.Type], sizes: ir.Attribute | None) -> ir.Attribute:
        """The segment sizes for IRDL, after the checks that it would have made."""
        remaining = iter(types)
        for field, count in zip(self.fields, self._counts(len(types), sizes), strict=True):
            for found in islice(remaining, count):
                if field.constraint is not Any and not isinstance(found, field.constraint):
                    expected = field.constraint.type_name
                    raise Error(f"expects {expected} for {field.name}, but has {found}")
        runs = [len(list(run)) for _, run in groupby(types)]
        if len(runs) > MAX_RUNS:
            raise Error(f"has more than {MAX_RUNS} {self.name}s that differ in type")
        return ir.DenseI32ArrayAttr.get(runs + [0] * (MAX_RUNS - len(runs)))

    def _counts(self, total: int, sizes: ir.Attribute | None) -> list[int]:
        """How many values each field has."""
        counts = list(sizes) if isinstance(sizes, ir.DenseI32ArrayAttr) else []
        if sizes is None and self.variadics == 1:
            counts = [1 if one else total - sum(self.single) for one in self.single]
        most = [total if f.variadicity == irdl.Variadicity.variadic else 1 for f in self.fields]
        bounds = zip(self.single, counts, most, strict=False)
        fits = all(least <= count <= most for least, count, most in bounds)
        if not fits or len(counts) != len(self.fields) or sum(counts) != total:
            names = ", ".join(field.name for field in self.fields)
            raise Error(f"has {total} {self.name}s, which do not split into {names}")
        return counts
