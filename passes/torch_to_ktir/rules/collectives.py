"""What the cards of one model do together. `ktir-shard` writes these ops."""

from ktir.dialect.locations import source_of
from ktir.errors import UnsupportedError
from ktir.passes.torch_to_ktir.dims import Collective
from ktir.passes.torch_to_ktir.primitives import reduce
from ktir.passes.torch_to_ktir.table import rule
from ktir.passes.torch_to_ktir.tensor import Tensor
from ktir.passes.torch_to_ktir.values import Collected
from ktir.passes.torch_to_ktir.view import View


@rule("ktir::all_reduce", dims=Collective(), lazy=True)
def all_reduce(x: Tensor) -> Tensor:
    """Gives the sum of every card's tensor.

    IBM's collective adds only 16-bit floats, so each card gathers any other kind and adds it up.
    """
    if x.format.bits == 16:
        return _collected(x, ())
    return reduce("sum", all_gather(x, x.builder.options.cards), [0]).reshape(x.shape)


@rule("ktir::all_gather", dims=Collective(), lazy=True)
def all_gather(x: Tensor, cards: int) -> Tensor:
    """Gives every card's tensor, along a new first dim."""
    return _collected(x, (cards,))


def _collected(x: Tensor, leading: tuple[int, ...]) -> Tensor:
    builder, origin = x.builder, x.builder.origin
    source = builder.dense(x.view).buffer
    if source.loop:
        raise UnsupportedError(f"{origin.name} at {source_of(origin.location)} is in a time loop")
    result = Collected((*leading, *source.shape), source.format, source, origin)
    return x.with_view(View.of(result, (*leading, *x.shape)))
