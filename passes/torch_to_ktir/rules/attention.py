"""`scaled_dot_product_attention` and its gradients."""

from collections.abc import Iterator
from math import inf
from typing import Any

import numpy as np

from ktir.layout import round_up
from ktir.passes.torch_to_ktir.bands import LANES, Band, band_added_by, split_mask
from ktir.passes.torch_to_ktir.blockwise import Attention, blockwise
from ktir.passes.torch_to_ktir.dtypes import BFLOAT16, BOOL, FLOAT32
from ktir.passes.torch_to_ktir.loops import empty
from ktir.passes.torch_to_ktir.moves import arange, box, pad, update
from ktir.passes.torch_to_ktir.primitives import matmul, reduce
from ktir.passes.torch_to_ktir.rules.arithmetic import absolute, minimum
from ktir.passes.torch_to_ktir.rules.reductions import lowest, softmax_terms
from ktir.passes.torch_to_ktir.rules.transcendentals import log
from ktir.passes.torch_to_ktir.table import rule
from ktir.passes.torch_to_ktir.tensor import Operand, Tensor, where
from ktir.passes.torch_to_ktir.values import NoLowering


def _share_heads(x: Tensor, query: Tensor) -> Tensor:
    """Each head repeated for the queries that share it. The repeats become a second M loop."""
    if min(x.rank, query.rank) < 3 or x.shape[-3] >= (heads := query.shape[-3]):
        return x
    *batch, own, length, width = x.shape
    repeated = x.unsqueeze(-3).expand((*batch, own, heads // own, length, width))
    return repeated.reshape((*batch, heads, length, width))


def _past(query: Tensor, key: Tensor) -> Tensor:
    return arange(query, 0, key.shape[-2]) <= arange(query, 0, query.shape[-2]).unsqueeze(1)


def _joined(query: Tensor, key: Tensor, mask: Tensor | None, causal: bool) -> Tensor | None:
    """A mask that comes with `is_causal` hides the future too."""
    if mask is None or not causal:
        return mask
    return where(_past(query, key), mask, mask.full((), 0 if mask.dtype == BOOL else -inf))


def _scores(
    query: Tensor, key: Tensor, mask: Tensor | None, causal: bool, scale: float | None
) -> Tensor:
    scale = max(query.shape[-1], 1) ** -0.5 if scale is None else scale
    if key.view.distinct < query.view.distinct:
        scores = matmul(query, (key * scale).transpose())
    else:
        scores = matmul(query * scale, key.transpose())
    if causal and mask is None:
        mask = _past(query, key)
    if mask is None:
        return scores
    if mask.dtype == BOOL:
        return where(mask, scores, -inf)
    return scores + (mask - _offset(mask) if _drowns(mask) else mask)


def _drowns(mask: Tensor | None) -> bool:
    return bool(mask and mask.dtype.itemsize == 2 and not mask.builder.options.fast_math)


def _offset(mask: Tensor) -> Tensor:
    """What an additive mask adds to a whole row. In 16 bits that would drown the scores.

    Softmax does not see it, unless it drowns them in float32 too, as it then does in PyTorch.
    A small one stays, since taking it off would round the mask once more.
    """
    top = reduce("max", mask.compact(), [-1])
    return where(minimum(absolute(top) > 64, top > -(2.0**24)), top, 0)


def _terms(scores: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """A row that a mask hides altogether attends to nothing."""
    floor: Operand | None = None if mask is None else lowest(scores)
    if mask is not None and mask.dtype == BOOL and scores.dtype == BFLOAT16:
        # An export holds bfloat16 as DL16, where its lowest value is no higher than -inf.
        floor = where(reduce("max", mask.compact(), [-1]), lowest(scores), scores.full((), 0))
    return softmax_terms(scores, -1, floor)


@rule("_scaled_dot_product_flash_attention_for_cpu")
def attention_and_logsumexp(query: Tensor, key: Tensor, value: Tensor, *args: Any) -> list[Tensor]:
    return list(_attend(query, key, value, *args))


def _attend(query: Tensor, key: Tensor, value: Tensor, *args: Any) -> Iterator[Tensor]:
    """The result, and then the logsumexp, which is not even built unless someone asks."""
    dropout, causal, mask, scale = args
    if dropout:
        raise NoLowering("the device has no random numbers (model.eval() turns dropout off)")
    shared = [_share_heads(x, query) for x in (key, value)]
    whole = _described(query, *shared, mask, causal, scale)
    is_ragged = key.shape[-2] % LANES and min(*whole.shape[-2:]) > 8 * LANES
    if whole.is_long:
        results = iter(blockwise(whole))
    elif is_ragged and not (mask or causal):
        results = _in_whole_sticks(query, key, value, scale)
    else:
        results = _at_once(query, *shared, mask, causal, scale)
    query.builder.hidden_macs += whole.hidden_macs
    return results


def _described(query: Tensor, key: Tensor, value: Tensor, *args: Any) -> Attention:
    mask, causal, scale = args
    batch = np.broadcast_shapes(*(x.shape[:-2] for x in (query, key, value, mask) if x))
    shape, dtype = (*batch, query.shape[-2], key.shape[-2]), query.dtype
    band, tests, bias = Band(high=0) if causal else Band(), list[Tensor](), list[Tensor]()
    if mask and mask.dtype == BOOL:
        own, tests = split_mask(mask, shape)
        band &= own
    elif mask and not causal and (seen := band_added_by(mask, shape)):
        band = seen
    elif mask := _joined(query, key, mask, causal):
        bias = [mask, _offset(mask)] if _drowns(mask) else [mask]
        dtype = FLOAT32 if dtype == BFLOAT16 else dtype  # DL16 cannot hold its lowest values

    def adjust(scores: Tensor, *others: Tensor) -> Tensor:
        if bias:
            return scores + (others[0] - others[1] if others[1:] else others[0])
        for test in others:
            scores = where(test, scores, -inf)
        return scores

    scale = max(query.shape[-1], 1) ** -0.5 if scale is None else scale
    return Attention(query, key, value, shape, dtype, scale, band, tests + bias, adjust, True)


def _at_once(query: Tensor, key: Tensor, value: Tensor, *args: Any) -> Iterator[Tensor]:
    mask, causal, scale = args
    mask = _joined(query, key, mask, causal)
    scores = _scores(query, key, mask, causal, scale)
    weights, total = _terms(scores, mask)
    if key.shape[-2] > value.shape[-1]:  # divide whichever has the shorter rows
        yield matmul(weights.wide(), value) / total
    else:
        yield matmul(weights / total, value)
    logsumexp = reduce("max", scores, [-1]) + log(total.to(FLOAT32))
    if mask and _drowns(mask):
        logsumexp += _offset(mask)
    yield logsumexp.reshape(scores.shape[:-1])


def _in_whole_sticks(query: Tensor, key: Tensor, value: Tensor, scale: Any) -> Iterator[Tensor]:
    """Copies of the first key fill the last stick, so that no pass need clear the scores' tail.

    They change no maximum, their values are zeros, and a product leaves them out of the total.
    """
    *batch, keys, width = key.shape
    shape = (*batch, round_up(keys, LANES), width)
    key = update(empty(key, shape), box(shape, len(batch), range(keys)), key)
    key = update(key, box(shape, len(batch), range(keys, shape[-2])), key.slice(-2, 0, 1).dense())
    value, real = pad(value, [(0, shape[-2] - keys), (0, 0)], 0), arange(key, 0, shape[-2]) < keys
    scores = _scores(query, _share_heads(key, query), None, False, scale)
    weights = softmax_terms(scores, -1)[0].wide()
    total = matmul(weights, real.to(weights.dtype).unsqueeze(1))
    yield matmul(weights, _share_heads(value, query)) / total
    yield (reduce("max", scores, [-1]) + log(total.to(FLOAT32))).reshape(scores.shape[:-1])


@rule("scaled_dot_product_attention")
def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *args: Any) -> Tensor:
    dropout, causal, scale, _ = args
    return next(_attend(query, key, value, dropout, causal, mask, scale))


@rule("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_gradients(grad: Tensor, query: Tensor, *args: Any) -> list[Tensor]:
    own_key, own_value, result, _, _, causal, mask, scale = args
    key, value = (_share_heads(x, query) for x in (own_key, own_value))
    mask = _joined(query, key, mask, causal)
    terms, total = _terms(_scores(query, key, mask, causal, scale), mask)
    weights = terms / total
    slopes = weights * (matmul(grad, value.transpose()) - reduce("sum", grad * result, [-1]))
    slopes *= query.shape[-1] ** -0.5 if scale is None else scale

    def gathered(shared: Tensor, own: Tensor) -> Tensor:
        groups = shared.reshape((*own.shape[:2], shared.shape[1] // own.shape[1], *own.shape[2:]))
        return reduce("sum", groups, [2]).reshape(own.shape)

    return [
        matmul(slopes, key),
        gathered(matmul(slopes.transpose(), query), own_key),
        gathered(matmul(weights.transpose(), grad), own_value),
    ]
