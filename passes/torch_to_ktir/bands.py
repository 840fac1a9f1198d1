"""Masks that are diagonal bands, and the blocks of attention's scores that they leave."""

from collections.abc import Iterator
from itertools import groupby
from math import inf
from typing import Any, NamedTuple

import numpy as np

from ktir.layout import round_up
from ktir.machine.formats import F16
from ktir.passes.torch_to_ktir.dtypes import BOOL, DType, limits_of
from ktir.passes.torch_to_ktir.tensor import Tensor
from ktir.passes.torch_to_ktir.values import Host, HostWork, Shape

LANES = F16.lanes
_FAR = 1 << 40


class Band(NamedTuple):
    """Query `i` sees key `j` if `low <= j - i <= high`. `Band(high=0)` is causal."""

    low: int = -_FAR
    high: int = _FAR

    def __and__(self, other: "Band") -> "Band":
        return Band(max(self.low, other.low), min(self.high, other.high))

    def seen(self, queries: int, keys: int) -> np.ndarray[Any, Any]:
        """How many keys each query sees."""
        rows = np.arange(queries)
        return (np.minimum(rows + self.high + 1, keys) - np.maximum(rows + self.low, 0)).clip(0)


class Stripe(NamedTuple):
    """A constant that holds one number inside a band, and another outside it."""

    band: Band
    inside: float
    outside: float

    def where(self, value: float, shape: tuple[int, ...]) -> Band | None:
        """The band in which it holds a value, if that is one."""
        (low, high), (height, width) = self.band, shape[-2:]
        if self.inside == value:
            return Band() if self.outside == value else self.band
        if self.outside == value and (low <= 1 - height or high >= width - 1):
            return Band(low=high + 1) if low <= 1 - height else Band(high=low - 1)
        return None


def _made_by(host: Host) -> tuple[str, tuple[Any, ...]]:
    """The op behind a host tensor and its arguments, looking through what only adds dims."""
    if not isinstance(host.source, HostWork):
        return "", (host,)
    stem, args = host.source.call.name.split(".")[1], host.source.call.args
    keeps = stem in ("expand", "reshape") and args[0].shape[-2:] in (host.shape[-2:], ())
    return _made_by(args[0]) if keeps else (stem, args)


def number_in(x: Tensor | Host | float) -> float | None:
    """The one value of a constant such as `ones`."""
    if isinstance(x, Tensor):
        return None if x.host is None else number_in(x.host)
    if not isinstance(x, Host):
        return x
    stem, args = _made_by(x)
    if stem not in ("", "to") or args[0].literal is None or args[0].shape:
        return None
    return float(args[0].literal.astype(x.dtype))


def stripe_of(host: Host | None, shape: tuple[int, ...]) -> Stripe | None:
    """The front end spells every such constant as `where(ones.tril(high).triu(low), a, b)`."""
    if host is None or host.shape[-2:] != shape[-2:] or _made_by(host)[0] != "where":
        return None
    test, *values = _made_by(host)[1]
    limits: dict[str, int] = {}
    while isinstance(test, Host) and (stem := _made_by(test)[0]) in {"tril", "triu"} - {*limits}:
        test, limits[stem] = _made_by(test)[1]
    inside, outside = map(number_in, values)
    if len(limits) < 2 or test.shape != shape[-2:] or not number_in(test):
        return None
    band = Band(limits["triu"], limits["tril"])
    return None if inside is None or outside is None else Stripe(band, inside, outside)


def band_hidden_by(
    band: Band | None, fill: float | None, shape: Shape, dtype: DType, is_masked: bool
) -> Band | None:
    """The band, if scores of `fill` outside it count for nothing in a softmax.

    A dtype's lowest number hides a key as -inf does, unless the query sees no other. That
    may be so of any query, if another mask has been applied already.
    """
    if band is None or fill is None or fill > float(limits_of(dtype).min):
        return None
    return band if fill == -inf or (not is_masked and band.seen(*shape[-2:]).all()) else None


def band_added_by(mask: Tensor, shape: Shape, is_masked: bool = False) -> Band | None:
    """The band of an additive mask that holds zeros in it, and hides all else."""
    if (stripe := stripe_of(mask.host, shape)) is None:
        return None
    return band_hidden_by(stripe.where(0, shape), min(stripe[1:]), shape, mask.dtype, is_masked)


def split_mask(mask: Tensor, shape: tuple[int, ...]) -> tuple[Band, list[Tensor]]:
    """A boolean mask as a band and the other tests that must hold too, such as one for padding."""
    if mask.host is None:
        return Band(), [mask]
    if (stripe := stripe_of(mask.host, shape)) and (own := stripe.where(1, shape)):
        return own, []
    stem, args = _made_by(mask.host)
    if stem not in ("__and__", "bitwise_and", "logical_and") or any(
        not isinstance(arg, Host) or arg.dtype != BOOL for arg in args
    ):
        return Band(), [mask]
    (left, these), (right, those) = (split_mask(Tensor.of(mask.builder, x), shape) for x in args)
    return (Band(), [mask]) if left & right == Band() else (left & right, these + those)


class Blocks(NamedTuple):
    """`trips` blocks of `size` keys from `start`."""

    start: int
    size: int
    trips: int
    band: Band
    """Counted from the tile's first query and from `start`. A limit that cuts no block is far."""


class Tiles(NamedTuple):
    """`trips` tiles of `size` queries from `start`, whose keys move on by `shift` each time."""

    start: int
    size: int
    trips: int
    blocks: tuple[Blocks, ...]
    shift: int


def tiles_of(band: Band, queries: int, keys: int, height: int, width: int) -> Iterator[Tiles]:
    """Runs of tiles that are alike, so that one time loop can serve each run.

    Under a causal mask no two are. Under a sliding window all but the first few are.
    """
    shift = 0 if band == Band() else height

    def alike(start: int) -> tuple[int, tuple[Blocks, ...]]:
        size, moved = min(height, queries - start), start // height * shift
        blocks = _blocks(band, start, size, keys, width)
        return size, tuple(each._replace(start=each.start - moved) for each in blocks)

    for (size, _), run in groupby(range(0, queries, height), alike):
        first, *others = run
        yield Tiles(first, size, 1 + len(others), _blocks(band, first, size, keys, width), shift)


def _blocks(band: Band, first: int, size: int, keys: int, width: int) -> tuple[Blocks, ...]:
    """Those that a tile of queries sees, in whole sticks. The first is a lone one."""
    last = first + size - 1
    start = min(max(first + band.low, 0), keys - 1) // LANES * LANES
    stop = min(round_up(max(last + band.high + 1, start + 1), LANES), keys)
    # Every query of the tile sees the keys between these two.
    begin = min(round_up(max(last + band.low, start), LANES), stop)
    end = stop if first + band.high + 1 >= stop else (first + band.high + 1) // LANES * LANES
    spans = [(start, begin), (begin, end), (end, stop)] if begin < end else [(start, stop)]
    runs = []
    for low, high in ((low, high) for low, high in spans if low < high):
        even = min(round_up(-(-(high - low) // -(-(high - low) // width)), LANES), high - low)
        count, rest = divmod(high - low, even)
        runs += [(low, even, count), *([(high - rest, rest, 1)] if rest else [])]
    (at, length, count), *others = sorted(runs, key=lambda run: run[2] > 1)
    runs = [(at, length, 1), *others, *([(at + length, length, count - 1)] if count > 1 else [])]
    runs.sort(key=lambda run: run[2] > 1)  # or a lone block's scores would wait out a time loop

    def seen_from(at: int, span: int) -> Band:
        low, high = band.low + first - at, band.high + first - at
        return Band(low if low + size > 1 else -_FAR, high if high < span - 1 else _FAR)

    return tuple(Blocks(at, n, count, seen_from(at, n * count)) for at, n, count in runs)
