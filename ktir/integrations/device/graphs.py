"""`torch.compile` for the device: ktir takes each graph that touches it, whole."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import fx

from ktir.frontend.torch_private import DefaultBackend, disable_current_modes, pytree
from ktir.integrations.device.memory import CPU, NAME, Adopter, to_host
from ktir.integrations.dynamo import backend


def _is_here(value: Any) -> bool:
    device = value.device if isinstance(value, torch.Tensor) else value
    return isinstance(device, torch.device) and device.type == NAME


def _touches_device(module: fx.GraphModule) -> bool:
    values = [node.meta.get("val", node.meta.get("example_value")) for node in module.graph.nodes]
    return any(map(_is_here, pytree.tree_leaves(values)))


def _over_host_memory(module: fx.GraphModule, compile: backend.Compile) -> Callable[..., Any]:
    """A program takes and gives CPU tensors, so each one changes its label on the way."""
    if not _touches_device(module):
        return compile(module)
    results: Any = module.graph.output_node().args[0]
    values = [node.meta.get("val") if isinstance(node, fx.Node) else None for node in results]
    are_here = list(map(_is_here, values))
    for node in module.graph.nodes:
        call = node.args, node.kwargs
        node.args, node.kwargs = fx.node.map_aggregate(call, lambda x: CPU if _is_here(x) else x)
        if node.op == "get_attr" and _is_here(constant := attrgetter(node.target)(module)):
            with disable_current_modes():
                setattr(module, node.target, to_host(constant))
    program = compile(module)

    def run(*args: Any) -> list[Any]:
        given = program(*pytree.tree_map_only(torch.Tensor, to_host, args))
        adopt = Adopter(filter(_is_here, args))
        return [adopt(x) if here else x for x, here in zip(given, are_here, strict=True)]

    return run


def register() -> None:
    inductor = DefaultBackend.__call__

    def choose(self: Any, module: fx.GraphModule, examples: Sequence[Any], **options: Any) -> Any:
        if _touches_device(module):
            return backend.backend(module, examples)
        return inductor(self, module, examples, **options)  # type: ignore[no-untyped-call]

    DefaultBackend.__call__ = choose  # type: ignore[method-assign, assignment]
    backend.adapt = _over_host_memory
