"""Max pooling that also gives where each maximum lies. Positions cost nothing if unused."""

from collections.abc import Sequence
from math import inf, prod

from ktir.dialect.aten import Slot
from ktir.passes.torch_to_ktir import moves
from ktir.passes.torch_to_ktir.dims import Along, last
from ktir.passes.torch_to_ktir.dtypes import FLOAT32, INT64
from ktir.passes.torch_to_ktir.primitives import reduce
from ktir.passes.torch_to_ktir.rules.arithmetic import equal, isnan, maximum, minimum
from ktir.passes.torch_to_ktir.rules.pooling import adaptive_pool
from ktir.passes.torch_to_ktir.table import OPS, rule
from ktir.passes.torch_to_ktir.tensor import Tensor, where
from ktir.passes.torch_to_ktir.windows import Ints, bordered, windows_of


def numbered(x: Tensor, rank: int) -> Tensor:
    """Gives the position of each element within the last `rank` dims."""
    space = x.shape[-rank:]
    return moves.arange(x, 0, prod(space)).to(FLOAT32).reshape(space)


def _first_maxima(x: Tensor, places: Tensor, members: Sequence[Tensor]) -> Tensor:
    """Gives the place of the first maximum in each window.

    For each of the last dims, `members[position, tap]` lists the elements of every window.
    """
    for dim, table in enumerate(members, -len(members)):
        x, places = moves.take(x, dim, table), moves.take(places, dim, table)
        best = reduce("max", x, [dim])
        first = reduce("min", where(maximum(equal(x, best), isnan(x)), places, inf), [dim])
        x, places = best.select(dim, 0), first.select(dim, 0)
    return Tensor(x.builder, places.shape, INT64, places.view)


def quotient(x: Tensor, divisor: int) -> Tensor:
    return x.aten("floor_divide.Scalar", divisor, shape=x.shape)


def _bins(x: Tensor, size: int, count: int) -> Tensor:
    """Lists the elements of `count` adaptive windows. A short window repeats its last element."""
    starts = quotient(moves.arange(x, 0, count * size, size), count)
    lasts = quotient(moves.arange(x, size - 1, (count + 1) * size - 1, size), count)
    taps = moves.arange(x, 0, -(-size // count) + 1)
    return minimum(starts.unsqueeze(1) + taps, lasts.unsqueeze(1))


def _register(rank: int) -> None:
    @rule(f"max_pool{rank}d_with_indices", dims=Along(last(rank)))
    def sliding(
        x: Tensor, kernel: Ints, stride: Ints, *settings: *tuple[Ints, Ints, bool], out: Slot
    ) -> list[Tensor]:
        padding, dilation, _ = settings
        windows = windows_of(rank, out, kernel, stride or kernel, dilation, padding)
        members = [
            moves.arange(x, 0, w.positions).unsqueeze(1) * w.stride
            + moves.arange(x, 0, w.taps) * w.dilation
            for w in windows
        ]
        places = bordered(numbered(x, rank), windows, inf)
        values = OPS[f"aten.max_pool{rank}d"].result(x, kernel, stride, *settings, out=out)
        return [values, _first_maxima(bordered(x, windows, -inf), places, members)]

    @rule(f"adaptive_max_pool{rank}d", dims=Along(last(rank)))
    def adaptive(x: Tensor, _: Ints, *, out: Slot) -> list[Tensor]:
        counts = out.shape[-rank:]
        members = [_bins(x, *pair) for pair in zip(x.shape[-rank:], counts, strict=True)]
        return [adaptive_pool("max", x, counts), _first_maxima(x, numbered(x, rank), members)]


for _rank in (1, 2, 3):
    _register(_rank)
