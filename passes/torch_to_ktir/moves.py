"""The device ops that only move data: writes into part of a tensor, gathers and scatters."""

from collections.abc import Sequence
from math import prod

from ktir.compute import Access, Compute, Subscript, plain_access
from ktir.dialect.verifiers import MAX_LOOPS
from ktir.layout import row_major_strides
from ktir.machine.formats import F32, I32, Format
from ktir.machine.readings import WORTH_SPREADING
from ktir.opfuncs import IDENTITY, OPFUNCS
from ktir.passes.torch_to_ktir.bounds import EXACT
from ktir.passes.torch_to_ktir.builder import storage_shape
from ktir.passes.torch_to_ktir.dtypes import INT64
from ktir.passes.torch_to_ktir.indices import checked, on_host
from ktir.passes.torch_to_ktir.tensor import Tensor
from ktir.passes.torch_to_ktir.values import DeviceValue, NoLowering, Ready, Shape, writes_to
from ktir.passes.torch_to_ktir.view import View, common_loops, flat
from ktir.target import STICK_BYTES

Box = Sequence[range]
"""The positions along each dim of a tensor."""


def is_bulky(like: Tensor, sticks: int) -> bool:
    """Whether a few copies of so many sticks would crowd the card's memory."""
    return 8 * sticks * STICK_BYTES > like.builder.target.ddr_bytes


def _is_worth_spreading(sizes: Shape, format: Format) -> bool:
    return prod(sizes) * format.bits >= 8 * WORTH_SPREADING


def _are_constant(*tensors: Tensor) -> bool:
    return all(x.host is not None and x.host.ready is Ready.LOAD for x in tensors)


def box(shape: Shape, dim: int, positions: range) -> list[range]:
    """Returns the box that has these positions along one dim, and all of every other dim."""
    return [positions if n == dim else range(size) for n, size in enumerate(shape)]


def _within(view: View, where: Box) -> View | None:
    part: View | None = view
    for dim, positions in enumerate(where):
        part = part and part.slice(dim, positions.start, len(positions), positions.step)
    return part


def _common_format(tensors: Sequence[Tensor]) -> Format:
    """Returns the format that the tensors' buffers share, or else that of their dtype."""
    formats = {tensor.view.buffer.format for tensor in tensors if not tensor.on_host}
    narrowed = formats != {tensors[0].format} and any(tensor.on_host for tensor in tensors)
    return formats.pop() if len(formats) == 1 and not narrowed else tensors[0].format


def assemble(
    shape: Shape, pieces: Sequence[tuple[Box, Tensor]], kept: Sequence[int] = ()
) -> Tensor:
    """Makes a tensor from pieces of one dtype, which are broadcast to their boxes and cover it.

    Its buffer has the `kept` dims even if their size is 1.
    """
    pieces = [(where, piece) for where, piece in pieces if all(where)]
    first, format = pieces[0][1], _common_format([piece for _, piece in pieces])
    # With too many dims, those that no piece cuts are merged first.
    stored = tuple(size for dim, size in enumerate(shape) if size != 1 or dim in kept)
    if len(stored) > MAX_LOOPS and all(r.step == 1 for where, _ in pieces for r in where):
        stored = storage_shape(shape)
    target = View.of(DeviceValue(stored, format), shape)
    for where, piece in pieces:
        part = _within(target, where)
        assert part is not None
        buffer = first.builder.copy(piece.operand(format).expand(part.shape), part)
        target = target._replace(buffer=buffer)
    return first.with_view(target)


def concatenate(tensors: Sequence[Tensor], dim: int) -> Tensor:
    first, dim = tensors[0], tensors[0].dim(dim)
    if len(tensors) == 1:
        return first
    shape = (*first.shape[:dim], sum(t.shape[dim] for t in tensors), *first.shape[dim + 1 :])
    pieces, start = [], 0
    for tensor in tensors:
        pieces.append((box(shape, dim, range(start, start := start + tensor.shape[dim])), tensor))
    return assemble(shape, pieces)


def pad(
    x: Tensor, widths: Sequence[tuple[int, int]], value: float, kept: Sequence[int] = ()
) -> Tensor:
    """Add (before, after) elements along each of the last dims. A negative width crops."""
    widths = [(0, 0)] * (x.rank - len(widths)) + list(widths)
    shape = tuple(size + sum(width) for size, width in zip(x.shape, widths, strict=True))
    for dim, (before, after) in enumerate(widths):
        x = x.slice(dim, max(-before, 0), max(x.shape[dim] + min(before, 0) + min(after, 0), 0))
    if x.shape == shape or 0 in x.shape:
        return x if x.shape == shape else x.full(shape, value)
    if _are_constant(x):
        added = tuple(max(width, 0) for pair in reversed(widths) for width in pair)
        return x.aten("constant_pad_nd", added, value, shape=shape)
    inner = [range(max(w[0], 0), max(w[0], 0) + n) for w, n in zip(widths, x.shape, strict=True)]
    borders = [
        ([*inner[:dim], edge, *map(range, shape[dim + 1 :])], x.full((), value))
        for dim, middle in enumerate(inner)
        for edge in (range(middle.start), range(middle.stop, shape[dim]))
    ]
    return assemble(shape, [(inner, x), *borders], kept)


def _writable(base: Tensor) -> View:
    """Returns a view of `base` in its dtype's format, through which its buffer can be updated."""
    view = base.builder.convert(base.view, base.format)
    return base.builder.dense(view) if view.broadcasts else view


def _is_updated(part: View, value: View) -> bool:
    """Whether `value` is `part` itself after writes that stay inside it, as in `x[i][j] = y`."""
    if value[1:] != part[1:]:
        return False
    stops = [offset + 1 for offset in part.offsets]
    for size, dim, step in part.axes:
        assert dim is not None
        stops[dim] += (size - 1) * step
    if prod(stop - start for start, stop in zip(part.offsets, stops, strict=True)) > prod(
        part.shape
    ):
        return False  # it has gaps
    writes, base = writes_to(value.buffer)
    if part.buffer in writes:
        writes, base = writes[: writes.index(part.buffer)], part.buffer
    spans = (zip(write.written, part.offsets, stops, strict=True) for write in writes)
    inside = all(start <= r.start and r.stop <= stop for span in spans for r, start, stop in span)
    return base is part.buffer and inside


def update(base: Tensor, where: Box, value: Tensor) -> Tensor:
    """Returns `base` with a box of it replaced by `value`."""
    shape = tuple(map(len, where))
    if 0 in shape:
        return base
    value = value.to(base.dtype)
    if shape == base.shape:
        return value.expand(shape)
    view = _writable(base)
    if _within(view, where) is None:
        view = base.builder.dense(view, tuple(size for size in base.shape if size != 1))
    part = _within(view, where)
    assert part is not None
    if _is_updated(part, value.view):
        return base.with_view(view._replace(buffer=value.view.buffer))
    buffer = base.builder.copy(value.operand(base.format).expand(shape), part)
    return base.with_view(view._replace(buffer=buffer))


def arange(like: Tensor, start: int, stop: int, step: int = 1) -> Tensor:
    """Returns a range of integers, which the host makes once at load time."""
    args, shape = (start, stop, step, 4, None, None, None), (len(range(start, stop, step)),)
    return Tensor.of(like.builder, like.builder.aten("arange.start_step", args, shape, INT64))


def _indexable(x: Tensor, dim: int) -> tuple[View, int]:
    """Returns a view of `x` in which `dim` is a whole dim of the buffer, and which one that is."""
    if (own := x.view.own_dim(dim)) is not None:
        return x.view, own
    kept = [n for n, size in enumerate(x.shape) if size != 1 or n == dim]
    stored = tuple(x.shape[n] for n in kept)
    return x.stored_as(stored, x.view.buffer.format), kept.index(dim)


def _index_view(index: Tensor, shape: Shape, limit: int, keep: Sequence[int] = ()) -> View:
    """Returns indices as int32. An upload checks the host's, and `checked` the device's."""
    builder, index = index.builder, index.compact(keep)
    if not index.on_host:
        index = checked(index, limit)
    if index.on_host and index.host:
        upload = builder.upload(index.host, storage_shape(index.shape), I32, limit)
        return View.of(upload, index.shape).expand(shape)
    floats = index.operand(F32)
    sizes = storage_shape(index.shape)
    split = floats.reshape(sizes)
    if split is None or floats.broadcasts or len(split.axes) > len(sizes):
        split = builder.dense(floats).regroup(sizes)
    return builder.apply(OPFUNCS["fp32toint32"], [split], I32).regroup(index.shape).expand(shape)


def linear_positions(shape: Shape, dim: int, index: Tensor) -> Tensor:
    """Turns the index of `torch.gather` or `torch.scatter` into positions in the flat tensor."""
    strides = row_major_strides(shape)
    positions = (index if prod(shape) <= EXACT else on_host(index)) * strides[dim]
    for n, size in enumerate(index.shape):
        if n != dim and size > 1:
            steps = arange(index, 0, size * strides[n], strides[n])
            positions += steps.reshape((size, *(1,) * (index.rank - 1 - n)))
    return positions


def _loops(views: Sequence[View]) -> Shape:
    loops = common_loops(views)
    if loops is None or len(flat(loops)) > MAX_LOOPS:
        raise NoLowering("it indexes a tensor of too many dims")
    return flat(loops)


def _indirect(access: Access, dim: int) -> Access:
    return (*access[:dim], Subscript(indirect=True), *access[dim + 1 :])


def gather(table: Tensor, dim: int, index: Tensor, spread: bool = False) -> Tensor:
    """`result[i, j, k] = table[i, index[i, j, k], k]` for dim 1, with the other dims broadcast.

    Cores may share a large one if the device made its index, which takes a later back end anyway,
    or with `spread`, which is for models whose time goes to gathers.
    """
    dim = table.dim(dim)
    if 0 in table.shape:
        raise NoLowering("it indexes an empty tensor")
    table = table.compact(keep=[dim])
    if shared := [
        n for n in range(table.rank) if n != dim and min(table.shape[n], index.shape[n]) > 1
    ]:
        return _gather_flat(table, dim, shared, index)
    view, own = _indexable(table, dim)
    rest = view.first([dim])
    shape = tuple(max(sizes) for sizes in zip(rest.shape, index.shape, strict=True))
    rest, picks = rest.expand(shape), _index_view(index, shape, table.shape[dim])
    sizes = _loops([rest, picks])
    source = _indirect(rest.regroup(sizes).access(), own)
    result, at = plain_access(range(len(sizes))), picks.regroup(sizes).access()
    spread = _is_worth_spreading(sizes, view.buffer.format) and (spread or not index.on_host)
    compute = Compute(IDENTITY, sizes, (source,), result, index=at, spread=spread)
    buffer = table.builder.compute(compute, [view.buffer, picks.buffer], sizes, view.buffer.format)
    return table.with_view(View.of(buffer, shape))


def _gather_flat(table: Tensor, dim: int, shared: list[int], index: Tensor) -> Tensor:
    """Gathers where the table and the index both vary along the `shared` dims.

    No loop of a gather may move both, so those dims are merged into the indexed one. With rows of
    10, `table[i, index[i]]` becomes `flat[10 * i + index[i]]`.
    """
    size, merged = table.shape[dim], [*shared, dim]
    if is_bulky(table, prod(table.shape[n] for n in merged)):  # each row takes a stick at least
        cut, half = shared[0], table.shape[shared[0]] // 2
        halves = (0, half), (half, table.shape[cut] - half)
        parts = [gather(table.slice(cut, *at), dim, index.slice(cut, *at)) for at in halves]
        return concatenate(parts, cut)
    starts = arange(index, 0, prod(table.shape[n] for n in merged), size)
    starts = starts.reshape([table.shape[n] if n in shared else 1 for n in range(table.rank)])
    # An index beyond its own dim must not pass for a position in the next.
    flat = checked(index if size * prod(starts.shape) <= EXACT else on_host(index), size) + starts
    picked = [n for n in range(table.rank) if n in merged or index.shape[n] > 1]
    others = [n for n in range(table.rank) if n not in picked]
    rows = table.permute([*merged, *(n for n in picked if n not in merged), *others])
    rows = rows.reshape([size * prod(starts.shape), *(table.shape[n] for n in others)])
    result = take(rows, 0, flat.reshape([flat.shape[n] for n in picked]))
    return result.permute([[*picked, *others].index(n) for n in range(table.rank)])


def _around(x: Tensor, dim: int) -> Tensor:
    """Reshapes a tensor to three dims: those before `dim`, `dim` itself, and those after."""
    return x.reshape((prod(x.shape[:dim]), x.shape[dim], prod(x.shape[dim + 1 :]))).dense()


def take(table: Tensor, dim: int, index: Tensor, spread: bool = False) -> Tensor:
    """Gives `table[:, index]` for dim 1, so that the dims of the index replace that dim."""
    dim, count = table.dim(dim), prod(index.shape)
    before, after = table.shape[:dim], table.shape[dim + 1 :]
    if _are_constant(table, index):
        shape = (*before, count, *after)
        rows = table.aten("index_select", dim, index.reshape((count,)), shape=shape)
        return rows.reshape((*before, *index.shape, *after))
    if dim == 0 and not index.on_host and (matrices := _take_matrices(table, index)):
        return matrices
    if len(table.view.axes) >= MAX_LOOPS:
        rows = take(_around(table, dim), 1, index, spread)
    else:
        line = index.reshape((*(1 for _ in before), count, *(1 for _ in after)))
        rows = gather(table, dim, line, spread).expand((*before, count, *after))
    return rows.reshape((*before, *index.shape, *after))


def _take_matrices(table: Tensor, index: Tensor) -> Tensor | None:
    """Gathers large weights, such as experts', row by row, since cores can share only indices.

    Rows run along whichever dim a matmul is likelier to sum over: the last.
    """
    if table.rank != 3 or not _are_constant(table) or prod(table.shape[1:]) < WORTH_SPREADING // 8:
        return None
    (count, height, width), index = table.shape, checked(index, table.shape[0])
    if count * height > EXACT or min(height, width) == 1:
        return None
    rows = index.reshape((*index.shape, 1)) * height + arange(index, 0, height)
    return take(table.reshape((count * height, width)), 0, rows)


def flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    if x.on_host:
        return x.aten("flip", tuple(dims), shape=x.shape)
    for dim in dims if x.rank else ():
        if x.view.moves(dim):
            x = take(x, dim, arange(x, x.shape[dim] - 1, -1, -1))
    return x


def scatter(base: Tensor, dim: int, index: Tensor, value: Tensor, spread: bool = False) -> Tensor:
    """Gives `base` after `base[i, index[j], k] = value[i, j, k]`, for dim 1.

    With `spread`, no two indices are equal, so cores may share a large one.
    """
    dim, count = base.dim(dim), prod(index.shape)
    if count == 0:
        return base
    shape = (*base.shape[:dim], count, *base.shape[dim + 1 :])
    if len(base.view.axes) >= MAX_LOOPS:
        rows = _around(value.expand(shape), dim)
        return scatter(_around(base, dim), 1, index, rows, spread).reshape(base.shape)
    view, own = _indexable(base.with_view(_writable(base)), dim)
    line = index.reshape([count if n == dim else 1 for n in range(base.rank)])
    picks = _index_view(line, shape, base.shape[dim], keep=[dim])
    rest = view.first([dim]).expand(shape)
    source = value.to(base.dtype).operand(base.format).expand(shape)
    if common_loops([rest, source]) is None:
        source = base.builder.dense(source)
    sizes = _loops([rest, picks, source])
    result = _indirect(rest.regroup(sizes).access(), own)
    inputs, at = (source.regroup(sizes).access(),), picks.regroup(sizes).access()
    into = view.buffer
    is_sparse = prod(sizes) == count  # each element then takes a stick
    spread &= _is_worth_spreading((*sizes, into.format.lanes) if is_sparse else sizes, into.format)
    compute = Compute(IDENTITY, sizes, inputs, result, index=at, spread=spread)
    operands = [source.buffer, picks.buffer]
    buffer = base.builder.compute(compute, operands, into.shape, into.format, into)
    return base.with_view(view._replace(buffer=buffer))
