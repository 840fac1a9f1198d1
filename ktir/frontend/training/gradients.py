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
    own, names = tensors_of(model), list[str]()

    def run(state: list[Tensor], batch: list[Tensor], scale: Tensor) -> list[Tensor]:
        tensors = {
            n: x.detach().requires_grad_(n in trained) for n, x in zip(own, state, strict=True)
        }
        args, kwargs = call.split(trees.unflatten(call.tree, batch))
        with torch.autocast("cpu", dtype, enabled=dtype not in (None, torch.float32)):
            value = _scalar(torch.func.functional_call(model, tensors, tuple(args), kwargs), loss)
        wanted, wide = [tensors[name] for name in trained], value.float()
        # A large loss has large gradients, which need no help to stay clear of zero.
        scale = scale / wide.detach().abs().clamp_min(1)
        found = torch.autograd.grad(wide, wanted, scale, allow_unused=True)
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
    _draw_masks_ahead(graph.graph)
    normalize.views_as_reshapes(graph)
    return Gradients(graph, names)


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
