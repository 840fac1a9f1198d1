"""The device's rules for a compiled program: sticks, spans, and who owns which bytes when."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod

import numpy as np

from ktir.machine.dci import Nest
from ktir.machine.formats import Array
from ktir.sim.check.footprint import Access, Footprint
from ktir.sim.check.grades import KNOWN, REAL, UNDEFINED, UNWRITTEN
from ktir.sim.check.observer import Observer
from ktir.sim.check.ranges import Part, Ranges
from ktir.sim.copies import device_tensors
from ktir.sim.decode import Op
from ktir.sim.elements import BYTE, NIBBLES
from ktir.sim.faults import Fault
from ktir.sim.memory import Allocation, Memory
from ktir.sim.tensors import Strided
from ktir.target import MAX_CORES, STICK_BYTES, Target


@dataclass(slots=True)
class _Tenancy:
    """One stretch of a buffer's life, from its first use until another takes any of its bytes."""

    launch: Op | None = None
    store: Access | None = None
    """The last one, and its launch."""
    slices: Array = field(default_factory=lambda: np.full(MAX_CORES, -1))
    """The slice that each core's LX holds."""
    successor: Allocation | None = None


class ProgramObserver(Observer):
    def __init__(self, target: Target, chose_dl16: bool) -> None:
        super().__init__()
        self.target, self._chose_dl16 = target, chose_dl16
        self.begin()

    def begin(self) -> None:
        self._tenancies: dict[Allocation, _Tenancy] = {}
        self._live: defaultdict[Memory, list[Allocation]] = defaultdict(list)
        self._launch: Op | None = None
        self._kernels = 0
        self.ranges = Ranges(self._chose_dl16)
        self._written_in: dict[Allocation, int] = {}

    def launch(self, op: Op, trip: int | None) -> None:
        if self._launch and self._launch.attributes["kernel"] != op.attributes["kernel"]:
            self._kernels += 1
        self._launch, self.trip = op, trip

    def access(self, footprint: Footprint) -> Access:
        access = super().access(footprint)
        self._check_sticks(access)
        buffer, slices = access.buffer, footprint.slices
        if footprint.writes:
            tenancy = self._claim(buffer)
            tenancy.launch, tenancy.store = self._launch, access
            self._written_in[buffer] = self._kernels
            self.ranges.ran(self._part(footprint.op))
            if slices is not None:
                tenancy.slices[access.cores] = slices[access.cores]
        elif problem := self._displaced(buffer):
            raise Fault(f"reads {access.describe()}{problem}", access.cores, footprint.op)
        elif (tenancy := self._claim(buffer)).store and buffer.memory.pitch:
            self._check_lx(access, tenancy)
        if not buffer.memory.pitch:
            self._check_span(access)
        return access

    def rounded(self, op: Op, values: Array, real: Array) -> None:
        self.ranges.rounded(self._part(op), values, real)

    def _part(self, op: Op) -> Part:
        assert self._launch is not None
        return self._launch, op.device_op

    def copy_in(self, buffer: Allocation, nests: Sequence[Nest], is_filled: bool) -> None:
        _check_start(buffer)
        self._claim(buffer)
        self.grade(buffer, KNOWN if is_filled else UNDEFINED)
        for tensor in self._copied(buffer, nests):
            tensor.array()[...] = REAL

    def copy_out(self, buffer: Allocation, nests: Sequence[Nest], count: int) -> None:
        _check_start(buffer)
        if problem := self._displaced(buffer):
            raise Fault(f"reads {buffer}{problem}")
        if (copied := sum(prod(nest.sizes) for nest in nests)) < count:
            raise Fault(f"copies only {copied} of {count} elements, so the rest are never written")
        tenancy = self._claim(buffer)
        for tensor in self._copied(buffer, nests):
            if (worst := (grades := tensor.array()).min()) < KNOWN:
                assert buffer.element is not None
                at = tensor.offset + np.argwhere(grades == worst) @ tensor.strides
                where = buffer.describe(
                    *(int(n) * buffer.element.size for n in (at.min(), at.max() + 1))
                )
                what = "are never written" if worst == UNWRITTEN else "hold padding"
                fault = Fault(f"leaves an output whose elements in {where} {what}")
                if tenancy.store is None:
                    raise fault
                blamed = Fault(str(fault), tenancy.store.cores, tenancy.store.footprint.op)
                raise blamed.explain(tenancy.launch)

    def _copied(self, buffer: Allocation, nests: Sequence[Nest]) -> list[Strided]:
        assert buffer.element is not None
        origin = self.shadow(buffer, buffer.element.size).memory.origin
        if buffer.element is NIBBLES:  # the halves of a byte share a grade
            nests = [_in_bytes(nest) for nest in nests]
        return list(device_tensors(buffer, nests, origin, BYTE))

    def _claim(self, buffer: Allocation) -> _Tenancy:
        """A buffer starts out unwritten, and ends the life of any that it overlaps."""
        if (tenancy := self._tenancies.get(buffer)) and not tenancy.successor:
            return tenancy
        live = self._live[buffer.memory]
        first = bisect_right(live, buffer.address, key=lambda other: other.address + other.size)
        last = bisect_left(live, buffer.address + buffer.size, key=lambda other: other.address)
        for other in live[first:last]:
            self._tenancies[other].successor = buffer
        live[first:last] = [buffer]
        self.grade(buffer, UNWRITTEN)
        self._tenancies[buffer] = _Tenancy()
        return self._tenancies[buffer]

    def _displaced(self, buffer: Allocation) -> str | None:
        tenancy = self._tenancies.get(buffer)
        if tenancy is None or tenancy.successor is None:
            return None
        return f", but its buffer overlaps another live buffer, {tenancy.successor}"

    def _check_lx(self, access: Access, tenancy: _Tenancy) -> None:
        op, expected = access.footprint.op, access.footprint.slices
        if self._written_in[access.buffer] != self._kernels:
            message = f"reads {access.describe()} after the kernel that wrote it has ended"
            raise Fault(message, access.cores, op)
        cores = access.holders()
        if expected is not None and (wrong := expected[cores] != tenancy.slices[cores]).any():
            core = cores[wrong][0]
            held = f"slice {tenancy.slices[core]}" if tenancy.slices[core] >= 0 else "none"
            message = f"reads a slice of {access.describe()} that it does not own"
            detail = f"core {core} expects slice {expected[core]}, but holds {held}"
            raise Fault(f"{message}: {detail}", cores[wrong], op)

    def _check_sticks(self, access: Access) -> None:
        footprint = access.footprint
        if (access.starts % STICK_BYTES).any() or any(s % STICK_BYTES for _, s in footprint.loops):
            cores, starts = access.runs()
            off = starts % STICK_BYTES != 0
            where = access.describe(starts[off][:1], footprint.run)
            raise Fault(
                f"accesses {where}, which is off a stick boundary", cores[off], footprint.op
            )

    def _check_span(self, access: Access) -> None:
        footprint, limit = access.footprint, self.target.span_bytes
        if (span := max(footprint.view.attributes.get("ktir.span", 0), footprint.reach)) > limit:
            message = (
                f"spans {span} bytes of {access.describe()}, which is over the limit of {limit}"
            )
            raise Fault(message, access.cores, footprint.op)


def _in_bytes(nest: Nest) -> Nest:
    """The bytes that a copy of int4 touches."""
    loops = zip(nest.sizes, nest.device_strides, strict=True)
    halved = [(-(-n // 2), 1) if stride == 1 else (n, stride // 2) for n, stride in loops]
    sizes, strides = zip(*halved, strict=True)
    return nest._replace(sizes=sizes, device_strides=strides, device_offset=nest.device_offset // 2)


def _check_start(buffer: Allocation) -> None:
    if buffer.address % STICK_BYTES:
        raise Fault(f"accesses {buffer}, which is off a stick boundary")
