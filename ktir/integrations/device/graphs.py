"""`torch.compile` for the device: ktir takes each graph that touches it, whole."""

from collections.abc import Sequence
from itertools import compress
from operator import attrgetter
from typing import Any

import torch
from torch import fx
from torch.fx.node import Argument

from ktir.frontend.capture.running import outputs_of
from ktir.frontend.torch_private import DefaultBackend, OpOverload, disable_current_modes, pytree
from ktir.integrations.device.memory import CPU, NAME, Adopter, count_copy, to_host
from ktir.integrations.dynamo import backend
from ktir.support.activity import on_card

aten = torch.ops.aten


def _is_here(value: object) -> bool:
    device = value.device if isinstance(value, torch.Tensor) else value
    return isinstance(device, torch.device) and device.type == NAME


def _touches_device(module: fx.GraphModule) -> bool:
    values = [node.meta.get("val", node.meta.get("example_value")) for node in module.graph.nodes]
    return any(map(_is_here, pytree.tree_leaves(values)))


def _widen_scaled_products(graph: fx.Graph) -> None:
    """The card's `_scaled_mm` takes float16 scales and a bias with no dims. The CPU's does not."""

    def call(op: OpOverload, *args: Argument, **kwargs: Argument) -> fx.Node:
        values: Any = fx.map_arg(args, lambda x: x.meta["val"])
        made = graph.call_function(op, args, kwargs)
        made.meta["val"] = op(*values, **kwargs)
        return made

    for node in graph.find_nodes(op="call_function", target=aten._scaled_mm.default):
        with graph.inserting_before(node):
            for position, scale in enumerate(node.args[2:4], 2):
                if scale.meta["val"].dtype == torch.float16:
                    node.update_arg(
                        position, call(aten._to_copy.default, scale, dtype=torch.float32)
                    )
            if len(node.args) > 4 and (bias := node.args[4]) and not bias.meta["val"].ndim:
                if not isinstance(columns := node.meta["val"].shape[1], int):
                    columns = call(aten.sym_size.int, node.args[1], 1)
                node.update_arg(4, call(aten.expand.default, bias, [columns]))


def _over_host_memory(module: fx.GraphModule, compile: backend.Compile) -> backend.Compiled:
    """A program takes and gives CPU tensors, so each one changes its label on the way."""
    if not _touches_device(module):
        return compile(module)
    _widen_scaled_products(module.graph)
    results = outputs_of(module.graph)
    values = [node.meta.get("val") if isinstance(node, fx.Node) else None for node in results]
    are_here = list(map(_is_here, values))
    leaving = [not here for here in are_here]
    for node in module.graph.nodes:
        call = node.args, node.kwargs
        node.args, node.kwargs = fx.node.map_aggregate(call, lambda x: CPU if _is_here(x) else x)
        if node.op == "get_attr" and _is_here(constant := attrgetter(node.target)(module)):
            with disable_current_modes():
                setattr(module, node.target, to_host(constant))
    program = compile(module)

    def run(*args: object) -> list[torch.Tensor]:
        with on_card():
            given = program(*pytree.tree_map_only(torch.Tensor, to_host, args))
        for direction, values in ("uploaded", args), ("downloaded", compress(given, leaving)):
            for x in values:
                if isinstance(x, torch.Tensor) and x.is_cpu:
                    count_copy(direction, x)
        adopt = Adopter(x for x in args if isinstance(x, torch.Tensor) and _is_here(x))
        return [adopt(x) if here else x for x, here in zip(given, are_here, strict=True)]

    return run


def register() -> None:
    inductor = DefaultBackend.__call__

    def choose(
        self: DefaultBackend, module: fx.GraphModule, examples: Sequence[object], **options: object
    ) -> object:
        if _touches_device(module):
            return backend.backend(module, examples)
        return inductor(self, module, examples, **options)  # type: ignore[no-untyped-call]

    DefaultBackend.__call__ = choose  # type: ignore[method-assign, assignment]
    backend.adapt = _over_host_memory
