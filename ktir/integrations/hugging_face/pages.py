"""Where the rows of a paged cache lie, and the tables by which one step finds them.

Each attention layer keeps its keys, and its values, in a *pool* of shape `[heads, slots, width]`. A
token's row may be in any *slot*, so sequences can share rows, and give up those that they no longer
need. Only the host knows which slots a sequence has. It gives each step two tables of them.

Say that a sequence has three tokens in the slots 8, 9 and 20, and that two more go to 21 and 22. In
a step of 4 tokens over a bucket of 8 rows, the tables are

    reads  = [0, 8, 9, 20, 21, 22, 0, 0]
    writes =              [21, 22, 1, 1]

The step's own rows come last, so to the model this is a batch that is padded on the left. It keeps
its own attention and makes its own masks.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ktir.frontend.varying.family import bucket_for
from ktir.layout import round_up

BLANK, WASTE, FIRST_SLOT = 0, 1, 2
"""Nothing writes the blank slot, so it stays zero. Padding is written to the waste slot, which
nothing reads, since a mask would not hide a NaN in it."""

SHORT_CHUNK, LONG_CHUNK = 64, 512
EXPERT_CHUNKS = (4096, 2048)
"""Longer chunks for mixtures of experts, which waste less work the more tokens they can sort."""
SMALLEST_BUCKET = 128


@dataclass(frozen=True)
class Step:
    """`count` tokens after `start` earlier ones, with padding that brings them to `size`."""

    start: int
    count: int
    size: int
    pads_left: bool = False

    @property
    def stop(self) -> int:
        return self.start + self.count

    @property
    def real(self) -> slice:
        first = self.size - self.count if self.pads_left else 0
        return slice(first, first + self.count)

    def padded(self, tokens: Tensor) -> Tensor:
        """Padding repeats the nearest token, which is sure to be a valid one."""
        return tokens[:, (torch.arange(self.size) - self.real.start).clamp(0, self.count - 1)]


def next_step(
    start: int, count: int, capacity: int, recurs: bool, longer: Sequence[int] = ()
) -> Step:
    """Gives the step that takes the first of `count` tokens.

    A recurrent state would take in padding, except at the start, while it is still zeros. So 70
    tokens are 64 and then 6 with 58 of padding, or else 58 of padding with 6 and then 64.
    One of the `longer` sizes is taken only when there are tokens to fill it.
    """
    filled = [n for n in longer if n <= count]
    if not recurs:
        wanted = dict.fromkeys(filled, True)
        wanted |= {LONG_CHUNK: count > 2 * SHORT_CHUNK, SHORT_CHUNK: count > 1 or not start}
        size = next((n for n, wants in wanted.items() if wants and start + n <= capacity), 1)
    elif not start and count % SHORT_CHUNK:
        return Step(0, count % SHORT_CHUNK, SHORT_CHUNK, pads_left=True)
    else:
        size = next(n for n in (*filled, LONG_CHUNK, SHORT_CHUNK, 1) if n <= count)
    return Step(start, min(count, size), size)


def decode_rows(max_length: int) -> int:
    """Gives the largest bucket for decoding: a power of two, or one and a half times one.

    The cores share a sequence's rows in equal runs of whole sticks. The 19 sticks of 1,216 rows
    make no such runs, so keys would pass through LPDDR5, and take about as long as 2,048 do.
    """
    power = bucket_for(max_length, SHORT_CHUNK, None)
    between = round_up(power * 3 // 4, SHORT_CHUNK)
    return between if between >= max_length else power


class Group(NamedTuple):
    """Layers that keep a token in the same slot of their pools, and so share a step's tables."""

    layers: tuple[int, ...]
    window: int | None = None
    """How many tokens a query can see, with its own, if that is limited."""
    recurs: bool = False
    """Whether the pools hold recurrent states, of which a sequence has one and not one a token."""

    def width(self, size: int, bucket: int) -> int:
        """Gives how many of a bucket's last rows the layers read in a step of this size."""
        if self.window is None:
            return bucket
        return min(bucket, round_up(self.window - 1 + size, SHORT_CHUNK))

    def first_seen(self, start: int) -> int:
        """Gives the first token that the one at `start` can see."""
        return 0 if self.window is None else max(start - self.window + 1, 0)


@dataclass(frozen=True)
class Paging:
    """How a model's cache is paged. Recurrent layers that are in no group keep plain tensors."""

    groups: tuple[Group, ...]
    shared: Mapping[str, str] = field(default_factory=dict)
    """For a layer's tensor that lies in the pool of another group's layer, that pool's name."""
    scans: tuple[str, ...] = ()
    """The paths of the modules whose recurrent states are paged."""
    cache_dtype: str | None = None
    """The format of keys and values, if it is not the model's own."""


class Tables(NamedTuple):
    """The slots that one step uses in a group's pools, with a row for each sequence."""

    reads: Tensor
    writes: Tensor


def tables_for(group: Group, step: Step, bucket: int, first: int, slots: Tensor) -> Tables:
    """`slots` has one for each token up to the step's last. `first` is the first one's row."""
    reads = torch.full((len(slots), bucket), BLANK)
    writes = torch.full((len(slots), step.size), WASTE)
    seen = group.first_seen(step.start)
    reads[:, first + seen : first + step.stop] = slots[:, seen : step.stop]
    writes[:, step.real] = slots[:, step.start : step.stop]
    return Tables(reads[:, bucket - group.width(step.size, bucket) :].contiguous(), writes)
