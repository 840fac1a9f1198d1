"""The device ops of a module as plain data, which the solvers in this package work on.

A pass gathers a `Dataflow` from the IR, calls a solver that changes it, and writes it back. The
dataflow never outlives the pass. The ops of a layer appear once, in the place of its first call.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from itertools import groupby
from math import prod
from typing import Any

from ktir.compute import Access, Choice, Compute, Subscript
from ktir.errors import Error
from ktir.layout import Layout
from ktir.machine.fold import Fold
from ktir.machine.formats import Array
from ktir.machine.geometry import Geometry, geometry_of
from ktir.opfuncs import IDENTITY

WHOLE = Fold()


class Origin(Enum):
    """Where a device tensor comes from, which decides how freely it can be given a layout."""

    COMPUTED = "the result of a device op"
    EMPTY = "a destination with nothing in it"
    INPUT = "uploaded, or received from the other cards, once for each call"
    PREPARED = "a mask, an index or narrow data, which may be uploaded in several layouts"
    CONSTANT = "uploaded at load time, in as many layouts as are wanted"
    STATE = "resident between calls, and mutated"
    PASSED = "an argument of a layer, or a result of a call"


@dataclass(eq=False)
class Value:
    """A device tensor. Until it is stickified, `layout` is the default one."""

    layout: Layout
    origin: Origin = Origin.COMPUTED
    handle: Any = None
    """The IR value, if it has one yet."""
    original: "Value | None" = None
    """If this value is an upload or an empty tensor made again in a new layout, the original."""
    literal: Array | None = None
    """The contents of a constant that planning has made."""
    lx_address: int | None = None
    joins: "Value | None" = None
    """While sticks are chosen, the group of tied values whose stick it must have."""
    is_table: bool = False
    """Whether the value is a table: it keeps its shape, and its first dim stays outermost."""


@dataclass(eq=False)
class Repetition:
    """A time loop that repeats its ops, as opposed to one that tiles them."""

    trips: int
    outer: "Repetition | None" = None
    carried: list[tuple[Value, Value]] = field(default_factory=list)
    """Pairs of a value that the first trip reads, and the value that replaces it for the next."""
    source: Any = None

    @property
    def nest(self) -> tuple["Repetition", ...]:
        """Lists the time loops around this one, outermost first, and then this one."""
        return (*(self.outer.nest if self.outer else ()), self)


@dataclass(frozen=True, eq=False)
class Function:
    """A function of the module, which is `main` or a layer, with how often it is called."""

    calls: int = 1


MAIN = Function()


@dataclass(eq=False)
class Node:
    """A device op. `operands` are its inputs, then its index if it has one."""

    compute: Compute
    operands: list[Value]
    result: Value
    into: Value | None = None
    phase: int = 0
    """Host work, a call and a return each separate one phase from the next."""
    within: Repetition | None = None
    source: Any = None
    """The IR op that this node stands for. A helper has that of the op that it serves."""
    is_helper: bool = False
    is_new: bool = True
    fold: Fold | None = None
    tiling: int | None = None
    """Adjacent ops with the same number share the time loop that their folds call for."""
    pin: tuple[int, ...] | None = None
    choice: Choice | None = None
    function: Function = MAIN

    @property
    def nest(self) -> tuple[Repetition, ...]:
        return self.within.nest if self.within else ()

    @property
    def repeats(self) -> int:
        return prod(repetition.trips for repetition in self.nest)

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
        """Makes a new op that serves this one, in the same phase, time loop and function."""
        place = self.phase, self.within, self.source
        return Node(compute, operands, result, into, *place, is_helper=True, function=self.function)


class NodeError(Error):
    """An error about one op, which a pass reports at that op's location."""

    def __init__(self, node: Node, message: str) -> None:
        super().__init__(message)
        self.source = node.source


@dataclass(eq=False)
class Exit:
    """A place where a value leaves the device ops of a function.

    That is a download, a write-back, a collective, or an operand of a call or of a return.
    """

    value: Value
    handle: Any = None
    replaces: Value | None = None
    """For a write-back, the upload of the same argument."""
    targets: tuple[Value, ...] = ()
    """At a call, the layer's argument that the value becomes. At a return, each call's result."""
    operand: int = 0
    phase: int = 0
    function: Function = MAIN


@dataclass
class Dataflow:
    nodes: list[Node] = field(default_factory=list)
    exits: list[Exit] = field(default_factory=list)
    shares_weights: bool = False
    sources: dict[Value, list[Hashable]] = field(default_factory=dict)
    """The host tensors behind each upload: one in `main`, or in a layer one for each call."""

    def values(self) -> Iterator[Value]:
        """Yields every value once."""
        touched = (value for node in self.nodes for value in (*node.reads, node.result))
        leaving = (value for exit in self.exits for value in (exit.value, *exit.targets))
        return iter(dict.fromkeys([*touched, *leaving, *self.replaced().values()]))

    def readers(self) -> dict[Value, list[int]]:
        """Maps each value to the positions of the ops that read it, once for each read."""
        readers: dict[Value, list[int]] = {value: [] for value in self.values()}
        for position, node in enumerate(self.nodes):
            for value in node.reads:
                readers[value].append(position)
        return readers

    def leaving(self) -> set[Value]:
        return {exit.value for exit in self.exits}

    def buffers(self) -> dict[Value, Value]:
        """Maps each value to the first value that occupies the same buffer.

        A result takes over the buffer of its `into`, or of the carried value that it replaces.
        """
        first, replaced = {value: value for value in self.values()}, self.replaced()
        for node in self.nodes:
            if (old := node.into or replaced.get(node.result)) is not None:
                first[node.result] = first[old]
        return first

    def indexed(self) -> dict[Value, int]:
        """Maps each buffer that a gather reads or a scatter writes to the dim that is indexed."""
        buffers = self.buffers()
        return {value: 0 for value in buffers if value.is_table} | {
            buffers[value]: dim
            for node in self.nodes
            if node.compute.index is not None
            for value, access in zip(
                (*node.operands, node.result), node.compute.accesses, strict=True
            )
            for dim, subscript in enumerate(access)
            if subscript.indirect
        }

    def repetitions(self) -> list[Repetition]:
        """Lists the repeating time loops, each before those inside it."""
        return list(dict.fromkeys(each for node in self.nodes for each in node.nest))

    def replaced(self) -> dict[Value, Value]:
        """Maps each value that a trip hands to the next to the value whose place it takes."""
        return {after: before for each in self.repetitions() for before, after in each.carried}

    def varying(self) -> dict[Value, set[Repetition]]:
        """Maps each value to the repetitions in which it may change from trip to trip."""
        found = defaultdict(
            set, {node.result: set(node.nest) for node in self.nodes if node.within}
        )
        for each in self.repetitions():
            for before, _ in each.carried:
                found[before].update(each.nest)
        return found

    def stretches(self) -> list[list[Node]]:
        """Cuts the ops into runs, wherever a phase ends or a repetition starts or ends."""
        return [list(run) for _, run in groupby(self.nodes, lambda n: (n.phase, n.within))]


def whole_access(shape: tuple[int, ...], keep: tuple[int, ...] = ()) -> tuple[Access, list[int]]:
    """Returns an access that visits all of a tensor, and the dim that each of its loops walks.

    A dim of size 1 gets no loop, unless it is in `keep`.
    """
    dims = [dim for dim, size in enumerate(shape) if size > 1 or dim in keep]
    access = (Subscript.of(dims.index(d)) if d in dims else Subscript() for d in range(len(shape)))
    return tuple(access), dims


def copy_of(layout: Layout) -> Compute:
    """Returns the op that copies a tensor into another of the same layout."""
    access, dims = whole_access(layout.shape, tuple(layout.widths))
    return Compute(IDENTITY, tuple(layout.shape[dim] for dim in dims), (access,), access)
