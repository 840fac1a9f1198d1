"""From a PyTorch model to the `torch` stage, with its weights kept out of the IR."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from io import IOBase
from types import FunctionType
from typing import Any

import torch
from torch import fx, nn
from torch_mlir import ir

from ktir.dialect.bindings import to_attribute
from ktir.dialect.module import main_of, set_stage
from ktir.errors import Error, UnsupportedError
from ktir.frontend import normalize, trees
from ktir.frontend.calls import Call, Spec
from ktir.frontend.closures import ClosedOver
from ktir.frontend.complex_pairs import split_complex
from ktir.frontend.control import graphs_in, lift_constants
from ktir.frontend.decompose import decompose
from ktir.frontend.effects import Binding
from ktir.frontend.holders import is_library
from ktir.frontend.hugging_face.experts import static_experts
from ktir.frontend.hugging_face.tracing import eager_attention, spotting_keywords
from ktir.frontend.importer import import_graph
from ktir.frontend.internals import FakeTensorMode, pytree
from ktir.frontend.masks import simplify_masks
from ktir.frontend.quantised import quantised_layers
from ktir.frontend.quantised.torchao import is_quantised
from ktir.frontend.scalar_indices import keep_indices_in_tensors
from ktir.frontend.signature import Input, Signature
from ktir.frontend.snapshot import TRACING, Snapshot
from ktir.frontend.tensors import NUMPY_DTYPES, ModelTensor, cast_dtype, to_numpy
from ktir.frontend.tracing import Trace, outputs_of, refusal, trace
from ktir.support.host import HostTensor, refuse_shared_writes
from ktir.target import Target

__all__ = ["Imported", "Signature", "capture", "import_model"]


@dataclass(frozen=True)
class Imported:
    module: Any
    """At the `torch` stage, or None if sizes vary."""
    weights: dict[str, HostTensor]
    """The weight and buffer arguments by `ktir.name`, in the model's own memory."""
    meta: bool
    """Whether the weights are on the `meta` device, and so have no values."""
    signature: Signature
    traced: Trace
    held: dict[fx.Node, torch.Tensor]
    """The model's own tensor for each placeholder that is not an input."""


def import_model(
    model: Any,
    args: Sequence[Any] | None = None,
    kwargs: dict[str, Any] | None = None,
    dtype: torch.dtype | None = None,
) -> Imported:
    """Import a module or a function. Call it inside `mlir_context()`."""
    call = Call(model, args or (), kwargs or {})
    return capture(model, call, Snapshot(call.roots), dtype, Target())


def capture(
    model: Any,
    call: Call,
    snapshot: Snapshot,
    dtype: torch.dtype | None,
    target: Target,
    varying: Sequence[tuple[int, int]] = (),
) -> Imported:
    """The same, given the state that the model is in. It is left in that state."""
    if dtype not in (None, torch.float16, torch.bfloat16, torch.float32):
        raise Error(f"dtype must be torch.float16, torch.bfloat16 or torch.float32, not {dtype!r}")
    if not callable(model) or isinstance(model, torch.jit.ScriptModule):
        raise Error(f"cannot compile a {type(model).__name__}: expected a module or a function")
    args, _ = call.split(trees.unflatten(call.tree, call.specs))
    owner, hints = _owner(model), spotting_keywords(call.parameters, args)
    with TRACING, hints, eager_attention(), static_experts(target), quantised_layers(owner):
        _refuse_iterators(snapshot)
        own = [] if owner is None else [*owner.parameters(), *owner.buffers()]
        if any(map(nn.parameter.is_lazy, own)):
            raise Error("the model has lazy parameters; run it once to give them their shapes")
        device = "meta" if any(each.is_meta for each in own or call.specs) else "cpu"
        changed = (
            each for each in own if is_quantised(each) or cast_dtype(each, dtype) != each.dtype
        )
        twins = {each: _twin(each, dtype) for each in changed}
        # As with `module.to(dtype)`, what a module keeps in plain attributes stays as it is.
        closed_over = ClosedOver(dtype if owner is None else None, twins)
        run = partial(trace, model, owner, call, snapshot, twins, closed_over, varying)
        examples = [_example(spec, dtype, device) for spec in call.specs]
        traced = run(examples)
        if (strided := traced.strides_matter) and call.strides != _strides(examples):
            pairs = zip(examples, call.strides, strict=True)
            traced = run([x.new_empty_strided(x.shape, strides) for x, strides in pairs])
    _tidy(traced)
    module = None
    if not varying:
        inputs = dict(zip(traced.inputs, call.names, strict=True))
        names = {node: name for node, (name, _) in traced.state.items()}
        module = import_function(traced.graph, inputs, names, traced.written)
        for node in names.keys() - set(traced.graph.find_nodes(op="placeholder")):
            del traced.state[node]

    held = {node: closed_over.original(tensor) for node, (_, tensor) in traced.state.items()}
    changing = [held[node] for node in traced.written if node in held]
    binding = Binding(snapshot, _baked(snapshot, closed_over.read, changing), traced.draws)
    weights = {
        name: _weight(held[node], tensor.dtype, binding, traced.replaced)
        for node, (name, tensor) in traced.state.items()
    }
    is_meta = any(tensor.is_meta for tensor in held.values())
    written = [n for n, node in enumerate(traced.state) if node in traced.written]
    refuse_shared_writes(list(weights), list(weights.values()), () if is_meta else written)

    # Results keep the dtype that they would have had without `dtype`.
    floats = (
        [x.dtype for x in own] + [x.dtype for x in call.specs] + [x.dtype for x in held.values()]
    )
    restored = {dtype: next((each for each in floats if each.is_floating_point), dtype)}
    returned = outputs_of(traced.graph)[len(traced.written) : -1 if traced.guards else None]
    if varying and not all(isinstance(node.meta["val"], torch.Tensor) for node in returned):
        raise UnsupportedError("the model returns a size")
    results = [node.meta["val"].dtype for node in returned]
    signature = Signature(
        call.parameters,
        call.tree,
        tuple(
            Input(name, spec.shape, _name(spec.dtype), _name(example.dtype))
            for name, spec, example in zip(call.names, call.specs, examples, strict=True)
        ),
        traced.results,
        tuple(_name(restored.get(result) or result) for result in results),
        tuple(traced.guards),
        tuple(traced.effects),
        call.strides if strided else None,
        traced.returned,
        binding=binding,
    )
    return Imported(module, weights, is_meta, signature, traced, held)


@contextmanager
def without_computing(model: nn.Module, arguments: Any) -> Iterator[Any]:
    """Gives the arguments without their values, to call the model on. It is left as it was."""
    with TRACING, torch.no_grad(), static_experts(Target()), quantised_layers(model):
        snapshot, device = Snapshot([model]), next(model.parameters()).device
        try:
            with FakeTensorMode(allow_non_fake_inputs=True) as mode:
                own = (*model.parameters(), *model.buffers())
                plain = (_twin(each, None) if is_quantised(each) else each for each in own)
                snapshot.restore(
                    {id(a): mode.from_tensor(b) for a, b in zip(own, plain, strict=True)}
                )
                yield pytree.tree_map_only(
                    torch.Tensor, lambda x: x.new_empty(x.shape, device=device), arguments
                )
        except Error:
            raise
        except Exception as error:
            raise Error(refusal(error)) from error
        finally:
            snapshot.restore()


def _name(dtype: torch.dtype) -> str:
    return NUMPY_DTYPES[dtype].name


def _owner(model: Any) -> nn.Module | None:
    owner = model if isinstance(model, nn.Module) else getattr(model, "__self__", None)
    return owner if isinstance(owner, nn.Module) else None


def _twin(tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    like = torch.empty(tensor.shape, device=tensor.device) if is_quantised(tensor) else tensor
    twin = torch.empty_like(like, dtype=dtype or tensor.dtype)  # so never paged in
    return nn.Parameter(twin, False) if isinstance(tensor, nn.Parameter) else twin


def _example(spec: Spec, dtype: torch.dtype | None, device: str) -> torch.Tensor:
    """Only shapes and dtypes matter, and fresh tensors are distinct and contiguous."""
    cast = cast_dtype(torch.empty(0, dtype=spec.dtype), dtype)
    return torch.empty(spec.shape, dtype=cast, device=device)


def _strides(tensors: Sequence[torch.Tensor]) -> tuple[tuple[int, ...], ...]:
    return tuple(Spec.of(tensor).strides for tensor in tensors)


def _refuse_iterators(snapshot: Snapshot) -> None:
    """An iterator can be neither watched nor wound back."""
    functions = (each for each in snapshot.objects if isinstance(each, FunctionType))
    if any("next" in f.__code__.co_names and not is_library(f.__module__) for f in functions):
        for number, value in enumerate(snapshot.objects):
            if issubclass(type(value), Iterator) and not isinstance(value, IOBase):
                name = snapshot.name(number)
                raise UnsupportedError(f"the model may advance the iterator {name}; use a list")


def _baked(
    snapshot: Snapshot, read: Iterable[torch.Tensor], written: Iterable[torch.Tensor]
) -> dict[int, bytes]:
    numbers = {n for n in map(snapshot.number_of, read) if n is not None}
    for number in numbers.intersection(map(snapshot.number_of, written)):
        raise UnsupportedError(
            f"the model changes {snapshot.name(number)}, and also reads its value into Python; "
            "keep the value in a tensor"
        )
    return {number: to_numpy(snapshot.objects[number]).tobytes() for number in numbers}


def _weight(
    tensor: torch.Tensor, dtype: torch.dtype, binding: Binding, replaced: Sequence[int]
) -> HostTensor:
    number = binding.snapshot.number_of(tensor)
    if number is None:  # the trace made it, or a library keeps it
        return ModelTensor(lambda: tensor, dtype)
    replace = partial(binding.replace, number) if number in replaced else None
    return ModelTensor(partial(binding.get, number), dtype, replace)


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


def _tidy(traced: Trace) -> None:
    graph = traced.graph
    for n, (node, constant) in enumerate(lift_constants(graph).items()):
        traced.state[node] = f"lifted_from_body_{n}", constant
    for each in list(graphs_in(graph)):
        keep_indices_in_tensors(each)
        normalize.drop_no_ops(each)
        normalize.drop_unused(each)
    _prune_state(traced)


def import_function(
    graph: fx.Graph,
    inputs: dict[fx.Node, str],
    weights: dict[fx.Node, str],
    written: Sequence[fx.Node],
) -> ir.Module:
    """The `torch` stage of a graph with static shapes, given the names of its placeholders."""
    for each in list(graphs_in(graph)):
        normalize.drop_no_ops(each)
        split_complex(each)
        simplify_masks(each)
        normalize.drop_unused(each)
    for node in [x for x in weights if not x.users and x not in written]:
        graph.erase_node(node)
    normalize.refuse_inexpressible(graph)
    decompose(graph, {*inputs, *written})
    module = import_graph(graph)

    labels = {node: (name, "input") for node, name in inputs.items()}
    for node, name in weights.items():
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
