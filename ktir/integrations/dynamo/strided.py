"""`as_strided` in a graph of `torch.compile`, as ops that do not depend on memory.

When a graph writes to one of two inputs that overlap, PyTorch passes it their common base, and
has it read and write that through `as_strided` and `as_strided_scatter`.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ktir.errors import UnsupportedError
from ktir.frontend.calling.calls import Spec
from ktir.frontend.calling.places import dense_steps, extent, order_of
from ktir.frontend.fx_passes.functional import storages
from ktir.frontend.torch_private import DisableTorchFunction

aten = torch.ops.aten

Dims = Sequence[tuple[int, int]]
"""The size and the stride of each dim of a view, from the outermost in memory."""


def replace_strided(module: fx.GraphModule) -> list[int] | None:
    """Rewrite the graph. Gives the inputs whose memory it addresses, or None if unchanged."""
    addressed = set[int]()
    for node in module.graph.nodes:
        if node.op == "call_function" and node.target in _REPLACEMENTS:
            node.target = _REPLACEMENTS[node.target]
            addressed |= storages(node.args[0])
    if not addressed:
        return None
    module.recompile()
    inputs = enumerate(module.graph.find_nodes(op="placeholder"))
    return [position for position, node in inputs if storages(node) & addressed]


def require_whole(tensor: Tensor) -> None:
    """Raise unless positions in the tensor's storage are positions among its own elements."""
    spec = Spec.of(tensor)
    order = order_of(spec)
    is_dense = len(order) == tensor.ndim and spec.strides == dense_steps(spec.shape, order)
    with DisableTorchFunction():  # a model may not read an offset, but this check may
        offset = tensor.storage_offset()
    if tensor.numel() and (offset or not is_dense):
        raise UnsupportedError(
            "the model addresses the memory of a tensor that is only a part of it, by as_strided "
            "or by writing to one of two inputs that overlap; use a clone"
        )


def _read(
    x: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None = None
) -> Tensor:
    flat, start = _flat(x), offset or 0
    order, dims = _sorted(flat, size, stride, start)
    if 0 in size:
        return x.new_empty(size)
    # It must stay a view, since PyTorch reads the strides and the offset of what a graph returns.
    values = flat[start : start + _reach(dims)]
    for n, (_, step) in enumerate(dims):
        values = values.unfold(-1, _reach(dims[n + 1 :]), step)
    return _unsorted(values[..., 0], order, size).expand(size)


def _write(
    x: Tensor, new: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None = None
) -> Tensor:
    flat, start = _flat(x), offset or 0
    order, dims = _sorted(flat, size, stride, start)
    if 0 in size:
        return x.clone()
    if len(order) != sum(n > 1 for n in size):
        raise UnsupportedError("the model writes through an expanded tensor; write to a clone")
    rest = [dim for dim in range(new.ndim) if dim not in order]
    new = new.to(x.dtype).permute([*order, *rest]).reshape([n for n, _ in dims])
    if _nests(dims):
        flat = flat.slice_scatter(_put(flat[start:], new, dims), 0, start)
    else:
        flat = flat.index_put([_positions(dims, start)], new)
    own = order_of(Spec.of(x))
    return _unsorted(flat.reshape([x.shape[dim] for dim in own]), own, x.shape)


def _flat(x: Tensor) -> Tensor:
    require_whole(x)
    return x.permute(order_of(Spec.of(x))).reshape(-1)


def _sorted(
    flat: Tensor, size: Sequence[int], stride: Sequence[int], start: int
) -> tuple[list[int], Dims]:
    """The dims along which a view moves through memory, from the outermost."""
    if extent(size, stride, start) > len(flat):
        raise UnsupportedError("as_strided reaches past the end of its operand")
    order = sorted((d for d, n in enumerate(size) if n > 1 and stride[d]), key=lambda d: -stride[d])
    return order, [(size[dim], stride[dim]) for dim in order]


def _unsorted(values: Tensor, order: Sequence[int], size: Sequence[int]) -> Tensor:
    """Moves the dims of `order` back to their own places, and gives the others a size of 1."""
    values = values.permute(sorted(range(len(order)), key=order.__getitem__))
    return values.reshape([n if dim in order else 1 for dim, n in enumerate(size)])


def _reach(dims: Dims) -> int:
    return extent([size for size, _ in dims], [stride for _, stride in dims])


def _nests(dims: Dims) -> bool:
    """Whether each step along a dim passes over all of the dims inside it."""
    return all(_reach(dims[n:]) <= dims[n - 1][1] for n in range(1, len(dims)))


def _rows(flat: Tensor, count: int, length: int) -> Tensor:
    """The start of the last dim as rows. The gap after the last row may lie past its end."""
    missing = count * length - flat.shape[-1]
    whole = F.pad(flat, (0, missing)) if missing > 0 else flat[..., : count * length]
    return torch.unflatten(whole, -1, (count, length))


def _put(flat: Tensor, new: Tensor, dims: Dims) -> Tensor:
    """`flat`, with `new` in place of the view that has these dims."""
    if dims:
        start = _put(_rows(flat, *dims[0]), new, dims[1:]).flatten(-2)[..., : flat.shape[-1]]
    else:
        start = new.unsqueeze(-1)
    is_whole = start.shape == flat.shape
    return start if is_whole else flat.slice_scatter(start, flat.ndim - 1, 0, start.shape[-1])


def _positions(dims: Dims, start: int) -> Tensor:
    positions = torch.full((), start)
    for count, length in dims:
        positions = positions.unsqueeze(-1) + torch.arange(count) * length
    return positions


_REPLACEMENTS: dict[object, Callable[..., Tensor]] = {
    aten.as_strided.default: _read,
    aten.as_strided_scatter.default: _write,
}
