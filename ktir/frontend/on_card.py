"""Host tensors whose newest values are on the card. Whatever reads one first fetches them all.

Such a tensor has another class for the time being, whose `__torch_function__` does the fetching.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from ktir.frontend.internals import DisableTorchFunction

_FACTS = "shape dtype device ndim requires_grad grad is_leaf is_meta layout"
_WITHOUT_VALUES = {getattr(Tensor, name).__get__ for name in _FACTS.split()}
_WITHOUT_VALUES |= {Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point}


class OnCard:
    owner: "Outdated"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _WITHOUT_VALUES:
            with DisableTorchFunction():
                return func(*args, **kwargs or {})
        cls.owner.fetch()
        return func(*args, **kwargs or {})

    def __deepcopy__(self, memo: Any) -> Any:
        self.owner.fetch()
        return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.owner.fetch()
        return self.__reduce_ex__(protocol)


class Outdated:
    """The tensors of one card."""

    def __init__(self, read_back: Callable[[], None]) -> None:
        self._read_back, self._tensors = read_back, dict[int, tuple[Tensor, type]]()
        self._classes: dict[type, type] = {
            plain: type(plain.__name__, (OnCard, plain), {"owner": self})
            for plain in (Tensor, nn.Parameter)
        }

    def has(self, tensor: Tensor) -> bool:
        return id(tensor) in self._tensors

    def mark(self, tensors: Iterable[Tensor]) -> None:
        """Call it inside `unwatched`."""
        self._tensors.update({id(each): (each, type(each)) for each in tensors})

    def fetch(self) -> None:
        with self.unwatched():
            self._tensors.clear()
            self._read_back()

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        """In here they are plain tensors, with their old values."""
        for tensor, plain in self._tensors.values():
            tensor.__class__ = plain
        try:
            yield
        finally:
            for tensor, plain in self._tensors.values():
                tensor.__class__ = self._classes[plain]
