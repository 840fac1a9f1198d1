"""From a PyTorch model to the `torch` stage, with its weights kept out of the IR."""

import copy
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram
from torch_mlir import ir

from ktir.dialect.bindings import to_attribute
from ktir.dialect.module import main_of, set_stage
from ktir.errors import Error
from ktir.frontend import normalize, trees
from ktir.frontend.closures import ClosedOver
from ktir.frontend.decompose import decompose
from ktir.frontend.hugging_face import eager_attention, spotting_keywords
from ktir.frontend.importer import import_graph
from ktir.frontend.masks import simplify_masks
from ktir.frontend.signature import Input, Signature, by_name, call_key
from ktir.frontend.tensors import NUMPY_DTYPES, ModelTensor, cast_dtype, torch_dtype
from ktir.frontend.tracing import Trace, interpreted, outputs_of, trace
from ktir.host import HostTensor

__all__ = ["Imported", "Signature", "call_key", "import_model", "training_flags"]


@dataclass(frozen=True)
class Imported:
    module: ir.Module
    weights: dict[str, HostTensor]
    """The weight and buffer arguments by `ktir.name`, in the model's own memory."""
    meta: bool
    """Whether the weights are on the `meta` device, and so have no values."""
    signature: Signature


def import_model(
    model: Any,
    args: Sequence[Any] | None = None,
    kwargs: dict[str, Any] | None = None,
    dtype: torch.dtype | None = None,
) -> Imported:
    """Import a module, a function or an `ExportedProgram`. Call it inside `mlir_context()`."""
    if dtype not in (None, torch.float16, torch.bfloat16, torch.float32):
        raise Error(f"dtype must be torch.float16, torch.bfloat16 or torch.float32, not {dtype!r}")
    if isinstance(model, ExportedProgram):
        model = model.module()
    home = _owner(model)
    owner, model, originals = _prepare(model, dtype)
    parameters, positional = _parameter_names(model), len(args or ())
    given, arguments = trees.flatten(by_name(parameters, args or (), _ordered(model, kwargs or {})))
    function = interpreted(model) if isinstance(model, fx.GraphModule) else model

    def call(tensors: Sequence[torch.Tensor]) -> Any:
        named = list(trees.unflatten(arguments, tensors).items())
        return function(*(value for _, value in named[:positional]), **dict(named[positional:]))

    # Only shapes and dtypes matter, and fresh tensors are distinct and contiguous.
    device = "meta" if any(getattr(x, "is_meta", False) for x in _state(owner) or given) else "cpu"
    examples = tuple(torch.empty(x.shape, dtype=cast_dtype(x, dtype), device=device) for x in given)
    # As with `module.to(dtype)`, what a module keeps in plain attributes stays as it is.
    closed_over = ClosedOver(dtype if owner is None else None)
    with spotting_keywords(parameters, args or ()), eager_attention():
        traced = trace(owner, call, examples, closed_over)
    names = [path for path, leaf in arguments.paths() if leaf.kind == "tensor"]
    module = _import(traced, names)

    weights: dict[str, HostTensor] = {}
    held = []
    for node, (name, tensor) in traced.state.items():
        held.append(originals.get(id(tensor), closed_over.original(tensor)))
        find = _finder(home, name, held[-1])
        weights[name] = ModelTensor(name, find, tensor, is_state=node in traced.written)

    # Results keep the dtype that they would have had without `dtype`.
    floats = [torch_dtype(x) for x in (*originals.values(), *given, *held)]
    restored = {dtype: next((each for each in floats if each.is_floating_point), dtype)}
    returned = outputs_of(traced.graph)[len(traced.written) : -1 if traced.guards else None]
    results = [node.meta["val"].dtype for node in returned]
    inputs = tuple(
        Input(
            name,
            tuple(x.shape),
            _name(torch_dtype(x)),
            _name(example.dtype),
            node in traced.written,
        )
        for name, x, example, node in zip(names, given, examples, traced.inputs, strict=True)
    )
    result_dtypes = tuple(_name(restored.get(result) or result) for result in results)
    guards = tuple(traced.guards)
    signature = Signature(parameters, arguments, inputs, traced.results, result_dtypes, guards)
    return Imported(module, weights, any(x.is_meta for _, x in traced.state.values()), signature)


def training_flags(model: Any) -> tuple[bool, ...]:
    """Which of its modules are in training mode, and so trace differently."""
    owner = _owner(model)
    return () if owner is None else tuple(module.training for module in owner.modules())


def _name(dtype: torch.dtype) -> str:
    return NUMPY_DTYPES[dtype].name


def _owner(model: Any) -> nn.Module | None:
    owner = model if isinstance(model, nn.Module) else getattr(model, "__self__", None)
    return owner if isinstance(owner, nn.Module) else None


def _finder(owner: nn.Module | None, path: str, tensor: torch.Tensor) -> Callable[[], Any]:
    """Gives what the module now has at a path, or else always this tensor."""

    def find() -> Any:
        return reduce(lambda holder, name: getattr(holder, name, None), path.split("."), owner)

    return find if isinstance(find(), torch.Tensor) else lambda: tensor


def _state(owner: nn.Module | None) -> list[torch.Tensor]:
    return [] if owner is None else [*owner.parameters(), *owner.buffers()]


def _prepare(
    model: Any, dtype: torch.dtype | None
) -> tuple[nn.Module | None, Any, dict[int, torch.Tensor]]:
    """The module that owns the weights, what to call, and the weights that were stood in for."""
    if not callable(model) or isinstance(model, torch.jit.ScriptModule):
        raise Error(f"cannot compile a {type(model).__name__}: expected a module or a function")
    if (owner := _owner(model)) is None:
        return None, model, {}
    if any(map(nn.parameter.is_lazy, _state(owner))):
        raise Error("the model has lazy parameters; run it once to give them their shapes")
    if dtype is None:
        return owner, model, {}
    twins: dict[int, Any] = {}
    originals = {}
    for tensor in _state(owner):
        twin = torch.empty_like(tensor, dtype=cast_dtype(tensor, dtype))  # so never paged in
        twins[id(tensor)] = nn.Parameter(twin, False) if isinstance(tensor, nn.Parameter) else twin
        originals[id(twins[id(tensor)])] = tensor
    try:
        owner, model = copy.deepcopy((owner, model), twins)
    except (TypeError, RuntimeError) as error:
        raise Error(
            f"dtype needs a model that can be copied, so cast it yourself: {error}"
        ) from None
    return owner, model, originals


def _parameters(model: Any) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(getattr(model, "forward", model)).parameters)
    except (TypeError, ValueError):
        return {}


def _parameter_names(model: Any) -> tuple[str, ...]:
    return tuple(p.name for p in _parameters(model).values() if p.kind <= p.POSITIONAL_OR_KEYWORD)


def _ordered(model: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """In the order of the model's parameters, since IR and exports take tensors by position."""
    return {name: kwargs[name] for name in _parameters(model) if name in kwargs} | kwargs


def _prune_state(traced: Trace) -> None:
    """Keep one placeholder for tensors that are tied, and none for those that are not used."""
    first: dict[int, fx.Node] = {}
    for node, (_, tensor) in traced.state.items():
        if node not in traced.written and first.setdefault(id(tensor), node) is not node:
            node.replace_all_uses_with(first[id(tensor)])
    for node in list(traced.state):
        if not node.users and node not in traced.written:
            del traced.state[node]
            traced.graph.erase_node(node)


def _import(traced: Trace, input_names: list[str]) -> ir.Module:
    graph, written = traced.graph, traced.written
    normalize.drop_no_ops(graph)
    simplify_masks(graph)
    normalize.drop_unused(graph)
    _prune_state(traced)
    normalize.refuse_inexpressible(graph)
    decompose(graph, {*traced.inputs, *written})
    module = import_graph(graph)

    labels = {node: (name, "input") for node, name in zip(traced.inputs, input_names, strict=True)}
    for node, (name, _) in traced.state.items():
        labels[node] = name, "buffer" if node in written else "weight"
    main, order = main_of(module.operation), graph.find_nodes(op="placeholder")
    fields = [dict(zip(("ktir.name", "ktir.kind"), labels[node], strict=True)) for node in order]
    main.attributes["arg_attrs"] = to_attribute(fields)
    if written:
        mutates = [{"ktir.mutates": order.index(node)} for node in written]
        mutates += [{}] * (len(outputs_of(graph)) - len(written))
        main.attributes["res_attrs"] = to_attribute(mutates)
    set_stage(module.operation, "torch")
    return module
