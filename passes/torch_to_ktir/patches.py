"""An image's patches: a row for each window, so that a convolution becomes a product."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from math import prod

from ktir.machine.formats import F16
from ktir.passes.torch_to_ktir import moves
from ktir.passes.torch_to_ktir.tensor import Tensor
from ktir.passes.torch_to_ktir.values import Host, Upload
from ktir.passes.torch_to_ktir.windows import Window, bordered, borders, tap_blocks

MAX_GROWTH = 32
"""How many times larger than an input the upload of its patches may be."""
MAX_COPIES = 9


def patches(x: Tensor, windows: Sequence[Window], groups: int) -> Tensor:
    """Gives [N, groups, rows, columns, K], where K counts taps and then a group's channels."""
    x = x.reshape((x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])).movedim(2, -1)
    taps = [window.taps for window in windows if window.taps > 1]
    if x.shape[-1] % F16.lanes == 0 and len(taps) > 1 and prod(taps) <= MAX_COPIES:
        return _tap_by_tap(x, windows)
    return _dim_by_dim(x, windows)


def uploaded_patches(x: Tensor, windows: Sequence[Window]) -> Tensor | None:
    """Gives one group's patches, made on the way to the card, if the image is a model's input."""
    host, sent = _input_of(x), prod(window.positions * window.taps for window in windows)
    if host is None or sent > MAX_GROWTH * prod(x.shape[2:]):
        return None
    return _in_upload(Tensor.of(x.builder, x.builder.prepared(host, x.shape)), windows)


def _input_of(x: Tensor) -> Host | None:
    """Gives the input of the model that has just these elements, in this order."""
    buffer = x.view.buffer
    if not isinstance(buffer, Upload) or not x.view.is_row_major or x.view.advances:
        return None
    host = buffer.host
    return host if (host.kind, host.dtype, host.mutated) == ("input", x.dtype, False) else None


def _in_upload(x: Tensor, windows: Sequence[Window]) -> Tensor:
    """Has the host make the patches, for which it only moves elements and adds a border of zeros.

    On the device, 3 channels would fill a twentieth of each stick, and a step of 2 along the sticks
    would take a restickify.
    """
    x = x.movedim(1, -1)
    widths = borders(x.shape[1:-1], windows)
    sides = (n + sum(width) for n, width in zip(x.shape[1:-1], widths, strict=True))
    added = (0, 0, *(n for width in reversed(widths) for n in width))
    x = x.aten("constant_pad_nd", added, 0, shape=(x.shape[0], *sides, x.shape[-1]))
    for dim, window in enumerate(windows, 1):
        length = window._replace(positions=1).reach
        shape = (*x.shape[:dim], window.positions, *x.shape[dim + 1 :], length)
        x = x.slice(dim, 0, window.reach).aten("unfold", dim, length, window.stride, shape=shape)
        x = x.slice(-1, 0, window.taps, window.dilation)
    last = len(windows) + 1
    x = x.movedim(last, -1).reshape((x.shape[0], 1, *x.shape[1:last], prod(x.shape[last:])))
    return replace(x.dense(), host=None)  # so that all arithmetic on them is the device's


def _tap_by_tap(x: Tensor, windows: Sequence[Window]) -> Tensor:
    """Makes the patches with one copy for each tap, so that each element is written once.

    LPDDR5 is slow to give every other stick. So at a stride of 2, a dim of 56 is first stored as
    28 frames of 2, and a tap reads one of the 2 in adjacent frames.
    """
    (batch, groups, *sides, channels), parts = x.shape, []
    frames = [w.stride if n % w.stride == 0 else 1 for n, w in zip(sides, windows, strict=True)]
    shape, widths, reads = [batch, groups], [], []
    for side, frame, window in zip(sides, frames, windows, strict=True):
        before, after = (-(-n // frame) for n in borders([side], [window])[0])
        first = before * frame - window.before
        shape += [side // frame, frame]
        widths += [(before, after), (0, 0)]
        reads.append([divmod(first + tap * window.dilation, frame) for tap in range(window.taps)])
    x = moves.pad(x.reshape((*shape, channels)), [*widths, (0, 0)], 0)
    for starts in product(*reads):
        part = x
        for n, (start, phase) in enumerate(starts):
            count, step = windows[n].positions, windows[n].stride // frames[n]
            part = part.slice(2 + n, start, count, step).select(3 + n, phase)
        parts.append(part)
    return moves.concatenate(parts, -1)


def _dim_by_dim(x: Tensor, windows: Sequence[Window]) -> Tensor:
    """Makes the patches one dim after another, so a 7x7 window takes at most 14 copies, not 49."""
    for dim, window in reversed(list(enumerate(windows, 2))):
        x = bordered(x, [window], 0, dim)
        blocks = [block.movedim(dim + 1, -2) for block in tap_blocks(x, dim, window)]
        x = moves.concatenate([b.reshape((*b.shape[:-2], prod(b.shape[-2:]))) for b in blocks], -1)
        x = x.merged(-1)
    return x
