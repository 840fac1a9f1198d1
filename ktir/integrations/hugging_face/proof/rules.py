"""The labels of each op's results.

Ops that only move spelled positions move their labels, and sums leave out what is hidden. So a
token keeps its label wherever it stands in a chunk, and whatever padding attention does not see.
An op with no rule depends on all of its operands and on their sizes, which is always safe.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import prod
from typing import Any, TypeVar

import torch
from torch import Tensor

from ktir.integrations.hugging_face.proof.labels import (
    HIDDEN,
    ZERO,
    Term,
    Unproven,
    aligned,
    joined,
    moved,
    number,
    of_values,
)


@dataclass
class Op:
    """One call of an operator. Its arguments are by name, with a `Term` for each tensor."""

    name: str
    arguments: dict[str, object]
    results: Sequence[Tensor]
    """The op's results, on the `meta` device."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.results[0].shape)

    @property
    def terms(self) -> list[Term]:
        return [x for x in self._flat() if type(x) is Term]

    @property
    def salt(self) -> int:
        return number(self.name, [x.dtype if type(x) is Term else x for x in self._flat()])

    def _flat(self) -> Iterator[object]:
        for value in self.arguments.values():
            yield from (len(value), *value) if type(value) is list else (value,)


Rule = Callable[..., Tensor | Sequence[Tensor]]
"""A rule takes an op and its arguments, and gives labels for each result, or one set for all."""
_Registered = TypeVar("_Registered", bound=Rule)
RULES: dict[str, Rule] = {}


def _rule(names: str) -> Callable[[_Registered], _Registered]:
    def register(rule: _Registered) -> _Registered:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def opaque(op: Op, **_: object) -> Tensor:
    return joined(op.salt, torch.tensor(1), *(term.whole() for term in op.terms))


@_rule(
    "__and__ __or__ __xor__ rsub floor_divide gelu hardswish hardsigmoid leaky_relu softplus polar"
)
def pointwise(op: Op, **_: object) -> Tensor:
    return joined(op.salt, *aligned(op.terms))


def _term(value: Term | float, like: Op) -> Term:
    if type(value) is Term:
        return value
    dtype = like.results[0].dtype
    return Term((), dtype, of_values(torch.tensor(value, dtype=torch.float64).to(dtype)))


@_rule("add sub")
def _add(op: Op, self: Term, other: Term | float, alpha: float = 1) -> Tensor:
    if alpha != 1 or type(other) is not Term:
        return pointwise(op)
    left, right = aligned([self, other])
    result = torch.where(right == ZERO, left, joined(number(op.name), left, right))
    if op.name == "add":
        return result.masked_fill((left == HIDDEN) | (right == HIDDEN), HIDDEN)
    return result.masked_fill((left == HIDDEN) & (right != HIDDEN), HIDDEN)


@_rule("where")
def _where(op: Op, condition: Term, self: Term | float, other: Term | float) -> Tensor:
    if condition.values is None:
        return pointwise(op)
    test, yes, no = aligned([condition, _term(self, op), _term(other, op)])
    return torch.where(test != ZERO, yes, no)


@_rule("masked_fill")
def _masked_fill(op: Op, self: Term, mask: Term, value: Term | float) -> Tensor:
    return _where(op, mask, value, self)


@_rule("masked_scatter")
def _masked_scatter(op: Op, self: Term, mask: Term, source: Term) -> Tensor:
    """Whole rows that go to known places keep their labels."""
    if mask.values is None or not source.shape or source.shape[-1:] != self.shape[-1:]:
        return opaque(op)
    is_set = mask.values.expand(self.shape)
    old, new = (x.spelled(range(len(x.shape) - 1)).labels for x in (self, source))
    if old.shape[-1] != 1 or new.shape[-1] != 1 or (is_set.any(-1) != is_set.all(-1)).any():
        return opaque(op)
    return old.masked_scatter(is_set[..., :1], new)


@_rule("alias detach clone lift_fresh lift_fresh_copy _to_copy widened")
def _cast(op: Op, **_: object) -> Tensor:
    (x,), dtype = op.terms, op.results[0].dtype
    return x.labels if x.dtype == dtype else moved(x.labels, dtype)


@_rule("expand")
def _expand(op: Op, self: Term, **_: object) -> Tensor:
    rank = len(self.shape)
    sizes = [
        1 if d >= -rank and self.is_closed(d) else op.shape[d] for d in range(-len(op.shape), 0)
    ]
    return self.labels.expand(sizes)


@_rule("copy")
def _copy(op: Op, self: Term, src: Term, **_: object) -> Tensor:
    labels = _expand(op, src)
    return labels if src.dtype == self.dtype else moved(labels, self.dtype)


@_rule("fill zero")
def _fill(op: Op, self: Term, value: Term | float = 0) -> Tensor:
    return moved(_term(value, op).labels, self.dtype).expand(self.labels.shape)


@_rule("view _unsafe_view _reshape_alias unsqueeze squeeze")
def _reshape(op: Op, self: Term, **_: object) -> Tensor:
    """Dims that merge or split form a group, which stays closed only if all of it was."""
    if 0 in op.shape or op.results[0].dtype != self.dtype:
        return opaque(op)
    before, after = ([*accumulate(shape, lambda a, b: a * b)] for shape in (self.shape, op.shape))
    ends = sorted({*before} & {*after})

    def group(elements: int) -> int:
        return int(next(end for end in ends if end >= elements))

    spelled = {group(before[d]) for d, size in enumerate(self.labels.shape) if size > 1}
    labels = self.spelled(d for d, n in enumerate(before) if spelled and group(n) in spelled).labels
    sizes = [n if spelled and group(after[d]) in spelled else 1 for d, n in enumerate(op.shape)]
    closed = [size for size, kept in zip(op.shape, sizes, strict=True) if size != kept]
    return moved(labels.reshape(sizes), closed)


@_rule("permute")
def _permute(op: Op, self: Term, dims: list[int]) -> Tensor:
    return moved(self.labels.permute(dims), dims)


@_rule("transpose t")
def _transpose(op: Op, self: Term, dim0: int = 0, dim1: int = -1) -> Tensor:
    return moved(self.labels.transpose(dim0, dim1), dim0, dim1)


def _part(x: Term, dim: int, part: slice) -> Tensor:
    if not x.is_closed(dim):
        return x.labels[(slice(None),) * (dim % len(x.shape)) + (part,)]
    taken = range(x.shape[dim])[part]
    return x.labels if len(taken) == x.shape[dim] else moved(x.labels, dim, taken)


@_rule("slice")
def _slice(op: Op, self: Term, dim: int, start: int | None, end: int | None, step: int) -> Tensor:
    return _part(self, dim, slice(start, end, step))


@_rule("select")
def _select(op: Op, self: Term, dim: int, index: int) -> Tensor:
    return moved(_part(self, dim, slice(index, index + 1 or None)).squeeze(dim), dim)


@_rule("split split_with_sizes unbind")
def _split(op: Op, self: Term, dim: int, **_: object) -> list[Tensor]:
    if op.name == "unbind":
        return [_select(op, self, dim, n) for n in range(len(op.results))]
    ends = [0, *accumulate(each.shape[dim] for each in op.results)]
    return [_part(self, dim, slice(*ends[n : n + 2])) for n in range(len(op.results))]


def _side_by_side(terms: Sequence[Term], dim: int) -> list[Tensor]:
    """Gives labels that are spelled along a dim, and that have one shape along the others."""
    dim = dim % len(terms[0].shape) - len(terms[0].shape)
    return aligned([x.spelled([dim]) for x in terms], skip=[dim])


@_rule("cat stack")
def _cat(op: Op, tensors: list[Term], dim: int) -> Tensor:
    if op.name == "stack":
        return torch.stack(aligned(tensors), dim)
    terms = [x for x in tensors if x.shape != (0,) and x.shape[dim]]
    if len(terms) < 2:
        return terms[0].labels if terms else opaque(op)
    if any(x.is_closed(dim) for x in terms) and all(x.labels.shape[dim] == 1 for x in terms):
        return joined(op.salt, *aligned([x.folded([dim]) for x in terms]))
    return torch.cat(_side_by_side(terms, dim), dim)


@_rule("constant_pad_nd")
def _pad(op: Op, self: Term, pad: list[int], value: float) -> Tensor:
    dims = {-1 - n // 2 for n, amount in enumerate(pad) if amount}
    return torch.constant_pad_nd(self.spelled(dims).labels, pad, int(_term(value, op).labels))


@_rule("repeat")
def _repeat(op: Op, self: Term, repeats: list[int]) -> Tensor:
    dims = [dim for dim in range(-len(self.shape), 0) if repeats[dim] != 1]
    return self.spelled(dims).labels.repeat(repeats)


@_rule("index_copy")
def _index_copy(op: Op, self: Term, dim: int, index: Term, source: Term) -> Tensor:
    if index.values is None:
        return opaque(op)
    old, new = _side_by_side([self, source], dim)
    return old.index_copy(dim, index.values, new)


@_rule("paged_read")
def _paged_read(op: Op, pool: Term, slots: Term) -> Tensor:
    return pool.spelled([1]).labels[:, slots.values].transpose(0, 1)


@_rule("paged_write")
def _paged_write(op: Op, pool: Term, slots: Term, rows: Term, **_: object) -> Tensor:
    assert slots.values is not None
    old, new = aligned([pool.spelled([1]), rows.spelled([0, 2])], skip=[-4, -2])
    return old.index_copy(1, slots.values.flatten(), new.transpose(0, 1).flatten(1, 2))


def _rows(table: Term, index: Term) -> Tensor:
    """Gives the labels of `table[index]`, for indices whose values are not known."""
    return joined(1, index.labels, table.whole())[(..., *[None] * (len(table.shape) - 1))]


@_rule("embedding")
def _embedding(op: Op, weight: Term, indices: Term, **_: object) -> Tensor:
    if indices.values is not None and (indices.values >= weight.shape[0]).any():
        raise Unproven("a position lies past the end of its table")
    return _rows(weight, indices)


@_rule("view_as_complex")
def _paired(op: Op, self: Term) -> Tensor:
    return joined(op.salt, self.folded([-1]).labels[..., 0])


@_rule("one_hot view_as_real")
def _with_new_dim(op: Op, self: Term, **_: object) -> Tensor:
    return joined(op.salt, self.labels)[..., None]


@_rule("index_select")
def _index_select(op: Op, self: Term, dim: int, index: Term) -> Tensor:
    if index.values is not None:
        return self.spelled([dim]).labels.index_select(dim, index.values)
    return _rows(self, index) if dim == 0 and index.shape else opaque(op)


@_rule("index")
def _index(op: Op, self: Term, indices: list[Term | None]) -> Tensor:
    given = [x for x in indices if x is not None]
    if any(x.dtype in (torch.bool, torch.uint8) for x in given):
        return opaque(op)
    if any(x.values is None for x in given):
        return _rows(self, given[0]) if len(indices) == 1 else opaque(op)
    labels = self.spelled(dim for dim, x in enumerate(indices) if x is not None).labels
    return labels[tuple(slice(None) if x is None else x.values for x in indices)]


@_rule("""
    sum mean prod amin min argmax argmin any all var std var_mean logsumexp linalg_vector_norm topk
    sort cumsum cumprod glu log_softmax _log_softmax gather scatter scatter_add flip roll
    layer_norm native_layer_norm rms_norm _fused_rms_norm
""")
def _along(op: Op, **arguments: Any) -> Tensor:
    """Labels an op that mixes positions along some dims, and treats the other dims alike."""
    if "other" in arguments:
        return pointwise(op)
    rank, dims = len(op.terms[0].shape), arguments.get("dim", arguments.get("dims"))
    if "normalized_shape" in arguments:
        dims = range(-len(arguments["normalized_shape"]), 0)
    if not rank or not (dims := [dims] if isinstance(dims, int) else dims):
        return opaque(op)
    dims = [dim % rank - rank for dim in dims]
    terms = [x.folded(dims) for x in op.terms]
    if "index" in arguments and len({x.shape for x in terms}) > 1:
        return opaque(op)
    labels = joined(op.salt, *aligned(terms))
    return labels if len(op.shape) == rank else labels.squeeze(dims)


def _unhidden(labels: Tensor, dim: int) -> Tensor:
    """Gives a label for the set of those that are not hidden, or else for their number."""
    is_hidden = labels == HIDDEN
    total = joined(1, labels).masked_fill(is_hidden, 0).sum(dim, keepdim=True)
    return total + is_hidden.all(dim, keepdim=True) * number(labels.shape[dim])


@_rule("max amax maximum")
def _max(op: Op, self: Term, **rest: object) -> Tensor | list[Tensor]:
    if "other" in rest:
        left, right = aligned(op.terms)
        return pointwise(op).masked_fill((left == HIDDEN) & (right == HIDDEN), HIDDEN)
    result, dim = _along(op, **op.arguments), rest.get("dim")
    dim = dim[0] if isinstance(dim, list) and len(dim) == 1 else dim
    if not isinstance(dim, int) or not self.shape or self.is_closed(dim):
        return result
    largest = joined(op.salt, _unhidden(self.labels, dim))
    return [largest if rest["keepdim"] else largest.squeeze(dim), result][: len(op.results)]


@_rule("softmax _softmax _safe_softmax")
def _softmax(op: Op, self: Term, dim: int, **_: object) -> Tensor:
    if not self.shape or self.is_closed(dim):
        return _along(op, **op.arguments)
    is_hidden = self.labels == HIDDEN
    result = joined(op.salt, self.labels, _unhidden(self.labels, dim))
    return result.masked_fill(is_hidden & ~is_hidden.all(dim, keepdim=True), ZERO)


def _product(salt: int, left: Term, right: Term) -> Tensor:
    """Labels a matmul. Where the inner dim is spelled, labels multiply too, so zeros drop out."""
    if left.is_closed(-1) or right.is_closed(-2):
        return joined(salt, *aligned([left.folded([-1]), right.folded([-2])], skip=[-2, -1]))
    a, b = aligned([left, right], skip=[-2, -1])
    return joined(salt, a @ moved(b, "right"))


@_rule("matmul mm bmm routed_product")
def _matmul(op: Op, **_: object) -> Tensor:
    left, right = op.terms
    is_plain = min(len(left.shape), len(right.shape)) > 1
    return _product(op.salt, left, right) if is_plain else opaque(op)


@_rule("addmm baddbmm")
def _addmm(op: Op, **_: object) -> Tensor:
    bias, left, right = op.terms
    product = Term(op.shape, left.dtype, _product(op.salt, left, right))
    return joined(op.salt, *aligned([product, bias]))


@_rule("linear narrow_product")
def _linear(op: Op, rows: Term | None = None, **_: object) -> Tensor:
    x, weight, *rest = op.terms
    if len(weight.shape) != 2 or any(len(each.shape) > 1 for each in rest if each is not rows):
        return opaque(op)
    tokens = aligned([each.folded([-1]) for each in (x, rows) if each is not None])
    return joined(op.salt, *tokens, *(each.whole() for each in (weight, *rest) if each is not rows))


@_rule("grouped_product")
def _grouped_product(op: Op, **_: object) -> Tensor:
    x, *weights = op.terms
    return joined(op.salt, *aligned([x.folded([-1])]), *(each.whole() for each in weights))


@_rule("scaled_dot_product_attention")
def _attention(
    op: Op,
    query: Term,
    key: Term,
    value: Term,
    attn_mask: Term | None,
    is_causal: bool,
    **rest: object,
) -> Tensor:
    """Each query depends on the set of keys that it sees, each with its value and its bias."""
    if rest["dropout_p"]:
        return opaque(op)
    grouped = [x.folded([-3]) if rest["enable_gqa"] else x for x in (key, value)]
    terms = [x.folded([-1]).spelled([-2]) for x in (query, *grouped)]
    if attn_mask is not None:
        terms.append(attn_mask.spelled(range(-min(len(attn_mask.shape), 2), 0)))
    queries, keys, values, *mask = aligned(terms, skip=[-2, -1])
    pairs = joined(1, keys, values).mT
    seen = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool)
    seen = seen.tril() if is_causal else seen
    blind = 0
    if attn_mask is not None and attn_mask.dtype == torch.bool and attn_mask.values is not None:
        seen = seen & attn_mask.values
    elif mask:
        # Where a bias hides every key, each of them has some weight after all.
        seen, blind = seen & (mask[0] != HIDDEN), number(key.shape[-2])
        pairs = joined(1, pairs, mask[0])
    total = seen.long() @ pairs.mT if pairs.shape[-2] == 1 else (seen * pairs).sum(-1, keepdim=True)
    total = total + ~seen.any(-1, keepdim=True) * blind
    return joined(number(rest["scale"], rest["enable_gqa"]), queries, total)


def after_write(alias: Term, geometry: Tensor, written: Term, place: Tensor) -> Tensor:
    """Gives the labels of a tensor whose memory was written through another view of it.

    `geometry` and `place` are the two on `meta`. If the tensor covers all of that memory, the dims
    that the view takes whole are still treated alike, as the tokens are by `h[..., 5] = 0`.
    """
    own, others = ([*zip(x.shape, x.stride(), strict=True)] for x in (geometry, place))
    is_dense = prod(alias.shape) * geometry.itemsize == geometry.untyped_storage().nbytes()
    shared = [x for x in own if is_dense and x[0] > 1 and x[1] and others.count(x) == 1]
    rest = [[d for d, x in enumerate(dims) if x not in shared] for dims in (own, others)]
    old, new = alias.folded(rest[0]), written.folded(rest[1])
    if not alias.labels.any():  # Blank memory is alike at every position.
        old = Term(old.shape, old.dtype, torch.full([1] * len(old.shape), ZERO))
    labels = new.labels.permute([*map(others.index, shared), *rest[1]])
    sizes = iter(labels.shape)
    labels = labels.reshape([next(sizes) if x in shared else 1 for x in own])
    steps = [x for dims in (own, others) for x in dims if x not in shared and x[0] > 1]
    salt = number(steps, geometry.storage_offset(), place.storage_offset())
    return joined(salt, *aligned([old, Term(old.shape, old.dtype, labels)]))
