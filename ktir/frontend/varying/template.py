"""A traced graph in which sizes are formulas, such as `2*s0`, and no node computes one."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import sympy
import torch
from torch import fx

from ktir.errors import UnsupportedError
from ktir.frontend.calling.places import Order, Place
from ktir.frontend.calling.signature import Signature
from ktir.frontend.calling.trees import Tree
from ktir.frontend.torch_private import OpOverload, pytree
from ktir.frontend.varying.formulas import normal

Sizes = Mapping[sympy.Symbol, int]

PLACE = ("stack_trace", "nn_module_stack")
"""What a node's `meta` says of where it comes from."""

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(frozen=True)
class Form:
    """A tensor's type. A node's `meta["form"]` has one of these for each of its results."""

    shape: tuple[sympy.Expr, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Formula:
    """An argument of an op that depends on the sizes."""

    value: sympy.Basic


def value_of(formula: sympy.Basic | int, sizes: Sizes) -> Any:
    return _value_of(formula, tuple(sizes.items()))


@lru_cache(maxsize=1 << 14, typed=True)
def _value_of(formula: sympy.Basic | int, sizes: tuple[tuple[sympy.Symbol, int], ...]) -> Any:
    value = sympy.sympify(formula, strict=True).xreplace(
        {symbol: sympy.Integer(size) for symbol, size in sizes}
    )
    if value.is_Boolean:
        return bool(value)
    return int(value) if value.is_Integer else float(value)


@dataclass(frozen=True)
class Template:
    graph: fx.Graph
    """Its placeholders are the `weights` and then the inputs. It first returns what it writes."""
    weights: tuple[str, ...]
    written: tuple[int, ...]
    """Positions among the placeholders."""
    conditions: tuple[sympy.Basic, ...]
    """What the sizes must meet for the model to take the path that was traced."""
    limits: Mapping[sympy.Symbol, int]
    signature: Signature
    places: tuple[Place, ...]
    """Where the results lie in memory, as formulas. The signature has no places of its own."""
    orders: tuple[Order, ...]
    """The order in memory of the dims of each input that was traced."""

    @property
    def inputs(self) -> list[Form]:
        placeholders = self.graph.find_nodes(op="placeholder")[len(self.weights) :]
        return [node.meta["form"] for node in placeholders]

    def sizes_for(self, shapes: Sequence[Sequence[int]]) -> Sizes | None:
        """The value of each symbol, if the graph is right for inputs of these shapes."""
        if [len(form.shape) for form in self.inputs] != list(map(len, shapes)):
            return None
        pairs = zip(self.inputs, shapes, strict=True)
        dims = [dim for form, shape in pairs for dim in zip(form.shape, shape, strict=True)]
        sizes = {formula: size for formula, size in dims if formula.is_Symbol}
        fits = all(value_of(formula, sizes) == size for formula, size in dims)
        return sizes if fits and all(value_of(each, sizes) for each in self.conditions) else None


def template_of(
    traced: fx.Graph,
    weights: Mapping[fx.Node, str],
    written: Sequence[fx.Node],
    signature: Signature,
    orders: Sequence[Order],
) -> Template:
    """Makes a template from a graph that `torch.export` has traced with symbolic sizes."""
    if any(map(_holds_size, (signature.results, *(each.content for each in signature.effects)))):
        raise UnsupportedError("the model returns a size, or keeps one")
    graph, copies, symbols = fx.Graph(), dict[fx.Node, Any](), set[sympy.Symbol]()
    order = [*weights, *(x for x in traced.find_nodes(op="placeholder") if x not in weights)]
    for node in [*order, *(x for x in traced.nodes if x.op != "placeholder")]:
        if isinstance(value := node.meta.get("val"), _SYMBOLIC):
            copies[node] = Formula(normal(value.node.expr))
            symbols |= value.node.expr.free_symbols
        elif type(value) in (int, bool, float):
            copies[node] = value
        elif node.op in ("placeholder", "output") or _is_plain(node.target):
            copies[node] = copy = graph.node_copy(node, copies.__getitem__)
            copy.meta = {name: node.meta.get(name) for name in PLACE}
            copy.meta["form"] = pytree.tree_map_only(torch.Tensor, _form, value)
            forms = (x for x in pytree.tree_leaves(copy.meta["form"]) if isinstance(x, Form))
            symbols.update(s for form in forms for dim in form.shape for s in dim.free_symbols)
        else:
            raise UnsupportedError(f"{node.target} cannot have sizes that vary")
    dims = [
        dim for node in order for dim in node.meta["val"].shape if isinstance(dim, torch.SymInt)
    ]
    free = {dim.node.expr for dim in dims if dim.node.expr.is_Symbol}
    conditions, limits = _conditions(dims[0].node.shape_env, free) if dims else ([], {})
    simplified = dims[0].node.shape_env.replace if dims else lambda formula: formula
    places = [each.with_sizes(lambda x: simplified(sympy.sympify(x))) for each in signature.places]
    sizes = (size for each in places for size in (each.offset, *each.strides))
    symbols |= sympy.Tuple(*sizes).free_symbols
    if symbols.union(*(each.free_symbols for each in conditions)) - free:
        raise UnsupportedError("a size in the model does not follow from one dim of an input")
    positions = tuple(map(order.index, written))
    names, bare = tuple(weights.values()), replace(signature, places=())
    return Template(graph, names, positions, (*conditions,), limits, bare, (*places,), (*orders,))


def _holds_size(tree: Tree) -> bool:
    kind = tree.value if isinstance(tree.value, type) else type(tree.value)
    return kind in _SYMBOLIC or any(map(_holds_size, tree.children))


def _is_plain(target: object) -> bool:
    return isinstance(target, OpOverload) or target is operator.getitem


def _form(tensor: torch.Tensor) -> Form:
    dims = (x.node.expr if isinstance(x, torch.SymInt) else x for x in tensor.shape)
    return Form(tuple(normal(sympy.sympify(dim)) for dim in dims), tensor.dtype)


def _conditions(
    facts: Any, symbols: set[sympy.Symbol]
) -> tuple[list[sympy.Basic], dict[sympy.Symbol, int]]:
    """The tracer takes every size to be at least 2 without recording that as a guard."""
    asserted = (each for group in facts.deferred_runtime_asserts.values() for each in group)
    conditions = [facts.replace(each.expr) for each in (*facts.guards, *asserted)]
    limits = {}
    for symbol in sorted(symbols, key=str):
        bounds = facts.var_to_range[symbol]
        conditions.append(sympy.Ge(symbol, max(bounds.lower, 2), evaluate=False))
        if bounds.upper.is_Integer:
            limits[symbol] = int(bounds.upper)
            conditions.append(symbol <= bounds.upper)
    return list(dict.fromkeys(map(sympy.sympify, conditions))), limits
