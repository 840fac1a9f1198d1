"""Ops that only move elements, in patterns that no view states. Each is one gather.

The host runs the op on the *positions* of the elements, which gives the index of that gather.
"""

from collections.abc import Sequence
from math import prod

from ktir.dialect.aten import Slot
from ktir.passes.torch_to_ktir import moves
from ktir.passes.torch_to_ktir.dtypes import FLOAT32, INT64
from ktir.passes.torch_to_ktir.indices import checked, on_host
from ktir.passes.torch_to_ktir.table import rule
from ktir.passes.torch_to_ktir.tensor import Tensor


def _numbered(x: Tensor, first: int = 0) -> Tensor:
    return moves.arange(x, first, first + prod(x.shape)).reshape(x.shape)


def _hosted(args: Sequence[object]) -> list[object]:
    return [on_host(arg) if isinstance(arg, Tensor) else arg for arg in args]


def _picking(name: str) -> None:
    """Registers an op whose result has only elements of its first argument."""

    @rule(name)
    def lower(x: Tensor, *args: object, out: Slot) -> Tensor:
        positions = _numbered(x).aten(name, *_hosted(args), shape=out.shape)
        return moves.take(x.flatten(), 0, positions)


def placed(
    name: str,
    x: Tensor,
    before: Sequence[object],
    source: Tensor,
    after: Sequence[object],
    out: Slot,
) -> Tensor:
    """Lowers `name(x, *before, source, *after)`, which replaces some elements of `x`."""
    if 0 in source.shape:
        return x.expand(out.shape)
    numbered = (*_hosted(before), _numbered(source, prod(x.shape)), *_hosted(after))
    positions = _numbered(x).aten(name, *numbered, shape=out.shape)
    return moves.take(
        moves.concatenate([x.flatten(), source.to(x.dtype).flatten()], 0), 0, positions
    )


_picking("diagonal")
_picking("diagonal_copy")


@rule("take")
def take(x: Tensor, index: Tensor) -> Tensor:
    return moves.take(x.flatten(), 0, checked(index, prod(x.shape), wraps=True))


@rule("diagonal_scatter", linear=(0, 1))
def diagonal_scatter(x: Tensor, source: Tensor, *where: int, out: Slot) -> Tensor:
    return placed("diagonal_scatter", x, (), source, where, out)


@rule("masked_scatter", linear=(0, 2))
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor, *, out: Slot) -> Tensor:
    return placed("masked_scatter", x, (mask,), source, (), out)


@rule("unfold", "unfold_copy")
def unfold(x: Tensor, dim: int, size: int, step: int, *, out: Slot) -> Tensor:
    if not x.rank:
        return x.reshape(out.shape)
    starts = moves.arange(x, 0, x.shape[dim] - size + 1, step).unsqueeze(1)
    return moves.take(x, dim, starts + moves.arange(x, 0, size)).movedim(x.dim(dim) + 1, -1)


def _nearest(name: str) -> None:
    @rule(name)
    def lower(x: Tensor, *args: object, out: Slot) -> Tensor:
        """Gathers along one dim after another, so that whole rows move at once.

        PyTorch picks its kernel, and with it the rounding of positions, by the whole shape.
        """
        space, grown = (1, 1, *x.shape[2:]), (1, 1, *out.shape[2:])
        for dim in range(2, x.rank):
            line = moves.arange(x, 0, space[dim]).to(FLOAT32)
            grid = line.reshape((space[dim], *(1,) * (x.rank - 1 - dim))).expand(space)
            picked = grid.aten(name, *args, shape=grown)
            for other in range(2, x.rank):
                picked = picked if other == dim else picked.slice(other, 0, 1)
            x = moves.take(x, dim, picked.to(INT64).reshape([grown[dim]]))
        return x


for _rank in (1, 2, 3):
    _nearest(f"upsample_nearest{_rank}d.vec")
    _nearest(f"_upsample_nearest_exact{_rank}d.vec")
