"""How a tensor lies in device memory: rows of 128-byte sticks."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod

from ktir.errors import Error
from ktir.formats import F32, Format
from ktir.target import STICK_BYTES

UNIT = -1
"""The dim of size 1 that a sparse tensor sticks on, so that each stick holds one element."""

STAGGER_BLOCK = 64
STAGGER_DIGITS = ((8, 8, 4), (2, 4, 32), (4, 1, 1))
"""Widening deals groups of 4 elements alternately to two sticks. Within a block of 64, each
(count, step between elements, step between their stored positions) is one digit of that order."""


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def row_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(prod(shape[dim + 1 :]) for dim in range(len(shape)))


@dataclass(frozen=True)
class Layout:
    """A dense row-major array of shape `device_size` whose last extent is one stick.

    `dims` names the tensor dim that moves along each device dim. The stick dim appears twice:
    last, for the lanes, and once more to count whole sticks. A float16 tensor of 100x200 has

        device_size = (4, 100, 64)    dims = (1, 0, 1)    stride_map = (64, 200, 1)

    so element (r, c) is at [c // 64, r, c % 64], and 56 lanes of each last stick are padding.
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
        expected = {*range(len(self.shape)), self.stick}
        if self.stick not in range(UNIT, len(self.shape)) or sorted(self.order) != sorted(expected):
            raise Error(f"layout dims {list(self.dims)} must list each dim, then the stick dim")
        if self.device_size[-1] != self.format.lanes:
            lanes = self.device_size[-1]
            raise Error(f"a stick holds {self.format.lanes} of {self.format}, not {lanes}")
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
    ) -> "Layout":
        """The layout that Torch-Spyre gives a `dim_order`, whose last entry is the stick dim.

        The first entry sits between the two halves of the stick dim. The default is 0, 1, ...
        """
        *others, stick = dim_order or range(len(shape)) or (UNIT,)
        order = (*others[1:], stick, *others[:1])
        length = round_up((*shape, 1)[stick], STAGGER_BLOCK if staggered else format.lanes)
        sizes = [length // format.lanes if dim == stick else shape[dim] for dim in order]
        return cls(tuple(shape), format, (*order, stick), (*sizes, format.lanes), staggered)

    @property
    def stick(self) -> int:
        return self.dims[-1]

    @property
    def order(self) -> tuple[int, ...]:
        """The dims outside the stick, outermost first."""
        return self.dims[:-1]

    @property
    def grain(self) -> int:
        """The step along the stick dim at which an access may start."""
        return STAGGER_BLOCK if self.staggered else self.format.lanes

    @cached_property
    def bytes(self) -> int:
        return prod(self.device_size[:-1]) * STICK_BYTES

    def size(self, dim: int) -> int:
        return 1 if dim == UNIT else self.shape[dim]

    def extent(self, dim: int) -> int:
        """The size of a dim with its padding."""
        count = self.device_size[self.dims.index(dim)]
        return count * self.format.lanes if dim == self.stick else count

    def stride(self, dim: int) -> int:
        """Sticks in one step along a dim; for the stick dim, in one step of a whole stick."""
        return prod(self.device_size[self.dims.index(dim) + 1 : -1])

    def resized(self, extents: dict[int, int], order: Sequence[int] | None = None) -> "Layout":
        """The same tensor with other padded extents, and perhaps another order."""
        order = self.order if order is None else order
        lanes = self.format.lanes
        sizes = [
            extents.get(dim, self.extent(dim)) // (lanes if dim == self.stick else 1)
            for dim in order
        ]
        dims = (*order, self.stick)
        return Layout(self.shape, self.format, dims, (*sizes, lanes), self.staggered, self.padding)

    @property
    def stride_map(self) -> tuple[int, ...]:
        """The host stride of each device dim, or -1 where no host dim moves."""
        host = row_major_strides(self.shape)
        scales = [self.format.lanes if dim == self.stick else 1 for dim in self.order]
        return tuple(
            -1 if self.size(dim) == 1 else host[dim] * scale
            for dim, scale in zip(self.dims, (*scales, 1), strict=True)
        )
