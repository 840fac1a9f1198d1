"""Rotary embeddings that change their frequencies once a sequence passes some length.

Such a module looks at the largest position in a call, which a step that has a part of the call
cannot see. So the host asks a copy of the module for the call's frequencies, and each step takes
those as an input.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ktir.frontend.python_state.snapshot import TRACING


class _Switch(NamedTuple):
    module: Any
    layer_type: str | None
    """The kind of layer that the frequencies are for, if the module has several sets."""
    kind: str

    def name(self, attribute: str) -> str:
        return f"{self.layer_type}_{attribute}" if self.layer_type else attribute

    def after(self, positions: Sequence[int]) -> Tensor:
        """Gives the frequencies that the module, as it is now, would have after these calls."""
        config, name = self.module.config, self.name("inv_freq")
        with torch.inference_mode(False), torch.no_grad():
            with TRACING:
                module = copy.deepcopy(self.module, {id(config): config})
            layer_type = [self.layer_type] if self.layer_type else []
            for position in () if getattr(module, name).is_meta else positions:
                module.forward(torch.zeros(1), torch.tensor([[position]]), *layer_type)
        frequencies: Tensor = getattr(module, name)
        return frequencies.float().clone()

    def remembered(self, positions: Sequence[int]) -> tuple[int, ...]:
        """A dynamic embedding keeps the frequencies of its longest call until a short one comes."""
        if self.kind != "dynamic":
            return ()
        is_short = positions[-1] + 1 < self.module.original_max_seq_len
        return (positions[-1],) if is_short else (min(positions), max(positions))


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
        self._earlier: dict[_Switch, tuple[int, ...]] = dict.fromkeys(_switches(model), ())
        """Positions that bring each module from its own state to where the calls have left it."""

    def up_to(self, position: int) -> list[Tensor]:
        """Gives the frequencies for a call whose largest position is this one."""
        calls = {switch: (*earlier, position) for switch, earlier in self._earlier.items()}
        found = [switch.after(positions) for switch, positions in calls.items()]
        self._earlier = {switch: switch.remembered(each) for switch, each in calls.items()}
        return found

    def checkpoint(self) -> Callable[[], None]:
        """Gives a function that forgets all later calls."""
        return partial(setattr, self, "_earlier", self._earlier)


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
