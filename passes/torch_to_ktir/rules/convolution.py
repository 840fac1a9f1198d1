"""Convolution in one to three dims: plain, grouped, depthwise and transposed."""

from collections.abc import Sequence
from math import prod
from typing import Any

from ktir.dialect.aten import Slot
from ktir.passes.torch_to_ktir import moves
from ktir.passes.torch_to_ktir.primitives import matmul
from ktir.passes.torch_to_ktir.table import rule
from ktir.passes.torch_to_ktir.tensor import Tensor
from ktir.passes.torch_to_ktir.windows import Loop, Window, at_tap, bordered, slide, windows_of


def _convolve(x: Tensor, weight: Tensor, windows: Sequence[Window], groups: int) -> Tensor:
    """A batch of bordered inputs [N, C, ...] by a weight [O, C / groups, ...]."""
    (batch, channels, *space), (outputs, inputs, *kernel) = x.shape, weight.shape
    shape = (batch, outputs, *(w.positions for w in windows))
    if prod(kernel) == 1:
        for dim, window in enumerate(windows, 2):
            x = at_tap(x, dim, window, 0)
        rows = x.reshape((batch, groups, inputs, prod(shape[2:]))).transpose()
        columns = weight.reshape((groups, outputs // groups, inputs)).transpose()
        return matmul(rows, columns).transpose().reshape(shape)
    if len(windows) > 2:
        return _convolve_planes(x, weight, windows, groups).reshape(shape)
    if (
        len(windows) == 2
        and groups == 1
        and _tiles(windows[1], space[1])
        and kernel[1] > inputs > 1
    ):
        return _convolve_patches(x, weight, windows)
    image, group = Loop(batch), Loop(groups)
    if groups == channels == outputs > 1:
        operands = (x, [image, group]), (weight.select(1, 0), [group])
        return slide("depthwiseconv2dnative", windows, [image, group], *operands)
    if batch > 1 and groups > 1 and len(windows) == 2:  # one loop too many
        images = [_convolve(x.slice(0, n, 1), weight, windows, groups) for n in range(batch)]
        return moves.concatenate(images, 0)
    output, input = Loop(outputs // groups), Loop(inputs, reduced=True, needed=True)
    grouped = x.reshape((batch, groups, inputs, *space)), [image, group, input]
    filters = weight.reshape((groups, output.size, inputs, *kernel)), [group, output, input]
    return slide("conv2d", windows, [image, group, output, input], grouped, filters).reshape(shape)


def _tiles(window: Window, size: int) -> bool:
    return (window.stride, window.dilation, window.reach) == (window.taps, 1, size)


def _convolve_patches(x: Tensor, weight: Tensor, windows: Sequence[Window]) -> Tensor:
    """A few channels would leave most of a stick empty, so a patch's columns take their place."""
    (batch, channels, height, _), (rows, columns) = x.shape, windows
    patches = x.reshape((batch * channels, height, columns.positions, columns.taps))
    image, output, input = Loop(columns.positions), Loop(weight.shape[0]), Loop(columns.taps, True)
    result = slide(
        "conv2d",
        [Window(batch, channels, channels, 1, 0), rows],
        [image, output, input],
        (patches.permute((2, 3, 0, 1)), [image, input]),
        (weight.movedim(3, 1), [output, input]),
    )
    return result.permute((2, 1, 3, 0))


def _convolve_planes(x: Tensor, weight: Tensor, windows: Sequence[Window], groups: int) -> Tensor:
    """A third dim joins the batch, and its taps are added up one by one."""
    depth, total = windows[0], None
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
    result = _convolve(bordered(_batched(x, rank), windows, 0), weight, windows, groups)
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
    return _with_bias(_convolve(bordered(x, windows, 0), filters, windows, groups), bias, rank, out)


@rule("convolution")
def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *args: Any, out: Slot) -> Tensor:
    stride, padding, dilation, transposed, extra, groups = args
    if transposed:
        return conv_transpose(x, weight, bias, stride, padding, extra, groups, dilation, out=out)
    return conv(x, weight, bias, stride, padding, dilation, groups, out=out)
