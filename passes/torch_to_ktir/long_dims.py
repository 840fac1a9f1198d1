"""Reducing a dim that is too long for LX, as a time loop that carries the total."""

from collections.abc import Callable, Sequence
from math import prod

from ktir.machine.formats import F16
from ktir.passes.torch_to_ktir.dtypes import FLOAT32
from ktir.passes.torch_to_ktir.loops import Trip, repeat
from ktir.passes.torch_to_ktir.recompute import afresh, is_cheap
from ktir.passes.torch_to_ktir.tensor import Tensor, pointwise
from ktir.target import MAX_TRIPS, STICK_BYTES, Target

LX_SHARE = 4
"""A block takes one part in this many of LX."""
_COMBINE = {"sum": "add", "max": "maximum", "min": "minimum"}


def is_long(size: int, target: Target) -> bool:
    return size > 2 * _sticks(target)


def _sticks(target: Target) -> int:
    """Counts the sticks of a block, on all the cores together."""
    return max(target.lx_bytes * target.cores // (LX_SHARE * STICK_BYTES), F16.lanes)


def in_blocks(
    name: str, work: Callable[..., Tensor], *operands: tuple[Tensor, int]
) -> Tensor | None:
    """Gives a reduction's total in float32, or None unless its dim is long and need not be stored.

    Each operand comes with the dim that is reduced. A trip makes one block of the operands afresh,
    calls `work` on them, and combines what that gives with the total.
    """
    x, dim = operands[0]
    size, target = x.shape[dim], x.builder.target
    sticks = _sticks(target)
    avoidable = [each.view.buffer for each, _ in operands if is_cheap(each.view.buffer)]
    if not (avoidable and is_long(size, target)):
        return None
    rows = max(prod(buffer.shape) for buffer in avoidable) // size or 1
    block = max(sticks // max(rows, F16.lanes), -(-size // (MAX_TRIPS * F16.lanes))) * F16.lanes
    count, first = divmod(size - 2, block)  # an op cannot reduce a loop of one element

    def part(trip: Trip, start: int, length: int) -> Tensor:
        parts = [afresh(trip.slice(each, at, length, start)) for each, at in operands]
        return work(*(each.wide() if name == "sum" else each for each in parts)).to(FLOAT32)

    def step(trip: Trip, total: Tensor, *lost: Tensor) -> Sequence[Tensor]:
        term = part(trip, 0, block)
        return (
            compensated_add(total, lost[0], term)
            if lost
            else [pointwise(_COMBINE[name], total, term)]
        )

    total = part(Trip(0, 1), count * block, first + 2)
    lost = [total.full(total.shape, 0)] if name == "sum" else []
    return repeat(count, step, total, *lost)[0]


def compensated_add(total: Tensor, lost: Tensor, term: Tensor) -> tuple[Tensor, Tensor]:
    """Does one step of Kahan's summation. Returns the new total, and what rounding has lost."""
    term = term + lost
    after = total + term
    lost = term - (after - total)
    return after, pointwise("where3", pointwise("equal", lost, lost), lost, 0)  # not inf - inf
