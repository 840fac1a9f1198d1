"""Evaluating MLIR's affine expressions, and building its integer sets."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch_mlir import ir

from ktir.errors import Error
from ktir.support.memo import memoized

_OPERATORS: dict[type, Callable[..., object]] = {
    ir.AffineAddExpr: operator.add,
    ir.AffineMulExpr: operator.mul,
    ir.AffineModExpr: operator.mod,
    ir.AffineFloorDivExpr: operator.floordiv,
    ir.AffineCeilDivExpr: lambda a, b: -(-a // b),
}


def evaluate(expr: ir.AffineExpr, dims: Sequence[Any], symbols: Sequence[Any] = ()) -> Any:
    """An expression's value. Dims and symbols may be integers, arrays or anything like them."""
    if isinstance(expr, ir.AffineConstantExpr):
        return expr.value
    if isinstance(expr, ir.AffineDimExpr):
        return dims[expr.position]
    if isinstance(expr, ir.AffineSymbolExpr):
        return symbols[expr.position]
    left, right = evaluate(expr.lhs, dims, symbols), evaluate(expr.rhs, dims, symbols)
    if not isinstance(expr, ir.AffineAddExpr | ir.AffineMulExpr) and np.any(right == 0):
        raise Error(f"divides by zero in {expr}")
    return _OPERATORS[type(expr)](left, right)


def linear_form(
    expr: ir.AffineExpr, first_symbol: int | None = None
) -> tuple[dict[int, int], int] | None:
    """({dim: coefficient}, constant), or None if the expression is not linear in its dims.

    With `first_symbol`, the symbols count as further dims from that number on.
    """
    if isinstance(expr, ir.AffineSymbolExpr) and first_symbol is not None:
        return {first_symbol + expr.position: 1}, 0
    if isinstance(expr, ir.AffineConstantExpr):
        return {}, expr.value
    if isinstance(expr, ir.AffineDimExpr):
        return {expr.position: 1}, 0
    if not isinstance(expr, ir.AffineAddExpr | ir.AffineMulExpr):
        return None
    left, right = linear_form(expr.lhs, first_symbol), linear_form(expr.rhs, first_symbol)
    if left is None or right is None:
        return None
    if isinstance(expr, ir.AffineMulExpr):
        if left[0] and right[0]:
            return None
        (terms, constant), (_, factor) = (right, left) if right[0] else (left, right)
        return {dim: step * factor for dim, step in terms.items()}, constant * factor
    dims = left[0].keys() | right[0].keys()
    return {dim: left[0].get(dim, 0) + right[0].get(dim, 0) for dim in dims}, left[1] + right[1]


def inequalities(dims: int, symbols: int, exprs: Sequence[ir.AffineExpr]) -> ir.Attribute:
    """The set in which no expression is negative."""
    constraints = ir.IntegerSet.get(dims, symbols, list(exprs), [False] * len(exprs))
    return ir.IntegerSetAttr.get(constraints)


def box_constraints(shape: Sequence[int], corner: Sequence[int] = ()) -> list[ir.AffineExpr]:
    """The box starts at `corner` along its first dims, and at 0 along the others."""
    starts = dict(enumerate(corner))
    dims = (ir.AffineExpr.get_dim(n) + -starts.get(n, 0) for n in range(len(shape)))
    return [
        end for dim, size in zip(dims, shape, strict=True) for end in (dim, dim * -1 + (size - 1))
    ]


@memoized
def box(shape: tuple[int, ...]) -> ir.Attribute:
    """The set of all the positions in a shape."""
    return inequalities(len(shape), 0, box_constraints(shape))
