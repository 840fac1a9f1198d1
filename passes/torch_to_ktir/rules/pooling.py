"""Max, average and adaptive pooling in one to three dims."""

import functools
from collections.abc import Sequence
from itertools import cycle
from math import inf, prod

from ktir.dialect.aten import Slot
from ktir.machine.formats import F32
from ktir.passes.torch_to_ktir import moves
from ktir.passes.torch_to_ktir.dims import Along, MaxPool, last
from ktir.passes.torch_to_ktir.dtypes import FLOAT32
from ktir.passes.torch_to_ktir.primitives import reduce
from ktir.passes.torch_to_ktir.rules.arithmetic import maximum, minimum
from ktir.passes.torch_to_ktir.table import rule
from ktir.passes.torch_to_ktir.tensor import Tensor
from ktir.passes.torch_to_ktir.windows import (
    Ints,
    Loop,
    Window,
    at_tap,
    bordered,
    slide,
    tap_blocks,
    windows_of,
)

MAX_OVERLAP = 4


def _pool(name: str, x: Tensor, windows: Sequence[Window]) -> Tensor:
    """Gives the "max" or the "sum" of each window of a bordered tensor, one dim after another."""
    for dim, window in enumerate(windows, x.rank - len(windows)):
        x = _pool_along(name, x, dim, window)
    return x


def _pool_along(name: str, x: Tensor, dim: int, window: Window) -> Tensor:
    """Pools along one dim. Where windows overlap much, a pass over neighbours halves the taps."""
    combine = maximum if name == "max" else Tensor.__add__
    if window.taps <= MAX_OVERLAP * window.stride:
        parts = [reduce(name, b, [dim + 1]).select(dim + 1, 0) for b in tap_blocks(x, dim, window)]
        return functools.reduce(combine, parts)
    step, count = window.dilation, x.shape[dim] - window.dilation
    pairs = combine(x.slice(dim, 0, count), x.slice(dim, step, count))
    even = _pool_along(name, pairs, dim, window._replace(taps=window.taps // 2, dilation=2 * step))
    return combine(even, at_tap(x, dim, window, window.taps - 1)) if window.taps % 2 else even


def _window_means(x: Tensor, windows: Sequence[Window]) -> Tensor:
    """Gives the mean of each window, by `avgpoolfwd` where that applies.

    That takes windows over two dims of 16-bit data. Torch-Spyre describes them rightly to several
    cores only if they tile the image.
    """
    tiles = all(1 < window.taps == window.stride for window in windows)
    if len(windows) == 2 and tiles and x.format is not F32:
        outer = [Loop(size) for size in x.shape[:-2]]
        return slide("avgpoolfwd", windows, outer, (x, outer))
    return _pool("sum", x.precise(), windows) / prod(window.taps for window in windows)


def _max_pool(rank: int) -> None:
    @rule(f"max_pool{rank}d", dims=MaxPool(last(rank)))
    def lower(
        x: Tensor, kernel: Ints, stride: Ints, *settings: *tuple[Ints, Ints, bool], out: Slot
    ) -> Tensor:
        padding, dilation, _ = settings
        windows = windows_of(rank, out, kernel, stride or kernel, dilation, padding)
        return _pool("max", bordered(x, windows, -inf), windows).reshape(out.shape)


MOST_NARROW_TAPS = 1024
"""A larger window that is cut short has a mean, and a correction, beyond the range of 16 bits."""


def _avg_pool(rank: int) -> None:
    @rule(f"avg_pool{rank}d", dims=Along(last(rank)))
    def lower(
        x: Tensor, kernel: Ints, stride: Ints, padding: Ints, *args: int | None, out: Slot
    ) -> Tensor:
        count_padding, divisor = args[1], args[2] if rank > 1 else None
        # Under `ceil_mode` a lone window may be far larger than the input and its padding.
        sides = zip(x.shape[-rank:], cycle(kernel), cycle(padding or [0]))
        taps = [min(each, size + 2 * margin) for size, each, margin in sides]
        windows = windows_of(rank, out, taps, stride or kernel, [1], padding)
        if args[0] and prod(taps) > MOST_NARROW_TAPS:
            x = x.to(FLOAT32)
        mean = _window_means(bordered(x, windows, 0), windows).reshape(out.shape)
        if divisor is not None:
            return mean * (prod(w.taps for w in windows) / float(divisor))
        # The mean is over the whole window, so correct those that are cut short.
        correction: Tensor | float = 1
        for dim, w in enumerate(windows, -rank):
            margin = w.before if count_padding else 0
            low, high = -margin, x.shape[dim] + margin
            if low > -w.before or w.reach - w.before > high:
                starts = moves.arange(x, 0, w.positions) * w.stride - w.before
                counts = minimum(starts + w.taps, high) - maximum(starts, low)
                factor = w.taps / counts.to(FLOAT32)
                correction = factor.reshape((w.positions, *(1,) * (-1 - dim))) * correction
        return mean * (correction.to(x.dtype) if isinstance(correction, Tensor) else 1)


def adaptive_pool(name: str, x: Tensor, sizes: Ints) -> Tensor:
    """Reduce each of the last dims to this many bins, which overlap if they do not divide it."""
    for dim, bins in enumerate(sizes, x.rank - len(sizes)):
        size, shape = x.shape[dim], (*x.shape[:dim], bins, *x.shape[dim + 1 :])
        if size % bins == 0:
            split = x.reshape((*shape[: dim + 1], size // bins, *shape[dim + 1 :]))
            x = reduce(name, split, [dim + 1]).reshape(shape)
        elif bins % size == 0:
            repeated = x.unsqueeze(dim + 1).expand(
                (*x.shape[: dim + 1], bins // size, *shape[dim + 1 :])
            )
            x = repeated.reshape(shape)
        else:
            edges = [(n * size // bins, -(-(n + 1) * size // bins)) for n in range(bins)]
            x = moves.concatenate(
                [reduce(name, x.slice(dim, a, b - a), [dim]) for a, b in edges], dim
            )
    return x


@rule("adaptive_avg_pool1d", dims=Along(last(1)))
@rule("adaptive_avg_pool2d", dims=Along(last(2)))
@rule("adaptive_avg_pool3d")
@rule("_adaptive_avg_pool2d", dims=Along(last(2)))
@rule("_adaptive_avg_pool3d", dims=Along(last(3)))
def adaptive_avg_pool(x: Tensor, sizes: Ints) -> Tensor:
    return adaptive_pool("mean", x, sizes)


for _rank in (1, 2, 3):
    _max_pool(_rank)
    _avg_pool(_rank)
