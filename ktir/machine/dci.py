"""DCI descriptors: the loop nests that copy a row-major host tensor into sticks and back."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from ktir.layout import UNIT, Layout, row_major_strides


class Nest(NamedTuple):
    """A strided copy, outermost loop first, counted in elements."""

    sizes: tuple[int, ...]
    host_strides: tuple[int, ...]
    device_strides: tuple[int, ...]
    host_offset: int = 0
    device_offset: int = 0


def copy_nests(layout: Layout) -> tuple[Nest, ...]:
    """Gives the loop nests that copy a tensor: one for whole sticks, and more for a ragged end.

    Padding is not touched.

    A float16 tensor of 1024x256 has one nest: sizes (4, 1024, 64), host strides (64, 256, 1)
    and device strides (65536, 64, 1).
    """
    nests = []
    for boxes in product(*(_boxes(layout, dim) for dim in layout.order if dim != UNIT)):
        loops = [loop for box in boxes for loop in box.loops if loop[0] > 1]
        loops.sort(key=lambda loop: -loop[2])
        sizes, host_strides, device_strides = zip(*loops or [(1, 1, 1)], strict=True)
        offsets = sum(box.host_offset for box in boxes), sum(box.device_offset for box in boxes)
        nests.append(Nest(sizes, host_strides, device_strides, *offsets))
    return tuple(nests)


class _Box(NamedTuple):
    """Part of one dim, as loops of (count, host stride, device stride)."""

    loops: list[tuple[int, int, int]]
    host_offset: int
    device_offset: int


def _boxes(layout: Layout, dim: int) -> Iterator[_Box]:
    """Cover a dim with its whole grains, and then with each digit of what is left."""
    host, grain = row_major_strides(layout.shape)[dim], layout.grain_of(dim)
    next_stick = layout.stride(dim) * layout.format.lanes
    digits = [(0, grain, grain // layout.widths.get(dim, 1) * next_stick)]
    digits += [(n, step, sticks * next_stick + by) for n, step, sticks, by in layout.digits(dim)]
    start = position = 0
    for index, (_, step, stride) in enumerate(digits):
        if count := (layout.shape[dim] - start) // step:
            loops = [(count, step, stride), *digits[index + 1 :]]
            yield _Box([(n, by * host, to) for n, by, to in loops], start * host, position)
            start += count * step
            position += count * stride
