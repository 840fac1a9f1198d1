"""The operators that tracing puts into a graph, to tell the lowering what ATen's cannot."""

import torch
from torch import Tensor

from ktir.errors import UnsupportedError


@torch.library.custom_op("ktir::routed_product", mutates_args=())
def routed_product(rows: Tensor, weights: Tensor, chosen: int) -> Tensor:
    """`torch.bmm` over experts, of which each row's result is wanted from only `chosen`."""
    return torch.bmm(rows, weights)


routed_product.register_fake(lambda rows, weights, _: torch.bmm(rows, weights))


@torch.library.custom_op("ktir::expert_product", mutates_args=())
def expert_product(
    x: Tensor, weights: Tensor, bias: Tensor | None, index: Tensor, shares: Tensor | None
) -> Tensor:
    """Applies to each token the linear layers of the experts that `index` chooses for it.

    `weights` is `[experts, out, in]` and `index` is `[tokens, chosen]`. `x` has a vector for each
    choice, `[tokens, chosen, in]`, or one for all of a token's. The result is
    `[tokens, chosen, out]`, or with `shares` the weighted sum of those, `[tokens, 1, out]`.
    """
    vectors, result = x.expand(*index.shape, -1), x.new_empty(*index.shape, weights.shape[1])
    for expert in index.unique():
        own = index == expert
        result[own] = vectors[own] @ weights.index_select(0, expert)[0].T
    result = result if bias is None else result + bias[index]
    return result if shares is None else (result * shares[..., None]).sum(1, keepdim=True)


expert_product.register_fake(
    lambda x, weights, _, index, shares: x.new_empty(
        index.shape[0], index.shape[1] if shares is None else 1, weights.shape[1]
    )
)


@torch.library.custom_op("ktir::narrow_product", mutates_args=())
def narrow_product(x: Tensor, weight: Tensor, rows: Tensor | None, columns: Tensor) -> Tensor:
    """`linear(x, weight) * rows * columns`, for a weight of int8 or float8 and its scales.

    With scales for its `rows`, `x` is first rounded to the weight's type.
    """
    left = x.float()
    if rows is not None:
        limits = (torch.finfo if weight.is_floating_point() else torch.iinfo)(weight.dtype)
        left = left if weight.is_floating_point() else left.round()
        left = left.clamp(limits.min, limits.max).to(weight.dtype).float() * rows
    return (left @ weight.float().T * columns).to(x.dtype)


narrow_product.register_fake(lambda x, weight, *_: x.new_empty(*x.shape[:-1], len(weight)))


@torch.library.custom_op("ktir::widened", mutates_args=())
def widened(weight: Tensor) -> Tensor:
    """Marks a weight that was quantised, but that the device can hold only as floats."""
    return weight.clone()


widened.register_fake(torch.empty_like)


@torch.library.custom_op("ktir::required", mutates_args=())
def required(x: Tensor, test: Tensor, message: str) -> Tensor:
    """Gives `x` if the test is true throughout, and otherwise fails the call."""
    if not test.all():
        raise ValueError(message)
    return x.clone()


required.register_fake(lambda x, *_: torch.empty_like(x))


@torch.library.custom_op("ktir::packed_recurrence", mutates_args=())
def packed_recurrence(
    x: Tensor,
    states: list[Tensor],
    weights: list[Tensor],
    is_real: Tensor,
    kind: str,
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> list[Tensor]:
    """Runs `torch.lstm` or its like over padded sequences, longest first, as if they were packed.

    `is_real` is `[steps, batch]`, like the first dims of `x`. This gives the output, which means
    nothing at a step that is not real, and the states after each sequence's last step.
    """
    sizes, state = is_real.sum(1), states if kind == "lstm" else states[0]
    settings = has_biases, layers, dropout, train, bidirectional
    rows, *last = getattr(torch, kind)(x[is_real], sizes[sizes > 0], state, weights, *settings)
    return [rows.new_zeros(*is_real.shape, rows.shape[1]).index_put((is_real,), rows), *last]


packed_recurrence.register_fake(
    lambda x, states, *args: [
        x.new_empty(*x.shape[:2], states[0].shape[2] * (1 + args[-1])),
        *(state.new_empty(state.shape) for state in states),
    ]
)


@torch.library.custom_op("ktir::paged_read", mutates_args=())
def paged_read(pool: Tensor, slots: Tensor) -> Tensor:
    """Takes rows from a pool of `[heads, slots, ...]`, and gives `[batch, heads, rows, ...]`.

    `slots` is `[batch, rows]`. Unlike those of `index_select`, they are shared among the cores.
    """
    return pool[:, slots].transpose(0, 1).contiguous()


paged_read.register_fake(
    lambda pool, slots: pool.new_empty(len(slots), len(pool), slots.shape[1], *pool.shape[2:])
)


@torch.library.custom_op("ktir::paged_write", mutates_args=())
def paged_write(pool: Tensor, slots: Tensor, rows: Tensor, are_distinct: bool) -> Tensor:
    """Gives the pool with `rows` in its `slots`. Cores can share only distinct slots."""
    pool = pool.clone()
    pool[:, slots] = rows.transpose(0, 1)  # `index_copy` takes no float8
    return pool


paged_write.register_fake(lambda pool, *_: torch.empty_like(pool))


@torch.library.custom_op("ktir::after", mutates_args=())
def after(x: Tensor, earlier: list[Tensor]) -> Tensor:
    """A copy of `x` that is made only once the `earlier` tensors have been."""
    return x.clone()


after.register_fake(lambda x, _: torch.empty_like(x))


@torch.library.custom_op("ktir::all_reduce", mutates_args=())
def all_reduce(x: Tensor) -> Tensor:
    """The sum of every card's tensor."""
    raise UnsupportedError(f"the cards cannot add up tensors of {x.dtype}")


all_reduce.register_fake(torch.empty_like)


@torch.library.custom_op("ktir::all_gather", mutates_args=())
def all_gather(x: Tensor, cards: int) -> Tensor:
    """Every card's tensor, along a new first dim."""
    raise UnsupportedError(f"the cards cannot gather tensors of {x.dtype}")


all_gather.register_fake(lambda x, cards: x.new_empty(cards, *x.shape))
