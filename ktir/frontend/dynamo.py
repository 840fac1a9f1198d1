"""`torch.compile(model, backend="ktir", options={...})`, for inference and for training."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func  # type: ignore[attr-defined]

import ktir

aten = torch.ops.aten


def backend(
    graph: fx.GraphModule, examples: Sequence[Any], options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """Compile the forward and the backward graph. `options` are those of `ktir.compile`."""
    settings = options or {}
    parameters = inspect.signature(ktir.compile).parameters.values()
    known = [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
    if unknown := sorted(settings.keys() - set(known)):
        raise ktir.Error(f"unknown option {unknown[0]!r}; the options are {', '.join(known)}")

    def compile_graph(module: fx.GraphModule, _: Sequence[Any]) -> Any:
        # A program's tensors are contiguous, whatever strides these views were traced with.
        for node in module.graph.nodes:
            if node.target in (aten.view.default, aten._unsafe_view.default):
                node.target = aten.reshape.default
        # Without arguments it is compiled for each set of shapes, so symbolic sizes work too.
        return make_boxed_func(ktir.compile(module, **settings))

    return aot_autograd(fw_compiler=compile_graph, bw_compiler=compile_graph)(graph, examples)
