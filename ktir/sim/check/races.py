"""Finding two cores that touch one address in one launch, at least one of them to write."""

from collections.abc import Iterator, Sequence

import numpy as np

from ktir.machine.formats import Array
from ktir.sim.check.footprint import Access
from ktir.sim.faults import Fault

_START, _STOP, _CORE, _EPOCH, _ACCESS = range(5)
_PAIRS_AT_ONCE = 1 << 20


def next_clock(clock: Array, epoch: int, sources: Array) -> Array:
    """A clock's [c, p] is how many of core p's epochs core c knows to be over."""
    own = np.maximum(clock, np.eye(len(clock), dtype=clock.dtype) * (epoch + 1))
    return np.asarray(np.maximum(own, [own[heard].max(0, initial=0) for heard in sources]))


def check_races(accesses: Sequence[Access], clocks: Sequence[Array]) -> None:
    written = {access.buffer for access in accesses if access.footprint.writes}
    for memory in dict.fromkeys(a.buffer.memory for a in accesses if a.buffer in written):
        spans = [(b.address, b.address + b.size) for b in written if b.memory is memory]
        near = {
            b
            for b in {access.buffer for access in accesses}
            if b.memory is memory
            and any(s < b.address + b.size and b.address < e for s, e in spans)
        }
        _check([access for access in accesses if access.buffer in near], clocks)


def _check(accesses: Sequence[Access], clocks: Sequence[Array]) -> None:
    runs = [_runs(access, number) for number, access in enumerate(accesses)]
    stores = [own for own, access in zip(runs, accesses, strict=True) if access.footprint.writes]
    for write, other in _overlaps(np.concatenate(stores, 1), np.concatenate(runs, 1)):
        racing = write[_CORE] != other[_CORE]
        if not racing.any():
            continue
        clock = np.array(clocks)
        for early, late in ((write, other), (other, write)):
            racing &= clock[late[_EPOCH], late[_CORE], early[_CORE]] <= early[_EPOCH]
        if racing.any():
            raise _fault(accesses, write[:, racing.argmax()], other[:, racing.argmax()])


def _runs(access: Access, number: int) -> Array:
    cores, starts = access.runs()
    table = np.empty((5, len(starts)), np.int64)
    table[_START], table[_STOP], table[_CORE] = starts, starts + access.footprint.run, cores
    table[_EPOCH], table[_ACCESS] = access.epoch, number
    return table


def _overlaps(writes: Array, others: Array) -> Iterator[tuple[Array, Array]]:
    """Every write and run that share a byte, as pairs of columns."""
    writes = writes[:, np.argsort(writes[_START], kind="stable")]
    if (repeats := (writes[:_ACCESS, 1:] == writes[:_ACCESS, :-1]).all(0)).any():
        writes = writes[:, np.append(True, ~repeats)]
    first = np.searchsorted(np.maximum.accumulate(writes[_STOP]), others[_START], "right")
    counts = np.maximum(np.searchsorted(writes[_START], others[_STOP]) - first, 0)
    step = max(1, _PAIRS_AT_ONCE // max(1, int(counts.max())))
    for start in range(0, len(counts), step):
        some = counts[start : start + step]
        other = np.repeat(np.arange(start, start + len(some)), some)
        write = first[other] + np.arange(len(other)) - np.repeat(np.cumsum(some) - some, some)
        meet = writes[_STOP, write] > others[_START, other]
        yield writes[:, write[meet]], others[:, other[meet]]


def _fault(accesses: Sequence[Access], write: Array, other: Array) -> Fault:
    access, writer = accesses[other[_ACCESS]], accesses[write[_ACCESS]].footprint.op
    start, stop = max(write[_START], other[_START]), min(write[_STOP], other[_STOP])
    where = access.describe(np.array([start]), int(stop - start))
    verb = "writes" if access.footprint.writes else "reads"
    place = f"in '{writer.device_op[1]}'" if writer.device_op else f"at {writer.source}"
    message = (
        f"has a race: core {other[_CORE]} {verb} {where}, which core {write[_CORE]} writes "
        f"{place} with no barrier between"
    )
    return Fault(message, (write[_CORE], other[_CORE]), access.footprint.op)
