"""Deciding what lives in LX, and at which address, once every op has its fold.

A *stay* is a tensor together with the ops that could share it in LX, because they give each
core the same box of it. If its writer is not among them, a copy brings it in. If anything else
reads it, a copy takes it out.
"""

from dataclasses import dataclass, field, replace

from ktir.machine.geometry import Geometry, Ownership, geometry_of
from ktir.opfuncs import Kind
from ktir.planning.dataflow import Dataflow, Node, Value, copy_of
from ktir.planning.folds.spans import overlong
from ktir.planning.memory.ownership import fold_owning, lx_ownership
from ktir.planning.memory.packing import Lease, pack
from ktir.planning.memory.sections import sections
from ktir.target import Target

HORIZON = 48
"""An input is not kept in LX for a reader that is more ops away than this."""


@dataclass(eq=False)
class _Stay:
    value: Value
    ownership: Ownership
    writer: int | None
    reads: list[tuple[int, int]] = field(default_factory=list)
    """(op, operand) for each read."""
    copy: Geometry | None = None
    lease: Lease = field(init=False)


def plan_scratchpad(flow: Dataflow, target: Target, joint: bool) -> None:
    """The baseline takes buffers in program order. The joint planner takes short stays first, and
    keeps each within its section."""
    geometries = [node.geometry for node in flow.nodes]
    regions = [node.phase for node in flow.nodes]
    if joint:
        regions = [section.start for section in sections(flow) for _ in section]
    stays = _worthwhile(flow, _stays(flow, geometries, regions), target)
    _span_repetitions(flow, stays)
    stays = _with_carried_joined(flow, stays)
    _pair_in_place(stays, geometries)
    if joint:
        stays.sort(
            key=lambda stay: (stay.lease.end - stay.lease.start) // (2 * len(stay.reads) or 1)
        )
    pack(dict.fromkeys(stay.lease for stay in stays), target.lx_bytes)
    _apply(flow, [stay for stay in stays if stay.lease.address is not None])


def _stays(flow: Dataflow, geometries: list[Geometry], regions: list[int]) -> list[_Stay]:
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


def _worthwhile(flow: Dataflow, stays: list[_Stay], target: Target) -> list[_Stay]:
    """Give a lease to each stay that saves traffic.

    Leases count three steps to an op: 3n for a copy into LX before op n, 3n + 1 for the op, and
    3n + 2 for what follows it. So what op 2 writes and op 4 reads last is held from 7 to 13. An
    input that ops 2 and 4 read is held from 6, and saves traffic only because it is read twice.
    """
    readers, leaving, replaced = flow.readers(), flow.leaving(), flow.replaced()
    kept = []
    for stay in stays:
        value, size = stay.value, stay.ownership.bytes
        least = 2 if stay.writer is None else int(value not in replaced)
        if len(stay.reads) < least or size > target.lx_bytes:
            continue
        if stay.writer is None or value in leaving or len(stay.reads) < len(readers[value]):
            whole = geometry_of(copy_of(value.layout), (value.layout, value.layout))
            stay.copy = fold_owning(whole, 0, stay.ownership)
            if stay.copy is None or overlong(stay.copy, target):
                continue
        start = 3 * stay.reads[0][0] if stay.writer is None else 3 * stay.writer + 1
        stay.lease = Lease(start, 3 * stay.reads[-1][0] + 1 if stay.reads else start, size)
        kept.append(stay)
    return kept


def _span_repetitions(flow: Dataflow, stays: list[_Stay]) -> None:
    """What comes into LX before a repetition, and is read in it, is needed until its last trip."""
    ends = {each: n for n, node in enumerate(flow.nodes) for each in node.nest}
    for stay in stays if ends else ():
        around = flow.nodes[stay.lease.start // 3].nest
        entered = {each for n, _ in stay.reads for each in flow.nodes[n].nest if each not in around}
        stay.lease.end = max([stay.lease.end, *(3 * ends[each] + 2 for each in entered)])


def _with_carried_joined(flow: Dataflow, stays: list[_Stay]) -> list[_Stay]:
    """The values that take turns in one buffer share a lease, if all of them can stay in LX as
    they are. Otherwise their writers send them to LPDDR5."""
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
    before: dict[int, list[Node]] = {}
    after: dict[int, list[Node]] = {}
    for stay in stays:
        if stay.copy is None:
            stay.value.lx_address = stay.lease.address
            continue
        local = Value(stay.value.layout, lx_address=stay.lease.address)
        for position, operand in stay.reads:
            reader = flow.nodes[position]
            reader.operands = [*reader.operands[:operand], local, *reader.operands[operand + 1 :]]
            reader.is_new = True
        if stay.writer is None:
            position, copies, source, result = stay.reads[0][0], before, stay.value, local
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
