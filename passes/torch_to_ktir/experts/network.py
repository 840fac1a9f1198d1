"""What one expert does to a vector, recovered from the steps that were recorded for it.

A trace has a product for the first matrix, the model's own activation, and a product for the last.
Each product can be lowered alone, but its result must then be put back in the order of the tokens.
So the last one looks at how its input was made. If that was by pointwise ops on the first product,
it does those again on columns in its own order, and nothing is left that reads the first product.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from ktir.passes.torch_to_ktir.experts.matrices import Matrices, Pick
from ktir.passes.torch_to_ktir.recompute import is_pointwise, through
from ktir.passes.torch_to_ktir.tensor import Tensor, align
from ktir.passes.torch_to_ktir.values import Computed
from ktir.passes.torch_to_ktir.view import View

MAX_DEPTH = 200
"""The longest chain of ops that is taken for an activation."""


class Product(NamedTuple):
    """The operands of a `ktir::expert_product`."""

    x: Tensor
    weights: Tensor
    bias: Tensor | None
    choices: Tensor


class Network(NamedTuple):
    """The experts as small networks, each of which gives `last @ hidden(x)`."""

    x: Tensor
    first: list[Matrices]
    """The matrices that `hidden` multiplies by, such as a gate's and the one that it gates."""
    hidden: Callable[[Tensor, Pick], Tensor]
    """Applies `first` and the activation. It takes and gives columns, as `Matrices.times` does."""
    last: Matrices


class _Opaque(Exception):
    """The activation mixes features, or depends on more than one product."""


def network_of(product: Product) -> Network:
    """Returns the network that ends in a product, or just that product if no more is known."""
    last = Matrices(product.weights, product.bias)
    try:
        activation = _Activation(product)
    except _Opaque:
        return Network(product.x, [], lambda columns, _: columns, last)
    return Network(activation.source.x, [*activation.parts.values()], activation, last)


class _Activation:
    """The pointwise ops between two products of experts, which a call records again on columns."""

    source: Product

    def __init__(self, product: Product) -> None:
        self._result, self._choices = product.x, product.choices
        self.parts: dict[View, Matrices] = {}
        """The rows of the first weight that give each slice of its product."""
        self._inputs: dict[View, list[View]] = {}
        self._visit(product.x.view)
        if not self.parts or self.source.weights.shape[0] != product.weights.shape[0]:
            raise _Opaque

    def _visit(self, view: View, depth: int = 0) -> None:
        step, made = view.buffer, self._result.builder.expert_products
        if view in self.parts or view in self._inputs:
            return
        if step in made:
            source = made[step]
            assert isinstance(source, Product)
            self.parts[view] = self._part(source, view)
        elif depth > MAX_DEPTH:
            raise _Opaque
        elif is_pointwise(step):
            assert isinstance(step, Computed)
            pairs = zip(step.operands, step.compute.inputs, strict=True)
            self._inputs[view] = [through(view, operand, access) for operand, access in pairs]
            for each in self._inputs[view]:
                self._visit(each, depth + 1)
        elif view.moves(0) or view.moves(1):
            raise _Opaque

    def _part(self, source: Product, view: View) -> Matrices:
        is_other = self.parts and source is not self.source
        if is_other or source.choices.view != self._choices.view or not view.moves(2):
            raise _Opaque
        self.source, total = source, source.weights.shape[1]
        features = view.offsets[-1], view.shape[2], view.dims[2][0].step
        if View.of(view.buffer, (*source.choices.shape, total)).slice(2, *features) != view:
            raise _Opaque
        bias = source.bias and source.bias.slice(1, *features)
        return Matrices(source.weights.slice(1, *features), bias)

    def __call__(self, columns: Tensor, pick: Pick) -> Tensor:
        builder, height = columns.builder, self._result.shape[2]
        products = {view: part.times(columns, pick) for view, part in self.parts.items()}
        groups, rows, width = next(iter(products.values())).shape
        slab = next(iter(self.parts.values())).slab
        shape = (groups, rows // slab, slab, width)  # the products' loops, to share their folds

        @cache
        def again(view: View) -> View:
            if view in products:
                return products[view].operand(view.buffer.format).regroup(shape)
            if view not in self._inputs:  # it is the same for every token
                row = view.first([0, 1]).permute((0, 2, 1)).expand((pick.blocks, height, width))
                return pick.cut(columns.with_view(row)).reshape(shape).view
            step = view.buffer
            assert isinstance(step, Computed)
            inputs = align(builder, list(map(again, self._inputs[view])))
            compute = step.compute
            return builder.apply(
                compute.opfunc, inputs, step.format, (), compute.constants
            ).regroup(shape)

        return self._result.with_view(again(self._result.view).regroup((groups, rows, width)))
