"""One SuperDSC JSON file, decoded."""

from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from math import prod
from typing import NamedTuple

import numpy as np

from ktir.machine.formats import Array
from ktir.superdsc.interpreter.fields import Field
from ktir.superdsc.interpreter.formats import Format
from ktir.superdsc.interpreter.opfuncs import OpFunc, Space


class Digit(NamedTuple):
    """One level of a walk through memory."""

    size: int
    stride: int


class Window(NamedTuple):
    """The first input is read at `stride * position + dilation * tap`."""

    tap: str
    stride: int
    dilation: int
    span: int
    """How much of the input's `total` extent the windows cover."""
    total: int
    tile_total: int


@dataclass(frozen=True)
class Work:
    """How the iteration space is shared out. Every table keyed by dim has the order of `sizes`."""

    sizes: dict[str, int]
    slices: dict[str, int]
    cores: Array
    """The core that runs each combination of slices, with one axis per dim."""
    windows: dict[str, Window]

    @cached_property
    def tile(self) -> dict[str, int]:
        return {dim: size // self.slices[dim] for dim, size in self.sizes.items()}

    @cached_property
    def coordinates(self) -> Array:
        """The slice numbers of each entry of `cores`, on one more axis."""
        return np.moveaxis(np.indices(self.cores.shape), 0, -1)


@dataclass(frozen=True, eq=False)
class Operand:
    """Where one core's tile of a tensor lies, relative to that core's start address."""

    node: Field
    label: Field
    layout: Field
    """The entry in `primaryDsInfo_` for the operand's label."""
    work: Work
    """How it is shared out, which is how the op is, except in a shuffle."""
    format: Format
    in_lx: bool
    unified: bool
    """Whether the tiles are parts of one tensor, not each a packed tensor of its own."""
    parts: tuple[tuple[str, int], ...]
    """The dims in the stick and their sizes, innermost first."""
    scales: dict[str, int]
    gaps: dict[str, int]
    varies: frozenset[str]
    """The dims that select different values."""
    digits: dict[str, tuple[Digit, ...]]
    """Each dim of the tile, outermost digit first: the stick dim has sticks, then lanes."""
    slice_steps: tuple[int, ...]
    """The bytes from one slice of a unified tensor to the next, along each dim."""
    starts: Array
    """Addresses, or symbol ids if `symbolic`, arranged like `Work.cores`."""
    symbolic: bool
    page: int | None
    """The bytes that one step of the index moves by, if the index selects from this operand."""

    @property
    def number(self) -> int:
        return self.label["ldsIdx_"].integer()

    @property
    def coordinates(self) -> Field:
        return self.node.get("coordinates_", {}).get("coordInfo", {})

    @property
    def stick(self) -> str:
        return self.parts[-1][0]

    def lanes(self, dim: str) -> int:
        """How many elements of a dim share a stick."""
        return prod(size for own, size in self.parts if own == dim)

    @property
    def packed_axis(self) -> int | None:
        """The axis of the op's `Space` along which two elements share each byte, if they do."""
        return 2 * list(self.digits).index(self.parts[0][0]) + 1 if self.format.shared > 1 else None

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(prod(count for count, _ in digits) for digits in self.digits.values())

    @cached_property
    def footprint(self) -> int:
        """The bytes from the start of a tile to its end."""
        digits = chain.from_iterable(self.digits.values())
        return sum((size - 1) * stride for size, stride in digits) + self.format.width

    @property
    def addresses(self) -> Field:
        return self.node["startAddressCoreCorelet_"]


@dataclass(frozen=True, eq=False)
class Operation:
    root: Field
    dsc: Field
    compute: Field
    name: str
    opfunc: OpFunc
    work: Work
    inputs: tuple[Operand, ...]
    index: Operand | None
    output: Operand
    copies: tuple[Operand, ...]
    """The output again, on each further set of cores that a shuffle broadcasts to."""
    constants: tuple[Array, ...]
    masks: dict[str, list[range]]
    mask_value: Array | None

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (*self.inputs, *([self.index] if self.index else []), self.output, *self.copies)

    @property
    def table(self) -> Operand | None:
        """The operand that a gather reads or a scatter writes through the index."""
        return next((operand for operand in self.operands if operand.page is not None), None)

    @cached_property
    def reduced(self) -> list[str]:
        """The dims along which the output does not vary."""
        return [dim for dim in self.work.sizes if dim not in self.output.varies]

    def last_of_each_group(self, per_core: Array) -> Array:
        """The largest entry among the cores that share a reduction."""
        axes = tuple(list(self.work.sizes).index(dim) for dim in self.reduced)
        return np.asarray(per_core.max(axes, keepdims=True))

    @cached_property
    def created(self) -> list[str]:
        """The dims along which only the output varies."""
        fresh = self.output.varies.difference(*(operand.varies for operand in self.inputs))
        return [dim for dim in self.work.sizes if dim in fresh]

    @cached_property
    def space(self) -> Space:
        work = self.work

        def axes(dims: list[str]) -> tuple[int, ...]:
            return tuple(2 * list(work.sizes).index(dim) + half for dim in dims for half in (0, 1))

        shape = tuple(size for dim in work.sizes for size in (work.slices[dim], work.tile[dim]))
        return Space(shape, axes(self.reduced), axes(self.created))
