"""How the work of many sequences, each at a length of its own, is cut into steps of a few shapes.

This is arithmetic alone, so a server and a model of a server can both ask it what would run.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ktir.frontend.varying.family import bucket_for
from ktir.integrations.hugging_face.pages import (
    LONG_CHUNK,
    SHORT_CHUNK,
    SMALLEST_BUCKET,
    Step,
    decode_rows,
    next_step,
)
from ktir.layout import round_up


class Shape(NamedTuple):
    """The sizes that one program is compiled for."""

    batch: int
    size: int
    """The tokens that it takes of each sequence."""
    bucket: int
    """The rows of the cache that it covers, with those."""


class Launch(NamedTuple):
    """One run of a program, and for each sequence in it, that one's number and its step."""

    shape: Shape
    steps: list[tuple[int, Step]]


@dataclass(frozen=True)
class Batching:
    """The limits of a server, and the facts of its model that decide which steps it takes."""

    max_length: int
    max_batch: int
    recurs: bool = False
    attends: bool = True
    is_ragged: bool = True
    """Whether sequences of different lengths can share a step."""
    longer: tuple[int, ...] = ()
    """The sizes of chunk that the model takes beyond the usual ones, longest first."""

    @property
    def capacity(self) -> int:
        """The largest bucket for a chunk. It has room for padding after any token."""
        return round_up(self.max_length, SHORT_CHUNK) + SHORT_CHUNK * (not self.recurs)

    def shape_of(self, steps: Sequence[Step]) -> Shape:
        size = steps[0].size
        rows = max(step.start for step in steps) + size
        most = self.capacity if size > 1 else decode_rows(self.max_length)
        bucket = bucket_for(rows, SMALLEST_BUCKET, most) if self.attends else size
        return Shape(bucket_for(len(steps), 1, self.max_batch), size, bucket)

    def launches(self, work: Sequence[tuple[int, int]]) -> list[Launch]:
        """Takes, for each sequence, how many tokens its cache has and how many more there are.

        The order is kept, since a sequence may read pages that one before it fills. Neighbours that
        have one token each share a launch.
        """
        batches: list[list[tuple[int, Step]]] = []
        for number, (start, count) in enumerate(work):
            stop = start + count
            while start < stop:
                step = next_step(start, stop - start, self.capacity, self.recurs, self.longer)
                if batches and self._joins(batches[-1], number, step):
                    batches[-1].append((number, step))
                else:
                    batches.append([(number, step)])
                start = step.stop
        return [Launch(self.shape_of([step for _, step in each]), each) for each in batches]

    def _joins(self, batch: list[tuple[int, Step]], number: int, step: Step) -> bool:
        last, other = batch[-1]
        is_alike = step.size == other.size == 1 and (self.is_ragged or step.start == other.start)
        return is_alike and last != number and len(batch) < self.max_batch

    def shapes(self, most_tokens: int) -> list[Shape]:
        """Lists every shape that `launches` can give, if no sequence has more tokens at once."""
        most_tokens = min(most_tokens, self.max_length)
        sizes = {next_step(1, most_tokens, 2 * LONG_CHUNK, self.recurs).size, SHORT_CHUNK, 1}
        sizes |= {size for size in self.longer if size <= most_tokens}
        counts = {bucket_for(n + 1, 1, self.max_batch) for n in range(self.max_batch)}
        shapes = set()
        for size in sizes:
            last = min(self.max_length - 1, self.capacity - size)
            for start in [*range(0, last, SHORT_CHUNK), last] if last >= 0 else ():
                step = Step(start, 1, size)
                shapes |= {self.shape_of([step] * n) for n in (counts if size == 1 else [1])}
        return sorted(shapes)
