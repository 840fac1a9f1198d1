"""Views, casts and constants, which fold into the ops that read them."""

from collections.abc import Sequence
from itertools import accumulate
from math import prod
from typing import Any

from ktir.dialect.aten import Slot
from ktir.passes.torch_to_ktir.builder import Builder
from ktir.passes.torch_to_ktir.dtypes import DEVICE_DTYPES, is_float8
from ktir.passes.torch_to_ktir.rules.narrow import narrow_cast
from ktir.passes.torch_to_ktir.table import rule
from ktir.passes.torch_to_ktir.tensor import Tensor, full


@rule("alias", "detach", "clone", "contiguous", "lift_fresh_copy", "positive", lazy=True)
@rule("resolve_conj", "resolve_neg", "prims.view_of", "prims.clone", lazy=True)
def same(x: Tensor, *_: Any) -> Tensor:
    return x


@rule("to.dtype", "_to_copy", "type_as", "prims.convert_element_type", narrow=True)
def cast(x: Tensor, *_: Any, out: Slot) -> Tensor:
    if x.dtype != out.dtype and (is_float8(x.dtype) or out.dtype not in DEVICE_DTYPES):
        return narrow_cast(x, out.dtype)
    if x.dtype.kind in "iu":
        x = x.with_view(x.view)  # an upload converts integers to floats
    return x.to(out.dtype)


@rule("view", "reshape", "_unsafe_view", "view_as", "reshape_as", "view_copy", lazy=True)
@rule("flatten.using_ints", "unflatten.int", "ravel", "unsqueeze", lazy=True)
@rule("squeeze", "squeeze.dim", "squeeze.dims", "prims.squeeze", "prims.split_dim", lazy=True)
@rule("prims.collapse_view", "prims.reshape", lazy=True)
def reshape(x: Tensor, *_: Any, out: Slot) -> Tensor:
    return x.reshape(out.shape)


@rule("expand", "expand_as", "broadcast_to", lazy=True)
def expand(x: Tensor, *_: Any, out: Slot) -> Tensor:
    return x.expand(out.shape)


@rule("prims.broadcast_in_dim", lazy=True)
def broadcast_in_dim(x: Tensor, shape: Sequence[int], dims: Sequence[int]) -> Tensor:
    sizes = dict(zip(dims, x.shape, strict=True))
    return x.reshape([sizes.get(dim, 1) for dim in range(len(shape))]).expand(shape)


@rule("permute", "prims.transpose", lazy=True)
def permute(x: Tensor, dims: Sequence[int]) -> Tensor:
    return x.permute(dims)


@rule("transpose.int", "swapaxes", "swapdims", "mT", lazy=True)
def transpose(x: Tensor, a: int = -2, b: int = -1) -> Tensor:
    return x.transpose(a, b) if x.rank else x


@rule("t", "numpy_T", lazy=True)
def reverse_dims(x: Tensor) -> Tensor:
    return x.permute(reversed(range(x.rank)))


@rule("movedim.int", lazy=True)
def movedim(x: Tensor, source: int, target: int) -> Tensor:
    return x.movedim(source, target)


@rule("slice.Tensor", lazy=True)
def slice_(x: Tensor, dim: int, start: int | None, stop: int | None, step: int) -> Tensor:
    positions = range(x.shape[dim])[start:stop:step]
    return x.slice(dim, positions.start, len(positions), step)


@rule("narrow", lazy=True)
def narrow(x: Tensor, dim: int, start: int, length: int) -> Tensor:
    return x.slice(dim, range(x.shape[dim])[start], length)


@rule("select.int", lazy=True)
def select(x: Tensor, dim: int, index: int) -> Tensor:
    return x.select(dim, index)


@rule("split_with_sizes", "split.sizes", "unsafe_split_with_sizes", lazy=True)
def split_with_sizes(x: Tensor, sizes: Sequence[int], dim: int) -> list[Tensor]:
    return [x.slice(dim, stop - n, n) for n, stop in zip(sizes, accumulate(sizes), strict=True)]


@rule("split.Tensor", "unsafe_split.Tensor", lazy=True)
def split(x: Tensor, size: int, dim: int) -> list[Tensor]:
    total = x.shape[dim]
    return [x.slice(dim, start, min(size, total - start)) for start in range(0, total, size)]


@rule("chunk", "unsafe_chunk", lazy=True)
def chunk(x: Tensor, chunks: int, dim: int) -> list[Tensor]:
    return split(x, -(-x.shape[dim] // chunks), dim)


@rule("unbind.int", lazy=True)
def unbind(x: Tensor, dim: int) -> list[Tensor]:
    return [x.select(dim, index) for index in range(x.shape[dim])]


@rule("repeat", lazy=True)
def repeat(x: Tensor, counts: Sequence[int], *, out: Slot) -> Tensor:
    shape = (1,) * (len(counts) - x.rank) + x.shape
    tiles = [size for pair in zip(counts, shape, strict=True) for size in pair]
    return x.reshape([size for n in shape for size in (1, n)]).expand(tiles).reshape(out.shape)


@rule("repeat_interleave.self_int", lazy=True)
def repeat_interleave(x: Tensor, count: int, dim: int | None, _: Any, *, out: Slot) -> Tensor:
    if dim is None or not x.rank:
        x, dim = x.reshape([prod(x.shape)]), 0
    at = x.dim(dim) + 1
    return x.unsqueeze(at).expand((*x.shape[:at], count, *x.shape[at:])).reshape(out.shape)


def _filled(names: str, position: int | None = None, number: float = 0) -> None:
    """Ops that give a constant: `number`, or their argument at `position`."""

    @rule(*names.split(), lazy=True)
    def constant(*args: Any, out: Slot, builder: Builder) -> Tensor:
        return full(builder, out.shape, number if position is None else args[position], out.dtype)


_filled("zeros zeros_like new_zeros zero")
_filled("empty.memory_format empty_like new_empty empty_strided new_empty_strided empty_permuted")
_filled("ones ones_like new_ones", number=1)
_filled("scalar_tensor", position=0)
_filled("full full_like fill.Scalar", position=1)
_filled("new_full", position=2)


@rule("copy", "fill.Tensor", lazy=True)
def copy(x: Tensor, source: Tensor | float, *_: Any) -> Tensor:
    if not isinstance(source, Tensor):
        return x.full(x.shape, source)
    return source.to(x.dtype).reshape(source.shape[max(source.rank - x.rank, 0) :]).expand(x.shape)
