"""Labels, which name the expression that each part of a tensor is computed by.

A label is a 64-bit hash of an op and of the labels that it read, so equal labels mean equal values
whatever the weights are. A tensor's labels have its rank. Along a *spelled* dim there is one for
each position, and along a *closed* dim one stands for all: hidden states of [2, 70, 4096] have
labels of [2, 70, 1], one for each token. A dim of one position counts as spelled.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

ZERO, HIDDEN = 0, 2
"""The labels of zeros, and of scores that a softmax gives no weight. All others are odd."""
_HIDES = torch.finfo(torch.float16).min
_Words = NDArray[np.uint64]
_ONE, _HALF, *_FACTORS = map(np.uint64, (1, 32, 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D))


class Unproven(Exception):
    """Labels cannot follow what the model does."""


def number(*facts: object) -> int:
    """Hashes plain values to a label."""
    return xxhash.xxh3_64_intdigest(repr(facts).encode()) - 2**63 | 1


def _scrambled(x: _Words) -> _Words:
    for factor in _FACTORS:
        x = (x ^ x >> _HALF) * factor
    return x ^ x >> _HALF | _ONE


def _words(labels: Tensor) -> _Words:
    """NumPy is much quicker on small arrays. With a dim more, it wraps round without a warning."""
    return labels.numpy().view(np.uint64)[..., None]


def _labels(words: _Words) -> Tensor:
    return torch.from_numpy(words.view(np.int64)[..., 0])


def joined(salt: int, *labels: Tensor) -> Tensor:
    """Gives the labels of a function of several operands, in their order."""
    result = np.array([salt % 2**64], np.uint64)
    for each in labels:
        result = _scrambled(result * _FACTORS[0] + _words(each))
    return _labels(result)


def moved(labels: Tensor, *how: object) -> Tensor:
    """Gives the labels of values that were only rearranged or cast, so zeros stay zeros."""
    words = _words(labels)
    return _labels(
        np.where(words & _ONE, _scrambled(words + np.uint64(number(*how) % 2**64)), words)
    )


def of_values(values: Tensor) -> Tensor:
    is_float = values.is_floating_point()
    if values.is_complex():
        return joined(1, of_values(values.real), of_values(values.imag))
    wide = values.double() if is_float else values.long()
    labels = joined(number(values.dtype), wide.view(torch.int64)).masked_fill(wide == 0, ZERO)
    return labels.masked_fill(wide <= _HIDES, HIDDEN) if is_float else labels


@lru_cache(256)
def _marks(size: int, behind: int) -> Tensor:
    """Gives an even number for each position of a dim that has `behind` dims after it."""
    marks = joined(number(behind), torch.arange(size))
    return (marks - marks[:1]).view(size, *[1] * behind)


@dataclass
class Term:
    """An operand. It has its `values` if they follow from integers alone, and else its labels."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    given: Tensor | None = None
    values: Tensor | None = None

    @cached_property
    def labels(self) -> Tensor:
        if self.values is not None:
            return of_values(self.values)
        assert self.given is not None
        return self.given

    def is_closed(self, dim: int) -> bool:
        return self.values is None and self.labels.shape[dim] != self.shape[dim]

    def spelled(self, dims: Iterable[int]) -> "Term":
        """Gives the same term with a label for each position along these dims."""
        labels, rank = self.labels, len(self.shape)
        for dim in {dim % rank for dim in dims if self.is_closed(dim)}:
            labels = labels + _marks(self.shape[dim], rank - 1 - dim) * (labels & 1)
        return Term(self.shape, self.dtype, labels)

    def folded(self, dims: Iterable[int]) -> "Term":
        """Gives one label for all that lies along these dims, which tells their sizes too."""
        rank, labels = len(self.shape), self.labels
        chosen = sorted({dim % rank for dim in dims}) if rank else []
        for dim in chosen:
            if labels.shape[dim] != 1:
                marked = joined(1, labels + _marks(self.shape[dim], rank - 1 - dim))
                labels = marked.sum(dim, keepdim=True)
        shape = tuple(1 if dim in chosen else size for dim, size in enumerate(self.shape))
        return Term(shape, self.dtype, joined(number([self.shape[d] for d in chosen]), labels))

    def whole(self) -> Tensor:
        return self.folded(range(len(self.shape))).labels.reshape(())


def aligned(terms: Sequence[Term], skip: Iterable[int] = ()) -> list[Tensor]:
    """Gives labels that broadcast as their tensors do. `skip` counts dims from the end."""
    spelled = {dim for x in terms for dim in range(-len(x.shape), 0) if x.labels.shape[dim] > 1}
    spelled -= set(skip)
    return [x.spelled(dim for dim in spelled if -dim <= len(x.shape)).labels for x in terms]
