"""Expands each op that has no rule by PyTorch's own decompositions, one node at a time."""

import operator
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, cast

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg

from ktir.frontend.fx_passes import control, normalize
from ktir.frontend.torch_private import FakeTensorMode, OpOverload, decomposition_table
from ktir.passes.torch_to_ktir.table import op_named

_LINEAR_INTERPOLATIONS = {
    getattr(torch.ops.aten, f"upsample_{name}").vec
    for name in ("linear1d", "bilinear2d", "trilinear3d")
}


def _has_rule(op: object) -> bool:
    return op is operator.getitem or op_named(str(op)).lower is not None


@cache
def _table() -> dict[Any, Callable[..., object]]:
    return {op: expand for op, expand in decomposition_table.items() if not _has_rule(op)}


def _floats(node: fx.Node) -> bool:
    value = node.meta.get("val")
    values = value if isinstance(value, list | tuple) else [value]
    return any(isinstance(x, torch.Tensor) and x.is_floating_point() for x in values)


def _lacking(graph: fx.Graph, varying: set[fx.Node], data: set[fx.Node]) -> list[fx.Node]:
    """The ops that the device would have to run, but has no rule for.

    Grows the sets of nodes that depend on an input, and of those that the device makes.
    """
    found = []
    for node in graph.nodes:
        operands = node.all_input_nodes
        if node.op == "call_function" and not varying.isdisjoint(operands):
            varying.add(node)
            if _floats(node) or not data.isdisjoint(operands):
                data.add(node)
                if isinstance(node.target, OpOverload) and not _has_rule(node.target):
                    found.append(node)
    return found


def _trace(node: fx.Node) -> fx.Graph | None:
    operands, target = node.all_input_nodes, node.target
    assert isinstance(target, OpOverload)

    def call(*tensors: torch.Tensor) -> object:
        args, kwargs = map_arg((node.args, node.kwargs), lambda x: tensors[operands.index(x)])
        return target(*args, **kwargs)

    # A decomposition may refuse its arguments in any way, and then the op stays whole.
    # With oneDNN on, recurrent layers would become its opaque kernels.
    with suppress(Exception), torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        with FakeTensorMode():
            examples = [
                torch.empty(x.meta["val"].shape, dtype=x.meta["val"].dtype, device="cpu")
                for x in operands
            ]
        traced = make_fx(call, _table(), tracing_mode="fake")(*examples)
        if any(
            getattr(getattr(n.target, "_schema", None), "is_mutable", 0) for n in traced.graph.nodes
        ):
            pure = torch.func.functionalize(traced)
            traced = make_fx(pure, _table(), tracing_mode="fake")(*examples)
        graph: fx.Graph = traced.graph
        _inline_scalars(traced)
        normalize.drop_no_ops(graph)
        normalize.drop_unused(graph)
        normalize.refuse_inexpressible(graph)
        if not graph.find_nodes(op="get_attr", sort=False):
            return graph
    return None


def _inline_scalars(module: fx.GraphModule) -> None:
    for node in module.graph.find_nodes(op="get_attr"):
        constant = getattr(module, node.target)
        if constant.ndim == 0:
            with module.graph.inserting_before(node):
                scalar = module.graph.call_function(
                    torch.ops.aten.scalar_tensor.default,
                    (constant.item(),),
                    {"dtype": constant.dtype},
                )
            scalar.meta["val"] = constant
            node.replace_all_uses_with(scalar)


def _spare_unchanged_dims(graph: fx.Graph) -> None:
    """Eager PyTorch copies a dim whose size a factor keeps, which its decompositions resample."""
    for node in graph.nodes:
        if node.target in _LINEAR_INTERPOLATIONS and node.args[3]:
            source, size, corners, factors = cast(tuple[Any, ...], node.args)
            dims = zip(
                factors, source.meta["val"].shape[2:], node.meta["val"].shape[2:], strict=True
            )
            node.args = (source, size, corners, [1.0 if a == b else by for by, a, b in dims])


def decompose(graph: fx.Graph, inputs: set[fx.Node]) -> None:
    """An op stays whole unless all of it reaches the device, so that a graph break names it."""
    _spare_unchanged_dims(graph)
    for scan in graph.find_nodes(op="call_function", target=control.higher_order.scan):
        (step,) = control.bodies_of(scan)
        decompose(step, set(step.find_nodes(op="placeholder")))
    varying, data = set(inputs), set(filter(_floats, inputs))
    expansions: dict[str, fx.Graph | None] = {}
    # Every choice is made before the graph changes, while the sets still describe it.
    chosen = []
    for node in _lacking(graph, varying, data):
        operands = node.all_input_nodes
        facts = {
            x: (n, x.meta["val"].shape, x.meta["val"].dtype, x in varying, x in data)
            for n, x in enumerate(operands)
        }
        key = repr((node.target, map_arg((node.args, node.kwargs), facts.__getitem__)))
        if key not in expansions:
            body = _trace(node)
            if body is not None:
                pairs = list(zip(body.find_nodes(op="placeholder"), operands, strict=True))
                inner = [{new for new, old in pairs if old in known} for known in (varying, data)]
                body = None if _lacking(body, *inner) else body
            expansions[key] = body
        if (body := expansions[key]) is not None:
            chosen.append((node, body, operands))
    # Last first, so that no operand has been replaced yet.
    for node, body, operands in reversed(chosen):
        place = {name: node.meta.get(name) for name in ("stack_trace", "nn_module_stack")}
        normalize.inline(node, body, operands, **place)
