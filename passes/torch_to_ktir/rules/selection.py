"""The largest and smallest elements, and their positions, from maxima and comparisons.

Positions are computed as floats, which a download or a gather turns into integers.
"""

from math import inf, nan, prod

from ktir.dialect.aten import Slot
from ktir.passes.torch_to_ktir import moves
from ktir.passes.torch_to_ktir.bounds import EXACT
from ktir.passes.torch_to_ktir.dims import Along, Reduction, argument
from ktir.passes.torch_to_ktir.dtypes import FLOAT32, INT64, is_integral
from ktir.passes.torch_to_ktir.indices import EXACT_IN_16_BITS
from ktir.passes.torch_to_ktir.primitives import reduce
from ktir.passes.torch_to_ktir.rules.arithmetic import equal, isnan, maximum
from ktir.passes.torch_to_ktir.table import rule
from ktir.passes.torch_to_ktir.tensor import Tensor, where
from ktir.passes.torch_to_ktir.values import NoLowering

_MAX_ROUNDS = 256


def _positions(x: Tensor, dim: int) -> Tensor:
    size = x.shape[dim]
    if size > EXACT:
        raise NoLowering("float32 cannot count so many elements")
    dtype = x.dtype if size <= EXACT_IN_16_BITS and not is_integral(x.dtype) else FLOAT32
    return moves.arange(x, 0, size).to(dtype).reshape((size, *(1,) * (x.rank - 1 - x.dim(dim))))


def _first_at(x: Tensor, best: Tensor, positions: Tensor, dim: int) -> Tensor:
    """Gives the least position at which `x` holds `best`. As in PyTorch, NaN beats any number."""
    holds = maximum(equal(x, best), isnan(x))
    return reduce("min", where(holds, positions, x.shape[dim] - 1), [dim])


def _as_indices(positions: Tensor) -> Tensor:
    return Tensor(positions.builder, positions.shape, INT64, positions.view)


def _extreme(name: str, identity: float) -> None:
    dims = Reduction(argument(1), identity, gives_positions=True)

    @rule(f"{name}.dim", dims=dims)
    def with_position(x: Tensor, dim: int, _: object, *, out: Slot) -> tuple[Tensor, Tensor]:
        x = x if x.rank else x.reshape([1])
        best = reduce(name, x, [dim])
        position = _as_indices(_first_at(x, best, _positions(x, dim), dim))
        return best.reshape(out.shape), position.reshape(out.shape)

    @rule(f"arg{name}", dims=dims)
    def position(x: Tensor, dim: int | None, _: object, *, out: Slot) -> Tensor:
        line = x.reshape([prod(x.shape)]) if dim is None else x
        return with_position(line, dim or 0, None, out=out)[1]


_extreme("max", -inf)
_extreme("min", inf)


@rule("topk", dims=Along(argument(2)))
def topk(x: Tensor, k: int, dim: int, largest: bool, _: bool, *, out: Slot) -> list[Tensor]:
    """Makes `k` rounds, each of which takes the best element that is left."""
    if k > _MAX_ROUNDS:
        raise NoLowering(f"it would take {k} rounds, and the limit is {_MAX_ROUNDS}")
    x = x if x.rank else x.reshape([1])
    name, worst = ("max", -inf) if largest else ("min", inf)
    size, left = x.shape[dim], _positions(x, dim)
    values, positions = [], []
    # NaN counts as the largest, so among the smallest it has to wait until no number is left.
    nans = None if largest or is_integral(x.dtype) else isnan(x)
    if nans:
        x, numbers = where(nans, worst, x), size - reduce("sum", nans.to(FLOAT32), [dim])
    for done in range(k):
        best, eligible = reduce(name, x, [dim]), left
        if nans:
            eligible = where(equal(nans, has_number := numbers > done), size - 1, left)
        values.append(where(has_number, best, nan) if nans else best)
        positions.append(_first_at(x, best, eligible, dim))
        taken = equal(left, positions[-1])
        # An element that is taken also loses its position, in case the rest are just as bad.
        x, left = where(taken, worst, x), where(taken, size - 1, left)
    found = moves.concatenate(values, dim), _as_indices(moves.concatenate(positions, dim))
    return [tensor.reshape(out.shape) for tensor in found]
