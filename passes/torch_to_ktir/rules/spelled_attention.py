"""Attention that a model spells out as a product, a softmax and a product."""

from math import inf, prod
from typing import Any, NamedTuple

import numpy as np

from ktir.dialect.aten import Slot, leaves
from ktir.dialect.attention import Band
from ktir.passes.torch_to_ktir.bands import (
    band_added_by,
    band_hidden_by,
    number_in,
    split_mask,
    stripe_of,
)
from ktir.passes.torch_to_ktir.dtypes import BOOL, DEVICE_FLOATS, FLOAT32
from ktir.passes.torch_to_ktir.quantize import scheme_for
from ktir.passes.torch_to_ktir.rules.attention import attend
from ktir.passes.torch_to_ktir.scores import WIDEN, Change, Scores
from ktir.passes.torch_to_ktir.table import idiom
from ktir.passes.torch_to_ktir.tensor import Operand, Tensor
from ktir.passes.torch_to_ktir.values import Shape

_PRODUCTS = ("matmul", "bmm", "mm")
_SOFTMAXES = ("softmax", "_softmax", "_safe_softmax")
_CARRIERS = {"to", "_to_copy", "type_as", "clone", "contiguous", "alias", "detach"}
_CARRIERS |= {"view", "reshape", "_unsafe_view", "expand"}
_POINTWISE = {"add", "sub", "mul", "div", "tanh", "clamp", "where", "masked_fill"}


class _Step(NamedTuple):
    """A pointwise op on the scores, such as a scale, a cap, a bias or a mask."""

    change: Change
    result: Tensor


def _source(x: Tensor) -> tuple[Tensor, str, tuple[Any, ...]]:
    """Traces a tensor back through casts and merged batch dims, and gives it with its op."""
    name, args = x.producer or ("aten.", ())
    stem, first = name.split(".")[1], next(leaves(args, Tensor), x)
    is_alike = first.shape[-2:] == x.shape[-2:] and prod(first.shape) == prod(x.shape)
    if stem in _CARRIERS and is_alike and first.dtype in DEVICE_FLOATS:
        return _source(first)
    return x, stem, args


def _change(stem: str, args: tuple[Any, ...], scores: Tensor) -> Change | None:
    """States an op on the scores as a step of `ktir.attention`, if there is such a step."""
    marked: list[Any] = [stem, *("scores" if arg is scores else arg for arg in args)]
    match marked:
        case ("add", "scores", other, 1) | ("add", other, "scores", 1):
            return Change("add", (other,))
        case ("mul", "scores", other) | ("mul", other, "scores"):
            return Change("mul", (other,))
        case ("sub", "scores", other, 1) | ("div", "scores", other):
            return Change(stem, (other,))
        case "tanh", "scores":
            return Change("tanh")
        case "clamp", "scores", int() | float() | None as low, int() | float() | None as high:
            return Change("clip", (-inf if low is None else low, inf if high is None else high))
        case "where", test, "scores", fill:
            return Change("keep", (test, fill))
        case ("where", test, fill, "scores") | ("masked_fill", "scores", test, fill):
            return Change("hide", (test, fill))
    return None


def _steps(scores: Tensor) -> tuple[list[_Step], Tensor] | None:
    """Finds the ops that lead from a product to the scores, and that product."""
    x, stem, args = _source(scores)
    if stem in _PRODUCTS:
        return ([], x) if min(arg.rank for arg in args) > 1 else None
    for operand in leaves(args, Tensor) if stem in _POINTWISE else ():
        change = _change(stem, args, operand) if operand.shape == x.shape else None
        if change and (found := _steps(operand)):
            return [*found[0], _Step(change, x)], found[1]
    return None


def _band(steps: list[_Step], shape: Shape) -> Band | None:
    """Finds the band outside which the last step hides the scores, if it does nothing else."""
    *earlier, (change, result) = steps
    is_masked = any(x.rank for step in earlier for x in step.change.operands)
    match change:
        case "add", (Tensor() as mask,):
            return band_added_by(mask, shape, is_masked)
        case "keep" | "hide", (Tensor() as test, fill):
            stripe = stripe_of(test.host, shape)
            band = stripe and stripe.where(change.name == "keep", shape)
            return band_hidden_by(band, number_in(fill), shape, result.dtype, is_masked)
    return None


def _stated(step: _Step, shape: Shape) -> Change:
    """Gives a step's arguments the dtype of its result, and the batch dims of the softmax."""
    change, result = step

    def stated(position: int, x: Operand) -> Operand:
        is_test = change.step.tests and not position
        if not is_test and (number := number_in(x)) is not None:
            if not change.step.tests:
                return number
            with np.errstate(over="ignore"):  # a fill takes the scores' dtype
                return float(np.asarray(number).astype(result.dtype))
        assert isinstance(x, Tensor)
        whole = x.to(BOOL if is_test else result.dtype).expand(result.shape)
        return whole.reshape(shape)

    return change._replace(arguments=tuple(stated(*each) for each in enumerate(change.arguments)))


def _hides_for_good(change: Change) -> bool:
    return change.name == "keep" and number_in(change.arguments[1]) == -inf


def _hides_by(change: Change, test: Tensor) -> bool:
    """Tells whether a change hides the scores by this very test.

    A bucket hides its padding from the softmax, and then clears it for the product as well.
    """
    own = change.operands[0].host if _hides_for_good(change) else None
    return own is not None and own is test.host


def _take_masks(steps: list[_Step], shape: Shape) -> tuple[Band, list[Change]]:
    """Removes the last steps that only hide keys, and gives them as a band and the other masks."""
    band, masks = Band(), list[Change]()
    if steps and (last := _band(steps, shape)):
        band = last
        steps.pop()
    while steps and _hides_for_good(steps[-1].change):
        own, tests = split_mask(_stated(steps.pop(), shape).operands[0], shape)
        band, masks = band & own, masks + [Change("keep", (test, -inf)) for test in tests]
    return band, masks


def spelled_out(weights: Tensor, value: Tensor, *, out: Slot) -> Tensor | None:
    """Lowers `softmax(changes(query @ key)) @ value` as one `ktir.attention`, if it matches."""
    softmax, stem, args = _source(weights)
    cleared = None
    if stem == "where" and number_in(args[2]) == 0 and args[1].shape == softmax.shape:
        cleared, (softmax, stem, args) = args[0], _source(args[1])
    if stem not in _SOFTMAXES or args[1] not in (-1, args[0].rank - 1):
        return None
    if min(weights.rank, value.rank) < 2 or 0 in weights.shape or not (found := _steps(args[0])):
        return None
    (steps, product), shape = found, weights.shape
    if out.shape[:-1] != shape[:-1] or product.dtype != out.dtype or product.producer is None:
        return None
    if cleared and not (steps and _hides_by(steps[-1].change, cleared)):
        return None
    query, key = product.producer[1]
    if not query.shape[-1] or scheme_for(query, key) or scheme_for(weights, value):
        return None
    is_safe, scale = stem == "_safe_softmax", 1.0
    band, masks = _take_masks(steps, shape)
    changes: list[Change] = []
    for step in steps:
        if step.result.dtype != out.dtype and WIDEN not in changes:
            changes.append(WIDEN)
        changes.append(_stated(step, shape))
    changes += masks
    # A safe softmax comes from inside PyTorch's own attention, and so does its float32.
    if softmax.dtype == FLOAT32 != out.dtype and WIDEN not in changes and (steps or not is_safe):
        changes.append(WIDEN)
    match query.producer:
        case "aten.mul.Tensor", (Tensor() as unscaled, float(factor)) if is_safe:
            query, scale = unscaled, factor
    query, key = (
        x.expand((*product.shape[:-2], *x.shape[-2:])).reshape((*shape[:-2], *x.shape[-2:]))
        for x in (query, key)
    )
    described = shape, scale, band, tuple(changes), is_safe
    return attend(Scores(query, key.transpose(), value, *described))[0]


for _name in _PRODUCTS:
    idiom(_name)(spelled_out)
