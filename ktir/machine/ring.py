"""Copies from core to core: which boxes a `shuffle` can pass between, and who may read the result.

A shuffle is a copy with two folds. Its input is held as `compute.source` says, and its result as
the op's own fold says. A last loop that is in neither map counts the cores that get the same box.
"""

from dataclasses import replace
from math import prod

from ktir.compute import Compute, plain_access
from ktir.errors import Error
from ktir.layout import UNIT, Layout
from ktir.machine.backend_rules import Rule
from ktir.machine.fold import Digits, Fold
from ktir.machine.formats import I32
from ktir.machine.geometry import Geometry, Ownership, geometry_of
from ktir.opfuncs import SHUFFLE, Kind
from ktir.support.memo import memoized

MAX_DIMS = 5


@memoized
def shuffle_between(layout: Layout, held: Ownership, wanted: Ownership) -> Geometry | None:
    """The shuffle that turns one ownership of a tensor into another, if the back end has one."""
    if not _can_move(layout) or held.time or wanted.time:
        return None
    source, destination = _cuts(layout, held), _cuts(layout, wanted)
    if source is None or destination is None:
        return None
    tile, rank = dict(zip(layout.order, held.tile, strict=True)), len(layout.shape)
    sizes = [tile[d] * dict(source).get(d, 1) * layout.widths.get(d, 1) for d in range(rank)]
    copies = [count for loop, count in destination if loop == rank]
    access = plain_access(range(rank))
    compute = Compute(SHUFFLE, (*sizes, *copies), (access,), access, source=Fold(source))
    shuffle = geometry_of(compute, (layout, layout), Fold(destination))
    return shuffle if shuffle.result.ownership == wanted and not _broken_rule(shuffle) else None


def _can_move(layout: Layout) -> bool:
    is_plain = not (layout.staggered or layout.format.is_narrow or layout.format is I32)
    return is_plain and UNIT not in layout.dims and len(layout.shape) <= MAX_DIMS


def _cuts(layout: Layout, ownership: Ownership) -> Digits | None:
    """The digits of a fold with a loop for each dim, and one more for cores that share a box."""
    tile, cuts = dict(zip(layout.order, ownership.tile, strict=True)), {}
    for count, stride in ownership.core:
        loop = len(layout.shape) if stride is None else stride.dim
        if loop in cuts or (stride is not None and stride.step != tile[loop]):
            return None
        cuts[loop] = count
    return tuple(cuts.items())


def copies_of(shuffle: Geometry) -> int:
    """How many cores get each box."""
    return prod(n for loop, n in shuffle.fold.core if loop not in shuffle.result.moves)


def is_late_form(shuffle: Geometry) -> bool:
    """Whether it is more than an exchange among equally many cores."""
    return copies_of(shuffle) > 1 or shuffle.first.geometry.fold.cores != shuffle.fold.cores


def can_read_shuffled(reader: Geometry) -> bool:
    opfunc = reader.compute.opfunc
    kinds = (Kind.POINTWISE, Kind.CONVERSION, Kind.CONTRACTION)
    is_plain = reader.index is None and reader.partial_sums == 1 and not opfunc.windowed
    return is_plain and opfunc.kind in kinds


def check_shuffle(shuffle: Geometry) -> None:
    if rule := _broken_rule(shuffle):
        raise Error(f"breaks {rule}")


def _broken_rule(shuffle: Geometry) -> Rule | None:
    before, (layout, other) = shuffle.first.geometry, shuffle.layouts
    old, new, loops = before.fold, shuffle.fold, shuffle.result.moves
    access = plain_access(range(len(layout.shape)))
    if layout.staggered:
        return Rule.SHUFFLE_STAGGER
    if old.time or new.time:
        return Rule.SHUFFLE_LOOP
    if (
        not _can_move(layout)
        or replace(other, padding=layout.padding) != layout
        or shuffle.compute.accesses != (access, access)
        or before.extents != shuffle.extents
        or shuffle.result.ownership is None
    ):
        return Rule.SHUFFLE_FORM
    splits = [(old.split(loop), new.split(loop)) for loop in loops]
    if prod(a for a, _ in splits) != old.cores or new.cores % old.cores:
        return Rule.SHUFFLE_BALANCE
    if new.cores > old.cores:
        is_even = all(b % a == 0 for a, b in splits)
    else:
        is_even = all(a % b == 0 or (b % a == 0 and copies_of(shuffle) == 1) for a, b in splits)
    return None if is_even else Rule.SHUFFLE_BALANCE
