"""A stable sort, from comparisons and choices.

Each element becomes a key and a place, and no two such pairs are equal. A short row is sorted by
counting the pairs that go before each. A long one goes through Batcher's bitonic network, whose
steps are all alike and so make time loops: compare the two halves of a run, and interleave them.
"""

from math import inf, nan, prod
from typing import NamedTuple

from ktir.passes.torch_to_ktir import moves
from ktir.passes.torch_to_ktir.bounds import EXACT
from ktir.passes.torch_to_ktir.dtypes import FLOAT32, INT64, is_integral
from ktir.passes.torch_to_ktir.indices import range_of
from ktir.passes.torch_to_ktir.loops import Trip, repeat
from ktir.passes.torch_to_ktir.primitives import reduce
from ktir.passes.torch_to_ktir.tensor import Tensor, pointwise, where
from ktir.passes.torch_to_ktir.values import NoLowering

LONGEST = EXACT // 4
"""Float32 must hold the places, which reach three times the length."""
SHORT, FEW_PAIRS = 64, 2**22
"""Counting is faster than the network for rows so short, or for so few pairs in all."""


class _Pairs(NamedTuple):
    keys: Tensor
    places: Tensor

    def precede(self, others: "_Pairs") -> Tensor:
        """Tests which pairs go before the others. The 1 or 0 is float32, so none is converted."""
        is_tie = pointwise("equal", self.keys, others.keys)
        tests = self.places < others.places, self.keys < others.keys
        return pointwise("where3", is_tie, *tests, dtype=FLOAT32)


def exact_floats(x: Tensor) -> Tensor:
    """Gives the same numbers in float32, so that they compare as they should."""
    if is_integral(x.dtype) and not range_of(x).within(1 - EXACT, EXACT):
        raise NoLowering("float32 might round the integers that it compares")
    return x.to(FLOAT32)


def as_integers(x: Tensor, low: float, high: float) -> Tensor:
    """Gives floats as the integers that they are. The clip tells later ops how large they are."""
    view = pointwise("clip", x, constants=(low, high)).view
    return Tensor(x.builder, x.shape, INT64, view)


def sort(x: Tensor, dim: int, descending: bool = False) -> tuple[Tensor, Tensor]:
    """Gives the values and their positions. As in PyTorch, NaN is larger than any number."""
    if not x.rank or (size := x.shape[dim]) == 1:
        return x, x.full(x.shape, 0, INT64)
    if size > LONGEST:
        raise NoLowering(f"the device sorts at most {LONGEST:,} elements")
    moved, sign = x.movedim(dim, -1), -1 if descending else 1
    rows = exact_floats(moved).reshape((prod(moved.shape[:-1]), size)) * sign
    # NaN ties with an infinity, and its place then puts it beyond that.
    nans, line = pointwise("notequal", rows, rows), moves.arange(x, 0, size).to(FLOAT32)
    pairs = _Pairs(where(nans, sign * inf, rows), where(nans, line + sign * size, line))
    counts = size <= SHORT or prod(x.shape) * size <= FEW_PAIRS
    keys, places = _by_counting(pairs) if counts else _by_merging(pairs)
    nans = places < 0 if descending else places >= size
    positions = as_integers(where(nans, places - sign * size, places), 0, size - 1)
    if is_integral(x.dtype):
        values = as_integers(keys * sign, *range_of(x))
    else:
        values = where(nans, nan, keys * sign).to(x.dtype)
    values, positions = (each.reshape(moved.shape).movedim(-1, dim) for each in (values, positions))
    return values, positions


def _by_counting(pairs: _Pairs) -> _Pairs:
    """Sorts each row by counting the pairs that go before each, which gives its new position."""
    down, across = (_Pairs(*(x.unsqueeze(dim) for x in pairs)) for dim in (2, 1))
    ranks = reduce("sum", down.precede(across), [1]).transpose()
    hits = pointwise("equal", ranks, moves.arange(ranks, 0, ranks.shape[1]).to(FLOAT32))
    return _Pairs(*(reduce("max", where(hits, x, -inf), [1]).select(1, 0) for x in down))


def _by_merging(pairs: _Pairs) -> _Pairs:
    """Merges runs of 2, 4, 8 and so on. Every other run must fall, and so is negated meanwhile.

    A row is held as a matrix, so that one dim can fill the sticks while the other is compared.
    """
    count, size = pairs.keys.shape
    bits = (size - 1).bit_length()
    height, width, extra = 1 << bits // 2, 1 << (bits + 1) // 2, [(0, (1 << bits) - size)]
    padded = moves.pad(pairs.keys, extra, inf), moves.pad(pairs.places, extra, 2 * size)
    pairs = _Pairs(*(x.reshape((count, height, width)) for x in padded))
    line, signs = moves.arange(pairs.keys, 0, 1 << bits), pairs.keys.full((), 1)
    for run in (2 << bit for bit in range(bits)):
        rises = line.aten("remainder.Scalar", 2 * run, shape=line.shape) < run
        before, signs = signs, where(rises, 1.0, -1.0).reshape((height, width))
        pairs = _Pairs(*(x * (before * signs) for x in pairs))
        pairs = _merged(_merged(pairs, run // width), min(run, width))
    return _Pairs(*(x.reshape((count, 1 << bits)).slice(1, 0, size) for x in pairs))


def _merged(pairs: _Pairs, run: int) -> _Pairs:
    """Sorts the bitonic runs down each column of some matrices, and transposes those."""
    count, height, width = pairs.keys.shape
    runs, half = height // max(run, 1), run // 2
    is_first = moves.arange(pairs.keys, 0, 2).unsqueeze(1) < 1

    def step(_: Trip, *carried: Tensor) -> list[Tensor]:
        halves = [x.reshape((count, runs, 2, half, 1, width)) for x in carried]
        front, back = (_Pairs(*(x.select(2, n) for x in halves)) for n in (0, 1))
        takes_front = pointwise("equal", front.precede(back), is_first, dtype=FLOAT32)
        chosen = (where(takes_front, a, b) for a, b in zip(front, back, strict=True))
        return [x.reshape(carried[0].shape) for x in chosen]

    return _Pairs(*(x.transpose() for x in repeat(half.bit_length(), step, *pairs)))
