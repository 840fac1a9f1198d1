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
    """When a host tensor is ready. Host work can run as soon as its latest operand is."""

    LOAD = 0
    """The tensor depends on no input, and is made once, at load time."""
    PREP = 1
    """The tensor is an integer input or follows from those, and is made as each call starts."""
    DATA = 2
    """The tensor is there as each call starts, but any work on it is the device's."""
    LATE = 3
    """The tensor is a download, or integer arithmetic on those, and so waits for the device."""
    HOST = 4
    """The tensor is a result of a graph break, or follows from one."""


@dataclass(eq=False)
class Host(Slot):
    """A tensor on the host: an argument, a literal, a result of a call, or a download."""

    ready: Ready = Ready.LOAD
    source: "HostWork | DeviceValue | None" = None
    kind: str | None = None
    """An argument's `ktir.kind`."""
    mutated: bool = False
    learned: bool = False
    """Whether the tensor comes from a float matrix, which only the device combines with inputs."""

    @property
    def is_index(self) -> bool:
        """Tells whether this holds integers or a test on them, which the host may work on."""
        follows = isinstance(self.source, HostWork) and not self.source.reason
        return self.ready is not Ready.LATE and self.dtype.kind in ("biu" if follows else "iu")


@dataclass(frozen=True, eq=False)
class Origin:
    """The op of the model that is being lowered."""

    name: str
    location: ir.Location


@dataclass(eq=False)
class HostWork:
    """An op that the host runs. The slots of its `call` are all `Host` tensors."""

    call: Call
    ready: Ready
    origin: Origin
    reason: str = ""
    """The reason for the graph break, if this op starts one."""


@dataclass(frozen=True, eq=False)
class DeviceValue:
    """A device tensor. An instance of this class itself is an empty one, with no contents."""

    shape: Shape
    format: Format

    @property
    def loop(self) -> "Repeat | None":
        """Returns the innermost time loop on whose trip the value depends."""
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
    """A value that a time loop carries, as the loop's body sees it."""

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
    """A host tensor on the device. One with a `limit` holds indices, which must be below that."""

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
    """The result of one device op, and so also the step that runs that op."""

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
        """Returns bounds on the positions that the op writes along each dim."""
        return [
            range(size) if s.indirect else range(s.starts[0], s.last(self.compute.sizes) + 1)
            for s, size in zip(self.compute.result, self.shape, strict=True)
        ]


class WriteBack(NamedTuple):
    """The new value of a mutated argument. Along `dim`, only `rows` or `range` may have changed."""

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
    """Returns the partial writes that led to a buffer, last first, and what they began with."""
    writes = []
    while isinstance(buffer, Computed) and buffer.into is not None:
        writes.append(buffer)
        buffer = buffer.into
    return writes, buffer
