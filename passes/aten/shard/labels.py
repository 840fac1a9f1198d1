"""Which dims of an op's tensors go together, as the letters of an einsum say it.

`linear(x, weight)` is `mk, nk -> mn`. The cards can divide an op along any one label: each tensor
that has the label is divided along that dim, and the others are needed whole. If a result lacks
the label, each card gives a term of it. A dim without a label cannot be divided. The labels
follow from the `dims` in the op's record.
"""

from collections.abc import Hashable, Iterable, Sequence
from functools import singledispatch

from ktir.dialect.aten import Call, Slot, leaves
from ktir.passes.torch_to_ktir.dims import (
    Along,
    Attention,
    AttentionGradient,
    ClassLoss,
    Collective,
    Convolution,
    ConvolutionGradient,
    Dims,
    GroupedProduct,
    Index,
    IndexPut,
    Interleave,
    Lookup,
    LookupGradient,
    Loss,
    Paged,
    Permutation,
    Pointwise,
    Product,
    Reduction,
    Routed,
    Stack,
    Sum,
)
from ktir.passes.torch_to_ktir.table import op_named

Labels = list[Hashable | None]


def dims_of(call: Call) -> Dims:
    return op_named(call.name).dims


def tensors_of(call: Call) -> list[Slot]:
    return [*leaves(call.args, Slot), *filter(None, call.results)]


def labels_of(call: Call) -> list[Labels] | None:
    return _labels(dims_of(call), call, tensors_of(call))


@singledispatch
def _labels(dims: Dims, call: Call, tensors: list[Slot]) -> list[Labels] | None:
    """Label the dims of each of a call's tensors, operands first, if the cards can divide it."""
    return None


def _broadcast(slot: Slot, labels: Sequence[Hashable], shape: Sequence[Hashable]) -> Labels:
    """Labels the dims of a tensor that broadcasts to one with these labels and this shape."""
    return [labels[n] if slot.shape[n] == shape[n] else None for n in range(-len(slot.shape), 0)]


def _all_but(slot: Slot, dims: Iterable[int]) -> Labels:
    rank = len(slot.shape)
    fixed = {dim % max(rank, 1) for dim in dims}
    return [None if dim in fixed else dim for dim in range(rank)]


def _without(labels: Labels, dims: Iterable[int]) -> Labels:
    gone = {dim % len(labels) for dim in dims}
    return [label for dim, label in enumerate(labels) if dim not in gone]


@_labels.register
def _pointwise(dims: Pointwise, call: Call, tensors: list[Slot]) -> list[Labels] | None:
    shape = tensors[-1].shape
    if any(len(each.shape) > len(shape) for each in tensors):
        return None
    return [_broadcast(each, range(len(shape)), shape) for each in tensors]


@_labels.register
def _along(dims: Along, call: Call, tensors: list[Slot]) -> list[Labels]:
    labels = _all_but(tensors[-1], dims.mixed(*call.args))
    return [labels if len(x.shape) == len(labels) else [None] * len(x.shape) for x in tensors]


@_labels.register
def _reduction(dims: Reduction, call: Call, tensors: list[Slot]) -> list[Labels] | None:
    labels = _all_but(tensors[0], mixed := list(dims.mixed(*call.args)))
    if not labels:
        return None
    by_rank = {len(each): each for each in (_without(labels, mixed), labels)}
    return [by_rank.get(len(x.shape), [None] * len(x.shape)) for x in tensors]


@_labels.register
def _sum(dims: Sum, call: Call, tensors: list[Slot]) -> list[Labels] | None:
    labelled = _reduction(dims, call, tensors)
    return labelled and [_all_but(tensors[0], ()), *labelled[1:]]


@_labels.register
def _collective(dims: Collective, call: Call, tensors: list[Slot]) -> list[Labels]:
    labels = _all_but(tensors[0], ())
    return [labels, [*[None] * (len(tensors[1].shape) - len(labels)), *labels]]


@_labels.register
def _class_loss(dims: ClassLoss, call: Call, tensors: list[Slot]) -> list[Labels] | None:
    """Rows can be divided for the gradient, and for a loss that leaves them apart."""
    is_gradient = call.name.endswith("_backward")
    x, _, weight, reduction, *_ = call.args[is_gradient:]
    if len(x.shape) < 2 or not (is_gradient or reduction == Loss.NONE):
        return None
    return [_batched(each, each is not weight) for each in tensors]


def _batched(slot: Slot, is_batch: bool = True) -> Labels:
    return [0 if is_batch and dim == 0 else None for dim in range(len(slot.shape))]


@_labels.register
def _convolution(dims: Convolution, call: Call, tensors: list[Slot]) -> list[Labels] | None:
    x, *weights, result = tensors
    if len(x.shape) != len(weights[0].shape):
        return None
    return [_batched(x), *(_batched(each, False) for each in weights), _batched(result)]


@_labels.register
def _convolution_gradient(
    dims: ConvolutionGradient, call: Call, tensors: list[Slot]
) -> list[Labels]:
    return [_batched(x, n < 2 or x is call.results[0]) for n, x in enumerate(tensors)]


@_labels.register
def _interleave(dims: Interleave, call: Call, tensors: list[Slot]) -> list[Labels] | None:
    """Along the repeated dim, each element of the operand stands for a group."""
    return None if call.args[2] is None else [_all_but(each, ()) for each in tensors]


@_labels.register
def _stack(dims: Stack, call: Call, tensors: list[Slot]) -> list[Labels]:
    labels = _all_but(tensors[-1], new := [call.args[1]])
    return [*[_without(labels, new)] * (len(tensors) - 1), labels]


@_labels.register
def _permutation(dims: Permutation, call: Call, tensors: list[Slot]) -> list[Labels]:
    before = _all_but(tensors[0], ())
    return [before, [before[dim] for dim in dims.order(*call.args)]]


@_labels.register
def _index(dims: Index | IndexPut, call: Call, tensors: list[Slot]) -> list[Labels] | None:
    x, indices = call.args[:2]
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if not given or any(index.dtype.kind != "i" for index in given.values()):
        return None
    labels = _all_but(x, given)
    first = min(given) if max(given) - min(given) < len(given) else 0
    picked, shape = _without(labels, given), _without(list(x.shape), given)
    picked[first:first] = shape[first:first] = [None] * max(len(i.shape) for i in given.values())
    lists: list[Labels] = [[None] * len(index.shape) for index in given.values()]
    if isinstance(dims, Index):
        return [labels, *lists, picked]
    if len(tensors[-2].shape) > len(shape):
        return None
    return [labels, *lists, _broadcast(tensors[-2], picked, shape), labels]


@_labels.register
def _lookup(dims: Lookup, call: Call, tensors: list[Slot]) -> list[Labels]:
    """The rows count as summed over: each card gives zeros for those that it does not hold."""
    positions = _all_but(tensors[1], ())
    return [["k", "n"], positions, [*positions, "n"]]


@_labels.register
def _lookup_gradient(dims: LookupGradient, call: Call, tensors: list[Slot]) -> list[Labels] | None:
    positions, by_frequency = _all_but(tensors[1], ()), call.args[4]
    return None if by_frequency else [[*positions, "n"], positions, [None, "n"]]


@_labels.register
def _paged(dims: Paged, call: Call, tensors: list[Slot]) -> list[Labels]:
    pool = _all_but(tensors[0], [1])
    labelled: list[Labels] = [pool, [None, None], [None, *pool], pool]
    return labelled[: len(tensors)]


@_labels.register
def _product(dims: Product, call: Call, tensors: list[Slot]) -> list[Labels] | None:
    first = len(list(leaves(call.args[: dims.left], Slot)))
    left, right, result = tensors[first], tensors[first + 1], tensors[-1]
    if len(right.shape) < 2:
        return None
    is_vector = len(left.shape) == 1
    batch = result.shape[: -1 if is_vector else -2]
    labels: Labels = [*range(len(batch)), *["m"] * (not is_vector), "n"]
    labelled = [_broadcast(each, labels, result.shape) for each in tensors[:first]]
    for factor, own in (left, "mk"), (right, "nk" if dims.transposed else "kn"):
        outer = _broadcast(Slot(factor.shape[:-2], factor.dtype), range(len(batch)), batch)
        labelled.append([*outer, *own[-len(factor.shape) :]])
    if isinstance(dims, GroupedProduct):
        return [*labelled, *[labelled[-1]] * (len(tensors) - 3), labels]
    return labelled + [_broadcast(each, labels, result.shape) for each in tensors[first + 2 :]]


@_labels.register
def _routed(dims: Routed, call: Call, tensors: list[Slot]) -> list[Labels]:
    own: list[Labels] = [[None, None, "k"], [None, "n", "k"], [None, "n"], [None] * 2, [None] * 2]
    given = (labels for labels, x in zip(own, call.args, strict=True) if x is not None)
    return [*given, [None, None, "n"]]


@_labels.register
def _attention(dims: Attention, call: Call, tensors: list[Slot]) -> list[Labels]:
    """Keys and values with fewer heads have that label too, each head standing for a group."""
    count = len(tensors) - len(call.results)
    shape = tensors[count].shape
    labels = _all_but(tensors[count], (-2, -1))
    labelled = [_broadcast(each, labels, shape) for each in tensors[:count]]
    for own, each in zip(labelled[1:3], tensors[1:3], strict=True):
        if len(own) > 2 and each.shape[-3] > 1:
            own[-3] = labels[-3]
    return labelled + [labels[: len(result.shape)] for result in tensors[count:]]


@_labels.register
def _attention_gradient(dims: AttentionGradient, call: Call, tensors: list[Slot]) -> list[Labels]:
    labels, mask = _all_but(tensors[0], (-2, -1)), call.args[8]
    return [
        _broadcast(x, labels, tensors[0].shape) if x is mask else labels[: len(x.shape)]
        for x in tensors
    ]
