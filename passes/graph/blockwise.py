"""Attention as an online softmax, whose scores never leave LX.

Time loops take a few heads and a tile of queries through one block of keys after another. Each
row carries its greatest score so far, and two sums that are scaled down whenever that rises:

    top' = max(top, max(scores))        keep = exp(top - top')      terms = exp(scores - top')
    total' = total * keep + sum(terms)  sums' = sums * keep + terms @ values
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import inf, isqrt, prod

from ktir.compute import Choice
from ktir.dialect.attention import Band
from ktir.opfuncs import Kind
from ktir.passes.graph.band_blocks import LANES, Blocks, Tiles, tiles_of
from ktir.passes.graph.row_sums import divided, product_pays, sums_by_product
from ktir.passes.torch_to_ktir.builder import Builder
from ktir.passes.torch_to_ktir.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from ktir.passes.torch_to_ktir.loops import Trip, empty, repeat, written
from ktir.passes.torch_to_ktir.moves import arange
from ktir.passes.torch_to_ktir.narrow import in_dl16
from ktir.passes.torch_to_ktir.primitives import matmul, reduce, scaled
from ktir.passes.torch_to_ktir.rules.arithmetic import exp, maximum, minimum
from ktir.passes.torch_to_ktir.rules.reductions import lowest
from ktir.passes.torch_to_ktir.rules.transcendentals import log
from ktir.passes.torch_to_ktir.scores import WIDEN, Change, Scores
from ktir.passes.torch_to_ktir.tensor import Tensor, pointwise, where
from ktir.passes.torch_to_ktir.values import Computed
from ktir.planning.folds.splits import largest_divisor

MAX_WIDTH = 1024
"""DL16 holds each integer up to this, so the device can compare positions within a block."""
LX_SHARE = 3
"""A block of scores takes one part in this many of LX. Its mask, queries and sums need the rest."""
BANDS = 16
"""A tile's height is one part in this many of a band's width. About that share of it is wasted."""
NARROW = 2 * LANES
SHORT_SUM = 8
"""More blocks are summed in two levels, so that no total is rounded much more often than this."""

_ONCE = Trip(0, 1)

Narrow = Callable[[Tensor], Tensor]


def pays(a: Scores) -> bool:
    """Tells whether blocks pay. With few queries, the scores are smaller than the keys anyway."""
    (*_, queries, keys), (rows, width) = a.shape, _block(a)
    if a.key.view.distinct >= 2 * prod(a.shape):
        return False
    if _is_narrowly_long(a):
        return True
    is_sparse = 4 * a.band.seen(queries, keys).sum() < 3 * queries * keys
    return bool(prod(a.shape) > 2 * rows * width and (keys > 4 * width or is_sparse))


def _dtype(a: Scores) -> DType:
    """Gives the dtype in which a block's scores are changed.

    A `widen` that comes last would gain nothing, since the terms are rounded to weigh the values.
    Exports hold bfloat16 as DL16, which cannot tell a mask's lowest values from -inf.
    """
    is_masked = any(change.operands and not change.only_hides for change in a.changes)
    widens = WIDEN in a.changes[:-1] or (a.query.dtype == BFLOAT16 and is_masked)
    return FLOAT32 if widens else a.query.dtype


def _block(a: Scores) -> tuple[int, int]:
    """Gives the most rows and keys of scores at a time, on all the cores together."""
    target = a.query.builder.target
    room = target.lx_bytes // (LX_SHARE * (2 if _dtype(a).itemsize == 2 else 6))
    width = min(max(2 * isqrt(room) // LANES, 1) * LANES, MAX_WIDTH)
    return (1 << max((room // width).bit_length() - 1, 0)) * target.cores, width


def _is_narrowly_long(a: Scores) -> bool:
    """Whether the scores overflow LX, although a narrow block of all their rows fits.

    With no loop over rows, the queries and the result need not pass through LPDDR5. The queries
    then lie along the sticks, so that each row's top and total do not take a stick each.
    """
    (*heads, queries, keys), (rows, width) = a.shape, _block(a)
    has_own_keys = a.key.view.distinct == prod(heads) * prod(a.key.shape[-2:])
    sees_all = a.band.seen(queries, keys).min() == keys
    fits = prod(heads) * queries * max(NARROW, 2 * a.value.shape[-1]) <= rows * width
    overflows = prod(a.shape) > (LX_SHARE - 0.5) * rows * width
    is_even = queries % LANES == 0 and keys <= SHORT_SUM * NARROW
    return bool(has_own_keys and sees_all and fits and overflows and is_even)


def blockwise(a: Scores) -> list[Tensor]:
    """Gives the result, and the logarithm of each row's sum of exponentials."""
    if a.query.dtype == FLOAT32 and a.query.builder.options.rounds_products:
        return _with_scaled_scores(a)
    if a.value.dtype == BFLOAT16:
        return _with_scaled_values(a)
    a, (*heads, queries, keys), (rows, width) = _on_device(a), a.shape, _block(a)
    if _is_narrowly_long(a):
        rows, width = LANES * prod(a.shape[:-1]), NARROW
    reach = int(a.band.seen(queries, keys).max())
    widest = width
    is_plain = not (_is_narrowly_long(a) or _dtype(a) == FLOAT32 or a.operands)
    if reach > width and is_plain and _leaves_room(a):
        # Each block pays to rescale its rows' sums, so fewer rows and more keys are quicker. A
        # block with no mask can also have the room that a mask would take.
        rows, widest = max(rows // 2, 1), 4 * width
    is_banded = int(a.band.seen(queries, keys).min()) < keys
    height = max(reach // BANDS, width // 8, LANES) if is_banded else queries + LANES
    # Heads that share their keys come first, since they then read them once.
    shared = [n for n in range(len(heads)) if not (a.key.view.moves(n) or a.value.view.moves(n))]
    together = {n: largest_divisor(heads[n], rows // LANES) for n in shared[-1:]}
    height = max(min(height, rows // prod(together.values())) // LANES, 1) * LANES
    for n in (n for n in reversed(range(len(heads))) if n not in together):
        together[n] = largest_divisor(
            heads[n], rows // min(height, queries) // prod(together.values())
        )

    def over_heads(dim: int, narrow: Narrow, *results: Tensor) -> Sequence[Tensor]:
        if dim == len(heads):
            for tiles in tiles_of(a.band, queries, keys, height, (width, widest)):
                results = (*repeat(tiles.trips, partial(_tile, a, narrow, tiles), *results),)
            return results

        def body(trip: Trip, *results: Tensor) -> Sequence[Tensor]:
            return over_heads(
                dim + 1, lambda x: trip.slice(narrow(x), dim, together[dim]), *results
            )

        return repeat(heads[dim] // together[dim], body, *results)

    result = empty(a.value, (*heads, queries, a.value.shape[-1]))
    logs = empty(a.value.to(FLOAT32), (*heads, queries, 1))
    return list(over_heads(0, lambda x: x, result, logs))


def _leaves_room(a: Scores) -> bool:
    """Whether a wide block of scores fits in LX beside the copy of one head's keys or values.

    A copy that is larger than all of LX stays in LPDDR5, and so is not in the way.
    """
    target, head = a.query.builder.target, a.shape[-1] * max(a.key.shape[-1], a.value.shape[-1])
    share = head * a.key.dtype.itemsize / (target.cores * target.lx_bytes)
    return not 1 / LX_SHARE < share <= 1


def _with_scaled_scores(a: Scores) -> list[Tensor]:
    """Runs float32 attention on the matrix unit, with operands scaled ahead of the loops."""
    (query, of_queries), (key, of_keys) = _in_range(a.query, -1), _in_range(a.key, -1)
    scales = (Change("mul", (x,)) for x in (of_queries * a.scale, of_keys.transpose()))
    changes = (WIDEN, *scales, *a.changes)
    return _with_scaled_values(replace(a, query=query, key=key, scale=1, changes=changes))


def _with_scaled_values(a: Scores) -> list[Tensor]:
    """Scales the values into the range of DL16, which carries the sums, and the result back."""
    value, scales = _in_range(a.value, -2)
    result, logs = blockwise(replace(a, value=value))
    return [result.to(FLOAT32) * scales, logs]


def _in_range(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    x, scales = scaled(x.to(FLOAT32), [dim])
    return in_dl16(x.compact()).expand(x.shape), scales


def _on_device(a: Scores) -> Scores:
    """Keeps the host from cutting any tensor, and widens the scores first if at all."""
    query, key, value = (x.with_view(x.view) for x in (a.query, a.key, a.value))
    changes = [WIDEN] if _dtype(a) == FLOAT32 else []
    for change in (change for change in a.changes if change != WIDEN):
        changes.append(change.of(lambda x: x.with_view(x.view.expand(a.shape))))
    return replace(a, query=query, key=key, value=value, changes=tuple(changes))


def _tile(a: Scores, heads: Narrow, tiles: Tiles, trip: Trip, *results: Tensor) -> list[Tensor]:
    """Takes one tile of queries through its blocks of keys, and writes its rows of the results.

    `heads` cuts the present trip's heads out of a tensor.
    """

    def rows(x: Tensor) -> Tensor:
        return trip.slice(heads(x), -2, tiles.size, tiles.start)

    query = rows(a.query).dense() if a.scale == 1 else rows(a.query) * a.scale
    key, recorded = _copy_single_head(heads(a.key), a.key), len(query.builder.steps)
    crosswise = _is_narrowly_long(a)
    value = a.value.dense() if crosswise else _copy_single_head(heads(a.value), a.value)

    by_product = not crosswise and product_pays(a, prod(query.shape[:-1]))

    def absorb(blocks: Blocks, inner: Trip, *before: Tensor, outer: Trip = _ONCE) -> list[Tensor]:
        def columns(x: Tensor, dim: int) -> Tensor:
            run = trip.slice(x, dim, blocks.size * blocks.trips, blocks.start, tiles.shift)
            return inner.slice(outer.slice(run, dim, blocks.size * inner.count), dim, blocks.size)

        scores = matmul(query, columns(key, -2).transpose())
        for change in a.changes:
            scores = change.of(lambda x: columns(rows(x), -1)).apply(scores)
        scores = _within_band(scores, blocks, inner)
        return _absorbed(scores, columns(value, -2), by_product, *before)

    def absorb_group(blocks: Blocks, outer: Trip, top: Tensor, *kept: Tensor) -> list[Tensor]:
        zeros = (x.full(x.shape, 0).wide() for x in kept)
        each = partial(absorb, blocks, outer=outer)
        return _merged([top, *kept], repeat(blocks.trips // outer.count, each, top, *zeros))

    first, *others = tiles.blocks
    state = absorb(first, _ONCE)
    for blocks in others:
        if blocks.trips > SHORT_SUM and blocks.band == Band():
            # A long run is summed in groups, such as 25 blocks in 5 groups of 5, to round less.
            size = isqrt(blocks.trips - 1) + 1
            grouped = blocks._replace(trips=blocks.trips // size * size)
            state = repeat(blocks.trips // size, partial(absorb_group, grouped), *state)
            rest = blocks.start + grouped.trips * blocks.size, blocks.trips % size
            blocks = blocks._replace(start=rest[0], trips=rest[1])
        state = repeat(blocks.trips, partial(absorb, blocks), *state)
    top, total, sums = state
    total = maximum(total, 1) if a.may_see_nothing else total
    parts = divided(sums, total), top + log(total.slice(-1, 0, 1).to(FLOAT32))
    _settle_sticks(query.builder, recorded, prod(query.shape[:-1]), crosswise)
    return [written(whole, rows(whole), part) for whole, part in zip(results, parts, strict=True)]


def _copy_single_head(part: Tensor, whole: Tensor) -> Tensor:
    """Copies one head that is picked out of several, since the matrix unit cannot pick it."""
    picks = any(whole.view.moves(n) and not part.view.moves(n) for n in range(whole.rank))
    return part.compact().dense().expand(part.shape) if picks else part


def _settle_sticks(builder: Builder, start: int, rows: int, crosswise: bool) -> None:
    """Chooses the sticks of a tile's ops, which are the builder's steps from `start`.

    Rows of scores lie along sticks, and each row's top and total have a stick to themselves. That
    is how a reduction leaves them and a broadcast wants them. In LX the room costs little, whereas
    packing such numbers goes by way of LPDDR5. With `crosswise`, queries lie along the sticks.
    """
    for step in (step for step in builder.steps[start:] if isinstance(step, Computed)):
        kind, loops = step.compute.opfunc.kind, len(step.compute.sizes)
        if step in builder.choices:
            continue
        if prod(step.shape) == rows and kind in (Kind.POINTWISE, Kind.CONVERSION):
            if not crosswise or step.format.bits == 16:
                builder.choices[step] = Choice(loops - 1 if crosswise else None)
        elif kind is Kind.CONTRACTION:
            lanes = step.compute.roles().m if crosswise else step.compute.roles().n
            builder.choices[step] = Choice(next(iter(lanes), None), swap=crosswise)
        elif step.format.bits == 16 and kind in (Kind.POINTWISE, Kind.REDUCTION) and loops:
            builder.choices[step] = Choice(loops - 1 - crosswise)


def _within_band(scores: Tensor, blocks: Blocks, trip: Trip) -> Tensor:
    """Hides the scores outside the band.

    The device makes the mask, from the first and the last key that each row sees in each block.
    """
    (height, width), (low, high) = scores.shape[-2:], blocks.band
    columns = arange(scores, 0, width).to(FLOAT16)
    starts = arange(scores, 0, blocks.trips * width, width).reshape((blocks.trips, 1, 1))
    diagonal = arange(scores, 0, height).unsqueeze(1) - starts
    for limit, test in (low, "greaterequal"), (high, "lesserequal"):
        if limit not in Band():
            limits = minimum(maximum(diagonal + limit, -1), width).to(FLOAT16)
            edge = trip.select(limits.with_view(limits.view), 0)
            if trip.count > 1:  # cores that have other heads could not share a mask in LX
                edge = edge.expand((*scores.shape[:-1], 1)).dense()
            scores = where(pointwise(test, columns, edge), scores, -inf)
    return scores


def _absorbed(scores: Tensor, values: Tensor, by_product: bool, *before: Tensor) -> list[Tensor]:
    """Gives the top, the total and the sums after one more block."""
    # A floor spares a row that is hidden so far the NaN of -inf less -inf. Exports hold
    # bfloat16 as DL16, where its own lowest value is no higher than -inf.
    floor = before[0] if before else -(2.0**31) if scores.dtype == BFLOAT16 else lowest(scores)
    top = maximum(reduce("max", scores, [-1]), floor)
    terms = _exp_less(scores, top, values.dtype)
    total = sums_by_product(terms) if by_product else reduce("sum", terms, [-1])
    own = [top, total, matmul(terms, values)]
    return _merged(before, own) if before else own


def _merged(before: Sequence[Tensor], later: Sequence[Tensor]) -> list[Tensor]:
    """Adds an earlier total and earlier sums to later ones, whose top is at least as high."""
    keep = _exp_less(before[0], later[0], later[2].dtype)
    return [later[0], *(old * keep + new for old, new in zip(before[1:], later[1:], strict=True))]


def _exp_less(x: Tensor, top: Tensor, dtype: DType) -> Tensor:
    """Gives `exp(x - top)`, with which to weigh values of this dtype.

    For 16-bit values it is in DL16, as are the sums that follow from it. A difference that
    overflows float16 does no harm, since its exponential is 0 anyway.
    """
    if dtype == FLOAT32:
        return exp(x - top)
    if x.dtype == FLOAT32:
        return exp(x - top).to(FLOAT16).wide()
    return exp(pointwise("sub", x, top, dtype=FLOAT16).wide())
