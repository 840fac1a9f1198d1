"""Reading and writing the pools of a paged cache."""

from math import prod

from ktir.compute import Choice
from ktir.layout import STAGGER_BLOCK, round_up
from ktir.machine.formats import F32
from ktir.passes.torch_to_ktir import moves
from ktir.passes.torch_to_ktir.dims import Paged
from ktir.passes.torch_to_ktir.narrow import as_bytes, as_floats
from ktir.passes.torch_to_ktir.table import Place, rule
from ktir.passes.torch_to_ktir.tensor import Tensor
from ktir.passes.torch_to_ktir.values import Computed


@rule("ktir::paged_read", narrow=True, dims=Paged(), place=Place.DEVICE)
def paged_read(pool: Tensor, slots: Tensor) -> Tensor:
    rows = moves.take(as_bytes(pool), 1, slots, spread=True)
    return as_floats(_with_fixed_stick(rows, 0)).movedim(0, 1)


@rule("ktir::paged_write", narrow=True, dims=Paged(), place=Place.DEVICE)
def paged_write(pool: Tensor, slots: Tensor, rows: Tensor, are_distinct: bool) -> Tensor:
    rows = rows.movedim(0, 1).reshape((pool.shape[0], prod(slots.shape), *pool.shape[2:]))
    for dim in (dim for dim in range(rows.rank) if dim != 1 and len(rows.view.dims[dim]) > 1):
        rows = rows.merged(dim)  # so that one loop walks along any stick of the pool
    pool = moves.scatter(as_bytes(pool), 1, slots, as_bytes(rows), spread=are_distinct)
    return as_floats(_with_fixed_stick(pool, -1))


def _with_fixed_stick(result: Tensor, pool_at: int) -> Tensor:
    """Has a gather or a scatter take the pool's sticks along the dim that pads them least.

    That follows from the pool's shape alone. So all the programs that use a pool lay it out alike,
    and it stays on the card between them. `pool_at` is its place among the op's tensors.
    """
    step = result.view.buffer
    # Narrow data can have only one stick, so there is nothing to choose for it.
    if isinstance(step, Computed) and not step.format.is_narrow:
        shape, access = (*step.operands, step)[pool_at].shape, step.compute.accesses[pool_at]
        dims = [dim for dim, subscript in enumerate(access) if subscript.loops]
        if dims:
            staggered = step.format is F32  # as data that was widened arrives
            lanes = STAGGER_BLOCK if staggered else step.format.lanes
            dim = min(reversed(dims), key=lambda dim: round_up(shape[dim], lanes) / shape[dim])
            lane, _ = min(access[dim].terms, key=lambda term: term[1])
            result.builder.choices[step] = Choice(lane, staggered)
    return result
