"""Rotary embeddings that change their frequencies once a sequence passes some length.

Every position then depends on the whole length, so a prompt cannot be taken in chunks.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from ktir.errors import UnsupportedError


def require_fixed_frequencies(model: nn.Module, max_length: int) -> None:
    for module, limit in _switching(model):
        if max_length > limit:
            raise UnsupportedError(
                f"the model's {module.rope_type!r} rotary embedding changes after {limit} tokens, "
                f"so max_length can be at most that, but is {max_length}"
            )


@contextmanager
def fixed_frequencies(model: nn.Module) -> Iterator[None]:
    """Those of a short sequence, whatever the model last ran on."""
    with ExitStack() as stack:
        for module, _ in list(_switching(model)):
            for name, value in ("rope_type", "default"), ("inv_freq", module.original_inv_freq):
                stack.callback(setattr, module, name, getattr(module, name))
                setattr(module, name, value)
        yield


def _switching(model: Any) -> Iterator[tuple[Any, int]]:
    for module in model.modules():
        if (kind := getattr(module, "rope_type", None)) == "dynamic":
            yield module, module.original_max_seq_len
        elif kind == "longrope":
            yield module, module.config.rope_parameters["original_max_position_embeddings"]
