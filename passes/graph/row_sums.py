"""The sums of attention's weights, by which its result is divided.

The matrix unit multiplies 64 pairs in two thirds of the time that the vector unit takes to add one
number. So a product with a stick of ones is the quicker way to sum long rows. It leaves each row's
total in every lane of a stick, where it can divide the result a stick at a time.
"""

from math import prod

from ktir.passes.graph.band_blocks import LANES
from ktir.passes.torch_to_ktir.moves import arange
from ktir.passes.torch_to_ktir.primitives import times_constant
from ktir.passes.torch_to_ktir.scores import Scores
from ktir.passes.torch_to_ktir.tensor import Tensor

ROWS_PER_CORE, LONG_ROW = 64, 4 * LANES


def product_pays(a: Scores, rows: int) -> bool:
    """Whether so many rows at a time are enough to hide the time that reading the ones takes."""
    fits = a.value.dtype.itemsize == 2 and a.value.shape[-1] % LANES == 0
    is_many = rows // a.query.builder.target.cores >= ROWS_PER_CORE
    return bool(fits and is_many and a.shape[-1] >= LONG_ROW)


def sums_by_product(terms: Tensor) -> Tensor:
    """Gives the sum of each row in every lane of a stick, as `[..., rows, 64]`."""
    shape = terms.shape[-1], LANES
    return times_constant(
        terms, (arange(terms, 0, prod(shape)) >= 0).to(terms.dtype).reshape(shape)
    )


def divided(sums: Tensor, total: Tensor) -> Tensor:
    """Divides each row by its `total`, which is there once or in every lane of a stick."""
    if total.shape[-1] == 1:
        return sums / total
    sticks = sums.reshape((*sums.shape[:-1], sums.shape[-1] // LANES, LANES))
    return (sticks / total.unsqueeze(-2)).reshape(sums.shape)
