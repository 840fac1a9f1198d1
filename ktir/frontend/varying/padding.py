"""Which sizes of a template can be padded, and how each op then stays exact.

Real positions hold the right values, and padded ones hold anything. An op that mixes positions
first puts its identity in the padding: `x.sum(1)` becomes `where(arange(64) < n, x, 0).sum(1)`.
A size that meets an op with no rule is never padded.

A reshape may merge dims, so each dim is a tuple of factors: [b, s, 8] as [b*s, 8] has (b, s), (8,).
The real positions of a dim are its first ones if only its first factor is padded, as in (s, 8).
"""

import logging
import operator
from collections.abc import Callable, Iterable, Iterator
from math import prod

import sympy
import torch
from torch import fx

from ktir.frontend.torch_private import OpOverload, pytree
from ktir.frontend.varying.formulas import normal, quotient
from ktir.frontend.varying.template import Form, Formula, Sizes, Template, value_of
from ktir.passes.torch_to_ktir.dims import Dims, Pointwise, Reshape
from ktir.passes.torch_to_ktir.table import op_named

Factors = tuple[sympy.Expr, ...]

log = logging.getLogger("ktir")


class NoRule(Exception):
    """The op cannot be made exact for padded sizes."""


def forms_of(node: fx.Node) -> list[Form]:
    return [each for each in pytree.tree_leaves(node.meta.get("form")) if isinstance(each, Form)]


def arguments_of(node: fx.Node) -> dict[str, fx.node.Argument]:
    """Gives an op's arguments by their names in its schema, with the defaults filled in."""
    assert isinstance(node.target, OpOverload)
    parameters = node.target._schema.arguments
    given = {each.name: value for each, value in zip(parameters, node.args, strict=False)}
    return {p.name: given.get(p.name, node.kwargs.get(p.name, p.default_value)) for p in parameters}


class Padding:
    """The analysis of one template."""

    def __init__(self, template: Template, check: Callable[["Padding", fx.Node], None]) -> None:
        """`check` raises `NoRule` for a node that cannot take the padding of `self.symbols`."""
        self.symbols = {dim for form in template.inputs for dim in form.shape if dim.is_Symbol}
        placeholders = template.graph.find_nodes(op="placeholder")
        for position in template.written:
            self.symbols -= self.symbols_of(placeholders[position])
        self._factors: dict[fx.Node, list[Factors]] = {}
        while blocked := next(self._blocked(template.graph, check), None):
            self.symbols -= blocked
        sizes = (x for dims in self._factors.values() for factors in dims for x in factors)
        self._derived = {size for size in sizes if self.is_padded(size) and not size.is_Symbol}

    def is_padded(self, size: object) -> bool:
        size = size.value if isinstance(size, Formula) else size
        return not self.symbols.isdisjoint(getattr(size, "free_symbols", ()))

    def factors(self, node: fx.Node, dim: int) -> Factors:
        return self._factors[node][dim]

    def is_single(self, factors: Factors) -> bool:
        """Whether the real positions are the first ones."""
        return not any(map(self.is_padded, factors[1:]))

    def met_by(self, node: fx.Node) -> dict[sympy.Expr, Factors]:
        """The factors of each padded size among an op's operands."""
        known: dict[sympy.Expr, Factors] = {}
        for each in (dim for x in node.all_input_nodes for dim in self._factors[x]):
            # Dims that an op pairs up, or sums over, need their padding in the same places.
            size = normal(prod(each))
            if self.is_padded(size) and known.setdefault(size, each) != each:
                raise NoRule(size.free_symbols)
        return known

    def covers(self, real: Sizes, padded: Sizes) -> bool:
        """Whether no dim shrinks on the way to the bucket, as one of `100 - s` would."""
        return all(value_of(size, padded) >= value_of(size, real) for size in self._derived)

    def symbols_of(self, node: fx.Node) -> set[sympy.Symbol]:
        """Gives the sizes that are padded in a node's operands, its arguments or its results."""
        sizes = [x for n in (node, *node.all_input_nodes) for f in forms_of(n) for x in f.shape]
        leaves = pytree.tree_leaves((node.args, node.kwargs))
        sizes += [each.value for each in leaves if isinstance(each, Formula)]
        return self.symbols.intersection(s for size in sizes for s in size.free_symbols)

    def _blocked(self, graph: fx.Graph, check: Callable[..., None]) -> Iterator[set[sympy.Symbol]]:
        for node in graph.nodes:
            try:
                if node.op == "call_function" and self.symbols_of(node):
                    check(self, node)
                self._factors[node] = self._infer(node) if node.op != "output" else []
            except NoRule as refusal:
                log.info("Compiling for each size that %s meets: it cannot be padded", node.target)
                yield set(*refusal.args) & self.symbols or self.symbols_of(node)

    def _infer(self, node: fx.Node) -> list[Factors]:
        if not isinstance(form := node.meta["form"], Form):
            return []
        if isinstance(dims_of(node), Reshape) and self.symbols_of(node):
            return self._regrouped(self._factors[node.all_input_nodes[0]], form.shape)
        known = self.met_by(node.all_input_nodes[0] if node.target is operator.getitem else node)
        return [known.get(size) or self._single(size) for size in form.shape]

    def _single(self, size: sympy.Expr) -> Factors:
        """A dim whose first 16*c positions are real is also c runs of 16, and may be cut so."""
        if size.is_Symbol or not self.is_padded(size):
            return (size,)
        parts = sympy.Mul.make_args(sympy.factor_terms(size, fraction=False))
        run = normal(sympy.Mul(*(part for part in parts if not self.is_padded(part))))
        runs = quotient(size, run) if run != 1 and run.is_positive else None
        return (size,) if runs is None else (runs, run)

    def _regrouped(self, before: Iterable[Factors], shape: Iterable[sympy.Expr]) -> list[Factors]:
        """Deals factors out to the dims of a new shape.

        Each padded factor must stay whole, but the sizes between them may be cut in any way.
        """
        pending, dims = self._merged(x for factors in before for x in factors), []
        for size in shape:
            taken, rest = [], size
            while rest != 1:
                if not pending:
                    raise NoRule
                if self.is_padded(rest) or self.is_padded(pending[0]):
                    taken.append(pending.pop(0))
                else:
                    taken.append(rest)
                    pending[:1] = self._merged([_quotient(pending[0], rest)])
                rest = _quotient(rest, taken[-1])
            dims.append(tuple(self._merged(taken)) or (size,))
        if pending:
            raise NoRule
        return dims

    def _merged(self, factors: Iterable[sympy.Expr]) -> list[sympy.Expr]:
        merged: list[sympy.Expr] = []
        for each in factors:
            if merged and not self.is_padded(each) and not self.is_padded(merged[-1]):
                merged[-1] = normal(merged[-1] * each)
            elif each != 1:
                merged.append(each)
        return merged


def _quotient(size: sympy.Expr, by: sympy.Expr) -> sympy.Expr:
    if (exact := quotient(size, by)) is None:
        raise NoRule
    return exact


def dims_of(node: fx.Node) -> Dims:
    """How the op's dims relate. PyTorch's tags tell of pointwise ops that have no record."""
    if not isinstance(op := node.target, OpOverload):
        return Dims()
    dims = op_named(str(op)).dims
    is_pointwise = (
        torch.Tag.pointwise in op.tags and torch.Tag.nondeterministic_seeded not in op.tags
    )
    return Pointwise() if type(dims) is Dims and is_pointwise else dims
