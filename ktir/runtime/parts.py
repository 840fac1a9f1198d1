"""A card's part of a host tensor, as a host tensor of its own."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from ktir.errors import Error
from ktir.machine.formats import Array
from ktir.machine.shards import Shard
from ktir.sim.links import Link
from ktir.support.host import HostTensor


@dataclass(eq=False)
class Whole:
    """A tensor that cards hold parts of. A write to one part must not outdate the others."""

    source: HostTensor
    parts: dict[tuple[Shard | None, int], "Part"] = field(default_factory=dict)
    written_as: set[Shard | None] = field(default_factory=set)
    """How the program that wrote it last divides it."""
    seen: Hashable = None
    changes: int = 0
    """The number of writes to the host's tensor that came from no card."""

    def look(self) -> None:
        version = self.source.version()
        self.changes += version != self.seen
        self.seen = version


@dataclass(eq=False)
class Part:
    """With no `shard`, it is all of the tensor."""

    tensor: HostTensor
    shard: Shard | None
    card: int
    link: Link
    whole_of: Callable[[HostTensor], Whole]
    whole: Whole
    writes: int = 0

    def array(self) -> Array:
        array = self.tensor.array()
        return self.shard.take(array, self.card, self.link.cards) if self.shard else array

    def memory(self, written: bool) -> Array:
        return self.tensor.memory(written)

    def source(self) -> "Part":
        if (source := self.tensor.source()) is not self.whole.source:
            self.whole = self.whole_of(source)
        if (key := (self.shard, self.card)) not in self.whole.parts:
            self.whole.parts[key] = Part(source, *key, self.link, self.whole_of, self.whole)
        return self.whole.parts[key]

    def version(self) -> Hashable | None:
        own = self.source()
        return None if own.whole.seen is None else (own.whole.changes, own.writes)

    def write(self, where: Any, rows: Array) -> None:
        """A process with one card of many writes the others' rows too, so its model is whole."""
        self.source().whole.look()
        if self.shard is None:
            self.tensor.write(where, rows)
        elif len(self.link.own) == self.link.cards:
            self.tensor.write(*self._placed(self.shard, self.card, where, rows))
        else:
            for card, theirs in enumerate(self.link.gather([rows])):
                self.tensor.write(*self._placed(self.shard, card, where, theirs))
        own = self.source()
        own.writes, own.whole.seen = own.writes + 1, own.whole.source.version()

    def _placed(self, shard: Shard, card: int, where: Any, rows: Array) -> tuple[Any, Array]:
        """`where` is all of a card's part, or a list of rows along one dim of it."""
        positions, listed = shard.positions(card, self.link.cards), len(where) - 1
        picks = [np.arange(size) for size in rows.shape[: max(listed, shard.dim) + 1]]
        if where[-1] is not ...:
            picks[listed] = where[-1]
        is_real = positions[picks[shard.dim]] >= 0
        picks[shard.dim] = positions[picks[shard.dim][is_real]]
        return np.ix_(*picks), rows.compress(is_real, shard.dim)


@dataclass(eq=False)
class OwnShard:
    """Stands for a tensor of which this process has loaded only its own card's part."""

    part: HostTensor

    def array(self) -> NoReturn:
        raise Error("this rank has loaded only its own shards; load the program in one process")

    def memory(self, written: bool) -> Array:
        return self.part.memory(written)

    def source(self) -> HostTensor:
        return self

    def version(self) -> Hashable | None:
        return self.part.version()

    def write(self, where: object, rows: Array) -> NoReturn:
        self.array()
