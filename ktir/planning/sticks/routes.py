"""The cheapest way to bring a tensor from the sticks it has to the sticks that an op needs.

There are two moves. A *relayout* gives the whole tensor another stick. A *compaction* copies a
view into a tensor of its own, with a dim for each loop. Heads of width 32 in a 128x384 tensor
become sticks of their own in three moves:

    relayout onto the 128 tokens -> compact to 128x12x32 -> relayout onto the 32

With no dim to spare the first move goes to one element a stick, so some route always exists.
Narrow tensors are the exception: no op moves them, so they are made in the stick that is wanted.
"""

from collections.abc import Iterator
from itertools import pairwise
from math import prod
from typing import NamedTuple

from ktir.compute import Access, Sizes, plain_access
from ktir.layout import STAGGER_BLOCK, UNIT, Layout, Parts, round_up
from ktir.machine.formats import F32, Format
from ktir.machine.geometry import is_aligned, lane_loop
from ktir.machine.stick_checks import can_overrun, is_unstrided
from ktir.support.memo import memoized
from ktir.target import STICK_BYTES


class Stick(NamedTuple):
    """What lies along a tensor's sticks. A `dim` of `UNIT` means one element in each stick."""

    dim: int
    staggered: bool = False
    parts: Parts = ()
    """What the stick holds, unless that is `dim` alone."""


SPARSE = Stick(UNIT)
IMPOSSIBLE = 1 << 62
"""The bytes of a route that does not exist."""
LATE_FORM_FACTOR, LATE_FORM_BYTES = 4, 1 << 22
"""Only later back ends restickify 32-bit data, so such a move is charged far more than it costs."""


class Reading(NamedTuple):
    """A tensor as an op reads it. Every loop moves it, and they are numbered outermost first."""

    shape: Sizes
    format: Format
    access: Access
    sizes: Sizes

    def compacted(self) -> "Reading":
        return Reading(self.sizes, self.format, plain_access(range(len(self.sizes))), self.sizes)


class Need(NamedTuple):
    """What an op asks of one view. `lane` is the loop of the view that must lie along the stick."""

    lane: int | None
    extents: Sizes
    """The loops' sizes, padded as the op will pad them."""
    staggered: bool = False
    unstrided: bool = False
    sparse: bool = False
    parts: Parts = ()
    """The loops in a narrow operand's stick."""


class Move(NamedTuple):
    to: Stick
    compacts: bool = False


class Route(NamedTuple):
    """The moves that take a tensor from the stick `start` to what an op needs, and their cost."""

    bytes: int
    start: Stick
    moves: tuple[Move, ...] = ()


@memoized
def layout_with_stick(shape: Sizes, format: Format, stick: Stick) -> Layout:
    """Returns the default layout among those with this stick."""
    others = [dim for dim in range(len(shape)) if dim != stick.dim]
    return Layout.of(shape, format, (*others, stick.dim), stick.staggered, stick.parts)


def stick_of(layout: Layout) -> Stick:
    return Stick(layout.stick, layout.staggered, layout.parts if len(layout.parts) > 1 else ())


def packed(parts: Parts, access: Access) -> Stick:
    """Returns the stick that holds `parts`, which name loops of the access and not dims."""
    dims = {loop: dim for dim, subscript in enumerate(access) for loop in subscript.loops}
    parts = tuple((dims[loop], count) for loop, count in parts)
    return Stick(parts[0][0], parts=parts if len(parts) > 1 else ())


def all_sticks(shape: Sizes, format: Format) -> tuple[Stick, ...]:
    """Lists the sticks that a tensor could have, in order of preference: innermost dim first."""
    arrangements = (False, True) if format is F32 else (False,)
    dims = reversed(range(len(shape)))
    return (*(Stick(dim, staggered) for dim in dims for staggered in arrangements), SPARSE)


def padded(sizes: Sizes, grains: dict[int, int]) -> Sizes:
    return tuple(round_up(size, grains.get(n, 1)) for n, size in enumerate(sizes))


def stored_bytes(extents: Sizes, format: Format, dense: bool) -> int:
    return prod(extents) * format.bits // 8 if dense else prod(extents) * STICK_BYTES


@memoized
def cheapest_route(view: Reading, starts: tuple[Stick, ...], need: Need, reuse: int = 1) -> Route:
    """Returns the route that moves the fewest bytes, from any of the sticks in `starts`.

    `reuse` is how many trips of time loops share one relayout of the whole tensor.
    """
    for start in starts:
        if _serves(view, start, need):
            return Route(0, start)
    if view.format.is_narrow:
        return Route(IMPOSSIBLE, starts[0])
    routes = (route for start in starts for route in _routes(view, start, need, reuse))
    return min(routes, key=lambda route: route.bytes)


def _routes(view: Reading, start: Stick, need: Need, reuse: int) -> Iterator[Route]:
    """Yields routes by way of each stick: a relayout, and if need be a compaction and another."""
    goal = SPARSE if need.lane is None else Stick(need.lane, need.staggered)
    for stick in all_sticks(view.shape, view.format):
        moves = () if stick == start else (Move(stick),)
        cost = relayout_bytes(view.shape, view.format, start, stick) // reuse
        if _serves(view, stick, need):
            yield Route(cost, start, moves)
            continue
        layout = layout_with_stick(view.shape, view.format, stick)
        if not _is_enterable(view.access, layout):
            continue
        lane = lane_loop(view.access, layout)
        same = SPARSE if lane is None else Stick(lane, stick.staggered)
        for to in (same,) if same.staggered or goal.staggered else dict.fromkeys((goal, same)):
            extents = padded(view.sizes, _grains(view.format, same, to))
            if can_overrun(view.access, view.shape, view.sizes, extents, writes=False):
                copy = _move_bytes(view.sizes, view.format, same, to)
                last = relayout_bytes(view.sizes, view.format, to, goal)
                finish = () if to == goal else (Move(goal),)
                yield Route(cost + copy + last, start, (*moves, Move(to, True), *finish))


def _is_enterable(access: Access, layout: Layout) -> bool:
    """Whether the view walks along the stick from lane 0, or stays in one stick of its dim."""
    if layout.stick == UNIT:
        return True
    still = not access[layout.stick].terms
    return is_aligned(access, layout) and (still or lane_loop(access, layout) is not None)


def _serves(view: Reading, stick: Stick, need: Need) -> bool:
    """Tells whether an op can read the view directly, if its tensor has this stick."""
    layout = layout_with_stick(view.shape, view.format, stick)
    return (
        _is_enterable(view.access, layout)
        and lane_loop(view.access, layout) == need.lane
        and stick.staggered == need.staggered
        and (not need.parts or stick == packed(need.parts, view.access))
        and (stick == SPARSE or not need.sparse)
        and (not need.unstrided or is_unstrided(view.access, layout))
        and can_overrun(view.access, view.shape, view.sizes, need.extents, writes=False)
    )


def waypoints(shape: Sizes, start: Stick, end: Stick) -> list[Stick]:
    """Lists the sticks that a relayout passes through, from `start` to `end`.

    Lanes cannot be reordered while they are in the stick, so staggering needs another dim.
    """
    if start == end:
        return [start]
    if start.dim != end.dim and not (start.staggered and end.staggered):
        return [start, end]
    others = [d for d, size in enumerate(shape) if d not in (start.dim, end.dim) and size > 1]
    return [start, Stick(max(others, key=lambda dim: shape[dim], default=UNIT)), end]


@memoized
def relayout_bytes(shape: Sizes, format: Format, start: Stick, end: Stick) -> int:
    stops = waypoints(shape, start, end)
    return sum(
        _move_bytes(shape, format, a, b) * (2 if a.staggered or b.staggered else 1)
        for a, b in pairwise(stops)
    )


def _grains(format: Format, *sticks: Stick) -> dict[int, int]:
    return {s.dim: STAGGER_BLOCK if s.staggered else format.lanes for s in sticks}


def _move_bytes(sizes: Sizes, format: Format, start: Stick, end: Stick) -> int:
    extents = padded(sizes, _grains(format, start, end))
    # The dense side of a sparse restickify has a plane for each lane, and so is as large.
    moved = 2 * stored_bytes(extents, format, dense=SPARSE not in (start, end))
    is_late = format.bits == 32 and start.dim != end.dim
    return moved * LATE_FORM_FACTOR + LATE_FORM_BYTES if is_late else moved
