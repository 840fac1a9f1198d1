"""The device ops beyond pointwise ones, on tensors of any shape: reductions and products."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from functools import reduce as fold
from math import prod

import numpy as np

from ktir.dialect.verifiers import MAX_LOOPS
from ktir.machine.formats import BF16, DL16, F16, F32, Format
from ktir.opfuncs import OPFUNCS
from ktir.passes.torch_to_ktir.dtypes import FLOAT32, is_integral, result_dtype
from ktir.passes.torch_to_ktir.long_dims import in_blocks, is_long
from ktir.passes.torch_to_ktir.scaling import peak_at_load, scale_for
from ktir.passes.torch_to_ktir.tensor import Tensor, pointwise
from ktir.passes.torch_to_ktir.values import NoLowering
from ktir.passes.torch_to_ktir.vector_products import in_runs, longest_sum, sum_of_products
from ktir.passes.torch_to_ktir.view import common_loops, flat


def reduce(name: str, x: Tensor, dims: Iterable[int]) -> Tensor:
    """Apply a reduction OpFunc, or `prod`, over some dims, which stay with size 1."""
    reduced = sorted({x.dim(dim) for dim in dims}) if x.rank else []
    if name == "prod":
        return fold(_product, reduced, x)
    shape = tuple(1 if dim in reduced else size for dim, size in enumerate(x.shape))
    if len(x.view.axes) > MAX_LOOPS:
        kept = [dim for dim in range(x.rank) if dim not in reduced]
        rows = x.permute([*kept, *reduced]).reshape((prod(shape), prod(x.shape) // prod(shape)))
        return reduce(name, rows.dense(), [1]).reshape(shape)

    axes = [(dim, axis) for dim, axes in enumerate(x.view.dims) for axis in axes]
    loops = [n for n, (dim, axis) in enumerate(axes) if dim in reduced and axis.dim is not None]
    repeats = [n for n, (dim, axis) in enumerate(axes) if dim in reduced and axis.dim is None]
    if name == "sum" and len(loops) > 1 and x.format in (F16, BF16):
        return reduce(name, x.to(FLOAT32), reduced).to(x.dtype)  # a partial sum may not fit
    view = x.operand(x.format).regroup(tuple(axis.size for _, axis in axes)).first(repeats)
    # One op reduces one loop. The outer ones go first, since they leave the sticks dense. But a
    # long one goes before those, so that `ktir-tile-reductions` need not store what it reads.
    for loop in sorted(loops, key=lambda n: not is_long(axes[n][1].size, x.builder.target)):
        scale = [1 / axes[loop][1].size] if name == "mean" else []
        view = x.builder.apply(OPFUNCS[name], [view], x.format, [loop], scale)
    result = x.with_view(view.regroup(shape))
    if name == "sum" and repeats:
        return result * prod(axes[loop][1].size for loop in repeats)
    return pointwise("abs", result) if name == "absmax" and not loops else result


def _product(x: Tensor, dim: int) -> Tensor:
    """Multiplies the elements along a dim by halving it again and again, as no OpFunc does so."""
    half, odd = divmod(x.shape[dim], 2)
    if not half:
        return x
    total = _product(x.slice(dim, 0, half) * x.slice(dim, half, half), dim)
    return total * x.slice(dim, 2 * half, 1) if odd else total


def narrow_format(*operands: Tensor) -> Format:
    """Returns the 16-bit format of the result of an OpFunc that has no float32 form."""
    dtype = result_dtype(operands)
    if is_integral(dtype):
        raise NoLowering("the device's 16-bit floats would round the integers")
    format = operands[0].builder.format_of(dtype)
    wide = format is F16 and any(operand.is_wide for operand in operands)
    return DL16 if format is F32 or wide else format


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Multiplies [..., M, K] by [..., K, N], with the leading dims broadcast.

    Float32 stays on the vector unit, unless the options allow it to be rounded.
    """
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    (m, k), n = a.shape[-2:], b.shape[-1]
    dtype = result_dtype((a, b))
    if k != b.shape[-2]:
        raise ValueError(f"cannot multiply {list(a.shape)} by {list(b.shape)}")
    if k <= 1:
        return a * b if k else a.full((*batch, m, n), 0)

    # Float32 products are scaled or cut up below, after which no pass could take them in blocks.
    if dtype == FLOAT32 and (total := in_blocks("sum", matmul, (a, -1), (b, -2))):
        return total

    b = b.transpose()
    if dtype != FLOAT32:
        return _on_matrix_unit(a, b)
    a, b = a.to(FLOAT32), b.to(FLOAT32)
    if a.builder.options.rounds_products:
        (a, row_scales), (b, column_scales) = scaled(a, [-1]), scaled(b, [-1])
        return _on_matrix_unit(a, b) * (row_scales * column_scales.transpose())
    return _on_vector_unit(a, b)


def times_constant(x: Tensor, matrix: Tensor) -> Tensor:
    """Gives `x @ matrix`, for a small matrix that the host has, without a copy of `x`.

    A product has at most two loops over its rows, so the matrix is repeated for any others.
    """
    heads = x.compact().shape[:-2]
    longest = max(range(len(heads)), key=heads.__getitem__, default=None)
    repeats = [1 if dim == longest else size for dim, size in enumerate(heads)]
    shape = (*repeats, *matrix.shape)
    return matmul(x, matrix.aten("repeat", (*repeats, 1, 1), shape=shape))


def scaled(x: Tensor, dims: Iterable[int]) -> tuple[Tensor, Tensor]:
    """Divides a float32 operand into DL16's range, and returns it with the scales.

    All the elements along `dims` share one scale.
    """
    own, along = x.compact(), [x.dim(dim) for dim in dims]
    scales = scale_for(peak_at_load(own, along) if own.on_host else reduce("absmax", own, along))
    return (own / scales).expand(x.shape), scales


def _as_rows(x: Tensor, format: Format) -> Tensor:
    """Returns an operand for an op in this format, with one axis for its last dim."""
    x = x.with_view(x.operand(format)) if not x.on_host else x
    if len(x.view.dims[-1]) > 1 or not x.view.moves(-1):
        x = x.merged(-1)
    return x.with_view(x.operand(format))


def _on_vector_unit(a: Tensor, b: Tensor) -> Tensor:
    """Multiplies [..., M, K] by [..., N, K]. A long K is cut into runs, whose sums are added."""
    runs = -(-a.shape[-1] // longest_sum(a.builder.target))
    whole = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-2])
    is_short = 2 * a.shape[-1] <= F32.lanes and b.shape[-2] >= F16.lanes and b.view.moves(-2)
    a, b = (x.unsqueeze(-2) if is_short else in_runs(x, runs) for x in (a, b))
    a, b = (_as_rows(x, F32).transpose(-3, -2) for x in (a, b))
    a, b = a.unsqueeze(-2), b.unsqueeze(-3)
    shape = np.broadcast_shapes(a.shape, b.shape)
    sums = _contract(a.expand(shape), b.expand(shape), sum_of_products)
    return reduce("sum", sums, [-3]).select(-3, 0).expand(whole)


def _on_matrix_unit(a: Tensor, b: Tensor) -> Tensor:
    """Multiplies [..., M, K] by [..., N, K] in 16 bits."""
    dtype, format, is_wide = result_dtype((a, b)), narrow_format(a, b), a.is_wide or b.is_wide
    a, b = _as_rows(a, format).unsqueeze(-2), _as_rows(b, format).unsqueeze(-3)
    shape = np.broadcast_shapes(a.shape, b.shape)
    product = _contract(a.expand(shape), b.expand(shape), partial(_batchmatmul, format))
    return replace(product, dtype=dtype, is_wide=is_wide)


def _batchmatmul(format: Format, left: Tensor, right: Tensor) -> Tensor | None:
    """Gives the product over the last dim, or None if the matrix unit cannot take these loops."""
    loops = common_loops([left.view, right.view])
    if loops is None:
        return None
    sizes = flat(loops)
    a, b = left.view.regroup(sizes), right.view.regroup(sizes)
    # A loop that moves both operands is a batch, only the left is M, and only the right is N.
    roles = [(a.moves(loop), b.moves(loop)) for loop in range(len(sizes) - 1)]
    batch, m, n = (roles.count(role) for role in ((True, True), (True, False), (False, True)))
    if n > 1 and m == 1 and sizes[-1] < F16.lanes and right.view.distinct > left.view.distinct:
        return None  # As the left operand, the larger one would have to have its sticks along K.
    if n > 1:
        a, b, m, n = b, a, n, m
    if batch > 2 or m > 2 or n > 1:
        return None
    product = left.builder.apply(OPFUNCS["batchmatmul"], [a, b], format, [len(sizes) - 1])
    return left.with_view(product.regroup(left.shape[:-1]))


def _contract(
    left: Tensor, right: Tensor, unit: Callable[[Tensor, Tensor], Tensor | None]
) -> Tensor:
    """Gives the product over the last dim of two tensors of one shape, by calling `unit`.

    If that cannot take the loops as they are, the operands are copied into one batch, one M and one
    N dim, and it is called again.
    """
    if product := unit(left, right):
        return product
    shape, dims = left.shape[:-1], range(left.rank - 1)
    roles = [(True, True), (True, False), (False, True), (False, False)]
    groups = [
        [dim for dim in dims if (left.view.moves(dim), right.view.moves(dim)) == role]
        for role in roles
    ]
    order = [dim for group in groups for dim in group]
    sizes = (*(prod(shape[dim] for dim in group) for group in groups), left.shape[-1])
    a, b = (x.permute([*order, -1]).reshape(sizes).compact().dense() for x in (left, right))
    product = unit(a.expand(sizes), b.expand(sizes))
    assert product is not None
    split = product.view.regroup(tuple(shape[dim] for dim in order))
    return product.with_view(split.permute([order.index(dim) for dim in dims]))
