"""Time loops, for rules that do the same to one part of a tensor after another.

A running sum of the rows of `x`, and each of its values on the way:

    def step(trip, total, totals):
        total = total + trip.select(x, 0)
        return total, trip.write(totals, 0, total.unsqueeze(0))

    total, totals = repeat(len(x), step, x.full(x.shape[1:], 0), empty(x, x.shape))

The body is lowered once. What in it depends on no trip is done before the loop.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from ktir.compute import Advance
from ktir.passes.torch_to_ktir.builder import storage_shape
from ktir.passes.torch_to_ktir.tensor import Tensor
from ktir.passes.torch_to_ktir.values import Carried, DeviceValue, Final, NoLowering, Repeat, Shape
from ktir.passes.torch_to_ktir.view import View
from ktir.target import MAX_TRIPS

Cut = Callable[[Tensor], Tensor]
"""Takes out of a tensor the part that the present trip works on."""


@dataclass(frozen=True)
class Trip:
    """Stands for each of the `count` trips of one time loop."""

    depth: int
    count: int

    def slice(
        self, x: Tensor, dim: int, size: int, start: int = 0, step: int | None = None
    ) -> Tensor:
        """Takes `size` elements of a dim from `start + trip * step`. The default step is `size`."""
        dim, step = x.dim(dim), size if step is None else step
        if self.count == 1 or not step:
            return x.slice(dim, start, size)
        view = self._moving(x.view, dim, size, start, step)
        view = view or self._moving(x.with_view(x.view).merged(dim).view, dim, size, start, step)
        assert view is not None
        return x.with_view(view)

    def select(self, x: Tensor, dim: int, backwards: bool = False) -> Tensor:
        """Takes one position of a dim on each trip, and drops that dim."""
        dim = x.dim(dim)
        row = self.slice(x, dim, 1, *((x.shape[dim] - 1, -1) if backwards else ()))
        return row.reshape(x.shape[:dim] + x.shape[dim + 1 :])

    def write(
        self, whole: Tensor, dim: int, part: Tensor, start: int = 0, step: int | None = None
    ) -> Tensor:
        """Returns a carried tensor with `part` written where `slice` would read as much."""
        dim = whole.dim(dim)
        size = part.shape[dim]
        place = self._moving(whole.view, dim, size, start, size if step is None else step)
        if place is None:
            raise NoLowering("it writes a tensor of too many dims in a time loop")
        return written(whole, whole.with_view(place), part)

    def _moving(self, view: View, dim: int, size: int, start: int, step: int) -> View | None:
        """Returns a view that advances with each trip, or None if no fixed step will do."""
        trips = (0, min(1, self.count - 1), self.count - 1)
        first, second, last = (view.slice(dim, start + trip * step, size) for trip in trips)
        if not (first and second and last) or not first.dims == second.dims == last.dims:
            return None
        moves = [b - a for a, b in zip(first.offsets, second.offsets, strict=True)]
        ends = (at + move * trips[-1] for at, move in zip(first.offsets, moves, strict=True))
        if tuple(ends) != last.offsets:
            return None
        own = ((n, Advance(self.depth, move, self.count)) for n, move in enumerate(moves) if move)
        return first._replace(advances=(*first.advances, *own))


def empty(like: Tensor, shape: Shape) -> Tensor:
    """Returns a tensor with no contents, for a loop to write its results into."""
    return like.with_view(View.of(DeviceValue(storage_shape(shape), like.format), shape))


def _finished(x: Tensor) -> Tensor:
    """Has the loop that gives a tensor run now, so that it does not come between later ops."""
    if isinstance(x.view.buffer, Final):
        x.builder.steps.append(x.view.buffer)
    return x


def written(whole: Tensor, place: Tensor, part: Tensor) -> Tensor:
    """Returns `whole` as it is after `part` has been copied to `place`, which is a view of it."""
    source = part.to(whole.dtype).operand(whole.view.buffer.format).expand(place.shape)
    return whole.with_view(whole.view._replace(buffer=whole.builder.copy(source, place.view)))


def repeat(count: int, body: Callable[..., Sequence[Tensor]], *carried: Tensor) -> list[Tensor]:
    """Records a time loop of `count` trips, and returns the carried tensors after the last.

    `body(trip, *carried)` gives the tensors for the next trip, each of which keeps its shape and
    dtype. They are all that leaves the loop.
    """
    builder = carried[0].builder
    if count > MAX_TRIPS:
        raise NoLowering(f"a time loop has at most {MAX_TRIPS:,} trips")
    if count <= 1:
        return list(body(Trip(0, 1), *carried) if count else carried)
    loop = Repeat(count, tuple(builder.open_loops), builder.origin)
    builder.hoists = False  # or each outer trip would have to fetch its zeros from LPDDR5
    starts = [_stored(x, x) for x in carried]
    builder.hoists = True
    arguments = [Carried(start.shape, start.format, loop, start) for start in starts]
    builder.open_loops.append(loop)
    try:
        nexts = body(Trip(len(loop.outer), count), *map(_held_in, arguments, carried))
        loop.nexts.update(zip(arguments, map(_stored, nexts, carried), strict=True))
    finally:
        builder.open_loops.pop()
    finals = (Final(argument.shape, argument.format, argument) for argument in arguments)
    return list(map(_held_in, finals, carried))


def in_turn(
    count: int, step: int, dim: int, body: Callable[..., list[Tensor]], *carried: Tensor
) -> list[Tensor]:
    """Takes the `count` equal parts of a dim through `body(cut, *carried)`, `step` at a time.

    With 10 parts and a step of 4, a time loop makes two trips, and one more call takes the last 2.
    """

    def once(first: int, parts: int, trip: Trip, *carried: Tensor) -> list[Tensor]:
        def cut(x: Tensor) -> Tensor:
            unit = x.shape[dim] // count
            return trip.slice(x, dim, parts * unit, first * unit)

        return body(cut, *carried)

    trips, rest = divmod(count, step)
    after = list(map(_finished, repeat(trips, partial(once, 0, step), *carried)))
    return once(count - rest, rest, Trip(0, 1), *after) if rest else after


def _stored(x: Tensor, like: Tensor) -> DeviceValue:
    if x.shape != like.shape:
        raise ValueError(f"a time loop carries {list(like.shape)}, but is given {list(x.shape)}")
    x = x if x.dtype == like.dtype else x.to(like.dtype)
    return x.builder.dense(x.builder.convert(x.view, like.format)).buffer


def _held_in(buffer: DeviceValue, like: Tensor) -> Tensor:
    return like.with_view(View.of(buffer, like.shape))
