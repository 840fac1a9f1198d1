"""`x[i]` and `x[i] = y`, where `i` is a tensor of rank 0, as a gather and a scatter.

PyTorch reads such an index into Python, which no program can do.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from ktir.frontend.capture.recording import Watcher

aten = torch.ops.aten

_INDEXED = {
    aten.select.int: aten.index.Tensor,
    aten.select_scatter.default: aten.index_put.default,
}


def _is_scalar_index(value: object) -> bool:
    integers = torch.int32, torch.int64
    return isinstance(value, torch.Tensor) and not value.ndim and value.dtype in integers


def _is_basic(index: object) -> bool:
    return index is None or index is ... or type(index) in (int, slice)


class WritesThroughViews(Watcher):
    """Export refuses `x[i] = y`, but takes `x[i].copy_(y)`."""

    def watches(self, func: object) -> bool:
        return func is torch.Tensor.__setitem__

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if func is torch.Tensor.__setitem__:
            x, index, value = args
            parts = index if type(index) is tuple else (index,)
            others = [part for part in parts if not _is_basic(part)]
            if others and all(map(_is_scalar_index, others)):
                x[index][...] = value
                return None
        return func(*args, **(kwargs or {}))


def keep_indices_in_tensors(graph: fx.Graph) -> None:
    """`select(x, 1, i.item())` becomes `index(x, [None, i])`, in a graph that writes to nothing."""
    for item in graph.find_nodes(op="call_function", target=aten.item.default):
        if _is_scalar_index((index := item.args[0]).meta["val"]):
            for node in [user for user in item.users if user.target in _INDEXED]:
                x, *values, dim, _ = node.args
                skipped = [None] * (dim % x.meta["val"].ndim)
                node.target, node.args = _INDEXED[node.target], (x, [*skipped, index], *values)
