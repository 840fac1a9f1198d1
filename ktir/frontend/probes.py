"""Copies of a model for judging accuracy: one in float32, and one that shows every module."""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import fx, nn
from torch.utils import _pytree as pytree

from ktir.errors import Error
from ktir.formats import Array
from ktir.frontend import trees
from ktir.frontend.tensors import to_torch
from ktir.plugins import running

Call = tuple[tuple[Any, ...], dict[str, Any]]


def as_module(model: Any) -> Any:
    return model.module() if isinstance(model, torch.export.ExportedProgram) else model


def isolated(model: Any) -> Any:
    """A copy that shares the parameters, but has its own buffers and hooks."""
    if not isinstance(model, nn.Module):
        return model
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def has_submodules(model: Any) -> bool:
    return isinstance(model, nn.Module) and any(True for _ in model.children())


class Probe:
    """Records what each submodule of a model returns, in the order in which they finish."""

    def __init__(self, model: nn.Module, widen: bool) -> None:
        self.names: list[str] = []
        self._tensors: list[torch.Tensor] = []
        self._widen = widen
        self.model = isolated(model)
        """Returns the list of recorded tensors in place of its own result."""
        # These are closures, so that any further copy of the model still reports here.
        if isinstance(model, fx.GraphModule):
            self.model = _Replay(self.model, lambda name, output: self._record(name, output))
        else:
            for name, module in list(self.model.named_modules())[1:]:
                module.register_forward_hook(lambda _, __, out, name=name: self._record(name, out))
        self.model.register_forward_pre_hook(lambda *_: self.names.clear())
        self.model.register_forward_hook(lambda *_: self._take())

    def _record(self, name: str, output: Any) -> None:
        for leaf in pytree.tree_leaves(output):
            if isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and leaf.numel():
                self.names.append(name)
                dtype = torch.float32 if self._widen else leaf.dtype
                self._tensors.append(leaf.to(dtype, copy=True))

    def _take(self) -> list[torch.Tensor]:
        tensors, self._tensors = self._tensors, []
        return tensors


class _Replay(nn.Module):
    """An exported graph is flat, so a module's outputs are the nodes that are used outside it."""

    def __init__(self, graph: fx.GraphModule, record: Callable[[str, Any], None]) -> None:
        super().__init__()
        self.graph, self.record = graph, record

    def forward(self, *args: Any, **kwargs: Any) -> None:
        interpreter = fx.Interpreter(self.graph, garbage_collect_values=False)
        interpreter.run(*inspect.signature(self.graph.forward).bind(*args, **kwargs).args)
        for node, value in interpreter.env.items():
            for call, (name, _) in reversed(_callers(node).items()):
                if name and any(call not in _callers(user) for user in node.users):
                    self.record(name, value)


def _callers(node: fx.Node) -> dict[str, tuple[str, Any]]:
    return node.meta.get("nn_module_stack", {}) if node.op == "call_function" else {}


def reference(model: Any, call: Call, dtype: torch.dtype | None) -> list[Array]:
    """What PyTorch computes in float32, from weights and inputs rounded to `dtype`."""
    widen = partial(_widened, dtype=dtype)
    if isinstance(model, nn.Module):
        wide = {id(p): nn.Parameter(widen(p), requires_grad=False) for p in model.parameters()}
        model = copy.deepcopy(model, wide | {id(b): widen(b) for b in model.buffers()})
    args, kwargs = _mapped(widen, call)
    with running("the model, in float32,"), torch.no_grad(), torch.random.fork_rng(devices=[]):
        return arrays_of(model(*args, **kwargs))


def copy_of(call: Call) -> Call:
    """Arguments that a run may write to, without the caller seeing it."""
    return _mapped(_copied, call)


def _mapped(function: Callable[[Any], torch.Tensor], call: Call) -> Call:
    tensors, tree = trees.flatten(call)
    args, kwargs = trees.unflatten(tree, [function(tensor) for tensor in tensors])
    return args, kwargs


def arrays_of(result: Any) -> list[Array]:
    """The tensors in a result, with floats as float32."""
    return [_widened(tensor, None).numpy() for tensor in trees.flatten(result)[0]]


def _copied(value: torch.Tensor | Array) -> torch.Tensor:
    if getattr(value, "is_meta", False):
        raise Error("tensors on the meta device have no values to compare")
    tensor = value if isinstance(value, torch.Tensor) else to_torch(value)
    return tensor.detach().clone()


def _widened(value: torch.Tensor | Array, dtype: torch.dtype | None) -> torch.Tensor:
    tensor = _copied(value)
    return tensor.to(dtype or tensor.dtype).float() if tensor.is_floating_point() else tensor
