"""A model's loss and its gradients, traced by autograd into one graph."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.proxy_tensor import make_fx

from ktir.errors import Error, UnsupportedError
from ktir.frontend.calling import trees
from ktir.frontend.calling.calls import Call
from ktir.frontend.capture.aliasing import last_writes
from ktir.frontend.capture.exporting import refusal
from ktir.frontend.fx_passes import normalize
from ktir.frontend.fx_passes.functional import storages, view_chain, views_of, written_by
from ktir.frontend.libraries import traceable_libraries
from ktir.frontend.python_state import host_rng
from ktir.frontend.python_state.snapshot import TRACING, Snapshot, is_dense
from ktir.integrations.training.draws import draw_ahead
from ktir.integrations.training.stand_ins import Watch, keeping_activations, standing_in

aten = torch.ops.aten

Loss = Callable[[Any], Tensor]


class Gradients(NamedTuple):
    graph: fx.GraphModule
    """From the model's tensors, the batch's and a scale, to the loss and the scaled gradients."""
    names: list[str]
    """The parameters that have one."""
    written: set[str]
    """The tensors that the model changes."""
    draws: bool
    """Whether it holds numbers from Python's or NumPy's generator, and so is good for one step."""

    def is_like(self, other: "Gradients") -> bool:
        pairs = zip(_constants(self.graph), _constants(other.graph), strict=True)
        is_same = (self.graph.code, *self[1:]) == (other.graph.code, *other[1:])
        return is_same and all(x.dtype == y.dtype and torch.equal(x, y) for x, y in pairs)


class _WithLoss(nn.Module):
    """So that a loss that reads the model's parameters has their gradients too."""

    def __init__(self, model: nn.Module, loss: Loss | None) -> None:
        super().__init__()
        self.model, self._loss = model, (loss,)

    def forward(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Tensor:
        return _scalar(self.model(*args, **kwargs), *self._loss)


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def hooks_of(parameter: Tensor) -> list[Callable[[Tensor], Tensor | None]]:
    if parameter._post_accumulate_grad_hooks:
        raise UnsupportedError("a step sets no .grad, so it cannot run a post-accumulate hook")
    return list((parameter._backward_hooks or {}).values())


def trace_gradients(
    model: nn.Module,
    loss: Loss | None,
    call: Call,
    trained: Collection[str],
    dtype: torch.dtype | None,
    snapshot: Snapshot,
) -> Gradients:
    """With a `dtype`, the model runs as under `torch.autocast`."""
    own, names, written = tensors_of(model), list[str](), set[str]()

    def run(state: list[Tensor], batch: list[Tensor], scale: Tensor) -> list[Tensor]:
        tensors = {
            n: x.detach().requires_grad_(n in trained) for n, x in zip(own, state, strict=True)
        }
        args, kwargs = call.split(trees.unflatten(call.tree, batch))
        given = {f"model.{name}": x for name, x in tensors.items()}
        # oneDNN's LSTM hands the backward pass a workspace whose size a trace does not know.
        without_onednn = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
        with standing_in(snapshot, own, tensors), keeping_activations(), without_onednn:
            with Watch() as watch:
                for name in trained:
                    for hook in hooks_of(own[name]):
                        tensors[name].register_hook(hook)
                with torch.autocast("cpu", dtype, enabled=dtype not in (None, torch.float32)):
                    value = torch.func.functional_call(
                        _WithLoss(model, loss), given, (args, kwargs)
                    )
            wanted, wide = [tensors[name] for name in trained], value.float()
            _refuse_other_leaves(wide, own.values())
            if watch.shows_gradients(wide):
                scale = torch.ones_like(scale)
            found = torch.autograd.grad(wide, wanted, scale, allow_unused=True)
        _write_assigned(tensors, given.values())
        writes = last_writes().keys()
        written.update(name for name, tensor in tensors.items() if storages(tensor) & writes)
        names[:] = (name for name, each in zip(trained, found, strict=True) if each is not None)
        return [value.detach(), scale, *(each for each in found if each is not None)]

    state = [
        torch.empty_like(x, device="cpu").detach() if not x.is_meta else x for x in own.values()
    ]
    device = state[0].device
    batch = [torch.empty(spec.shape, dtype=spec.dtype, device=device) for spec in call.specs]
    with TRACING, torch.enable_grad(), traceable_libraries(None), snapshot.restoring():
        try:
            tracer = make_fx(run, tracing_mode="fake", _allow_non_fake_inputs=True)
            examples = state, batch, torch.empty((), device=device)
            before = host_rng.state()
            graph, after = tracer(*examples), Snapshot(snapshot.roots).key
            draws = host_rng.state() != before
            # A model may note something on its first call, as long as that changes no later one.
            if after != snapshot.key:
                host_rng.restore(before)
                if tracer(*examples).code != graph.code or Snapshot(snapshot.roots).key != after:
                    raise UnsupportedError(
                        f"the model changes {snapshot.first_change()} at each step; use a buffer"
                    )
        except Error:
            raise
        except Exception as error:
            raise Error(refusal(error)) from error
    _require_plain_constants(graph, own, snapshot)
    held = dict(zip(graph.graph.find_nodes(op="placeholder"), own, strict=False))
    for node in graph.graph.find_nodes(op="call_function", target=aten.native_batch_norm.default):
        # In training it updates its statistics, although its schema does not say so.
        if node.args[5]:
            written.update(held[x] for each in node.args[3:5] if (x := _source(each)) in held)
    for node in graph.graph.find_nodes(op="call_function", target=aten.unsafe_split.Tensor):
        node.target = aten.split.Tensor  # recurrent cells write to these views
    draw_ahead(graph.graph)
    normalize.views_as_reshapes(graph)
    return Gradients(graph, names, written, draws)


def _refuse_other_leaves(loss: Tensor, own: Iterable[Tensor]) -> None:
    """The model's tensors are fakes in the trace, so a real leaf lies outside the model."""
    pending, seen, known = [loss.grad_fn], set[object](), set(map(id, own))
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [each for each, _ in node.next_functions]
            if is_dense(leaf := getattr(node, "variable", None)) and id(leaf) not in known:
                raise UnsupportedError(
                    "the loss has a gradient for a tensor that is not the model's, which a step "
                    "does not give; make it a parameter, detach it, or use it under no_grad"
                )


def _write_assigned(tensors: Mapping[str, Tensor], successors: Iterable[Tensor | None]) -> None:
    """Take `self.h = value` for a write. One tensor's old values may be another's new ones."""
    writes = []
    for (name, tensor), new in zip(tensors.items(), successors, strict=True):
        if new is None or (new.shape, new.dtype) != (tensor.shape, tensor.dtype):
            raise UnsupportedError(f"the model gives {name} another shape or dtype")
        if new is not tensor:
            writes.append((tensor.detach(), new.detach().clone()))
    for tensor, new in writes:
        tensor.copy_(new)


def _constants(graph: fx.GraphModule) -> list[Tensor]:
    found = (getattr(graph, node.target) for node in graph.graph.find_nodes(op="get_attr"))
    return [each for each in found if isinstance(each, Tensor)]


def _require_plain_constants(
    graph: fx.GraphModule, own: Mapping[str, Tensor], snapshot: Snapshot
) -> None:
    """A constant has no gradient, and a write to one would outlast a step that failed."""
    places = {place: name for name, x in own.items() for place in storages(x)}
    for place in storages(_constants(graph)) & places.keys():
        raise UnsupportedError(f"{places[place]} is read by another way than through the model")
    parents = views_of(graph.graph)
    for target in (each for write in graph.graph.nodes for each in written_by(write)):
        if (base := view_chain(target, parents)[-1]).op == "get_attr":
            number = snapshot.number_of(getattr(graph, str(base.target)))
            name = "a tensor" if number is None else snapshot.name(number)
            raise UnsupportedError(f"the model writes to {name}, which is no buffer; register it")


def _source(node: Any) -> Any:
    is_alias = isinstance(node, fx.Node) and node.target in (
        aten.detach.default,
        aten.alias.default,
    )
    return _source(node.args[0]) if is_alias else node


def _scalar(result: object, loss: Loss | None) -> Tensor:
    if loss is not None:
        result = loss(result)
    elif isinstance(result, Mapping):
        result = result.get("loss")
    value = getattr(result, "loss", result)
    if not isinstance(value, Tensor) or value.numel() != 1:
        found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else repr(type(value))
        raise Error(f"the loss must be one number, not {found}; pass labels, or give loss=")
    if not value.requires_grad:
        raise Error("the loss depends on none of the optimiser's parameters")
    return value.reshape(())
