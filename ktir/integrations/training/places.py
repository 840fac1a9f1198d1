"""Where in the model each op of a step comes from, in the backward pass as in the forward one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from ktir.dialect.locations import BACKWARD, is_backward
from ktir.frontend.capture.lines import Lines
from ktir.frontend.torch_private import latest_autograd_number, running_autograd_number
from ktir.frontend.varying.template import PLACE

aten = torch.ops.aten


class Places:
    """Gives the nodes that the present tracer makes their lines and their module.

    An op of the backward pass has the lines of the op that it differentiates. If that one is in
    `layers.0.up`, it is in `layers.0.up.backward`, so no option takes it for the layer's product.
    """

    def __init__(self, lines: Lines) -> None:
        self._lines, self._forward = lines, dict[int, dict[str, Any]]()
        self._recomputations = 0
        tracer: Any = getattr(get_proxy_mode(), "tracer", None)
        self.graph: fx.Graph = tracer.graph
        create_node = tracer.create_node

        def create_located_node(*args: object, **kwargs: object) -> fx.Node:
            node: fx.Node = create_node(*args, **kwargs)
            node.meta.update(self._here())
            return node

        tracer.create_node = create_located_node

    @contextmanager
    def recomputing(self) -> Iterator[None]:
        """Within it, ops are those of the forward pass, although the backward pass runs."""
        self._recomputations += 1
        try:
            yield
        finally:
            self._recomputations -= 1

    def _here(self) -> dict[str, Any]:
        if (number := running_autograd_number()) is None or self._recomputations:
            self._forward.setdefault(latest_autograd_number(), place := self._lines.here())
            return place
        origin = self._forward.get(number, {})
        modules: dict[str, object] = origin.get("nn_module_stack") or {}
        path = ".".join(filter(None, [*modules, BACKWARD]))
        return {"stack_trace": origin.get("stack_trace"), "nn_module_stack": {path: (path, "")}}


def take_views_again(graph: fx.Graph) -> None:
    """The backward pass takes its own views of what the forward pass has saved.

    Otherwise a layer would have to hand on a copy of each, such as of its transposed weights.
    """

    def again(source: fx.Node, reader: fx.Node) -> fx.Node:
        if _is_backward(source) or not _is_view(source):
            return source
        with graph.inserting_before(reader):
            view = graph.node_copy(source)
        view.meta |= {name: reader.meta.get(name) for name in PLACE}
        view.update_arg(0, again(source.all_input_nodes[0], view))
        return view

    for node in list(filter(_is_backward, graph.nodes)):
        for source in node.all_input_nodes:
            node.replace_input_with(source, again(source, node))


def _is_backward(node: fx.Node) -> bool:
    return any(map(is_backward, node.meta.get("nn_module_stack") or ()))


def _is_view(node: fx.Node) -> bool:
    is_alias = getattr(node.target, "is_view", False) or node.target is aten._unsafe_view.default
    return is_alias and isinstance(node.meta.get("val"), torch.Tensor)
