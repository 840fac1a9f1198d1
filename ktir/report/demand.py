"""Which elements of each buffer, and which points of each op, a plan's results depend on.

The ops are walked backwards. In `x.exp()[:2]` the result needs two rows of the exponential, so it
needs two rows of `x`, however many the plan computes.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from math import prod

from ktir.compute import Access, Subscript
from ktir.dialect.schedule import Buffer, DeviceOp, Group, Kernel, Schedule, TimeLoop
from ktir.report import regions
from ktir.report.regions import Box

MOST_BOXES = 16
"""An op whose result is wanted in more pieces is taken to be wanted in the box around them."""

Points = tuple[range, ...]
"""A part of an op's work: values of its loops, and then of the time loops around it."""


class Demand:
    """`results` are the parts of buffers that leave the device."""

    def __init__(self, schedule: Schedule, results: Mapping[Buffer, Box]) -> None:
        self.read: dict[Buffer, list[Box]] = defaultdict(list)
        """What ops need of the contents that a buffer starts with."""
        self.written: dict[Buffer, list[Box]] = defaultdict(list)
        """What ops put in each of the results."""
        self._points: dict[DeviceOp, list[Box]] = defaultdict(list)
        self._results = results
        self._in_loops = {op.buffers[-1] for op in schedule.device_ops if op.trips}
        self._first_rows: dict[tuple[DeviceOp, Buffer], int] = {}
        self._rows_taken = Counter[Buffer]()
        for step in reversed(schedule.steps):
            if isinstance(step, Kernel):
                self._visit_group(step)

    def points(self, op: DeviceOp) -> int:
        return regions.count(self._points[op])

    def _visit_group(self, group: Group) -> None:
        # What a trip reads of a carried value, the trip before has to write.
        for _ in range(2 if isinstance(group, TimeLoop) and len(group.op.operands) else 1):
            for inner in reversed(group.body):
                self._visit_group(inner) if isinstance(inner, Group) else self._visit(inner)

    def _visit(self, op: DeviceOp) -> None:
        compute, (*operands, result) = op.geometry.compute, op.buffers
        trips = op.trips if op.geometry.fold.trips == 1 else (*op.trips[:-1], 1)
        everything = tuple(range(size) for size in (*compute.sizes, *trips))
        wanted = [*self.read[result], *([self._results[result]] if result in self._results else ())]
        if len(wanted) > MOST_BOXES:
            wanted = [regions.hull(wanted)]
        parts = [_reaching(box, compute.result, everything, len(compute.sizes)) for box in wanted]
        if not op.trips and not any(subscript.indirect for subscript in compute.result):
            overwritten = self._box(op, compute.result, result, everything)
            self.read[result] = regions.without(self.read[result], overwritten)
        for points in filter(all, dict.fromkeys(parts)):
            regions.add(self._points[op], tuple(map(regions.bits_of, points)))
            if result in self._results:
                regions.add(self.written[result], self._box(op, compute.result, result, points))
            for access, buffer in zip(compute.accesses, operands, strict=False):
                regions.add(self.read[buffer], self._box(op, access, buffer, points))

    def _box(self, op: DeviceOp, access: Access, buffer: Buffer, points: Points) -> Box:
        """The elements that these points reach.

        A loop that moves along several dims, as on a diagonal, counts in the first of them.
        """
        loops, box, moved = len(op.geometry.compute.sizes), [], set[int]()
        for subscript, size in zip(access, buffer.layout.shape, strict=True):
            bits, start = 1, subscript.offset
            for loop, step in _terms(subscript, loops):
                values = points[loop][:1] if loop in moved else points[loop]
                start += min(step * values[0], step * values[-1])
                bits = regions.repeat_bits(bits, abs(step) * values.step, len(values))
                moved.add(loop)
            if subscript.indirect:
                bits = self._rows(op, buffer, size, self._picks(op, access, points))
            box.append(bits << start & (1 << size) - 1)
        return tuple(box)

    def _picks(self, op: DeviceOp, access: Access, points: Points) -> int:
        """How many indices a gather or a scatter applies to each place in its other dims."""
        compute = op.geometry.compute
        loops = len(compute.sizes)
        own, indexing = (
            {loop for subscript in each for loop, _ in _terms(subscript, loops)}
            for each in (access, compute.index or ())
        )
        if op.buffers[-2] in self._in_loops:
            indexing.update(range(loops, len(points)))
        return prod(len(points[loop]) for loop in indexing - own)

    def _rows(self, op: DeviceOp, table: Buffer, size: int, count: int) -> int:
        """Indices are not known yet, so each is taken to pick a row that no other has."""
        if (op, table) not in self._first_rows:
            self._first_rows[op, table] = self._rows_taken[table] % size
            self._rows_taken[table] += count
        rows = (1 << min(count, size)) - 1 << self._first_rows[op, table]
        return rows | rows >> size


def _terms(subscript: Subscript, loops: int) -> Iterator[tuple[int, int]]:
    yield from subscript.terms
    yield from ((loops + depth, step) for depth, step, _ in subscript.advances)


def _reaching(box: Box, access: Access, everything: Sequence[range], loops: int) -> Points:
    """The points whose subscripts can be in the box. A range is empty if there are none."""
    points = list(everything)
    for subscript, wanted in zip(access, box, strict=True):
        terms = [(n, step, len(everything[n])) for n, step in _terms(subscript, loops)]
        if subscript.indirect:
            continue
        wanted >>= subscript.starts[0]
        if not terms and not wanted & 1:
            return (range(0),)
        for loop, step, size in terms:
            hits = wanted
            for other, stride, count in terms:
                hits = hits if other == loop else regions.repeat_bits(hits, -abs(stride), count)
            if not (hits := hits & regions.repeat_bits(1, abs(step), size)):
                return (range(0),)
            if step > 0:
                found = regions.range_around(hits)
                first, last, gap = (each // step for each in (found[0], found[-1], found.step))
                points[loop] = range(first, last + 1, gap or 1)
    return tuple(points)
