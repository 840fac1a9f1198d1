"""What a model sees while the tape records it: tensors that act as those of its own device."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ktir.errors import UnsupportedError
from ktir.frontend.calling.backward import requires_grad
from ktir.frontend.capture.recording import Watcher, untraced
from ktir.frontend.capture.tape import CPU, NeedsExport, Tape
from ktir.frontend.torch_private import DisableTorchFunction, HigherOrderOperator, functorch

_DEVICE: dict[object, Callable[[torch.device], object]] = {
    Tensor.device.__get__: lambda device: device,
    Tensor.is_cpu.__get__: lambda device: device == CPU,  # type: ignore[attr-defined]
    Tensor.is_meta.__get__: lambda device: device != CPU,  # type: ignore[attr-defined]
}
_PROPERTY = partial(getattr, Tensor)
_REQUIRES_GRAD = _PROPERTY("requires_grad").__get__
_VALUES = {Tensor.tolist, Tensor.numpy, Tensor.__array__}
_MEMORY: set[object] = {Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage, Tensor.__dlpack__}
_MEMORY |= {Tensor.__deepcopy__, Tensor.__reduce_ex__, Tensor.requires_grad_, Tensor.register_hook}
_MEMORY |= {Tensor._is_view, _PROPERTY("_base").__get__, _PROPERTY("requires_grad").__set__}
_GRAD, _GRAD_FN, _IS_LEAF = (_PROPERTY(name).__get__ for name in ("grad", "grad_fn", "is_leaf"))
_AUTOGRAD = {_REQUIRES_GRAD, _GRAD, _GRAD_FN, _IS_LEAF}
_SPECIAL = {*_DEVICE, *_VALUES, *_MEMORY, *_AUTOGRAD, Tensor.storage_offset, Tensor.type}


class StandIns(TorchFunctionMode):
    """Gives each call the twins of the model's tensors, and the model its own tensors back.

    It is the first mode to see a call, and passes it on only if one of the `watchers` wants it.
    """

    def __init__(self, tape: Tape, device: torch.device, watchers: Sequence[Watcher]) -> None:
        self._tape, self._device, self._watchers = tape, device, watchers
        self._watched: dict[object, bool] = {}
        self.read: set[Tensor] = set()
        self.written: list[tuple[int, Tensor]] = []
        """`read` and `written` stay empty, since the tape never computes on the model's tensors."""

    @property
    def viewed(self) -> list[tuple[Tensor, Tensor]]:
        return [(self.original(twin), twin) for twin in self._tape.held.values()]

    def original(self, constant: Tensor) -> Tensor:
        return self._tape.original(constant)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        if isinstance(func, HigherOrderOperator) or torch.is_autocast_enabled("cpu"):
            self._tape.failure.append(NeedsExport("it has control flow, or runs under autocast"))
            raise self._tape.failure[-1]
        if func in _SPECIAL:
            try:
                with untraced():
                    if (answer := self._answer(func, args, kwargs or {})) is not NotImplemented:
                        return answer
            except NeedsExport as reason:
                self._tape.failure.append(reason)
                raise
        args = [*map(self._twin, args)]
        kwargs = {name: self._twin(value) for name, value in (kwargs or {}).items()}
        if func is Tensor.new_tensor:  # on the meta device, its values would be lost
            kwargs["device"] = CPU
        if (is_watched := self._watched.get(func)) is None:
            is_watched = self._watched[func] = any(each.watches(func) for each in self._watchers)
        if is_watched:
            return self.original(func(*args, **kwargs))
        with DisableTorchFunction():
            return self.original(func(*args, **kwargs))

    def _twin(self, value: object) -> object:
        """Swaps real tensors for their twins on `meta`. The tape makes a twin at its first use."""
        if type(value) in (list, tuple):
            return type(value)(map(self._twin, value))  # type: ignore[call-arg, call-overload]
        if not isinstance(value, Tensor) or id(value) in self._tape.nodes:
            return value
        if (twin := self._tape.twins.get(id(value))) is not None:
            return twin
        if functorch.is_functorch_wrapped_tensor(value):
            return value
        try:
            with untraced():
                return self._tape.stands_for(value)
        except NeedsExport as reason:
            self._tape.failure.append(reason)
            raise

    def _answer(
        self, func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, object]
    ) -> object:
        """Answers the calls on which a meta tensor would differ from the one that it stands for."""
        x, *rest = args
        if func in _VALUES:
            values = func(self._tape.values_of(x), *rest, **kwargs)
            return values if func is Tensor.tolist else self._tape.lend(x, values)
        if func in _MEMORY or (func is Tensor.type and not rest and not kwargs):
            raise NeedsExport(f"it calls {func.__name__}")
        if func is Tensor.type:
            return NotImplemented
        if func is Tensor.storage_offset and self._tape.may_be_shifted(x):
            raise UnsupportedError("the model reads where one of its tensors begins in its memory")
        if func == _GRAD and (x.requires_grad or x.grad is not None):
            raise UnsupportedError("the model reads .grad; pass the gradient as an argument")
        if not x.is_meta or id(x) in self._tape.twins:
            return func(*args, **kwargs)
        if func in _DEVICE:
            return _DEVICE[func](self._device)
        if func in _AUTOGRAD - {_GRAD} and id(x) in self._tape.nodes:
            has_gradient = requires_grad(self._tape.nodes[id(x)], self.original)
            if func == _REQUIRES_GRAD:
                return has_gradient
            if has_gradient:
                raise UnsupportedError("the model reads autograd's graph; call it under no_grad")
        return NotImplemented
