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


def windows_of(rank: int, out: Slot, *settings: Ints) -> list[Window]:
    """From the kernel, stride, dilation and padding, each given per dim or once for all."""
    columns = (tuple(values) * (rank // len(values)) for values in settings)
    return [Window(*fields) for fields in zip(out.shape[-rank:], *columns, strict=True)]


def bordered(x: Tensor, windows: Sequence[Window], value: float) -> Tensor:
    sizes = x.shape[-len(windows) :]
    widths = [(w.before, w.reach - w.before - n) for w, n in zip(windows, sizes, strict=True)]
    return moves.pad(x, [(before, max(after, 0)) for before, after in widths], value)


def at_tap(x: Tensor, dim: int, window: Window, tap: int) -> Tensor:
    return x.slice(dim, tap * window.dilation, window.positions, window.stride)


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
    """One op over the `outer` loops, the windows' positions and their taps.

    An operand comes with the loop of each of its leading dims. The first operand's other dims
    have the windows, with their borders in place. A weight's other dims are the taps.
    """
    opfunc, tensors = OPFUNCS[name], [tensor for tensor, _ in operands]
    positions = [Loop(window.positions, needed=window.taps > 1) for window in windows]
    taps = [Loop(window.taps, reduced=True) for window in windows]
    loops = [loop for loop in (*outer, *positions, *taps) if loop.size > 1 or loop.needed]
    if len(loops) > MAX_LOOPS + (opfunc.kind is Kind.CONTRACTION):
        raise NoLowering("it has too many dims")

    format, buffers, accesses = narrow_format(*tensors), [], []
    sliding = [
        {p: w.stride, t: w.dilation} for w, p, t in zip(windows, positions, taps, strict=True)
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
