"""The device ops of `main` as plain data, which the solvers in this package work on.

A pass gathers it from the IR, calls a solver and writes it back. It never outlives the pass.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from ktir.compute import Access, Compute, Subscript
from ktir.errors import Error
from ktir.fold import Fold
from ktir.formats import Array
from ktir.geometry import Geometry, geometry_of
from ktir.layout import Layout
from ktir.opfuncs import IDENTITY

WHOLE = Fold()


class Origin(Enum):
    COMPUTED = "the result of a device op"
    EMPTY = "a destination with nothing in it"
    INPUT = "uploaded once for each call"
    PREPARED = "a mask, an index or narrow data, which may be uploaded in several layouts"
    CONSTANT = "uploaded at load time, in as many layouts as are wanted"
    STATE = "resident between calls, and mutated"


@dataclass(eq=False)
class Value:
    """A device tensor. Until it is stickified, `layout` is the default one."""

    layout: Layout
    origin: Origin = Origin.COMPUTED
    handle: Any = None
    """The IR value, if it has one yet."""
    repeats: "Value | None" = None
    """The upload or empty tensor of which this is another form."""
    literal: Array | None = None
    """The contents of a constant that planning has made."""
    lx_address: int | None = None


class Choice(NamedTuple):
    """How an op meets its stick rule."""

    lane: int | None
    """The loop along the stick, or None for one element in each."""
    staggered: bool = False
    swap: bool = False
    """Whether a matmul's operands trade places, so that its result sticks on M."""


class Decision(NamedTuple):
    """The joint planner's verdict on one device op."""

    position: int
    fold: Fold
    loop: int | None


@dataclass(eq=False)
class Node:
    """A device op. `operands` are its inputs, then its index if it has one."""

    compute: Compute
    operands: list[Value]
    result: Value
    into: Value | None = None
    phase: int = 0
    """Host work separates one phase from the next."""
    source: Any = None
    """The IR op that this one is, or was made for."""
    is_new: bool = True
    fold: Fold | None = None
    loop: int | None = None
    pin: tuple[int, ...] | None = None
    choice: Choice | None = None
    decisions: tuple[Decision, ...] = ()
    """One for each device op that this op stands for."""

    @property
    def reads(self) -> list[Value]:
        return self.operands if self.into is None else [*self.operands, self.into]

    @property
    def layouts(self) -> tuple[Layout, ...]:
        return (*[value.layout for value in self.operands], self.result.layout)

    @property
    def geometry(self) -> Geometry:
        return geometry_of(self.compute, self.layouts, self.fold or WHOLE)

    def helper(
        self, compute: Compute, operands: list[Value], result: Value, into: Value | None = None
    ) -> "Node":
        """A new op that works on this one's behalf."""
        return Node(compute, operands, result, into, self.phase, self.source)


class NodeError(Error):
    """An error about one op, which a pass reports at that op's location."""

    def __init__(self, node: Node, message: str) -> None:
        super().__init__(message)
        self.source = node.source


@dataclass(eq=False)
class Exit:
    """A download or a write-back."""

    value: Value
    handle: Any = None
    state: Value | None = None
    """The upload of the argument that is written back, if it is resident."""


@dataclass
class Dataflow:
    nodes: list[Node] = field(default_factory=list)
    exits: list[Exit] = field(default_factory=list)
    constants: list[Value] = field(default_factory=list)
    """Those that planning has made, in the order in which it first needed them."""

    def values(self) -> Iterator[Value]:
        """Every value, once each."""
        touched = (value for node in self.nodes for value in (*node.reads, node.result))
        return iter(dict.fromkeys([*self.constants, *touched, *(exit.value for exit in self.exits)]))

    def readers(self) -> dict[Value, list[int]]:
        """The positions of the ops that read each value, with one entry for each operand."""
        readers: dict[Value, list[int]] = {value: [] for value in self.values()}
        for position, node in enumerate(self.nodes):
            for value in node.reads:
                readers[value].append(position)
        return readers

    def leaving(self) -> set[Value]:
        return {exit.value for exit in self.exits}

    def buffers(self) -> dict[Value, Value]:
        """For each value, the first one to occupy its buffer."""
        first = {value: value for value in self.values()}
        for node in self.nodes:
            if node.into is not None:
                first[node.result] = first[node.into]
        return first


def whole_access(shape: tuple[int, ...], keep: tuple[int, ...] = ()) -> tuple[Access, list[int]]:
    """A map over all of a tensor, and the dim of each loop. Unit dims get no loop unless kept."""
    dims = [dim for dim, size in enumerate(shape) if size > 1 or dim in keep]
    access = (Subscript.of(dims.index(d)) if d in dims else Subscript() for d in range(len(shape)))
    return tuple(access), dims


def copy_of(layout: Layout) -> Compute:
    """The op that copies a tensor as it lies."""
    access, dims = whole_access(layout.shape, tuple(layout.widths))
    return Compute(IDENTITY, tuple(layout.shape[dim] for dim in dims), (access,), access)
