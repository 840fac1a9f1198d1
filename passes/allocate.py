from torch_mlir import ir

from ktir.dialect.bindings import attribute_of, children
from ktir.dialect.compute import into_of
from ktir.dialect.module import main_of, target_of
from ktir.dialect.schedule import Memory, layout_of, memory_attribute, read_memory
from ktir.errors import Error
from ktir.passes.base import Pass
from ktir.planning.packing import Lease, pool


class Allocate(Pass):
    """Give an address in LPDDR5 to every buffer that is not in LX.

    Resident buffers come first and keep their bytes. The others share a pool, first fit by
    lifetime; a buffer that a time loop touches lives for the whole loop.
    """

    name = "ktir-allocate"
    accepts = ("spmd",)
    produces = "scratchpad"

    def run(self, module: ir.Operation) -> None:
        ops = children(main_of(module))
        leases: dict[ir.Value, Lease] = {}
        makers: list[tuple[ir.Operation, Lease]] = []
        pooled: list[Lease] = []
        resident_bytes = 0
        for op, (start, end) in zip(ops, _steps(ops), strict=True):
            for lease in filter(None, map(leases.get, op.operands)):
                lease.start, lease.end = min(lease.start, start), end
            name = op.name
            if name not in ("ktir.upload", "ktir.empty", "ktir.compute") or _is_in_lx(op):
                continue
            into = into_of(op) if name == "ktir.compute" else None
            if into is not None and into in leases:
                lease = leases[into]
            else:
                # An empty tensor takes no room until something is written to it.
                lease = Lease(
                    len(ops) if name == "ktir.empty" else start, end, layout_of(op.result).bytes
                )
                if "resident" in op.attributes:
                    lease.address = resident_bytes
                    resident_bytes += lease.size
                else:
                    pooled.append(lease)
            leases[op.result] = lease
            makers.append((op, lease))
        needed, limit = pool(pooled, resident_bytes), target_of(module).ddr_bytes
        if needed > limit:
            raise Error(
                f"the program needs {needed:,} bytes of LPDDR5 ({resident_bytes:,} of them for "
                f"weights and state), but the card has {limit:,}"
            )
        for op, lease in makers:
            op.attributes["memory"] = memory_attribute(Memory("ddr", lease.address or 0))


def _is_in_lx(op: ir.Operation) -> bool:
    memory = op.attributes.get("memory")
    return memory is not None and read_memory(memory).in_lx


def _steps(ops: list[ir.Operation]) -> list[tuple[int, int]]:
    """The first and last position of each op's time loop, or else its own."""
    loops = [attribute_of(op, "loop") for op in ops]
    last = {loop: position for position, loop in enumerate(loops)}
    first = {loop: position for position, loop in reversed(list(enumerate(loops)))}
    return [(n, n) if loop is None else (first[loop], last[loop]) for n, loop in enumerate(loops)]
