"""How a tensor is divided among the cards that serve one model."""

from collections.abc import Sequence
from typing import NamedTuple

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

    Every card has a run of the same length from each block, so the last runs may be padded.
    Three heads of two features on two cards are runs of two heads:

        Shard(dim, size=6, parts=2, pitch=4)     0 0 0 0 1 1 . .
    """

    dim: int
    size: int
    parts: int
    blocks: int = 1
    pitch: int = 0
    """The length of a run, where that is not the usual one."""

    @classmethod
    def read(cls, fields: object, local: Sequence[int], cards: int) -> "Shard":
        """Reads a shard from its dictionary, and checks it against one card's shape, `local`."""
        *names, optional = cls._fields
        if not isinstance(fields, dict) or fields.keys() - {optional} != set(names):
            raise Error(f"a shard needs the fields {', '.join(names)}, but has {fields}")
        shard = cls(**fields)
        if any(type(n) is not int for n in shard) or min(shard[1:-1]) < 1 or cards % shard.parts:
            raise Error(f"a shard needs positive counts, and parts that divide {cards}: {fields}")
        fits = shard.dim in range(len(local)) and local[shard.dim] == shard.width
        if not fits or shard.size % shard.blocks or shard.width * shard.parts < shard.size:
            raise Error(f"the shard {fields} does not give each card shape {list(local)}")
        return shard

    def fields(self) -> dict[str, int]:
        """Gives the dictionary that `read` takes."""
        return {name: n for name, n in self._asdict().items() if n or name != "pitch"}

    @property
    def block(self) -> int:
        """The size of each block."""
        return self.size // self.blocks

    @property
    def run(self) -> int:
        """How many positions a card has for each block."""
        grain = PADDING_GRAIN if self.block % self.parts else 1
        return self.pitch or -(-self.block // (self.parts * grain)) * grain

    def with_run(self, run: int) -> "Shard":
        usual = self._replace(pitch=0)
        return usual if usual.run == run else self._replace(pitch=run)

    @property
    def is_padded(self) -> bool:
        return self.run * self.parts != self.block

    @property
    def width(self) -> int:
        """The size of the dim on one card."""
        return self.run * self.blocks

    def local(self, shape: Sequence[int]) -> tuple[int, ...]:
        return (*shape[: self.dim], self.width, *shape[self.dim + 1 :])

    def whole(self, shape: Sequence[int]) -> tuple[int, ...]:
        return (*shape[: self.dim], self.size, *shape[self.dim + 1 :])

    def positions(self, card: int, cards: int) -> Array:
        """Gives the place along the whole dim of each of a card's elements, or -1 for padding."""
        own = np.arange(self.run) + card * self.parts // cards * self.run
        places = np.add.outer(np.arange(self.blocks) * self.block, own)
        return np.where(own < self.block, places, -1).ravel()

    def take(self, whole: Array, card: int, cards: int) -> Array:
        """Gives a card's part, padded with zeros."""
        positions = self.positions(card, cards)
        own = whole.take(positions, self.dim)
        np.moveaxis(own, self.dim, 0)[positions < 0] = 0
        return own

    def join(self, locals: Sequence[Array]) -> Array:
        """Gives the whole tensor, from the part of each card."""
        whole = np.empty(self.whole(locals[0].shape), locals[0].dtype)
        for card, local in enumerate(locals):
            positions = self.positions(card, len(locals))
            real = np.moveaxis(local, self.dim, 0)[positions >= 0]
            np.moveaxis(whole, self.dim, 0)[positions[positions >= 0]] = real
        return whole
