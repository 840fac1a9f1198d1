"""`flex_attention` as a product, pointwise ops, a softmax and a product, while a trace runs.

The lowering finds a `ktir.attention` in those. The operator itself is replaced, so it makes no
difference whether the model calls it, or a graph from `torch.export` or `torch.compile` does.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from math import inf, log
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as library
from torch.overrides import TorchFunctionMode

from ktir.frontend.capture.recording import is_tracing
from ktir.frontend.torch_private import (
    FlexAttentionOperator,
    for_every_score,
    mod_indexing,
    safe_softmax,
)

Mod = Callable[..., Tensor]


@contextmanager
def spelling_out_flex_attention() -> Iterator[None]:
    """Within it, PyTorch also refrains from compiling the operator by itself."""
    own = FlexAttentionOperator.__call__

    def call(operator: FlexAttentionOperator, *args: object, **kwargs: object) -> object:
        return _attention(*args, **kwargs) if is_tracing() else own(operator, *args, **kwargs)  # type: ignore[arg-type]

    def indexing(own: type = mod_indexing.TransformGetItemToIndex) -> object:
        return _IndexingByTensors() if is_tracing() else own()

    with (
        patch.object(FlexAttentionOperator, "__call__", call),
        patch.object(mod_indexing, "TransformGetItemToIndex", indexing),
        patch.multiple(
            library, _FLEX_ATTENTION_DISABLE_COMPILE_DEBUG=True, setup_compilation_env=nullcontext
        ),
    ):
        yield


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Mod,
    block_mask: tuple[*tuple[object, ...], Mod],
    scale: float,
    kernel_options: object,
    score_mod_other_buffers: Sequence[object] = (),
    mask_mod_other_buffers: Sequence[object] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the result, and each row's logsumexp and maximum to base 2.

    As in eager PyTorch, a block mask is its `mask_mod`, of which its lists of blocks are a summary.
    """
    casts = torch.is_autocast_enabled("cpu") and query.dtype != torch.float64
    dtype = torch.get_autocast_dtype("cpu") if casts else query.dtype
    key, value = (_for_each_head(x.to(dtype), query) for x in (key, value))
    scores = (query.to(dtype) * scale) @ key.transpose(-2, -1)
    scores = scores.to(torch.promote_types(dtype, torch.float32))
    places = [torch.arange(size, device=query.device) for size in scores.shape]
    with _IndexingByTensors():
        seen = for_every_score(_closed(block_mask[-1], mask_mod_other_buffers), ())(*places)
        changed = for_every_score(_closed(score_mod, score_mod_other_buffers), (0,))
        scores = torch.where(seen, changed(scores, *places).to(scores.dtype), -inf)
    result = safe_softmax(scores, -1).to(dtype) @ value
    return result, scores.logsumexp(-1) / log(2), scores.amax(-1) / log(2)


class _IndexingByTensors(TorchFunctionMode):
    """Keeps `table[i]` a gather. Python would read the one value that `i` seems to have."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if getattr(func, "__name__", "") != "__getitem__":
            return func(*args, **(kwargs or {}))
        table, index = args
        items = index if isinstance(index, tuple) else (index,)
        places = [x for x in items if isinstance(x, Tensor)]
        if not places or not all(isinstance(x, Tensor | int) for x in items):
            return func(*args)
        plain = tuple(slice(None) if isinstance(x, Tensor) else x for x in items)
        return torch.ops.aten.index(func(table, plain), places)


def _closed(mod: Mod, others: Sequence[object]) -> Mod:
    return lambda *args: mod(*args, *others)


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    batch, heads, *matrix = x.shape
    if heads == query.shape[1]:
        return x
    shared = x.unsqueeze(2).expand(batch, heads, query.shape[1] // heads, *matrix)
    return shared.reshape(batch, query.shape[1], *matrix)
