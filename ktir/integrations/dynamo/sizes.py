"""A graph that takes and gives symbolic integers, as one that takes and gives only tensors.

Dynamo passes a size such as `s0` beside the tensor that has it. Here the graph reads it from that
tensor, so that it is the bucket's size in a bucket. A size among the results is worked out from
its formula, for the real sizes.
"""

from collections.abc import Collection, Sequence

import sympy
import torch
from torch import Tensor, fx
from torch.export import Dim

from ktir.errors import Error
from ktir.frontend.capture.running import outputs_of
from ktir.frontend.varying.template import value_of


class Sizes:
    """Rewrites a graph when it is made, and then converts each call and its results."""

    def __init__(self, graph: fx.Graph, weights: Collection[int]) -> None:
        """The inputs at the positions in `weights` are left to the caller."""
        inputs = dict(enumerate(graph.find_nodes(op="placeholder")))
        sized = [
            (formula, (position, dim))
            for position, node in inputs.items()
            for dim, size in enumerate(_shape_of(node))
            if position not in weights and (formula := _formula(size)) is not None
        ]
        dims = dict(sized)
        integers = {n: x for n, node in inputs.items() if (x := _formula_of(node)) is not None}
        places = dims | {formula: (position, None) for position, formula in integers.items()}
        self._symbols = {formula: place for formula, place in places.items() if formula.is_Symbol}
        self._formulas = self._take_out_results(graph)

        self._carried, dropped = set[int](), set(weights)
        with graph.inserting_before(next(x for x in graph.nodes if x.op != "placeholder")):

            def size_of(position: int, dim: int) -> fx.Node:
                return graph.call_method("size", (inputs[position], dim))

            for formula, place in sized:
                if place != dims[formula]:
                    graph.call_function(_tie, (size_of(*place), size_of(*dims[formula])))
            for position, formula in integers.items():
                if (node := inputs[position]).users and formula not in dims:
                    self._carried.add(position)
                    size = graph.call_function(_carried_by, (node,))
                    node.replace_all_uses_with(size, lambda user: user is not size)  # noqa: B023
                    continue
                if node.users:
                    node.replace_all_uses_with(size_of(*dims[formula]))
                dropped.add(position)
        for position in dropped.difference(weights):
            graph.erase_node(inputs[position])
        self._passed = [position for position in inputs if position not in dropped]
        varying = [{1: Dim.AUTO} if n in self._carried else _dims(inputs[n]) for n in self._passed]
        self.dynamic_shapes = tuple(each or None for each in varying) if any(varying) else None

    def arguments(self, args: Sequence[object]) -> list[object]:
        return [_carrier(args[n]) if n in self._carried else args[n] for n in self._passed]

    def results(self, args: Sequence[Tensor], given: Sequence[Tensor]) -> list[Tensor]:
        results = list(given)
        if self._formulas:
            places = self._symbols.items()
            sizes = {s: int(args[n] if d is None else args[n].shape[d]) for s, (n, d) in places}
            for position, formula in self._formulas.items():
                results.insert(position, value_of(formula, sizes))
        return results

    def _take_out_results(self, graph: fx.Graph) -> dict[int, sympy.Expr]:
        results, formulas = outputs_of(graph), {}
        for position, formula in enumerate(map(_formula_of, results)):
            if formula is not None and formula.free_symbols <= self._symbols.keys():
                formulas[position] = formula
        graph.output_node().args = (tuple(x for n, x in enumerate(results) if n not in formulas),)
        for node in reversed(graph.nodes):
            is_idle = not node.users and node.op != "placeholder"
            formula = _formula_of(node) if is_idle else None
            if formula is not None and formula.free_symbols <= self._symbols.keys():
                graph.erase_node(node)
        return formulas


def _formula(value: object) -> sympy.Expr | None:
    return value.node.expr if isinstance(value, torch.SymInt) else None


def _formula_of(node: object) -> sympy.Expr | None:
    return _formula(node.meta.get("val")) if isinstance(node, fx.Node) else None


def _shape_of(node: fx.Node) -> Sequence[int | torch.SymInt]:
    return value.shape if isinstance(value := node.meta.get("val"), Tensor) else ()


def _dims(node: fx.Node) -> dict[int, object]:
    """Gives an input's varying dims, each capped at the largest size that Dynamo allows it."""
    dims: dict[int, object] = {}
    for dim, size in enumerate(_shape_of(node)):
        if isinstance(size, torch.SymInt) and size.node.expr.free_symbols:
            most = size.node.shape_env.bound_sympy(size.node.expr).upper
            dims[dim] = Dim.AUTO(max=int(most)) if most.is_Integer else Dim.AUTO
    return dims


def _tie(size: int, other: int) -> None:
    """Dynamo has found two sizes to be equal. Comparing them tells the tracer so too."""
    if size != other:
        raise Error(f"torch.compile took two sizes to be equal, but they are {size} and {other}")


def _carrier(integer: object) -> Tensor:
    """An integer that is no tensor's size becomes that of a tensor with no elements."""
    assert isinstance(integer, int)
    return torch.empty((0, integer) if integer >= 0 else (0, 0, -integer), dtype=torch.bool)


def _carried_by(carrier: Tensor) -> int:
    return carrier.shape[1] if carrier.ndim == 2 else -carrier.shape[2]
