"""Padding for an op that keeps meeting new sizes, as those on a growing cache do.

Every dim that has the varying size is padded alike, so dims that had to be equal still are. The
padding holds a value that leaves the real part of the result as it was.
"""

from collections.abc import Hashable, Sequence
from math import inf

import torch

from ktir.frontend.torch_private import OpOverload
from ktir.layout import round_up, row_major_strides
from ktir.sim.ports import Piece
from ktir.sim.tensors import Shape

aten = torch.ops.aten

_EXACT_SIZES = 2
"""An op is compiled for this many sizes of a dim before it is taken to vary."""
_STEP = 64
_MOST_FAMILIES = 1 << 12

_FILLS: dict[object, float] = {
    **dict.fromkeys((aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.embedding), 0),
    **dict.fromkeys((aten.cat, aten.clone, aten._to_copy, aten.sum, aten.cumsum, aten.any), 0),
    **dict.fromkeys((aten._softmax, aten._log_softmax, aten._safe_softmax), -inf),
    aten.all: 1,
}
_seen: dict[Hashable, set[int]] = {}


def fill_for(op: OpOverload) -> float | None:
    """Gives the value for an op's padding, or None if it may have none."""
    return _FILLS.get(op.overloadpacket, 1 if torch.Tag.pointwise in op.tags else None)


def padded(kind: Hashable, shapes: Sequence[Shape]) -> list[Shape]:
    """Notes the shapes of a call, and gives those to compile for. `kind` is the rest of it."""
    if len(_seen) > _MOST_FAMILIES:
        _seen.clear()
    buckets = {}
    for size in {size for shape in shapes for size in shape if size > 1}:
        family = kind, tuple(tuple(None if n == size else n for n in shape) for shape in shapes)
        if len(sizes := _seen.setdefault(family, set())) < _EXACT_SIZES:
            sizes.add(size)
        if size not in sizes:
            buckets[size] = round_up(size, _STEP) if size > _STEP else 1 << (size - 1).bit_length()
    return [tuple(buckets.get(n, n) for n in shape) for shape in shapes]


def joined(
    dim: int, parts: Sequence[Shape], padded_parts: Sequence[Shape], strides: Shape, whole: Shape
) -> list[Piece]:
    """Gives the real parts of a padded `cat`, whose result has the shape `whole`."""
    if parts == padded_parts:
        return [Piece(whole)]
    pieces, start, padded_start, step = [], 0, 0, row_major_strides(whole)[dim]
    for part, padded_part in zip(parts, padded_parts, strict=True):
        pieces.append(Piece(part, start * strides[dim], padded_start * step))
        start, padded_start = start + part[dim], padded_start + padded_part[dim]
    return pieces
