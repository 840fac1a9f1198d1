"""Affine maps and integer sets as plain values, which need no MLIR to evaluate."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch_mlir import ir

from ktir.dialect.upstream.ktdp_groups import constraints
from ktir.errors import Error
from ktir.machine.formats import Array
from ktir.support.memo import memoized

Table = int | Array
"""One integer, or an array of them over a tile's points and the cores."""
_Binary = Callable[[Table, Table], Table]

_DIVISIONS: dict[type, _Binary] = {
    ir.AffineModExpr: operator.mod,
    ir.AffineFloorDivExpr: operator.floordiv,
    ir.AffineCeilDivExpr: lambda a, b: -(-a // b),
}


@dataclass(frozen=True)
class Expr:
    """`constant + sum(step * input) + sum(factor * function(left, right))`.

    The inputs are the dims, then the symbols. They may be integers or arrays.
    """

    constant: int = 0
    steps: tuple[tuple[int, int], ...] = ()
    curved: tuple[tuple[int, _Binary, "Expr", "Expr"], ...] = ()

    def __call__(self, inputs: Sequence[Table]) -> Table:
        total: Table = self.constant
        for position, step in self.steps:
            total = total + inputs[position] * step
        for factor, function, left, right in self.curved:
            second = right(inputs)
            if function is not operator.mul and not np.all(second):
                raise Error("divides by zero in an affine expression")
            total = total + function(left(inputs), second) * factor
        return total

    def __add__(self, other: "Expr") -> "Expr":
        steps = dict(self.steps)
        for position, step in other.steps:
            steps[position] = steps.get(position, 0) + step
        kept = tuple((position, step) for position, step in steps.items() if step)
        return Expr(self.constant + other.constant, kept, self.curved + other.curved)

    def __mul__(self, other: "Expr") -> "Expr":
        if other.inputs:
            return Expr(curved=((1, operator.mul, self, other),)) if self.inputs else other * self
        by = int(other(()))
        steps = tuple((position, step * by) for position, step in self.steps)
        return Expr(self.constant * by, steps, tuple((f * by, *rest) for f, *rest in self.curved))  # type: ignore[misc]

    @cached_property
    def inputs(self) -> frozenset[int]:
        inner = (left.inputs | right.inputs for _, _, left, right in self.curved)
        return frozenset(position for position, _ in self.steps).union(*inner)

    @cached_property
    def input(self) -> int | None:
        """The input that this expression is, if it is nothing more."""
        alone = not self.constant and not self.curved and [s for _, s in self.steps] == [1]
        return self.steps[0][0] if alone else None


@dataclass(frozen=True, eq=False)
class Map:
    dims: int
    results: tuple[Expr, ...]

    def __call__(self, inputs: Sequence[Table]) -> list[Table]:
        return [result(inputs) for result in self.results]

    @cached_property
    def picks(self) -> tuple[int, ...] | None:
        """The dim that each result is, if they are all different dims."""
        picks = [r.input for r in self.results if r.input is not None and r.input < self.dims]
        return tuple(picks) if len(set(picks)) == len(self.results) else None


@dataclass(frozen=True, eq=False)
class Set:
    """The points at which no constraint is negative."""

    dims: int
    symbols: int
    constraints: tuple[Expr, ...]

    def contains(self, inputs: Sequence[Table]) -> Array:
        inside = np.asarray(True)
        for constraint in self.constraints:
            inside = inside & compact(np.asarray(constraint(inputs) >= 0))
        return inside

    @cached_property
    def is_box(self) -> bool:
        return all(
            not c.curved and sum(position < self.dims for position in c.inputs) == 1
            for c in self.constraints
        )

    def bounds(self, symbols: tuple[int, ...] = ()) -> tuple[range, ...]:
        """A range for each dim that together hold the set; exactly so, if it is a box."""
        return _bounds(self, symbols)


@memoized
def _bounds(set: Set, symbols: tuple[int, ...]) -> tuple[range, ...]:
    low: dict[int, int] = dict(enumerate(symbols, set.dims))
    high = dict(low)
    for _ in range(1 if set.is_box else set.dims + 1):
        for constraint in (c for c in set.constraints if not c.curved):
            for dim, step in constraint.steps:
                others = [
                    (s, (high if s > 0 else low).get(p)) for p, s in constraint.steps if p != dim
                ]
                if dim >= set.dims or any(bound is None for _, bound in others):
                    continue
                slack = constraint.constant + sum(s * (bound or 0) for s, bound in others)
                if step > 0:
                    low[dim] = max(-(slack // step), low.get(dim, -(slack // step)))
                else:
                    high[dim] = min(slack // -step, high.get(dim, slack // -step))
    if missing := [dim for dim in range(set.dims) if dim not in low or dim not in high]:
        raise Error(f"has an integer set that does not bound d{missing[0]}")
    return tuple(range(low[dim], high[dim] + 1) for dim in range(set.dims))


def compact(table: Array) -> Array:
    """Shrinks a table to size 1 along each axis on which it does not vary."""
    for axis, size in enumerate(table.shape):
        if size > 1 and (table == (first := table.take([0], axis))).all():
            table = first
    return table


def decode_map(map: ir.AffineMap) -> Map:
    return Map(map.n_dims, tuple(_decode(result, map.n_dims) for result in map.results))


def decode_set(attribute: ir.IntegerSetAttr) -> Set:
    expressions, equalities = constraints(attribute)
    map = decode_map(expressions)
    negated = (e * Expr(-1) for e, equal in zip(map.results, equalities, strict=True) if equal)
    return Set(map.dims, expressions.n_symbols, (*map.results, *negated))


@memoized
def _decode(expr: ir.AffineExpr, dims: int) -> Expr:
    if isinstance(expr, ir.AffineConstantExpr):
        return Expr(expr.value)
    if isinstance(expr, ir.AffineDimExpr):
        return Expr(steps=((expr.position, 1),))
    if isinstance(expr, ir.AffineSymbolExpr):
        return Expr(steps=((dims + expr.position, 1),))
    left, right = _decode(expr.lhs, dims), _decode(expr.rhs, dims)
    if isinstance(expr, ir.AffineAddExpr):
        return left + right
    if isinstance(expr, ir.AffineMulExpr):
        return left * right
    return Expr(curved=((1, _DIVISIONS[type(expr)], left, right),))
