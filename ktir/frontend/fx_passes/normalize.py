"""Brings an exported graph down to plain operators on tensors of known shapes."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from ktir.dialect.locations import source_of
from ktir.errors import UnsupportedError
from ktir.frontend.fx_passes import control
from ktir.frontend.importer import location_of
from ktir.frontend.tensors import NUMPY_DTYPES
from ktir.frontend.torch_private import OpOverload

aten = torch.ops.aten

_COPIES = {aten.contiguous, aten.alias, aten.detach, aten.clone, aten.lift_fresh_copy}
_CASTS = {aten.to, aten.type_as, aten._to_copy}
_DROPOUTS = {aten.dropout, aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout}
_SCOPES = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}
"""Higher-order ops that only set a mode, and the argument that holds each one's body."""


def packet_of(node: fx.Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def inline(node: fx.Node, body: fx.Graph, operands: Sequence[Any], **meta: object) -> None:
    """Replace a node by a graph, which returns its result or a sequence of its results."""
    graph = node.graph
    values = dict(zip(body.find_nodes(op="placeholder"), operands, strict=True))
    with graph.inserting_before(node):
        results: Any = graph.graph_copy(body, values)
    for inner, copied in values.items():
        if inner.op != "placeholder":
            copied.meta.update(meta)
    for user in list(node.users):
        if user.target is operator.getitem and isinstance(results, list | tuple):
            user.replace_all_uses_with(results[user.args[1]])  # type: ignore[index]
            graph.erase_node(user)
    if node.users:
        node.replace_all_uses_with(results)
    graph.erase_node(node)


def inline_scopes(module: fx.GraphModule) -> bool:
    """Flatten the regions that `torch.no_grad` and `torch.autocast` leave, unless one casts.

    It also declines `vmap`, which has to be traced again to become plain ops.
    """
    if any(
        getattr(n.target, "__name__", "") == "_vmap_increment_nesting" for n in module.graph.nodes
    ):
        return False
    scopes = [
        (node, _SCOPES[name])
        for node in module.graph.nodes
        if (name := getattr(node.target, "__name__", "")) in _SCOPES
    ]
    if any(at > 1 and node.args[2] for node, at in scopes):
        return False
    for node, at in scopes:
        attribute: Any = node.args[at]
        body = getattr(module, attribute.target)
        if not inline_scopes(body):
            return False
        inline(node, body.graph, node.args[at + 1 :])
        module.graph.erase_node(attribute)
    return True


def inline_regions(module: fx.GraphModule) -> None:
    """Flatten each `invoke_subgraph`, with a module path that lets `ktir-outline` find it again."""
    calls = module.graph.find_nodes(op="call_function", target=control.higher_order.invoke_subgraph)
    for number, node in enumerate(calls):
        attribute, _, *operands = node.args
        inline_regions(body := getattr(module, attribute.target))
        path = f"region_{number}"
        inline(
            node,
            body.graph,
            operands,
            nn_module_stack=node.meta.get("nn_module_stack") or {path: (path, None)},
        )
        if not attribute.users:
            module.graph.erase_node(attribute)
    if calls:
        module.delete_all_unused_submodules()
        module.recompile()


def views_as_reshapes(module: fx.GraphModule) -> None:
    for each in module.modules():
        if isinstance(each, fx.GraphModule):
            for node in each.graph.nodes:
                if node.target in (aten.view.default, aten._unsafe_view.default):
                    node.target = aten.reshape.default
            each.recompile()


def drop_no_ops(graph: fx.Graph) -> None:
    """Remove copies, idle casts and idle dropouts from a graph that writes to nothing."""
    for node in list(graph.nodes):
        packet = packet_of(node)
        source: Any = node.args[0] if node.args else None
        if packet in _CASTS and not isinstance(source, fx.Node):  # `vmap` casts even a number
            node.target, node.args = aten.scalar_tensor.default, (source,)
            node.kwargs = {"dtype": node.meta["val"].dtype}
        elif packet in _CASTS and node.meta["val"].dtype != source.meta["val"].dtype:
            node.target, node.kwargs = aten.to.dtype, {}
            node.args = (source, node.meta["val"].dtype)
        elif (
            packet in _COPIES
            or packet in _CASTS
            or (packet in _DROPOUTS and not (node.args[1] and node.args[2]))
        ):
            node.replace_all_uses_with(source)
            graph.erase_node(node)


def drop_unused(graph: fx.Graph) -> None:
    """Remove what no result needs, which includes the exporter's assertions."""
    for node in reversed(list(graph.nodes)):
        if not node.users and node.op not in ("placeholder", "output"):
            graph.erase_node(node)


def _leaves(value: object) -> list[object]:
    """Flattens lists and tuples. This runs for every node, and `pytree` is ten times as slow."""
    if isinstance(value, list | tuple):
        return [leaf for each in value for leaf in _leaves(each)]
    return [value]


def _objection(node: fx.Node) -> str | None:
    value = node.meta.get("val")
    if node.op == "call_function" and not isinstance(node.target, OpOverload):
        if node.target is operator.getitem:
            return None
        if node.target is control.WRITING and control.writes_an_alias(node):
            return "it writes to memory that another of its operands shares; pass a clone"
        if node.target is not control.WRITING and node.target not in control.CONTROL_FLOW:
            return "it is not an operator on tensors"
    if str(node.target).startswith(("aten.as_strided", "prims.as_strided")):
        return "it depends on how its operand lies in memory; use unfold, or other views"
    for result in _leaves(value):
        if result is None:
            continue
        if not isinstance(result, torch.Tensor):
            return "it reads a tensor's value into Python; keep the value in a tensor"
        if not all(isinstance(size, int) for size in result.shape):
            return "its shape depends on the data; use a mask and torch.where"
        if result.dtype not in NUMPY_DTYPES or result.layout != torch.strided:
            return f"it gives a tensor of {result.dtype} with layout {result.layout}"
    for constant in _leaves((*node.args, *node.kwargs.values())):
        if isinstance(constant, complex | torch.Generator) or (
            isinstance(constant, int) and not -(2**63) <= constant < 2**63
        ):
            return f"it takes the constant {constant!r}"
    return None


def refuse_inexpressible(graph: fx.Graph) -> None:
    """Name each op that neither the device nor a host function could run."""
    lines, refused = [], set[fx.Node]()
    for node in (node for each in control.graphs_in(graph) for node in each.nodes):
        if node.op in ("get_attr", "output"):
            continue
        if not refused.isdisjoint(node.all_input_nodes):
            refused.add(node)
        elif objection := _objection(node):
            refused.add(node)
            op = node.args[0] if "auto_functionalized" in str(node.target) else node.target
            name = str(op).removesuffix(".default")
            lines.append(f"  {name} at {source_of(location_of(node))}: {objection}")
    if lines:
        raise UnsupportedError("\n".join(["these ops cannot be compiled:", *dict.fromkeys(lines)]))
