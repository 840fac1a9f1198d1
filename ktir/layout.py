"""How a tensor lies in device memory: rows of 128-byte sticks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

from propcache.api import cached_property

from ktir.errors import Error
from ktir.machine.formats import F32, Format
from ktir.support.memo import memoized
from ktir.target import STICK_BYTES

UNIT = -1
"""The dim of size 1 that a sparse tensor sticks on, so that each stick holds one element."""

STAGGER_BLOCK = 64
STAGGER_DIGITS = ((8, 8, 4), (2, 4, 32), (4, 1, 1))
"""Widening deals groups of 4 elements alternately to two sticks. Within a block of 64, each
(count, step between elements, step between their stored positions) is one digit of that order."""
INTERLEAVE_BLOCK = 128
INTERLEAVE_DIGITS = ((2, 64, 8), (8, 8, 16), (8, 1, 1))
"""Quantising takes groups of 8 elements alternately from two sticks. Any stick that holds 128
of one dim is taken to be in that order, which the matrix unit and widening both expect."""

Parts = tuple[tuple[int, int], ...]
"""What a stick holds: (dim, count) pairs, outermost first, whose counts multiply to its lanes."""


class Digit(NamedTuple):
    """A run of `count` elements of a dim, `step` apart, and how far apart they are stored."""

    count: int  # type: ignore[assignment]
    step: int
    sticks: int
    lanes: int


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def row_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(prod(shape[dim + 1 :]) for dim in range(len(shape)))


def widths_of(parts: Parts) -> dict[int, int]:
    """How many elements of each of its dims a stick holds."""
    return {dim: prod(count for own, count in parts if own == dim) for dim, _ in parts}


@dataclass(frozen=True)
class Layout:
    """A dense row-major array of shape `device_size` whose last extents make one stick.

    `dims` names the tensor dim that moves along each device dim. The stick dim appears twice:
    last, for the lanes, and once more to count whole sticks. A float16 tensor of 100x200 has

        device_size = (4, 100, 64)    dims = (1, 0, 1)    stride_map = (64, 200, 1)

    so element (r, c) is at [c // 64, r, c % 64], and 56 lanes of each last stick are padding.
    A stick may have several parts. As an int8 matmul's second input, the same tensor has

        device_size = (4, 50, 64, 2)    dims = (1, 0, 1, 0)

    with element (r, c) at [c // 64, r // 2, c % 64, r % 2].

    A dense tensor that is restickified to or from a sparse one has *planes*: a device dim for
    `UNIT`, with an entry for each lane of the sparse side. Its elements are in plane 0.
    """

    shape: tuple[int, ...]
    format: Format
    dims: tuple[int, ...]
    device_size: tuple[int, ...]
    staggered: bool = False
    """Whether the stick dim is stored in the order that widening to float32 leaves."""
    padding: tuple[tuple[int, float], ...] = ()
    """(dim, value) where the positions from a dim's end to the next whole stick hold a known
    value. All other padding is undefined."""

    def __post_init__(self) -> None:
        if not self.dims or len(self.dims) != len(self.device_size):
            raise Error(f"layout has {len(self.device_size)} device dims but names {self.dims}")
        expected = sorted({*range(len(self.shape)), *({UNIT} & set(self.dims))})
        if sorted(self.order) != expected or not self.parts or self.widths.keys() - expected:
            raise Error(f"layout dims {list(self.dims)} must list each dim, then the stick dim")
        counts = [count for _, count in self.parts]
        if prod(counts) != self.format.lanes or min(counts) < 2:
            lanes = "x".join(map(str, counts))
            raise Error(f"a stick holds {self.format.lanes} of {self.format}, not {lanes}")
        if len(counts) > 1 and (not self.format.is_narrow or UNIT in self.dims):
            raise Error("only a dense tensor in a narrow format can have a stick of several parts")
        if self.staggered and (self.format is not F32 or self.extent(self.stick) % STAGGER_BLOCK):
            raise Error("only float32 in whole pairs of sticks can be staggered")
        for dim in self.order:
            if self.extent(dim) < self.size(dim):
                raise Error(f"layout holds {self.extent(dim)} of the {self.size(dim)} in dim {dim}")

    @classmethod
    def of(
        cls,
        shape: Sequence[int],
        format: Format,
        dim_order: Sequence[int] | None = None,
        staggered: bool = False,
        parts: Parts = (),
    ) -> "Layout":
        """The layout that Torch-Spyre gives a `dim_order`, whose last entry is the stick dim.

        The first entry sits between the two halves of the stick dim. The default is 0, 1, ...
        Without `parts`, the stick dim has the stick to itself.
        """
        *others, stick = dim_order or range(len(shape)) or (UNIT,)
        order = (*others[1:], stick, *others[:1])
        parts = parts or ((stick, format.lanes),)
        lengths, widths = [*shape, 1], widths_of(parts)
        lengths[stick] = round_up(lengths[stick], STAGGER_BLOCK if staggered else 1)
        outer = [(dim, -(-lengths[dim] // widths.get(dim, 1))) for dim in order]
        dims, sizes = zip(*outer, *parts, strict=True)
        return cls(tuple(shape), format, dims, sizes, staggered)

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.shape, self.format, self.dims, self.device_size))

    @cached_property
    def order(self) -> tuple[int, ...]:
        """The dims outside the stick, outermost first."""
        return self.dims[: len(self.shape) + (UNIT in self.dims)]

    @cached_property
    def parts(self) -> Parts:
        return tuple(zip(self.dims, self.device_size, strict=True))[len(self.order) :]

    @cached_property
    def widths(self) -> dict[int, int]:
        return widths_of(self.parts)

    @cached_property
    def stick(self) -> int:
        """The dim that runs along the stick. Any other that shares it does so by 2 or 4."""
        return self.parts[0][0]

    @property
    def grain(self) -> int:
        return self.grain_of(self.stick)

    def grain_of(self, dim: int) -> int:
        """The step along a dim at which an access may start."""
        return STAGGER_BLOCK if self.staggered and dim == self.stick else self.widths.get(dim, 1)

    def digits(self, dim: int) -> tuple[Digit, ...]:
        """Where the elements of one grain of a dim lie, most significant digit first."""
        return _digits(self.parts, dim, self.staggered and dim == self.stick)

    def locate(self, dim: int, element: int) -> tuple[int, int]:
        """(sticks along the dim, lanes) from a dim's first element to this one."""
        grain = self.grain_of(dim)
        sticks, lanes = element // grain * grain // self.widths.get(dim, 1), 0
        for digit in self.digits(dim):
            value = element // digit.step % digit.count
            sticks, lanes = sticks + value * digit.sticks, lanes + value * digit.lanes
        return sticks, lanes

    @cached_property
    def bytes(self) -> int:
        return prod(self.device_size[: len(self.order)]) * STICK_BYTES

    def size(self, dim: int) -> int:
        return 1 if dim == UNIT else self.shape[dim]

    def extent(self, dim: int) -> int:
        """The size of a dim with its padding."""
        return self.device_size[self.dims.index(dim)] * self.widths.get(dim, 1)

    def stride(self, dim: int) -> int:
        """Sticks in one step along a dim; for a dim in the stick, in one step of a whole stick."""
        return prod(self.device_size[self.dims.index(dim) + 1 : len(self.order)])

    def resized(self, extents: dict[int, int], order: Sequence[int] | None = None) -> "Layout":
        """The same tensor with other padded extents, and perhaps another order."""
        outer = [
            (dim, extents.get(dim, self.extent(dim)) // self.widths.get(dim, 1))
            for dim in (self.order if order is None else order)
        ]
        dims, sizes = zip(*outer, *self.parts, strict=True)
        return Layout(self.shape, self.format, dims, sizes, self.staggered, self.padding)

    @cached_property
    def trimmed(self) -> "Layout":
        """With no more padding than its sticks need."""
        return self.resized({d: round_up(self.size(d), self.grain_of(d)) for d in self.order})

    @property
    def has_planes(self) -> bool:
        return UNIT in self.dims and self.stick != UNIT

    def with_planes(self) -> "Layout":
        """With one plane, outermost. Padding the buffer to what its ops reach adds the others."""
        if UNIT in self.dims:
            return self
        return replace(self, dims=(UNIT, *self.dims), device_size=(1, *self.device_size))

    @property
    def stride_map(self) -> tuple[int, ...]:
        """The host stride of each device dim, or -1 where no host dim moves."""
        host = row_major_strides(self.shape)
        inside = tuple(zip(self.dims, self.device_size, strict=True))
        return tuple(
            -1 if self.size(dim) == 1 else host[dim] * widths_of(inside[n + 1 :]).get(dim, 1)
            for n, dim in enumerate(self.dims)
        )


@memoized
def _digits(parts: Parts, dim: int, staggered: bool) -> tuple[Digit, ...]:
    own = [
        Digit(count, widths_of(parts[n + 1 :]).get(dim, 1), 0, prod(c for _, c in parts[n + 1 :]))
        for n, (part, count) in enumerate(parts)
        if part == dim
    ]
    width = prod(digit.count for digit in own)
    if not staggered and width != INTERLEAVE_BLOCK:
        return tuple(own)
    return tuple(
        Digit(count, step, stored // width, sum(stored // d.step % d.count * d.lanes for d in own))
        for count, step, stored in (STAGGER_DIGITS if staggered else INTERLEAVE_DIGITS)
    )
