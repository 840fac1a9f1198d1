"""Copies of a model for judging accuracy: one in float32, and one that shows every module."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import fx, nn

from ktir.errors import Error
from ktir.frontend.calling import calls, trees
from ktir.frontend.evaluator import HostFunction
from ktir.frontend.python_state.snapshot import Snapshot, is_dense
from ktir.frontend.tensors import to_torch
from ktir.frontend.torch_private import OpOverload, TorchDispatchMode, pytree
from ktir.machine.formats import Array
from ktir.support.plugins import running

Call = tuple[tuple[object, ...], dict[str, object]]

Model = TypeVar("Model")

_NARROW = (torch.float16, torch.bfloat16)


def as_module(model: Any) -> Any:
    return model.module() if isinstance(model, torch.export.ExportedProgram) else model


def isolated(model: Model, convert: Callable[[torch.Tensor], torch.Tensor] | None = None) -> Model:
    """A copy with its own buffers and hooks. It shares the parameters, unless it converts them."""
    owner = getattr(model, "__self__", model)
    if not isinstance(owner, nn.Module):
        return model
    # Plain attributes may be results of autograd, which cannot be deep-copied.
    plain = (value for module in owner.modules() for value in vars(module).values())
    tensors = [*owner.buffers(), *(value for value in plain if isinstance(value, torch.Tensor))]
    copies = {id(tensor): (convert or _copied)(tensor) for tensor in tensors}
    for each in owner.parameters():
        copies[id(each)] = nn.Parameter(convert(each), requires_grad=False) if convert else each
    with running("copying the model"):
        return copy.deepcopy(model, copies)


@contextmanager
def undone(model: object, call: Call) -> Iterator[None]:
    """Put back what a run changes and no copy keeps apart, such as a function's closure."""
    snapshot = Snapshot(calls.Call(model, *call).roots)
    tensors = [
        (x, x.detach().clone()) for x in snapshot.objects if is_dense(x) and type(x) is torch.Tensor
    ]
    try:
        with snapshot.restoring():
            yield
    finally:
        for tensor, values in tensors:
            if not tensor.is_meta and not torch.equal(tensor, values):
                tensor.data.copy_(values)


def has_submodules(model: object) -> bool:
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
        if isinstance(self.model, fx.GraphModule):
            self.model = _Replay(self.model, lambda name, output: self._record(name, output))
        else:
            for name, module in list(self.model.named_modules())[1:]:
                module.register_forward_hook(lambda _, __, out, name=name: self._record(name, out))
        self.model.register_forward_pre_hook(lambda *_: self.names.clear())
        self.model.register_forward_hook(lambda *_: self._take())

    def _record(self, name: str, output: object) -> None:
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

    def __init__(self, graph: fx.GraphModule, record: Callable[[str, object], None]) -> None:
        super().__init__()
        self.graph, self.record = graph, record

    def forward(self, *args: object, **kwargs: object) -> None:
        interpreter = fx.Interpreter(self.graph, garbage_collect_values=False)
        interpreter.run(*inspect.signature(self.graph.forward).bind(*args, **kwargs).args)
        for node, value in interpreter.env.items():
            for call, (name, _) in reversed(_callers(node).items()):
                if name and any(call not in _callers(user) for user in node.users):
                    self.record(name, value)


def _callers(node: fx.Node) -> dict[str, tuple[str, object]]:
    return node.meta.get("nn_module_stack", {}) if node.op == "call_function" else {}


def reference(model: Callable[..., object], call: Call, dtype: torch.dtype | None) -> list[Array]:
    """What PyTorch computes in float32, from weights and inputs rounded to `dtype`."""
    widen = partial(_widened, dtype=dtype)
    wide, (args, kwargs) = isolated(model, widen), _mapped(widen, call)
    with undone(model, call), running("the model, in float32,"), torch.no_grad():
        with torch.random.fork_rng(devices=[]), _InFloat32():  # type: ignore[no-untyped-call]
            result = wide(*args, **kwargs)
        return arrays_of(result)


def traced(main: HostFunction, arguments: Sequence[Array]) -> list[Array]:
    """What PyTorch computes in float32 from the `torch` stage, which no lowering has touched."""
    wide = [_widened(argument, None).numpy() for argument in arguments]
    with torch.no_grad(), torch.random.fork_rng(devices=[]), _InFloat32():  # type: ignore[no-untyped-call]
        return [_widened(result, None).numpy() for result in main(wide)]


class _InFloat32(TorchDispatchMode):
    """Widens what a copy cannot reach: tensors in closures, and dtypes written into the code."""

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        def widen(value: object) -> object:
            if isinstance(value, torch.dtype):
                return torch.float32 if value in _NARROW else value
            return (
                value.float()
                if isinstance(value, torch.Tensor) and value.dtype in _NARROW
                else value
            )

        wide_args, wide_kwargs = pytree.tree_map(widen, (args, kwargs or {}))
        return func(*wide_args, **wide_kwargs)


def copy_of(call: Call) -> Call:
    """Arguments that a run may write to, without the caller seeing it."""
    return _mapped(_copied, call)


def _mapped(function: Callable[[torch.Tensor | Array], torch.Tensor], call: Call) -> Call:
    tensors, tree = trees.flatten(call)
    args, kwargs = trees.unflatten(tree, [function(tensor) for tensor in tensors])
    return args, kwargs


def arrays_of(result: object) -> list[Array]:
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
