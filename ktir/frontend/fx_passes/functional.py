"""Turns an exported graph's writes into values, without the cost of tracing it again.

`x[0].add_(1)` becomes `select_scatter(x, x[0] + 1)`, and a view of `x` that is read afterwards is
taken again from that.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from ktir.frontend.fx_passes.normalize import packet_of
from ktir.frontend.torch_private import (
    DisableTorchFunction,
    OpOverload,
    functorch,
    schema_of,
    storage_id,
)
from ktir.support.memo import memoized

aten = torch.ops.aten

_RENAMED = {
    aten.__iand__.Tensor: aten.bitwise_and.Tensor,
    aten.__ior__.Tensor: aten.bitwise_or.Tensor,
    aten.__ixor__.Tensor: aten.bitwise_xor.Tensor,
}
_TRACKING = {aten.batch_norm.default, aten.instance_norm.default, aten.native_batch_norm.default}
"""Ops that update running statistics, although their schemas do not say so."""

_RESHAPES = "view reshape flatten unflatten squeeze unsqueeze view_as alias detach contiguous to"

_MAY_COPY = (aten.reshape, aten.reshape_as, aten.flatten, aten.ravel)
"""Ops that give a contiguous copy where the strides allow no view."""

_INVERSES: dict[object, Callable[..., tuple[Any, ...]]] = {
    aten.select: lambda old, new, *args: (aten.select_scatter, old, new, *args),
    aten.slice: lambda old, new, *args: (aten.slice_scatter, old, new, *args),
    aten.t: lambda old, new: (aten.t, new),
    aten.transpose: lambda old, new, *dims: (aten.swapaxes, new, *dims),
    aten.permute: lambda old, new, dims: (aten.permute, new, _undone(dims)),
    **dict.fromkeys(
        (getattr(aten, name) for name in _RESHAPES.split()),
        lambda old, new, *_: (aten.reshape, new, list(old.meta["val"].shape)),
    ),
}
"""For each view, the call that gives its operand's new value from the old one and the view's."""


def _undone(dims: list[int]) -> list[int]:
    return sorted(range(len(dims)), key=lambda n: dims[n] % len(dims))


def parameters_of(op: OpOverload) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in schema_of(op).arguments]


@memoized
def out_of_place(op: OpOverload) -> OpOverload | None:
    """The op that returns what this one writes to its first argument."""
    if op in _RENAMED:
        return _RENAMED[op]
    name = schema_of(op).name.partition("::")[2]
    packet = getattr(aten, name[:-1], None) if name.endswith("_") else None
    if packet is None or op.namespace != "aten" or torch.Tag.inplace_view in op.tags:
        return None
    overloads = (getattr(packet, overload) for overload in packet.overloads())
    return next((other for other in overloads if parameters_of(other) == parameters_of(op)), None)


def _writes(node: fx.Node) -> bool:
    if node.target in _TRACKING:
        return bool(node.args[5]) and node.args[3] is not None
    return isinstance(node.target, OpOverload) and schema_of(node.target).is_mutable


def written_by(node: fx.Node) -> list[fx.Node]:
    """The operands that an op's schema says it changes."""
    if not isinstance(node.target, OpOverload) or not schema_of(node.target).is_mutable:
        return []
    operands: list[fx.Node] = []
    for n, parameter in enumerate(schema_of(node.target).arguments):
        if parameter.alias_info and parameter.alias_info.is_write:
            given = node.args[n] if n < len(node.args) else node.kwargs.get(parameter.name)
            fx.map_arg(given, operands.append)
    return operands


def views_of(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """What each view is a view of, if anything is written. A write gives a view of its target."""
    parents: dict[fx.Node, fx.Node] = {}
    writes = {node for node in graph.nodes if _writes(node)}
    for node in graph.nodes if writes else ():
        if _is_view(node, parents) or (node in writes and node.all_input_nodes):
            source = (written_by(node) or node.all_input_nodes)[0]
            parents[node] = parents.get(source, source) if source in writes else source
    return parents


def view_chain(node: fx.Node, parents: dict[fx.Node, fx.Node]) -> list[fx.Node]:
    """A node, what it is a view of, and so on to the tensor that owns the memory."""
    chain = [node]
    while chain[-1] in parents:
        chain.append(parents[chain[-1]])
    return chain


def _is_view(node: fx.Node, parents: dict[fx.Node, fx.Node]) -> bool:
    """Whether a node's result shares the memory of its first operand."""
    source = node.args[0] if node.args else None
    if node.target is operator.getitem:
        return source in parents
    if not isinstance(node.target, OpOverload) or not isinstance(source, fx.Node):
        return False
    old, new, returns = source.meta.get("val"), node.meta.get("val"), schema_of(node.target).returns
    if not isinstance(old, torch.Tensor) or not isinstance(new, torch.Tensor):
        return bool(returns and returns[0].alias_info)
    if storages(new) == storages(old):
        return True
    if not returns[0].alias_info or view_chain(source, parents)[-1].op != "placeholder":
        return False
    # The stand-in for a constant shares no storage with its views, so go by the op.
    if packet_of(node) in (aten.to, aten.contiguous):
        copies = node.kwargs.get("copy") or any(arg is True for arg in node.args)
        return (old.dtype, old.stride()) == (new.dtype, new.stride()) and not copies
    return packet_of(node) not in _MAY_COPY or old.is_contiguous() or not new.is_contiguous()


def storages(value: object) -> set[int]:
    """Returns the storages of a tensor, of a node's results, or of a list of either."""
    if isinstance(value, list | tuple):
        return {storage for each in value for storage in storages(each)}
    if isinstance(value, fx.Node):
        return storages(value.meta.get("val"))
    with DisableTorchFunction():  # a tracer would take this for the model's doing
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            return set()
        return set() if functorch.is_functorch_wrapped_tensor(value) else {storage_id(value)}


def _has_inverse(view: fx.Node) -> bool:
    return packet_of(view) in _INVERSES and view.target is not aten.view.dtype


class _Rewriter:
    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.parents = views_of(graph)
        self.writes = {node for node in graph.nodes if _writes(node)}
        self.latest: dict[fx.Node, fx.Node] = {}
        """The present value of each tensor that has been written to."""
        self._views: dict[fx.Node, tuple[fx.Node, fx.Node]] = {}
        """For each view, the value that it was last taken from, and what that gave."""

    def views_under(self, node: fx.Node) -> Iterator[fx.Node]:
        while node in self.parents:
            if node not in self.writes:
                yield node
            node = self.parents[node]

    def read(self, node: fx.Node) -> fx.Node:
        node = self.parents[node] if node in self.writes else node
        if node not in self.parents:
            return self.latest.get(node, node)
        source = self.read(self.parents[node])
        if self._views[node][0] is not source:
            again = self.graph.node_copy(node)
            again.update_arg(0, source)
            self._views[node] = source, again
        return self._views[node][1]

    def write(self, node: fx.Node) -> None:
        value = node
        for view in self.views_under(node):
            old = self.read(self.parents[view])
            packet, *args = _INVERSES[packet_of(view)](old, value, *view.args[1:])
            whole = self.graph.call_function(packet.default, tuple(args))
            whole.meta = node.meta | {"val": old.meta["val"]}
            self._views[view], value = (whole, value), whole
        self.latest[view_chain(node, self.parents)[-1]] = value

    def run(self) -> None:
        for node in list(self.graph.nodes):
            with self.graph.inserting_before(node):
                node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), self.read)
            if node in self.writes:
                node.target = out_of_place(node.target)
                with self.graph.inserting_before(node.next):
                    self.write(node)
            elif node in self.parents:
                self._views[node] = node.all_input_nodes[0], node


def remove_writes(graph: fx.Graph) -> dict[fx.Node, fx.Node] | None:
    """Make each write out of place, and give the last value of each placeholder that is written.

    If some write or view is of a kind not known here, this leaves them all and gives None.
    """
    for node in graph.find_nodes(op="call_function", target=aten.detach_.default):
        node.replace_all_uses_with(node.all_input_nodes[0])  # it changes no values
        graph.erase_node(node)
    rewriter = _Rewriter(graph)
    for node in rewriter.writes:
        inverts = all(map(_has_inverse, rewriter.views_under(node)))
        if not inverts or out_of_place(node.target) is None or written_by(node) != [node.args[0]]:
            return None
    if rewriter.writes:
        rewriter.run()
    return {node: value for node, value in rewriter.latest.items() if node.op == "placeholder"}
