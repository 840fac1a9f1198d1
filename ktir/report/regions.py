"""Sets of a tensor's elements, as unions of boxes."""

from collections.abc import Iterable, Sequence
from functools import reduce
from math import prod
from operator import or_

Box = tuple[int, ...]
"""A set of coordinates for each dim, as the bits of a number: `x[:2, 1::2]` of a 3x4 tensor is
(0b011, 0b1010)."""


def whole(shape: Sequence[int]) -> Box:
    return tuple((1 << size) - 1 for size in shape)


def repeat_bits(bits: int, step: int, count: int) -> int:
    """The union of `count` copies, each shifted by `step` from the last."""
    done = 1
    while done < count:
        more = min(done, count - done)
        bits |= bits << step * more if step > 0 else bits >> -step * more
        done += more
    return bits


def bits_of(values: range) -> int:
    return repeat_bits(1 << values.start, values.step, len(values))


def range_around(bits: int) -> range:
    """The members themselves if they are evenly spaced, or else all from the first to the last."""
    first = _lowest(bits)
    spaced = range(first, bits.bit_length(), max(_lowest(bits ^ 1 << first) - first, 1))
    return spaced if bits_of(spaced) == bits else range(first, bits.bit_length())


def hull(boxes: Iterable[Box]) -> Box:
    return tuple(reduce(or_, sets) for sets in zip(*boxes, strict=True))


def add(region: list[Box], box: Box) -> None:
    """Boxes that differ along one dim become one, so that a row at a time makes no long list."""
    if not all(box) or any(hull((box, other)) == other for other in region):
        return
    for position, other in enumerate(region):
        if sum(a != b for a, b in zip(box, other, strict=True)) == 1:
            add(region, hull((box, region.pop(position))))
            return
    region.append(box)


def without(region: list[Box], hole: Box) -> list[Box]:
    rest: list[Box] = []
    for box in region:
        shared = tuple(a & b for a, b in zip(box, hole, strict=True))
        if not all(shared):
            rest.append(box)
            continue
        for dim in range(len(box)):
            add(rest, (*shared[:dim], box[dim] ^ shared[dim], *box[dim + 1 :]))
    return rest


def count(region: Sequence[Box]) -> int:
    """How many elements are in any of the boxes."""
    if len(region) < 2 or not region[0]:
        return prod(bits.bit_count() for bits in region[0]) if region else 0
    # Coordinates of the first dim that are in the same boxes have the same rest.
    classes: list[tuple[int, list[Box]]] = [(hull(region)[0], [])]
    for box in region:
        classes = [
            (part, rests)
            for bits, before in classes
            for part, rests in ((bits & box[0], [*before, box[1:]]), (bits & ~box[0], before))
            if part
        ]
    return sum(bits.bit_count() * count(list(set(rests))) for bits, rests in classes)


def _lowest(bits: int) -> int:
    return (bits & -bits).bit_length() - 1
