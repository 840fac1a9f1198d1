"""How each op is made exact for padded sizes, which follows from the `dims` in its record.

A rule takes that description, a `Site` and the op's arguments by name. It changes those through
the site, or returns a node to stand for the op's result, or raises `NoRule`.
"""

from functools import singledispatch
from math import inf

import torch
from torch import fx

from ktir.frontend.torch_private import pytree
from ktir.frontend.varying.padding import NoRule, arguments_of, dims_of, forms_of
from ktir.frontend.varying.site import Site
from ktir.frontend.varying.template import Formula
from ktir.passes.torch_to_ktir.dims import (
    Along,
    Arange,
    Attention,
    AttentionGradient,
    ClassLoss,
    Concatenation,
    Constant,
    Convolution,
    ConvolutionGradient,
    Dims,
    Einsum,
    Expand,
    Gather,
    Index,
    Interleave,
    Lookup,
    LookupGradient,
    Loss,
    MaxPool,
    Mean,
    Norm,
    Pad,
    Permutation,
    Pointwise,
    Positionwise,
    Product,
    Quotient,
    Reduction,
    Repeat,
    Reshape,
    Scatter,
    Select,
    Slice,
    Split,
    Triangle,
    Variance,
)

aten = torch.ops.aten

Integer = int | Formula


def make_exact(site: Site) -> fx.Node | None:
    """Apply the rule of the site's op."""
    return _rule(dims_of(site.node), site, **arguments_of(site.node))


@singledispatch
def _rule(kind: Dims, site: Site, /, **_: object) -> fx.Node | None:
    raise NoRule


@_rule.register(Scatter)
def _scatter(kind: Scatter, site: Site, /, **_: object) -> None:
    raise NoRule


@_rule.register(Positionwise | Reshape | Permutation | Expand)
def _positionwise(kind: Dims, site: Site, /, **_: object) -> None:
    """Sizes among its arguments only give its shape."""


@_rule.register(Triangle)
def _triangle(kind: Triangle, site: Site, /, self: fx.Node, diagonal: Integer) -> None:
    site.require_unpadded(diagonal)
    site.require_single(self, [-2, -1])


@_rule.register(Constant)
def _constant(kind: Constant, site: Site, /, size: object = None, **arguments: object) -> None:
    site.require_unpadded(*arguments.values())


@_rule.register(Pointwise)
def _pointwise(kind: Pointwise, site: Site, /, **arguments: object) -> fx.Node | None:
    other = arguments.get("other")
    is_divisor = isinstance(kind, Quotient)
    if is_divisor and isinstance(other, fx.Node) and not site.form(other).dtype.is_floating_point:
        site.set(other=site.masked(other, range(site.rank(other)), 1))
    if not isinstance(other, Formula) or not site.is_padded(other):
        site.require_unpadded(*arguments.values())
        return None
    # A size is an operand, as in `x / n`, so the real one must come in as a tensor.
    op, x = getattr(site.node.target, "overloadpacket"), arguments.get("self")  # noqa: B009
    if "Tensor" not in op.overloads() or not other.value.is_integer or not isinstance(x, fx.Node):
        raise NoRule
    rest = {key: value for key, value in arguments.items() if key not in ("self", "other")}
    site.require_unpadded(*rest.values())
    op = op.Tensor_mode if "rounding_mode" in rest else op.Tensor
    return site.cast(site.emit(op, site.widened(x), site.count(other.value), **rest))


@_rule.register(Arange)
def _arange(kind: Arange, site: Site, /, end: Integer, **arguments: object) -> None:
    site.require_unpadded(*arguments.values())


def _mixed(kind: Along, site: Site) -> list[int]:
    arguments = arguments_of(site.node).values()
    return list(kind.mixed(*(site.form(x) if isinstance(x, fx.Node) else x for x in arguments)))


@_rule.register(Along)
def _along(kind: Along, site: Site, /, **arguments: object) -> None:
    (name, x), *rest = arguments.items()
    assert isinstance(x, fx.Node)
    dims = _mixed(kind, site) if site.rank(x) else []
    site.require_unpadded(rest)
    if kind.identity is None:
        site.require_unpadded(*(site.form(x).shape[dim] for dim in dims))
        return
    if any(isinstance(each, fx.Node) for each in pytree.tree_leaves(rest)):
        site.require_unpadded(*(site.form(x).shape[dim] for dim in dims))  # only `x` is masked
    if isinstance(kind, Reduction) and kind.gives_positions:
        site.require_single(x, dims[:1])  # or padding would count in the positions found
        site.require_unpadded(site.size(x, dims[1:]))
    site.set(**{name: site.masked(x, dims, kind.identity)})


@_rule.register(Norm)
def _norm(
    kind: Norm,
    site: Site,
    /,
    self: fx.Node,
    dim: list[int] | None = None,
    **arguments: float | None,
) -> None:
    if (order := arguments.get("ord", arguments.get("p"))) is not None and not order > 0:
        raise NoRule
    site.set(self=site.masked(self, dim or range(site.rank(self)), 0))


def _average(
    site: Site, x: fx.Node, like: fx.Node, dims: list[int], keep: bool, less: int = 0
) -> fx.Node:
    """Averages the real elements. Pass float32, since a sum may overflow where a mean won't."""
    total = site.emit(aten.sum.dim_IntList, site.masked(like, dims, 0, x), dims, keep)
    return site.emit(aten.div.Tensor, total, site.count(site.size(like, dims) - less))


@_rule.register(Mean)
def _mean(
    kind: Mean, site: Site, /, self: fx.Node, keepdim: bool = False, **_: object
) -> fx.Node | None:
    if site.is_padded(site.size(self, dims := _mixed(kind, site))):
        return site.cast(_average(site, site.widened(self), self, dims, keepdim))
    return None


@_rule.register(Variance)
def _variance(
    kind: Variance, site: Site, /, self: fx.Node, keepdim: bool = False, **a: float | None
) -> fx.Node | None:
    site.require_unpadded(*a.values())
    if not site.is_padded(site.size(self, dims := _mixed(kind, site))):
        return None
    if (less := a.get("correction", a.get("unbiased"))) not in (None, 0, 1):
        raise NoRule
    x = site.widened(self)
    apart = site.emit(aten.sub.Tensor, x, _average(site, x, self, dims, True))
    squares = site.emit(aten.mul.Tensor, apart, apart)
    result = _average(site, squares, self, dims, keepdim, 1 if less is None else int(less))
    return site.cast(site.emit(aten.sqrt.default, result) if kind.root else result)


@_rule.register(Loss)
def _loss(kind: Loss, site: Site, /, reduction: int, **arguments: object) -> fx.Node | None:
    """Each element's loss is worked out, and then the real ones are added up."""
    site.require_unpadded(*arguments.values())
    tensors = {name: x for name, x in arguments.items() if isinstance(x, fx.Node)}
    x = tensors["self"]
    shape, dims = site.form(x).shape, list(range(site.rank(x)))
    if site.form(tensors["target"]).shape != shape:
        raise NoRule
    # PyTorch checks that a probability is one, so it must not see the padding.
    site.set(**{name: site.masked(tensors[name], dims, 0) for name in ("self", "target")})
    if reduction == Loss.NONE:
        return None
    site.set(reduction=Loss.NONE)
    each = site.changed()
    each = site.emit(aten.to.dtype, each, torch.promote_types(site.result.dtype, torch.float32))
    if reduction == Loss.MEAN:
        return site.cast(_average(site, each, x, dims, False))
    return site.cast(site.emit(aten.sum.default, site.masked(x, dims, 0, each)))


@_rule.register(ClassLoss)
def _class_loss(
    kind: ClassLoss, site: Site, /, self: fx.Node, target: fx.Node, ignore_index: int, **a: object
) -> None:
    """The padding gets the label that the loss leaves out, of its count as of its sum."""
    if site.form(target).dtype != torch.int64:
        raise NoRule
    site.require_unpadded(site.size(self, [min(site.rank(self) - 1, 1)]), ignore_index, a)
    site.set(target=site.masked(target, range(site.rank(target)), ignore_index))


@_rule.register(Product)
def _product(kind: Product, site: Site, /, **arguments: fx.Node) -> None:
    left, right, *_ = list(arguments)[kind.left :]
    site.require_unpadded(*arguments.values())
    inner = -1 if kind.transposed or site.rank(arguments[right]) == 1 else -2
    site.set(**{left: site.masked(arguments[left], [-1], 0)})
    site.set(**{right: site.masked(arguments[right], [inner], 0)})


@_rule.register(Einsum)
def _einsum(
    kind: Einsum, site: Site, /, equation: str, tensors: list[fx.Node], **_: object
) -> None:
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if not arrow or ("..." in inputs and "..." not in output):
        raise NoRule

    def summed(letters: str) -> list[int]:
        head, _, tail = letters.partition("...")
        dims = [*enumerate(head), *enumerate(tail, -len(tail))]
        return [dim for dim, letter in dims if letter not in output]

    pairs = zip(tensors, inputs.split(","), strict=True)
    site.set(tensors=[site.masked(x, summed(letters), 0) for x, letters in pairs])


@_rule.register(Attention | AttentionGradient)
def _attention(
    kind: Dims,
    site: Site,
    /,
    query: fx.Node,
    key: fx.Node,
    value: fx.Node,
    attn_mask: fx.Node | None,
    is_causal: bool,
    **rest: object,
) -> None:
    queries, keys = site.form(query).shape, site.form(key).shape
    is_kernel = "enable_gqa" not in rest  # which may always share heads, and takes no booleans
    site.require_unpadded(*rest.values(), *queries[-1:])
    site.require_unpadded(*keys[-3:-2] * bool(is_kernel or rest["enable_gqa"]))
    if rest["dropout_p"] or (is_causal and (queries[-2] != keys[-2] or attn_mask is not None)):
        raise NoRule
    if isinstance(kind, AttentionGradient):  # which is a sum over the queries
        for name, x in (rest | {"query": query}).items():
            if isinstance(x, fx.Node):
                site.set(**{name: site.masked(x, [2], 0)})
        attn_mask = attn_mask and site.masked(attn_mask, [-2], 0)
    if not site.is_padded(keys[-2]):
        site.set(attn_mask=attn_mask)
        return
    site.set(key=site.masked(key, [-2], 0), value=site.masked(value, [-2], 0))
    if is_causal:
        site.require_single(key, [-2])
        return
    real = site.emit(aten.unsqueeze.default, site.real(key, -2), 0)
    if attn_mask is None and is_kernel:
        attn_mask = site.emit(aten.zeros.default, [1, 1], dtype=site.form(query).dtype)
    if attn_mask is not None and not is_kernel and site.form(attn_mask).dtype == torch.bool:
        real = site.emit(aten.logical_and.default, attn_mask, real)
    elif attn_mask is not None:
        real = site.emit(aten.where.ScalarOther, real, attn_mask, -inf)
    site.set(attn_mask=real)


@_rule.register(Convolution)
def _convolution(
    kind: Convolution, site: Site, /, input: fx.Node, weight: fx.Node, **rest: object
) -> None:
    spatial = range(2 - site.rank(weight), 0)
    site.require_unpadded(*site.form(weight).shape, *rest.values())
    if rest.get("transposed"):
        spatial_sizes = (site.form(input).shape[dim] for dim in spatial)
        site.require_unpadded(*spatial_sizes)
    site.require_single(input, spatial)
    site.require_whole(spatial)
    site.set(input=site.masked(input, spatial, 0))


@_rule.register(ConvolutionGradient)
def _convolution_gradient(
    kind: ConvolutionGradient,
    site: Site,
    /,
    grad_output: fx.Node,
    input: fx.Node,
    weight: fx.Node,
    **rest: object,
) -> None:
    spatial = range(2, site.rank(weight))
    site.require_unpadded(*site.form(weight).shape, *rest.values())
    for name, x in ("grad_output", grad_output), ("input", input):
        site.require_unpadded(site.size(x, spatial if rest["transposed"] else ()))
        site.require_single(x, spatial)
        site.set(**{name: site.masked(x, [0, *spatial], 0)})


@_rule.register(MaxPool)
def _max_pool(kind: MaxPool, site: Site, /, self: fx.Node, **rest: object) -> None:
    spatial = _mixed(kind, site)
    site.require_unpadded(*rest.values())
    site.require_single(self, spatial)
    site.require_whole(spatial)
    site.set(self=site.masked(self, spatial, -inf))


@_rule.register(Pad)
def _pad(
    kind: Pad,
    site: Site,
    /,
    self: fx.Node,
    pad: list[Integer],
    value: float | None,
    mode: str = "constant",
) -> None:
    dims = [-1 - n // 2 for n, amount in enumerate(pad) if amount != 0]
    # What is added at the end may vary, since the padding before it gets the same value.
    site.require_unpadded(pad[::2], value)
    site.require_single(self, dims)
    site.require_whole(dims)
    if mode != "constant":
        site.require_unpadded(pad, site.size(self, dims))
    site.set(self=site.masked(self, set(dims), value or 0))


@_rule.register(Concatenation)
def _cat(kind: Concatenation, site: Site, /, tensors: list[fx.Node], dim: int) -> None:
    *before, last = (x for x in tensors if site.form(x).shape != (0,))
    site.require_unpadded(*(site.size(x, [dim]) for x in before))
    site.require_single(last, [dim] * bool(before))
    site.require_whole([dim] * bool(before))


@_rule.register(Split)
def _split(kind: Split, site: Site, /, self: fx.Node, dim: int, **_: object) -> None:
    """Each piece that holds anything must start where it would without padding."""
    pieces = [form.shape[dim] for form in forms_of(site.node)]
    if sum(pieces) != (size := site.form(self).shape[dim]):
        site.require_unpadded(size, *pieces)
    site.require_single(self, [dim])
    site.require_whole([dim])
    site.require_unpadded(*(sum(pieces[:n]) for n, piece in enumerate(pieces) if piece != 0))


@_rule.register(Slice)
def _slice(
    kind: Slice,
    site: Site,
    /,
    self: fx.Node,
    dim: int,
    start: Integer | None,
    end: Integer | None,
    step: Integer,
) -> fx.Node | None:
    size, length = site.form(self).shape[dim], site.result.shape[dim]
    if not start and length == size:
        return None
    site.require_unpadded(start, step)
    site.require_single(self, [dim])
    site.require_whole([dim])
    if not start or not site.is_padded(size) or (isinstance(start, int) and start > 0):
        return None
    if not isinstance(start, int) or not isinstance(step, int) or not length.is_Integer:
        raise NoRule
    offsets = site.emit(aten.arange.start_step, 0, int(length) * step, step)
    rows = site.emit(aten.add.Tensor, offsets, site.count(size + start))
    return site.emit(aten.index_select.default, self, dim, rows)


@_rule.register(Select)
def _select(kind: Select, site: Site, /, self: fx.Node, dim: int, index: Integer) -> fx.Node | None:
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


@_rule.register(Repeat)
def _repeat(kind: Repeat, site: Site, /, self: fx.Node, repeats: list[Integer]) -> None:
    for size, count in zip(reversed(site.form(self).shape), reversed(repeats), strict=False):
        if size != 1 and count != 1:
            site.require_unpadded(size, count)


@_rule.register(Interleave)
def _repeat_interleave(
    kind: Interleave, site: Site, /, self: fx.Node, repeats: Integer, dim: int | None, **_: object
) -> None:
    if not isinstance(repeats, int) or dim is None:
        raise NoRule
    site.require_unpadded(site.size(self, [dim]))


def _indices(site: Site, index: fx.Node, x: fx.Node, dim: int, wraps: bool = False) -> fx.Node:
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


@_rule.register(Lookup)
def _embedding(kind: Lookup, site: Site, /, weight: fx.Node, indices: fx.Node, **_: object) -> None:
    site.set(indices=_indices(site, indices, weight, 0))


@_rule.register(LookupGradient)
def _embedding_gradient(
    kind: LookupGradient, site: Site, /, grad_output: fx.Node, indices: fx.Node, **rest: object
) -> None:
    if rest["scale_grad_by_freq"]:
        raise NoRule
    site.require_unpadded(*rest.values())
    dims = range(site.rank(indices))
    site.set(grad_output=site.masked(grad_output, dims, 0), indices=site.masked(indices, dims, 0))


@_rule.register(Gather)
def _gather(
    kind: Gather, site: Site, /, self: fx.Node, dim: int, index: fx.Node, **_: object
) -> None:
    if site.rank(index) == site.rank(self) and site.result.shape == site.form(index).shape:
        pairs = enumerate(zip(site.form(self).shape, site.form(index).shape, strict=True))
        site.require_single(self, [n for n, (a, b) in pairs if a != b])
    site.set(index=_indices(site, index, self, dim))


@_rule.register(Index)
def _index(kind: Index, site: Site, /, self: fx.Node, indices: list[fx.Node | None]) -> None:
    given = enumerate(pytree.tree_leaves(indices))
    site.set(indices=[x and _indices(site, x, self, dim, wraps=True) for dim, x in given])
