"""What a `ktir.compute` op says, as plain values: an OpFunc over an iteration space."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from propcache.api import cached_property

from ktir.machine.fold import Fold
from ktir.opfuncs import NORM, OpFunc

Sizes = tuple[int, ...]


class Advance(NamedTuple):
    """A subscript moves on by `step` with each of the `trips` of a time loop around its op."""

    depth: int
    """Which loop: 0 is the outermost."""
    step: int
    trips: int


class Subscript(NamedTuple):
    """One coordinate of a tensor: `offset + sum(step * loop)`, or the value of an index operand.

    Splitting a dim, slicing and striding are all linear, so no subscript divides. A reshape
    that merges dims is a copy whose *result* has the linear subscript.
    """

    terms: tuple[tuple[int, int], ...] = ()
    """(loop, step) pairs, in the order of the loops."""
    offset: int = 0
    indirect: bool = False
    advances: tuple[Advance, ...] = ()

    @classmethod
    def of(cls, loop: int) -> "Subscript":
        return cls(((loop, 1),))

    @property
    def loops(self) -> tuple[int, ...]:
        return tuple([loop for loop, _ in self.terms])

    @property
    def starts(self) -> tuple[int, int]:
        """The least and the greatest offset on any trip."""
        if not self.advances:
            return self.offset, self.offset
        ends = [step * (trips - 1) for _, step, trips in self.advances]
        return self.offset + sum(min(n, 0) for n in ends), self.offset + sum(
            max(n, 0) for n in ends
        )

    def last(self, sizes: Sequence[int]) -> int:
        """The largest coordinate reached."""
        return self.starts[-1] + sum(step * (sizes[loop] - 1) for loop, step in self.terms)

    def nested(self, sizes: Sequence[int]) -> list[tuple[int, int]]:
        """The terms, innermost first."""
        return sorted(self.terms, key=lambda term: (term[1], sizes[term[0]]))

    def nests(self, sizes: Sequence[int]) -> bool:
        """Whether each loop steps over a whole number of the next one's steps, and past its end.

        SuperDSC can state only such strides: each is the one before times a count.
        """
        return all(
            outer % inner == 0 and outer // inner >= sizes[loop]
            for (loop, inner), (_, outer) in pairwise(self.nested(sizes))
        )


Access = tuple[Subscript, ...]
"""An indexing map: one subscript for each dim of a tensor."""


def plain_access(loops: Sequence[int]) -> Access:
    """The map that sends each of these loops to a dim of its own."""
    return tuple(Subscript.of(loop) for loop in loops)


def loops_of(access: Access) -> tuple[int, ...]:
    return tuple(loop for subscript in access for loop in subscript.loops)


@dataclass(frozen=True)
class Compute:
    """`result[result_map] = opfunc(input[input_map], ...)` at each point of `sizes`.

    Softmax's denominator for a 512x1024 tensor is

        Compute(sum, sizes=(512, 1024), reduced=(1,), inputs=((d0, d1),), result=(d0,))
    """

    opfunc: OpFunc
    sizes: Sizes
    inputs: tuple[Access, ...]
    result: Access
    reduced: tuple[int, ...] = ()
    index: Access | None = None
    """The map of the operand that supplies the one indirect subscript, if there is one."""
    constants: tuple[float, ...] = ()
    """Values for `opfunc.constants`."""
    mask: float | None = None
    """What the op reads in place of the padding along its reduced stick dim."""
    source: Fold | None = None
    """For a shuffle, the fold under which the cores hold its input."""
    spread: bool = False
    """Whether cores may share a gather's indices, which only later back ends allow."""

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.opfunc, self.sizes, self.accesses, self.constants, self.source))

    @cached_property
    def accesses(self) -> tuple[Access, ...]:
        """The map of each operand in order, then that of the result."""
        return (*self.inputs, *(() if self.index is None else (self.index,)), self.result)

    @cached_property
    def advances(self) -> bool:
        """Whether what it reads or writes depends on the trip of a time loop."""
        return any(subscript.advances for access in self.accesses for subscript in access)

    @cached_property
    def parallel(self) -> tuple[int, ...]:
        return tuple(loop for loop in range(len(self.sizes)) if loop not in self.reduced)

    def windows(self) -> Iterator[tuple[int, int, int]]:
        """(dim of the first input, parallel loop, reduced loop) for each sliding window."""
        if self.opfunc.windowed:
            for dim, subscript in enumerate(self.inputs[0]):
                if len(subscript.terms) == 2:
                    position, tap = sorted(subscript.loops, key=lambda loop: loop in self.reduced)
                    if tap in self.reduced and position not in self.reduced:
                        yield dim, position, tap

    @property
    def normalised(self) -> tuple[int, ...] | None:
        """For an op of a fused norm, the loop that must lie along the sticks, if it has one."""
        if self.opfunc is NORM:
            return loops_of(self.inputs[3])
        return self.reduced if self.opfunc.paired is not None else None

    def roles(self) -> "Roles":
        """Classify the loops of a contraction by the operands that they index."""
        left, right = (set(loops_of(access)) for access in self.inputs)
        taps = {tap for _, _, tap in self.windows()}
        return Roles(
            batch=tuple(loop for loop in self.parallel if loop in left and loop in right),
            m=tuple(loop for loop in self.parallel if loop not in right),
            n=tuple(loop for loop in self.parallel if loop in right and loop not in left),
            k=tuple(loop for loop in self.reduced if loop not in taps),
        )


def is_product(terms: Compute, sums: Compute) -> bool:
    """Whether an op and one that reads all its result are a matrix product on the vector unit."""
    if (terms.opfunc.name, sums.opfunc.name) != ("mul", "sum"):
        return False
    first, second = (set(loops_of(access)) for access in terms.inputs)
    is_whole = (terms.sizes, terms.result) == (sums.sizes, *sums.inputs)
    return is_whole and first != second and first & second >= set(sums.reduced)


class Roles(NamedTuple):
    batch: tuple[int, ...]
    m: tuple[int, ...]
    n: tuple[int, ...]
    k: tuple[int, ...]


class Choice(NamedTuple):
    """How an op meets its stick rule."""

    lane: int | None
    """The loop along the stick, or None for one element in each."""
    staggered: bool = False
    swap: bool = False
    """Whether a matmul's operands trade places, so that its result sticks on M."""
