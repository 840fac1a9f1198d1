"""Attention's scores, as tensors: what a `ktir.attention` is made from, and is read back into."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce as fold
from math import inf, prod
from typing import NamedTuple

from ktir.dialect.attention import Band, Step
from ktir.passes.torch_to_ktir.dtypes import BFLOAT16, FLOAT32
from ktir.passes.torch_to_ktir.moves import arange
from ktir.passes.torch_to_ktir.primitives import matmul, reduce
from ktir.passes.torch_to_ktir.rules.activations import tanh
from ktir.passes.torch_to_ktir.rules.arithmetic import absolute, clamp, minimum
from ktir.passes.torch_to_ktir.rules.reductions import lowest, softmax_terms
from ktir.passes.torch_to_ktir.tensor import Operand, Tensor, where
from ktir.passes.torch_to_ktir.values import Shape

_CHANGES: dict[str, Callable[..., Tensor]] = {
    "add": Tensor.__add__,
    "sub": Tensor.__sub__,
    "mul": Tensor.__mul__,
    "div": Tensor.__truediv__,
    "bias": lambda scores, mask, offset=None: scores + (mask - offset if offset else mask),
    "keep": lambda scores, test, fill: where(test, scores, fill),
    "hide": lambda scores, test, fill: where(test, fill, scores),
    "clip": clamp,
    "tanh": tanh,
    "widen": lambda scores: scores.to(FLOAT32),
}


class Change(NamedTuple):
    """A step of `ktir.attention`, with its arguments."""

    name: str
    arguments: tuple[Operand, ...] = ()

    @property
    def step(self) -> Step:
        return Step(self.name, tuple(float(x) for x in self.arguments if not isinstance(x, Tensor)))

    @property
    def operands(self) -> list[Tensor]:
        return [x for x in self.arguments if isinstance(x, Tensor)]

    @property
    def only_hides(self) -> bool:
        """Whether the change is a boolean mask, whose hidden keys count for nothing."""
        return self.step == Step("keep", (-inf,))

    def of(self, part: Callable[[Tensor], Tensor]) -> "Change":
        """Gives the same change, with `part` applied to each of its tensors."""
        parts = (part(x) if isinstance(x, Tensor) else x for x in self.arguments)
        return self._replace(arguments=tuple(parts))

    def apply(self, scores: Tensor) -> Tensor:
        return _CHANGES[self.name](scores, *self.arguments)


WIDEN = Change("widen")


@dataclass(frozen=True)
class Scores:
    """`query @ key.T * scale` after some changes, whose softmax within a band weighs `value`."""

    query: Tensor
    key: Tensor
    value: Tensor
    shape: Shape
    scale: float
    band: Band
    changes: tuple[Change, ...]
    is_safe: bool
    """Whether a query that sees no key gives zeros, and not NaN."""

    @property
    def operands(self) -> list[Tensor]:
        return [x for change in self.changes for x in change.operands]

    @property
    def may_see_nothing(self) -> bool:
        """Whether the masks may hide every key from some query, which must then give zeros."""
        return self.is_safe and bool(self.changes or not self.band.seen(*self.shape[-2:]).all())

    def whole(self) -> Tensor:
        """Computes all the scores at once, with -inf outside the band."""
        query, key = self.query, self.key
        if key.view.distinct < query.view.distinct:
            key = key * self.scale
        else:  # heads that share their keys need no loop of their own for this
            stack = query.view.regroup((prod(query.shape[:-2]), *query.shape[-2:]))
            flat = query if query.on_host else query.with_view(stack)
            query = query.with_view((flat * self.scale).view.regroup(query.shape))
        scores = matmul(query, key.transpose())
        for change in self._with_one_mask():
            scores = change.apply(scores)
        return scores

    def terms(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Gives the exponentials of the `whole` scores, and each row's sum of them."""
        if not self.may_see_nothing:
            return softmax_terms(scores, -1)
        floor: Operand = lowest(scores)
        if scores.dtype == BFLOAT16 and (last := self._with_one_mask()[-1]).only_hides:
            # An export holds bfloat16 as DL16, where its lowest value is no higher than -inf.
            floor = where(reduce("max", last.operands[0], [-1]), floor, scores.full((), 0))
        return softmax_terms(scores, -1, floor)

    def with_offset(self) -> "Scores":
        """Prepares a last `bias`: it hides what is outside the band, and gains each row's offset.

        The offset is the most that the mask adds to any score of the row. Adding -10000 to a whole
        row changes no softmax, but in 16 bits it would round the scores away, so it is taken off
        the mask. An offset so large that it does the same in float32 stays, to agree with PyTorch.
        A small one stays too, since taking it off would round the mask once more.
        """
        if not self.changes or self.changes[-1].name != "bias":
            return self
        *earlier, (_, (mask,)) = self.changes
        assert isinstance(mask, Tensor)
        mask = mask.compact()
        for test in self._in_band():
            mask = where(test, mask, mask.full((), -inf))
        arguments = [mask]
        if mask.dtype.itemsize == 2 and not mask.builder.options.fast_math:
            top = reduce("max", mask, [-1])
            arguments.append(where(minimum(absolute(top) > 64, top > -(2.0**24)), top, 0))
        return replace(self, changes=(*earlier, Change("bias", tuple(arguments))))

    @property
    def offset(self) -> Tensor | None:
        """The offset that `with_offset` has taken off each row, if it has."""
        match self.changes:
            case *_, ("bias", (_, Tensor() as offset)):
                return offset
        return None

    def _with_one_mask(self) -> list[Change]:
        """Joins the band and the last boolean masks, so that the scores are masked only once."""
        changes = list(self.changes)
        if changes and changes[-1].name == "bias":
            return changes  # `with_offset` has put the band in it
        tests, widened = self._in_band(), [changes.pop()] if changes[-1:] == [WIDEN] else []
        while changes and changes[-1].only_hides:
            tests.append(changes.pop().operands[0].compact())
        changes += [Change("keep", (fold(minimum, tests), -inf))] if tests else []
        return [*changes, *widened]

    def _in_band(self) -> list[Tensor]:
        """Lists a mask for each edge of the band that hides some key."""
        (queries, keys), (low, high) = self.shape[-2:], self.band
        columns, tests = arange(self.query, 0, keys), []
        if low > 1 - queries:
            tests.append(columns >= arange(self.query, low, low + queries).unsqueeze(1))
        if high < keys - 1:
            tests.append(columns <= arange(self.query, high, high + queries).unsqueeze(1))
        return tests
