"""Copies of a model for judging accuracy: one in float32, and one that shows every module."""

import copy
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from ktir.formats import Array
from ktir.frontend.tensors import to_torch
from ktir.plugins import running

Call = tuple[tuple[Any, ...], dict[str, Any]]


def as_module(model: Any) -> Any:
    """An exported program gets its tree of modules back."""
    if isinstance(model, torch.export.ExportedProgram):
        with running("torch.export.unflatten"):
            return torch.export.unflatten(model)
    return model


def has_submodules(model: Any) -> bool:
    return isinstance(model, torch.nn.Module) and any(True for _ in model.children())


def isolated(model: Any) -> Any:
    """A copy that shares the parameters, but has its own buffers and hooks."""
    if not isinstance(model, torch.nn.Module):
        return model
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


class Probe:
    """Records what each submodule of a model returns, in the order in which they finish."""

    def __init__(self, model: torch.nn.Module, widen: bool) -> None:
        self.model = isolated(model)
        """Returns the list of recorded tensors in place of its own result."""
        self.names: list[str] = []
        self._tensors: list[torch.Tensor] = []
        self._widen = widen
        # Hooks are closures, so that any further copy of the model still reports here.
        self.model.register_forward_pre_hook(lambda *_: self.names.clear())
        for name, module in self.model.named_modules():
            if name:
                module.register_forward_hook(lambda _, __, out, name=name: self._record(name, out))
        self.model.register_forward_hook(lambda *_: self._take())

    def _record(self, name: str, output: Any) -> None:
        for leaf in pytree.tree_leaves(output):
            if isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and leaf.numel():
                self.names.append(name)
                self._tensors.append(
                    leaf.to(torch.float32 if self._widen else leaf.dtype, copy=True)
                )

    def _take(self) -> list[torch.Tensor]:
        tensors, self._tensors = self._tensors, []
        return tensors


def reference(model: Any, call: Call, dtype: torch.dtype | None) -> list[Array]:
    """What PyTorch computes in float32, from weights and inputs rounded to `dtype`."""
    widen = partial(_widened, dtype=dtype)
    if isinstance(model, torch.nn.Module):
        wide = {
            id(p): torch.nn.Parameter(widen(p), requires_grad=False) for p in model.parameters()
        }
        model = copy.deepcopy(model, wide | {id(b): widen(b) for b in model.buffers()})
    args, kwargs = pytree.tree_map_only((torch.Tensor, np.ndarray), widen, call)
    with running("the model, in float32,"), torch.no_grad(), torch.random.fork_rng(devices=[]):
        return arrays_of(model(*args, **kwargs))


def copy_of(call: Call) -> Call:
    """Arguments that a run may write to, without the caller seeing it."""
    copied: Call = pytree.tree_map_only((torch.Tensor, np.ndarray), _copied, call)
    return copied


def arrays_of(result: Any) -> list[Array]:
    """The tensors in a result, with floats as float32."""
    leaves = pytree.tree_leaves(result)
    tensors = [_widened(x, None) for x in leaves if isinstance(x, torch.Tensor | np.ndarray)]
    return [tensor.numpy() for tensor in tensors]


def _copied(value: torch.Tensor | Array) -> torch.Tensor:
    tensor: torch.Tensor = to_torch(value.copy()) if isinstance(value, np.ndarray) else value
    return tensor.detach().clone()


def _widened(value: torch.Tensor | Array, dtype: torch.dtype | None) -> torch.Tensor:
    tensor = _copied(value)
    return tensor.to(dtype or tensor.dtype).float() if tensor.is_floating_point() else tensor
