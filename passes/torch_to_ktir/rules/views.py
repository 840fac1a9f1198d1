"""Views, casts and constants, which fold into the ops that read them."""

from collections.abc import Sequence
from itertools import accumulate
from math import prod

from ktir.dialect.aten import Slot
from ktir.passes.torch_to_ktir.builder import Builder
from ktir.passes.torch_to_ktir.dims import (
    After,
    Along,
    Cast,
    Constant,
    Dims,
    Expand,
    Interleave,
    Permutation,
    Pointwise,
    Positionwise,
    Repeat,
    Reshape,
    Select,
    Shaped,
    Slice,
    Split,
    Unbind,
    argument,
    every_dim,
)
from ktir.passes.torch_to_ktir.dtypes import DEVICE_DTYPES, FLOAT32, is_float8
from ktir.passes.torch_to_ktir.rules.narrow import narrow_cast
from ktir.passes.torch_to_ktir.table import Place, declare, rule
from ktir.passes.torch_to_ktir.tensor import Tensor, full, where


@rule(
    "alias",
    "detach",
    "clone",
    "contiguous",
    "lift_fresh_copy",
    "positive",
    lazy=True,
    dims=Pointwise(),
)
@rule("resolve_conj", "resolve_neg", "prims.view_of", "prims.clone", lazy=True, dims=Pointwise())
def same(x: Tensor, *_: object) -> Tensor:
    return x


@rule("ktir::after", dims=After(), place=Place.DEVICE)
def after(x: Tensor, earlier: Sequence[Tensor]) -> Tensor:
    """Gives `x`, but only once the `earlier` tensors have been computed.

    Only data orders the ops of a plan. So the result is `where(test, x, x)`, with a test that reads
    the first element of each tensor.
    """
    test = x.full((), 0, FLOAT32)
    for each in x, *earlier:
        for dim in range(each.rank):
            each = each.slice(dim, 0, 1)
        test = test + each.reshape(()).to(FLOAT32) if 0 not in each.shape else test
    return where(test > 0, x, x)


@rule("to.dtype", "_to_copy", "type_as", narrow=True, dims=Cast(), place=Place.POSITIONS)
@rule("prims.convert_element_type", narrow=True, dims=Cast())
def cast(x: Tensor, *_: object, out: Slot) -> Tensor:
    if x.dtype != out.dtype and (is_float8(x.dtype) or out.dtype not in DEVICE_DTYPES):
        return narrow_cast(x, out.dtype)
    if x.dtype.kind in "iu":
        x = x.with_view(x.view)  # an upload converts integers to floats
    return x.to(out.dtype)


@rule(
    "view",
    "reshape",
    "_unsafe_view",
    "view_as",
    "reshape_as",
    "view_copy",
    lazy=True,
    dims=Reshape(),
)
@rule("flatten.using_ints", "unflatten.int", "ravel", "unsqueeze", lazy=True, dims=Reshape())
@rule(
    "squeeze",
    "squeeze.dim",
    "squeeze.dims",
    "prims.squeeze",
    "prims.split_dim",
    lazy=True,
    dims=Reshape(),
)
@rule("prims.collapse_view", "prims.reshape", lazy=True, dims=Reshape())
def reshape(x: Tensor, *_: object, out: Slot) -> Tensor:
    return x.reshape(out.shape)


@rule("expand", "expand_as", "broadcast_to", lazy=True, dims=Expand())
def expand(x: Tensor, *_: object, out: Slot) -> Tensor:
    return x.expand(out.shape)


@rule("prims.broadcast_in_dim", lazy=True)
def broadcast_in_dim(x: Tensor, shape: Sequence[int], dims: Sequence[int]) -> Tensor:
    sizes = dict(zip(dims, x.shape, strict=True))
    return x.reshape([sizes.get(dim, 1) for dim in range(len(shape))]).expand(shape)


@rule("permute", "prims.transpose", lazy=True, dims=Permutation(argument(1)))
def permute(x: Tensor, dims: Sequence[int]) -> Tensor:
    return x.permute(dims)


def _swapped(x: Shaped, a: int = -2, b: int = -1) -> list[int]:
    order = list(every_dim(x))
    if order:
        order[a], order[b] = order[b], order[a]
    return order


@rule("transpose.int", "swapaxes", "swapdims", "mT", lazy=True, dims=Permutation(_swapped))
def transpose(x: Tensor, a: int = -2, b: int = -1) -> Tensor:
    return x.transpose(a, b) if x.rank else x


@rule("t", "numpy_T", lazy=True, dims=Permutation(lambda x: every_dim(x)[::-1]))
def reverse_dims(x: Tensor) -> Tensor:
    return x.permute(reversed(range(x.rank)))


@rule("movedim.int", lazy=True, dims=Positionwise())
def movedim(x: Tensor, source: int, target: int) -> Tensor:
    return x.movedim(source, target)


@rule("slice.Tensor", lazy=True, dims=Slice(argument(1)))
def slice_(x: Tensor, dim: int, start: int | None, stop: int | None, step: int) -> Tensor:
    positions = range(x.shape[dim])[start:stop:step]
    return x.slice(dim, positions.start, len(positions), step)


@rule("narrow", lazy=True, dims=Along(argument(1)))
def narrow(x: Tensor, dim: int, start: int, length: int) -> Tensor:
    return x.slice(dim, range(x.shape[dim])[start], length)


@rule("select.int", lazy=True, dims=Select(argument(1)))
def select(x: Tensor, dim: int, index: int) -> Tensor:
    return x.select(dim, index)


@rule(
    "split_with_sizes", "split.sizes", "unsafe_split_with_sizes", lazy=True, dims=Split(argument(2))
)
def split_with_sizes(x: Tensor, sizes: Sequence[int], dim: int) -> list[Tensor]:
    return [x.slice(dim, stop - n, n) for n, stop in zip(sizes, accumulate(sizes), strict=True)]


@rule("split.Tensor", "unsafe_split.Tensor", lazy=True, dims=Split(argument(2)))
def split(x: Tensor, size: int, dim: int) -> list[Tensor]:
    total = x.shape[dim]
    return [x.slice(dim, start, min(size, total - start)) for start in range(0, total, size)]


@rule("chunk", "unsafe_chunk", lazy=True, dims=Split(argument(2)))
def chunk(x: Tensor, chunks: int, dim: int) -> list[Tensor]:
    return split(x, -(-x.shape[dim] // chunks), dim)


@rule("unbind.int", lazy=True, dims=Unbind(argument(1)))
def unbind(x: Tensor, dim: int) -> list[Tensor]:
    return [x.select(dim, index) for index in range(x.shape[dim])]


@rule("repeat", lazy=True, dims=Repeat(), place=Place.POSITIONS)
def repeat(x: Tensor, counts: Sequence[int], *, out: Slot) -> Tensor:
    shape = (1,) * (len(counts) - x.rank) + x.shape
    tiles = [size for pair in zip(counts, shape, strict=True) for size in pair]
    return x.reshape([size for n in shape for size in (1, n)]).expand(tiles).reshape(out.shape)


@rule("repeat_interleave.self_int", lazy=True, dims=Interleave(), place=Place.POSITIONS)
def repeat_interleave(x: Tensor, count: int, dim: int | None, _: object, *, out: Slot) -> Tensor:
    if dim is None or not x.rank:
        x, dim = x.reshape([prod(x.shape)]), 0
    at = x.dim(dim) + 1
    return x.unsqueeze(at).expand((*x.shape[:at], count, *x.shape[at:])).reshape(out.shape)


def _filled(names: str, dims: Dims, position: int | None = None, number: float = 0) -> None:
    """Registers ops that give a constant, which is `number` or their argument at `position`."""

    @rule(*names.split(), lazy=True, dims=dims)
    def constant(*args: float, out: Slot, builder: Builder) -> Tensor:
        return full(builder, out.shape, number if position is None else args[position], out.dtype)


_filled("zeros new_zeros empty.memory_format new_empty", Constant())
_filled("empty_strided new_empty_strided empty_permuted", Dims())
_filled("zeros_like empty_like zero", Pointwise())
_filled("ones new_ones", Constant(), number=1)
_filled("ones_like", Pointwise(), number=1)
_filled("scalar_tensor", Constant(), position=0)
_filled("full", Constant(), position=1)
_filled("full_like fill.Scalar", Pointwise(), position=1)
declare("fill.Scalar", linear=(0, 1))
_filled("new_full", Constant(), position=2)


@rule("copy", lazy=True, dims=Pointwise(), place=Place.POSITIONS, linear=(0, 1))
@rule("fill.Tensor", lazy=True, dims=Pointwise(), linear=(0, 1))
def copy(x: Tensor, source: Tensor | float, *_: object) -> Tensor:
    if not isinstance(source, Tensor):
        return x.full(x.shape, source)
    return source.to(x.dtype).reshape(source.shape[max(source.rank - x.rank, 0) :]).expand(x.shape)


declare("to.*", dims=Cast(), place=Place.POSITIONS)
declare("movedim.intlist", dims=Positionwise())
declare("repeat_interleave.*", place=Place.POSITIONS)
