"""The device ops that slide a window over a tensor, for convolution and pooling."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from ktir.compute import Compute, Subscript, plain_access
from ktir.dialect.aten import Slot
from ktir.dialect.verifiers import MAX_LOOPS
from ktir.opfuncs import OPFUNCS, Kind
from ktir.passes.torch_to_ktir import moves
from ktir.passes.torch_to_ktir.primitives import narrow_format
from ktir.passes.torch_to_ktir.tensor import Tensor
from ktir.passes.torch_to_ktir.values import NoLowering
from ktir.passes.torch_to_ktir.view import View

Ints = Sequence[int]

MAX_BLOCKS = 32


class Window(NamedTuple):
    """How one spatial dim is read: element `stride * position + dilation * tap - before`."""

    positions: int
    taps: int
    stride: int
    dilation: int
    before: int

    @property
    def reach(self) -> int:
        """Returns how many elements the windows span, from the first tap to the last."""
        return self.stride * (self.positions - 1) + self.dilation * (self.taps - 1) + 1


def windows_of(rank: int, out: Slot, *settings: Ints) -> list[Window]:
    """Makes windows from a kernel, stride, dilation and padding, each per dim or one for all."""
    columns = (tuple(values) * (rank // len(values)) for values in settings)
    return [Window(*fields) for fields in zip(out.shape[-rank:], *columns, strict=True)]


def borders(sizes: Ints, windows: Sequence[Window]) -> list[tuple[int, int]]:
    """Returns how far the windows reach before and after each dim. Later dims get no border."""
    pairs = zip(windows, sizes, strict=False)
    widths = [(w.before, max(w.reach - w.before - n, 0)) for w, n in pairs]
    return widths + [(0, 0)] * (len(sizes) - len(windows))


def bordered(
    x: Tensor, windows: Sequence[Window], value: float, dim: int | None = None, kept: Ints = ()
) -> Tensor:
    """Pads `x` with `value` as far as the windows reach, along its last dims or from `dim` on."""
    sizes = x.shape[-len(windows) if dim is None else dim :]
    return moves.pad(x, borders(sizes, windows), value, kept)


def cropped(x: Tensor, dim: int, window: Window) -> tuple[Tensor, Window]:
    """Cuts a tensor that has no border yet to what a window reaches, and adjusts the window."""
    start = min(max(-window.before, 0), x.shape[dim])
    stop = min(max(window.reach - window.before, start), x.shape[dim])
    return x.slice(dim, start, stop - start), window._replace(before=max(window.before, 0))


def at_tap(x: Tensor, dim: int, window: Window, tap: int) -> Tensor:
    """Takes the element that one tap reads in each window along a dim."""
    return x.slice(dim, tap * window.dilation, window.positions, window.stride)


def tap_blocks(x: Tensor, dim: int, window: Window) -> list[Tensor]:
    """Lists the windows along a dim in blocks of taps. That dim becomes positions and taps.

    Taps within one stride do not overlap the next window's, so they are a view. Five taps at
    stride 2 are the blocks [0, 1], [2, 3] and [4]. Too many blocks are one gather instead.
    """
    dim, (positions, taps, stride, dilation, _) = x.dim(dim), window
    width = stride if dilation == 1 and stride <= taps else 1
    if taps > width * MAX_BLOCKS:
        starts = moves.arange(x, 0, positions * stride, stride).unsqueeze(1)
        return [moves.take(x, dim, starts + moves.arange(x, 0, taps * dilation, dilation))]
    if width == 1:
        return [at_tap(x, dim, window, tap).unsqueeze(dim + 1) for tap in range(taps)]
    shape, blocks = (*x.shape[:dim], positions, stride, *x.shape[dim + 1 :]), []
    for first in range(0, taps, stride):
        count = min(stride, taps - first)  # a short block is the end of a whole one
        whole = x.slice(dim, first + count - stride, positions * stride).reshape(shape)
        blocks.append(whole.slice(dim + 1, stride - count, count))
    return blocks


@dataclass(eq=False)
class Loop:
    size: int
    reduced: bool = False
    needed: bool = False
    """Whether the OpFunc needs it even if its size is 1."""


def slide(
    name: str,
    windows: Sequence[Window],
    outer: Sequence[Loop],
    *operands: tuple[Tensor, Sequence[Loop]],
) -> Tensor:
    """Records one op over the `outer` loops, the windows' positions and their taps.

    An operand comes with the loop of each of its leading dims. The first operand's other dims
    have the windows, with their borders in place. A weight's other dims are the taps.
    """
    opfunc, tensors = OPFUNCS[name], [tensor for tensor, _ in operands]
    needed = [window.taps > 1 or opfunc.kind is Kind.WINDOW for window in windows]
    positions = [Loop(w.positions, needed=need) for w, need in zip(windows, needed, strict=True)]
    taps = [
        Loop(w.taps, reduced=True, needed=need) for w, need in zip(windows, needed, strict=True)
    ]
    loops = [loop for loop in (*outer, *positions, *taps) if loop.size > 1 or loop.needed]
    if len(loops) > MAX_LOOPS + (opfunc.kind is Kind.CONTRACTION):
        raise NoLowering("it has too many dims")

    format, buffers, accesses = narrow_format(*tensors), [], []
    sliding = [
        {p: w.stride, t: w.dilation if w.taps > 1 else 1}
        for w, p, t in zip(windows, positions, taps, strict=True)
    ]
    for (tensor, leading), last in zip(operands, (sliding, [{t: 1} for t in taps]), strict=False):
        subscripts = [
            Subscript(tuple((n, steps[loop]) for n, loop in enumerate(loops) if loop in steps))
            for steps in (*({loop: 1} for loop in leading), *last)
        ]
        dims = [dim for dim, size in enumerate(tensor.shape) if size > 1 or subscripts[dim].terms]
        view = tensor.operand(format)
        own = {view.own_dim(dim): dim for dim in dims}
        if own.keys() == set(range(len(view.buffer.shape))):
            dims = [own[n] for n in range(len(own))]  # it is its buffer, in some order
        else:
            view = tensor.stored_as(tuple(tensor.shape[dim] for dim in dims), format)
        buffers.append(view.buffer)
        accesses.append(tuple(subscripts[dim] for dim in dims))

    parallel = [n for n, loop in enumerate(loops) if not loop.reduced]
    compute = Compute(
        opfunc,
        tuple(loop.size for loop in loops),
        tuple(accesses),
        plain_access(parallel),
        tuple(n for n, loop in enumerate(loops) if loop.reduced),
        constants=(1 / prod(tap.size for tap in taps),) if opfunc.scale else (),
    )
    stored = tuple(loops[n].size for n in parallel)
    shape = tuple(loop.size for loop in (*outer, *positions) if not loop.reduced)
    x = tensors[0]
    return x.with_view(View.of(x.builder.compute(compute, buffers, stored, format), shape))
