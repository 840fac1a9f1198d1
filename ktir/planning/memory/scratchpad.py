"""Deciding what lives in LX, and at which address, once every op has its fold.

A *stay* is a tensor together with the ops that could share it in LX, because they give each
core the same box of it. If its writer is not among them, a copy brings it in: a shuffle from its
writer's stay, or else one from LPDDR5. If anything else reads it, a copy takes it out.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import groupby

from ktir.cost import op_cost
from ktir.machine.geometry import Geometry, Ownership, geometry_of
from ktir.machine.ring import can_read_shuffled
from ktir.opfuncs import MOMENTS, Kind
from ktir.planning.dataflow import Dataflow, Node, Value, copy_of
from ktir.planning.folds.spans import overlong
from ktir.planning.memory.ownership import fold_owning, lx_ownership
from ktir.planning.memory.packing import Lease, pack
from ktir.planning.memory.sections import sections
from ktir.planning.memory.transfers import lx_saving, may_shuffle, transfer
from ktir.target import Target

HORIZON = 48
"""An input is not kept in LX for a reader that is more ops away than this."""
LEAST_SAVING_US = 1


@dataclass(eq=False)
class _Stay:
    value: Value
    ownership: Ownership
    writer: int | None
    reads: list[tuple[int, int]] = field(default_factory=list)
    """(op, operand) for each read."""
    copy: Geometry | None = None
    source: "_Stay | None" = None
    """The stay from which its `copy` shuffles it."""
    fed: list["_Stay"] = field(default_factory=list)
    """The stays whose source it is."""
    lease: Lease = field(init=False)

    @property
    def uses(self) -> list[tuple[int, int]]:
        """Lists the reads of the buffer, and then its write as operand -1."""
        return self.reads if self.writer is None else [*self.reads, (self.writer, -1)]

    @property
    def is_loaded(self) -> bool:
        """Tells whether a copy from LPDDR5 brings the tensor in."""
        return self.writer is None and self.source is None

    @property
    def saves_traffic(self) -> bool:
        """Tells whether the stay serves any read, beyond the one that loading it costs."""
        return self.served > self.is_loaded

    @property
    def served(self) -> int:
        """Counts the reads that this stay and those that it feeds take off LPDDR5."""
        return len(self.reads) + sum(len(stay.reads) for stay in self.fed)


def plan_scratchpad(flow: Dataflow, target: Target, joint: bool) -> None:
    """Gives LX addresses to the tensors that gain from one, and adds the copies that they need.

    The baseline planner takes buffers in program order. The joint planner takes short stays first,
    and keeps each within its section.
    """
    geometries = [node.geometry for node in flow.nodes]
    regions = [node.phase for node in flow.nodes]
    if joint:
        regions = [section.start for section in sections(flow) for _ in section]
    stays = _stays(flow, geometries, regions)
    if joint:
        stays = _with_shuffles(flow, stays, regions, target)
    stays = _worthwhile(flow, stays, target, joint)
    _span_repetitions(flow, stays)
    stays = _with_carried_joined(flow, stays)
    _pair_in_place(stays, geometries)
    if not joint:
        pack(dict.fromkeys(stay.lease for stay in stays), target.lx_bytes)
    for _, own in groupby(stays, lambda stay: regions[stay.lease.start // 3]) if joint else ():
        _pack_best(flow, list(own), target.lx_bytes)
    _apply(flow, _placed(stays, target))


def _pack_best(flow: Dataflow, stays: list[_Stay], capacity: int) -> None:
    """Packs short stays first, or else large ones first if that leaves less out of LX."""

    def packed(key: Callable[[_Stay], int]) -> tuple[int, list[int | None]]:
        for stay in stays:
            stay.lease.address = None
        pack(dict.fromkeys(stay.lease for stay in sorted(stays, key=key)), capacity)
        left_out = [stay for stay in stays if stay.lease.address is None]
        lost = sum(s.lease.size * flow.nodes[n].repeats for s in left_out for n, _ in s.uses)
        return lost, [stay.lease.address for stay in stays]

    best = packed(lambda s: (s.lease.end - s.lease.start) // (2 * s.served or 1))
    if best[0]:
        best = min(best, packed(lambda stay: -stay.lease.size), key=lambda each: each[0])
    for stay, address in zip(stays, best[1], strict=True):
        stay.lease.address = address


def _stays(flow: Dataflow, geometries: list[Geometry], regions: list[int]) -> list[_Stay]:
    """Groups the write and the reads of each tensor into stays, by box, region and time loop."""
    stays = []
    latest: dict[tuple[object, ...], _Stay] = {}
    for position, (node, geometry) in enumerate(zip(flow.nodes, geometries, strict=True)):
        for operand, value in enumerate(node.operands):
            if value.lx_address is None and (ownership := lx_ownership(geometry, operand)):
                key = (value, ownership, regions[position], node.tiling)
                stay = latest.get(key)
                if stay is None or (stay.writer is None and position - stay.reads[-1][0] > HORIZON):
                    stay = latest[key] = _Stay(value, ownership, None)
                    stays.append(stay)
                stay.reads.append((position, operand))
        if node.into is None and (ownership := lx_ownership(geometry, -1)):
            stays.append(_Stay(node.result, ownership, position))
            latest[node.result, ownership, regions[position], node.tiling] = stays[-1]
    return stays


def _with_shuffles(
    flow: Dataflow, stays: list[_Stay], regions: list[int], target: Target
) -> list[_Stay]:
    """Add a stay for each box that is better reached over the ring, and give it its reads."""
    readers, leaving, nodes = flow.readers(), flow.leaving(), flow.nodes
    carried, taken = set(flow.replaced().values()), set[tuple[int, int]]()

    def saving(reads: list[tuple[int, int]]) -> float:
        return sum(
            lx_saving(nodes[n].geometry, operand, target.calibration) for n, operand in reads
        )

    for source in stays:
        value, writer = source.value, source.writer
        if writer is None or value in carried or not may_shuffle(nodes[writer]):
            continue
        boxes: dict[Ownership | None, list[tuple[int, int]]] = {}
        for n in dict.fromkeys(readers[value]):
            node = nodes[n]
            if (
                regions[n] == regions[writer]
                and may_shuffle(node)
                and can_read_shuffled(node.geometry)
            ):
                for operand in (k for k, each in enumerate(node.operands) if each is value):
                    boxes.setdefault(node.geometry.walks[operand].ownership, []).append(
                        (n, operand)
                    )
        gains = {}
        for box, reads in boxes.items():
            way = transfer(value.layout, source.ownership, box, target.calibration)
            if box and way.shuffle and box.bytes + source.ownership.bytes <= target.lx_bytes:
                gains[_Stay(value, box, None, reads, way.shuffle, source)] = (
                    saving(reads) - way.price
                )
        # The tensor need not be written out at all, if every read is served.
        source.fed = list(gains)
        is_spared = value not in leaving and source.served == len(readers[value])
        if not is_spared or sum(gains.values()) + saving([(writer, -1)]) <= 0:
            source.fed = [stay for stay, gain in gains.items() if gain > 0]
        taken.update(read for stay in source.fed for read in stay.reads)
    for stay in stays if taken else ():
        stay.reads = [read for read in stay.reads if read not in taken]
    return [each for stay in stays for each in (stay, *stay.fed)]


def _copy_through_ddr(stay: _Stay, target: Target) -> Geometry | None:
    """Returns the copy between LPDDR5 and the stay's boxes, or None if no legal fold has those."""
    layout = stay.value.layout
    copy = fold_owning(geometry_of(copy_of(layout), (layout, layout)), 0, stay.ownership)
    return None if copy is None or overlong(copy, target) else copy


def _placed(stays: list[_Stay], target: Target) -> list[_Stay]:
    """Keeps the stays with an address. A shuffle needs both ends, or its readers use LPDDR5."""
    placed = {stay: None for stay in stays if stay.lease.address is not None}
    for stay in stays:
        if stay in placed and not all(fed in placed for fed in stay.fed):
            stay.copy, stay.fed = (
                _copy_through_ddr(stay, target),
                [*filter(placed.__contains__, stay.fed)],
            )
            if stay.copy is None or not stay.served:
                del placed[stay]
    return [stay for stay in placed if stay.source is None or stay.source in placed]


def _saves_time(flow: Dataflow, stay: _Stay, target: Target, in_lx: set[tuple[int, int]]) -> bool:
    """Tells whether a copy into or out of LX pays, although only one op uses it.

    It can, since a matmul may pass over an operand many times, and LPDDR5 is slow to turn between
    reads and writes. If it pays, the use is added to `in_lx`.
    """
    if not (uses := stay.uses) or (copy := _copy_through_ddr(stay, target)) is None:
        return False
    (position, operand), node = uses[0], flow.nodes[uses[0][0]]
    before = [(position, n) in in_lx for n in (*range(len(node.operands)), -1)]
    after = before.copy()
    after[operand] = True
    old, new, added = (
        op_cost(geometry, tuple(places), target.calibration).time_us
        for geometry, places in (
            (node.geometry, before),
            (node.geometry, after),
            (copy, (False, True)),
        )
    )
    if pays := old - new - added > LEAST_SAVING_US:
        in_lx.add(uses[0])
    return pays


def _worthwhile(flow: Dataflow, stays: list[_Stay], target: Target, joint: bool) -> list[_Stay]:
    """Give a lease to each stay that saves traffic, or under the joint planner time.

    Leases count three steps to an op: 3n for a copy into LX before op n, 3n + 1 for the op, and
    3n + 2 for what follows it. So what op 2 writes and op 4 reads last is held from 7 to 13. An
    input that ops 2 and 4 read is held from 6, and saves traffic only because it is read twice.
    """
    readers, leaving, replaced = flow.readers(), flow.leaving(), flow.replaced()
    in_lx = {use for stay in stays if stay.saves_traffic for use in stay.uses}
    moments = {node.result for node in flow.nodes if node.compute.opfunc is MOMENTS}
    kept = []
    for stay in stays:
        value, size = stay.value, stay.ownership.bytes
        is_wanted = stay.saves_traffic or (stay.writer is not None and value in replaced)
        if size > target.lx_bytes or not (
            is_wanted or (joint and _saves_time(flow, stay, target, in_lx))
        ):
            continue
        is_needed_outside = value in leaving or stay.served < len(readers[value])
        if stay.is_loaded or (stay.writer is not None and is_needed_outside):
            stay.copy = None if value in moments else _copy_through_ddr(stay, target)
            if stay.copy is None:
                continue
        start = 3 * stay.reads[0][0] if stay.writer is None else 3 * stay.writer + 1
        ends = (*(3 * n + 1 for n, _ in stay.reads[-1:]), *(3 * s.reads[0][0] for s in stay.fed))
        stay.lease = Lease(start, max(ends, default=start), size)
        kept.append(stay)
    return kept


def _span_repetitions(flow: Dataflow, stays: list[_Stay]) -> None:
    """Extends to a repetition's end the lease of what enters LX before it and is read inside it."""
    ends = {each: n for n, node in enumerate(flow.nodes) for each in node.nest}
    for stay in stays if ends else ():
        around = flow.nodes[stay.lease.start // 3].nest
        entered = {each for n, _ in stay.reads for each in flow.nodes[n].nest if each not in around}
        stay.lease.end = max([stay.lease.end, *(3 * ends[each] + 2 for each in entered)])


def _with_carried_joined(flow: Dataflow, stays: list[_Stay]) -> list[_Stay]:
    """Gives one lease to the carried values that take turns in one buffer.

    That works only if all of them stay in LX in the same boxes, with no copy. Otherwise their stays
    are dropped, and their writers send them to LPDDR5.
    """
    if not (replaced := flow.replaced()):
        return stays
    buffers, written = flow.buffers(), {s.value: s for s in stays if s.writer is not None}
    dropped: list[_Stay] = []
    for buffer in dict.fromkeys(buffers[value] for value in replaced):
        values = [value for value, first in buffers.items() if first is buffer]
        own = [written[value] for value in values if value in written]
        whole = len(own) == len(values) and not any(stay.copy for stay in own)
        if whole and len({stay.ownership for stay in own}) == 1:
            lease = replace(own[0].lease, end=max(stay.lease.end for stay in own))
            for stay in own:
                stay.lease = lease
        else:
            dropped += own
    return [stay for stay in stays if stay not in dropped]


def overwrites_safely(geometry: Geometry, operand: int) -> bool:
    """Whether each element of the result may replace the input element that it comes from."""
    walk, result = geometry.walks[operand], geometry.result
    return (
        geometry.compute.opfunc.kind is Kind.POINTWISE
        and walk.lane == result.lane
        and walk.strides(in_lx=True) == result.strides(in_lx=True)
    )


def _pair_in_place(stays: list[_Stay], geometries: list[Geometry]) -> None:
    """Lets a result have the address of an operand that its op reads last and may overwrite."""
    # Op n runs at step 3n + 1 of a lease, as `_worthwhile` explains.
    written = {s.writer: s.lease for s in stays if s.writer == (s.lease.start - 1) / 3}
    for stay in stays:
        last, is_past = divmod(stay.lease.end - 1, 3)
        operands = [operand for position, operand in stay.reads if position == last and not is_past]
        if (
            operands
            and last in written
            and all(overwrites_safely(geometries[last], n) for n in operands)
        ):
            stay.lease.partners.append(written[last])
            written[last].partners.append(stay.lease)


def _apply(flow: Dataflow, stays: list[_Stay]) -> None:
    """Records each stay's address, and puts its copy before its readers or after its writer."""
    before: dict[int, list[Node]] = {}
    after: dict[int, list[Node]] = {}
    held = {stay: Value(stay.value.layout) if stay.copy else stay.value for stay in stays}
    for stay, local in held.items():
        local.lx_address = stay.lease.address
        if stay.copy is None:
            continue
        for position, operand in stay.reads:
            reader = flow.nodes[position]
            reader.operands = [*reader.operands[:operand], local, *reader.operands[operand + 1 :]]
            reader.is_new = True
        if stay.writer is None:
            source = held[stay.source] if stay.source else stay.value
            position, copies, result = stay.reads[0][0], before, local
        else:
            position, copies, source, result = stay.writer, after, local, stay.value
            flow.nodes[position].result, flow.nodes[position].is_new = local, True
        node = flow.nodes[position]
        copy = node.helper(stay.copy.compute, [source], result)
        copies.setdefault(position, []).append(
            replace(copy, fold=stay.copy.fold, tiling=node.tiling)
        )
    flow.nodes = [
        each
        for position, node in enumerate(flow.nodes)
        for each in (*before.get(position, ()), node, *after.get(position, ()))
    ]
