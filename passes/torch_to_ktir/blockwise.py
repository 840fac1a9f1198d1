"""Attention as an online softmax, whose scores never leave LX.

Time loops take a few heads and a tile of queries through one block of keys after another. Each
row carries its greatest score so far, and two sums that are scaled down whenever that rises:

    top' = max(top, max(scores))        keep = exp(top - top')      terms = exp(scores - top')
    total' = total * keep + sum(terms)  sums' = sums * keep + terms @ values
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import inf, isqrt, prod

from ktir.compute import Choice
from ktir.opfuncs import Kind
from ktir.passes.torch_to_ktir.bands import LANES, Band, Blocks, Tiles, tiles_of
from ktir.passes.torch_to_ktir.builder import Builder
from ktir.passes.torch_to_ktir.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from ktir.passes.torch_to_ktir.loops import Trip, empty, repeat, written
from ktir.passes.torch_to_ktir.moves import arange
from ktir.passes.torch_to_ktir.narrow import in_dl16
from ktir.passes.torch_to_ktir.primitives import compensated_add, matmul, reduce, scaled
from ktir.passes.torch_to_ktir.rules.arithmetic import exp, maximum, minimum
from ktir.passes.torch_to_ktir.rules.reductions import lowest
from ktir.passes.torch_to_ktir.rules.transcendentals import log
from ktir.passes.torch_to_ktir.tensor import Tensor, pointwise, where
from ktir.passes.torch_to_ktir.values import Computed
from ktir.passes.torch_to_ktir.view import common_loops, flat

MAX_WIDTH = 1024
"""DL16 holds each integer up to this, so the device can compare positions within a block."""
LX_SHARE = 3
"""A block of scores takes this part of LX, which leaves room for its mask, queries and sums."""
BANDS = 8
"""A tile has this part of the queries that a key meets, and so wastes about as much."""
NARROW = 2 * LANES
SHORT_SUM = 8
"""A sum of more blocks also carries what rounding has lost from it, as in Kahan's summation."""

Narrow = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Attention:
    """`softmax(adjust(query @ key.T * scale, *others)) @ value` over the keys in a band."""

    query: Tensor
    key: Tensor
    value: Tensor
    shape: tuple[int, ...]
    """That of the scores, to which `others` broadcast."""
    dtype: DType
    """That in which the scores are adjusted."""
    scale: float
    band: Band
    others: Sequence[Tensor]
    adjust: Callable[..., Tensor]
    is_safe: bool
    """Whether a query that sees no key gives zeros, and not NaN."""

    @property
    def hidden_macs(self) -> int:
        *heads, queries, keys = self.shape
        hidden = queries * keys - int(self.band.seen(queries, keys).sum())
        return prod(heads) * hidden * (self.key.shape[-1] + self.value.shape[-1])

    @property
    def block(self) -> tuple[int, int]:
        """The most rows and keys of scores at a time, on all the cores together."""
        target = self.query.builder.target
        room = target.lx_bytes // (LX_SHARE * (2 if self.dtype.itemsize == 2 else 6))
        width = min(max(2 * isqrt(room) // LANES, 1) * LANES, MAX_WIDTH)
        return (1 << max((room // width).bit_length() - 1, 0)) * target.cores, width

    @property
    def is_narrowly_long(self) -> bool:
        """Whether the scores overflow LX, although a narrow block of all their rows fits.

        With no loop over rows, the queries and the result need not pass through LPDDR5. So that
        each row's numbers leave room for that, queries and not keys then lie along the sticks.
        """
        (*heads, queries, keys), (rows, width) = self.shape, self.block
        has_own_keys = self.key.view.distinct == prod(heads) * prod(self.key.shape[-2:])
        sees_all = self.band.seen(queries, keys).min() == keys
        fits = prod(heads) * queries * max(NARROW, 2 * self.value.shape[-1]) <= rows * width
        overflows = prod(self.shape) > (LX_SHARE - 0.5) * rows * width
        is_even = queries % LANES == 0 and keys <= SHORT_SUM * NARROW
        return bool(has_own_keys and sees_all and fits and overflows and is_even)

    @property
    def is_long(self) -> bool:
        """Whether blocks pay. With few queries, the scores are smaller than the keys anyway."""
        (*_, queries, keys), (rows, width) = self.shape, self.block
        if 0 in self.value.shape or not 0 < self.key.view.distinct < 2 * prod(self.shape):
            return False
        if self.is_narrowly_long:
            return True
        is_sparse = 4 * self.band.seen(queries, keys).sum() < 3 * queries * keys
        return bool(prod(self.shape) > 2 * rows * width and (keys > 4 * width or is_sparse))


def blockwise(attention: Attention) -> list[Tensor]:
    """The result, and the logarithm of each row's sum of exponentials."""
    if attention.query.dtype == FLOAT32 and attention.query.builder.options.rounds_products:
        return _with_scaled_scores(attention)
    if attention.value.dtype == BFLOAT16:
        return _with_scaled_values(attention)
    a, (*batch, queries, keys) = _with_plain_heads(attention), attention.shape
    heads, (rows, width) = a.shape[:-2], a.block
    if a.is_narrowly_long:
        rows, width = LANES * prod(a.shape[:-1]), NARROW
    reach = int(a.band.seen(queries, keys).max())
    is_banded = int(a.band.seen(queries, keys).min()) < keys
    a = a if is_banded else replace(a, band=Band())
    height = max(reach // BANDS, width // 4, LANES) if is_banded else queries + LANES
    # Heads that share their keys come first, since they then read them once.
    shared = [n for n in range(len(heads)) if not (a.key.view.moves(n) or a.value.view.moves(n))]
    together = {n: _divisor(heads[n], rows // LANES) for n in shared[-1:]}
    height = max(min(height, rows // prod(together.values())) // LANES, 1) * LANES
    for n in (n for n in reversed(range(len(heads))) if n not in together):
        together[n] = _divisor(heads[n], rows // min(height, queries) // prod(together.values()))

    def over_heads(dim: int, narrow: Narrow, *results: Tensor) -> Sequence[Tensor]:
        if dim == len(heads):
            for tiles in tiles_of(a.band, queries, keys, height, width):
                results = (*repeat(tiles.trips, partial(_tile, a, narrow, tiles), *results),)
            return results

        def body(trip: Trip, *results: Tensor) -> Sequence[Tensor]:
            return over_heads(
                dim + 1, lambda x: trip.slice(narrow(x), dim, together[dim]), *results
            )

        return repeat(heads[dim] // together[dim], body, *results)

    result = empty(a.value, (*heads, queries, a.value.shape[-1]))
    logs = empty(a.value.to(FLOAT32), (*heads, queries, 1))
    result, logs = over_heads(0, lambda x: x, result, logs)
    return [result.reshape((*batch, *result.shape[-2:])), logs.reshape((*batch, queries))]


def _with_scaled_scores(a: Attention) -> list[Tensor]:
    """Float32 attention on the matrix unit. Its operands are scaled once, ahead of the loops."""
    (query, of_queries), (key, of_keys) = _in_range(a.query, -1), _in_range(a.key, -1)

    def adjust(scores: Tensor, of_rows: Tensor, of_columns: Tensor, *others: Tensor) -> Tensor:
        return a.adjust(scores * of_rows * of_columns, *others)

    others = of_queries * a.scale, of_keys.transpose(), *a.others
    scores = replace(a, query=query, key=key, scale=1, others=others, adjust=adjust)
    return _with_scaled_values(scores)


def _with_scaled_values(a: Attention) -> list[Tensor]:
    """The sums are carried in DL16, which has less range than bfloat16 and float32."""
    value, scales = _in_range(a.value, -2)
    result, logs = blockwise(replace(a, value=value))
    return [result.to(FLOAT32) * scales, logs]


def _in_range(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    x, scales = scaled(x.to(FLOAT32), [dim])
    return in_dl16(x.compact()).expand(x.shape), scales


def _divisor(number: int, limit: int) -> int:
    return max(n for n in range(1, max(min(number, limit), 1) + 1) if number % n == 0)


def _with_plain_heads(a: Attention) -> Attention:
    """With every tensor on the device, and leading dims along which each is plain or broadcast."""
    batch = a.shape[:-2]
    matrices = [x.expand((*batch, *x.shape[-2:])) for x in (a.query, a.key, a.value)]
    tensors = [x.with_view(x.view) for x in (*matrices, *(x.expand(a.shape) for x in a.others))]
    loops = common_loops([x.view._replace(dims=x.view.dims[:-2]) for x in tensors])
    heads = batch if loops is None else flat(loops)
    query, key, value, *others = (x.reshape((*heads, *x.shape[-2:])) for x in tensors)
    shape = (*heads, *a.shape[-2:])
    return replace(a, query=query, key=key, value=value, others=others, shape=shape)


def _tile(a: Attention, heads: Narrow, tiles: Tiles, trip: Trip, *results: Tensor) -> list[Tensor]:
    def rows(x: Tensor) -> Tensor:
        return trip.slice(heads(x), -2, tiles.size, tiles.start)

    query = rows(a.query).dense() if a.scale == 1 else rows(a.query) * a.scale
    key, recorded = _copy_single_head(heads(a.key), a.key), len(query.builder.steps)
    value = a.value.dense() if a.is_narrowly_long else _copy_single_head(heads(a.value), a.value)

    def absorb(blocks: Blocks, inner: Trip, *before: Tensor) -> list[Tensor]:
        def columns(x: Tensor, dim: int) -> Tensor:
            run = trip.slice(x, dim, blocks.size * blocks.trips, blocks.start, tiles.shift)
            return inner.slice(run, dim, blocks.size)

        scores = matmul(query, columns(key, -2).transpose()).to(a.dtype)
        scores = a.adjust(scores, *(columns(rows(x), -1) for x in a.others))
        scores = _within_band(scores, blocks, inner)
        return _absorbed(scores, columns(value, -2), *before)

    first, *others = tiles.blocks
    state = absorb(first, Trip(0, 1))
    if sum(blocks.trips for blocks in tiles.blocks) > SHORT_SUM:
        state += [x.full(x.shape, 0).wide() for x in state[1:]]
    for blocks in others:
        state = repeat(blocks.trips, partial(absorb, blocks), *state)
    top, total, sums, *_ = state
    total = maximum(total, 1) if a.is_safe else total
    parts = sums / total, top + log(total.to(FLOAT32))
    _settle_sticks(query.builder, recorded, prod(query.shape[:-1]), a.is_narrowly_long)
    return [written(whole, rows(whole), part) for whole, part in zip(results, parts, strict=True)]


def _copy_single_head(part: Tensor, whole: Tensor) -> Tensor:
    """The matrix unit cannot pick one head out of several, so that head is copied, once."""
    picks = any(whole.view.moves(n) and not part.view.moves(n) for n in range(whole.rank))
    return part.compact().dense().expand(part.shape) if picks else part


def _settle_sticks(builder: Builder, start: int, rows: int, crosswise: bool) -> None:
    """Rows lie along sticks, and each row's one number has a stick to itself.

    That is how a reduction leaves it and a broadcast wants it. In LX the room costs little,
    whereas packing such numbers goes by way of LPDDR5.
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
    """The device makes the mask, from the first and last key that each row sees in each block."""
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


def _absorbed(scores: Tensor, values: Tensor, *before: Tensor) -> list[Tensor]:
    """The top, the total and the sums, and then what the last two have lost, if that is kept."""
    # A floor spares a row that is hidden so far the NaN of -inf less -inf. Exports hold
    # bfloat16 as DL16, where its own lowest value is no higher than -inf.
    floor = before[0] if before else -(2.0**31) if scores.dtype == BFLOAT16 else lowest(scores)
    top = maximum(reduce("max", scores, [-1]), floor)
    terms = _exp_less(scores, top, values.dtype)
    parts = [reduce("sum", terms, [-1]), matmul(terms, values)]
    if not before:
        return [top, *parts]
    keep, kept, lost = _exp_less(before[0], top, values.dtype), before[1:3], before[3:]
    if not lost:
        return [top, *(old * keep + part for old, part in zip(kept, parts, strict=True))]
    pairs = [
        compensated_add(old * keep, error * keep, part)
        for old, error, part in zip(kept, lost, parts, strict=True)
    ]
    return [top, *(total for total, _ in pairs), *(error for _, error in pairs)]


def _exp_less(x: Tensor, top: Tensor, dtype: DType) -> Tensor:
    """`exp(x - top)`, to weigh values of this dtype. For 16-bit ones it is in DL16, as are the sums
    that follow from it. What overflows float16 gives 0 anyway."""
    if dtype == FLOAT32:
        return exp(x - top)
    if x.dtype == FLOAT32:
        return exp(x - top).to(FLOAT16).wide()
    return exp(pointwise("sub", x, top, dtype=FLOAT16).wide())
