"""Making a slice of a pointwise result afresh, so that the whole of it is never stored.

If `y = a[:, None] * b[None]`, row `t` of `y` is `a[t] * b`. A time loop that reads it so leaves no
use for `y`.
"""

from math import prod

from ktir.compute import Access, plain_access
from ktir.dialect.verifiers import MAX_LOOPS
from ktir.opfuncs import Kind
from ktir.passes.torch_to_ktir.builder import Builder
from ktir.passes.torch_to_ktir.tensor import Tensor
from ktir.passes.torch_to_ktir.values import Computed, DeviceValue
from ktir.passes.torch_to_ktir.view import Axis, View

MAX_DEPTH = 8
"""No longer a chain of ops than this is done again."""


def afresh(part: Tensor) -> Tensor:
    """Returns the same slice, computed from slices of its operands where that pays."""
    return part.with_view(_afresh(part.builder, part.view, MAX_DEPTH))


def is_cheap(buffer: DeviceValue, depth: int = MAX_DEPTH) -> bool:
    """Tells whether making a buffer afresh moves fewer bytes than writing and reading it."""
    return is_pointwise(buffer) and _traffic(buffer, depth) < 2 * _bytes(buffer)


def _afresh(builder: Builder, view: View, depth: int) -> View:
    step, sizes = view.buffer, tuple(axis.size for axis in view.axes)
    if not (view.distinct < prod(step.shape) and len(sizes) <= MAX_LOOPS and is_cheap(step, depth)):
        return view
    assert isinstance(step, Computed)
    pairs = zip(step.operands, step.compute.inputs, strict=True)
    parts = [through(view.regroup(sizes), operand, access) for operand, access in pairs]
    if not all(part.nests() for part in parts):
        return view
    parts = [x if x.broadcasts else _afresh(builder, x, depth - 1) for x in parts]
    made = builder.apply(step.compute.opfunc, parts, step.format, (), step.compute.constants)
    return made.regroup(view.shape)


def through(view: View, operand: DeviceValue, access: Access) -> View:
    """Returns the view of an operand from which a pointwise op makes this view of its result."""
    moves: dict[int | None, tuple[int, int]] = {
        loop: (dim, step) for dim, s in enumerate(access) for loop, step in s.terms
    }

    def moved(axis: Axis) -> Axis:
        dim, step = moves.get(axis.dim, (None, 0))
        return Axis(axis.size, dim, step * axis.step)

    return View(
        operand,
        tuple(tuple(map(moved, axes)) for axes in view.dims),
        tuple(s.offset + sum(step * view.offsets[n] for n, step in s.terms) for s in access),
        tuple(
            (moves[loop][0], advance._replace(step=advance.step * moves[loop][1]))
            for loop, advance in view.advances
            if loop in moves
        ),
    )


def is_pointwise(step: DeviceValue) -> bool:
    """Whether one pointwise op made all of a buffer, so that a part of it can be made again."""
    if not isinstance(step, Computed) or step.into or step.loop or step.compute.index is not None:
        return False
    if step.compute.normalised is not None:  # the ops of a fused norm take whole rows
        return False
    is_plain = step.compute.result == plain_access(range(len(step.compute.sizes)))
    kind, is_narrow = step.compute.opfunc.kind, bool(step.compute.opfunc.packings)
    return is_plain and kind in (Kind.POINTWISE, Kind.CONVERSION) and not is_narrow


def _traffic(buffer: DeviceValue, depth: int) -> int:
    if not is_pointwise(buffer):
        return _bytes(buffer)
    assert isinstance(buffer, Computed)
    stored = 2 * _bytes(buffer)
    if not depth:
        return stored
    return min(stored, sum(_traffic(each, depth - 1) for each in set(buffer.operands)))


def _bytes(buffer: DeviceValue) -> int:
    return prod(buffer.shape) * buffer.format.bits // 8
