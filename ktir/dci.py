"""DCI descriptors: the loop nests that copy a row-major host tensor into sticks and back."""

from collections.abc import Iterator
from typing import NamedTuple

from ktir.layout import STAGGER_BLOCK, STAGGER_DIGITS, UNIT, Layout, row_major_strides


class Nest(NamedTuple):
    """A strided copy, outermost loop first, counted in elements."""

    sizes: tuple[int, ...]
    host_strides: tuple[int, ...]
    device_strides: tuple[int, ...]
    host_offset: int = 0
    device_offset: int = 0


def copy_nests(layout: Layout) -> tuple[Nest, ...]:
    """One nest for the whole sticks, and more for a ragged end. Padding is not touched.

    A float16 tensor of 1024x256 has one nest: sizes (4, 1024, 64), host strides (64, 256, 1)
    and device strides (65536, 64, 1).
    """
    host = row_major_strides(layout.shape)
    lanes = layout.format.lanes
    rows = [
        (layout.shape[dim], host[dim], layout.stride(dim) * lanes)
        for dim in layout.order
        if dim != layout.stick
    ]
    along = 0 if layout.stick == UNIT else host[layout.stick]
    nests = []
    for digits, start, position in _runs(layout):
        loops = rows + [(count, step * along, stride) for count, step, stride in digits]
        loops = sorted((loop for loop in loops if loop[0] > 1), key=lambda loop: -loop[2])
        sizes, host_strides, device_strides = zip(*loops or [(1, 1, 1)], strict=True)
        nests.append(Nest(sizes, host_strides, device_strides, start * along, position))
    return tuple(nests)


def _runs(layout: Layout) -> Iterator[tuple[list[tuple[int, int, int]], int, int]]:
    """Cover the stick dim with boxes: (digits, first element, its device offset).

    Each digit is (count, step in elements, device stride), most significant first.
    """
    lanes, size = layout.format.lanes, layout.size(layout.stick)
    next_stick = layout.stride(layout.stick) * lanes
    digits = [(0, lanes, next_stick), (lanes, 1, 1)]
    if layout.staggered:
        digits = [(0, STAGGER_BLOCK, 2 * next_stick)] + [
            (count, step, next_stick if stored == lanes else stored)
            for count, step, stored in STAGGER_DIGITS
        ]
    start = position = 0
    for index, (_, step, stride) in enumerate(digits):
        if count := (size - start) // step:
            yield [(count, step, stride), *digits[index + 1 :]], start, position
            start += count * step
            position += count * stride
