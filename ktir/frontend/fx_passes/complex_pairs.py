"""Complex products as arithmetic on pairs of floats, which is how some models turn by an angle.

`view_as_real(view_as_complex(x) * polar(1, angles))` becomes four real products and two sums.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from ktir.frontend.fx_passes import normalize

aten = torch.ops.aten

_VIEWS = {"unsqueeze", "squeeze", "view", "reshape", "expand", "slice", "select", "transpose"}
_VIEWS |= {"permute", "index", "index_select", "flatten", "repeat"}

Pair = tuple[Tensor, Tensor]


def split_complex(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.view_as_real.default):
        source: Any = node.args[0]
        if normalize.packet_of(source) is aten.mul:
            _split(node, source)


def _split(node: fx.Node, source: fx.Node) -> None:
    leaves = list(dict.fromkeys(_leaves(source)))

    def whole(*tensors: Tensor) -> Tensor:
        return torch.stack(_pair(source, dict(zip(leaves, tensors, strict=True)).__getitem__), -1)

    values = (leaf.meta["val"] for leaf in leaves)
    examples = [torch.empty(x.shape, dtype=x.dtype, device="meta") for x in values]
    place = {name: source.meta.get(name) for name in ("stack_trace", "nn_module_stack")}
    normalize.inline(node, make_fx(whole, tracing_mode="fake")(*examples).graph, leaves, **place)


def _is_followed(node: fx.Node) -> bool:
    name = getattr(normalize.packet_of(node), "__name__", "")
    known = name in (*_VIEWS, "mul", "polar", "complex", "view_as_complex", "conj", "_conj")
    is_plain = not any(isinstance(arg, complex | torch.dtype) for arg in node.args)
    return known and is_plain and node.meta["val"].is_complex()


def _leaves(node: fx.Node) -> list[fx.Node]:
    if not _is_followed(node):
        return [node]
    return [leaf for operand in node.all_input_nodes for leaf in _leaves(operand)]


def _pair(node: fx.Node, leaf: Callable[[fx.Node], Tensor]) -> Pair:
    """The real and the imaginary part of a complex node."""
    if not _is_followed(node):  # such as a table in a buffer, which the host splits once
        return _halves(torch.view_as_real(leaf(node)))

    def value(operand: fx.Node) -> Pair | Tensor:
        return _pair(operand, leaf) if operand.meta["val"].is_complex() else leaf(operand)

    op: Any = node.target
    operands: Any = fx.map_arg(node.args, value)
    first, *rest = operands
    match normalize.packet_of(node).__name__, first, rest:
        case "view_as_complex", _, _:
            return _halves(first)
        case "complex", _, [imaginary]:
            return _halves(torch.stack(torch.broadcast_tensors(first, imaginary), -1))
        case "polar", _, [angle]:
            return first * angle.cos(), first * angle.sin()
        case "mul", (a, b), [(c, d)]:
            return a * c - b * d, a * d + b * c
        case ("mul", (a, b), [real]) | ("mul", real, [(a, b)]):
            return a * real, b * real
        case "conj" | "_conj", (a, b), _:
            return a, -b
    return op(first[0], *rest, **node.kwargs), op(first[1], *rest, **node.kwargs)


def _halves(pairs: Tensor) -> Pair:
    return pairs[..., 0], pairs[..., 1]
