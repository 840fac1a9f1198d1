"""Choosing splits and time loops for least modelled time: a beam search along the program.

A partial plan remembers the box of each live tensor that the cores hold in LX. The next op may
take the fold that reads one of those boxes, keep the last op's fold, or start from a seed of its
own. A result is costed as if it stayed in LX, and carries a *debt*: the time that writing it to
LPDDR5 would add. The debt is paid if the tensor is evicted, or is read by other cores than hold
it, or outlives its time loop.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from ktir.cost import op_cost
from ktir.fold import Fold
from ktir.geometry import Geometry, Ownership
from ktir.planning import baseline
from ktir.planning.dataflow import Dataflow, Node, Value
from ktir.planning.ownership import fold_owning, lx_ownership
from ktir.planning.scratchpad import HORIZON, overwrites_safely
from ktir.planning.seeds import LX_SHARES, seeds
from ktir.planning.spans import overlong
from ktir.planning.splits import is_legal, refold, remaining
from ktir.target import Target

BEAM_WIDTH = 5


class _Box:
    """An ownership, interned so that the search compares by identity."""

    def __init__(self, ownership: Ownership) -> None:
        self.ownership, self.bytes = ownership, ownership.bytes


class _Candidate:
    """An op under one fold, with all that the search asks about it worked out once."""

    def __init__(self, geometry: Geometry, search: "_Search") -> None:
        self.geometry, self.trips = geometry, geometry.fold.trips
        walks = range(len(geometry.walks))
        self.boxes = [walk.ownership and search.box(walk.ownership) for walk in geometry.walks]
        self.private = [lx_ownership(geometry, n) is not None for n in walks]
        self.in_place = [overwrites_safely(geometry, n) for n in walks]
        calibration = search.target.calibration
        self.time = cache(lambda in_lx: op_cost(geometry, in_lx, calibration).time_us)


class _Held(NamedTuple):
    box: _Box | None
    bytes: int
    """The room taken in LX; 0 if the tensor is only in LPDDR5."""
    debt: float
    next_use: int
    in_loop: bool
    """Whether the open time loop makes it, a tile on each trip."""


class _Plan(NamedTuple):
    time: float
    held: dict[Value, _Held]
    last: _Candidate | None
    opens_loop: bool = False
    parent: "_Plan | None" = None

    @property
    def settled_time(self) -> float:
        return self.time + sum(held.debt for held in self.held.values())


def choose_folds(flow: Dataflow, target: Target, lx_planning: bool) -> None:
    """Set every op's `fold` and `loop`."""
    plan: _Plan | None = _Search(flow, target if lx_planning else replace(target, lx_bytes=1)).run()
    steps = []
    while plan is not None and plan.last is not None:
        steps.append((plan.last, plan.opens_loop))
        plan = plan.parent
    loops = 0
    for node, (candidate, opens_loop) in zip(flow.nodes, reversed(steps), strict=True):
        loops += opens_loop
        node.fold = candidate.geometry.fold
        node.loop = loops - 1 if candidate.trips > 1 else None


class _Search:
    def __init__(self, flow: Dataflow, target: Target) -> None:
        self.flow, self.target = flow, target
        self.readers, self.leaving = flow.readers(), flow.leaving()
        self.box = cache(_Box)
        self.candidate = cache(self._candidate)
        self.following = cache(self._following)
        self.keeping = cache(self._keeping)

    def run(self) -> _Plan:
        beam, phase = [_Plan(0.0, {}, None)], None
        for position, (node, uncut) in enumerate(zip(self.flow.nodes, self._uncut(), strict=True)):
            closed = min(beam, key=lambda plan: plan.settled_time)
            if node.phase != phase:
                beam, phase = [closed], node.phase
            uses = [self._next_use(value, position) for value in (*node.operands, node.result)]
            joins = position > 0 and self.flow.nodes[position - 1].phase == phase
            whole, children = node.geometry, {}
            starts = self._seeds(node, uncut)
            for plan in beam:
                fresh = starts if plan is closed or plan is beam[0] else ()
                for candidate in dict.fromkeys([*self._continuations(plan, node, whole), *fresh]):
                    child = self._extend(plan, node, candidate, position, uses, joins)
                    key = (candidate.trips, *[(v, h.box, h.bytes) for v, h in child.held.items()])
                    if key not in children or child.time < children[key].time:
                        children[key] = child
            beam = self._prune(sorted(children.values(), key=lambda plan: plan.time))
        return min(beam, key=lambda plan: plan.settled_time)

    def _prune(self, ranked: list[_Plan]) -> list[_Plan]:
        """Keep the best with each amount of LX to spare, since a full LX is a debt to come."""
        safest = min(ranked, key=lambda plan: plan.settled_time)
        kept, counts = [], Counter[int]()
        for plan in ranked:
            used = sum(held.bytes for held in plan.held.values())
            fullness = sum(used * share > self.target.lx_bytes for share in LX_SHARES)
            counts[fullness] += 1
            if counts[fullness] <= BEAM_WIDTH or plan is safest:
                kept.append(plan)
        return kept

    def _next_use(self, value: Value, position: int) -> int | None:
        uses = self.readers[value]
        later = bisect_right(uses, position)
        return uses[later] if later < len(uses) else None

    def _uncut(self) -> list[frozenset[int] | None]:
        """For each op, the loops along which the next reduction downstream runs."""
        dims: dict[Value, set[int]] = {}
        found: list[frozenset[int] | None] = []
        for node in reversed(self.flow.nodes):
            compute = node.compute
            uncut = {n for dim in dims.get(node.result, ()) for n in compute.result[dim].loops}
            found.append(frozenset(uncut) if node.result in dims and node.into is None else None)
            uncut = set(compute.reduced) or uncut
            for value, access in zip(node.operands, compute.accesses, strict=False):
                whole = (d for d, s in enumerate(access) if s.loops and uncut >= set(s.loops))
                dims.setdefault(value, set()).update(whole)
        return found[::-1]

    def _seeds(self, node: Node, uncut: frozenset[int] | None) -> list[_Candidate]:
        found = seeds(node.geometry, uncut, node.pin, self.target)
        return [self.candidate(g) for g in found or [baseline.planned(node, self.target)]]

    def _continuations(self, plan: _Plan, node: Node, whole: Geometry) -> Iterator[_Candidate]:
        if node.pin is not None or plan.last is None:
            return
        for operand, value in enumerate(node.operands):
            held = plan.held.get(value)
            if held and held.box and (candidate := self.following(whole, operand, held.box)):
                yield candidate
        if candidate := self.keeping(whole, plan.last.geometry.fold):
            yield candidate

    def _candidate(self, geometry: Geometry) -> _Candidate:
        return _Candidate(geometry, self)

    def _if_legal(self, geometry: Geometry | None) -> _Candidate | None:
        if geometry is None or not is_legal(geometry, self.target):
            return None
        return None if overlong(geometry, self.target) else self.candidate(geometry)

    def _following(self, whole: Geometry, operand: int, box: _Box) -> _Candidate | None:
        return self._if_legal(fold_owning(whole, operand, box.ownership))

    def _keeping(self, whole: Geometry, fold: Fold) -> _Candidate | None:
        """The last op's fold, which lets a second branch of a computation join its time loop."""
        fits = fold.trips > 1 and all(
            loop < len(whole.compute.sizes) and remaining(whole, loop) >= fold.slices(loop)
            for loop, _ in (*fold.core, *fold.time)
        )
        return self._if_legal(refold(whole, fold) if fits else None)

    def _extend(
        self,
        plan: _Plan,
        node: Node,
        op: _Candidate,
        position: int,
        uses: list[int | None],
        may_join: bool,
    ) -> _Plan:
        joins = may_join and plan.last is not None and _can_join(plan, plan.last, node, op)
        time, held = (plan.time, dict(plan.held)) if joins else (plan.settled_time, {})
        looped = op.trips > 1
        in_lx, reusable = [], 0
        for n, value in enumerate(node.operands):
            box, old = op.boxes[n], held.get(value)
            hit = old is not None and old.bytes > 0 and old.box is box and op.private[n]
            in_lx.append(hit)
            use = uses[n]
            if old is not None and hit:
                reusable |= use is None and op.in_place[n]
                debt = old.debt and max(old.debt, self._write_time(value))
                held[value] = old._replace(debt=debt, next_use=use or position)
                continue
            time += old.debt if old else 0
            again = (use is not None and use - position <= HORIZON) or value in node.operands[
                n + 1 :
            ]
            staged = box.bytes if box and op.private[n] and again else 0
            held[value] = _Held(box, staged, 0.0, use or position, bool(old and old.in_loop))
        box, use = op.boxes[-1], uses[-1]
        size = box.bytes if box and op.private[-1] and node.into is None and use else 0
        excess = (
            sum(h.bytes for h in held.values()) + (0 if reusable else size) - self.target.lx_bytes
        )
        if excess > 0:
            time, excess = _evict(held, time, excess, [*node.operands])
        if excess > 0:
            size, excess = 0, excess - (0 if reusable else size)
            time, _ = _evict(held, time, excess, [])
        for value, next_use in zip(node.operands, uses, strict=False):
            if next_use is None or not (looped or (value in held and held[value].bytes)):
                held.pop(value, None)
        if node.into is not None and node.into in held:
            time += held.pop(node.into).debt
        spilled = op.time((*in_lx, False))
        own = op.time((*in_lx, True)) if size and node.result not in self.leaving else spilled
        if use is not None and (size or looped):
            box = box if node.into is None else None
            held[node.result] = _Held(box, size, spilled - own, use, looped)
        return _Plan(time + own, held, op, looped and not joins, plan._replace(held={}))

    def _write_time(self, value: Value) -> float:
        return value.layout.bytes / self.target.calibration.ddr_bytes_per_ns / 1000


def _can_join(plan: _Plan, last: _Candidate, node: Node, op: _Candidate) -> bool:
    """Inside a time loop, an op may read only the tile that the same trip has made."""
    if op.trips == 1 or last.trips != op.trips:
        return last.trips == op.trips
    for value, box in zip(node.operands, op.boxes, strict=False):
        held = plan.held.get(value)
        if held and held.in_loop and (box is None or held.box is not box):
            return False
    return node.into not in plan.held


def _evict(
    held: dict[Value, _Held], time: float, excess: int, spared: list[Value]
) -> tuple[float, int]:
    """Make room by sending to LPDDR5 what is wanted last."""
    for value, victim in sorted(held.items(), key=lambda item: -item[1].next_use):
        if excess > 0 and victim.bytes and value not in spared:
            held[value] = victim._replace(bytes=0, debt=0.0)
            time, excess = time + victim.debt, excess - victim.bytes
    return time, excess
