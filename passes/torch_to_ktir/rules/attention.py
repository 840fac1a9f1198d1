"""`scaled_dot_product_attention` and its gradients."""

from math import inf, prod

import numpy as np

from ktir.dialect.attention import MAX_HEAD_LOOPS, Attention, Band
from ktir.dialect.attributes import HOST_DTYPES
from ktir.machine.formats import F16
from ktir.passes.torch_to_ktir.bands import band_added_by, split_mask
from ktir.passes.torch_to_ktir.dtypes import BOOL, DEVICE_FLOATS, FLOAT16, FLOAT32
from ktir.passes.torch_to_ktir.moves import arange
from ktir.passes.torch_to_ktir.primitives import matmul, reduce
from ktir.passes.torch_to_ktir.scores import WIDEN, Change, Scores
from ktir.passes.torch_to_ktir.table import rule
from ktir.passes.torch_to_ktir.tensor import Tensor
from ktir.passes.torch_to_ktir.values import NoLowering
from ktir.passes.torch_to_ktir.view import View, common_loops, flat

Mask = Tensor | None


def attend(scores: Scores) -> list[Tensor]:
    """Records a `ktir.attention`, and gives its result and its logsumexp."""
    query, (*batch, queries, keys) = scores.query, scores.shape
    builder, others = query.builder, scores.operands
    if query.dtype not in DEVICE_FLOATS:
        raise NoLowering(f"the device has no attention in {query.dtype}")
    matrices = [x.expand((*batch, *x.shape[-2:])) for x in (query, scores.key, scores.value)]
    views = _with_single_axes([*matrices, *(x.expand(scores.shape) for x in others)])
    attention = Attention(
        (*views[0].shape[:-2], queries, keys, query.shape[-1], scores.value.shape[-1]),
        next(name for name, dtype in HOST_DTYPES.items() if dtype == query.dtype),
        float(scores.scale),
        scores.band,
        tuple(change.step for change in scores.changes),
        scores.is_safe,
    )
    builder.hidden_macs += attention.hidden_macs
    result, logs = builder.attend(attention, views, query.format)
    rows = (*batch, queries)
    return [
        query.with_view(View.of(result, (*rows, scores.value.shape[-1]))),
        Tensor(builder, rows, FLOAT32, View.of(logs, rows)),
    ]


def _with_single_axes(tensors: list[Tensor]) -> list[View]:
    """Gives views with one loop along each dim of their matrices, and the same loops over heads."""
    tensors = [x.with_view(x.view) for x in tensors]
    for dim in -2, -1:
        tensors = [x.merged(dim) if len(x.view.dims[dim]) > 1 else x for x in tensors]
    loops = common_loops([x.view._replace(dims=x.view.dims[:-2]) for x in tensors])
    if loops is not None and len(flat(loops)) <= MAX_HEAD_LOOPS:
        return [x.view.regroup((*flat(loops), *x.shape[-2:])) for x in tensors]
    stacks = [x.reshape((prod(x.shape[:-2]), *x.shape[-2:])) for x in tensors]
    return [(x.merged(0) if len(x.view.dims[0]) > 1 else x).view for x in stacks]


def _share_heads(x: Tensor, query: Tensor) -> Tensor:
    """Repeats each head for the queries that share it. The repeats become a second M loop."""
    if min(x.rank, query.rank) < 3 or x.shape[-3] >= (heads := query.shape[-3]):
        return x
    *batch, own, length, width = x.shape
    repeated = x.unsqueeze(-3).expand((*batch, own, heads // own, length, width))
    return repeated.reshape((*batch, heads, length, width))


def _scores(
    query: Tensor, key: Tensor, value: Tensor, mask: Mask, causal: bool, scale: float | None
) -> Scores:
    if not query.shape[-1]:  # every score is an empty sum
        query, key = (x.full((*x.shape[:-1], 1), 0) for x in (query, key))
    key, value = (_share_heads(x, query) for x in (key, value))
    batch = np.broadcast_shapes(*(x.shape[:-2] for x in (query, key, value, mask) if x))
    shape = (*batch, query.shape[-2], key.shape[-2])
    band, changes = Band(high=0) if causal else Band(), []
    if mask and mask.dtype == BOOL:
        own, tests = split_mask(mask, shape)
        band, changes = band & own, [Change("keep", (test, -inf)) for test in tests]
    elif mask and not causal and (seen := band_added_by(mask, shape)):
        band = seen
    elif mask:
        changes = [] if mask.dtype == query.dtype else [WIDEN]
        changes.append(Change("bias", (mask,)))
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    return Scores(query, key, value, shape, scale, band, tuple(changes), is_safe=True)


@rule("_scaled_dot_product_flash_attention_for_cpu")
def attention_and_logsumexp(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float,
    causal: bool,
    mask: Mask,
    scale: float | None,
) -> list[Tensor]:
    if dropout:
        raise NoLowering("the device has no random numbers (model.eval() turns dropout off)")
    scores = _scores(query, key, value, mask, causal, scale)
    if 0 in scores.value.shape:
        rows = scores.shape[:-1]
        return [query.full((*rows, value.shape[-1]), 0), query.full(rows, 0, FLOAT32)]
    return attend(scores)


@rule("scaled_dot_product_attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask,
    dropout: float,
    causal: bool,
    scale: float | None,
    _shares_heads: bool,
) -> Tensor:
    if dropout or not _shares_sticks(query, key, value, mask):
        return attention_and_logsumexp(query, key, value, dropout, causal, mask, scale)[0]
    # Two heads of 32 share a stick, and taking them apart would cost more than attention does. So
    # each attends over the whole stick, with zeros for the other's lanes of its query.
    batch, heads, _, width = query.shape
    count = F16.lanes // width
    owners = arange(query, 0, count).reshape((count, 1, 1))
    lanes = arange(query, 0, F16.lanes)
    own = ((lanes >= owners * width).to(query.dtype) * (lanes < (owners + 1) * width)).to(
        query.dtype
    )

    def in_sticks(x: Tensor) -> Tensor:
        x = x.transpose(1, 2).reshape((batch, x.shape[2], heads // count, 1, F16.lanes))
        return x.movedim(1, 3)

    scaled = in_sticks(query) * (own * (width**-0.5 if scale is None else scale))
    mask = mask and mask.unsqueeze(-3)
    sums = attend(_scores(scaled, in_sticks(key), in_sticks(value), mask, causal, 1))[0]
    result = reduce("sum", sums * own, [2]).movedim(3, 1)
    return result.reshape((batch, query.shape[2], heads, width)).transpose(1, 2)


def _shares_sticks(query: Tensor, key: Tensor, value: Tensor, mask: Mask) -> bool:
    """Whether several heads lie side by side in each stick, as a linear layer leaves them.

    An infinity in one would reach the others as NaN, so this is for `fast_math` alone.
    """
    width, matrices = query.shape[-1], (query, key, value)
    if not query.builder.options.fast_math or query.rank != 4 or width not in (16, 32):
        return False
    batch, heads = query.shape[:2]
    if heads * width % F16.lanes or (mask and (mask.rank < 3 or mask.shape[-3] > 1)):
        return False
    return all(
        (x.shape[:2], x.shape[3:], x.dtype) == ((batch, heads), (width,), FLOAT16)
        and 0 not in x.shape
        and x.view.permute((0, 2, 1, 3)).is_row_major
        and x.view.buffer.shape[-1] == heads * width
        for x in matrices
    )


@rule("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_gradients(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor,
    _logsumexp: Tensor,
    _dropout: float,
    causal: bool,
    mask: Mask,
    scale: float | None,
) -> list[Tensor]:
    """Computes the weights again from the scores, and from them the three gradients."""
    scores = _scores(query, key, value, mask, causal, scale).with_offset()
    terms, total = scores.terms(scores.whole())
    weights = terms / total
    flow = matmul(grad, scores.value.transpose()) - reduce("sum", grad * result, [-1])
    slopes = weights * flow * scores.scale

    def gathered(shared: Tensor, own: Tensor) -> Tensor:
        groups = shared.reshape((*own.shape[:2], shared.shape[1] // own.shape[1], *own.shape[2:]))
        return reduce("sum", groups, [2]).reshape(own.shape)

    return [
        matmul(slopes, scores.key),
        gathered(matmul(slopes.transpose(), query), key),
        gathered(matmul(weights.transpose(), grad), value),
    ]
