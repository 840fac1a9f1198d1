"""Reading and writing the pools of a paged cache."""

from math import prod

from ktir.passes.torch_to_ktir import moves
from ktir.passes.torch_to_ktir.dims import Paged
from ktir.passes.torch_to_ktir.table import Place, rule
from ktir.passes.torch_to_ktir.tensor import Tensor


@rule("ktir::paged_read", dims=Paged(), place=Place.DEVICE)
def paged_read(pool: Tensor, slots: Tensor) -> Tensor:
    return moves.take(pool, 1, slots, spread=True).movedim(0, 1)


@rule("ktir::paged_write", dims=Paged(), place=Place.DEVICE)
def paged_write(pool: Tensor, slots: Tensor, rows: Tensor, are_distinct: bool) -> Tensor:
    rows = rows.movedim(0, 1).reshape((pool.shape[0], prod(slots.shape), *pool.shape[2:]))
    return moves.scatter(pool, 1, slots, rows, spread=are_distinct)
