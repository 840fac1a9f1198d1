"""The tensors that a model reaches without owning them, such as those a function closes over."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from ktir.frontend.tensors import cast_dtype


@contextmanager
def untraced() -> Iterator[None]:
    """Work on real tensors in the middle of a trace, unseen by it."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def _place(tensor: torch.Tensor) -> Hashable:
    return tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape, tensor.stride()


def _is_real(value: Any) -> bool:
    return type(value) in (torch.Tensor, nn.Parameter) and value.layout == torch.strided


class ClosedOver(TorchFunctionMode):
    """Notes each such tensor, and with a `dtype` has the trace see a cast of it instead.

    Export keeps only the `.data` of one, which shows no later change.
    """

    def __init__(self, dtype: torch.dtype | None) -> None:
        self._dtype = dtype
        self._stand_ins: dict[int, torch.Tensor] = {}
        self._originals: dict[Hashable, torch.Tensor] = {}
        self._alive: list[torch.Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = args, kwargs or {}
        # Dynamo, which reads the branches of `torch.cond`, would trace into this mode too.
        given = () if torch.compiler.is_dynamo_compiling() else (*args, *call[1].values())
        if any(any(map(_is_real, x)) if type(x) in (list, tuple) else _is_real(x) for x in given):
            call = pytree.tree_map_only(_is_real, self._stand_in, call)
        return func(*call[0], **call[1])

    def _stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in self._stand_ins:
            with untraced():
                # A scalar does not change the dtype of what it meets, so it keeps its precision.
                cast = tensor.to(cast_dtype(tensor, self._dtype if tensor.ndim else None))
                self._originals.setdefault(_place(cast), tensor)
            self._stand_ins[id(tensor)] = self._stand_ins[id(cast)] = cast
            self._alive.append(tensor)
        return self._stand_ins[id(tensor)]

    def original(self, constant: torch.Tensor) -> torch.Tensor:
        """The model's own tensor for a constant of the export."""
        found = self._originals.get(_place(constant), constant) if _is_real(constant) else constant
        return found if cast_dtype(found, self._dtype) == constant.dtype else constant
