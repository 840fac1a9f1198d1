"""Results that would have a gradient in PyTorch, through which `backward` must not pass in silence.

A program computes no gradients. If its result were a plain tensor, `(h + program(h)).backward()`
would leave out one path and give a wrong answer. So such a result has a `grad_fn` that raises.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, NoReturn, TypeGuard

import torch
from torch import Tensor, fx
from torch.autograd.function import FunctionCtx

from ktir.errors import UnsupportedError
from ktir.frontend.fx_passes.functional import storages
from ktir.frontend.fx_passes.normalize import packet_of
from ktir.support.changes import Changes

aten = torch.ops.aten

_CUTS = {aten.zeros_like, aten.ones_like, aten.empty_like, aten.full_like}
_CUTS |= {aten.new_zeros, aten.new_ones, aten.new_empty, aten.new_full}
_LIKE_ANOTHER = {aten.type_as, aten.view_as, aten.expand_as, aten.reshape_as}
"""Ops that read the values of their first operand alone."""


class Dependence(NamedTuple):
    """Which of the tensors that exist before a call each of its values has a gradient for.

    The numbers in `outputs`, `writes` and `state_writes` are bit sets over the `sources`. So an
    output of 0b101 depends on the first source and the third.
    """

    sources: list[tuple[str, int]]
    """Each is an "argument" or a tensor of the model's "state", with its number."""
    outputs: list[int]
    writes: dict[int, int]
    """For each argument that the call writes to, the sources on which its new value depends."""
    state_writes: dict[int, int]
    """For each tensor of the model that the call writes to, the sources of its new value."""


class KeepsStateOnCard:
    """A module of ours whose buffers no user reads, so that they need no `grad_fn`."""


def _differentiated(node: fx.Node) -> list[fx.Node]:
    """Lists the operands to which an op passes a gradient. Only the tape records `no_grad`."""
    packet, value = packet_of(node), node.meta.get("val")
    if node.meta.get("in_custom_function"):  # whose `backward` may give anything a gradient
        return node.all_input_nodes
    is_whole = isinstance(value, Tensor) and not (value.is_floating_point() or value.is_complex())
    if is_whole or packet in _CUTS or node.meta.get("cuts_gradient", packet is aten.detach):
        return []
    is_later = node.target is operator.getitem and node.args[1]
    if is_later and "batch_norm" in str(packet_of(node.all_input_nodes[0])):
        return []  # its statistics
    return node.all_input_nodes[: 1 if packet in _LIKE_ANOTHER else None]


def requires_grad(node: fx.Node, original: Callable[[Tensor], Tensor]) -> bool:
    """Tells whether a traced tensor would require a gradient in eager PyTorch.

    `original` gives the model's own tensor for the stand-in that the trace has.
    """
    if node.op != "placeholder" and "cuts_gradient" not in node.meta:
        return False  # the call is under `no_grad`
    found = [node]
    for each in found:  # which grows meanwhile
        found += [operand for operand in _differentiated(each) if operand not in found]
    return any(original(x.meta["val"]).requires_grad for x in found if x.op == "placeholder")


def differentiable_in(graph: fx.Graph, sources: Sequence[fx.Node]) -> list[int]:
    """Returns for each result of a graph the bit set of the sources that its gradient reaches."""
    reached = {node: 1 << n for n, node in enumerate(sources)}
    for node in graph.nodes:
        for operand in _differentiated(node):
            reached[node] = reached.get(node, 0) | reached.get(operand, 0)
    results: Sequence[fx.Node] = graph.output_node().args[0]  # type: ignore[assignment]
    return [reached.get(node, 0) for node in results]


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, values: Sequence[Tensor] | None, *sources: Tensor) -> object:
        """Returns aliases of the values. With no values, it marks the first source as written."""
        if values is None:
            ctx.mark_dirty(sources[0])
            return sources[0]
        # Autograd would not see a write to a source through an alias, but refuses one to a view.
        shared = storages(sources)
        return tuple(x.view_as(x) if storages(x) & shared else x.detach() for x in values)

    @staticmethod
    def backward(ctx: FunctionCtx, *gradients: Tensor) -> NoReturn:
        raise UnsupportedError(
            "a ktir program gives no gradients; call it under torch.no_grad() if none are wanted, "
            "or else use torch.compile(model, backend='ktir') or ktir.compile_training"
        )


_without_gradient: Callable[..., Sequence[Tensor]] = _NoGradient.apply


def _has_floats(x: object) -> TypeGuard[Tensor]:
    return isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex())


def refusing_backward(
    outputs: Sequence[object],
    given: Mapping[int, object],
    state: Sequence[object],
    dependence: Dependence | None,
    changes: Changes | None = None,
) -> list[object]:
    """Returns a call's outputs, with a `grad_fn` that raises wherever PyTorch would have one.

    The tensors that the call writes to get such a `grad_fn` too. A program that was saved has no
    `dependence`, so each of its outputs is taken to depend on every argument.
    """
    if dependence is None:
        dependence = Dependence([("argument", n) for n in given], [-1] * len(outputs), {}, {})
    found = (given[n] if kind == "argument" else state[n] for kind, n in dependence.sources)
    sources = {1 << n: x for n, x in enumerate(found) if isinstance(x, Tensor) and x.requires_grad}
    if not sources or not torch.is_grad_enabled():
        return list(outputs)
    wanted = sum(sources)
    for number, bits in dependence.writes.items():
        x = given[number]
        if (
            isinstance(x, Tensor)
            and (bits & wanted or x.requires_grad)
            and not (x.requires_grad and x.is_leaf)
        ):
            _without_gradient(None, x, *sources.values())

    def mark(number: int) -> None:
        """Gives a tensor of the state its `grad_fn`, looking it up only after the call's writes."""
        x = state[number]
        if _has_floats(x) and not (x.requires_grad or x.is_inference()):
            _without_gradient(None, x, *sources.values())

    for number, bits in dependence.state_writes.items():
        if bits & wanted and changes is not None:
            changes.add(mark, number)
    arguments = set(map(id, given.values()))
    values = {
        id(x): x
        for x, bits in zip(outputs, dependence.outputs, strict=True)
        if bits & wanted and id(x) not in arguments and _has_floats(x)
    }
    anew = _without_gradient([*values.values()], *sources.values()) if values else ()
    replaced = dict(zip(values, anew, strict=True))
    return [replaced.get(id(x), x) for x in outputs]
