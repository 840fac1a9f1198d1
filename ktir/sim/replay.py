"""Consecutive launches as one list of calls, with every address worked out.

Each run of a program on a card makes the same launches with the same pointers, in time loops too.
So once a run has aimed those pointers and checked them against their buffers, later ones need not.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cached_property, partial

from ktir.sim.decode import Op
from ktir.sim.device import Resident
from ktir.sim.faults import Fault
from ktir.sim.function import CoreFunction, Trace
from ktir.sim.memory import Allocation
from ktir.sim.native.jobs import Call, joined
from ktir.sim.steps import Action, bound

MOST_STEPS = 1 << 17
"""A program keeps no more than this many, since long loops would fill the host's memory."""
HOT = 128
"""After about this many launches, it has paid to compile even a function's small ops."""
_REVIEWS = 2, 8, 32, 128
"""The runs that make replays anew, if more functions have become hot."""


class Replay:
    def __init__(self, room: int) -> None:
        self.room = room
        """How many more steps it may take. Below zero, it has given up."""
        self.written: set[Allocation] = set()
        self._steps: list[Action] = []
        self._traces: set[Trace] = set()
        """They keep alive what the steps have the addresses of."""

    def add(self, op: Op, trace: Trace, state: Iterable[Allocation]) -> None:
        """Takes a launch that has just been made, with the buffers of `state` that it was given."""
        self.room = self.room - len(trace.tape.steps) - 1 if trace.tape.is_whole else -1
        if self.room < 0:
            self._steps.clear()
            return
        written = {binding.buffer for binding in trace.bindings if binding.written}
        self.written |= written
        stale = [each for each in {*written, *state} if type(each) is Resident]
        self._steps += [partial(setattr, each, "stamp", None) for each in stale]
        for step in bound(trace.tape.steps):
            self._steps.append(step if type(step) is Call else partial(_as_part_of, op, step))
        self._traces.add(trace)

    @cached_property
    def _joined(self) -> list[Action]:
        return list(joined(self._steps))

    def play(self) -> None:
        for step in self._joined:
            step()


def _as_part_of(launch: Op, step: Action) -> None:
    try:
        step()
    except Fault as fault:
        raise fault.explain(launch) from None


class Replays:
    """The replays of one program on one card. A first run makes none, since it may be the last."""

    def __init__(self) -> None:
        self.made: dict[Op, Replay] = {}
        """For each stretch of `main` that has one, by the stretch's first op."""
        self.values: dict[int, object] = {}
        """The pointers and integers that those stretches define."""
        self.launches = Counter[str]()
        """How often the first run launched each function."""
        self.hot: set[str] = set()
        self.runs, self.room = 0, 0

    def begin(self, functions: Mapping[str, CoreFunction]) -> None:
        """Counts a run. It is to make replays for as long as there is `room`."""
        self.runs, self.room = self.runs + 1, 0
        if self.runs in _REVIEWS:
            often = (name for name, count in self.launches.items() if count * self.runs >= HOT)
            hot = {name for name in often if functions[name].has_small_ops}
            if hot - self.hot or not self.made:
                self.made, self.hot, self.room = {}, self.hot | hot, MOST_STEPS
