"""The card's memories, laid out as a program's `ktir.buffer` ops say."""

from collections.abc import Hashable

from ktir.dialect.ops import BufferOp
from ktir.sim.decode import Op
from ktir.sim.elements import element_named
from ktir.sim.faults import Fault
from ktir.sim.memory import Allocation, Memory
from ktir.sim.pointers import Pointer
from ktir.target import Target


class Card:
    def __init__(self, main: Op, target: Target) -> None:
        declared = [op for op in main.walk() if op.name == BufferOp.OPERATION_NAME]
        capacity, used = {"ddr": target.ddr_bytes, "lx": target.lx_bytes}, {"ddr": 0, "lx": 0}
        for op in declared:
            space, address, size = (op.attributes[name] for name in ("space", "address", "size"))
            if address + size > capacity[space]:
                name, cores = ("LX", target.cores) if space == "lx" else ("LPDDR5", 0)
                needed = f"needs {name} [{address:#x}, {address + size:#x})"
                message = f"{needed}, which is over its capacity of {capacity[space]} bytes"
                raise Fault(message, range(cores), op).explain()
            used[space] = max(used[space], address + size)
        self.ddr, self.lx = Memory.ddr(used["ddr"]), Memory.lx(used["lx"], target.cores)
        self.pointers = {op: Pointer(self._buffer(op)) for op in declared}
        self.resident = {p.base for op, p in self.pointers.items() if "resident" in op.attributes}
        self.uploads: dict[Allocation, tuple[int, Hashable]] = {}
        """The host value, and the state of it, that each resident buffer is a copy of."""

    def _buffer(self, op: Op) -> Allocation:
        memory = self.lx if op.attributes["space"] == "lx" else self.ddr
        element = element_named(op.attributes["format"])
        return Allocation(memory, op.attributes["address"], op.attributes["size"], element)
