"""Which dims of an op's tensors go together, as the letters of an einsum say it.

`linear(x, weight)` is `mk, nk -> mn`. The cards can divide an op along any one label: each tensor
that has the label is divided along that dim, and the others are needed whole. If no result has
the label, each card gives a partial sum. A dim without a label cannot be divided, and neither
can an op that is not listed here.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from ktir.dialect.aten import Call, Slot, leaves

Labels = list[Hashable | None]
Labeller = Callable[[Call, list[Slot]], list[Labels] | None]
"""Is given a call's tensors, operands first, and labels the dims of each."""

LABELLERS: dict[str, Labeller] = {}

BIASES = {"linear": 2, "addmm": 0, "baddbmm": 0, "_scaled_mm": 4}
"""The argument that each product adds to its sum."""

_POINTWISE = """
    abs acos acosh add addcdiv addcmul alias asin asinh atan atan2 atanh bitwise_and bitwise_not
    bitwise_or bitwise_xor ceil clamp clamp_max clamp_min clip clone contiguous convert_element_type
    copy copysign cos cosh detach div elu eq erf erfc exp exp2 expm1 fill floor fmax fmin fmod
    full_like ge gelu gt hardsigmoid hardswish hardtanh isfinite isinf isnan le leaky_relu lerp log
    log10 log1p log2 log_sigmoid logaddexp logical_and logical_not logical_or logical_xor lt
    masked_fill maximum minimum mish mul nan_to_num ne neg ones_like pow reciprocal relu relu6
    remainder round rsqrt rsub sigmoid sign silu sin sinh softplus sqrt square sub tan tanh to trunc
    where zeros_like _to_copy __and__ __or__ __xor__ expand
"""


def stem_of(call: Call) -> str:
    namespace, stem, *_ = (*call.name.split("."), "")
    is_alike = namespace == "aten" or (namespace == "prims" and stem in _POINTWISE.split())
    return stem if is_alike else call.name


def tensors_of(call: Call) -> list[Slot]:
    return [*leaves(call.args, Slot), *filter(None, call.results)]


def labels_of(call: Call) -> list[Labels] | None:
    labeller = LABELLERS.get(stem_of(call))
    return labeller and labeller(call, tensors_of(call))


def _labels(*stems: str) -> Callable[[Labeller], Labeller]:
    def register(labeller: Labeller) -> Labeller:
        LABELLERS.update(dict.fromkeys(stems, labeller))
        return labeller

    return register


def _broadcast(slot: Slot, labels: Sequence[Hashable | None], shape: Sequence[int]) -> Labels:
    """The labels of a tensor that broadcasts to one with these labels and this shape."""
    return [labels[n] if slot.shape[n] == shape[n] else None for n in range(-len(slot.shape), 0)]


def _all_but(slot: Slot, dims: Iterable[int]) -> Labels:
    rank = len(slot.shape)
    fixed = {dim % max(rank, 1) for dim in dims}
    return [None if dim in fixed else dim for dim in range(rank)]


def _without(labels: Labels, dims: Iterable[int]) -> Labels:
    gone = {dim % len(labels) for dim in dims}
    return [label for dim, label in enumerate(labels) if dim not in gone]


@_labels(*_POINTWISE.split(), "ktir.widened")
def _pointwise(call: Call, tensors: list[Slot]) -> list[Labels] | None:
    shape = tensors[-1].shape
    if any(len(each.shape) > len(shape) for each in tensors):
        return None
    return [_broadcast(each, range(len(shape)), shape) for each in tensors]


def _along(dims_of: Any) -> Labeller:
    """For an op that mixes positions along some dims, which `dims_of` finds in its arguments.

    Its tensors of lower rank are lists of positions along those dims, weights for them, or empty.
    """

    def labeller(call: Call, tensors: list[Slot]) -> list[Labels]:
        labels = _all_but(tensors[-1], dims_of(*call.args))
        return [labels if len(x.shape) == len(labels) else [None] * len(x.shape) for x in tensors]

    return labeller


def _last(count: int) -> range:
    return range(-count, 0)


for _stems, _dims_of in {
    "softmax _softmax _safe_softmax log_softmax _log_softmax cumsum cumprod glu": (
        lambda x, dim, *_: [dim]
    ),
    "slice narrow cat concat index_select index_copy gather scatter": lambda x, dim, *_: [dim],
    "slice_scatter": lambda x, source, dim, *_: [dim],
    "chunk split split_with_sizes topk": lambda x, size, dim, *_: [dim],
    "roll": lambda x, shifts, dims: dims or _last(len(x.shape)),
    "flip": lambda x, dims: dims,
    "tril triu": lambda *_: _last(2),
    "pad constant_pad_nd": lambda x, pads, *_: _last(len(pads) // 2),
    "layer_norm native_layer_norm rms_norm": lambda x, shape, *_: _last(len(shape)),
}.items():
    _labels(*_stems.split())(_along(_dims_of))


@_labels("repeat_interleave")
def _repeated(call: Call, tensors: list[Slot]) -> list[Labels] | None:
    """Along the repeated dim, each element of the operand stands for a group."""
    if call.name != "aten.repeat_interleave.self_int" or call.args[2] is None:
        return None
    return [_all_but(each, ()) for each in tensors]


@_labels("sum", "mean", "amax", "amin", "var", "var_mean", "std", "max", "min", "any", "all")
def _reduction(call: Call, tensors: list[Slot]) -> list[Labels] | None:
    x, dims = tensors[0], call.args[1] if len(call.args) > 1 else ()
    dims = (dims,) if type(dims) is int else dims
    is_total = call.name in ("aten.sum", "aten.mean", "aten.var", "aten.std", "aten.var_mean")
    if is_total or type(dims) is not tuple or not dims or not x.shape:
        return None
    labels = _all_but(x, dims)
    return [labels if len(t.shape) == len(labels) else _without(labels, dims) for t in tensors]


@_labels("select", "unbind")
def _select(call: Call, tensors: list[Slot]) -> list[Labels]:
    labels = _all_but(tensors[0], dims := [call.args[1]])
    return [labels, *[_without(labels, dims)] * (len(tensors) - 1)]


@_labels("select_scatter")
def _select_scatter(call: Call, tensors: list[Slot]) -> list[Labels]:
    labels = _all_but(tensors[0], dims := [call.args[2]])
    return [labels, _without(labels, dims), labels]


@_labels("stack")
def _stack(call: Call, tensors: list[Slot]) -> list[Labels]:
    labels = _all_but(tensors[-1], dims := [call.args[1]])
    return [*[_without(labels, dims)] * (len(tensors) - 1), labels]


@_labels("permute", "transpose", "swapaxes", "swapdims", "mT", "t", "numpy_T")
def _permute(call: Call, tensors: list[Slot]) -> list[Labels]:
    before = _all_but(tensors[0], ())
    after = before[::-1]
    if stem_of(call) == "permute":
        after = [before[dim] for dim in call.args[1]]
    elif stem_of(call) not in ("t", "numpy_T") and before:
        after, (a, b) = before[:], call.args[1:] or (-2, -1)
        after[a], after[b] = before[b], before[a]
    return [before, after]


@_labels("index", "_unsafe_index", "index_put", "_unsafe_index_put")
def _index(call: Call, tensors: list[Slot]) -> list[Labels] | None:
    x, indices = call.args[:2]
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if not given or any(index.dtype.kind != "i" for index in given.values()):
        return None
    labels = _all_but(x, given)
    first = min(given) if max(given) - min(given) < len(given) else 0
    picked, shape = _without(labels, given), list[Any](_without(list(x.shape), given))
    picked[first:first] = shape[first:first] = [None] * max(len(i.shape) for i in given.values())
    lists: list[Labels] = [[None] * len(index.shape) for index in given.values()]
    if "put" not in call.name:
        return [labels, *lists, picked]
    if len(tensors[-2].shape) > len(shape):
        return None
    return [labels, *lists, _broadcast(tensors[-2], picked, shape), labels]


@_labels("embedding")
def _embedding(call: Call, tensors: list[Slot]) -> list[Labels]:
    """The rows count as summed over: each card gives zeros for those that it does not hold."""
    positions = [None] * len(tensors[1].shape)
    return [["k", "n"], [*positions], [*positions, "n"]]


@_labels("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "_int_mm", "_scaled_mm")
@_labels("ktir.routed_product", "ktir.narrow_product")
def _product(call: Call, tensors: list[Slot]) -> list[Labels] | None:
    first = int(BIASES.get(stem_of(call)) == 0)
    left, right, result = tensors[first], tensors[first + 1], tensors[-1]
    if len(right.shape) < 2:
        return None
    is_vector = len(left.shape) == 1
    batch = result.shape[: -1 if is_vector else -2]
    labels: Labels = [*range(len(batch)), *["m"] * (not is_vector), "n"]
    labelled = [_broadcast(each, labels, result.shape) for each in tensors[:first]]
    is_transposed = stem_of(call) in ("linear", "ktir.narrow_product")
    for factor, own in (left, "mk"), (right, "nk" if is_transposed else "kn"):
        outer = _broadcast(Slot(factor.shape[:-2], factor.dtype), range(len(batch)), batch)
        labelled.append([*outer, *own[-len(factor.shape) :]])
    return labelled + [_broadcast(each, labels, result.shape) for each in tensors[first + 2 :]]


@_labels("scaled_dot_product_attention", "_scaled_dot_product_flash_attention_for_cpu")
def _attention(call: Call, tensors: list[Slot]) -> list[Labels]:
    """Keys and values with fewer heads have that label too, each head standing for a group."""
    count = len(tensors) - len(call.results)
    shape = tensors[count].shape
    labels = _all_but(tensors[count], _last(2))
    labelled = [_broadcast(each, labels, shape) for each in tensors[:count]]
    for own, each in zip(labelled[1:3], tensors[1:3], strict=True):
        if len(own) > 2 and each.shape[-3] > 1:
            own[-3] = labels[-3]
    return labelled + [labels[: len(result.shape)] for result in tensors[count:]]
