"""The cores of a launch, as array axes."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import permutations, product
from math import prod

import numpy as np

from ktir.errors import Error
from ktir.machine.formats import Array
from ktir.sim.affine import compact
from ktir.sim.tensors import Shape
from ktir.support.memo import memoized

MAX_GRID = 1024


@dataclass(frozen=True)
class Grid:
    """A core's number written in prime digits, slowest first, with one axis for each.

    Work is dealt out by dividing that number, so addresses are linear in the digits. Grid dim 0
    varies fastest.
    """

    dims: Shape
    shape: Shape

    @property
    def cores(self) -> int:
        return prod(self.shape)

    @cached_property
    def numbers(self) -> Array:
        return np.arange(self.cores).reshape(self.shape)

    @cached_property
    def coordinates(self) -> list[Array]:
        return [
            compact(np.asarray(self.numbers // prod(self.dims[:dim]) % size))
            for dim, size in enumerate(self.dims)
        ]

    def where(self, mask: Array | bool) -> Array:
        """The numbers of the cores on which a mask holds anywhere."""
        mask = np.asarray(mask)
        mask = np.asarray(mask.any(tuple(range(mask.ndim - len(self.shape)))))
        return np.flatnonzero(np.broadcast_to(mask, self.shape))


def grids(dims: object) -> Iterator[Grid]:
    """Each order of the digits. With 24 cores, say, only some orders make addresses linear."""
    if not isinstance(dims, tuple) or not all(type(size) is int and size > 0 for size in dims):
        raise Error(f"expects a grid of positive integers, but has {dims}")
    if prod(dims) > MAX_GRID:
        raise Error(f"has a grid of {prod(dims)} cores, but at most {MAX_GRID} can be simulated")
    for digits in product(*map(_orders, reversed(dims))):
        yield _grid(dims, sum(digits, ()))


_grid = cache(Grid)


@memoized
def _orders(number: int) -> list[Shape]:
    primes = []
    for factor in range(2, number + 1):
        while number % factor == 0:
            primes.append(factor)
            number //= factor
    return sorted(set(permutations(primes))) if len(set(primes)) > 1 else [tuple(primes)]
