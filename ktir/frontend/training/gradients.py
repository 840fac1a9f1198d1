"""A model's loss and its gradients, traced by autograd into one graph."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.proxy_tensor import make_fx

from ktir.errors import Error, UnsupportedError
from ktir.frontend import normalize, trees
from ktir.frontend.calls import Call
from ktir.frontend.hugging_face.experts import static_experts
from ktir.frontend.hugging_face.tracing import eager_attention
from ktir.frontend.snapshot import TRACING, Snapshot
from ktir.frontend.tracing import refusal
from ktir.target import Target

aten = torch.ops.aten

Loss = Callable[[Any], Tensor]


class Gradients(NamedTuple):
    graph: fx.GraphModule
    """From the model's tensors, the batch's and a scale, to the loss and the scaled gradients."""
    names: list[str]
    """The parameters that have one."""
    written: set[str]
    """The buffers that the model changes."""


class _WithLoss(nn.Module):
    """So that a loss that reads the model's parameters has their gradients too."""

    def __init__(self, model: nn.Module, loss: Loss | None) -> None:
        super().__init__()
        self.model, self._loss = model, (loss,)

    def forward(self, args: Any, kwargs: Any) -> Tensor:
        return _scalar(self.model(*args, **kwargs), *self._loss)


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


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
        with torch.autocast("cpu", dtype, enabled=dtype not in (None, torch.float32)):
            given = {f"model.{name}": x for name, x in tensors.items()}
            value = torch.func.functional_call(_WithLoss(model, loss), given, (args, kwargs))
        wanted, wide = [tensors[name] for name in trained], value.float()
        # A large loss has large gradients, which need no help to stay clear of zero.
        scale = scale / wide.detach().abs().clamp_min(1)
        found = torch.autograd.grad(wide, wanted, scale, allow_unused=True)
        for name, tensor in tensors.items():
            if (new := given[f"model.{name}"]) is not tensor:
                if new is None or (new.shape, new.dtype) != (tensor.shape, tensor.dtype):
                    raise UnsupportedError(f"the model gives {name} another shape or dtype")
                tensor.detach().copy_(new.detach())
        written.update(name for name, tensor in tensors.items() if tensor._version)
        names[:] = (name for name, each in zip(trained, found, strict=True) if each is not None)
        return [value.detach(), scale, *(each for each in found if each is not None)]

    state = [
        torch.empty_like(x, device="cpu").detach() if not x.is_meta else x for x in own.values()
    ]
    device = state[0].device
    batch = [torch.empty(spec.shape, dtype=spec.dtype, device=device) for spec in call.specs]
    with TRACING, torch.enable_grad(), eager_attention(), static_experts(Target()):
        try:
            tracer = make_fx(run, tracing_mode="fake", _allow_non_fake_inputs=True)
            examples = state, batch, torch.empty((), device=device)
            graph, after = tracer(*examples), Snapshot(snapshot.roots).key
            # A model may note something on its first call, as long as that changes no later one.
            if after != snapshot.key and (
                tracer(*examples).code != graph.code or Snapshot(snapshot.roots).key != after
            ):
                raise UnsupportedError("the model changes Python objects at each step; use buffers")
        except Error:
            raise
        except Exception as error:
            raise Error(refusal(error)) from error
        finally:
            snapshot.restore()
    places = {x.untyped_storage()._cdata: name for name, x in own.items()}
    for constant in (getattr(graph, node.target) for node in graph.graph.find_nodes(op="get_attr")):
        if isinstance(constant, Tensor) and (name := places.get(constant.untyped_storage()._cdata)):
            raise UnsupportedError(f"{name} is read by another way than through the model")
    held = dict(zip(graph.graph.find_nodes(op="placeholder"), own, strict=False))
    for node in graph.graph.find_nodes(op="call_function", target=aten.native_batch_norm.default):
        if node.args[
            5
        ]:  # in training it updates its statistics, although its schema does not say so
            written.update(held[x] for each in node.args[3:5] if (x := _source(each)) in held)
    _draw_masks_ahead(graph.graph)
    normalize.views_as_reshapes(graph)
    return Gradients(graph, names, written)


def _source(node: Any) -> Any:
    is_alias = isinstance(node, fx.Node) and node.target in (
        aten.detach.default,
        aten.alias.default,
    )
    return _source(node.args[0]) if is_alias else node


def _scalar(result: Any, loss: Loss | None) -> Tensor:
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


def _draw_masks_ahead(graph: fx.Graph) -> None:
    """Dropout draws into `empty_like(x)`, which would make the host wait for `x`."""
    for node in graph.find_nodes(op="call_function", target=aten.empty_like.default):
        value = node.meta["val"]
        node.target, node.args = aten.zeros.default, (list(value.shape),)
        node.kwargs = {"dtype": value.dtype, "device": value.device}
