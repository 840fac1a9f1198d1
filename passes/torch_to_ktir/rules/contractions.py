"""Matrix products of any rank, and attention."""

from math import inf, prod

from ktir.dialect.aten import Slot
from ktir.passes.torch_to_ktir.dtypes import BOOL
from ktir.passes.torch_to_ktir.moves import arange
from ktir.passes.torch_to_ktir.primitives import matmul
from ktir.passes.torch_to_ktir.rules.reductions import softmax_terms
from ktir.passes.torch_to_ktir.table import rule
from ktir.passes.torch_to_ktir.tensor import Tensor, where
from ktir.passes.torch_to_ktir.values import NoLowering


@rule("matmul", "mm", "bmm", "mv", "dot", "vdot")
def product(a: Tensor, b: Tensor, *, out: Slot) -> Tensor:
    rows = a.unsqueeze(0) if a.rank == 1 else a
    return matmul(rows, b.unsqueeze(1) if b.rank == 1 else b).reshape(out.shape)


@rule("linear")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None, *, out: Slot) -> Tensor:
    result = product(x, weight.transpose() if weight.rank == 2 else weight, out=out)
    return result if bias is None else result + bias


@rule("addmm", "baddbmm", "addmv")
def addmm(bias: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float, *, out: Slot) -> Tensor:
    result = product(a if alpha == 1 else a.wide(), b, out=out) * alpha
    return result + bias * beta if beta else result


def _share_heads(x: Tensor, heads: int) -> Tensor:
    """Each head repeated for the queries that share it. The repeats become a second M loop."""
    *batch, own, length, width = x.shape
    repeated = x.unsqueeze(-3).expand((*batch, own, heads // own, length, width))
    return repeated.reshape((*batch, heads, length, width))


def _size(x: Tensor) -> int:
    return prod(axis.size for axis in x.view.axes if axis.dim is not None)


@rule("scaled_dot_product_attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
) -> Tensor:
    if dropout:
        raise NoLowering("the device has no random numbers")
    if grouped:
        key, value = (_share_heads(x, query.shape[-3]) for x in (key, value))
    (queries, width), keys = query.shape[-2:], key.shape[-2]
    scale = max(width, 1) ** -0.5 if scale is None else scale
    if _size(key) < _size(query):
        scores = matmul(query, (key * scale).transpose())
    else:
        scores = matmul(query * scale, key.transpose())

    masked = mask is not None
    if causal:
        mask = arange(query, 0, keys) <= arange(query, 0, queries).unsqueeze(1)
    if mask is not None and mask.dtype == BOOL:
        mask = where(mask, query.full((), 0), -inf)
    if mask is not None:
        scores = scores + mask.to(scores.dtype)

    _, weights, total = softmax_terms(scores, -1, masked)
    if keys > value.shape[-1]:  # divide whichever has the shorter rows
        return matmul(weights.wide(), value) / total
    return matmul(weights / total, value)
