"""Sorting the tokens' choices by expert into blocks, of which any routing fills a known number.

Each expert has one *home* block. The choices that do not fit there go to *spill* blocks, of which
an expert takes as many as it needs. With three experts and blocks of two:

    choices   2  0  2  2  1  2  2

    block     home 0   home 1   home 2   spill    spill    spill
    owner     0        1        2        2        2        none
    holds     1  .     4  .     0  2     3  5     6  .     .  .

An expert spills only once its home is full, and leaves at most one spill block part empty. So all
the experts together need fewer spill blocks than the choices could fill.

Each spill block costs a gather of weights, so as many as can be are joined in pairs. An expert has
at most one block that it cannot pair, and so it is enough to leave one single for each expert.
"""

from dataclasses import replace
from typing import NamedTuple

from ktir.layout import round_up
from ktir.machine.formats import F16
from ktir.passes.torch_to_ktir import moves
from ktir.passes.torch_to_ktir.dtypes import FLOAT16, FLOAT32, INT64
from ktir.passes.torch_to_ktir.indices import clipped, same
from ktir.passes.torch_to_ktir.primitives import matmul, reduce
from ktir.passes.torch_to_ktir.tensor import Tensor, pointwise, where

RUN = 512
"""One matmul counts this many choices. DL16 holds each such count exactly."""


class Tier(NamedTuple):
    """Blocks of one size."""

    blocks: int
    size: int

    @property
    def rows(self) -> int:
        return self.blocks * self.size


class Sorted(NamedTuple):
    places: Tensor
    """For each choice, its row among those of all the tiers."""
    owners: list[Tensor | None]
    """For each tier, the expert of each block. A block that is not needed has any."""


def tiers_of(choices: int, experts: int, size: int) -> list[Tier]:
    """Gives the home blocks, the pairs and the single spill blocks."""
    spills = (choices - 1) // size
    pairs = max(spills - experts, 0) // 2
    return [Tier(experts, size), Tier(pairs, 2 * size), Tier(spills - 2 * pairs, size)]


def hits_of(index: Tensor, experts: int) -> Tensor:
    """Tests whether each choice is of each expert, along a new last dim."""
    return same(index.with_view(index.view).unsqueeze(-1), moves.arange(index, 0, experts), experts)


def sort_into_blocks(index: Tensor, experts: int, size: int) -> Sorted:
    """Finds the row of each choice of `[chosen, tokens]`, and the expert of each block."""
    chosen, tokens = index.shape
    run = min(RUN, round_up(tokens, F16.lanes))
    padded = round_up(tokens, run)
    hits = moves.pad(hits_of(index, experts).to(FLOAT16), [(0, padded - tokens), (0, 0)], 0)
    hits = hits.reshape((chosen * padded // run, run, experts))
    # A choice's rank is the number of earlier choices of the same expert.
    counts = reduce("sum", hits, [1]).to(FLOAT32).select(1, 0)
    within_run = matmul(_is_earlier(hits, run).to(FLOAT16), hits)
    ranks = within_run.to(FLOAT32) + _sums_before(counts).unsqueeze(1)

    _, pairs, singles = tiers = tiers_of(chosen * tokens, experts, size)
    totals = reduce("sum", counts, [0]).select(0, 0)
    # Each expert needs some spill blocks, and takes them in pairs for as long as pairs are left.
    most = 2 * pairs.blocks + singles.blocks
    needs = _passed(totals, range(size, (most + 1) * size, size))
    wanted = _passed(needs, range(1, 2 * pairs.blocks, 2))
    left = pointwise("maximum", pairs.blocks - _sums_before(wanted), 0)
    paired = pointwise("minimum", wanted, left)

    # In each tier an expert's blocks are adjacent, so its choices there are all moved alike.
    shifts = _floats(moves.arange(index, 0, experts * size, size))
    start, held, owners = experts * size, totals.full([experts], size), list[Tensor | None]([None])
    for tier, taken in (pairs, paired), (singles, needs - paired * 2):
        if not tier.blocks:
            owners.append(None)
            continue
        firsts = _sums_before(taken)
        shifts = where(ranks < held, shifts, firsts * tier.size + start - held)
        numbers = _floats(moves.arange(index, 0, tier.blocks))
        ended = _floats((firsts + taken).unsqueeze(1) <= numbers)
        owners.append(_positions(reduce("sum", ended, [0]).select(0, 0), experts))
        start, held = start + tier.rows, held + taken * tier.size
    places = reduce("sum", (ranks + shifts) * _floats(hits), [2]).reshape((chosen, padded))
    return Sorted(_positions(places.slice(1, 0, tokens), sum(x.rows for x in tiers)), owners)


def _passed(counts: Tensor, marks: range) -> Tensor:
    """Counts the marks that each count is above, which stands in for an exact division."""
    if not marks:
        return counts.full(counts.shape, 0)
    limits = _floats(moves.arange(counts, marks.start, marks.stop, marks.step))
    return reduce("sum", _floats(counts > limits.unsqueeze(1)), [0]).select(0, 0)


def _floats(x: Tensor) -> Tensor:
    return x.to(FLOAT32)


def _positions(x: Tensor, size: int) -> Tensor:
    return clipped(replace(x, dtype=INT64), size)


def _is_earlier(like: Tensor, count: int) -> Tensor:
    """Returns a constant that is true at `[i, j]` if j comes before i."""
    positions = moves.arange(like, 0, count)
    return pointwise("greaterthan", positions.unsqueeze(1), positions)


def _sums_before(x: Tensor) -> Tensor:
    """Gives, for each position of the first dim, the sum of those before it."""
    count = x.shape[0]
    is_earlier = _is_earlier(x, count).reshape((count, count, *(1,) * (x.rank - 1)))
    return reduce("sum", where(is_earlier, x, 0), [1]).reshape(x.shape)
