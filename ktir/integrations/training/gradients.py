"""A model's loss and its gradients, traced by autograd into one graph."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.proxy_tensor import make_fx

from ktir.errors import Error, UnsupportedError
from ktir.frontend.calling import trees
from ktir.frontend.calling.calls import Call
from ktir.frontend.capture.aliasing import last_writes
from ktir.frontend.capture.exporting import refusal
from ktir.frontend.capture.lines import Lines
from ktir.frontend.fx_passes import normalize
from ktir.frontend.fx_passes.functional import storages, view_chain, views_of, written_by
from ktir.frontend.libraries import traceable_libraries
from ktir.frontend.python_state import host_rng
from ktir.frontend.python_state.snapshot import TRACING, Snapshot, is_dense
from ktir.frontend.varying.template import PLACE
from ktir.integrations.training.checkpoints import order_recomputations, recomputing
from ktir.integrations.training.draws import Draw, Rewinds, draw_ahead, draws_as_inputs
from ktir.integrations.training.lengths import Lengths, Symbols
from ktir.integrations.training.places import Places, take_views_again
from ktir.integrations.training.plain_ops import cumulative_averages, decompositions
from ktir.integrations.training.stand_ins import Watch, nodes_of, standing_in

aten = torch.ops.aten

Loss = Callable[[Any], Tensor]
Model = nn.Module


class Gradients(NamedTuple):
    graph: fx.GraphModule
    """The forward and backward passes.

    The graph takes the model's tensors, the batch's tensors, a scale and the random draws. It gives
    the loss, the scale that it used, and the scaled gradients.
    """
    names: list[str]
    """The parameters that have one."""
    sparse: set[str]
    """The tables that would have a sparse one in PyTorch."""
    written: set[str]
    """The tensors that the model changes."""
    draws: list[Draw]
    python_draws: bool
    """Whether it holds numbers from Python's or NumPy's generator, and so is good for one step."""
    lengths: Lengths
    condition: str | None
    """What those must meet for the graph to hold."""

    def is_like(self, other: "Gradients") -> bool:
        pairs = zip(_constants(self.graph), _constants(other.graph), strict=True)
        is_same = (self.graph.code, *self[1:]) == (other.graph.code, *other[1:])
        return is_same and all(x.dtype == y.dtype and torch.equal(x, y) for x, y in pairs)


class Objective(NamedTuple):
    """What is differentiated, whatever the batch."""

    model: nn.Module
    loss: Loss | None
    dtype: torch.dtype | None
    """If a dtype is given, the model runs as it would under `torch.autocast`."""
    is_divided: bool
    """Whether several cards share the step."""


class _WithLoss(nn.Module):
    """A model and its loss as one module, so that parameters read by the loss get gradients too."""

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
    objective: Objective, call: Call, lengths: Lengths, trained: Collection[str], snapshot: Snapshot
) -> Gradients:
    """Traces the loss and its gradients as one graph, and leaves the model as it was.

    `trained` names the parameters that need gradients. The trace runs on fake tensors, and the
    graph is then tidied so that it can be compiled as a part of an ordinary model.
    """
    own, spells_out = tensors_of(objective.model), objective.is_divided or bool(lengths)
    device, table = next(iter(own.values())).device, decompositions() if spells_out else None
    # Autocast does not reach tensors on `meta`, so the trace takes them to be on the CPU.
    is_disguised = device.type == "meta" and objective.dtype not in (None, torch.float32)
    device = torch.device("cpu") if is_disguised else device

    def trace() -> tuple[fx.GraphModule, _Run, Symbols]:
        run = _Run(objective, call, trained, snapshot, spells_out)
        symbols = Symbols(call, lengths, device)
        blanks = [torch.empty_like(x, device="meta") for x in own.values()]
        with symbols.mode:
            state = [
                torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)
                for x in blanks
            ]
            examples = *state, *symbols.batch, torch.empty((), device=device)
            return make_fx(lambda *tensors: run(tensors), table)(*examples), run, symbols

    with TRACING, torch.enable_grad(), traceable_libraries(None), snapshot.restoring():
        try:
            before = host_rng.state()
            (graph, run, symbols), after = trace(), Snapshot(snapshot.roots).key
            python_draws = host_rng.state() != before
            # A model may note something on its first call, as long as that changes no later one.
            if after != snapshot.key:
                host_rng.restore(before)
                if trace()[0].code != graph.code or Snapshot(snapshot.roots).key != after:
                    raise UnsupportedError(
                        f"the model changes {snapshot.first_change()} at each step; use a buffer"
                    )
        except Error:
            raise
        except Exception as error:
            raise Error(refusal(error)) from error
    _require_plain_constants(graph, own, snapshot)
    *arguments, scale = graph.graph.find_nodes(op="placeholder")
    held = dict(zip(arguments, own, strict=False))
    for node in graph.graph.find_nodes(op="call_function", target=aten.native_batch_norm.default):
        # In training it updates its statistics, although its schema does not say so.
        if node.args[5]:
            run.written.update(held[x] for each in node.args[3:5] if (x := _source(each)) in held)
    for node in graph.graph.find_nodes(op="call_function", target=aten.unsafe_split.Tensor):
        node.target = aten.split.Tensor  # recurrent cells write to these views
    order_recomputations(graph.graph, scale)
    run.rewinds.reuse_draws()
    draws = draws_as_inputs(graph.graph, symbols.formula) if spells_out else []
    draw_ahead(graph.graph)
    take_views_again(graph.graph)
    if is_disguised:
        _move_to_meta(graph)
    for node in graph.graph.nodes:
        node.meta = {name: node.meta[name] for name in PLACE if node.meta.get(name)}
    graph.graph.set_codegen(fx.graph.CodeGen())
    normalize.views_as_reshapes(graph)
    found = run.names, run.sparse, run.written, draws, python_draws
    return Gradients(graph, *found, lengths, symbols.condition())


@dataclass
class _Run:
    """The forward and the backward pass on a tracer's tensors, and what they show."""

    objective: Objective
    call: Call
    trained: Collection[str]
    snapshot: Snapshot
    spells_out: bool
    names: list[str] = field(default_factory=list)
    sparse: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)
    rewinds: Rewinds = field(init=False)

    def __call__(self, arguments: Sequence[Tensor]) -> tuple[Tensor, ...]:
        (model, loss, dtype, _), trained = self.objective, self.trained
        own = tensors_of(model)
        *batch, scale = arguments[len(own) :]
        places = Places(Lines({id(module): path for path, module in model.named_modules()}))
        self.rewinds, watch = Rewinds(places.graph), Watch(self.spells_out)
        pairs = zip(own, arguments, strict=False)
        tensors = {name: x.detach().requires_grad_(name in trained) for name, x in pairs}
        given = {f"model.{name}": x for name, x in tensors.items()}
        call = self.call.split(trees.unflatten(self.call.tree, batch))

        @contextmanager
        def again() -> Iterator[None]:
            with places.recomputing(), watch:
                yield

        with (
            standing_in(self.snapshot, own, tensors),
            recomputing(again),
            self.rewinds.following(),
            cumulative_averages(),
            # oneDNN's LSTM hands the backward pass a workspace whose size a trace does not know.
            torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        ):
            with watch:
                for name in trained:
                    for hook in hooks_of(own[name]):
                        tensors[name].register_hook(hook)
                with torch.autocast("cpu", dtype, enabled=dtype not in (None, torch.float32)):
                    value = torch.func.functional_call(_WithLoss(model, loss), given, call)
            wanted, wide = [tensors[name] for name in trained], value.float()
            _refuse_other_leaves(wide, own.values())
            if watch.shows_gradients(wide):
                scale = torch.ones_like(scale)
            found = torch.autograd.grad(wide, wanted, scale, allow_unused=True)
        _write_assigned(tensors, given.values())
        writes = last_writes().keys()
        self.written.update(name for name, tensor in tensors.items() if storages(tensor) & writes)
        self.sparse = watch.sparse(wide, tensors)
        self.names = [name for name, each in zip(trained, found, strict=True) if each is not None]
        return value.detach(), scale, *(each for each in found if each is not None)


def _refuse_other_leaves(loss: Tensor, own: Iterable[Tensor]) -> None:
    """The model's tensors are fakes in the trace, so a real leaf lies outside the model."""
    known = set(map(id, own))
    for node in nodes_of(loss):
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


def _move_to_meta(graph: fx.GraphModule) -> None:
    for node in graph.graph.nodes:
        if "device" in node.kwargs:
            node.update_kwarg("device", torch.device("meta"))
        if (
            node.op == "get_attr"
            and isinstance(x := getattr(graph, node.target), Tensor)
            and x.ndim
        ):
            setattr(graph, node.target, x.to("meta"))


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
