"""Cutting attention's scores into tiles of queries and blocks of keys, within a band.

A band is the diagonals of the scores that a mask leaves visible. A block outside it is skipped.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from ktir.dialect.attention import FAR, Band
from ktir.layout import round_up
from ktir.machine.formats import F16

LANES = F16.lanes
Widths = tuple[int, int]
"""The most keys in a block that the band cuts, and in one that it does not."""


class Blocks(NamedTuple):
    """`trips` blocks of `size` keys from `start`."""

    start: int
    size: int
    trips: int
    band: Band
    """The band, counted from the tile's first query and `start`. An edge that hides none is FAR."""


class Tiles(NamedTuple):
    """`trips` tiles of `size` queries from `start`, whose keys move on by `shift` each time."""

    start: int
    size: int
    trips: int
    blocks: tuple[Blocks, ...]
    shift: int


def tiles_of(band: Band, queries: int, keys: int, height: int, widths: Widths) -> Iterator[Tiles]:
    """Gives runs of tiles that are alike, so that one time loop can serve each run.

    Under a causal mask no two are. Under a sliding window all but the first few are.
    """
    shift = 0 if band == Band() else height

    def alike(start: int) -> tuple[int, tuple[Blocks, ...]]:
        size, moved = min(height, queries - start), start // height * shift
        blocks = _blocks(band, start, size, keys, widths)
        return size, tuple(each._replace(start=each.start - moved) for each in blocks)

    for (size, _), run in groupby(range(0, queries, height), alike):
        first, *others = run
        yield Tiles(first, size, 1 + len(others), _blocks(band, first, size, keys, widths), shift)


def _blocks(band: Band, first: int, size: int, keys: int, widths: Widths) -> tuple[Blocks, ...]:
    """Lists the blocks that `size` queries from `first` see, in whole sticks.

    The first entry has just one trip, since it starts the sums that the others add to.
    """
    last = first + size - 1
    start = min(max(first + band.low, 0), keys - 1) // LANES * LANES
    stop = min(round_up(max(last + band.high + 1, start + 1), LANES), keys)
    # Every query of the tile sees the keys between these two.
    begin = min(round_up(max(last + band.low, start), LANES), stop)
    end = stop if first + band.high + 1 >= stop else (first + band.high + 1) // LANES * LANES
    spans = [(start, begin), (begin, end), (end, stop)] if begin < end else [(start, stop)]
    runs = []
    for low, high in ((low, high) for low, high in spans if low < high):
        width = widths[(low, high) == (begin, end)]
        # This is the fewest blocks of at most `width` keys, made about equal in size.
        even = min(round_up(-(-(high - low) // -(-(high - low) // width)), LANES), high - low)
        count, rest = divmod(high - low, even)
        runs += [(low, even, count), *([(high - rest, rest, 1)] if rest else [])]
    (at, length, count), *others = sorted(runs, key=lambda run: run[2] > 1)
    runs = [(at, length, 1), *others, *([(at + length, length, count - 1)] if count > 1 else [])]
    runs.sort(key=lambda run: run[2] > 1)  # or a lone block's scores would wait out a time loop

    def seen_from(at: int, span: int) -> Band:
        low, high = band.low + first - at, band.high + first - at
        return Band(low if low + size > 1 else -FAR, high if high < span - 1 else FAR)

    return tuple(Blocks(at, n, count, seen_from(at, n * count)) for at, n, count in runs)
