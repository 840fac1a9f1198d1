"""The collectives in a graph of a model that the user has divided with DTensor, as ktir's own."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import fx
from torch.fx.node import Argument

from ktir.errors import UnsupportedError
from ktir.frontend import operators as operators  # which defines ktir's collectives
from ktir.frontend.torch_private import resolve_process_group

aten, own = torch.ops.aten, torch.ops.ktir

ALREADY_DIVIDED = {"*": "replicate"}
"""The `tp_plan` of such a graph."""


def adopt_collectives(module: fx.GraphModule) -> int:
    """Gives the number of cards that they join, which is 1 if there are none."""
    graph, cards = module.graph, 1
    for node in list(graph.nodes):
        namespace, _, name = str(node.target).removesuffix(".default").partition(".")
        if namespace != "_c10d_functional":
            continue
        result: Any = node.args[0]
        if name != "wait_tensor":
            cards = _require_everyone(node.args[-1])
            with graph.inserting_before(node):
                result = _replacement(graph, name, node.args, cards)
        node.replace_all_uses_with(result)
        graph.erase_node(node)
    module.recompile()
    return cards


def _require_everyone(group: Any) -> int:
    if (size := resolve_process_group(group).size()) != dist.get_world_size():
        raise UnsupportedError(f"a collective joins {size} of the ranks, but must join them all")
    return int(size)


def _replacement(graph: fx.Graph, name: str, args: Sequence[Argument], cards: int) -> Argument:
    if cards == 1:
        return args[0]
    if name == "all_gather_into_tensor":
        every = graph.call_function(own.all_gather.default, (args[0], cards))
        return graph.call_function(aten.flatten.using_ints, (every, 0, 1))
    if name not in ("all_reduce", "reduce_scatter_tensor") or args[1] not in ("sum", "avg"):
        raise UnsupportedError(f"the cards can only sum and gather, not do {name} {args[1]}")
    total = graph.call_function(own.all_reduce.default, (args[0],))
    if args[1] == "avg":
        total = graph.call_function(aten.div.Tensor, (total, cards))
    if name == "all_reduce":
        return total
    parts = graph.call_function(aten.unflatten.int, (total, 0, [cards, -1]))
    return graph.call_function(aten.select.int, (parts, 0, dist.get_rank()))
