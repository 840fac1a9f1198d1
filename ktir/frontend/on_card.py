"""Host tensors whose newest values are on the card. Whatever reads one first fetches them all.

Such a tensor has another class for the time being, whose `__torch_function__` does the fetching.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from ktir.errors import Error
from ktir.frontend.internals import DisableTorchFunction
from ktir.frontend.tensors import source_of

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
        self._classes: dict[type, type] = {}
        self._versions: list[Hashable] = []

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
            if self._versions != self._read_versions():
                self._tensors.clear()
                self._read_back()
                raise Error(
                    "a tensor was written through a view from before the latest step, and has lost "
                    "its updates since; take the view, or the .data, anew after each step"
                )
            yield
        finally:
            self._versions = self._read_versions()
            for tensor, plain in self._tensors.values():
                if plain not in self._classes:
                    self._classes[plain] = type(plain.__name__, (OnCard, plain), {"owner": self})
                tensor.__class__ = self._classes[plain]

    def _read_versions(self) -> list[Hashable]:
        return [source_of(tensor).version() for tensor, _ in self._tensors.values()]
