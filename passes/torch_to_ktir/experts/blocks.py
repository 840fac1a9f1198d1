"""Running experts on tokens that have been sorted into blocks.

A time loop takes a few blocks at a time. It gathers their tokens, turns those into columns, applies
the experts, and writes the results as rows. Each product is cut so that a core's share of the
gathered weights stays in LX. A last loop gathers each token's results and adds them up.
"""

from collections.abc import Callable, Sequence
from functools import partial

from ktir.machine.formats import F16
from ktir.passes.torch_to_ktir import moves
from ktir.passes.torch_to_ktir.experts.matrices import Matrices, Pick, along_columns
from ktir.passes.torch_to_ktir.experts.network import Network
from ktir.passes.torch_to_ktir.experts.sorting import Tier, sort_into_blocks, tiers_of
from ktir.passes.torch_to_ktir.indices import clipped
from ktir.passes.torch_to_ktir.loops import Cut, empty, in_turn, written
from ktir.passes.torch_to_ktir.primitives import reduce
from ktir.passes.torch_to_ktir.tensor import Tensor
from ktir.planning.folds.splits import divisors

LX_SHARE = 0.9
"""A trip's weights and results take at most this part of LX."""
ENOUGH_ROWS = 96
"""With so many rows, a core takes about twice as long to multiply a column as to fetch it."""


def in_blocks(network: Network, index: Tensor, shares: Tensor | None, size: int) -> Tensor:
    """Runs the experts on many tokens, which it sorts into blocks of this size."""
    (tokens, chosen), x, last = index.shape, network.x, network.last
    tiers = tiers_of(tokens * chosen, last.experts, size)
    places, owners = sort_into_blocks(index.transpose(), last.experts, size)
    places = places.transpose().reshape([tokens * chosen]).dense()

    # A row that no choice fills computes on the first token, and nothing reads its result.
    count, rows = tokens * x.shape[1], sum(tier.rows for tier in tiers)
    numbers = moves.arange(x, 0, count).reshape(x.shape[:2]).expand(index.shape)
    numbers = numbers.reshape(places.shape)
    sources = moves.scatter(places.full([rows], 0), 0, places, numbers, spread=True)
    sources, vectors = clipped(sources, count), x.reshape((count, x.shape[2])).dense()

    results, start = empty(x, (rows, last.height)), 0
    for tier, own in zip(tiers, owners, strict=True):
        if tier.blocks:
            results = _run_tier(network, tier, own, vectors, sources, results, start)
        start += tier.rows
    if shares is None:
        return moves.take(results, 0, places.reshape(index.shape), spread=True)
    return _combined(results, places.reshape(index.shape), shares)


def _run_tier(
    network: Network,
    tier: Tier,
    owners: Tensor | None,
    vectors: Tensor,
    sources: Tensor,
    results: Tensor,
    start: int,
) -> Tensor:
    """Gives the results with those of a tier's blocks, whose rows begin at `start`."""
    stages = [_Stage(x, tier.size, bool(owners)) for x in (network.first, [network.last]) if x]

    def blocked(x: Tensor) -> Tensor:
        part = x.with_view(x.view).slice(0, start, tier.rows)
        return part.reshape((tier.blocks, tier.size, *x.shape[1:]))

    def fill(
        stage: _Stage, group: Cut, apply: Callable[[Pick], Tensor], place: Cut, whole: Tensor
    ) -> Tensor:
        def part(rows: Cut, whole: Tensor) -> list[Tensor]:
            pick = Pick(tier.blocks, owners, lambda x: rows(group(x)), stage.pieces)
            with along_columns(whole.builder, tier.size):
                made = apply(pick)
            return [written(whole, rows(place(whole)), made)]

        return in_turn(stage.parts(place(whole).shape[0]), 1, 1, part, whole)[0]

    def run(group: Cut, results: Tensor, inputs: Tensor, *hidden: Tensor) -> list[Tensor]:
        own = moves.take(vectors, 0, group(blocked(sources)), spread=True)
        blocks, size, depth = own.shape
        inputs = written(
            inputs, inputs.slice(0, 0, blocks * size), own.reshape((blocks * size, depth))
        )
        columns = _front(inputs, blocks, size).transpose()
        if network.first:
            place = partial(_front, blocks=blocks, rows=network.first[0].height)
            hidden = (fill(stages[0], group, partial(network.hidden, columns), place, *hidden),)
            columns = place(*hidden)
        last = partial(network.last.times, columns)
        results = fill(stages[-1], group, last, lambda x: group(blocked(x)).transpose(), results)
        return [results, inputs, *hidden]

    # Turning rows into columns takes a whole stick of them on each core, and most of the cores.
    step, fewest = (
        max(stage.group for stage in stages),
        3 * F16.lanes * vectors.builder.target.cores // 4,
    )
    while step > 1 and step * tier.size < fewest:
        step *= 2
    step = min(step, tier.blocks)

    # No matmul has been timed with its second input in LX, so no plan should gain by that. These
    # buffers have rows to spare, since an op that visits only a part finds it in LPDDR5.
    shapes = [(tier.size, vectors.shape[1]), *((x.height, tier.size) for x in network.first[:1])]
    buffers = [empty(results, (step * rows + F16.lanes, columns)) for rows, columns in shapes]
    return in_turn(tier.blocks, step, 0, run, results, *buffers)[0]


def _front(buffer: Tensor, blocks: int, rows: int) -> Tensor:
    """Views the first rows of a buffer as `blocks` blocks of `rows` rows."""
    return buffer.slice(0, 0, blocks * rows).reshape((blocks, rows, buffer.shape[1]))


class _Stage:
    """How the products with one matrix, or with a gate's two, are cut into trips."""

    def __init__(self, matrices: Sequence[Matrices], width: int, gathers: bool) -> None:
        first = matrices[0]
        target, weights = first.target, first.row_bytes
        self._height, self._slab, self._cores = first.height, first.slab, target.cores

        def most_rows(weights: int, results: int) -> int:
            """Gives the number of rows for which a core has room, with these bytes for each."""
            return int(LX_SHARE * target.lx_bytes / (weights + 2 * width * results))

        # With few rows, a core waits for the columns to arrive. Less depth leaves room for more.
        cuts = divisors(first.depth // first.grain)
        rows = {n: most_rows(weights // n, len(matrices) + (n > 1)) for n in cuts}
        enough = min(ENOUGH_ROWS, rows[cuts[-1]] // 2, first.experts * first.height // self._cores)
        pieces = next(n for n in cuts if rows[n] >= enough)
        self.group = 1 << max(rows[pieces] * self._cores // self._height, 1).bit_length() - 1
        """How many blocks one trip should take."""
        self.pieces = pieces if gathers else 1
        self._rows = (rows[pieces] if gathers else most_rows(0, len(matrices))) * self._cores

    def parts(self, blocks: int) -> int:
        """Returns into how many parts to cut the blocks' rows, so that cores share each evenly."""
        slabs = self._height // self._slab
        fitting = [n for n in divisors(slabs) if blocks * self._height <= n * self._rows] or [slabs]
        even = (
            n for n in fitting if blocks * slabs // n % self._cores == 0 and n <= 2 * fitting[0]
        )
        return next(even, fitting[0])


def _combined(results: Tensor, places: Tensor, shares: Tensor) -> Tensor:
    """Gathers each token's results from their `places`, and adds them up by their `shares`."""
    (tokens, chosen), target = places.shape, results.builder.target
    each = max(target.lx_bytes // (2 * chosen * results.shape[1] * results.format.bits // 8), 1)

    def add_up(cut: Cut, totals: Tensor) -> list[Tensor]:
        own = moves.take(results, 0, cut(places), spread=True) * cut(shares).unsqueeze(2)
        return [written(totals, cut(totals), reduce("sum", own, [1]))]

    step = target.cores << each.bit_length() - 1
    return in_turn(tokens, step, 0, add_up, empty(results, (tokens, 1, results.shape[1])))[0]
