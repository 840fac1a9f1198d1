"""Matrix products in true float32, which the matrix unit does not have.

The vector unit multiplies every row of one operand by every row of the other, and then sums along
the sticks. Time loops take one block of the result at a time, so that its terms fit in LX:

    for each block of rows i, and of rows j:
        result[i, j] = sum(left[i, None, :] * right[None, j, :], -1)
"""

from collections.abc import Sequence
from functools import partial
from math import prod

from ktir.compute import Choice
from ktir.dialect.verifiers import MAX_LOOPS
from ktir.layout import round_up
from ktir.machine.formats import F16, F32
from ktir.opfuncs import OPFUNCS
from ktir.passes.torch_to_ktir import moves
from ktir.passes.torch_to_ktir.builder import Builder
from ktir.passes.torch_to_ktir.loops import Cut, Trip, empty, repeat, written
from ktir.passes.torch_to_ktir.tensor import Tensor
from ktir.passes.torch_to_ktir.values import Computed, Shape
from ktir.passes.torch_to_ktir.view import View, common_loops, flat
from ktir.target import Target

LX_SHARE = 2
"""A block's terms and sums take one part in this many of LX."""
FEWEST_TERMS = 1 << 16
"""A block may have this many on any target. With less, the trips would cost more than LX saves."""
FEWEST_SUMS = 16
"""A block has room for this many sums on each core, which limits how long one may be."""


def longest_sum(target: Target) -> int:
    """Returns the most terms that one sum should have, which is a whole number of sticks."""
    return 1 << (_room(target) // FEWEST_SUMS).bit_length() - 1


def in_runs(x: Tensor, count: int) -> Tensor:
    """Cuts the last dim into `count` runs of whole sticks, filled with zeros for lack of a mask.

    A dim that is broadcast comes back with size 1.
    """
    size = x.shape[-1]
    length = round_up(-(-size // count), F32.lanes)
    filled = moves.pad(x.compact([x.rank - 1]), [(0, count * length - size)], 0)
    return filled.reshape((*filled.shape[:-1], count, length))


def sum_of_products(left: Tensor, right: Tensor) -> Tensor | None:
    """Sums `left * right` along the last dim, or returns None if one op cannot walk their loops."""
    loops = common_loops([left.view, right.view])
    if loops is None or len(sizes := flat(loops)) > MAX_LOOPS:
        return None
    a, b = (x.with_view(x.view.regroup(sizes)) for x in (left, right))
    *_, lane = 0, *(dim for dim, size in enumerate(sizes[:-1]) if size > 1)
    block = _block(a, b, lane)
    if block == sizes[:-1]:
        return _sums(a, b).reshape(left.shape[:-1])

    def fill(dim: int, cut: Cut, result: Tensor) -> Tensor:
        if dim == len(block):
            result = written(result, cut(result), _sums(cut(a), cut(b)))
            if block[lane] == sizes[lane] or block[lane] % F32.lanes == 0:
                _along_last_loop(a.builder, result.view)  # or each sum would keep a whole stick
            return result

        def body(size: int, start: int, trip: Trip, result: Tensor) -> Sequence[Tensor]:
            return [fill(dim + 1, lambda x: trip.slice(cut(x), dim, size, start), result)]

        trips, rest = divmod(sizes[dim], block[dim])
        if rest == 1:  # which would have no loop to lie along a stick
            trips, rest = trips - 1, rest + block[dim]
        (result,) = repeat(trips, partial(body, block[dim], 0), result)
        return body(rest, sizes[dim] - rest, Trip(0, 1), result)[0] if rest else result

    return fill(0, lambda x: x, empty(a, (*sizes[:-1], 1))).reshape(left.shape[:-1])


def _sums(a: Tensor, b: Tensor) -> Tensor:
    """Records the `mul` and the `sum` of one block, and chooses their sticks.

    Both operands keep the summed dim along their sticks. In any other form one of them would take a
    stick for each element, and a weight would be stored so.

    But a sum of less than a stick, as in a low-rank adapter, would waste most of each. Then the
    result's last dim lies along the sticks, and the few elements of `a` do take one each.
    """
    builder, last, is_short = a.builder, [a.rank - 1], a.shape[-1] < F32.lanes
    terms = builder.apply(OPFUNCS["mul"], [b.view, a.view] if is_short else [a.view, b.view], F32)
    sums = builder.apply(OPFUNCS["sum"], [terms], F32, last)
    for view in terms, sums:
        _along_last_loop(builder, view, skipped=is_short)
    return a.with_view(sums)


def _along_last_loop(builder: Builder, view: View, skipped: int = 0) -> None:
    """Have the op that makes a view put its last loop along the sticks, or the one before."""
    step = view.buffer
    assert isinstance(step, Computed)
    builder.choices[step] = Choice(len(step.compute.sizes) - 1 - skipped)


def _room(target: Target) -> int:
    """Returns the number of a block's elements that one core may hold."""
    return max(target.lx_bytes // (LX_SHARE * F32.bits // 8), FEWEST_TERMS // target.cores)


def _block(a: Tensor, b: Tensor, lane: int) -> Shape:
    """Returns how much of each loop but the last a trip takes.

    Batches are cut first, since that has no operand read again. Then the block is kept about
    square, which reads the operands least often. The loop along the result's sticks, `lane`,
    keeps a whole stick for as long as any other can be cut.
    """
    *block, depth = a.shape
    target = a.builder.target
    most = _room(target) // (depth + F32.lanes) * target.cores  # a sum takes a stick

    def rank(dim: int) -> tuple[bool, bool, bool, int]:
        is_free, is_batch = (
            dim != lane or block[dim] > F32.lanes,
            a.view.moves(dim) == b.view.moves(dim),
        )
        return block[dim] > 1, is_free, is_batch, block[dim]

    while prod(block) > most:
        dim = max(range(len(block)), key=rank)
        block[dim] = _shorter(a.shape[dim], block[dim])
    return tuple(block)


def _shorter(size: int, length: int) -> int:
    """Returns the next block of a loop that is shorter than `length`.

    It is whole sticks or a power of two, so that cores share it evenly. If possible it divides the
    loop, so that no short block is left over.
    """
    power = 1 << (length - 1).bit_length() - 1
    sticks = range((length - 1) // F16.lanes * F16.lanes, power - 1, -F16.lanes)
    return next((each for each in sticks if size % each == 0), power)
