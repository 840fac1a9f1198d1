"""Random ops that need only a shape, freed from the tensor that gave it."""

from typing import Any

import torch
from torch import fx

aten = torch.ops.aten


def draw_ahead(graph: fx.Graph) -> None:
    """Dropout draws into `empty_like(x)`, which would make the host wait for `x`."""
    for node in list(graph.nodes):
        if node.target in (aten.rand_like.default, aten.randn_like.default):
            _draw_from_zeros(node, node.target)
        elif node.target is aten.bernoulli_.float and _is_blank(blank := node.args[0]):
            _draw_from_zeros(node, aten.bernoulli.p, (*node.args, 0.5)[1])
            graph.erase_node(blank)


def _is_blank(node: fx.Node) -> bool:
    is_drawn_once = len(node.users) == 1 and not any(user.kwargs for user in node.users)
    return node.target in (aten.empty_like.default, aten.new_empty.default) and is_drawn_once


def _draw_from_zeros(node: fx.Node, draw: Any, *args: Any) -> None:
    """PyTorch fills a tensor in the order of its memory, so this does too."""
    graph, value = node.graph, node.meta["val"]
    order, options = value.dim_order(), {"dtype": value.dtype, "device": value.device}
    with graph.inserting_before(node):
        zeros = graph.call_function(aten.zeros.default, ([value.shape[d] for d in order],), options)
        drawn = graph.call_function(draw, (zeros, *args))
    dims = [order.index(dim) for dim in range(value.ndim)]
    node.target, node.args, node.kwargs = aten.permute.default, (drawn, dims), {}
