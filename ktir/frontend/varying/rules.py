"""How each op is made exact for padded sizes.

A rule takes a `Site` and the op's arguments. It changes those through the site, or returns a node
to stand for the op's result, or raises `NoRule`.
"""

from collections.abc import Callable
from math import inf
from typing import Any

import torch
from torch import fx

from ktir.frontend.torch_private import pytree
from ktir.frontend.varying.padding import NoRule, forms_of, is_reshape, stem_of
from ktir.frontend.varying.site import Site
from ktir.frontend.varying.template import Formula

aten = torch.ops.aten

Rule = Callable[..., Any]
_RULES: dict[str, Rule] = {}


def rule_for(node: fx.Node) -> Rule:
    if (rule := _RULES.get(stem_of(node))) is not None:
        return rule
    if is_reshape(node) or not stem_of(node):
        return _positionwise
    tags: Any = getattr(node.target, "tags", ())
    if torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags:
        return _pointwise
    raise NoRule


def _rule(stems: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(stems.split(), rule))
        return rule

    return register


@_rule("""
    permute transpose swapaxes swapdims movedim t mT numpy_T expand expand_as broadcast_to
    broadcast_tensors stack ones zeros empty new_ones new_zeros new_empty ones_like zeros_like
    empty_like to _to_copy type_as copy eye outer
""")
def _positionwise(site: Site, **_: Any) -> None:
    """Sizes among its arguments only give its shape."""


@_rule("tril triu")
def _triangle(site: Site, self: fx.Node, diagonal: Any) -> None:
    site.require_unpadded(diagonal)
    site.require_single(self, [-2, -1])


@_rule("full new_full full_like fill scalar_tensor")
def _filled(site: Site, size: Any = None, **arguments: Any) -> None:
    site.require_unpadded(*arguments.values())


@_rule("""
    where masked_fill __and__ __or__ __xor__ rsub gelu hardswish hardsigmoid hardtanh leaky_relu
    log_sigmoid softplus relu6 floor_divide
""")
def _pointwise(site: Site, **arguments: Any) -> Any:
    name = stem_of(site.node)
    by = arguments.get("other") if name in ("div", "floor_divide", "remainder", "fmod") else None
    if isinstance(by, fx.Node) and not site.form(by).dtype.is_floating_point:
        site.set(other=site.masked(by, range(site.rank(by)), 1))
    size: Any = arguments.get("other")
    if not site.is_padded(size):
        return site.require_unpadded(*arguments.values())
    if "Tensor" not in (op := getattr(aten, name)).overloads() or not size.value.is_integer:
        raise NoRule
    rest = {key: x for key, x in arguments.items() if key not in ("self", "other")}
    site.require_unpadded(*rest.values())
    op = op.Tensor_mode if "rounding_mode" in rest else op.Tensor
    wide = site.widened(arguments["self"])
    return site.cast(site.emit(op, wide, site.count(size.value), **rest))


@_rule("arange")
def _arange(site: Site, end: Any, **arguments: Any) -> None:
    site.require_unpadded(*arguments.values())
    site.require_whole(site.result.shape[0])


def _along(dims_of: Any) -> Rule:
    """For an op that mixes positions along some dims, which then must not be padded."""

    def rule(site: Site, **arguments: Any) -> None:
        x, *rest = arguments.values()
        site.require_unpadded(*rest, *(site.form(x).shape[dim] for dim in dims_of(**arguments)))

    return rule


def _dims(site: Site, x: fx.Node, dim: Any) -> list[int]:
    return [dim] if isinstance(dim, int) else list(dim or range(site.rank(x)))


for _stems, _dims_of in {
    "chunk split split_with_sizes unbind glu topk sort argsort": lambda dim, **_: [dim],
    "flip": lambda dims, **_: dims,
    "layer_norm native_layer_norm rms_norm": lambda **a: range(-len(a["normalized_shape"]), 0),
}.items():
    _rule(_stems)(_along(_dims_of))


@_rule("batch_norm")
def _batch_norm(site: Site, training: bool, **arguments: Any) -> None:
    if training:
        raise NoRule
    site.require_unpadded(site.form(arguments["input"]).shape[1])


def _reduction(identity: Any) -> Rule:
    def rule(site: Site, self: fx.Node, dim: Any = None, other: Any = None, **_: Any) -> None:
        if other is not None:  # it is pointwise, as in `max(x, y)`
            return
        dims = _dims(site, self, dim)
        if stem_of(site.node).startswith("arg") or len(forms_of(site.node)) > 1:
            site.require_single(self, dims[:1])  # or padding would count in the positions found
            site.require_unpadded(site.size(self, dims[1:]))
        site.set(self=site.masked(self, dims, identity))

    return rule


for _stems, _identity in {
    "sum nansum any cumsum count_nonzero": 0,
    "prod all cumprod": 1,
    "amax max argmax logsumexp softmax _softmax _safe_softmax log_softmax _log_softmax": -inf,
    "amin min argmin": inf,
}.items():
    _rule(_stems)(_reduction(_identity))


@_rule("linalg_vector_norm norm")
def _norm(site: Site, self: fx.Node, dim: Any = None, **arguments: Any) -> None:
    if (order := arguments.get("ord", arguments.get("p"))) is not None and not order > 0:
        raise NoRule
    site.set(self=site.masked(self, _dims(site, self, dim), 0))


def _average(site: Site, x: Any, like: fx.Node, dims: list[int], keep: bool, less: Any = 0) -> Any:
    """In float32, since a sum may overflow where a mean does not."""
    total = site.emit(aten.sum.dim_IntList, site.masked(like, dims, 0, x), dims, keep)
    return site.emit(aten.div.Tensor, total, site.count(site.size(like, dims) - less))


@_rule("mean")
def _mean(site: Site, self: fx.Node, dim: Any = None, keepdim: bool = False, **_: Any) -> Any:
    if site.is_padded(site.size(self, dims := _dims(site, self, dim))):
        return site.cast(_average(site, site.widened(self), self, dims, keepdim))
    return None


@_rule("var std")
def _variance(site: Site, self: fx.Node, dim: Any = None, keepdim: bool = False, **a: Any) -> Any:
    if not site.is_padded(site.size(self, dims := _dims(site, self, dim))):
        return None
    if (less := a.get("correction", a.get("unbiased"))) not in (None, 0, 1):
        raise NoRule
    x = site.widened(self)
    apart = site.emit(aten.sub.Tensor, x, _average(site, x, self, dims, True))
    squares = site.emit(aten.mul.Tensor, apart, apart)
    result = _average(site, squares, self, dims, keepdim, 1 if less is None else int(less))
    return site.cast(
        site.emit(aten.sqrt.default, result) if stem_of(site.node) == "std" else result
    )


@_rule("matmul mm bmm addmm baddbmm linear mv dot")
def _product(site: Site, **arguments: Any) -> None:
    stem = stem_of(site.node)
    left, right, *_ = list(arguments)[stem in ("addmm", "baddbmm") :]
    site.require_unpadded(*arguments.values())
    inner = -1 if stem == "linear" or site.rank(arguments[right]) == 1 else -2
    site.set(**{left: site.masked(arguments[left], [-1], 0)})
    site.set(**{right: site.masked(arguments[right], [inner], 0)})


@_rule("einsum")
def _einsum(site: Site, equation: str, tensors: list[fx.Node], **_: Any) -> None:
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if not arrow or ("..." in inputs and "..." not in output):
        raise NoRule

    def summed(letters: str) -> list[int]:
        head, _, tail = letters.partition("...")
        dims = [*enumerate(head), *enumerate(tail, -len(tail))]
        return [dim for dim, letter in dims if letter not in output]

    pairs = zip(tensors, inputs.split(","), strict=True)
    site.set(tensors=[site.masked(x, summed(letters), 0) for x, letters in pairs])


@_rule("scaled_dot_product_attention")
def _attention(
    site: Site, query: Any, key: Any, value: Any, attn_mask: Any, is_causal: bool, **rest: Any
) -> None:
    queries, keys = site.form(query).shape, site.form(key).shape
    site.require_unpadded(*rest.values(), *queries[-1:], *keys[-3:-2] * rest["enable_gqa"])
    if rest["dropout_p"] or (is_causal and (queries[-2] != keys[-2] or attn_mask is not None)):
        raise NoRule
    if not site.is_padded(keys[-2]):
        return
    site.set(key=site.masked(key, [-2], 0), value=site.masked(value, [-2], 0))
    if is_causal:
        site.require_single(key, [-2])
    else:
        real = site.emit(aten.unsqueeze.default, site.real(key, -2), 0)
        if attn_mask is not None and site.form(attn_mask).dtype == torch.bool:
            real = site.emit(aten.logical_and.default, attn_mask, real)
        elif attn_mask is not None:
            real = site.emit(aten.where.ScalarOther, real, attn_mask, -inf)
        site.set(attn_mask=real)


@_rule("conv1d conv2d conv3d convolution")
def _convolution(site: Site, input: fx.Node, weight: fx.Node, **rest: Any) -> None:
    spatial = range(2 - site.rank(weight), 0)
    site.require_unpadded(*site.form(weight).shape, *rest.values())
    if rest.get("transposed"):
        spatial_sizes = (site.form(input).shape[dim] for dim in spatial)
        site.require_unpadded(*spatial_sizes)
    site.require_single(input, spatial)
    site.set(input=site.masked(input, spatial, 0))


@_rule("max_pool1d max_pool2d")
def _max_pool(site: Site, self: fx.Node, **rest: Any) -> None:
    spatial = range(-int(stem_of(site.node)[-2]), 0)
    site.require_unpadded(*rest.values())
    site.require_single(self, spatial)
    site.set(self=site.masked(self, spatial, -inf))


@_rule("avg_pool1d avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d")
def _average_pool(site: Site, self: fx.Node, **rest: Any) -> None:
    spatial = site.form(self).shape[-int(stem_of(site.node)[-2]) :]
    site.require_unpadded(*spatial, *rest.values())


@_rule("pad constant_pad_nd")
def _pad(site: Site, self: fx.Node, pad: list[int], value: Any, mode: str = "constant") -> None:
    dims = [-1 - n // 2 for n, amount in enumerate(pad) if amount != 0]
    site.require_unpadded(pad, value)
    site.require_single(self, dims)
    if mode != "constant" or not all(isinstance(amount, int) and amount >= 0 for amount in pad):
        site.require_unpadded(site.size(self, dims))
    site.set(self=site.masked(self, set(dims), value or 0))


@_rule("cat concat concatenate")
def _cat(site: Site, tensors: list[fx.Node], dim: int) -> None:
    *before, last = (x for x in tensors if site.form(x).shape != (0,))
    site.require_unpadded(*(site.size(x, [dim]) for x in before))
    site.require_single(last, [dim] * bool(before))


@_rule("slice")
def _slice(site: Site, self: fx.Node, dim: int, start: Any, end: Any, step: Any) -> Any:
    size, length = site.form(self).shape[dim], site.result.shape[dim]
    if not start and length == size:
        return None
    site.require_unpadded(start, step)
    site.require_single(self, [dim])
    site.require_whole(length)
    if not start or not site.is_padded(size) or (isinstance(start, int) and start > 0):
        return None
    if not isinstance(start, int) or not isinstance(step, int) or not length.is_Integer:
        raise NoRule
    offsets = site.emit(aten.arange.start_step, 0, int(length) * step, step)
    rows = site.emit(aten.add.Tensor, offsets, site.count(size + start))
    return site.emit(aten.index_select.default, self, dim, rows)


@_rule("select")
def _select(site: Site, self: fx.Node, dim: int, index: Any) -> Any:
    size = site.form(self).shape[dim]
    site.require_single(self, [dim])
    if isinstance(index, Formula):
        site.require_unpadded(index, size)
    elif index < 0 and site.is_padded(size):
        row = site.emit(aten.unsqueeze.default, site.count(size + index), 0)
        return site.emit(
            aten.squeeze.dim, site.emit(aten.index_select.default, self, dim, row), dim
        )
    return None


@_rule("repeat")
def _repeat(site: Site, self: fx.Node, repeats: list[Any]) -> None:
    for size, count in zip(reversed(site.form(self).shape), reversed(repeats), strict=False):
        if size != 1 and count != 1:
            site.require_unpadded(size, count)


@_rule("repeat_interleave")
def _repeat_interleave(site: Site, self: Any = None, repeats: Any = None, **rest: Any) -> None:
    if not isinstance(repeats, int) or rest["dim"] is None:
        raise NoRule
    site.require_unpadded(site.size(self, [rest["dim"]]))


def _indices(site: Site, index: fx.Node, x: fx.Node, dim: int, wraps: bool = False) -> Any:
    """Padding picks row 0. An index past the real rows stays out of range, and so an error."""
    size, rows = site.form(x).shape[dim], index
    if site.form(index).dtype not in (torch.int32, torch.int64):
        raise NoRule
    if site.is_padded(size):
        site.require_single(x, [dim])
        count = site.count(size)
        if wraps:
            is_negative = site.emit(aten.lt.Scalar, rows, 0)
            moved = site.emit(aten.add.Tensor, rows, count)
            rows = site.emit(aten.where.self, is_negative, moved, rows)
        inside = site.emit(aten.ge.Scalar, rows, 0), site.emit(aten.lt.Tensor, rows, count)
        is_inside = site.emit(aten.logical_and.default, *inside)
        rows = site.emit(aten.where.ScalarOther, is_inside, rows, Formula(size))
    return site.masked(index, range(site.rank(index)), 0, rows)


@_rule("embedding")
def _embedding(site: Site, weight: fx.Node, indices: fx.Node, **_: Any) -> None:
    site.set(indices=_indices(site, indices, weight, 0))


@_rule("index_select gather")
def _gather(site: Site, self: fx.Node, dim: int, index: fx.Node, **_: Any) -> None:
    if stem_of(site.node) == "gather":
        pairs = enumerate(zip(site.form(self).shape, site.form(index).shape, strict=True))
        site.require_single(self, [n for n, (a, b) in pairs if a != b])
    site.set(index=_indices(site, index, self, dim))


@_rule("index")
def _index(site: Site, self: fx.Node, indices: list[Any]) -> None:
    given = enumerate(pytree.tree_leaves(indices))
    site.set(indices=[x and _indices(site, x, self, dim, wraps=True) for dim, x in given])
