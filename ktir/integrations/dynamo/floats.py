"""Python's floats, which Dynamo passes to a graph as float64 tensors once they vary.

Python's arithmetic on them is in the graph too, and the device has no float64. So that is taken out
again, and the program gets each result as an input, in the dtype in which the model's op reads it.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, fx

from ktir.frontend.torch_private import wrapped_numbers

Compiled = Callable[..., Sequence[Tensor]]

aten = torch.ops.aten

_CAST = torch.ops.prims.convert_element_type.default
_COMPARISONS = {aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge}


class Floats:
    """Knows which inputs were floats in the code that Dynamo captured."""

    def __init__(self, captured: fx.Graph) -> None:
        self._numbers = wrapped_numbers(captured)
        inputs = enumerate(captured.find_nodes(op="placeholder"))
        others = {*captured.nodes} - {node for n, node in inputs if n in self._numbers}
        values = (node.meta.get("example_value") for node in others)
        self._has_float64 = any(isinstance(x, Tensor) and x.dtype == torch.float64 for x in values)

    def positions(self, graph: fx.Graph, forward: bool) -> list[int]:
        """Finds the float inputs. A backward graph's are told by a dtype that the model lacks."""

        def is_number(node: fx.Node) -> bool:
            if forward:
                return getattr(node.meta.get("desc"), "idx", -1) in self._numbers
            return bool(self._numbers) and not self._has_float64

        inputs = enumerate(graph.find_nodes(op="placeholder"))
        return [position for position, node in inputs if _is_float(node) and is_number(node)]


def with_floats_outside(
    module: fx.GraphModule, floats: Sequence[int], compile: Callable[[fx.GraphModule], Compiled]
) -> Compiled:
    """Compiles what is left of a graph whose inputs at these positions are floats."""
    if not floats:
        return compile(module)
    graph, python = module.graph, fx.Graph()
    inputs = graph.find_nodes(op="placeholder")
    given = {node: python.placeholder(node.name) for node in inputs}
    derived = {inputs[position] for position in floats}
    copies = {node: given[node] for node in inputs if node in derived or _is_size(node)}

    def take_out(node: fx.Node) -> None:
        copies[node] = python.node_copy(node, (given | copies).__getitem__)
        if not derived.isdisjoint(node.all_input_nodes):
            derived.add(node)

    for node in list(graph.nodes):
        known = given if node.target is aten.sym_size.int else copies
        if known.keys() >= set(node.all_input_nodes) and _is_arithmetic(node):
            take_out(node)
        elif _compares(node):
            for number in filter(_is_float, derived.intersection(node.all_input_nodes)):
                take_out(_cast_for(node, number))

    results = [x for x in copies if x in derived and not copies.keys() >= x.users.keys()]
    for node in results:
        with graph.inserting_after(inputs[-1]):
            inputs.append(graph.placeholder(f"{node.name}_value"))
        inputs[-1].meta["val"] = node.meta["val"]
        node.replace_all_uses_with(inputs[-1])
    for node in reversed(copies):
        if node.op != "placeholder" and not node.users:
            graph.erase_node(node)
    python.output([copies[node] for node in results])
    module.recompile()
    work_out, program = fx.GraphModule({}, python), compile(module)
    return lambda *args: program(*args, *work_out.forward(*args))


def _cast_for(comparison: fx.Node, number: fx.Node) -> fx.Node:
    """PyTorch gives a float the dtype of the op that reads it, unless that is a comparison."""
    (other,) = (x.meta["val"] for x in comparison.all_input_nodes if x is not number)
    dtype = other.dtype if other.is_floating_point() else torch.get_default_dtype()
    with comparison.graph.inserting_before(comparison):
        cast = comparison.graph.call_function(_CAST, (number, dtype))
    cast.meta["val"] = number.meta["val"].to(dtype)
    comparison.replace_input_with(number, cast)
    return cast


def _is_float(node: fx.Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, Tensor) and value.dtype == torch.float64 and not value.ndim


def _is_size(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat)


def _is_arithmetic(node: fx.Node) -> bool:
    """Whether an op on numbers is one of those in which PyTorch states Python's arithmetic."""
    if node.target is aten.scalar_tensor.default or _is_size(node):
        return node.op == "call_function"
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    is_exact = node.target is _CAST or _compares(node) or _is_float(node)
    return is_exact and bool(node.all_input_nodes) and not is_random


def _compares(node: fx.Node) -> bool:
    return getattr(node.target, "overloadpacket", None) in _COMPARISONS
