"""Turns an exported graph's writes into values, without the cost of tracing it again."""

import operator
from collections import defaultdict
from functools import cache
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload

aten = torch.ops.aten

_RENAMED = {
    aten.__iand__.Tensor: aten.bitwise_and.Tensor,
    aten.__ior__.Tensor: aten.bitwise_or.Tensor,
    aten.__ixor__.Tensor: aten.bitwise_xor.Tensor,
}
_TRACKING = {aten.batch_norm.default, aten.instance_norm.default, aten.native_batch_norm.default}
"""These update running statistics, although their schemas do not say so."""


def _parameters(op: OpOverload) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in op._schema.arguments]


@cache
def _out_of_place(op: OpOverload) -> OpOverload | None:
    """The op that returns what this one writes to its first argument."""
    if op in _RENAMED:
        return _RENAMED[op]
    name = op._schema.name.partition("::")[2]
    packet = getattr(aten, name[:-1], None) if name.endswith("_") else None
    if packet is None or op.namespace != "aten" or torch.Tag.inplace_view in op.tags:
        return None
    overloads = (getattr(packet, overload) for overload in packet.overloads())
    return next((other for other in overloads if _parameters(other) == _parameters(op)), None)


def _writes(node: fx.Node) -> bool:
    if node.target in _TRACKING:
        return bool(node.args[5]) and node.args[3] is not None
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def _aliased(node: fx.Node) -> Any:
    """The operand whose memory a node's result may share."""
    if node.target is operator.getitem:
        return node.args[0]
    if isinstance(node.target, OpOverload) and node.args and isinstance(node.args[0], fx.Node):
        returns = node.target._schema.returns
        if (
            returns and returns[0].alias_info
        ) or torch.Tag.maybe_aliasing_or_mutating in node.target.tags:
            return node.args[0]
    return None


def remove_writes(graph: fx.Graph) -> dict[fx.Node, fx.Node] | None:
    """Make each write out of place, and give the last value of each placeholder that is written.

    If a write could be seen through another view, this leaves all of them and gives None.
    """
    for node in graph.find_nodes(op="call_function", target=aten.detach_.default):
        node.replace_all_uses_with(node.all_input_nodes[0])  # it changes no values
        graph.erase_node(node)
    nodes = list(graph.nodes)
    if not any(map(_writes, nodes)):
        return {}
    position = {node: n for n, node in enumerate(nodes)}
    roots: dict[fx.Node, fx.Node] = {}
    aliases: dict[fx.Node, list[fx.Node]] = defaultdict(list)
    latest: dict[fx.Node, fx.Node] = {}
    renames: dict[fx.Node, OpOverload] = {}
    for node in nodes:
        root = roots[node] = roots.get(_aliased(node), node)
        if _writes(node):
            target, pure = node.args[0], _out_of_place(node.target)
            if pure is None or root is node or not isinstance(target, fx.Node):
                return None
            readers = (user for alias in aliases.pop(root) for user in alias.users)
            if any(position[user] > position[node] for user in readers):
                return None
            if root.op == "placeholder":
                if target is not latest.get(root, root):
                    return None
                latest[root] = node
            renames[node] = pure
        aliases[root].append(node)
    for node, pure in renames.items():
        node.target = pure
    return latest
