"""The trace that this thread is recording, whether our tape or `torch.export` does it."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.overrides import TorchFunctionMode

from ktir.frontend.torch_private import (
    DisableTorchFunction,
    FakeTensor,
    detect_fake_mode,
    disable_current_modes,
    functorch,
    has_fake_mode,
)

if TYPE_CHECKING:
    from ktir.frontend.capture.tape import Tape


class _Active(threading.local):
    tape: "Tape | None" = None


_ACTIVE = _Active()


class Watcher(TorchFunctionMode):
    """A function mode that passes on most calls as they are."""

    def watches(self, func: object) -> bool:
        raise NotImplementedError


class Originals(Protocol):
    """Leads from the tensors of a trace to those of the model."""

    read: set[Tensor]
    """The model's tensors whose values the trace may have baked in."""
    written: list[tuple[int, Tensor]]
    """Each write made to a tensor of the model, with the graph's length before it."""

    @property
    def viewed(self) -> list[tuple[Tensor, Tensor]]:
        """The model's tensors that may have views, each with a tensor in the views' storage."""

    def original(self, constant: Tensor) -> Tensor: ...


@contextmanager
def recording_on(tape: "Tape") -> Iterator[None]:
    before, _ACTIVE.tape = _ACTIVE.tape, tape
    try:
        with tape:
            yield
    finally:
        _ACTIVE.tape = before


@contextmanager
def untraced() -> Iterator[None]:
    """Work on real tensors in the middle of a trace, unseen by it."""
    with disable_current_modes(), DisableTorchFunction():
        yield


def is_tracing() -> bool:
    return _ACTIVE.tape is not None or has_fake_mode()


def traced_nodes() -> Sequence[fx.Node]:
    if _ACTIVE.tape is not None:
        return _ACTIVE.tape.graph.nodes  # type: ignore[return-value]
    return mode.tracer.graph.nodes if (mode := get_proxy_mode()) else ()  # type: ignore[return-value]


def is_traced(value: object) -> bool:
    """Whether something is a tensor of the trace, which has no values."""
    return id(value) in _ACTIVE.tape.nodes if _ACTIVE.tape else isinstance(value, FakeTensor)


def is_real(value: object) -> bool:
    if type(value) not in (Tensor, nn.Parameter) or is_traced(value):
        return False
    assert isinstance(value, Tensor)
    return value.layout == torch.strided and not functorch.is_functorch_wrapped_tensor(value)


def node_of(tensor: Tensor) -> fx.Node | None:
    if _ACTIVE.tape is not None:
        return _ACTIVE.tape.nodes.get(id(tensor))
    mode = get_proxy_mode()
    slot = mode and get_proxy_slot(tensor, mode.tracer, None)
    return slot.proxy.node if slot else None


def as_traced(tensor: Tensor) -> Tensor:
    """The tensor whose storage the trace's views of this one have, for as long as it lives."""
    if _ACTIVE.tape is not None:
        return _ACTIVE.tape.twins.get(id(tensor), tensor)
    if (mode := detect_fake_mode() if is_real(tensor) else None) is None:
        return tensor
    with untraced():
        return mode.from_tensor(tensor, static_shapes=True)
