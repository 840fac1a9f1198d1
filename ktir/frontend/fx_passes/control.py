"""PyTorch's higher-order ops: control flow, whose bodies are graphs, and custom ops that write."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx
from torch.fx.node import Argument

from ktir.errors import UnsupportedError
from ktir.frontend.torch_private import (
    FakeTensor,
    export_config,
    inductor_config,
    pytree,
    schema_of,
    storage_id,
)

higher_order = torch.ops.higher_order

CONTROL_FLOW = {higher_order.cond, higher_order.while_loop, higher_order.scan}
"""The last argument of each lists what its bodies close over, and they take those last."""

WRITING = higher_order.auto_functionalized
"""The operator that calls a custom op on copies, and gives the op's results and then the copies."""


@contextmanager
def writing_by_value() -> Iterator[None]:
    """Have PyTorch use `WRITING`, whose successor states each view by its strides."""
    exporting: Any = export_config
    compiling: Any = inductor_config
    with (
        exporting.patch(enable_auto_functionalized_v2_for_export=False),
        compiling.patch(enable_auto_functionalized_v2=False),
    ):
        yield


def _attribute(node: fx.Node) -> Any:
    return getattr(node.graph.owning_module, str(node.target))


def bodies_of(node: fx.Node) -> list[fx.Graph]:
    if node.target not in CONTROL_FLOW:
        return []
    return [_attribute(x).graph for x in node.args if isinstance(x, fx.Node) and x.op == "get_attr"]


def operands_of(node: fx.Node) -> list[Argument]:
    """The arguments of a control-flow op, without its bodies."""
    return [x for x in node.args if not isinstance(x, fx.Node) or x.op != "get_attr"]


def graphs_in(graph: fx.Graph) -> Iterator[fx.Graph]:
    """A graph, and then the bodies inside it at any depth."""
    yield graph
    for node in graph.nodes:
        for body in bodies_of(node):
            yield from graphs_in(body)


def lift_constants(graph: fx.Graph) -> dict[fx.Node, torch.Tensor]:
    """Leave bodies with tensors as their only arguments, and with no tensors of their own.

    Those that they had become new placeholders of this graph, which are given with their values.
    """
    lifted = {}
    for node in [node for node in graph.nodes if node.target in CONTROL_FLOW]:
        bodies, given = bodies_of(node), list[Any](node.args[-1])
        for position in range(-len(given), 0):
            if not isinstance(given[position], fx.Node):
                for body in bodies:
                    _bake(body.find_nodes(op="placeholder")[position], given[position])
        given = [x for x in given if isinstance(x, fx.Node)]
        for body in bodies:
            inner = lift_constants(body)
            for constant in body.find_nodes(op="get_attr"):
                if isinstance(value := _attribute(constant), torch.Tensor):
                    if isinstance(value, FakeTensor):
                        raise UnsupportedError(
                            "torch.compile loses the values of a tensor that is made inside "
                            f"{node.target}; make it outside, and pass it in"
                        )
                    constant.replace_all_uses_with(new := _placeholder(body, value))
                    body.erase_node(constant)
                    inner[new] = value
            for value in inner.values():
                for other in bodies:
                    if other is not body:
                        _placeholder(other, value)
                given.append(_placeholder(graph, value))
                lifted[given[-1]] = value
        node.update_arg(len(node.args) - 1, tuple(given))
    return lifted


def _bake(placeholder: fx.Node, value: Argument) -> None:
    for user in list(placeholder.users):
        call = user.args, user.kwargs
        user.args, user.kwargs = fx.map_arg(call, lambda x: value if x is placeholder else x)
    placeholder.graph.erase_node(placeholder)


def _placeholder(graph: fx.Graph, value: torch.Tensor) -> fx.Node:
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        node = graph.placeholder("constant")
    node.meta["val"] = value
    return node


def writes_an_alias(node: fx.Node) -> bool:
    """Whether a custom op writes elements that another of its operands holds too."""
    op: Any = node.args[0]
    tensors = [
        (bool(parameter.alias_info and parameter.alias_info.is_write), x.meta["val"])
        for parameter in schema_of(op).arguments
        for x in pytree.tree_leaves(node.kwargs.get(parameter.name))
        if isinstance(x, fx.Node)
    ]
    return any(
        is_written and n != m and _overlap(a, b)
        for n, (is_written, a) in enumerate(tensors)
        for m, (_, b) in enumerate(tensors)
    )


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    if storage_id(a) != storage_id(b):
        return False
    marks = torch.zeros(a.untyped_storage().nbytes(), dtype=torch.bool, device="cpu")

    def bytes_of(x: torch.Tensor) -> torch.Tensor:
        strides = [stride * x.itemsize for stride in x.stride()]
        start = x.storage_offset() * x.itemsize
        return marks.as_strided([*x.shape, x.itemsize], [*strides, 1], start)

    bytes_of(a).fill_(True)
    return bool(bytes_of(b).any())
