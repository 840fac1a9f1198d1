"""What each way of meeting an op's stick rule asks of its operands, and gives as a result."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import NamedTuple

from ktir.compute import Access, Choice, Compute, Sizes, Subscript, loops_of
from ktir.errors import Error
from ktir.layout import STAGGER_BLOCK, Layout, Parts, widths_of
from ktir.machine.formats import F32
from ktir.machine.geometry import is_aligned, lane_loop
from ktir.machine.stick_checks import can_overrun
from ktir.opfuncs import Kind
from ktir.planning.sticks.routes import (
    SPARSE,
    Need,
    Reading,
    Stick,
    layout_with_stick,
    packed,
    padded,
    stored_bytes,
)
from ktir.support.memo import memoized

MACS_PER_BYTE = 256
"""About how many multiply-adds the card does in the time that one byte takes to move."""
CROSSWISE_SHARE = 4
"""Reducing rows across sticks saves a sparse result, but ties 64 rows to one core and one trip.
It is charged this share of its bytes again."""


class Demand(NamedTuple):
    """What one form of an op asks of one operand."""

    view: Reading
    need: Need
    loops: Access
    """What each loop of the view is in the op's own terms."""


class Form(NamedTuple):
    """An op under one choice. `demands` are in the order of the op's original operands."""

    choice: Choice
    demands: tuple[Demand, ...]
    result: Stick
    bytes: int
    """What the op itself moves and computes, padding included."""


def swapped(compute: Compute) -> Compute:
    return replace(compute, inputs=compute.inputs[::-1])


@memoized
def forms_of(compute: Compute, layouts: tuple[Layout, ...]) -> tuple[Form, ...]:
    """Returns an op's legal forms, the most natural first. It raises if narrow data has none."""
    forms = (_form(compute, layouts, choice) for choice in _choices(compute, layouts))
    if legal := tuple(form for form in forms if form is not None):
        return legal
    raise Error(f"{compute.opfunc} has no form with these maps: narrow data cannot change sticks")


def _choices(compute: Compute, layouts: tuple[Layout, ...]) -> Iterator[Choice]:
    """Yields each loop that the op's kind lets lie along the stick. None stands for sparse."""
    kind = compute.opfunc.kind
    if kind is Kind.CONTRACTION:
        roles = compute.roles()
        yield Choice(roles.n[0] if roles.n else None)
        if len(roles.m) <= 1 and not compute.opfunc.windowed and not compute.opfunc.packings:
            yield Choice(roles.m[0] if roles.m else None, swap=True)
        return
    if layouts[-1].format.is_narrow:
        yield from map(Choice, loops_of(compute.result[-1:])[-1:])
        return
    if compute.opfunc.packings:
        # A table that is gathered from has the stick in which it was quantised.
        walked = compute.inputs[0][0 if compute.index is None else -1 :]
        yield from map(Choice, reversed(loops_of(walked)))
        return
    if compute.normalised is not None:
        yield Choice(next(iter(compute.normalised), None))
        return
    barred = {*loops_of(compute.index or ()), *(n for w in compute.windows() for n in w[1:])}
    arrangements = (False, True) if layouts[-1].format is F32 else (False,)
    for lane in reversed(range(len(compute.sizes))):
        if lane not in barred:
            for staggered in (True,) if kind is Kind.CONVERSION else arrangements:
                yield Choice(lane, staggered)
    yield Choice(None)


def _form(compute: Compute, layouts: tuple[Layout, ...], choice: Choice) -> Form | None:
    """Works out a choice's demands and cost, or returns None if the result cannot have it."""
    kind, lane = compute.opfunc.kind, choice.lane
    lanes = [lane] * len(compute.inputs) + [None] * (compute.index is not None)
    if kind is Kind.CONTRACTION:
        lanes[choice.swap] = compute.roles().k[0]
    grain = STAGGER_BLOCK if choice.staggered else layouts[0].format.lanes
    grains = {loop: grain for loop in lanes if loop is not None}
    parts = _narrow_parts(compute, lane) or [()] * len(layouts)
    if any(parts):
        widths = [item for own in parts for item in widths_of(own).items()]
        grains = dict(sorted(widths))  # the widest, for a loop that is in two sticks
    extents = padded(compute.sizes, grains)
    result = _result_stick(compute, layouts[-1], choice, extents, parts[-1])
    if result is None:
        return None
    demands = []
    for position, wanted in enumerate(lanes):
        view, loops = _view(compute, position, layouts[position])
        plain = [loop.terms[0][0] if loop == _plain(loop) else None for loop in loops]
        own = plain.index(wanted) if wanted is not None and wanted in plain else None
        need = Need(
            own,
            tuple(view.sizes[n] if loop is None else extents[loop] for n, loop in enumerate(plain)),
            staggered=choice.staggered and own is not None and view.format is F32,
            unstrided=kind in (Kind.CONTRACTION, Kind.WINDOW),
            sparse=position == len(compute.inputs),
            parts=tuple((plain.index(loop), count) for loop, count in parts[position]),
        )
        demands.append(Demand(view, need, loops))
    moved = sum(
        stored_bytes(d.need.extents, d.view.format, d.need.lane is not None) for d in demands
    )
    written = tuple(extents[loop] for loop in compute.parallel)
    moved += stored_bytes(written, layouts[-1].format, result != SPARSE)
    if kind is Kind.CONTRACTION:
        moved += prod(extents) * (grain if lane is None else 1) // MACS_PER_BYTE + choice.swap
    if kind is Kind.REDUCTION and lane in compute.reduced and layouts[0].format is F32:
        # A ragged float32 row needs its tail filled first, which reads and writes it again.
        moved *= 3 if extents != compute.sizes else 1
    innermost = layouts[0].shape and compute.inputs[0][-1].loops
    if kind is Kind.REDUCTION and lane not in compute.reduced and innermost == compute.reduced:
        moved += moved // CROSSWISE_SHARE
    return Form(choice, tuple(demands), result, moved)


def _narrow_parts(compute: Compute, lane: int | None) -> list[Parts]:
    """Returns the loops in the stick of each operand and the result, or [] if none is narrow."""
    if not compute.opfunc.packings or lane is None:
        return []
    if compute.opfunc.kind is Kind.CONTRACTION:
        roles = compute.roles()
        loops = [(roles.k[0], roles.m[-1]), (lane, roles.k[0]), ()]
    else:
        loops = [(lane, *loops_of(compute.result[-2:-1]))] * 2
    pairs = zip(compute.opfunc.packings, loops, strict=True)
    return [packing.over(*own) if packing else () for packing, own in pairs]


def _plain(subscript: Subscript) -> Subscript | None:
    return Subscript.of(subscript.terms[0][0]) if subscript.terms else None


def _result_stick(
    compute: Compute, result: Layout, choice: Choice, extents: Sizes, parts: Parts
) -> Stick | None:
    if choice.lane is None or choice.lane in compute.reduced:
        return SPARSE
    dim = next(d for d, subscript in enumerate(compute.result) if choice.lane in subscript.loops)
    stick = Stick(dim, choice.staggered and result.format is F32)
    stick = packed(parts, compute.result) if parts else stick
    layout = layout_with_stick(result.shape, result.format, stick)
    legal = (
        is_aligned(compute.result, layout)
        and lane_loop(compute.result, layout) == choice.lane
        and can_overrun(compute.result, result.shape, compute.sizes, extents, writes=True)
    )
    return stick if legal else None


def _view(compute: Compute, position: int, layout: Layout) -> tuple[Reading, Access]:
    """Describes how an op reads one operand, and what each loop of that is in the op's own terms.

    A dim that is indexed, or read through a window, becomes one loop over all of it.
    """
    windows = {dim for dim, _, _ in compute.windows()} if position == 0 else set()
    access: list[Subscript] = []
    sizes: list[int] = []
    loops: list[Subscript] = []
    for dim, subscript in enumerate(compute.accesses[position]):
        if subscript.indirect or dim in windows:
            access.append(Subscript.of(len(sizes)))
            sizes.append(layout.shape[dim])
            loops.append(subscript)
            continue
        terms = subscript.nested(compute.sizes)[::-1]
        renumbered = tuple((len(sizes) + n, step) for n, (_, step) in enumerate(terms))
        access.append(subscript._replace(terms=renumbered))
        sizes += [compute.sizes[loop] for loop, _ in terms]
        loops += [Subscript.of(loop) for loop, _ in terms]
    return Reading(layout.shape, layout.format, tuple(access), tuple(sizes)), tuple(loops)


def is_reshape(view: Reading) -> bool:
    """Whether a view only splits dims, so that uploading it in its own shape costs nothing."""
    return prod(view.sizes) == prod(view.shape) and any(len(s.terms) > 1 for s in view.access)
