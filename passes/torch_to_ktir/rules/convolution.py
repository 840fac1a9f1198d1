"""Convolution in one to three dims: plain, grouped, depthwise and transposed.

Whatever the back end's own convolutions do not take is a product of patches and filters.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

from ktir.conformance import MAX_DEPTHWISE_TAPS, MAX_TAPS
from ktir.dialect.aten import Slot
from ktir.formats import F16, F32
from ktir.passes.torch_to_ktir import moves
from ktir.passes.torch_to_ktir.primitives import matmul, reduce
from ktir.passes.torch_to_ktir.table import rule
from ktir.passes.torch_to_ktir.tensor import Tensor
from ktir.passes.torch_to_ktir.windows import (
    Loop,
    Window,
    at_tap,
    bordered,
    slide,
    tap_blocks,
    windows_of,
)
from ktir.target import STICK_BYTES


def _convolve(x: Tensor, weight: Tensor, windows: Sequence[Window], groups: int) -> Tensor:
    """A batch of inputs [N, C, ...] by a weight [O, C / groups, ...]."""
    (batch, channels, *_), (outputs, inputs, *kernel) = x.shape, weight.shape
    shape = (batch, outputs, *(w.positions for w in windows))
    if prod(kernel) == 1:
        x = bordered(x, windows, 0)
        for dim, window in enumerate(windows, 2):
            x = at_tap(x, dim, window, 0)
        rows = x.reshape((batch, groups, inputs, prod(shape[2:]))).transpose()
        columns = weight.reshape((groups, outputs // groups, inputs)).transpose()
        return matmul(rows, columns).transpose().reshape(shape)
    if len(windows) > 2:
        return _convolve_planes(x, weight, windows, groups).reshape(shape)
    if len(windows) == 1:
        line = Window(positions=1, taps=1, stride=1, dilation=1, before=0)
        return _convolve(x.unsqueeze(2), weight.unsqueeze(2), [line, *windows], groups).select(2, 0)
    image = Loop(batch)
    if groups == channels == outputs > 1:
        if x.format is F32 or not _suits_opfunc(x, weight, windows, MAX_DEPTHWISE_TAPS):
            filters = weight.reshape((groups, 1, 1, prod(kernel)))
            return reduce("sum", _patches(x, windows, groups).wide() * filters, [-1]).reshape(shape)
        group = Loop(groups)
        operands = (bordered(x, windows, 0), [image, group]), (weight.select(1, 0), [group])
        return slide("depthwiseconv2dnative", windows, [image, group], *operands)
    if (
        groups == 1
        and _suits_opfunc(x, weight, windows, MAX_TAPS)
        and _fills_cores(x, weight, windows)
    ):
        output, input = Loop(outputs), Loop(inputs, reduced=True, needed=True)
        operands = (bordered(x, windows, 0), [image, input]), (weight, [output, input])
        return slide("conv2d", windows, [image, output, input], *operands).reshape(shape)
    filters = weight.movedim(1, -1).reshape((groups, 1, outputs // groups, inputs * prod(kernel)))
    return matmul(_patches(x, windows, groups), filters.transpose()).movedim(-1, 2).reshape(shape)


def _suits_opfunc(x: Tensor, weight: Tensor, windows: Sequence[Window], most_taps: int) -> bool:
    """The back end takes no gap in a convolution, so no time loop could shorten its spans."""
    sticks = -(-max(x.shape[1], weight.shape[0]) // F16.lanes)
    rows = max(x.shape[0] * prod(window.reach for window in windows), prod(weight.shape[1:]))
    is_small = 2 * sticks * rows * STICK_BYTES <= x.builder.target.span_bytes
    return is_small and all(
        w.taps == 1 or (w.taps <= most_taps and w.dilation == 1) for w in windows
    )


def _fills_cores(x: Tensor, weight: Tensor, windows: Sequence[Window]) -> bool:
    """Whether `conv2d` is the faster form. It pads the channels to whole sticks, and with a
    stride, cores may not share its rows and columns."""
    strided = any(window.stride > 1 for window in windows)
    shares = x.shape[0] * -(-weight.shape[0] // F16.lanes)
    return 2 * x.shape[1] >= F16.lanes and (not strided or 2 * shares >= x.builder.target.cores)


def _patches(x: Tensor, windows: Sequence[Window], groups: int) -> Tensor:
    """[N, groups, rows, columns, K], where K counts a window's taps and then a group's channels.

    The dims are unfolded in turn, so a 7x7 window takes 14 copies at most, and not 49.
    """
    x = x.reshape((x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])).movedim(2, -1)
    for dim, window in reversed(list(enumerate(windows, 2))):
        x = bordered(x, [window], 0, dim)
        blocks = [block.movedim(dim + 1, -2) for block in tap_blocks(x, dim, window)]
        x = moves.concatenate([b.reshape((*b.shape[:-2], prod(b.shape[-2:]))) for b in blocks], -1)
        x = x.merged(-1)
    return x


def _convolve_planes(x: Tensor, weight: Tensor, windows: Sequence[Window], groups: int) -> Tensor:
    """A third dim joins the batch, and its taps are added up one by one."""
    depth, total = windows[0], None
    x = bordered(x, [depth], 0, 2)
    for tap in range(depth.taps):
        planes = at_tap(x, 2, depth, tap).movedim(2, 1).wide()
        images = planes.reshape((prod(planes.shape[:2]), *planes.shape[2:]))
        part = _convolve(images, weight.select(2, tap), windows[1:], groups)
        total = part if total is None else total + part
    assert total is not None
    return total.reshape((x.shape[0], depth.positions, *total.shape[1:])).movedim(1, 2)


def _with_bias(result: Tensor, bias: Tensor | None, rank: int, out: Slot) -> Tensor:
    result = result.reshape(out.shape)
    return result if bias is None else result + bias.reshape((*bias.shape, *(1,) * rank))


def _batched(x: Tensor, rank: int) -> Tensor:
    return x if x.rank == rank + 2 else x.unsqueeze(0)


@rule("conv1d", "conv2d", "conv3d", "conv1d.padding", "conv2d.padding", "conv3d.padding")
def conv(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any, out: Slot) -> Tensor:
    stride, padding, dilation, groups = settings
    rank = weight.rank - 2
    windows = windows_of(rank, out, weight.shape[2:], stride, dilation, [0])
    if isinstance(padding, str):
        padding = [w.dilation * (w.taps - 1) // 2 if padding == "same" else 0 for w in windows]
    windows = windows_of(rank, out, weight.shape[2:], stride, dilation, padding)
    result = _convolve(_batched(x, rank), weight, windows, groups)
    return _with_bias(result, bias, rank, out)


@rule("conv_transpose1d", "conv_transpose2d.input", "conv_transpose3d.input")
def conv_transpose(
    x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any, out: Slot
) -> Tensor:
    """A convolution of the input, spread out by the stride, with the kernel flipped."""
    stride, padding, _, groups, dilation = settings
    inputs, outputs, *kernel = weight.shape
    x = _batched(x, rank := len(kernel))
    given = windows_of(rank, out, kernel, stride, dilation, padding)
    spread = [
        range(0, (n - 1) * w.stride + 1, w.stride) for n, w in zip(x.shape[2:], given, strict=True)
    ]
    zeros = x.full((*x.shape[:2], *(positions.stop for positions in spread)), 0)
    x = moves.update(zeros, [*map(range, x.shape[:2]), *spread], x)
    windows = [w._replace(stride=1, before=w.dilation * (w.taps - 1) - w.before) for w in given]
    swapped = weight.reshape((groups, inputs // groups, outputs, *kernel)).transpose(1, 2)
    filters = swapped.reshape((groups * outputs, inputs // groups, *kernel))
    filters = moves.flip(filters, range(2, 2 + rank))
    return _with_bias(_convolve(x, filters, windows, groups), bias, rank, out)


@rule("convolution")
def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *args: Any, out: Slot) -> Tensor:
    stride, padding, dilation, transposed, extra, groups = args
    if transposed:
        return conv_transpose(x, weight, bias, stride, padding, extra, groups, dilation, out=out)
    return conv(x, weight, bias, stride, padding, dilation, groups, out=out)
