"""Matrix products of any rank, and attention."""

from math import inf, prod
from typing import Any

from ktir.dialect.aten import Slot
from ktir.passes.torch_to_ktir.dtypes import BFLOAT16, BOOL, FLOAT32
from ktir.passes.torch_to_ktir.moves import arange
from ktir.passes.torch_to_ktir.primitives import matmul, reduce
from ktir.passes.torch_to_ktir.quantize import quantised_product, scheme_for
from ktir.passes.torch_to_ktir.rules.arithmetic import minimum
from ktir.passes.torch_to_ktir.rules.reductions import lowest, softmax_terms
from ktir.passes.torch_to_ktir.rules.transcendentals import log
from ktir.passes.torch_to_ktir.table import rule
from ktir.passes.torch_to_ktir.tensor import Operand, Tensor, where
from ktir.passes.torch_to_ktir.values import NoLowering


@rule("matmul", "mm", "bmm", "mv", "dot", "vdot")
def product(a: Tensor, b: Tensor, *, out: Slot) -> Tensor:
    rows = a.unsqueeze(0) if a.rank == 1 else a
    if format := scheme_for(a, b):
        return quantised_product(rows, b, format).reshape(out.shape)
    return matmul(rows, b.unsqueeze(1) if b.rank == 1 else b).reshape(out.shape)


@rule("linear")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None, *, out: Slot) -> Tensor:
    result = product(x, weight.transpose() if weight.rank == 2 else weight, out=out)
    return result if bias is None else result + bias


@rule("addmm", "baddbmm", "addmv")
def addmm(bias: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float, *, out: Slot) -> Tensor:
    result = product(a if alpha == 1 else a.wide(), b, out=out) * alpha
    return result + bias * beta if beta else result


def _share_heads(x: Tensor, query: Tensor) -> Tensor:
    """Each head repeated for the queries that share it. The repeats become a second M loop."""
    if min(x.rank, query.rank) < 3 or x.shape[-3] >= (heads := query.shape[-3]):
        return x
    *batch, own, length, width = x.shape
    repeated = x.unsqueeze(-3).expand((*batch, own, heads // own, length, width))
    return repeated.reshape((*batch, heads, length, width))


def _size(x: Tensor) -> int:
    return prod(axis.size for axis in x.view.axes if axis.dim is not None)


def _scores(
    query: Tensor, key: Tensor, mask: Tensor | None, causal: bool, scale: float | None
) -> Tensor:
    (queries, width), keys = query.shape[-2:], key.shape[-2]
    scale = max(width, 1) ** -0.5 if scale is None else scale
    if _size(key) < _size(query):
        scores = matmul(query, (key * scale).transpose())
    else:
        scores = matmul(query * scale, key.transpose())
    if causal:
        mask = arange(query, 0, keys) <= arange(query, 0, queries).unsqueeze(1)
    if mask is None:
        return scores
    if mask.dtype == BOOL:
        return where(mask, scores, -inf)
    return scores + (mask - _offset(mask) if _drowns(mask) else mask)


def _drowns(mask: Tensor | None) -> bool:
    return bool(mask and mask.dtype.itemsize == 2 and not mask.builder.options.fast_math)


def _offset(mask: Tensor) -> Tensor:
    """What an additive mask takes off a whole row. In 16 bits that would drown the scores.

    Softmax does not see it, unless it drowns them in float32 too, as it then does in PyTorch.
    """
    top = reduce("max", mask.compact(), [-1])
    return where(minimum(top < -64, top > -(2.0**24)), top, 0)


def _terms(scores: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """A row that a mask hides altogether attends to nothing."""
    floor: Operand | None = None if mask is None else lowest(scores)
    if mask is not None and mask.dtype == BOOL and scores.dtype == BFLOAT16:
        # An export holds bfloat16 as DL16, where its lowest value is no higher than -inf.
        floor = where(reduce("max", mask.compact(), [-1]), lowest(scores), scores.full((), 0))
    return softmax_terms(scores, -1, floor)


@rule("_scaled_dot_product_flash_attention_for_cpu")
def attention_and_logsumexp(query: Tensor, key: Tensor, value: Tensor, *args: Any) -> list[Tensor]:
    dropout, causal, mask, scale = args
    if dropout:
        raise NoLowering("the device has no random numbers (model.eval() turns dropout off)")
    key, value = (_share_heads(x, query) for x in (key, value))
    scores = _scores(query, key, mask, causal, scale)
    weights, total = _terms(scores, mask)
    if key.shape[-2] > value.shape[-1]:  # divide whichever has the shorter rows
        result = matmul(weights.wide(), value) / total
    else:
        result = matmul(weights / total, value)
    logsumexp = reduce("max", scores, [-1]) + log(total.to(FLOAT32))
    if mask and _drowns(mask):
        logsumexp += _offset(mask)
    return [result, logsumexp.reshape(scores.shape[:-1])]


@rule("scaled_dot_product_attention")
def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *args: Any) -> Tensor:
    dropout, causal, scale, _ = args
    return attention_and_logsumexp(query, key, value, dropout, causal, mask, scale)[0]


@rule("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_gradients(grad: Tensor, query: Tensor, *args: Any) -> list[Tensor]:
    own_key, own_value, result, _, _, causal, mask, scale = args
    key, value = (_share_heads(x, query) for x in (own_key, own_value))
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
