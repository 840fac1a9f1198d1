"""Sums of products as matrix products, by compiled code or by BLAS.

An axis is a row, a column or a batch according to which operands move along it, and the cores'
axes are no different. So 32 tiles of one matrix product become that product again.
"""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import TYPE_CHECKING

import numpy as np

from ktir.machine.formats import Array
from ktir.sim.elements import Element
from ktir.sim.native import jit, products
from ktir.sim.tensors import Shape, Strided

if TYPE_CHECKING:
    from ktir.sim.tape import Tape

BLOCK_ELEMENTS = (1 << 17, 1 << 20)
"""How much of the right operand is widened at a time: little for a few rows, when the time goes
into reading it, and more for many rows, which BLAS packs again on each call."""
_ELEMENTS_PER_ROW = 1 << 13


def _roles(left: Strided, right: Strided, summed: Shape) -> tuple[Shape, Shape, Shape, Shape]:
    """Sorts the axes into batches, terms, rows and columns."""
    repeated = (axis for axis in summed if axis not in left.order and left.shape[axis] > 1)
    depth = (*(axis for axis in left.order if axis in summed), *repeated)
    batch = tuple(axis for axis in right.order if axis in left.order and axis not in summed)
    rows = tuple(axis for axis in left.order if axis not in batch + depth)
    return batch, depth, rows, tuple(axis for axis in right.order if axis not in batch + depth)


def _effort(left: Strided, right: Strided, summed: Shape) -> tuple[bool, int]:
    """Tells whether a product would be left to BLAS, and how much would be rearranged for it."""
    _, depth, rows, columns = _roles(left, right, summed)
    if not products.can_multiply(left, right, depth, rows, columns):
        return True, 0
    return False, 0 if products.lies_in_sticks(right, depth, columns) else right.count


def contract(tape: "Tape", left: Strided, right: Strided, summed: Shape) -> Strided:
    left, right = min(
        (left, right), (right, left), key=lambda pair: _effort(pair[0], pair[1], summed)
    )
    batch, depth, rows, columns = _roles(left, right, summed)
    element = (left.rounding or left.element).wide

    def pack(tensor: Strided, first: Shape, second: Shape) -> Strided:
        """A stack of dense matrices, transposed if that keeps the fastest axis fastest."""
        if tensor.order[-1:] == first[-1:]:
            first, second = second, first
        order = batch + first + second
        packed = tape.allocate(tensor.shape, _only(tensor.shape, order), order, element)
        tape.copy(tensor, packed)
        return packed

    def multiply(a: Strided, b: Strided, out: Strided) -> None:
        divisible = (axis for axis in batch + columns if b.shape[axis] > 1)
        if b.count > limit and (axis := next(divisible, None)):
            size = b.shape[axis]
            step = -(-size // min(size, -(-b.count // limit)))
            for start in range(0, size, step):
                multiply(*(t.sliced(axis, start, min(start + step, size)) for t in (a, b, out)))
            return
        b = pack(b, depth, columns)
        operands = (a, rows, depth), (b, depth, columns), (out, rows, columns)
        tape.record(partial(product, *(_matrices(t, batch, *axes) for t, *axes in operands)))

    def dense(order: Shape, held: Element = element) -> Strided:
        return tape.allocate(left.shape, _only(left.shape, order), order, held)

    def rearranged(tensor: Strided, order: Shape) -> Strided:
        held = tensor.rounding or tensor.element
        tape.copy(tensor, copy := dense(order, held if held.widen else element))
        return copy

    is_ours = products.can_multiply(left, right, depth, rows, columns)
    panel = products.panel_of(left, right)
    in_order = partial(products.multiply_in_numpy, panel)
    product: Callable[..., object] = in_order if is_ours else np.matmul
    if is_ours and jit.is_on():
        stick = products.stick_of(right.shape, columns)
        outer = batch + columns[: -len(stick)]
        if not products.can_read(left, depth):
            left = rearranged(left, batch + rows + depth)
        if not products.lies_in_sticks(right, depth, columns):
            right = rearranged(right, outer + depth + stick)
        result = dense(outer + rows + stick)
        tape.record(products.multiply(left, right, result, depth, rows, batch + columns, panel))
    else:
        least, most = BLOCK_ELEMENTS
        limit = min(max(prod(left.shape[axis] for axis in rows) * _ELEMENTS_PER_ROW, least), most)
        result = dense(batch + rows + columns)
        multiply(pack(left, rows, depth), right, result)
    return result


def _only(shape: Shape, axes: Shape) -> Shape:
    return tuple(size if axis in axes else 1 for axis, size in enumerate(shape, -len(shape)))


def _matrices(tensor: Strided, batch: Shape, *groups: Shape) -> Array:
    """Each group of axes is dense, so it counts as one."""
    sizes = [tensor.shape[axis] for axis in batch]
    strides = [tensor.strides[axis] for axis in batch]
    for group in groups:
        sizes.append(prod(tensor.shape[axis] for axis in group))
        strides.append(min((tensor.strides[a] for a in group if tensor.shape[a] > 1), default=1))
    return tensor.array(tuple(sizes), tuple(strides))
