"""Attention over a long row of keys that ends within a stick.

The rest of that stick may hold NaN, so both operands of the second product must have it cleared,
which takes a pass over each. These two forms do without those passes.
"""

from collections.abc import Iterator
from dataclasses import replace
from math import prod

from ktir.passes.graph.band_blocks import LANES
from ktir.passes.torch_to_ktir.dtypes import FLOAT32
from ktir.passes.torch_to_ktir.loops import empty
from ktir.passes.torch_to_ktir.moves import arange, box, update
from ktir.passes.torch_to_ktir.primitives import matmul, reduce
from ktir.passes.torch_to_ktir.rules.transcendentals import log
from ktir.passes.torch_to_ktir.scores import Scores
from ktir.passes.torch_to_ktir.tensor import Tensor
from ktir.passes.torch_to_ktir.values import Upload
from ktir.passes.torch_to_ktir.view import View


def weighed(terms: Tensor, value: Tensor) -> Tensor:
    """Gives `terms @ value` for a few queries.

    The last stick of keys has a product of its own, so that only it has to be cleared. Values that
    are uploaded for this product have zeros there already.
    """
    whole, tail = value.shape[-2] // LANES * LANES, value.shape[-2] % LANES
    if not tail or isinstance(value.view.buffer, Upload):
        return matmul(terms, value)
    first, last = (
        matmul(terms.slice(-1, start, count), value.slice(-2, start, count))
        for start, count in ((0, whole), (whole, tail))
    )
    return first + last


def in_whole_sticks(a: Scores) -> Iterator[Tensor]:
    """Yields the result and then the logsumexp, for many queries.

    Copies of the first key make the keys up to whole sticks. The copies change no maximum,
    their values are zeros, and a product keeps them out of the sum.
    They come first, so that cores may run past the last key: 32 then take 47 each of 1,500.
    """
    matrix, heads = [len(a.shape) - 2, len(a.shape) - 1], a.shape[:-2]
    added = -a.shape[-1] % LANES
    key = _lengthened(a.key.compact(matrix), added, repeats=True)
    value = _lengthened(a.value.compact(matrix), added, repeats=False)
    real = arange(key, 0, keys := key.shape[-2]) >= added
    key, value = (x.expand((*heads, *x.shape[-2:])) for x in (key, value))
    scores = (a := replace(a, key=key, shape=(*a.shape[:-1], keys))).whole()
    weights = a.terms(scores)[0].wide()
    total = matmul(weights, real.to(weights.dtype).unsqueeze(1))
    yield matmul(weights, value) / total
    yield reduce("max", scores, [-1]) + log(total.to(FLOAT32))


def _lengthened(x: Tensor, count: int, repeats: bool) -> Tensor:
    """Puts `count` rows before those of some matrices: copies of the first row, or else zeros.

    The result keeps the dims of the buffer if it can. The op that makes that buffer then writes
    straight into the longer one.
    """
    view, dim = x.view, x.rank - 2
    own, stored = view.own_dim(dim), view.buffer.shape
    keeps_dims = own is not None and view.distinct == prod(stored) and 1 not in stored
    whole, along = (x.with_view(View.of(view.buffer)), own or 0) if keeps_dims else (x, dim)
    rows = count + x.shape[dim]
    shape = (*whole.shape[:along], rows, *whole.shape[along + 1 :])
    longer = update(empty(whole, shape), box(shape, along, range(count, rows)), whole)
    filler = longer.slice(along, count, 1).dense() if repeats else x.full((), 0)
    longer = update(longer, box(shape, along, range(count)), filler)
    if not keeps_dims:
        return longer
    dims = (*view.dims[:dim], longer.view.dims[along], view.dims[-1])
    return x.with_view(view._replace(buffer=longer.view.buffer, dims=dims))
