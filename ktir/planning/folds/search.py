"""Choosing splits and time loops for least modelled time: a beam search along each section.

A partial plan remembers the box of each live tensor that the cores hold in LX. The next op may
take the fold that reads one of those boxes, keep the last op's fold, or start from a seed of its
own. A result is costed as if it stayed in LX, and carries a *debt*: the time that writing it to
LPDDR5 would add. The debt is paid if the tensor is evicted, or outlives its time loop, or is read
by other cores than hold it and no shuffle is worth its price.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, lru_cache
from typing import NamedTuple

from ktir.cost import op_cost
from ktir.machine.fold import Fold
from ktir.machine.geometry import Geometry, Ownership
from ktir.machine.ring import can_read_shuffled
from ktir.planning.dataflow import Dataflow
from ktir.planning.folds import baseline
from ktir.planning.folds.seeds import LX_SHARES, seeds
from ktir.planning.folds.spans import overlong
from ktir.planning.folds.splits import is_legal, refold, remaining
from ktir.planning.folds.steps import SectionOp, section_steps
from ktir.planning.memory.buffers import fits
from ktir.planning.memory.ownership import fold_owning, lx_ownership
from ktir.planning.memory.scratchpad import HORIZON, overwrites_safely
from ktir.planning.memory.transfers import Transfer, lx_saving, transfer
from ktir.target import Target

BEAM_WIDTH = 5


def choose_folds(flow: Dataflow, target: Target, lx_planning: bool) -> None:
    """Set every op's `fold` and `tiling`."""
    parts, loops = section_steps(flow), 0
    target = target if lx_planning else replace(target, lx_bytes=1)
    solved = _solved(tuple(dict.fromkeys(steps for _, steps in parts)), target)
    for nodes, steps in parts:
        for node, (fold, opens_loop) in zip(nodes, solved[steps], strict=True):
            loops += opens_loop
            node.fold, node.tiling = fold, loops - 1 if fold.trips > 1 else None


Section = tuple[SectionOp, ...]


@lru_cache(maxsize=4)  # `ktir-plan` has often tried the very program that `ktir-tile` then meets
def _solved(
    sections: tuple[Section, ...], target: Target
) -> dict[Section, list[tuple[Fold, bool]]]:
    search = _Search(target)
    return {steps: search.run(steps) for steps in sections}


class _Box:
    """An ownership, interned so that the search compares by identity."""

    def __init__(self, ownership: Ownership) -> None:
        self.ownership, self.bytes = ownership, ownership.bytes


class _Candidate:
    """An op under one fold, with all that the search asks about it worked out once."""

    def __init__(self, geometry: Geometry, search: "_Search") -> None:
        self.fold, self.trips = geometry.fold, geometry.fold.trips
        self.fits = fits(geometry)
        self._geometry, self._calibration = geometry, search.target.calibration
        walks, rate = range(len(geometry.walks)), self._calibration.ddr_bytes_per_ns
        self.boxes = [walk.ownership and search.box(walk.ownership) for walk in geometry.walks]
        self.room = [own.bytes if (own := lx_ownership(geometry, n)) else 0 for n in walks]
        """What each operand would take in LX, or 0 if it cannot be there."""
        self.takes_shuffled = can_read_shuffled(geometry) and self.trips == 1
        self.in_place = [overwrites_safely(geometry, n) for n in walks]
        self.copy_time = [x.bytes / rate / 1000 for x in geometry.layouts]
        self._times: dict[tuple[bool, ...], float] = {}

    def time(self, in_lx: tuple[bool, ...]) -> float:
        if in_lx not in self._times:
            self._times[in_lx] = op_cost(self._geometry, in_lx, self._calibration).time_us
        return self._times[in_lx]

    def transfer(self, operand: int, held: _Box) -> Transfer:
        walk = self._geometry.walks[operand]
        return transfer(walk.layout, held.ownership, walk.ownership, self._calibration)

    def saving(self, operand: int) -> float:
        return lx_saving(self._geometry, operand, self._calibration)


class _Held(NamedTuple):
    """What a partial plan knows about one live tensor."""

    box: _Box | None
    bytes: int
    """The room taken in LX; 0 if the tensor is only in LPDDR5."""
    debt: float
    next_use: int
    in_loop: bool
    """Whether the open time loop makes it, a tile on each trip."""
    is_source: bool = False
    """Whether a shuffle may take it from here. Its copy is then held under the number `~value`."""


_Trail = tuple["_Trail", Fold, bool] | None


class _Plan(NamedTuple):
    """A partial plan, which has folds for the ops of a section up to `last`.

    `time` leaves out the debts in `held`. `trail` is a linked list of the choices, latest first.
    """

    time: float
    held: dict[int, _Held]
    last: _Candidate | None
    trail: _Trail

    @property
    def settled_time(self) -> float:
        """Returns the plan's time once all its debts are paid."""
        return self.time + sum(held.debt for held in self.held.values())


class _Search:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.box = cache(_Box)
        self.candidate = cache(lambda geometry: _Candidate(geometry, self))
        self.seeds = cache(self._seeds)
        self.following = cache(self._following)
        self.keeping = cache(self._keeping)

    def run(self, steps: Section) -> list[tuple[Fold, bool]]:
        """Returns each op's fold, and whether the op opens a time loop."""
        safest = _Plan(0.0, {}, None, None)
        beam = [safest]
        for position, step in enumerate(steps):
            children: dict[tuple[object, ...], _Plan] = {}
            for plan in beam:
                # Seeds multiply the work, so only two plans try them: the fastest so far, and the
                # safest, which is the fastest with its debts paid.
                may_restart = plan is safest or plan is beam[0]
                fresh = self.seeds(step.whole, step.uncut, step.pin, step.exact)
                kept = [op for op in self._continuations(plan, step) if op.fits or not step.exact]
                for op in dict.fromkeys([*kept, *fresh] if may_restart else kept):
                    child = _extend(plan, step, op, position, self.target.lx_bytes)
                    # Plans that hold the same boxes have much the same future, so the faster wins.
                    key = (op.trips, *[(n, held.box, held.bytes) for n, held in child.held.items()])
                    if key not in children or child.time < children[key].time:
                        children[key] = child
            ranked = sorted(children.values(), key=lambda plan: plan.time)
            safest = min(ranked, key=lambda plan: plan.settled_time)
            beam = self._prune(ranked, safest)
        folds, trail = [], safest.trail
        while trail is not None:
            trail, fold, opens_loop = trail
            folds.append((fold, opens_loop))
        return folds[::-1]

    def _prune(self, ranked: list[_Plan], safest: _Plan) -> list[_Plan]:
        """Keeps the best few plans at each level of LX use.

        Ranking by time alone would favour the plans that fill LX, which pay later in evictions.
        """
        kept, counts = [], Counter[int]()
        for plan in ranked:
            used = sum(held.bytes for held in plan.held.values())
            fullness = sum(used * share > self.target.lx_bytes for share in LX_SHARES)
            counts[fullness] += 1
            if counts[fullness] <= BEAM_WIDTH or plan is safest:
                kept.append(plan)
        return kept

    def _seeds(
        self, whole: Geometry, uncut: frozenset[int] | None, pin: baseline.Pin, exact: bool
    ) -> list[_Candidate]:
        found = [g for g in seeds(whole, uncut, pin, self.target, exact) if fits(g) or not exact]
        return list(map(self.candidate, found or [baseline.planned(whole, pin, self.target)]))

    def _continuations(self, plan: _Plan, step: SectionOp) -> Iterator[_Candidate]:
        """Yields the folds that read an operand in the boxes that hold it, and the last op's."""
        if step.pin is not None or plan.last is None:
            return
        for operand, value in enumerate(step.operands):
            held = plan.held.get(value)
            if held and held.box and (op := self.following(step.whole, operand, held.box)):
                yield op
        if op := self.keeping(step.whole, plan.last):
            yield op

    def _following(self, whole: Geometry, operand: int, box: _Box) -> _Candidate | None:
        return self._if_legal(fold_owning(whole, operand, box.ownership))

    def _keeping(self, whole: Geometry, last: _Candidate) -> _Candidate | None:
        """Tries the last op's fold, so that a second branch of a computation can meet the first."""
        applies = all(
            loop < len(whole.compute.sizes) and remaining(whole, loop) >= last.fold.slices(loop)
            for loop, _ in (*last.fold.core, *last.fold.time)
        )
        return self._if_legal(refold(whole, last.fold) if applies else None)

    def _if_legal(self, geometry: Geometry | None) -> _Candidate | None:
        if geometry is None or not is_legal(geometry, self.target):
            return None
        return None if overlong(geometry, self.target) else self.candidate(geometry)


def _extend(plan: _Plan, step: SectionOp, op: _Candidate, position: int, capacity: int) -> _Plan:
    """Returns a partial plan extended by one op, under one fold.

    Say that `exp` has left its result in LX, with a debt of 5 us. If `sum` reads the same boxes,
    it reads from LX, and the debt lapses with the tensor's last use. If it reads others, the plan
    pays the 5 us, and `sum` is costed as reading LPDDR5. An op that opens or ends a time loop pays
    every debt, and starts with an empty LX.
    """
    joins, looped = _can_join(plan, step, op), op.trips > 1
    time, held = (plan.time, dict(plan.held)) if joins else (plan.settled_time, {})
    # Find each operand in LX, or else read it from LPDDR5 and keep it if it is soon read again.
    in_lx, in_place = [], False
    for n, (value, use) in enumerate(zip(step.operands, step.next_uses, strict=False)):
        box, old = op.boxes[n], held.get(value)
        in_lx.append(old is not None and old.box is box and old.bytes == op.room[n] > 0)
        if old is not None and in_lx[n]:
            # The tensor has now been read from LX, so only an extra copy can put it in LPDDR5.
            debt = old.debt and max(old.debt, op.copy_time[n])
            held[value] = _Held(box, old.bytes, debt, use or position, old.in_loop, old.is_source)
            in_place |= use is None and op.in_place[n]
        elif step.may_shuffle and (price := _shuffle(held, step, op, n, capacity)) is not None:
            assert box is not None
            time, in_lx[n] = time + price, True
            held[~value] = _Held(box, box.bytes, 0.0, use or position, False)
        else:
            time += old.debt if old else 0
            again = (use and use - position <= HORIZON) or value in step.operands[n + 1 :]
            staged = op.room[n] if again else 0
            held[value] = _Held(box, staged, 0.0, use or position, bool(old and old.in_loop))

    # Make room for the result. If evicting other tensors is not enough, it goes to LPDDR5.
    use = step.next_uses[-1]
    room = op.room[-1] if (use or step.replaces is not None) and step.into is None else 0
    # A carried value can stay in LX only in the box in which the next trip reads it.
    if step.replaces is not None:
        old = held.pop(step.replaces, None)
        if old is None or not old.bytes:
            room = 0
        elif old.box is not op.boxes[-1]:
            room, time = 0, time + old.debt + op.copy_time[-1] * step.repeats
    added = 0 if in_place else room
    if (excess := sum(own.bytes for own in held.values()) + added - capacity) > 0:
        time, excess = _evict(held, time, excess, spared=step.operands)
    if excess > 0:
        room = 0
        time, _ = _evict(held, time, excess - added, spared=())

    # Forget dead operands, and cost the op. Its result's debt is what LX has saved it.
    for value, next_use in zip(step.operands, step.next_uses, strict=False):
        if next_use is None or not (looped or (value in held and held[value].bytes)):
            held.pop(value, None)
        if next_use is None:
            held.pop(~value, None)
    for value in step.releases:
        held.pop(value, None)
    if step.into is not None and step.into in held:
        time += held.pop(step.into).debt
    spilled = op.time((*in_lx, False)) * step.repeats
    own = op.time((*in_lx, True)) * step.repeats if room and not step.leaves else spilled
    if use and (room or looped):
        is_source = step.may_shuffle and not looped
        box = op.boxes[-1] if step.into is None else None
        held[step.result] = _Held(box, room, spilled - own, use, looped, is_source)
    return _Plan(time + own, held, op, (plan.trail, op.fold, looped and not joins))


def _shuffle(
    held: dict[int, _Held], step: SectionOp, op: _Candidate, operand: int, capacity: int
) -> float | None:
    """Returns the price of shuffling an operand into place, or None if that fails or is slower."""
    value, box = step.operands[operand], op.boxes[operand]
    old, copy = held.get(value), held.get(~value)
    if box is None or not op.takes_shuffled:
        return None
    if copy is not None and copy.bytes and copy.box is box:
        return 0.0
    if old is None or old.box is None or not (old.is_source and old.bytes):
        return None
    if old.bytes + box.bytes > capacity:
        return None
    if (way := op.transfer(operand, old.box)).shuffle is None:
        return None
    readings = 1 if step.next_uses[operand] is None else 2
    saved = old.debt + op.saving(operand) * readings
    return way.price if way.price < saved else None


def _can_join(plan: _Plan, step: SectionOp, op: _Candidate) -> bool:
    """Tells whether an op can share the last op's time loop, or like that op has none.

    Inside a time loop, an op may read only the tile that the same trip has made.
    """
    if plan.last is None or plan.last.trips != op.trips:
        return False
    if op.trips == 1:
        return True
    for value, box in zip(step.operands, op.boxes, strict=False):
        held = plan.held.get(value)
        if held and held.in_loop and (box is None or held.box is not box):
            return False
    return step.into not in plan.held and not step.stands_apart


def _evict(
    held: dict[int, _Held], time: float, excess: int, spared: tuple[int, ...]
) -> tuple[float, int]:
    """Frees `excess` bytes of LX by evicting the tensors whose next use is furthest away.

    Returns the time with their debts paid, and the bytes that are still missing.
    """
    for value, victim in sorted(held.items(), key=lambda item: -item[1].next_use):
        if excess > 0 and victim.bytes and max(value, ~value) not in spared:
            held[value] = victim._replace(bytes=0, debt=0.0)
            time, excess = time + victim.debt, excess - victim.bytes
    return time, excess
