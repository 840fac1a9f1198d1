"""Giving addresses to buffers with known lifetimes, so that no two live ones overlap."""

from bisect import insort
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from heapq import heappop, heappush


@dataclass(eq=False)
class Lease:
    """`size` bytes, from step `start` to step `end` inclusive."""

    start: int
    end: int
    size: int
    partners: list["Lease"] = field(default_factory=list)
    """Leases that may have the same address in the one step where they meet."""
    address: int | None = None


def pack(leases: Iterable[Lease], capacity: int) -> None:
    """First fit, in the order given. A lease that finds no room is left without an address."""
    live: dict[int, list[Lease]] = defaultdict(list)
    for lease in leases:
        steps = range(lease.start, lease.end + 1)
        taken = {other: other.address or 0 for step in steps for other in live[step]}
        in_place = [other.address for other in lease.partners if other.address is not None]
        gaps = sorted({0, *(address + other.size for other, address in taken.items())})
        for address in (*in_place, *gaps):
            if address + lease.size <= capacity and all(
                address + lease.size <= start
                or start + other.size <= address
                or (start == address and other in lease.partners)
                for other, start in taken.items()
            ):
                lease.address = address
                for step in steps:
                    live[step].append(lease)
                break


def pool(leases: Iterable[Lease], base: int) -> int:
    """First fit from `base` up, in order of time and without a limit. Returns the end."""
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
