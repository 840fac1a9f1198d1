"""Folds: which slice of an op's iteration space each core takes on each trip of a time loop."""

from dataclasses import dataclass
from math import prod

from propcache.api import cached_property

Digits = tuple[tuple[int, int], ...]
"""(loop, factor) pairs that decompose a counter in mixed radix, fastest first."""


def digit_values(digits: Digits, counter: int) -> dict[int, int]:
    """The value that each loop's digit takes."""
    values = {}
    for loop, factor in digits:
        counter, values[loop] = divmod(counter, factor)
    return values


@dataclass(frozen=True)
class Fold:
    """Time cuts loops into tiles, and the cores cut each tile into equal slices.

    `Fold(core=((0, 4), (1, 8)), time=((0, 2),))` is the affine map

        (core, corelet, row, time) -> (core mod 4 + time * 4, core floordiv 4)

    whose results number the slices. Corelet and row have factor 1.
    """

    core: Digits = ()
    time: Digits = ()

    @cached_property
    def cores(self) -> int:
        return prod(factor for _, factor in self.core)

    @cached_property
    def trips(self) -> int:
        return prod(factor for _, factor in self.time)

    @cached_property
    def _factors(self) -> tuple[dict[int, int], dict[int, int]]:
        return dict(self.core), dict(self.time)

    def split(self, loop: int) -> int:
        """How many cores share a loop."""
        return self._factors[0].get(loop, 1)

    def tiles(self, loop: int) -> int:
        """How many trips share a loop."""
        return self._factors[1].get(loop, 1)

    def slices(self, loop: int) -> int:
        core, time = self._factors
        return core.get(loop, 1) * time.get(loop, 1)
