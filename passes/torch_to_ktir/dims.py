"""Descriptions of how the dims of an op's tensors relate, one of which an op's record names.

Three things follow from a description: which dims the cards can divide (`passes/aten/shard`),
which sizes can be padded and what must fill the padding (`ktir/frontend/varying/rules.py`), and,
for products, the multiply-adds. An op without one is computed whole, at its exact sizes.

The general descriptions come first. They read arguments by position, so they suit any op.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from ktir.dialect.aten import Call


class Shaped(Protocol):
    @property
    def shape(self) -> Sequence[object]: ...


Chooser = Callable[..., Iterable[int]]
"""Takes an op's arguments in the order of its schema, and gives dims of its first tensor."""


def every_dim(x: Shaped, *_: object) -> range:
    return range(len(x.shape))


def last(count: int) -> Chooser:
    return lambda *_: range(-count, 0)


def argument(position: int) -> Chooser:
    """Chooses the dims that an argument names. As in ATen, naming none means all of them."""

    def choose(x: Shaped, *rest: int | Sequence[int] | None) -> Iterable[int]:
        named = rest[position - 1] if position <= len(rest) else None
        return [named] if isinstance(named, int) else named or every_dim(x)

    return choose


class Dims:
    """The base of all descriptions. Alone, it says that nothing is known."""

    def macs(self, call: Call) -> int:
        return 0


class Pointwise(Dims):
    """Each element of the result follows from the operands' at its position, which broadcast."""


class Reshape(Dims):
    """The result has the first operand's elements in the same order."""


@dataclass(frozen=True)
class Permutation(Dims):
    """The result has the operand's dims in another order."""

    order: Chooser


@dataclass(frozen=True)
class Along(Dims):
    """The op mixes positions along some dims of its first tensor, and keeps its rank.

    Other tensors of that rank line up with it. Those of lower rank lie along the mixed dims.
    """

    mixed: Chooser
    identity: float | None = None
    """A value that changes no result if it is appended along those dims. Without one, they cannot
    be padded."""


@dataclass(frozen=True)
class Reduction(Along):
    """An op like `Along`, whose other tensors may lack the mixed dims."""

    gives_positions: bool = False


@dataclass(frozen=True)
class Product(Dims):
    """A matrix product of the argument at `left` and the next. Other tensors broadcast to it."""

    left: int = 0
    bias: int | None = None
    """The argument that is added to the sum."""
    transposed: bool = False
    """Whether the right factor is [N, K], as the weight of `linear` is."""

    def macs(self, call: Call) -> int:
        return call.size * int(call.args[self.left].shape[-1])


class GroupedProduct(Product):
    """A product whose later tensors have the right factor's shape, and say how it is scaled."""


# Each description below is for the few ATen ops that have certain named arguments.


@dataclass(frozen=True)
class Routed(Product):
    """A product of each token with the `weights` of the experts in its `index`."""

    bias: int | None = 2
    transposed: bool = True


class Quotient(Pointwise):
    """A division by `other`, which raises an error if that holds an integer zero."""


class Cast(Pointwise):
    """A change of dtype, after which a weight is still that weight."""


class Expand(Pointwise):
    """A broadcast to a shape that the arguments state."""


class Positionwise(Dims):
    """The op mixes no positions, and sizes among its arguments only give its shape."""


class After(Positionwise):
    """A copy of the first tensor, made after the others. Any part of those will do to wait for."""


class Constant(Dims):
    """A tensor of a stated `size` whose elements are all equal."""


class Arange(Dims):
    """A count up to `end`."""


class Stack(Positionwise):
    """Tensors side by side along a new dim, which the second argument names."""


class Split(Along):
    """Consecutive pieces of one dim."""


class Slice(Along):
    """The positions from `start` to `end` of one dim."""


class Concatenation(Along):
    """`tensors`, end to end."""


class Pad(Along):
    """A border of the widths in `pad`."""


class Triangle(Along):
    """The elements on one side of a `diagonal`."""


class MaxPool(Along):
    """The largest element in each window."""


class Gather(Along):
    """The elements at an `index` along one dim."""


class Scatter(Along):
    """A write at an index along one dim. Padding in the index would write too."""


class Unbind(Reduction):
    """Single positions of one dim, which the second argument names."""


class Select(Unbind):
    """The one position at `index`."""


class Sum(Reduction):
    """A sum, so that parts of it can be added up apart."""


class Mean(Sum):
    """A sum that is divided by the number of its terms."""


@dataclass(frozen=True)
class Variance(Reduction):
    """The mean square about the mean, with a correction, or the `root` of that."""

    root: bool = False


class Norm(Dims):
    """A p-norm over `dim`."""


class Loss(Dims):
    """A function of each element of `self` and of a `target`, and then a `reduction`."""

    NONE, MEAN, SUM = range(3)
    """PyTorch's numbers for the reductions."""


class ClassLoss(Dims):
    """A loss over the classes in dim 1, or its gradient. It skips a `target` of `ignore_index`."""


class Repeat(Dims):
    """The whole tensor, several times along each dim."""


class Interleave(Dims):
    """Each position of one dim, several times in a row."""


class Index(Dims):
    """`self[indices]`."""


class IndexPut(Dims):
    """`self[indices] = values`."""


class Lookup(Dims):
    """The rows of a `weight` at some `indices`."""


class LookupGradient(Dims):
    """For each row of a table, the sum of `grad_output` at the `indices` that name it."""


class Paged(Dims):
    """Rows of `[batch, heads, rows, ...]` to or from the `slots` of `[heads, slots, ...]`."""


class Einsum(Dims):
    """A contraction of `tensors` that an `equation` states."""


class Convolution(Dims):
    """Windows of an `input`, each multiplied by a `weight`."""


class ConvolutionGradient(Dims):
    """From `grad_output`, the gradients of the `input`, the `weight` and the bias."""


class Attention(Dims):
    """A `query`, a `key` and a `value`, whose dim -3 counts the heads."""


class AttentionGradient(Dims):
    """From `grad_out`, the gradients of the `query`, the `key` and the `value`."""


class Collective(Dims):
    """Cards combine the elements that they hold at each position, perhaps along a new first dim."""
