"""An op as the device sees it: loops padded to whole sticks, and strides through each buffer.

Planning, the cost model and both back ends take their addresses from here.
"""

from dataclasses import dataclass, replace
from math import lcm, prod
from typing import NamedTuple
from weakref import WeakValueDictionary

from propcache.api import cached_property

from ktir.compute import Access, Compute, Subscript
from ktir.layout import STAGGER_BLOCK, UNIT, Layout, round_up
from ktir.machine.fold import Digits, Fold
from ktir.opfuncs import Kind
from ktir.support.memo import memoized
from ktir.target import STICK_BYTES


def is_aligned(access: Access, layout: Layout) -> bool:
    """Whether every stick is entered at lane 0, with at most one loop walking along it."""
    for dim in layout.widths if layout.stick != UNIT else ():
        subscript, grain = access[dim], layout.grain_of(dim)
        inside = [step for _, step in subscript.terms if step % grain]
        starts = (subscript.offset, *(advance.step for advance in subscript.advances))
        if subscript.indirect or any(n % grain for n in starts) or inside not in ([], [1]):
            return False
    return True


def lane_loop(access: Access, layout: Layout, dim: int | None = None) -> int | None:
    """The loop that walks along the stick, or along another of its dims; None for lane 0 alone."""
    dim = layout.stick if dim is None else dim
    terms = () if dim == UNIT else access[dim].terms
    return next((loop for loop, step in terms if step == 1), None)


class Stride(NamedTuple):
    """How one loop moves through a tensor: `step` positions of `dim` at a time."""

    dim: int
    step: int


class Ownership(NamedTuple):
    """The box of a tensor that each core holds on each trip. Equal boxes can meet in LX."""

    tile: tuple[int, ...]
    """The box's extent along each device dim outside the stick."""
    core: tuple[tuple[int, Stride | None], ...]
    """How the box moves with each digit of the core's number; None where cores share it."""
    time: tuple[tuple[int, Stride | None], ...]

    @property
    def bytes(self) -> int:
        return prod(self.tile) * STICK_BYTES


@dataclass(eq=False)
class Walk:
    """One operand's path through its buffer. In a stick's dims, positions are whole sticks."""

    geometry: "Geometry"
    layout: Layout
    subscripts: dict[int, Subscript]
    lane: int | None
    """The loop along the stick; None where lane 0 is broadcast, or is a reduction's result."""
    widths: dict[int, int]
    """How many iterations of each loop share a stick: the lane loop, and any across it."""
    moves: dict[int, Stride]
    """The loops that move this operand."""
    indexed: int | None
    """The dim that an index operand selects along."""
    ddr_strides: dict[int, int]
    """Sticks in one step of each loop; for a loop in the stick, in a step of a whole stick."""

    def under(self, geometry: "Geometry") -> "Walk":
        """Gives the same path through the buffer, for another fold of its op."""
        path = self.layout, self.subscripts, self.lane, self.widths, self.moves
        return Walk(geometry, *path, self.indexed, self.ddr_strides)

    def count(self, loop: int, extent: int) -> int:
        """Positions that this many iterations of a loop visit."""
        return -(-extent // self.widths.get(loop, 1))

    def reach(self, extents: tuple[int, ...]) -> dict[int, int]:
        """For each dim, the positions from the first that these loops visit to the last."""
        reach, widths = dict.fromkeys(self.layout.order, 1), self.widths
        for loop, (dim, step) in self.moves.items():
            reach[dim] += step * ((extents[loop] - 1) // widths.get(loop, 1))
        return reach

    def dim_strides(self, in_lx: bool) -> dict[int, int]:
        """Sticks in one position of each dim. LX holds a core's tile alone, packed."""
        if not in_lx:
            return {dim: self.layout.stride(dim) for dim in self.layout.order}
        counts = list(self.reach(self.geometry.tile).values())
        return {dim: prod(counts[n + 1 :]) for n, dim in enumerate(self.layout.order)}

    @cached_property
    def tile_bytes(self) -> int:
        """The room that one core's tile takes in LX."""
        return prod(self.reach(self.geometry.tile).values()) * STICK_BYTES

    def strides(self, in_lx: bool = False) -> dict[int, int]:
        """The `ddr_strides`, or the same for a core's tile in LX."""
        if not in_lx:
            return self.ddr_strides
        dims = self.dim_strides(in_lx)
        return {loop: dims[dim] * step for loop, (dim, step) in self.moves.items()}

    @cached_property
    def offset(self) -> int:
        """Sticks from the start of the buffer to the first one visited."""
        return sum(
            subscript.offset // self._width(dim) * self.layout.stride(dim)
            for dim, subscript in self.subscripts.items()
        )

    @cached_property
    def advances(self) -> dict[int, int]:
        """Sticks from one trip to the next, for the depth of each time loop that moves it."""
        sticks: dict[int, int] = {}
        for dim, subscript in self.subscripts.items():
            for depth, step, _ in subscript.advances:
                stride = step // self._width(dim) * self.layout.stride(dim)
                sticks[depth] = sticks.get(depth, 0) + stride
        return sticks

    @cached_property
    def retreat(self) -> int:
        """The most sticks by which its time loops move it back from its `offset`."""
        trips = {a.depth: a.trips for s in self.subscripts.values() for a in s.advances}
        return sum(-min(sticks, 0) * (trips[depth] - 1) for depth, sticks in self.advances.items())

    def slice_strides(self) -> dict[int, int]:
        """Sticks in LPDDR5 from one of the fold's slices to the next, along each loop."""
        tile = self.geometry.tile
        return {loop: s * self.count(loop, tile[loop]) for loop, s in self.strides().items()}

    def sticks(self, extents: tuple[int, ...]) -> int:
        """The distinct sticks that these loops visit; a gather counts each row that it picks."""
        visits = dict.fromkeys(self.layout.order, 1)
        for loop, (dim, _) in self.moves.items():
            visits[dim] *= self.count(loop, extents[loop])
        reach = self.reach(extents)  # smaller only where windows overlap
        rows = prod(extents[loop] for loop in self.picking_loops)
        return rows * prod(min(visits[dim], reach[dim]) for dim in visits)

    @cached_property
    def picking_loops(self) -> tuple[int, ...]:
        """The loops that move this operand only by way of the index operand."""
        if self.indexed is None or self.geometry.index is None:
            return ()
        return tuple(loop for loop in self.geometry.index.moves if loop not in self.moves)

    @cached_property
    def traffic(self) -> int:
        """Bytes moved if the buffer is in LPDDR5: once however many cores share them, each trip."""
        return self.sticks(self.geometry.per_trip) * self.geometry.fold.trips * STICK_BYTES

    @cached_property
    def span(self) -> int:
        """Bytes that one core spans: its positions in the outermost dim where it has several.

        Where a gather will reach is not known, so it counts as one row.
        """
        tile = self.geometry.tile
        reach = self.reach(tile)
        for loop, (dim, step) in self.moves.items():
            if (count := self.count(loop, tile[loop])) > 1:
                reach[dim] = max(reach[dim], count * step)
        spans = (count * self.layout.stride(dim) for dim, count in reach.items() if count > 1)
        return next(spans, 1) * STICK_BYTES

    @cached_property
    def ownership(self) -> Ownership | None:
        """Gives each core's box, or None unless the cores' boxes cover the tensor without gaps."""
        geometry = self.geometry
        if self.indexed is not None or (
            geometry.compute.opfunc.windowed and self is geometry.first
        ):
            return None
        for dim, subscript in self.subscripts.items():
            covered, cut = 1, False
            for loop in sorted(subscript.loops, key=lambda loop: self.moves[loop].step):
                if self.count(loop, geometry.extents[loop]) == 1:
                    continue  # such as the 64 lanes of a head, whose step is that of the heads
                if self.moves[loop].step != covered or (cut and geometry.tile[loop] > 1):
                    return None
                covered *= self.count(loop, geometry.extents[loop])
                cut |= geometry.tile[loop] < geometry.extents[loop]
            whole = subscript.last(geometry.sizes) + 1 >= self.layout.size(dim)
            if subscript.offset or subscript.advances or not whole:
                return None
        return Ownership(
            tuple(self.reach(geometry.tile).values()),
            self._motion(geometry.fold.core, geometry.tile),
            self._motion(geometry.fold.time, geometry.per_trip),
        )

    def _motion(self, digits: Digits, by: tuple[int, ...]) -> tuple[tuple[int, Stride | None], ...]:
        """How the box moves through the tensor as the core's number, or the trip's, counts up.

        Say that an op reads row `128 * h + i`, with `i` cut 8 ways and then `h` 4 ways. The box
        makes 8 steps of 16 rows, within 4 steps of 128. That is merged into 32 steps of 16, so that
        it equals the motion of an op that cuts all 512 rows 32 ways, and the two can meet in LX.
        """
        motion: list[tuple[int, Stride | None]] = []
        for loop, factor in digits:
            move = self.moves.get(loop)
            stride = move and Stride(move.dim, move.step * self.count(loop, by[loop]))
            below, last = motion[-1] if motion else (0, None)
            if motion and stride == (last and Stride(last.dim, last.step * below)):
                motion[-1] = (below * factor, last)
            else:
                motion.append((factor, stride))
        return tuple(motion)

    def needed_extents(self) -> dict[int, tuple[int, int]]:
        """Gives each dim's least padded extent for this walk, and a number that must divide it.

        The next dim's stride must be a multiple of the largest step in this one.
        """
        reach = self.reach(self.geometry.extents)
        windows = {dim for dim, _, _ in self.geometry.compute.windows()}
        needs = {}
        for dim, subscript in self.subscripts.items():
            width = self._width(dim)
            sliding = dim in windows and self is self.geometry.first
            steps = [] if sliding else [self.moves[loop].step for loop in subscript.loops]
            multiple = lcm(*filter(None, steps))  # a loop of size 1 may step by less than a stick
            needs[dim] = (subscript.starts[-1] + reach[dim] * width, multiple * width)
        return needs

    def _width(self, dim: int) -> int:
        return self.layout.widths.get(dim, 1)


class Geometry:
    """A `Compute` with a layout for each of its accesses, cut up by a fold.

    Where a stick holds a single element, a *spare* loop of size 1 is added to walk along it.
    """

    spare: int | None
    sizes: tuple[int, ...]
    grains: tuple[int, ...]
    """The units in which each loop is split: whole sticks if it walks along any."""

    def __init__(self, compute: Compute, layouts: tuple[Layout, ...], fold: Fold) -> None:
        self.compute, self.layouts, self.fold = compute, layouts, fold
        if fold.core or fold.time:  # A search tries many folds, and these parts are alike in all.
            whole = geometry_of(compute, layouts, _WHOLE)
            self.spare, self.sizes, self.grains = whole.spare, whole.sizes, whole.grains
            self._set_walks([walk.under(self) for walk in whole.walks])
        else:
            lanes = [lane_loop(*pair) for pair in zip(compute.accesses, layouts, strict=True)]
            sparse = self._operands_on_spare_loop(lanes)
            self.spare = len(compute.sizes) if sparse else None
            self.sizes = (*compute.sizes, 1) if sparse else compute.sizes
            lanes = [self.spare if n in sparse else lane for n, lane in enumerate(lanes)]
            self._set_walks(list(map(self._walk, compute.accesses, layouts, lanes)))
            self.grains = tuple(self._grain(loop) for loop in range(len(self.sizes)))
        extents = [
            round_up(size, grain * fold.slices(loop))
            for loop, (size, grain) in enumerate(zip(self.sizes, self.grains, strict=True))
        ]
        self.extents = tuple(extents)
        for loop, factor in fold.time:
            extents[loop] //= factor
        self.per_trip = tuple(extents)
        for loop, factor in fold.core:
            extents[loop] //= factor
        self.tile = tuple(extents)

    def _set_walks(self, walks: list[Walk]) -> None:
        compute = self.compute
        if compute.source is not None:
            before = geometry_of(replace(compute, source=None), self.layouts, compute.source)
            walks[0] = before.first
        self.walks = tuple(walks)
        self.first: Walk = walks[0]
        self.result, self.index = walks[-1], None if compute.index is None else walks[-2]

    def units(self, loop: int) -> int:
        """A loop's size in grains."""
        return -(-self.sizes[loop] // self.grains[loop])

    @property
    def reduces_stick(self) -> bool:
        return (
            self.compute.opfunc.kind is Kind.REDUCTION and self.first.lane in self.compute.reduced
        )

    @property
    def partial_sums(self) -> int:
        """How many cores combine their partial results into each element."""
        return prod(self.fold.split(loop) for loop in self.compute.reduced)

    def _operands_on_spare_loop(self, lanes: list[int | None]) -> set[int]:
        kind, inputs, result = self.compute.opfunc.kind, len(self.compute.inputs), len(lanes) - 1
        if kind is Kind.RESTICKIFY:
            return {n for n in (0, result) if lanes[n] is None}
        if lanes[result] is not None or (kind is Kind.REDUCTION and lanes[0] is not None):
            return set()
        keeps_first = kind is Kind.CONTRACTION or self.compute.opfunc.paired == 0
        return {*range(int(keeps_first), inputs), result}

    def _walk(self, access: Access, layout: Layout, lane: int | None) -> Walk:
        subscripts = dict(enumerate(access))
        along = subscripts.setdefault(layout.stick, Subscript())
        if lane is not None and lane == self.spare:
            subscripts[layout.stick] = along._replace(terms=(*along.terms, (lane, 1)))
        if layout.has_planes:
            sweeps = self.compute.opfunc.kind is Kind.RESTICKIFY and self.spare not in (None, lane)
            subscripts[UNIT] = Subscript.of(len(self.compute.sizes)) if sweeps else Subscript()
        loops = {
            lane if dim == layout.stick else lane_loop(access, layout, dim): width
            for dim, width in layout.widths.items()
        }
        widths = {loop: width for loop, width in loops.items() if loop is not None}
        moves = {
            loop: Stride(dim, 1 if loop in widths else step // layout.widths.get(dim, 1))
            for dim, subscript in subscripts.items()
            for loop, step in subscript.terms
        }
        indexed = next((dim for dim, each in subscripts.items() if each.indirect), None)
        strides = {loop: layout.stride(dim) * step for loop, (dim, step) in moves.items()}
        return Walk(self, layout, subscripts, lane, widths, moves, indexed, strides)

    def _grain(self, loop: int) -> int:
        grains = [
            walk.layout.grain if loop == walk.lane else walk.widths[loop]
            for walk in self.walks
            if loop in walk.widths and walk is not self.index  # padded indices would pick rows
        ]
        if self.compute.opfunc.kind is Kind.CONVERSION and loop == self.result.lane:
            grains.append(STAGGER_BLOCK)
        return max(grains, default=1)


_WHOLE = Fold()
_LIVE = WeakValueDictionary[tuple[Compute, tuple[Layout, ...], Fold], Geometry]()


@memoized
def geometry_of(compute: Compute, layouts: tuple[Layout, ...], fold: Fold = _WHOLE) -> Geometry:
    """Geometries compare by identity, so one that is still in use is never made a second time."""
    return _LIVE.setdefault((compute, layouts, fold), Geometry(compute, layouts, fold))
