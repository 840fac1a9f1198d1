"""What tracing needs to know of transformers."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch

_OVERLAYS = ("or_mask_function", "and_mask_function", "block_sequence_ids")


@contextmanager
def eager_attention() -> Iterator[None]:
    """Have traced attention do what eager attention does when a mask is plain.

    Run eagerly, transformers drops a mask that has no padding, and each layer goes by its own
    `is_causal`. Traced, it keeps the mask. The two differ if a layer contradicts its mask: those of
    PaliGemma are given a causal one, but are not causal.
    """
    masking, modeling = (
        sys.modules.get(f"transformers.{m}_utils") for m in ("masking", "modeling")
    )
    if not (masking and modeling):
        yield
        return
    masks, attentions = masking.ALL_MASK_ATTENTION_FUNCTIONS, modeling.ALL_ATTENTION_FUNCTIONS
    make_mask, attend = masks["sdpa"], attentions["sdpa"]
    droppable: list[tuple[torch.Tensor, bool]] = []

    def noting_mask(*args: object, **options: object) -> torch.Tensor | None:
        mask: torch.Tensor | None = make_mask(*args, **options)
        if mask is not None:
            causal = _droppable_as(mask, options, sys._getframe(1).f_locals)
            droppable.extend([] if causal is None else [(mask, causal)])
        return mask

    def attending(
        layer: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: Any,
        *args: object,
        **options: object,
    ) -> object:
        # Some layers pass False just because they have a mask, which eagerly they would not have.
        wanted = bool(options.get("is_causal") or getattr(layer, "is_causal", True))
        contradicted = any(m is attention_mask and causal != wanted for m, causal in droppable)
        if contradicted and options.get("is_causal") in (None, wanted) and query.shape[2] > 1:
            attention_mask = _if_plain_then(attention_mask, causal=wanted)
        return attend(layer, query, key, value, attention_mask, *args, **options)

    with (
        patch.dict(masks._local_mapping, sdpa=noting_mask),
        patch.dict(attentions._local_mapping, sdpa=attending),
    ):
        yield


def _droppable_as(
    mask: torch.Tensor, options: dict[str, Any], caller: Mapping[str, object]
) -> bool | None:
    """Whether the mask is causal, or None if an eager run would keep it whatever its values."""
    if (window := options.get("local_size")) is not None and mask.shape[-1] >= window:
        return None
    # A tracer cannot see that sequences are not packed, and so takes them to be.
    packed = caller.get("packed_sequence_mask") is not None
    if options.get("allow_is_causal_skip", True) or (
        packed and all(caller.get(name) is None for name in _OVERLAYS)
    ):
        return True
    return False if options.get("allow_is_bidirectional_skip") else None


def _if_plain_then(mask: torch.Tensor, causal: bool) -> torch.Tensor:
    """A plain mask of the other kind becomes one of this kind; any other mask stays."""
    past = torch.ones(mask.shape[-2:], dtype=torch.bool, device=mask.device).tril()
    return mask & (past | ~mask.all()) if causal else mask | (mask == past).all()
