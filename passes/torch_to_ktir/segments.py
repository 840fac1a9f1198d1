"""Combines the rows that have the same key, for a device whose scatter only overwrites.

Rows are selected, never multiplied by zero, so an infinity or a NaN stays with its own key.
With few keys to look for, each is compared with all. With many, the rows are sorted by key, and
a scan leaves each key's total in the last row of its run:

    keys   0  0  2  2  2  5
    rows   1  2  3  4  5  6
    scan   1  3  3  7 12  6

That costs a few passes over the rows, however large the table that they go to.
"""

from math import inf, prod
from typing import NamedTuple

from ktir.passes.torch_to_ktir import moves
from ktir.passes.torch_to_ktir.dtypes import BOOL, INT64
from ktir.passes.torch_to_ktir.indices import checked, clipped, same
from ktir.passes.torch_to_ktir.primitives import reduce
from ktir.passes.torch_to_ktir.tensor import Tensor, pointwise, where
from ktir.passes.torch_to_ktir.values import NoLowering

FEW = 64
"""Up to so many passes of comparing are cheaper than a sort, or than a stick for each element."""


class Reduction(NamedTuple):
    """The OpFuncs that combine many values and two, and what they give for none."""

    many: str
    two: str
    neutral: float


SUM = Reduction("sum", "add", 0)
PRODUCT = Reduction("prod", "mul", 1)
MAX = Reduction("max", "maximum", -inf)
MIN = Reduction("min", "minimum", inf)


def column(x: Tensor, like: Tensor) -> Tensor:
    """Appends dims of size 1 to `x`, so that it has one entry for each row of `like`."""
    return x.reshape((*x.shape, *(1,) * (like.rank - x.rank)))


def accumulate(base: Tensor, index: Tensor, rows: Tensor, how: Reduction = SUM) -> Tensor:
    """Gives `base` after `base[index[j]] += rows[j]`, or `base[index[j, k], k] += rows[j, k]`."""
    size, count = base.shape[0], index.shape[0]
    if 0 in rows.shape:
        return base
    if base.dtype == BOOL:
        raise NoLowering("it adds up booleans")
    index, rows = checked(index, size).compact(keep=[0]), rows.to(base.dtype)
    every = moves.arange(base, 0, size)
    if prod(index.shape) > count:
        if min(size, count) <= FEW:
            return pointwise(how.two, base, _compared(index, rows, every, size, how))
        places = moves.linear_positions(base.shape, 0, index.expand(rows.shape))
        line = accumulate(base.flatten(), places.flatten(), rows.flatten(), how)
        return line.reshape(base.shape)
    keys = index.reshape([count])
    if size <= 2 * count:
        return pointwise(how.two, base, totals(keys, rows, every, size, how))
    # A row that is named several times is written several times, with the same total.
    old = moves.take(base, 0, keys, spread=True)
    new = pointwise(how.two, old, totals(keys, rows, keys, size, how))
    return moves.scatter(base, 0, keys, new)


def totals(
    keys: Tensor, rows: Tensor, wanted: Tensor, size: int, how: Reduction, ordered: bool = False
) -> Tensor:
    """Combines, for each wanted key, the rows that have it. All keys are below `size`."""
    if wanted.shape[0] <= FEW:
        return _compared(keys, rows, wanted, size, how)
    if not ordered:
        keys, rows = _sorted(keys, rows)
    ends = count_up_to(keys, wanted)
    scanned = _scan(keys, rows.precise(), how)
    found = moves.take(scanned, 0, clipped(ends - 1, keys.shape[0]), spread=True)
    return where(column(ends > count_up_to(keys, wanted - 1), rows), found, how.neutral)


def _compared(keys: Tensor, rows: Tensor, wanted: Tensor, size: int, how: Reduction) -> Tensor:
    keys = column(keys, rows).unsqueeze(0)
    chosen = where(same(keys, column(wanted, keys), size), rows, how.neutral)
    return reduce(how.many, chosen, [1]).reshape((*wanted.shape, *rows.shape[1:]))


def count_up_to(ordered: Tensor, limits: Tensor) -> Tensor:
    """Counts, for each limit, how many of some rising integers are at most that limit."""
    if ordered.on_host and limits.on_host:
        settings = (False, True, None, None)
        return ordered.aten("searchsorted.Tensor", limits, *settings, shape=limits.shape)
    return _count(ordered <= limits.unsqueeze(1))


def _count(tests: Tensor) -> Tensor:
    if moves.is_bulky(tests, prod(tests.shape) // tests.format.lanes):
        raise NoLowering("the device would have to compare too many pairs of indices")
    return reduce("sum", tests.to(INT64), [1]).reshape(tests.shape[:1])


def _sorted(keys: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Sorts keys and rows by key. The device does so by counting the keys that go before each."""
    if keys.on_host:
        order = keys.aten("argsort.stable", True, 0, False, shape=keys.shape)
        keys = keys.aten("index_select", 0, order, shape=keys.shape)
        return keys, moves.take(rows, 0, order, spread=True)
    places = moves.arange(keys, 0, keys.shape[0])
    own, earlier = keys.unsqueeze(1), places.with_view(places.view) < places.unsqueeze(1)
    ranks = clipped(_count(where(earlier, keys <= own, keys < own)), keys.shape[0])
    first, second = (moves.scatter(x.full(x.shape, 0), 0, ranks, x) for x in (keys, rows))
    return first, second


def _scan(keys: Tensor, rows: Tensor, how: Reduction) -> Tensor:
    """Combines each row with all the earlier ones of its key, which must be adjacent.

    Neighbours are joined in pairs, and a scan of the pairs gives the odd rows. Each even row then
    takes in the odd row before it.
    """
    count = keys.shape[0]
    if count == 1:
        return rows

    def joined(start: int, length: int, before: Tensor) -> Tensor:
        """Combines every other row from `start` with `before`, where its key goes on."""
        own, previous = (keys.slice(0, at, length, 2) for at in (start, start - 1))
        carried = where(column(pointwise("equal", own, previous), rows), before, how.neutral)
        return pointwise(how.two, rows.slice(0, start, length, 2), carried)

    pairs, between = count // 2, (count - 1) // 2
    odd = _scan(keys.slice(0, 1, pairs, 2), joined(1, pairs, rows.slice(0, 0, pairs, 2)), how)
    pieces = {range(1): rows.slice(0, 0, 1), range(1, count, 2): odd}
    if between:
        pieces[range(2, count, 2)] = joined(2, between, odd.slice(0, 0, between))
    boxes = [(moves.box(rows.shape, 0, at), piece) for at, piece in pieces.items()]
    return moves.assemble(rows.shape, boxes)
