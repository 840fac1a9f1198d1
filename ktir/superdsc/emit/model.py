"""One SuperDSC operation as plain values, before it has addresses or a schema."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ktir.machine.fold import Digits
from ktir.superdsc.emit.formats import Stick

Json = dict[str, Any]

VARIES, ABSENT, ABSENT_FROM_STICK = 1, -1, -2
"""The values of `scale_`. An input is broadcast along an absent dim; a result is reduced."""


class Window(NamedTuple):
    """The first input is read at `stride * position + dilation * tap`."""

    tap: str
    stride: int
    dilation: int


class Dim(NamedTuple):
    """A dim of the iteration space on one trip, padded to whole sticks."""

    size: int
    slices: int = 1
    window: Window | None = None

    @property
    def tile(self) -> int:
        return self.size // self.slices


class Axis(NamedTuple):
    """A dim as one operand holds it."""

    scale: int = VARIES
    gap: int = 0
    """Elements that lie between this dim's end and the next dim's step."""
    paged: bool = False
    """Whether its `maxDimSizes_` is 1, as on the dims of a sparse index."""


class Motion(NamedTuple):
    """How an address moves with the time loops around its op, in bytes."""

    digits: Digits
    steps: tuple[int, ...]
    """A step for each digit of the trip's number, in the innermost loop, which tiles the op."""
    advances: tuple[tuple[int, int], ...]
    """(depth, step) for each loop that repeats it somewhere else."""


@dataclass(frozen=True)
class Operand:
    axes: dict[str, Axis]
    """In memory order, innermost first."""
    stick: Stick
    format: str
    word_length: float
    in_lx: bool
    starts: tuple[int, ...]
    """Bytes from the start of the buffer to each core's tile, on the first trip."""
    motion: Motion | None
    division: "Division | None" = None
    """How the cores hold it, if it states that for itself."""

    @property
    def component(self) -> str:
        return "lx" if self.in_lx else "hbm"


class Division(NamedTuple):
    dims: dict[str, Dim]
    slices: tuple[dict[str, int], ...]
    """For each core, the slice that it takes of every dim."""


class Constant(NamedTuple):
    name: str
    bits: int


@dataclass(frozen=True, eq=False)
class Sdsc:
    """One op. Its index operand, if it has one, comes first, then the inputs, then the result."""

    opfunc: str
    unit: str
    dims: dict[str, Dim]
    slices: tuple[dict[str, int], ...]
    """For each core, the slice that it takes of every dim."""
    operands: tuple[Operand, ...]
    accumulates: bool
    """Whether the result is also listed as the last input."""
    constants: tuple[Constant, ...]
    mask: dict[str, tuple[tuple[int, int], ...]]
    """(first, count) runs of coordinates at which the input reads as the first constant."""
    table: int | None
    """The position of the operand that the index selects from, if there is an index."""

    @property
    def format(self) -> str:
        """The format of the first input."""
        return self.operands[self.table is not None].format

    def node_name(self, operand: int) -> str:
        return f"allocate-Tensor{operand}_{self.operands[operand].component}"
