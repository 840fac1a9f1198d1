"""From a PyTorch model to the `torch` stage, with its weights kept out of the IR."""

import copy
import inspect
import traceback
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram
from torch_mlir import ir

from ktir.dialect.bindings import to_attribute
from ktir.dialect.module import main_of, set_stage
from ktir.errors import Error
from ktir.frontend import normalize, trees
from ktir.frontend.decompose import decompose
from ktir.frontend.functional import remove_writes
from ktir.frontend.importer import ROOT, import_graph, local_name
from ktir.frontend.signature import Input, Signature, by_name, call_key
from ktir.frontend.tensors import NUMPY_DTYPES, CastTensor, TorchTensor, torch_dtype
from ktir.host import HostTensor

__all__ = ["Imported", "Signature", "call_key", "import_model"]


@dataclass(frozen=True)
class Imported:
    module: ir.Module
    weights: dict[str, HostTensor]
    """The weight and buffer arguments by `ktir.name`, in the model's own memory."""
    meta: bool
    """Whether the weights are on the `meta` device, and so have no values."""
    signature: Signature


class _Flat(nn.Module):
    """The model as a function from tensors to tensors."""

    def __init__(self, model: Any, call: Any, arguments: trees.Tree, positional: int) -> None:
        super().__init__()
        setattr(self, ROOT, model)
        results: list[trees.Tree] = []

        def run(tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
            named = list(trees.unflatten(arguments, tensors).items())
            args = [value for _, value in named[:positional]]
            outputs, tree = trees.flatten(call(*args, **dict(named[positional:])))
            results.append(tree)
            return tuple(map(torch.as_tensor, outputs))

        # Closures, because export restores a module's attributes when it has traced it.
        self.run, self.results = run, lambda: results[-1]

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.run(tensors)


def import_model(
    model: Any,
    args: Sequence[Any] | None = None,
    kwargs: dict[str, Any] | None = None,
    dtype: torch.dtype | None = None,
) -> Imported:
    """Import a module, a function or an `ExportedProgram`. Call it inside `mlir_context()`."""
    if dtype not in (None, torch.float16, torch.bfloat16, torch.float32):
        raise Error(f"dtype must be torch.float16, torch.bfloat16 or torch.float32, not {dtype!r}")
    owner, call, originals = _prepare(model, dtype)
    parameters = _parameter_names(call)
    given, arguments = trees.flatten(by_name(parameters, args or (), kwargs or {}))
    state = [*owner.parameters(), *owner.buffers()] if owner is not None else []
    meta = any(getattr(tensor, "is_meta", False) for tensor in (*state, *given))

    # Only shapes and dtypes matter, and fresh tensors are distinct and contiguous.
    device = "meta" if meta else "cpu"
    examples = [torch.empty(x.shape, dtype=_cast(x, dtype), device=device) for x in given]
    flat = _Flat(owner, _traceable(call), arguments, len(args or ()))
    program, written = _export(flat, tuple(examples))
    names = [path for path, leaf in arguments.paths() if leaf.kind == "tensor"]
    module, tensors = _import(program, written, names)

    weights: dict[str, HostTensor] = {}
    for name, (tensor, kind) in tensors.items():
        original = originals.get(id(tensor), tensor)
        weights[name] = TorchTensor(original)
        if original.dtype != tensor.dtype:
            weights[name] = CastTensor(weights[name], NUMPY_DTYPES[tensor.dtype], kind == "buffer")

    # Results keep the dtype that they would have had without `dtype`.
    floats = [torch_dtype(x) for x in (*originals.values(), *given)]
    restored = {dtype: next((each for each in floats if each.is_floating_point), dtype)}
    results = [node.meta["val"].dtype for node in _outputs(program.graph)[len(written) :]]
    signature = Signature(
        parameters,
        arguments,
        tuple(
            Input(name, tuple(x.shape), _name(torch_dtype(x)), _name(example.dtype))
            for name, x, example in zip(names, given, examples, strict=True)
        ),
        flat.results(),
        tuple(_name(restored.get(result) or result) for result in results),
    )
    return Imported(module, weights, any(t.is_meta for t, _ in tensors.values()), signature)


def _name(dtype: torch.dtype) -> str:
    return NUMPY_DTYPES[dtype].name


def _cast(value: Any, dtype: torch.dtype | None) -> torch.dtype:
    own = torch_dtype(value)
    return dtype if dtype and own.is_floating_point and own.itemsize > 1 else own


def _prepare(
    model: Any, dtype: torch.dtype | None
) -> tuple[nn.Module | None, Any, dict[int, torch.Tensor]]:
    """The module that owns the weights, what to call, and the weights that were stood in for."""
    if isinstance(model, ExportedProgram):
        model = model.module()
    if not callable(model):
        raise Error(f"cannot compile a {type(model).__name__}: expected a module or a function")
    owner = model if isinstance(model, nn.Module) else getattr(model, "__self__", None)
    if not isinstance(owner, nn.Module):
        return None, model, {}
    if dtype is None:
        return owner, model, {}
    twins: dict[int, Any] = {}
    originals = {}
    for tensor in (*owner.parameters(), *owner.buffers()):
        twin = torch.empty_like(tensor, dtype=_cast(tensor, dtype))  # never read, so never paged in
        twins[id(tensor)] = nn.Parameter(twin, False) if isinstance(tensor, nn.Parameter) else twin
        originals[id(twins[id(tensor)])] = tensor
    owner, model = copy.deepcopy((owner, model), twins)
    return owner, model, originals


def _parameter_names(call: Any) -> tuple[str, ...]:
    try:
        parameters = inspect.signature(getattr(call, "forward", call)).parameters.values()
    except (TypeError, ValueError):
        return ()
    return tuple(p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)


def _traceable(call: Any) -> Any:
    """A graph module is interpreted, so that its nodes keep the source lines that they have."""
    if not isinstance(call, fx.GraphModule):
        return call

    def interpret(*args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(call.forward).bind(*args, **kwargs)
        with fx.traceback.preserve_node_meta():
            return fx.Interpreter(call).run(*bound.args)

    return interpret


def _export(
    flat: _Flat, examples: tuple[torch.Tensor, ...]
) -> tuple[ExportedProgram, list[fx.Node]]:
    """A graph that writes to nothing. Its first results replace the placeholders given."""
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            program = torch.export.export(flat, examples, strict=False)
            normalize.inline_scopes(program.graph_module)
            latest = remove_writes(program.graph)
            if latest is None or _sets_autocast(program.graph):
                program = torch.export.export(flat, examples, strict=False).run_decompositions({})
                latest = {}
    except Error:
        raise
    except Exception as error:
        raise Error(_refusal(error)) from error
    specs = program.graph_signature
    placeholders = {
        spec.target or spec.arg.name: node
        for spec, node in zip(
            specs.input_specs, program.graph.find_nodes(op="placeholder"), strict=True
        )
    }
    results = []
    for spec, node in zip(specs.output_specs, _outputs(program.graph), strict=True):
        if spec.kind.name.endswith("MUTATION"):
            latest[placeholders[spec.target or ""]] = node
        elif spec.kind.name == "USER_OUTPUT":
            results.append(node)
    program.graph.output_node().args = ((*latest.values(), *results),)
    return program, list(latest)


def _sets_autocast(graph: fx.Graph) -> bool:
    return any(getattr(node.target, "__name__", "") == "wrap_with_autocast" for node in graph.nodes)


def _outputs(graph: fx.Graph) -> Any:
    return graph.output_node().args[0]


def _refusal(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    own = [f for f in frames if "/torch/" not in f.filename and "ktir/frontend" not in f.filename]
    where = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
    cause = str(error).strip().partition("\n")[0]
    if isinstance(error, fx.experimental.symbolic_shapes.GuardOnDataDependentSymNode):
        cause = "its control flow or a shape depends on a tensor's values"
        advice = "use torch.where, or torch.compile(model, backend='ktir'), which splits the graph"
    else:
        cause = f"{type(error).__name__}: {cause}"
        advice = "check that the model runs on these arguments, and that torch.export accepts it"
    return f"torch.export refused the model{where}: {cause}; {advice}"


def _import(
    program: ExportedProgram, written: list[fx.Node], input_names: list[str]
) -> tuple[ir.Module, dict[str, tuple[torch.Tensor, str]]]:
    """The module, and the tensor and kind of each argument that is not an input."""
    graph, names = program.graph, iter(input_names)
    normalize.drop_no_ops(graph)
    normalize.drop_unused(graph)
    values: dict[str, Any] = {**program.state_dict, **program.constants}
    placeholders = graph.find_nodes(op="placeholder")
    arguments: dict[fx.Node, tuple[str, str]] = {}
    tensors: dict[str, tuple[torch.Tensor, str]] = {}
    first: dict[int, fx.Node] = {}
    for spec, node in zip(program.graph_signature.input_specs, placeholders, strict=True):
        if spec.kind.name == "USER_INPUT":
            arguments[node] = (next(names), "input")
            continue
        tensor = values[spec.target or ""]
        if node not in written and first.setdefault(id(tensor), node) is not node:
            node.replace_all_uses_with(first[id(tensor)])  # tied weights
        else:
            arguments[node] = (
                local_name(spec.target or ""),
                "buffer" if node in written else "weight",
            )
    for spec, node in zip(program.graph_signature.input_specs, placeholders, strict=True):
        name, kind = arguments.get(node, ("", "weight"))
        if kind == "weight" and not node.users:
            arguments.pop(node, None)
            graph.erase_node(node)
        elif kind != "input":
            tensors[name] = (values[spec.target or ""], kind)

    normalize.refuse_inexpressible(graph)
    decompose(graph, {node for node, (_, kind) in arguments.items() if kind != "weight"})
    module = import_graph(graph)
    main, order = main_of(module.operation), list(arguments)
    fields = [{"ktir.name": name, "ktir.kind": kind} for name, kind in arguments.values()]
    mutates = [{"ktir.mutates": order.index(node)} for node in written]
    main.attributes["arg_attrs"] = to_attribute(fields)
    if mutates:
        others = [{}] * (len(_outputs(graph)) - len(mutates))  # type: ignore[var-annotated]
        main.attributes["res_attrs"] = to_attribute(mutates + others)
    set_stage(module.operation, "torch")
    return module, tensors
