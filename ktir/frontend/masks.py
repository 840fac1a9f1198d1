"""Spares attention the constant masks that hide nothing, or only the future."""

from typing import Any

import torch
from torch import fx
from torch.fx.node import map_arg

aten = torch.ops.aten

_MAX_ELEMENTS = 2**26


def _constants(graph: fx.Graph) -> set[fx.Node]:
    """The nodes that depend on no argument and on no random numbers."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        tags, value = getattr(node.target, "tags", None), node.meta.get("val")
        if tags is None or not isinstance(value, torch.Tensor) or value.numel() > _MAX_ELEMENTS:
            continue
        if torch.Tag.nondeterministic_seeded not in tags and found.issuperset(node.all_input_nodes):
            found.add(node)
    return found


def simplify_masks(graph: fx.Graph) -> None:
    attentions = graph.find_nodes(
        op="call_function", target=aten.scaled_dot_product_attention.default
    )
    constants = _constants(graph) if attentions else set()
    values: dict[fx.Node, Any] = {}

    def value(node: fx.Node) -> Any:
        if node not in values:
            args: Any = map_arg(node.args, value)
            kwargs = map_arg(node.kwargs, value)
            on_cpu = {**kwargs, "device": "cpu"} if "device" in kwargs else kwargs
            values[node] = node.target(*args, **on_cpu)  # type: ignore[operator]
        return values[node]

    for node in attentions:
        args: Any = (*node.args, *(None, 0.0, False)[len(node.args) - 3 :])
        query, key, _, mask, dropout, causal = args
        if mask not in constants or mask.meta["val"].dtype != torch.bool or causal:
            continue
        lengths = query.meta["val"].shape[-2], key.meta["val"].shape[-2]
        try:
            visible = value(mask)
        except (RuntimeError, IndexError, RecursionError):
            continue  # the load function will meet it again, and say where
        if visible.all():
            node.args = (*node.args[:3], None, dropout, False)
        elif (visible == torch.ones(lengths, dtype=torch.bool, device="cpu").tril()).all():
            node.args = (*node.args[:3], None, dropout, True)
