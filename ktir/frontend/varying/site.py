"""One op of a template, as its rule for padding sees it."""

from collections.abc import Callable, Iterable
from math import inf, prod
from typing import Protocol

import sympy
import torch
from torch import fx

from ktir.frontend.torch_private import OpOverload, pytree
from ktir.frontend.varying.padding import Factors, NoRule, Padding, arguments_of, forms_of
from ktir.frontend.varying.template import Form, Formula

aten = torch.ops.aten


class Builder(Protocol):
    """Makes the nodes of a bucket's graph. A template's nodes and formulas stand for theirs."""

    def emit(self, op: Callable[..., object], *args: object, **kwargs: object) -> fx.Node: ...

    def count(self, size: sympy.Expr) -> fx.Node: ...

    def real(self, factors: Factors) -> fx.Node: ...


class Site:
    """An op, with what its rule needs in order to pad it.

    Without a builder, a rule only shows whether it applies, and makes no nodes.
    """

    def __init__(self, padding: Padding, node: fx.Node, builder: Builder | None = None) -> None:
        self.node, self.changes = node, dict[str, object]()
        self.is_padded, self._padding, self._builder = padding.is_padded, padding, builder

    @property
    def result(self) -> Form:
        return self.form(self.node)

    def form(self, node: fx.Node) -> Form:
        return forms_of(node)[0]

    def rank(self, node: fx.Node) -> int:
        return len(self.form(node).shape)

    def size(self, node: fx.Node, dims: Iterable[int]) -> sympy.Expr:
        return prod(self.form(node).shape[dim] for dim in dims)

    def set(self, /, **arguments: object) -> None:
        self.changes |= arguments

    def require_unpadded(self, *values: object) -> None:
        for size in filter(self.is_padded, pytree.tree_leaves(values)):
            raise NoRule((size.value if isinstance(size, Formula) else size).free_symbols)

    def require_single(self, node: fx.Node, dims: Iterable[int]) -> None:
        """The real positions along these dims must be the first ones."""
        for dim in dims:
            if not self._padding.is_single(factors := self._padding.factors(node, dim)):
                self.require_unpadded(*factors)

    def require_whole(self, dims: Iterable[int]) -> None:
        """New dims of the results must not be taken for merged ones that have their sizes."""
        known = self._padding.met_by(self.node)
        for size in (form.shape[dim] for dim in dims for form in forms_of(self.node)):
            if not self._padding.is_single(known.get(size, ())):
                self.require_unpadded(size)

    def emit(self, op: Callable[..., object], *args: object, **kwargs: object) -> fx.Node:
        return self._builder.emit(op, *args, **kwargs) if self._builder else self.node

    def changed(self) -> fx.Node:
        """The op itself, with the arguments that have been set."""
        op = self.node.target
        assert isinstance(op, OpOverload)
        arguments = arguments_of(self.node) | self.changes
        keywords = {p.name: arguments.pop(p.name) for p in op._schema.arguments if p.kwarg_only}
        return self.emit(op, *arguments.values(), **keywords)

    def count(self, size: sympy.Expr) -> fx.Node:
        """The size as it is in a call, in a tensor with no dims."""
        return self._builder.count(size) if self._builder else self.node

    def real(self, node: fx.Node, dim: int) -> fx.Node:
        """A vector that is true at the real positions along a dim."""
        if self._padding.is_single(factors := self._padding.factors(node, dim)):
            factors = (self.form(node).shape[dim],)
        return self._builder.real(factors) if self._builder else self.node

    def widened(self, node: fx.Node) -> fx.Node:
        is_narrow = self.form(node).dtype in (torch.float16, torch.bfloat16)
        return self.emit(aten.to.dtype, node, torch.float32) if is_narrow else node

    def cast(self, value: fx.Node) -> fx.Node:
        return self.emit(aten.to.dtype, value, self.result.dtype)

    def masked(
        self, node: fx.Node, dims: Iterable[int], fill: float, value: fx.Node | None = None
    ) -> fx.Node:
        """A tensor with `fill` in its padding, or else a `value` that has the tensor's shape."""
        value, (shape, dtype) = value or node, (self.form(node).shape, self.form(node).dtype)
        if dtype == torch.bool:
            fill = fill != 0 and fill != -inf
        elif not dtype.is_floating_point and not dtype.is_complex:
            fill = int(min(max(fill, torch.iinfo(dtype).min), torch.iinfo(dtype).max))
        for dim in sorted(dim % len(shape) for dim in dims if shape):
            if self.is_padded(shape[dim]):
                upright = [-1, *[1] * (len(shape) - dim - 1)]
                real = self.emit(aten.reshape.default, self.real(node, dim), upright)
                value = self.emit(aten.where.ScalarOther, real, value, fill)
        return value
