"""Which sticks of LPDDR5 a kernel's loads and stores touch, and what that asks of the bus."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from ktir.cost import BURST_STICKS, Stream
from ktir.machine.formats import Array
from ktir.sim.addressing import Selection
from ktir.sim.grid import Grid
from ktir.sim.tensors import Strided, along
from ktir.target import STICK_BYTES


class Access(NamedTuple):
    """One load or store, as runs of adjacent sticks. The arrays have an entry for each run."""

    cores: Array
    starts: Array
    stops: Array
    picked: int
    """How many rows were picked by indices."""
    crosses_sticks: bool
    """Whether the tile's last dim steps from stick to stick while another runs along them."""
    is_sparse: bool
    """Whether each of its several elements has a stick to itself."""


class Ring(NamedTuple):
    """An exchange between the cores' LX."""

    run: int
    """The bytes that are adjacent."""
    sources: int
    """The most cores that one core reaches."""
    is_broadcast: bool
    """Whether several cores get the same bytes, or fewer cores send than receive."""
    sent: int = 0
    """The most bytes that one core gives out."""


def extent_of(memory: Strided, rank: int) -> int:
    """The elements from a view's first to its last."""
    pairs = zip(memory.shape[:rank], memory.strides, strict=False)
    return 1 + sum((size - 1) * stride for size, stride in pairs)


def access_of(memory: Strided, selection: Selection, grid: Grid, picked_before: int) -> Access:
    """A gather counts each row that it picks, so the rows are taken to be distinct and apart."""
    shape, size = selection.shape + grid.shape, memory.element.size
    apart = (extent_of(memory, len(selection.subscripts)) // STICK_BYTES + 2) * STICK_BYTES
    table = np.asarray(memory.offset + selection.shift + selection.across)
    picked, strides = 0, [0] * len(selection.shape)
    for (start, steps), stride in zip(selection.subscripts, memory.strides, strict=False):
        if isinstance(start, Strided):
            rows = np.arange(start.count).reshape(start.extents)
            table, picked = table + (picked_before + rows) * apart, picked + start.count
        else:
            table = table + start * stride
        for axis, step in steps:
            strides[axis] += step * stride
    mask = np.asarray(True if selection.mask is None else selection.mask)
    varies = np.broadcast_shapes(table.shape, mask.shape, (1,) * len(shape))
    length = 1
    for stride, axis in sorted((stride, axis) for axis, stride in enumerate(strides)):
        # An axis joins the run if it skips no whole stick.
        if varies[axis] == 1 and 0 <= stride < length + STICK_BYTES // size:
            length += stride * (shape[axis] - 1)
        else:
            table = table + along(axis, shape[axis], len(shape)) * stride
    table, cores, mask = np.broadcast_arrays(table, grid.numbers, mask)
    first = table[mask] * size
    moving = [stride for stride, extent in zip(strides, shape, strict=False) if extent > 1]
    crosses = 1 in moving and moving[-1] * size >= STICK_BYTES
    stops = -(-(first + length * size) // STICK_BYTES) if prod(shape) else first // STICK_BYTES
    is_sparse = min(moving, default=0) * size >= STICK_BYTES
    return Access(cores[mask], first // STICK_BYTES, stops, picked, crosses, is_sparse)


def stream_of(accesses: Sequence[Access], cores: int) -> tuple[Stream, Array]:
    """The stream of one operand over all the blocks of an op, and each core's bytes."""
    owners, starts, stops = (np.concatenate([each[n] for each in accesses]) for n in range(3))
    if not (stops > starts).any():
        return Stream(0, 1, 1, 1), np.zeros(cores, np.int64)
    total, _, _ = _covered(starts, stops)
    offsets = owners * (stops.max() - starts.min() + 1)  # so that no two cores' runs meet
    sticks, runs, order = _covered(starts + offsets, stops + offsets)
    own = np.bincount(owners[order], sticks, cores).astype(np.int64)
    run = min(round(sticks.sum() / runs), BURST_STICKS)
    stream = Stream(int(total.sum()) * STICK_BYTES, float(total.sum() / own.max()), run, run)
    return stream, own * STICK_BYTES


def ring_of(accesses: Sequence[Access], pitch: int) -> Ring:
    """The exchange that these accesses to LX make, where each core has `pitch` bytes."""
    owners, starts, stops = (np.concatenate([each[n] for each in accesses]) for n in range(3))
    homes = starts * STICK_BYTES // pitch
    reached = np.bincount(np.unique([owners, homes], axis=1)[0]).max()
    sticks, _, order = _covered(starts, stops)
    is_shared = sticks.sum() < (stops - starts).sum()
    senders = np.unique(homes[order], return_inverse=True)[1]
    sent = np.bincount(senders, sticks) * STICK_BYTES
    # A run can pass from one core's row into the next, so the bytes say how many cores send.
    fans_out = sent.sum() <= pitch * (len(np.unique(owners)) - 1) and sent.max() >= pitch
    run = min(int((stops - starts).max()) * STICK_BYTES, pitch)
    return Ring(run, int(reached), bool(is_shared or fans_out), min(int(sent.max()), pitch))


def _covered(starts: Array, stops: Array) -> tuple[Array, int, Array]:
    """Gives the sticks that each range adds to the lower ones, the runs, and the ranges' order."""
    order = np.argsort(starts, kind="stable")
    starts, stops = starts[order], stops[order]
    reached = np.concatenate([starts[:1] - 1, np.maximum.accumulate(stops)[:-1]])
    added = np.maximum(stops - np.maximum(starts, reached), 0)
    return added, int((starts > reached).sum()), order
