"""Giving addresses to buffers with known lifetimes, so that no two live ones overlap."""

from bisect import insort
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import chain
from operator import attrgetter


@dataclass(eq=False)
class Lease:
    """A claim on `size` bytes, from step `start` to step `end` inclusive."""

    start: int
    end: int
    size: int
    partners: list["Lease"] = field(default_factory=list)
    """Leases that may have the same address in the one step where they meet."""
    address: int | None = None


def pack(leases: Iterable[Lease], capacity: int) -> None:
    """Gives each lease in turn the address of a partner, or else the lowest that is free.

    A lease that finds no room within `capacity` is left without an address.
    """
    live: dict[int, list[Lease]] = defaultdict(list)
    starting: dict[int, list[Lease]] = defaultdict(list)
    for lease in leases:
        steps = range(lease.start, lease.end + 1)
        # Whatever it meets is live at its first step, or starts at a later one.
        met = [*live[lease.start], *chain.from_iterable(filter(None, map(starting.get, steps[1:])))]
        in_place = (other.address for other in lease.partners if other.address is not None)
        addresses = chain((at for at in in_place if _is_free(at, lease, met)), _lowest(lease, met))
        lease.address = next((at for at in addresses if at + lease.size <= capacity), None)
        if lease.address is not None:
            starting[lease.start].append(lease)
            for step in steps:
                live[step].append(lease)


def _is_free(address: int, lease: Lease, met: Iterable[Lease]) -> bool:
    return all(
        address + lease.size <= (start := other.address or 0)
        or start + other.size <= address
        or (start == address and other in lease.partners)
        for other in met
    )


def _lowest(lease: Lease, met: list[Lease]) -> Iterator[int]:
    address = 0
    for start, size in sorted(map(attrgetter("address", "size"), met)):
        if address + lease.size <= start:
            break
        address = max(address, start + size)
    yield address


def pool(leases: Iterable[Lease], base: int) -> int:
    """Gives each lease the lowest free address from `base`, in order of time. Returns the end."""
    taken: list[tuple[int, int]] = []
    ends: list[tuple[int, int, int]] = []
    top = base
    for lease in sorted(leases, key=lambda lease: lease.start):
        while ends and ends[0][0] < lease.start:
            taken.remove(heappop(ends)[1:])
        address = base
        for start, end in taken:
            if address + lease.size <= start:
                break
            address = end
        lease.address = address
        insort(taken, (address, address + lease.size))
        heappush(ends, (lease.end, address, address + lease.size))
        top = max(top, address + lease.size)
    return top
