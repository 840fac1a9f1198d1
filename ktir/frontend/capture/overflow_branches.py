"""Traces past a model's tests for overflow, such as `if not x.isfinite().all(): x = x.clamp(...)`.

`torch.export` refuses any branch on a tensor's values. These ones have a usual way, which is
traced; the test itself still runs on the device, and a call that fails it is an error.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from traceback import walk_stack
from types import FrameType
from typing import Any

import torch
from torch import fx

from ktir.frontend.capture.recording import Watcher, is_traced, node_of
from ktir.frontend.fx_passes.normalize import packet_of

_TESTS = {"isfinite": True} | dict.fromkeys(("isinf", "isnan", "isposinf", "isneginf"), False)
_CONNECTIVES: dict[str, Callable[[list[bool | None]], bool]] = {
    **dict.fromkeys(("any", "all", "logical_or", "bitwise_or", "__or__"), any),
    **dict.fromkeys(("logical_and", "bitwise_and", "__and__"), all),
    **dict.fromkeys(("logical_not", "bitwise_not"), lambda answers: not answers[0]),
}
_HINT = "torch.nn.modules.transformer", "_detect_is_causal_mask"
"""PyTorch's own look at a mask. It only allows a shortcut, so "no" is always a right answer."""


def _if_finite(node: fx.Node) -> bool | None:
    """What a condition comes to where all values are finite, if that settles it."""
    name = getattr(packet_of(node), "__name__", "")
    if name not in _CONNECTIVES:
        return _TESTS.get(name)
    answers = [_if_finite(operand) for operand in node.all_input_nodes]
    return None if None in answers else _CONNECTIVES[name](answers)


def calling_frame() -> FrameType:
    """The code that called a function mode. Other modes may have passed its call on."""
    frames = (frame for frame, _ in walk_stack(sys._getframe(1)))
    return next(frame for frame in frames if frame.f_code.co_name != "__torch_function__")


class FiniteValues(Watcher):
    """Answers a branch as finite values would."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._holds: list[torch.Tensor] = []

    def watches(self, func: object) -> bool:
        return func is torch.Tensor.__bool__

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if func is torch.Tensor.__bool__ and is_traced(test := args[0]):
            caller = calling_frame()
            if (caller.f_globals.get("__name__"), caller.f_code.co_name) == _HINT:
                return False
            node = node_of(test) if test.numel() == 1 else None
            if node and (answer := _if_finite(node)) is not None:
                self.lines.append(f"{caller.f_code.co_filename}:{caller.f_lineno}")
                self._holds.append((test if answer else ~test).reshape(()))
                return answer
        return func(*args, **(kwargs or {}))

    def verdicts(self) -> list[torch.Tensor]:
        """A further result, if there were branches: whether each one went the way it was traced."""
        return [torch.stack(self._holds)] if self._holds else []
