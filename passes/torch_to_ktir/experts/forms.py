"""The forms in which the device runs experts on few tokens. `blocks.py` has that for many.

`index` is `[tokens, chosen]`. With `shares` of that shape, a form gives the weighted sum of each
token's results, as `[tokens, 1, features]`. Without, it gives `[tokens, chosen, features]`.
"""

from math import prod

from ktir.passes.torch_to_ktir.experts.matrices import Matrices, Pick, along_columns
from ktir.passes.torch_to_ktir.experts.network import Network
from ktir.passes.torch_to_ktir.experts.sorting import hits_of
from ktir.passes.torch_to_ktir.loops import Cut, Trip, empty, in_turn, repeat, written
from ktir.passes.torch_to_ktir.primitives import matmul, reduce
from ktir.passes.torch_to_ktir.tensor import Tensor, where


def gathered(network: Network, index: Tensor, shares: Tensor | None) -> Tensor:
    """Each choice gathers its expert's weights, and multiplies a single column by them."""
    (tokens, chosen), x, last = index.shape, network.x, network.last
    count = tokens * chosen
    owners = index.reshape([count])

    def run(columns: Tensor, pick: Pick, choices: int) -> Tensor:
        hidden = network.hidden(columns, pick)
        hidden = hidden.reshape((choices, prod(hidden.shape) // choices, 1))
        return last.times(hidden, pick)

    def run_one(cut: Cut, results: Tensor) -> list[Tensor]:
        return [written(results, cut(results), run(cut(vectors), Pick(count, owners, cut), 1))]

    # The planner keeps gathered weights in LX by cutting either the choices or the rows, not both.
    if last.height * last.row_bytes > last.target.lx_bytes * last.target.cores and tokens > 1:
        vectors = x.expand((tokens, chosen, x.shape[2])).reshape((count, x.shape[2], 1)).dense()
        (results,) = in_turn(count, 1, 0, run_one, empty(x, (count, last.height, 1)))
    else:
        x = x if network.first else x.expand((tokens, chosen, x.shape[2]))
        results = run(x.reshape((prod(x.shape[:2]), x.shape[2], 1)), Pick(count, owners), count)
    results = results.reshape((tokens, chosen, last.height))
    return results if shares is None else reduce("sum", results * shares.unsqueeze(2), [1])


def wide(network: Network, index: Tensor, shares: Tensor) -> Tensor:
    """Every expert runs on every token, as if they were one MLP whose features are all of theirs.

    A mask clears the features of the experts that a token did not choose. They may have overflowed,
    so a share of 0 would not be enough. The last product then adds up one expert after another.
    """
    last, tokens = network.last, index.shape[0]
    hits = hits_of(index, last.experts).permute((1, 2, 0))
    weights = reduce("sum", where(hits, shares.transpose().unsqueeze(1), 0), [0])
    weights, is_chosen = (x.movedim(0, 1) for x in (weights, reduce("max", hits, [0])))
    with along_columns(index.builder, tokens):
        hidden = network.hidden(network.x.permute((1, 2, 0)), Pick(last.experts))
        if network.first:
            hidden = hidden.reshape((last.experts, network.first[0].height, tokens))
        total = _summed(last, where(is_chosen, hidden * weights, 0))
    if last.bias:
        total += matmul(last.bias.transpose(), weights.select(1, 0))
    return total.permute((2, 0, 1))


def _summed(matrices: Matrices, columns: Tensor) -> Tensor:
    """Adds up the product of each expert with its own part of `[experts, depth, tokens]`."""
    experts, depth, tokens = columns.shape
    columns = columns.reshape((1, experts * depth, tokens)).dense()

    def term(trip: Trip, first: int) -> Tensor:
        own = Pick(experts, cut=lambda table: trip.slice(table, 0, 1, first))
        return matrices.times(trip.slice(columns, 1, depth, first * depth), own, with_bias=False)

    # Starting from a product leaves the total on the cores that the other products will use.
    start = term(Trip(0, 1), 0)
    return repeat(experts - 1, lambda trip, total: [total + term(trip, 1)], start)[0]
