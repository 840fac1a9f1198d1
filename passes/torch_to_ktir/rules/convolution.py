"""Convolution in one to three dims: plain, grouped, depthwise and transposed.

What the back end's own convolutions do not take is cut into some that they do, or else is a
product of patches and filters.
"""

from collections.abc import Sequence
from math import isqrt, prod

from ktir.dialect.aten import Call, Slot
from ktir.machine.backend_checks import MAX_DEPTHWISE_TAPS, MAX_TAPS
from ktir.machine.formats import F16, F32
from ktir.passes.torch_to_ktir import moves
from ktir.passes.torch_to_ktir.dims import Convolution
from ktir.passes.torch_to_ktir.patches import patches, uploaded_patches
from ktir.passes.torch_to_ktir.primitives import matmul, reduce, scaled
from ktir.passes.torch_to_ktir.table import Place, rule
from ktir.passes.torch_to_ktir.tensor import Tensor
from ktir.passes.torch_to_ktir.windows import (
    MAX_BLOCKS,
    Ints,
    Loop,
    Window,
    at_tap,
    bordered,
    cropped,
    slide,
    windows_of,
)
from ktir.target import STICK_BYTES

MAX_PIECES = 128
"""A filter is cut into at most this many pieces that the back end's own convolution takes."""


def _convolve(x: Tensor, weight: Tensor, windows: Sequence[Window], groups: int) -> Tensor:
    """Convolves inputs of [N, C, ...] with a weight of [O, C / groups, ...].

    It picks the first form that suits. Most forms make a simpler convolution, and call this again.
    """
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
    is_depthwise = groups == channels == outputs > 1
    is_plain = groups == 1 and (x.format is not F32 or x.builder.options.rounds_products)
    suits = x.format is not F32 if is_depthwise else is_plain and _fills_cores(x, weight, windows)
    # `conv2d` must send its result through LPDDR5, which costs more than reading smaller patches.
    are_small = 2 * channels < F16.lanes or channels * prod(kernel) <= outputs
    if groups == 1 and are_small and (sent := uploaded_patches(x, windows)):
        return _by_patches(sent, weight).reshape(shape)
    if suits and (result := _by_opfunc(x, weight, windows, groups)) is not None:
        return result.reshape(shape)
    if is_plain and (sizes := _frame_sizes(x, weight, windows)):
        return _by_frames(x, weight, windows, sizes)
    sticks = batch * prod(shape[2:]) * prod(kernel) * -(-channels // F16.lanes)
    if moves.is_bulky(x, sticks):
        return _by_halves(x, weight, windows, groups, kernel.index(max(kernel)), 1)
    if is_depthwise:
        filters = weight.reshape((groups, 1, 1, prod(kernel)))
        return reduce("sum", patches(x, windows, groups).wide() * filters, [-1]).reshape(shape)
    return _by_patches(patches(x, windows, groups), weight).reshape(shape)


def _by_patches(rows: Tensor, weight: Tensor) -> Tensor:
    groups, outputs = rows.shape[1], weight.shape[0]
    filters = weight.movedim(1, -1).reshape((groups, 1, outputs // groups, rows.shape[-1]))
    return matmul(rows, filters.transpose()).movedim(-1, 2)


def _by_opfunc(x: Tensor, weight: Tensor, windows: Sequence[Window], groups: int) -> Tensor | None:
    """Makes a plain or depthwise convolution of images from the back end's own, if it can."""
    most_taps = MAX_TAPS if groups == 1 else MAX_DEPTHWISE_TAPS
    if prod(-(-window.taps // most_taps) for window in windows) > MAX_PIECES:
        return None
    for n, window in enumerate(windows):
        if window.taps > 1 and window.dilation > 1:
            return _by_phases(x, weight, windows, groups, n) if window.stride == 1 else None
    for n, window in enumerate(windows):
        if window.taps > most_taps:
            return _by_halves(x, weight, windows, groups, n, most_taps)
    # The back end takes no gap in a convolution, so no time loop could shorten its spans.
    sticks = -(-max(x.shape[1], weight.shape[0]) // F16.lanes)
    most_rows = x.builder.target.span_bytes // (2 * sticks * STICK_BYTES)
    rows = x.shape[0] * prod(window.reach for window in windows)
    if prod(weight.shape[1:]) > most_rows:
        return None
    if rows > most_rows:
        return _by_bands(x, weight, windows, groups, rows // most_rows + 1)
    if x.format is not F32:
        return _slide(x, weight, windows, groups)
    (x, of_images), (weight, of_filters) = scaled(x, [1, 2, 3]), scaled(weight, [1, 2, 3])
    return _slide(x, weight, windows, groups) * (of_images * of_filters.transpose(0, 1))


def _slide(x: Tensor, weight: Tensor, windows: Sequence[Window], groups: int) -> Tensor:
    spatial = (2, 3) if groups > 1 else ()  # The depthwise op loops over both, however short.
    x, image, output = (
        bordered(x, windows, 0, kept=spatial),
        Loop(x.shape[0]),
        Loop(weight.shape[0]),
    )
    if groups > 1:
        operands = (x, [image, output]), (weight.select(1, 0), [output])
        return slide("depthwiseconv2dnative", windows, [image, output], *operands)
    input = Loop(x.shape[1], reduced=True, needed=True)
    operands = (x, [image, input]), (weight, [output, input])
    return slide("conv2d", windows, [image, output, input], *operands)


def _convolve_part(
    x: Tensor, weight: Tensor, windows: Sequence[Window], groups: int, n: int, part: Window
) -> Tensor:
    """Convolves with `part` in place of window `n`."""
    x, part = cropped(x, 2 + n, part)
    return _convolve(x, weight, [*windows[:n], part, *windows[n + 1 :]], groups)


def _by_phases(x: Tensor, weight: Tensor, windows: Sequence[Window], groups: int, n: int) -> Tensor:
    """Turns a dilated convolution into a plain one of more images.

    With a dilation of 2, the even rows and the odd rows are two images, and neither is dilated.
    """
    dim, (positions, taps, _, phases, _) = 2 + n, windows[n]
    plain = Window(-(-positions // phases), taps, 1, 1, 0)
    x = bordered(x, [windows[n]._replace(positions=plain.positions * phases)], 0, dim)
    x = x.slice(dim, 0, plain.reach * phases)
    x = x.reshape((*x.shape[:dim], plain.reach, phases, *x.shape[dim + 1 :])).movedim(dim + 1, 1)
    images = x.reshape((x.shape[0] * phases, *x.shape[2:]))
    y = _convolve_part(images, weight, windows, groups, n, plain)
    y, after = y.reshape((*x.shape[:2], *y.shape[1:])).movedim(1, dim + 1), y.shape[dim + 1 :]
    return y.reshape((*y.shape[:dim], plain.positions * phases, *after)).slice(dim, 0, positions)


def _frame_sizes(x: Tensor, weight: Tensor, windows: Sequence[Window]) -> list[int] | None:
    """Returns the sizes of the frames for `_by_frames`, or None if another form is better.

    That form's zero weights spread an infinity over a frame as NaN. So without `fast_math` it is
    only for a filter that has no other good form.
    """
    (batch, channels, *_), (rows, columns) = x.shape, windows
    if any(window.dilation > 1 for window in windows):
        return None
    if 2 * channels < F16.lanes and rows.taps == columns.stride == 1 and columns.taps > MAX_BLOCKS:
        return [rows.stride, F16.lanes]
    overlaps = all(w.taps > w.stride > 1 or w.taps == w.stride == 1 for w in windows)
    is_light = batch * rows.positions * columns.positions > weight.shape[0]
    if not (x.builder.options.fast_math and overlaps and is_light):
        return None
    count = max(isqrt(F16.lanes // (channels * rows.stride * columns.stride)), 1)
    return [window.stride * min(count, window.positions) for window in windows]


def _by_frames(x: Tensor, weight: Tensor, windows: Sequence[Window], sizes: list[int]) -> Tensor:
    """Convolves at a stride of 1, after making each frame of samples the channels of a position.

    With frames of 4 at a stride of 2, each gives 2 outputs. The weight from its sample `i` to its
    output `o`, `t` frames on, is tap `4t + i - 2o` of the filter, or else 0.
    """
    framed, counts = [], [size // w.stride for size, w in zip(sizes, windows, strict=True)]
    for dim, window, size, count in zip((2, 4), windows, sizes, counts, strict=True):
        before = -(-window.before // size)
        lead = before * size - window.before
        taps = -(-(lead + size - window.stride + window.taps) // size)
        framed.append(Window(-(-window.positions // count), taps, 1, 1, before))
        x = moves.pad(x.movedim(dim, -1), [(0, -x.shape[dim] % size)], 0).movedim(-1, dim)
        x = x.reshape((*x.shape[:dim], x.shape[dim] // size, size, *x.shape[dim + 1 :]))
        starts = moves.arange(x, size, 0, -window.stride).unsqueeze(1)
        padded = moves.pad(weight.movedim(2, -1), [(size + lead, taps * size - window.taps)], 0)
        weight = moves.take(padded, -1, moves.arange(x, 0, taps * size) + starts)
        weight = weight.reshape((*weight.shape[:-1], taps, size))
    (batch, inputs, height, _, width, _), outputs = x.shape, weight.shape[0]
    x = x.permute((0, 3, 5, 1, 2, 4)).reshape((batch, prod(sizes) * inputs, height, width))
    filters = weight.permute((2, 5, 0, 4, 7, 1, 3, 6))
    filters = filters.reshape((prod(counts) * outputs, x.shape[1], *filters.shape[-2:]))
    is_line = framed[0] == Window(height, 1, 1, 1, 0)
    if is_line and framed[1].taps == 2 and filters.shape[0] < x.shape[1]:
        y = _by_shifts(x, filters, framed[1])
    else:
        y = _convolve(x.dense(), filters, framed, 1)
    y = y.reshape((batch, *counts, outputs, *y.shape[2:])).permute((0, 3, 4, 1, 5, 2))
    y = y.reshape((batch, outputs, prod(y.shape[2:4]), prod(y.shape[4:])))
    return y.slice(2, 0, windows[0].positions).slice(3, 0, windows[1].positions)


def _by_shifts(x: Tensor, weight: Tensor, window: Window) -> Tensor:
    """Convolves along rows by multiplying the whole image by each tap, and shifting the products.

    `conv2d` sends its image and its result through LPDDR5. Here only a shifted product goes there.
    """
    rows, parts = x.movedim(1, -1).wide(), []
    for tap in range(window.taps):
        product = matmul(rows, weight.select(3, tap).select(2, 0).transpose())
        before = window.before - tap
        after = max(window.positions - before - x.shape[3], 0)
        whole = moves.pad(product, [(max(before, 0), after), (0, 0)], 0)
        parts.append(whole.slice(2, max(-before, 0), window.positions))
    return sum(parts[1:], parts[0]).movedim(-1, 1)


def _by_halves(
    x: Tensor, weight: Tensor, windows: Sequence[Window], groups: int, n: int, grain: int
) -> Tensor:
    """Adds the convolutions with each half of a filter, which is cut at a multiple of `grain`."""
    window, halves = windows[n], []
    middle = -(-window.taps // (2 * grain)) * grain
    for first, taps in (0, middle), (middle, window.taps - middle):
        part = window._replace(taps=taps, before=window.before - first * window.dilation)
        filters = weight.slice(2 + n, first, taps)
        halves.append(_convolve_part(x.wide(), filters, windows, groups, n, part))
    return halves[0] + halves[1]


def _by_bands(
    x: Tensor, weight: Tensor, windows: Sequence[Window], groups: int, count: int
) -> Tensor | None:
    """Joins about `count` convolutions, each of a part of the batch or else of the longer side."""
    n = max(range(len(windows)), key=lambda n: windows[n].positions)
    batch, window = x.shape[0], windows[n]
    if count > MAX_BLOCKS or (batch == 1 and count * window.taps > window.positions):
        return None
    if batch > 1:
        parts = (x.slice(0, first, size) for first, size in _shares(batch, count))
        return moves.concatenate([_convolve(part, weight, windows, groups) for part in parts], 0)
    bands = (
        window._replace(positions=size, before=window.before - first * window.stride)
        for first, size in _shares(window.positions, count)
    )
    results = [_convolve_part(x, weight, windows, groups, n, band) for band in bands]
    return moves.concatenate(results, 2 + n)


def _shares(size: int, count: int) -> list[tuple[int, int]]:
    """Cuts `size` into at most `count` parts, and gives the start and the length of each."""
    length = -(-size // count)
    return [(first, min(length, size - first)) for first in range(0, size, length)]


def _fills_cores(x: Tensor, weight: Tensor, windows: Sequence[Window]) -> bool:
    """Whether `conv2d` is the faster form. It pads the channels to whole sticks, and with a
    stride, cores may not share its rows and columns."""
    strided = any(window.stride > 1 for window in windows)
    shares = x.shape[0] * -(-weight.shape[0] // F16.lanes)
    return 2 * x.shape[1] >= F16.lanes and (not strided or 2 * shares >= x.builder.target.cores)


def _convolve_planes(x: Tensor, weight: Tensor, windows: Sequence[Window], groups: int) -> Tensor:
    """Convolves in three dims, as a sum of convolutions of planes: one for each tap in depth."""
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


def _macs(call: Call, transposed: bool = False) -> int:
    """One filter meets each element of the result, or of a transposed convolution's input."""
    x, weight, *_ = call.args
    return int((prod(x.shape) if transposed else call.size) * prod(weight.shape[1:]))


@rule(
    "conv1d",
    "conv2d",
    "conv3d",
    "conv1d.padding",
    "conv2d.padding",
    "conv3d.padding",
    dims=Convolution(),
    place=Place.DEVICE,
    macs=_macs,
)
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *settings: *tuple[Ints, Ints | str, Ints, int],
    out: Slot,
) -> Tensor:
    stride, padding, dilation, groups = settings
    rank = weight.rank - 2
    windows = windows_of(rank, out, weight.shape[2:], stride, dilation, [0])
    if isinstance(padding, str):
        padding = [w.dilation * (w.taps - 1) // 2 if padding == "same" else 0 for w in windows]
    windows = windows_of(rank, out, weight.shape[2:], stride, dilation, padding)
    result = _convolve(_batched(x, rank), weight, windows, groups)
    return _with_bias(result, bias, rank, out)


@rule(
    "conv_transpose1d",
    "conv_transpose2d.input",
    "conv_transpose3d.input",
    macs=lambda call: _macs(call, transposed=True),
)
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *settings: *tuple[Ints, Ints, Ints, int, Ints],
    out: Slot,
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


@rule(
    "convolution",
    dims=Convolution(),
    place=Place.DEVICE,
    macs=lambda call: _macs(call, transposed=call.args[6]),
)
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *args: *tuple[Ints, Ints, Ints, bool, Ints, int],
    out: Slot,
) -> Tensor:
    stride, padding, dilation, transposed, extra, groups = args
    if transposed:
        return conv_transpose(x, weight, bias, stride, padding, extra, groups, dilation, out=out)
    return conv(x, weight, bias, stride, padding, dilation, groups, out=out)
