"""From an op's geometry to SuperDSC's terms.

SuperDSC has no strides. An operand lists its dims from the inside out, the first steps by one
stick, and each of the others by the size of the one before, plus that one's back gap. So the
left half of a row-major float16 tensor of 512x256 is

    geometry:  out steps 1 stick, 2 times;  mb steps 4 sticks, 512 times
    SuperDSC:  layoutDimOrder_ = [out, mb];  backGapCore_ = {out: 128}
"""

from itertools import pairwise
from typing import NamedTuple

from ktir.errors import Error
from ktir.machine.backend_checks import BrokenRule, broken_rule, is_convolution, is_masked
from ktir.machine.fold import Fold, digit_values
from ktir.machine.geometry import Geometry, Walk
from ktir.opfuncs import Kind
from ktir.superdsc.emit import formats
from ktir.superdsc.emit.model import (
    ABSENT,
    ABSENT_FROM_STICK,
    VARIES,
    Axis,
    Constant,
    Dim,
    Division,
    Motion,
    Operand,
    Sdsc,
    Window,
)
from ktir.superdsc.emit.names import free_name, name_loops
from ktir.support.memo import memoized
from ktir.target import STICK_BYTES

_MAX_M_DIMS = _MAX_BATCH_DIMS = 2


class _Level(NamedTuple):
    """A dim that takes `steps` steps of `stride` sticks through an operand."""

    name: str
    steps: int
    stride: int


@memoized
def describe(geometry: Geometry, in_lx: tuple[bool, ...]) -> Sdsc:
    """The op, given which of its operands are in LX."""
    if rule := broken_rule(geometry, in_lx):
        raise BrokenRule(f"breaks {rule}")
    return _Describer(geometry, in_lx).sdsc()


class _Describer:
    def __init__(self, geometry: Geometry, in_lx: tuple[bool, ...]) -> None:
        self.geometry, self.compute = geometry, geometry.compute
        self.kind = self.compute.opfunc.kind
        self.in_lx = dict(zip(geometry.walks, in_lx, strict=True))
        self.names = name_loops(geometry)
        windows = {
            position: Window(
                self.names[tap], geometry.first.moves[position].step, geometry.first.moves[tap].step
            )
            for _, position, tap in self.compute.windows()
        }
        self.dims = {
            name: Dim(geometry.per_trip[loop], geometry.fold.split(loop), windows.get(loop))
            for loop, name in self.names.items()
        }
        self.spare = None if geometry.spare is None else self.names[geometry.spare]
        self.index = geometry.index
        self.picking = [self.names[loop] for loop in self.index.moves] if self.index else []
        """The dims that move the index. A lone index gets one all the same."""
        if self.index and not self.picking:
            self.picking = [self._add_unit_dim()]
        self.sticks = {walk: self._stick_dim(walk) for walk in geometry.walks}
        self.levels = {walk: self._levels(walk) for walk in geometry.walks}
        if self.kind is Kind.CONVERSION and len(self.dims) == 1:
            row = _Level(free_name(self.dims, first="mb"), 1, 1)
            self.dims = {row.name: Dim(1), **self.dims}
            self.levels = {walk: [row, *levels] for walk, levels in self.levels.items()}
        self._start_every_operand_at_one_stick()

    def sdsc(self) -> Sdsc:
        geometry, opfunc = self.geometry, self.compute.opfunc
        across_sticks = self.kind is Kind.REDUCTION and not geometry.reduces_stick
        digits = [digit_values(geometry.fold.core, core) for core in range(geometry.fold.cores)]
        format, mask, constants = geometry.first.layout.format, self._mask(), {}
        if mask and self.compute.mask is not None:
            constants["samv-maskvalue"] = formats.saturate(self.compute.mask, format)
        constants |= dict(zip(opfunc.constants, self.compute.constants, strict=True))
        walks = sorted(geometry.walks, key=lambda walk: walk is not self.index)
        return Sdsc(
            opfunc=opfunc.name + ("nonstick" if across_sticks else ""),
            unit=opfunc.unit,
            dims=self.dims,
            slices=self._division(geometry.fold).slices,
            operands=tuple(self._operand(walk, digits) for walk in walks),
            accumulates=self.kind is Kind.REDUCTION
            or (self.kind is Kind.WINDOW and is_convolution(geometry)),
            constants=tuple(
                Constant(name, formats.constant_bits(value, format))
                for name, value in constants.items()
            ),
            mask=mask,
            table=next((n for n, walk in enumerate(walks) if walk.indexed is not None), None),
        )

    def _division(self, fold: Fold) -> Division:
        splits = {name: fold.split(loop) for loop, name in self.names.items()}
        dims = {name: dim._replace(slices=splits.get(name, 1)) for name, dim in self.dims.items()}
        loops = {name: loop for loop, name in self.names.items()}
        digits = (digit_values(fold.core, core) for core in range(fold.cores))
        return Division(
            dims,
            tuple({name: core.get(loops.get(name, -1), 0) for name in dims} for core in digits),
        )

    def _add_unit_dim(self) -> str:
        name = free_name(self.dims)
        self.dims[name] = Dim(1)
        return name

    def _stick_dim(self, walk: Walk) -> str:
        """An operand with one value in each stick borrows the dim that it lacks there."""
        if walk is self.index and walk.lane is None:
            return self._add_unit_dim()
        lanes = (walk.lane, self.geometry.result.lane, self.geometry.first.lane)
        return self.names[next(lane for lane in lanes if lane is not None)]

    def _levels(self, walk: Walk) -> list[_Level]:
        """The dims that move an operand, innermost first."""
        geometry, layout = self.geometry, walk.layout
        if self.in_lx[walk] and walk.ownership is None:
            raise Error("has an operand in LX that is not one packed tile for each core")
        strides, reach = walk.strides(), walk.reach(geometry.per_trip)
        windows = {dim: loop for dim, loop, _ in self.compute.windows() if walk is geometry.first}
        levels = []
        for dim in reversed(layout.order):
            if dim in windows:
                levels.append(_Level(self.names[windows[dim]], reach[dim], layout.stride(dim)))
                continue
            nested = [
                _Level(self.names[loop], walk.count(loop, geometry.per_trip[loop]), strides[loop])
                for loop in walk.subscripts[dim].loops
            ]
            levels += sorted(nested, key=lambda level: (level.stride, level.steps))
        if walk is self.index and not levels:
            levels = [_Level(self.picking[0], 1, 1)]
        if walk.indexed is not None:
            # Only dims of one step can lie outside a page, and those are as well inside it.
            page = layout.stride(walk.indexed)
            outside = [level for level in levels if level.stride >= page and level.steps == 1]
            inside = [level for level in levels if level not in outside]
            levels = [level._replace(stride=1) for level in outside] + inside
        return levels

    def _start_every_operand_at_one_stick(self) -> None:
        """Where an operand's innermost stride is over one stick, adds a dim with a gap."""
        strided = []
        for walk, levels in self.levels.items():
            first = levels[0].stride if levels else self._page(walk) or 1
            if first == 1 or self.in_lx[walk]:
                continue
            if unit := next((level for level in levels if self._is_unit(walk, level)), None):
                levels.remove(unit)
                levels.insert(0, unit._replace(stride=1))
            else:
                strided.append(walk)
        if strided:
            filler = _Level(self._add_unit_dim(), 1, 1)
            for walk in self._filler_holders(strided):
                self.levels[walk].insert(0, filler)

    def _is_unit(self, walk: Walk, level: _Level) -> bool:
        return level.steps == 1 and not (walk is self.geometry.first and self._slides(level))

    def _slides(self, level: _Level) -> bool:
        return self.dims[level.name].window is not None

    def _filler_holders(self, strided: list[Walk]) -> tuple[Walk, ...]:
        """Chooses the operands that get the added dim.

        In a contraction, that dim has to pass for an M dim or a batch dim.
        """
        walks = self.geometry.walks
        if self.kind is not Kind.CONTRACTION:
            return tuple(walk for walk in walks if walk is not self.index)
        roles = self.compute.roles()
        if walks[1] not in strided and (self.compute.opfunc.windowed or len(roles.m) < _MAX_M_DIMS):
            return walks[0], walks[2]
        if len(roles.batch) < _MAX_BATCH_DIMS:
            return walks
        raise Error("steps over padding, and has no M dim or batch dim left to state the gap")

    def _page(self, walk: Walk) -> int | None:
        """Sticks from one row of an indexed operand to the next."""
        return None if walk.indexed is None else walk.layout.stride(walk.indexed)

    def _operand(self, walk: Walk, digits: list[dict[int, int]]) -> Operand:
        format, in_lx = walk.layout.format, self.in_lx[walk]
        across = {walk.moves[loop].dim: self.names[loop] for loop in walk.widths}
        stick = formats.stick_of(walk.layout, across | {walk.layout.stick: self.sticks[walk]})
        steps = walk.slice_strides()
        starts = [
            0 if in_lx else walk.offset + sum(steps.get(loop, 0) * n for loop, n in core.items())
            for core in digits
        ]
        fold = self.geometry.fold
        trip = tuple(steps.get(loop, 0) * fold.split(loop) * STICK_BYTES for loop, _ in fold.time)
        advances = tuple((depth, sticks * STICK_BYTES) for depth, sticks in walk.advances.items())
        motion = Motion(fold.time, trip, advances)
        return Operand(
            axes=self._axes(walk, stick),
            stick=stick,
            format=formats.operand_format_name(format, self.compute.opfunc, walk is self.index),
            word_length=formats.word_length(format),
            in_lx=in_lx,
            starts=tuple(start * STICK_BYTES for start in starts),
            motion=motion if (any(trip) or motion.advances) and not in_lx else None,
            division=self._division(walk.geometry.fold) if self.kind is Kind.SHUFFLE else None,
        )

    def _axes(self, walk: Walk, stick: formats.Stick) -> dict[str, Axis]:
        levels = self.levels[walk]
        axes = {level.name: Axis() for level in levels}
        if not self.in_lx[walk]:
            page = self._page(walk)
            for inner, outer in pairwise(
                levels if page is None else [*levels, _Level("", 1, page)]
            ):
                room, rest = divmod(outer.stride, inner.stride)
                if rest or room < inner.steps:
                    raise Error(
                        f"has strides of {inner.stride} and {outer.stride} that do not nest"
                    )
                axes[inner.name] = Axis(gap=(room - inner.steps) * stick.lanes(inner.name))
        if walk is self.index:
            return axes | self._index_stick(VARIES)
        if walk.indexed is not None:
            is_sparse = self.index is not None and self.index.lane is None
            axes |= {name: Axis(paged=is_sparse) for name in self.picking}
        elif self.index and not self.index.moves:
            axes[self.picking[0]] = Axis()
        lists_every_dim = self.kind not in (Kind.CONTRACTION, Kind.WINDOW)
        for name in stick.dims:
            axes.setdefault(name, Axis(ABSENT_FROM_STICK))
        last = self._index_stick(ABSENT if walk.indexed is None else VARIES)
        for name in self.dims if lists_every_dim else ():
            if name not in last:
                axes.setdefault(name, Axis(ABSENT))
        if levels and levels[-1].name == self.spare and self.index is None:
            axes[levels[-1].name] = axes.pop(levels[-1].name)  # real files append it after those
        if walk.indexed is not None:  # pages are outermost
            axes |= {name: axes.pop(name) for name in self.picking}
        return axes | last

    def _index_stick(self, scale: int) -> dict[str, Axis]:
        """The dim of size 1 that a sparse index sticks on. Every operand lists it last."""
        if self.index is None or self.index.lane is not None:
            return {}
        return {self.sticks[self.index]: Axis(scale, paged=True)}

    def _mask(self) -> dict[str, tuple[tuple[int, int], ...]]:
        if not is_masked(self.geometry):
            return {}
        (loop,) = self.compute.reduced
        size, extent = self.geometry.sizes[loop], self.geometry.extents[loop]
        return {self.names[loop]: ((size, extent - size),)}
