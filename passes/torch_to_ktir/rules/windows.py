"""Convolution and pooling in one or two dims, on the OpFuncs that slide a window."""

from collections.abc import Sequence
from math import inf, prod
from typing import Any, NamedTuple

from ktir.compute import Compute, Subscript, plain_access
from ktir.dialect.aten import Slot
from ktir.dialect.verifiers import MAX_LOOPS
from ktir.opfuncs import OPFUNCS, Kind
from ktir.passes.torch_to_ktir import moves
from ktir.passes.torch_to_ktir.dtypes import FLOAT32
from ktir.passes.torch_to_ktir.primitives import matmul, narrow_format, reduce
from ktir.passes.torch_to_ktir.rules.arithmetic import maximum, minimum
from ktir.passes.torch_to_ktir.table import rule
from ktir.passes.torch_to_ktir.tensor import Tensor
from ktir.passes.torch_to_ktir.values import NoLowering
from ktir.passes.torch_to_ktir.view import View

Ints = Sequence[int]


class Window(NamedTuple):
    """How one spatial dim is read: element `stride * position + dilation * tap - before`."""

    positions: int
    taps: int
    stride: int
    dilation: int
    before: int

    @property
    def reach(self) -> int:
        return self.stride * (self.positions - 1) + self.dilation * (self.taps - 1) + 1


def _windows(rank: int, out: Slot, *settings: Ints) -> list[Window]:
    """From the kernel, stride, dilation and padding, each given per dim or once for all."""
    columns = (tuple(values) * (rank // len(values)) for values in settings)
    return [Window(*fields) for fields in zip(out.shape[-rank:], *columns, strict=True)]


def _bordered(x: Tensor, windows: Sequence[Window], value: float) -> Tensor:
    sizes = x.shape[-len(windows) :]
    widths = [(w.before, w.reach - w.before - n) for w, n in zip(windows, sizes, strict=True)]
    return moves.pad(x, [(before, max(after, 0)) for before, after in widths], value)


def _slide(name: str, x: Tensor, weight: Tensor | None, windows: Sequence[Window]) -> Tensor:
    """One op over `x`, whose last dims have the windows, and whose borders are in place.

    A weight has a dim for each of the others, then for `conv2d` one for the output channels, and
    then the taps. `conv2d` reduces the last of those other dims.
    """
    opfunc, lead = OPFUNCS[name], x.rank - len(windows)
    contracts = opfunc.kind is Kind.CONTRACTION
    format = narrow_format(x) if weight is None else narrow_format(x, weight)
    channels = [weight.shape[lead]] if weight is not None and contracts else []
    sizes = [
        *x.shape[:lead],
        *channels,
        *(w.positions for w in windows),
        *(w.taps for w in windows),
    ]
    taps = range(len(sizes) - len(windows), len(sizes))
    positions = [tap - len(windows) for tap in taps]
    # Loops of size 1 go, except the reduced channels and the position of a window that has taps.
    needed = {p for p, w in zip(positions, windows, strict=True) if w.taps > 1}
    needed |= {lead - 1} if contracts else set()
    loops = [dim for dim, size in enumerate(sizes) if size > 1 or dim in needed]
    if len(loops) > MAX_LOOPS + contracts:
        raise NoLowering("it has too many dims")

    def operand(tensor: Tensor, terms: list[list[tuple[int, int]]]) -> tuple[View, Any]:
        """A tensor whose dims are each walked by these (dim of the op, step) pairs."""
        kept = [[(loops.index(dim), step) for dim, step in t if dim in loops] for t in terms]
        dims = [dim for dim, size in enumerate(tensor.shape) if kept[dim] or size > 1]
        view = tensor.stored_as(tuple(tensor.shape[dim] for dim in dims), format)
        return view, tuple(Subscript(tuple(kept[dim])) for dim in dims)

    slid = [
        [(p, w.stride), (t, w.dilation)] for p, t, w in zip(positions, taps, windows, strict=True)
    ]
    operands = [operand(x, [[(dim, 1)] for dim in range(lead)] + slid)]
    if weight is not None:
        dims = [*range(lead + contracts), *taps]
        shared = [
            size != sizes[dim] or (dim == 0) for dim, size in zip(dims, weight.shape, strict=True)
        ]
        operands.append(
            operand(weight, [[] if s else [(d, 1)] for d, s in zip(dims, shared, strict=True)])
        )
    reduced = [*([lead - 1] if contracts else []), *taps]
    parallel = [n for n, dim in enumerate(loops) if dim not in reduced]
    compute = Compute(
        opfunc,
        tuple(sizes[dim] for dim in loops),
        tuple(access for _, access in operands),
        plain_access(parallel),
        tuple(n for n, dim in enumerate(loops) if dim in reduced),
        constants=(1 / prod(w.taps for w in windows),) if opfunc.scale else (),
    )
    stored = tuple(compute.sizes[loop] for loop in parallel)
    buffer = x.builder.compute(compute, [view.buffer for view, _ in operands], stored, format)
    shape = tuple(size for dim, size in enumerate(sizes) if dim not in reduced)
    return x.with_view(View.of(buffer, shape))


def _at_tap(x: Tensor, dim: int, window: Window, tap: int) -> Tensor:
    return x.slice(dim, tap * window.dilation, window.positions, window.stride)


def _convolve(x: Tensor, weight: Tensor, windows: Sequence[Window], groups: int) -> Tensor:
    """A batch of bordered inputs [N, C, ...] by a weight [O, C / groups, ...]."""
    (batch, channels, *space), (outputs, inputs, *kernel) = x.shape, weight.shape
    shape = (batch, outputs, *(w.positions for w in windows))
    if prod(kernel) == 1:
        for dim, window in enumerate(windows, 2):
            x = _at_tap(x, dim, window, 0)
        rows = x.reshape((batch, groups, inputs, prod(shape[2:]))).transpose()
        columns = weight.reshape((groups, outputs // groups, inputs)).transpose()
        return matmul(rows, columns).transpose().reshape(shape)
    if len(windows) > 2:
        return _convolve_planes(x, weight, windows, groups).reshape(shape)
    if groups == channels == outputs > 1:
        return _slide("depthwiseconv2dnative", x, weight.reshape((1, groups, *kernel)), windows)
    if batch > 1 and groups > 1 and len(windows) == 2:  # one loop too many
        images = [_convolve(x.slice(0, n, 1), weight, windows, groups) for n in range(batch)]
        return moves.concatenate(images, 0)
    filters = weight.reshape((1, groups, outputs // groups, inputs, *kernel)).transpose(2, 3)
    grouped = x.reshape((batch, groups, inputs, *space))
    return _slide("conv2d", grouped, filters, windows).reshape(shape)


def _convolve_planes(x: Tensor, weight: Tensor, windows: Sequence[Window], groups: int) -> Tensor:
    """A third dim joins the batch, and its taps are added up one by one."""
    depth, total = windows[0], None
    for tap in range(depth.taps):
        planes = _at_tap(x, 2, depth, tap).movedim(2, 1).wide()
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
    windows = _windows(rank, out, weight.shape[2:], stride, dilation, [0])
    if isinstance(padding, str):
        padding = [w.dilation * (w.taps - 1) // 2 if padding == "same" else 0 for w in windows]
    windows = _windows(rank, out, weight.shape[2:], stride, dilation, padding)
    result = _convolve(_bordered(_batched(x, rank), windows, 0), weight, windows, groups)
    return _with_bias(result, bias, rank, out)


@rule("conv_transpose1d", "conv_transpose2d.input", "conv_transpose3d.input")
def conv_transpose(
    x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any, out: Slot
) -> Tensor:
    """A convolution of the input, spread out by the stride, with the kernel flipped."""
    stride, padding, _, groups, dilation = settings
    inputs, outputs, *kernel = weight.shape
    x = _batched(x, rank := len(kernel))
    given = _windows(rank, out, kernel, stride, dilation, padding)
    spread = [
        range(0, (n - 1) * w.stride + 1, w.stride) for n, w in zip(x.shape[2:], given, strict=True)
    ]
    zeros = x.full((*x.shape[:2], *(positions.stop for positions in spread)), 0)
    x = moves.update(zeros, [*map(range, x.shape[:2]), *spread], x)
    windows = [w._replace(stride=1, before=w.dilation * (w.taps - 1) - w.before) for w in given]
    swapped = weight.reshape((groups, inputs // groups, outputs, *kernel)).transpose(1, 2)
    filters = swapped.reshape((groups * outputs, inputs // groups, *kernel))
    filters = moves.flip(filters, range(2, 2 + rank))
    return _with_bias(
        _convolve(_bordered(x, windows, 0), filters, windows, groups), bias, rank, out
    )


@rule("convolution")
def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *args: Any, out: Slot) -> Tensor:
    stride, padding, dilation, transposed, extra, groups = args
    if transposed:
        return conv_transpose(x, weight, bias, stride, padding, extra, groups, dilation, out=out)
    return conv(x, weight, bias, stride, padding, dilation, groups, out=out)


def _pool(name: str, x: Tensor, windows: Sequence[Window]) -> Tensor:
    """Pool a bordered tensor. Windows are separable, so a third dim is a second op."""
    if len(windows) > 2:
        x = _pool(name, x.reshape((prod(x.shape[:-3]), *x.shape[-3:])), windows[1:])
        return _pool(name, x.movedim(1, -1), windows[:1]).movedim(-1, 1)
    if any(window.taps > 1 for window in windows):
        return _slide(name, x, None, windows)
    for dim, window in enumerate(windows, -len(windows)):
        x = _at_tap(x, dim, window, 0)
    return x


def _max_pool(rank: int) -> None:
    @rule(f"max_pool{rank}d")
    def lower(x: Tensor, kernel: Ints, stride: Ints, *settings: Any, out: Slot) -> Tensor:
        padding, dilation, _ = settings
        windows = _windows(rank, out, kernel, stride or kernel, dilation, padding)
        return _pool("maxpoolfwd", _bordered(x, windows, -inf), windows).reshape(out.shape)


def _avg_pool(rank: int) -> None:
    @rule(f"avg_pool{rank}d")
    def lower(x: Tensor, kernel: Ints, stride: Ints, *settings: Any, out: Slot) -> Tensor:
        padding, _, count_padding, divisor = (*settings, None)[:4]
        windows = _windows(rank, out, kernel, stride or kernel, [1], padding)
        mean = _pool("avgpoolfwd", _bordered(x, windows, 0), windows).reshape(out.shape)
        if divisor is not None:
            return mean * (prod(w.taps for w in windows) / divisor)
        # The OpFunc divides by the whole window, so correct those that are cut short.
        correction: Any = 1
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


@rule("adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d")
@rule("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def adaptive_avg_pool(x: Tensor, sizes: Ints) -> Tensor:
    return adaptive_pool("mean", x, sizes)


for _rank in (1, 2, 3):
    _max_pool(_rank)
    _avg_pool(_rank)
