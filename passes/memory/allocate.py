from collections.abc import Collection, Mapping
from itertools import pairwise
from sys import maxsize

from torch_mlir import ir

from ktir.compute import is_product
from ktir.dialect.attributes import Placement, memory_attribute, read_memory
from ktir.dialect.bindings import OpError, body, ops_in
from ktir.dialect.compute import read_compute
from ktir.dialect.interface import weight_bytes_of
from ktir.dialect.layers import calls_of
from ktir.dialect.module import main_of, options_of, target_of
from ktir.dialect.ops import COLLECTIVES, ComputeOp, EmptyOp, KernelOp, TimeLoopOp, UploadOp
from ktir.dialect.regions import inner_value, overwritten_by, passed_back, yielded_by
from ktir.dialect.schedule import layout_of
from ktir.errors import TooLargeError
from ktir.machine.formats import F32
from ktir.passes.framework.base import Pass
from ktir.passes.verifiers.sizes import require_buffer
from ktir.planning.memory.packing import Lease, pool
from ktir.target import REGION_BYTES

_MAKERS = (UploadOp, EmptyOp, ComputeOp, *COLLECTIVES)
_PASSED = Lease(0, 0, 0)
"""Stands for the buffer of a layer's argument, which is the caller's."""


class Allocate(Pass):
    """Give an address in LPDDR5 to every buffer that is not in LX.

    Resident buffers come first and keep their bytes. The others share a pool, first fit by
    lifetime; a buffer that a time loop touches lives through all of its trips. Each lies within
    one region of 16 GiB. A model fits only if there is also room for the weights that its host
    ops hold.

    The buffers that layers make for themselves share one part of the pool, from the first call to
    the last. An op that writes into an argument of its layer gets no address, since that differs
    from call to call.
    """

    name = "ktir-allocate"
    accepts = ("spmd",)
    produces = "scratchpad"

    def run(self, module: ir.Operation) -> None:
        calls, frame = calls_of(module), Lease(maxsize, 0, 0)
        layers = {layer: _Leases(layer) for layer in dict.fromkeys(calls.values())}
        frame.size = max((pool(each.pooled, 0) for each in layers.values()), default=0)
        leases = _Leases(main_of(module), calls, frame)
        hosted = weight_bytes_of(module).in_host_ops
        pool([*leases.pooled, *[frame] * bool(frame.size)], leases.resident_bytes)
        for each in layers.values():
            leases.makers += each.makers
            for lease in each.pooled:
                lease.address = (frame.address or 0) + (lease.address or 0)
        for op, lease in leases.makers:
            require_buffer(op.result, lease.size, module)
        needed = _keep_within_regions({lease for _, lease in leases.makers}) + hosted
        if needed > (limit := target_of(module).ddr_bytes):
            also = f", and {hosted:,} for the weights of host ops" if hosted else ""
            divisible = leases.resident_bytes + hosted
            room = limit - (needed - divisible)
            raise TooLargeError(
                f"the program needs {needed:,} bytes of LPDDR5 ({leases.resident_bytes:,} of them "
                f"for weights and state{also}), but the card has {limit:,}",
                -(-divisible * options_of(module).cards // room) if room > 0 else 0,
            )
        for op, lease in leases.makers:
            op.attributes["memory"] = memory_attribute(Placement("ddr", lease.address or 0))


def _keep_within_regions(leases: Collection[Lease]) -> int:
    """Move leases up until none crosses the end of a region. Returns the end of the last.

    The lowest that crosses an end moves to the next region, and all above it move as far. Those
    keep their distances, and the rest end within the region, so no two come to overlap.
    """
    starts, end = {lease: lease.address or 0 for lease in leases}, REGION_BYTES
    while beyond := [start for lease, start in starts.items() if start + lease.size > end]:
        if (first := min(beyond)) < end:
            starts |= {lease: at + end - first for lease, at in starts.items() if at >= first}
        end += REGION_BYTES
    for lease, start in starts.items():
        lease.address = start
    return max((start + lease.size for lease, start in starts.items()), default=0)


class _Leases:
    """The lease of each buffer that one function has in LPDDR5.

    Time is counted in steps. A step is one op, the two ops of a float32 product, or a whole nest of
    time loops. `frame` is the one lease that stands for the buffers of all the layers.
    """

    def __init__(
        self,
        function: ir.Operation,
        calls: Mapping[ir.Operation, ir.Operation] = {},
        frame: Lease | None = None,
    ) -> None:
        self.now = self.resident_bytes = 0
        self.of: dict[ir.Value, Lease | None] = dict.fromkeys(body(function).arguments, _PASSED)
        self.makers: list[tuple[ir.Operation, Lease]] = []
        self.pooled: list[Lease] = []
        positions = {layer: passed_back(layer) for layer in dict.fromkeys(calls.values())}
        for op in ops_in(function):
            self.visit_outermost(op)
            if op in calls and frame:
                frame.start, frame.end = min(frame.start, self.now), self.now
                for result, position in zip(op.results, positions[calls[op]], strict=True):
                    if position is None:
                        raise OpError(op, "needs a buffer for each result; run ktir-hoist-copies")
                    self.of[result] = self.of[op.operands[position]]

    def visit_outermost(self, op: ir.Operation) -> None:
        self.now += 1
        self.visit(op)

    def visit(self, op: ir.Operation) -> None:
        for lease in filter(None, map(self.of.get, op.operands)):
            lease.start, lease.end = min(lease.start, self.now), self.now
        if isinstance(op.opview, KernelOp | TimeLoopOp):
            self._visit_group(op)
        elif isinstance(op.opview, _MAKERS) and not _is_in_lx(op):
            into = overwritten_by(op.result)
            lease = self.of.get(op.result if into is None else into) or self._lease(op)
            self.of[op.result] = lease
            self.makers += [(op, lease)] * (lease is not _PASSED)

    def _visit_group(self, op: ir.Operation) -> None:
        yielded = yielded_by(op)
        for initial, argument, after in zip(op.operands, body(op).arguments, yielded, strict=False):
            self.of[argument] = self.of[inner_value(after)] = self.of.get(initial)
        for before, inner in pairwise([op, *ops_in(op)[:-1]]):
            is_step = isinstance(op.opview, KernelOp) and not _are_one_product(before, inner)
            (self.visit_outermost if is_step else self.visit)(inner)
        self.of.update(zip(op.results, map(self.of.get, yielded), strict=True))

    def _lease(self, op: ir.Operation) -> Lease:
        # An empty tensor takes no room until something is written to it.
        start = maxsize if isinstance(op.opview, EmptyOp) else self.now
        lease = Lease(start, self.now, layout_of(op.result).bytes)
        if "resident" in op.attributes:
            lease.address = self.resident_bytes
            self.resident_bytes += lease.size
        else:
            self.pooled.append(lease)
        return lease


def _are_one_product(terms: ir.Operation, sums: ir.Operation) -> bool:
    """Tells whether two ops become one loop nest, which writes sums while it reads the factors."""
    if not (isinstance(sums.opview, ComputeOp) and sums.operands[0].owner == terms):
        return False
    is_private = _is_in_lx(terms) and layout_of(terms.result).format is F32
    return is_private and is_product(read_compute(terms), read_compute(sums))


def _is_in_lx(op: ir.Operation) -> bool:
    memory = op.attributes.get("memory")
    return memory is not None and read_memory(memory).in_lx
