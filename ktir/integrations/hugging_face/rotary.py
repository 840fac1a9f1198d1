"""Rotary embeddings that change their frequencies once a sequence passes some length.

Such a module looks at the largest position in a call, which a step that has a part of the call
cannot see. So the host asks a copy of the module for the call's frequencies, and each step takes
those as an input.
"""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class _Switch(NamedTuple):
    module: Any
    layer_type: str | None
    """The kind of layer that the frequencies are for, if the module has several sets."""
    kind: str

    def name(self, attribute: str) -> str:
        return f"{self.layer_type}_{attribute}" if self.layer_type else attribute


def _switches(model: nn.Module) -> Iterator[_Switch]:
    for module in model.modules():
        kinds = getattr(module, "rope_type", None)
        for layer_type, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
            if kind in ("dynamic", "longrope"):
                yield _Switch(module, layer_type, kind)


def fixed_length(model: nn.Module) -> int | None:
    """Gives the most tokens up to which no frequency changes, or None if none ever does."""
    limits = []
    for module, layer_type, kind in _switches(model):
        stated = module.config.rope_parameters
        limit = (stated[layer_type] if layer_type else stated).get(
            "original_max_position_embeddings"
        )
        limits.append(module.original_max_seq_len if kind == "dynamic" else limit)
    return min(limits, default=None)


class Frequencies:
    """Follows a model's rotary embeddings from call to call, as they would change in PyTorch."""

    def __init__(self, model: nn.Module) -> None:
        with torch.inference_mode(False):
            self._copies = [x._replace(module=copy.deepcopy(x.module)) for x in _switches(model)]

    def up_to(self, position: int) -> list[Tensor]:
        """Gives the frequencies for a call whose largest position is this one."""
        found = []
        for switch in self._copies:
            module, name = switch.module, switch.name("inv_freq")
            if not getattr(module, name).is_meta:
                layer_type = [switch.layer_type] if switch.layer_type else []
                with torch.inference_mode(False), torch.no_grad():
                    module.forward(torch.zeros(1), torch.tensor([[position]]), *layer_type)
            found.append(getattr(module, name).float().clone())
        return found


@contextmanager
def with_frequencies(model: nn.Module, frequencies: Sequence[Tensor]) -> Iterator[None]:
    """Fixes the frequencies. If none are given, they are those of a short sequence."""
    with ExitStack() as stack:
        for number, switch in enumerate(list(_switches(model))):
            module, layer_type, _ = switch
            short = getattr(module, switch.name("original_inv_freq"))
            kinds = module.rope_type | {layer_type: "default"} if layer_type else "default"
            wanted = frequencies[number] if frequencies else short
            for name, value in ("rope_type", kinds), (switch.name("inv_freq"), wanted):
                stack.callback(setattr, module, name, getattr(module, name))
                setattr(module, name, value)
        yield
