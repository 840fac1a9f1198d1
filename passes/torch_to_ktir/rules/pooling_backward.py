"""The gradients of pooling. Each element gathers from the few windows that cover it."""

from collections.abc import Sequence
from typing import NamedTuple

from ktir.dialect.aten import Slot
from ktir.passes.torch_to_ktir import moves
from ktir.passes.torch_to_ktir.dims import Along, last
from ktir.passes.torch_to_ktir.dtypes import FLOAT32
from ktir.passes.torch_to_ktir.primitives import reduce
from ktir.passes.torch_to_ktir.rules.argmax_pooling import numbered, quotient
from ktir.passes.torch_to_ktir.rules.arithmetic import equal, maximum, minimum
from ktir.passes.torch_to_ktir.table import rule
from ktir.passes.torch_to_ktir.tensor import Tensor, where
from ktir.passes.torch_to_ktir.windows import Ints, Window, windows_of


class Cover(NamedTuple):
    """Along one dim, element `i` lies in the windows from `first[i]` to `last[i]`."""

    first: Tensor
    last: Tensor
    most: int
    """No element lies in more windows."""
    tiles: bool
    """Whether the windows are of one size, and cover each element once."""

    @classmethod
    def sliding(cls, x: Tensor, size: int, w: Window) -> "Cover":
        at, extent = moves.arange(x, w.before, size + w.before), w.dilation * (w.taps - 1) + 1
        first = maximum(quotient(at + (w.stride - extent), w.stride), 0)
        last = minimum(quotient(at, w.stride), w.positions - 1)
        tiles = extent == w.stride and not w.before and w.reach == size
        return cls(first, last, min(-(-extent // w.stride), w.positions), tiles)

    @classmethod
    def adaptive(cls, x: Tensor, size: int, count: int) -> "Cover":
        at, tiles = moves.arange(x, 0, size * count, count), size % count == 0
        most = 1 if tiles else -(-count // size) + 1
        return cls(quotient(at, size), quotient(at + (count - 1), size), most, tiles)

    def spread(self, x: Tensor, dim: int) -> Tensor:
        """Replaces a dim of windows by two: the elements, and the windows that cover each."""
        dim, size = x.dim(dim), self.first.shape[0]
        before, count, after = x.shape[:dim], x.shape[dim], x.shape[dim + 1 :]
        if self.tiles:
            repeated = x.unsqueeze(dim + 1).expand((*before, count, size // count, *after))
            return repeated.reshape((*before, size, 1, *after))
        windows = self.first.unsqueeze(1) + moves.arange(x, 0, self.most)
        covers = (windows <= self.last.unsqueeze(1)).reshape(windows.shape + (1,) * len(after))
        return where(covers, moves.take(x, dim, minimum(windows, count - 1)), 0)


def _of_means(grad: Tensor, covers: Sequence[Cover], divisors: Sequence[Tensor]) -> Tensor:
    """Gives the gradient of average pooling. `divisors` has each window's length in each dim."""
    for dim, (cover, divisor) in enumerate(zip(covers, divisors, strict=True), -len(covers)):
        share = (1 / divisor.to(FLOAT32)).to(grad.dtype).reshape(divisor.shape + (1,) * (-1 - dim))
        grad = reduce("sum", cover.spread(grad * share, dim), [dim]).select(dim, 0)
    return grad


def _of_maxima(grad: Tensor, x: Tensor, indices: Tensor, covers: Sequence[Cover]) -> Tensor:
    """Gives each element the gradients of the windows whose maximum it was."""
    rank, indices = len(covers), indices.to(FLOAT32)
    for dim, cover in enumerate(covers, -rank):
        grad, indices = cover.spread(grad, dim), cover.spread(indices, dim)
    places = numbered(x, rank).reshape([n for size in x.shape[-rank:] for n in (size, 1)])
    shares = where(equal(indices, places), grad, 0)
    return reduce("sum", shares, range(-1, -2 * rank, -2)).reshape(x.shape)


def _register(rank: int) -> None:
    def sliding(grad: Tensor, x: Tensor, *settings: Ints) -> tuple[list[Window], list[Cover]]:
        windows = windows_of(rank, Slot(grad.shape, grad.dtype), *settings)
        pairs = zip(x.shape[-rank:], windows, strict=True)
        return windows, [Cover.sliding(x, size, window) for size, window in pairs]

    def adaptive(grad: Tensor, x: Tensor) -> list[Cover]:
        return [Cover.adaptive(x, x.shape[dim], grad.shape[dim]) for dim in range(-rank, 0)]

    @rule(f"max_pool{rank}d_with_indices_backward", dims=Along(last(rank)))
    def of_max(
        grad: Tensor, x: Tensor, kernel: Ints, stride: Ints, *args: *tuple[Ints, Ints, bool, Tensor]
    ) -> Tensor:
        padding, dilation, _, indices = args
        _, covers = sliding(grad, x, kernel, stride or kernel, dilation, padding)
        return _of_maxima(grad, x, indices, covers)

    @rule(f"adaptive_max_pool{rank}d_backward", dims=Along(last(rank)))
    def of_adaptive_max(grad: Tensor, x: Tensor, indices: Tensor) -> Tensor:
        return _of_maxima(grad, x, indices, adaptive(grad, x))

    @rule(f"avg_pool{rank}d_backward", dims=Along(last(rank)))
    def of_average(
        grad: Tensor,
        x: Tensor,
        kernel: Ints,
        stride: Ints,
        *args: *tuple[Ints, bool, bool, int | None],
    ) -> Tensor:
        padding, _, count_padding, divisor = args
        windows, covers = sliding(grad, x, kernel, stride or kernel, [1], padding)
        lengths = []
        for size, w in zip(x.shape[-rank:], windows, strict=True):
            margin = w.before if count_padding else 0
            starts = moves.arange(x, 0, w.positions) * w.stride - w.before
            length = minimum(starts + w.taps, size + margin) - maximum(starts, -margin)
            lengths.append(length if divisor is None else length.full((1,), 1))
        return _of_means(grad, covers, lengths) / (divisor or 1)

    @rule(f"_adaptive_avg_pool{rank}d_backward", dims=Along(last(rank)))
    def of_adaptive_average(grad: Tensor, x: Tensor) -> Tensor:
        lengths = []
        for size, count in zip(x.shape[-rank:], grad.shape[-rank:], strict=True):
            at = moves.arange(x, 0, count * size, size)
            lengths.append(quotient(at + (size + count - 1), count) - quotient(at, count))
        return _of_means(grad, adaptive(grad, x), lengths)


for _rank in (2, 3):
    _register(_rank)
