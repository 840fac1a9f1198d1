"""What a checked run remembers about memory, and the rules that hold for any kernel."""

import numpy as np

from ktir.machine.formats import Array
from ktir.sim.check.footprint import Access, Footprint
from ktir.sim.check.grades import KNOWN, UNDEFINED, UNWRITTEN
from ktir.sim.check.races import check_races, next_clock
from ktir.sim.decode import Op
from ktir.sim.elements import BYTE
from ktir.sim.faults import Fault
from ktir.sim.memory import Allocation, Memory, zeroed


class Observer:
    def __init__(self) -> None:
        self._shadows: dict[tuple[Memory, int], Memory] = {}
        self.accesses: list[Access] = []
        """The accesses of the current launch."""
        self.clocks: list[Array] = []
        self.trip: int | None = None
        """The current trip of the innermost time loop, or None outside one."""

    def shadow(self, buffer: Allocation, size: int) -> Allocation:
        """A grade for each of a buffer's elements of `size` bytes. Fresh ones are unwritten."""
        memory = buffer.memory
        if (memory, size) not in self._shadows:
            origin = zeroed(len(memory.origin.bytes) // size)
            self._shadows[memory, size] = Memory(origin, memory.pitch // size)
        return Allocation(
            self._shadows[memory, size], buffer.address // size, buffer.size // size, BYTE
        )

    def grade(self, buffer: Allocation, grade: int) -> None:
        """Give a whole buffer one grade."""
        assert buffer.element is not None
        shadow = self.shadow(buffer, buffer.element.size)
        per_core = shadow.memory.origin.bytes.reshape(shadow.memory.cores, -1)
        per_core[:, shadow.address : shadow.address + shadow.size] = grade

    def forget(self) -> None:
        self._shadows, self.accesses = {}, []

    def enter(self, cores: int) -> None:
        self.accesses, self.clocks = [], [np.zeros((cores, cores), np.int32)]

    def exchange(self, sources: Array) -> None:
        self.clocks.append(next_clock(self.clocks[-1], len(self.clocks) - 1, sources))

    def access(self, footprint: Footprint) -> Access:
        """Comes before the access itself."""
        self.accesses.append(footprint.now(len(self.clocks) - 1))
        return self.accesses[-1]

    def rounded(self, op: Op, values: Array, real: Array) -> None:
        """A store is about to round these to DL16."""

    def leave(self, shares_lx: bool) -> None:
        shared = [a for a in self.accesses if shares_lx or not a.buffer.memory.pitch]
        if len(self.clocks[0]) > 1:
            check_races(shared, self.clocks)

    def spoiled(self, grade: int, cores: Array) -> Fault:
        """The fault of the store under way, whose real elements include some of this grade."""
        *earlier, store = self.accesses
        op, rows = store.footprint.op, store.starts[np.isin(store.cores, cores)]
        result = store.describe(rows, store.footprint.reach)
        loads = [a for a in reversed(earlier) if not a.footprint.writes]
        loads = [a for a in loads if a.footprint.op.device_op == op.device_op]
        suspects = (UNWRITTEN,) if grade == UNWRITTEN else (UNDEFINED, KNOWN)
        found = (self._find(load, suspect) for suspect in suspects for load in loads)
        if (source := next(filter(None, found), None)) is None:
            return Fault(f"stores to {result} a value that was never delivered to it", cores, op)
        if grade == UNWRITTEN:
            return Fault(
                f"reads {source}, which nothing wrote, for a result in {result}", cores, op
            )
        return Fault(f"lets padding in {source} reach a real result in {result}", cores, op)

    def _find(self, access: Access, grade: int) -> str | None:
        """The range in which an access meets a grade."""
        size = access.footprint.size
        addresses = np.add.outer(access.runs()[1], np.arange(0, access.footprint.run, size))
        grades = self.shadow(access.buffer, size).memory.origin.bytes[addresses // size]
        found = addresses[grades == grade]
        return access.describe(found, size) if len(found) else None
