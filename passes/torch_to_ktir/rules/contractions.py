"""Matrix products of any rank."""

from collections.abc import Sequence
from math import prod

from ktir.dialect.aten import Call, Slot
from ktir.dialect.locations import is_backward, source_of
from ktir.passes.torch_to_ktir.dims import Einsum, Positionwise, Product
from ktir.passes.torch_to_ktir.dtypes import BFLOAT16, FLOAT16, FLOAT32
from ktir.passes.torch_to_ktir.primitives import matmul, reduce
from ktir.passes.torch_to_ktir.quantize import quantised_product, scheme_for
from ktir.passes.torch_to_ktir.table import Place, declare, idiom, rule
from ktir.passes.torch_to_ktir.tensor import Tensor


@rule("matmul", "mm", "bmm", dims=Product(), place=Place.OUTER)
@rule("mv", "dot", "vdot", dims=Product(), place=Place.DEVICE)
def product(a: Tensor, b: Tensor, *, out: Slot) -> Tensor:
    rows = a.unsqueeze(0) if a.rank == 1 else a
    if format := scheme_for(a, b, out):
        return quantised_product(rows, b, format).reshape(out.shape)
    if b.on_host and rows.rank == 2 and is_backward(source_of(a.builder.origin.location).module):
        # With one loop over the rows, the operands can trade places, and the weight is held once.
        rows = rows.merged(0) if len(rows.view.dims[0]) > 1 and not rows.on_host else rows
    return matmul(rows, b.unsqueeze(1) if b.rank == 1 else b).reshape(out.shape)


@idiom("sum.dim_IntList")
def summed_product(x: Tensor, dims: Sequence[int] | None, *_: object, out: Slot) -> Tensor | None:
    """Lowers `(a[:, None] * b[None]).sum(-1)` as a matrix product.

    A model that writes this in float32 asks for no rounding, whatever the precision of matmuls is.
    So float32 is matched only under `fast_math`.
    """
    name, factors = x.producer or ("", ())
    if name != "aten.mul.Tensor" or not dims or not all(isinstance(f, Tensor) for f in factors):
        return None
    allowed = (FLOAT16, BFLOAT16, *[FLOAT32] * x.builder.options.fast_math)
    if x.rank < 3 or out.dtype not in allowed or any(each.dtype != out.dtype for each in factors):
        return None
    reduced = sorted(x.dim(dim) for dim in dims)
    kept = [dim for dim in range(x.rank) if dim not in reduced]
    a, b = (each.expand(x.shape).permute([*kept, *reduced]) for each in factors)
    moves = [(a.view.moves(dim), b.view.moves(dim)) for dim in range(x.rank)]
    if not {(True, False), (False, True)} <= {*moves[: len(kept)]} or not all(
        map(all, moves[len(kept) :])
    ):
        return None
    depth = prod(a.shape[len(kept) :])
    a, b = (each.compact() for each in (a, b))
    rows = a.reshape((*a.shape[: len(kept)], 1, depth))
    return matmul(rows, b.reshape((*b.shape[: len(kept)], depth, 1))).reshape(out.shape)


def _routed_macs(call: Call) -> int:
    """Each row counts only for the experts that it has chosen."""
    rows, weights, chosen = call.args
    return int(prod(rows.shape[1:]) * weights.shape[-1] * chosen)


@rule("ktir::routed_product", dims=Product(), macs=_routed_macs)
def routed_product(rows: Tensor, weights: Tensor, _: int) -> Tensor:
    return matmul(rows, weights)


@rule("linear", dims=Product(bias=2, transposed=True), place=Place.DEVICE)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None, *, out: Slot) -> Tensor:
    result = product(x, weight.transpose() if weight.rank == 2 else weight, out=out)
    return result if bias is None else result + bias


@rule("addmm", "baddbmm", "addmv", dims=Product(left=1, bias=0), place=Place.DEVICE)
def addmm(bias: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float, *, out: Slot) -> Tensor:
    result = product(a if alpha == 1 else a.wide(), b, out=out) * alpha
    return result + bias * beta if beta else result


@rule("addbmm", place=Place.DEVICE, macs=lambda call: call.size * prod(call.args[1].shape[::2]))
def addbmm(bias: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float, *, out: Slot) -> Tensor:
    """The batch joins the dim that is summed."""
    depth = b.shape[0] * b.shape[1]
    a, b = a.transpose(0, 1).reshape((out.shape[0], depth)), b.reshape((depth, out.shape[1]))
    return addmm(bias, a, b, beta, alpha, out=out)


@rule("bilinear", place=Place.DEVICE, macs=lambda call: call.size * prod(call.args[2].shape[1:]))
def bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None, *, out: Slot) -> Tensor:
    rows, (outputs, height, width) = prod(out.shape[:-1]), weight.shape
    halfway = matmul(b.reshape((1, rows, width)).wide(), weight.transpose())
    total = reduce("sum", halfway * a.reshape((rows, height)), [-1])
    result = total.reshape((outputs, rows)).transpose().reshape(out.shape)
    return result if bias is None else result + bias


def _grouped_macs(call: Call) -> int:
    """Each row meets one group's matrix."""
    rows, weights, *_ = call.args
    return int(prod(rows.shape) * weights.shape[-1])


declare("*::*grouped_mm*", macs=_grouped_macs)
declare("mm.dtype", "bmm.dtype", dims=Product(), place=Place.OUTER)
declare("addmm.dtype", "baddbmm.dtype", dims=Product(left=1, bias=0), place=Place.DEVICE)
declare("einsum", dims=Einsum(), place=Place.DEVICE)
declare("inner", "tensordot", place=Place.DEVICE)
declare("outer", dims=Positionwise(), place=Place.POSITIONS)
