"""How far an element can be trusted, and what sums and products make of that.

Every element of memory, and of every value, has a grade. A result is as bad as its worst operand.
"""

from typing import Any

import numpy as np

from ktir.machine.formats import Array
from ktir.sim.tensors import Shape, Strided

UNWRITTEN, UNDEFINED, KNOWN, REAL = range(4)
"""`UNDEFINED` and `KNOWN` are padding. Known padding may enter a reduction that it leaves alone."""


def grades_of(tensor: Strided) -> Array:
    """At run time: a tensor's grades, in an array that broadcasts against its values."""
    if tensor.grades is None:
        return np.full((1,) * len(tensor.shape), REAL, np.int8)
    return tensor.grades.array()


def _numbers(tensor: Strided) -> Array:
    return tensor.element.decode(tensor.array())


def grade_reduction(
    function: np.ufunc, terms: Strided, axes: Shape, result: Strided, out: Array
) -> None:
    grades = grades_of(terms)
    if grades.min() == REAL:
        out[...] = REAL
        return
    out[...] = worst = grades.min(axes, keepdims=True)
    if not (worst == KNOWN).any():
        return
    numbers, real = np.broadcast_arrays(_numbers(terms), grades == REAL)
    if function is np.add:
        swayed = ((numbers != 0) & ~real).any(axes, keepdims=True)
    else:
        others = np.where(real, numbers, _ignored_by(function))
        without = function.reduce(others, axes, keepdims=True)
        swayed = (without != result.array()) & (without == without)
    mixed = (worst == KNOWN) & real.any(axes, keepdims=True)
    out[...] = np.where(mixed, np.where(swayed, UNDEFINED, REAL), worst)


def _ignored_by(function: np.ufunc) -> float:
    if function.identity is not None:
        return int(function.identity)  # which bitwise functions need
    return -np.inf if function in (np.maximum, np.fmax) else np.inf


def grade_contraction(left: Strided, right: Strided, axes: Shape, out: Array) -> None:
    """A product with known padding does no harm if either factor is zero."""
    grades = grades_of(left), grades_of(right)
    out[...] = REAL
    for own, other, mine in ((left, right, grades[0]), (right, left, grades[1])):
        if mine.min() == REAL:
            continue
        worst = mine.min(axes, keepdims=True)
        np.minimum(out, np.where(worst == KNOWN, REAL, worst), out=out)
        if (worst == KNOWN).any() and (loud := (mine == KNOWN) & (_numbers(own) != 0)).any():
            swayed = _meet(loud, _numbers(other) != 0, axes)
            np.minimum(out, np.where(swayed, UNDEFINED, REAL), out=out)


def _meet(first: Array, second: Array, axes: Shape) -> Array:
    """Whether both hold at some point along the axes."""
    shape = np.broadcast_shapes(first.shape, second.shape)
    labels = [[a for a in range(len(shape)) if side.shape[a] > 1] for side in (first, second)]
    kept = [a for a in range(len(shape)) if shape[a] > 1 and a - len(shape) not in axes]
    left, right = (side.squeeze().astype(np.float32) for side in (first, second))
    operands: list[Any] = [left, labels[0], right, labels[1], kept]
    counts = np.einsum(*operands, optimize=True)
    return np.reshape(counts > 0, [size if a in kept else 1 for a, size in enumerate(shape)])
