"""Attention that a model spells out as a product, a softmax and a product."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ktir.dialect.aten import Slot, leaves, substitute
from ktir.passes.torch_to_ktir.bands import (
    Band,
    band_added_by,
    band_hidden_by,
    number_in,
    stripe_of,
)
from ktir.passes.torch_to_ktir.blockwise import Attention, blockwise
from ktir.passes.torch_to_ktir.dtypes import BFLOAT16, DEVICE_FLOATS, FLOAT32, DType
from ktir.passes.torch_to_ktir.table import OPS, idiom
from ktir.passes.torch_to_ktir.tensor import Tensor
from ktir.passes.torch_to_ktir.values import Shape

_PRODUCTS = ("matmul", "bmm", "mm")
_SOFTMAXES = ("softmax", "_softmax", "_safe_softmax")
_CARRIERS = {"to", "_to_copy", "type_as", "clone", "contiguous", "alias", "detach"}
_CARRIERS |= {"view", "reshape", "_unsafe_view", "expand"}
_POINTWISE = {"add", "sub", "mul", "div", "tanh", "clamp", "where", "masked_fill"}


class _Step(NamedTuple):
    """A pointwise op on the scores, such as a scale, a cap, a bias or a mask."""

    name: str
    args: tuple[Any, ...]
    scores: Tensor
    result: Tensor

    @property
    def others(self) -> list[Tensor]:
        return [x for x in leaves(self.args, Tensor) if x is not self.scores and x.rank]

    def replay(self, scores: Tensor, part_of: Callable[[Tensor], Tensor]) -> Tensor:
        args = substitute(self.args, Tensor, lambda x: scores if x is self.scores else part_of(x))
        extras = {"out": Slot(scores.shape, scores.dtype), "builder": scores.builder}
        return OPS[self.name].result(*args, **extras)


def _source(x: Tensor) -> tuple[Tensor, str, tuple[Any, ...]]:
    """A tensor and the op that makes it, looking through casts and through merged batch dims."""
    name, args = x.producer or ("aten.", ())
    stem, first = name.split(".")[1], next(leaves(args, Tensor), x)
    is_alike = first.shape[-2:] == x.shape[-2:] and np.prod(first.shape) == np.prod(x.shape)
    if stem in _CARRIERS and is_alike and first.dtype in DEVICE_FLOATS:
        return _source(first)
    return x, stem, args


def _steps(scores: Tensor) -> tuple[list[_Step], Tensor] | None:
    """The ops that lead from a product to the scores, and that product."""
    x, stem, args = _source(scores)
    if stem in _PRODUCTS:
        return ([], x) if min(arg.rank for arg in args) > 1 else None
    for operand in leaves(args, Tensor) if stem in _POINTWISE and x.producer else ():
        if operand.shape == x.shape and x.producer and (found := _steps(operand)):
            return [*found[0], _Step(x.producer[0], args, operand, x)], found[1]
    return None


def _band(steps: list[_Step], shape: Shape) -> Band | None:
    """That outside which the last step hides the scores, if it does nothing else."""
    *earlier, step = steps
    stem, args = step.name.split(".")[1], step.args
    is_masked = any(each.others for each in earlier)
    if stem == "add" and args[2] == 1 and step.others:
        return band_added_by(step.others[0], shape, is_masked)
    if stem not in ("where", "masked_fill"):
        return None
    test, if_true, if_false = args if stem == "where" else (args[1], args[2], args[0])
    keeps = if_true is step.scores
    band = (stripe := stripe_of(test.host, shape)) and stripe.where(keeps, shape)
    fill = number_in(if_false if keeps else if_true)
    return band_hidden_by(band, fill, shape, step.result.dtype, is_masked)


def _dtype(steps: list[_Step], product: Tensor) -> DType:
    """Exports hold bfloat16 as DL16, which cannot tell its lowest values from -inf."""
    dtypes = {product.dtype, *(step.result.dtype for step in steps)}
    is_masked = any(step.others for step in steps)
    return FLOAT32 if len(dtypes) > 1 or (BFLOAT16 in dtypes and is_masked) else product.dtype


def spelled_out(weights: Tensor, value: Tensor, *, out: Slot) -> Tensor | None:
    _, stem, args = _source(weights)
    if stem not in _SOFTMAXES or args[1] not in (-1, args[0].rank - 1):
        return None
    if min(weights.rank, value.rank) < 2 or not (found := _steps(args[0])):
        return None
    (steps, product), shape = found, weights.shape
    if out.shape[:-1] != shape[:-1] or product.dtype != out.dtype or product.producer is None:
        return None
    band = _band(steps, shape) if steps else None
    steps = steps[:-1] if band else steps

    def spread(x: Tensor, like: Tensor) -> Tensor:
        """With the batch dims of the weights, given a tensor that has those of `x`."""
        rows = x.shape[-2:] if like is product and x.rank > 1 else shape[-2:]
        return x.expand((*like.shape[:-2], *rows)).reshape((*shape[:-2], *rows))

    query, key = (spread(x, product) for x in product.producer[1])
    others = {x: spread(x, step.result) for step in steps for x in step.others}

    def adjust(scores: Tensor, *parts: Tensor) -> Tensor:
        part_of = dict(zip(others, parts, strict=True))
        for step in steps:
            scores = step.replay(scores, lambda x: part_of.get(x, x))
        return scores

    described = (shape, _dtype(steps, product), 1, band or Band(), [*others.values()], adjust)
    whole = Attention(query, key.transpose(), value, *described, stem == "_safe_softmax")
    result = blockwise(whole)[0] if whole.is_long else None
    value.builder.hidden_macs += whole.hidden_macs
    return result


for _name in _PRODUCTS:
    idiom(_name)(spelled_out)
