"""How a tensor is divided among the cards that serve one model."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ktir.errors import Error
from ktir.machine.formats import Array

CARD = "ktir.card"
"""The name of the weight that tells each card its own number."""

PADDING_GRAIN = 64
"""A dim that does not divide is padded to whole sticks, so that its parts join without a copy."""


class Shard(NamedTuple):
    """One dim of a tensor in `parts` pieces. With fewer parts than cards, neighbours share one.

    With `blocks`, the dim holds that many tensors side by side, and each is divided:

        Shard(dim, size=8, parts=2)              0 0 0 0 1 1 1 1
        Shard(dim, size=8, parts=2, blocks=2)    0 0 1 1 0 0 1 1
    """

    dim: int
    size: int
    parts: int
    blocks: int = 1

    @classmethod
    def read(cls, fields: object, local: Sequence[int], cards: int) -> "Shard":
        """From a dictionary that comes with a tensor whose shape on each card is `local`."""
        names = cls._fields
        if not isinstance(fields, dict) or fields.keys() != set(names):
            raise Error(f"a shard needs the fields {', '.join(names)}, but has {fields}")
        shard = cls(**fields)
        if any(type(n) is not int for n in shard) or min(shard[1:]) < 1 or cards % shard.parts:
            raise Error(f"a shard needs positive counts, and parts that divide {cards}: {fields}")
        fits = shard.dim in range(len(local)) and local[shard.dim] == shard.width
        if not fits or (shard.is_padded and shard.blocks > 1):
            raise Error(f"the shard {fields} does not give each card shape {list(local)}")
        return shard

    @property
    def is_padded(self) -> bool:
        return self.size % (self.blocks * self.parts) != 0

    @property
    def width(self) -> int:
        """The size of the dim on one card."""
        grain = PADDING_GRAIN if self.is_padded else 1
        return -(-self.size // (self.parts * grain)) * grain

    def local(self, shape: Sequence[int]) -> tuple[int, ...]:
        return (*shape[: self.dim], self.width, *shape[self.dim + 1 :])

    def whole(self, shape: Sequence[int]) -> tuple[int, ...]:
        return (*shape[: self.dim], self.size, *shape[self.dim + 1 :])

    def positions(self, card: int, cards: int) -> Array:
        """Where a card's elements are along the whole dim. Its padding comes after them."""
        run, part = self.width // self.blocks, card * self.parts // cards
        starts = (np.arange(self.blocks) * self.parts + part) * run
        positions: Array = np.add.outer(starts, np.arange(run)).ravel()
        return positions[positions < self.size]

    def take(self, whole: Array, card: int, cards: int) -> Array:
        """A card's part, padded with zeros."""
        own = whole.take(self.positions(card, cards), self.dim)
        if (missing := self.width - own.shape[self.dim]) == 0:
            return own
        shape = (*own.shape[: self.dim], missing, *own.shape[self.dim + 1 :])
        return np.concatenate([own, np.zeros(shape, own.dtype)], self.dim)

    def join(self, locals: Sequence[Array]) -> Array:
        """The whole tensor, from the part of each card."""
        whole = np.empty(self.whole(locals[0].shape), locals[0].dtype)
        before: tuple[Any, ...] = (slice(None),) * self.dim
        for card, local in enumerate(locals):
            positions = self.positions(card, len(locals))
            whole[(*before, positions)] = local[(*before, slice(len(positions)))]
        return whole
