"""Products and conversions of 8-bit and 4-bit data.

No device op moves narrow data to another stick, so no `Tensor` holds any. One of dtype int8 or
float8 is floats with those values. Whatever wants the narrow bits uploads them, or quantises
the floats, straight into the stick that it needs; floats that nothing reads are never computed.
The one exception is `as_bytes`, for a rule that moves whole sticks and then calls `as_floats`.
"""

from dataclasses import replace
from math import prod

from ktir.compute import Access, Compute, loops_of, plain_access
from ktir.machine.formats import DL16, F32, FP8, Format
from ktir.opfuncs import BY_PACKINGS, IDENTITY, LEFT, RIGHT, Packing
from ktir.passes.torch_to_ktir.builder import Builder
from ktir.passes.torch_to_ktir.dtypes import BFLOAT16, FLOAT8, FLOAT16, DType
from ktir.passes.torch_to_ktir.tensor import Tensor, pointwise
from ktir.passes.torch_to_ktir.values import Computed, DeviceValue, Host, Shape, Upload
from ktir.passes.torch_to_ktir.view import View

_UNSCALED = (1.0, 0.0)
_WIDEN = BY_PACKINGS[LEFT[FP8], None]
_LARGEST_FLOAT8, _LEAST_NORMAL_FLOAT8 = 448.0, 2.0**-6


def narrow_matmul(a: Tensor, b: Tensor, format: Format) -> Tensor:
    """Multiplies [..., K] by [K, N], with both rounded to a narrow format. The result is DL16."""
    (*rows, k), n = a.shape, b.shape[1]
    if k != b.shape[0]:
        raise ValueError(f"cannot multiply {list(a.shape)} by {list(b.shape)}")
    left, left_dims = _packed(a.reshape((prod(rows), k)), LEFT[format])
    right, right_dims = _packed(b, RIGHT[format])
    *m_sizes, _ = (left.shape[dim] for dim in left_dims)
    *m_loops, n_loop, k_loop = range(len(m_sizes) + 2)
    compute = Compute(
        BY_PACKINGS[LEFT[format], RIGHT[format], None],
        (*m_sizes, n, k),
        (_access((*m_loops, k_loop), left_dims), _access((k_loop, n_loop), right_dims)),
        plain_access((*m_loops, n_loop)),
        reduced=(k_loop,),
    )
    product = a.builder.compute(compute, [left, right], (*m_sizes, n), DL16)
    return Tensor(a.builder, (*rows, n), FLOAT16, View.of(product, (*rows, n)), is_wide=True)


def narrow_batches(a: Tensor, b: Tensor, format: Format) -> Tensor:
    """Multiplies [..., M, K] by the transpose of [..., N, K], a narrow tensor on the host.

    The result is DL16. M may stay two axes.
    """
    builder, view = a.builder, a.operand(DL16)
    *leading, rows, depth = view.dims
    if len(rows) > 2 or any(len(axes) > 1 for axes in (*leading, depth)) or view.broadcasts:
        *leading, rows, depth = (view := builder.dense(view)).dims
    batch = tuple(axis.size for axes in leading for axis in axes)
    outer, (n, k) = (*batch, *([axis.size for axis in rows] or [1])), b.shape[-2:]
    left: DeviceValue
    if a.host is not None and a.on_host and a.dtype == b.dtype:
        left = builder.upload(a.host, (*outer, k), format)
    else:
        left = quantised(builder, view.regroup((*outer, k)), LEFT[format])
    assert b.host is not None
    right = builder.upload(b.host, (*batch, n, k), format)
    *loops, n_loop, k_loop = range(len(outer) + 2)
    compute = Compute(
        BY_PACKINGS[LEFT[format], RIGHT[format], None],
        (*outer, n, k),
        (plain_access((*loops, k_loop)), plain_access((*loops[: len(batch)], n_loop, k_loop))),
        plain_access((*loops, n_loop)),
        reduced=(k_loop,),
    )
    product, shape = builder.compute(compute, [left, right], (*outer, n), DL16), (*a.shape[:-1], n)
    return Tensor(builder, shape, FLOAT16, View.of(product, shape), is_wide=True)


def in_dl16(x: Tensor) -> Tensor:
    """Returns `x` as an operand of arithmetic in DL16, whose range suits unscaled products."""
    return Tensor(x.builder, x.shape, FLOAT16, x.operand(DL16), is_wide=True)


def to_float8(x: Tensor) -> Tensor:
    builder = x.builder
    if x.view.buffer.format is F32 and not builder.options.fast_math:
        x = _nearest_float8(x)
    source = builder.dense(x.operand(DL16))
    rounded = _widened(builder, quantised(builder, View.of(source.buffer), LEFT[FP8]))
    if rounded.shape == source.buffer.shape:
        builder.unrounded[rounded] = source.buffer
    return Tensor(builder, x.shape, FLOAT8, View.of(rounded, x.shape))


def _nearest_float8(x: Tensor) -> Tensor:
    """Round float32 to the values of float8, ties to even, and keep it in float32.

    The quantise op reads DL16. Rounding to that first would turn a near tie into a tie.
    """
    x = pointwise("clip", x, constants=(-_LARGEST_FLOAT8, _LARGEST_FLOAT8))
    # Two roundings that differ by one unit in the last place leave the leading power of two.
    spread = pointwise("maximum", pointwise("abs", x), _LEAST_NORMAL_FLOAT8) * (2.0**23 + 1)
    power = spread - spread * (1 - 2.0**-24)
    # Beside this number, float32 has room for only three bits below that power.
    large = power * (1.5 * 2.0**20)
    return (x + large) - large


def from_float8(x: Tensor, dtype: DType) -> Tensor:
    """Casts float8 to a wider float. What the host has is uploaded narrow, and widened after."""
    view = x.view
    if (host := _narrow_host(x)) and view.buffer.shape:
        upload = x.builder.upload(host, view.buffer.shape, FP8)
        view = view._replace(buffer=_widened(x.builder, upload))
    elif dtype == BFLOAT16 and isinstance(step := view.buffer, Computed) and _widens(step):
        wide = x.builder.compute(
            step.compute, step.operands, step.shape, x.builder.format_of(dtype)
        )
        return Tensor(x.builder, x.shape, dtype, view._replace(buffer=wide))
    return Tensor(x.builder, x.shape, FLOAT16, view, is_wide=True).to(dtype)


def as_bytes(x: Tensor) -> Tensor:
    """Puts a float8 tensor in a buffer of that format, with its last dim along the sticks.

    A tensor of any other dtype stays as it is.
    """
    if x.dtype != FLOAT8:
        return x
    builder, view = x.builder, x.view
    if isinstance(buffer := view.buffer, Upload) and buffer.host.dtype == FLOAT8:
        return x.with_view(view._replace(buffer=builder.upload(buffer.host, buffer.shape, FP8)))
    if view.is_row_major and (narrow := before_widening(buffer)) and narrow.shape == x.shape:
        return x.with_view(view._replace(buffer=narrow))
    view = view._replace(buffer=builder.unrounded.get(buffer, buffer))
    view = x.with_view(view).operand(DL16)
    if len(view.dims[-1]) > 1 or view.broadcasts:
        view = builder.dense(view)
    sizes = (*(axis.size for axes in view.dims[:-1] for axis in axes), x.shape[-1])
    return x.with_view(View.of(quantised(builder, view.regroup(sizes), LEFT[FP8]), x.shape))


def as_floats(x: Tensor) -> Tensor:
    """Undoes `as_bytes`. A gather widens its rows itself, while it waits for the next ones."""
    builder, step = x.builder, x.view.buffer
    if step.format is not FP8:
        return x
    if isinstance(step, Computed) and step.compute.index is not None and step.into is None:
        gather = replace(step.compute, opfunc=_WIDEN)
        wide = builder.compute(gather, step.operands, step.shape, builder.format_of(FLOAT16))
    else:
        wide = _widened(builder, step)
    return x.with_view(x.view._replace(buffer=wide))


def before_widening(buffer: DeviceValue) -> DeviceValue | None:
    """Gives the float8 buffer that this one is a copy of in 16 bits, if there is one."""
    if isinstance(buffer, Computed) and _widens(buffer) and buffer.compute.index is None:
        return buffer.operands[0]
    return None


def _widens(step: Computed) -> bool:
    return step.compute.opfunc is _WIDEN


def _narrow_host(x: Tensor) -> Host | None:
    """Returns the 8-bit host tensor that `x` is a view of, if it can be uploaded anew."""
    buffer = x.view.buffer
    if isinstance(buffer, Upload) and not buffer.host.mutated and x.dtype.itemsize == 1:
        return buffer.host if buffer.host.dtype == x.dtype else None
    return None


def _packed(x: Tensor, packing: Packing) -> tuple[DeviceValue, Shape]:
    """Returns a matrix as a narrow buffer, and that buffer's dims in the matrix's order.

    The rows of a matmul's first input may stay two dims.
    """
    builder, view = x.builder, x.view
    if host := _narrow_host(x):
        for dims in (0, 1), (1, 0):
            if (stored := view.permute(dims)).is_row_major:
                return builder.upload(host, stored.shape, packing.format), dims
    view = view._replace(buffer=builder.unrounded.get(view.buffer, view.buffer))
    view = x.with_view(view).operand(DL16)
    rows, columns = view.dims
    if len(rows) > 1 + (packing in LEFT.values()) or len(columns) > 1 or view.broadcasts:
        view = builder.dense(view)
    sizes = (*([axis.size for axis in view.dims[0]] or [1]), x.shape[1])
    return quantised(builder, view.regroup(sizes), packing), tuple(range(len(sizes)))


def quantised(builder: Builder, view: View, packing: Packing) -> DeviceValue:
    view = view if view.dims else view.regroup((1,))
    source, access, sizes = view.buffer, view.access(), view.shape
    plain = plain_access(range(len(sizes)))
    in_stick = range(len(sizes))[-1 if packing in LEFT.values() else 0 :]
    if not set(in_stick) <= set(loops_of(access)):  # a view has no axis of size 1, but a stick must
        copy = Compute(IDENTITY, sizes, (access,), plain)
        source, access = builder.compute(copy, [source], sizes, source.format), plain
    opfunc = BY_PACKINGS[None, packing]
    compute = Compute(opfunc, sizes, (access,), plain, constants=_UNSCALED[: len(opfunc.constants)])
    return builder.compute(compute, [source], sizes, packing.format)


def _widened(builder: Builder, narrow: DeviceValue) -> DeviceValue:
    plain = plain_access(range(len(narrow.shape)))
    compute = Compute(_WIDEN, narrow.shape, (plain,), plain)
    return builder.compute(compute, [narrow], narrow.shape, builder.format_of(FLOAT16))


def _access(loops: Shape, dims: Shape) -> Access:
    """Returns the map in which each of these loops walks the corresponding dim."""
    return plain_access([loops[dims.index(dim)] for dim in range(len(dims))])
