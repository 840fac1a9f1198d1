"""What lowering records before any op is built, so that work nothing uses is never emitted."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from torch_mlir import ir

from ktir.compute import Access, Choice, Compute
from ktir.dialect.aten import Call, Slot
from ktir.dialect.attention import Attention
from ktir.machine.formats import Format

Shape = tuple[int, ...]


class NoLowering(Exception):
    """Raised by a rule for arguments that the device cannot take. The op then runs on the host."""


class Ready(IntEnum):
    """When a host tensor is ready. A call belongs to the latest among its operands."""

    LOAD = 0
    """Once: it depends on no input."""
    PREP = 1
    """At the start of each call: an integer input, or arithmetic on those."""
    DATA = 2
    """At the start of each call, but work on it is the device's."""
    LATE = 3
    """When the device has finished: a download, or integer arithmetic on those."""
    HOST = 4
    """After a graph break."""


@dataclass(eq=False)
class Host(Slot):
    """A tensor on the host: an argument, a literal, a result of a call, or a download."""

    ready: Ready = Ready.LOAD
    source: "HostWork | DeviceValue | None" = None
    kind: str | None = None
    """An argument's `ktir.kind`."""
    mutated: bool = False
    learned: bool = False
    """Whether it comes from a matrix of weights. An input meets one of those on the device."""

    @property
    def is_index(self) -> bool:
        """Whether it holds integers, or is a test on them. These stay on the host after a break."""
        follows = isinstance(self.source, HostWork) and not self.source.reason
        return self.ready is not Ready.LATE and self.dtype.kind in ("biu" if follows else "iu")


@dataclass(frozen=True, eq=False)
class Origin:
    """The op of the model that is being lowered."""

    name: str
    location: ir.Location


@dataclass(eq=False)
class HostWork:
    """A call whose slots are all `Host` tensors."""

    call: Call
    ready: Ready
    origin: Origin
    reason: str = ""
    """Why it is a graph break, if it starts one."""


@dataclass(frozen=True, eq=False)
class DeviceValue:
    """A device tensor. One of no subclass is empty."""

    shape: Shape
    format: Format

    @property
    def loop(self) -> "Repeat | None":
        """The innermost time loop on whose trip it depends."""
        return None


@dataclass(frozen=True, eq=False)
class Repeat:
    """A time loop."""

    trips: int
    outer: tuple["Repeat", ...]
    origin: Origin
    nexts: dict["Carried", DeviceValue] = field(default_factory=dict)
    """What each carried value is on the next trip."""


@dataclass(frozen=True, eq=False)
class Carried(DeviceValue):
    carrier: Repeat
    initial: DeviceValue

    @property
    def loop(self) -> Repeat:
        return self.carrier


@dataclass(frozen=True, eq=False)
class Final(DeviceValue):
    """A carried value after the last trip."""

    carried: Carried

    @property
    def loop(self) -> Repeat | None:
        return next(reversed(self.carried.loop.outer), None)


@dataclass(frozen=True, eq=False)
class Upload(DeviceValue):
    host: Host
    limit: int | None = None
    is_table: bool = False


@dataclass(frozen=True, eq=False)
class Collected(DeviceValue):
    """The sum of every card's `source`, or with one more dim, all of them."""

    source: DeviceValue
    origin: Origin


@dataclass(frozen=True, eq=False)
class Computed(DeviceValue):
    compute: Compute
    operands: tuple[DeviceValue, ...]
    into: DeviceValue | None
    origin: Origin
    within: Repeat | None = None

    @property
    def loop(self) -> Repeat | None:
        return self.within

    @property
    def written(self) -> list[range]:
        """Bounds on the positions that it writes along each dim."""
        return [
            range(size) if s.indirect else range(s.starts[0], s.last(self.compute.sizes) + 1)
            for s, size in zip(self.compute.result, self.shape, strict=True)
        ]


class WriteBack(NamedTuple):
    source: DeviceValue | Host
    argument: Host
    dim: int | None = None
    rows: Host | None = None
    range: tuple[int, int] | None = None


@dataclass(frozen=True, eq=False)
class Parameter(DeviceValue):
    """A device tensor that a layer is called with, or that the IR has already."""

    within: Repeat | None = None

    @property
    def loop(self) -> Repeat | None:
        return self.within


@dataclass(frozen=True, eq=False)
class Layer:
    """The device work of a layer. It takes device tensors, and the host tensors that it uploads."""

    parameters: list[DeviceValue | Host]
    steps: list["Work"]
    live: dict[object, None]
    results: list[DeviceValue]
    writes: list[WriteBack]
    choices: dict[Computed, Choice]
    location: ir.Location


@dataclass(frozen=True, eq=False)
class Invocation:
    """One call of a layer."""

    layer: Layer
    operands: list[DeviceValue | Host]
    origin: Origin
    loop: None = None


@dataclass(frozen=True, eq=False)
class Attending:
    """One `ktir.attention`."""

    attention: Attention
    operands: list[DeviceValue]
    accesses: list[Access]
    origin: Origin
    loop: Repeat | None
    results: list["Returned"] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Returned(DeviceValue):
    """One of the results of a step that has several."""

    step: Invocation | Attending
    position: int

    @property
    def loop(self) -> Repeat | None:
        return self.step.loop


Work = Computed | HostWork | Invocation | Attending | Final
"""A `Final` among the steps has its time loop run there, rather than where it is first read."""


def writes_to(buffer: DeviceValue) -> tuple[list[Computed], DeviceValue]:
    """The partial writes that led to a buffer, last first, and what the first one wrote into."""
    writes = []
    while isinstance(buffer, Computed) and buffer.into is not None:
        writes.append(buffer)
        buffer = buffer.into
    return writes, buffer
