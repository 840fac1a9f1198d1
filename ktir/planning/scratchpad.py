"""Deciding what lives in LX, and at which address, once every op has its fold.

A *stay* is a tensor together with the ops that could share it in LX, because they give each
core the same box of it. If its writer is not among them, a copy brings it in. If anything else
reads it, a copy takes it out.
"""

from dataclasses import dataclass, field, replace

from ktir.geometry import Geometry, Ownership, geometry_of
from ktir.opfuncs import Kind
from ktir.planning.dataflow import Dataflow, Node, Value, copy_of
from ktir.planning.ownership import fold_owning, lx_ownership
from ktir.planning.packing import Lease, pack
from ktir.planning.sections import sections
from ktir.planning.spans import overlong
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
    """July's solver takes buffers in program order. The joint one takes short stays first, and
    keeps each within its section."""
    geometries = [node.geometry for node in flow.nodes]
    regions = [node.phase for node in flow.nodes]
    if joint:
        regions = [section.start for section in sections(flow) for _ in section]
    stays = _worthwhile(flow, _stays(flow, geometries, regions), target)
    _pair_in_place(stays, geometries)
    if joint:
        stays.sort(key=lambda stay: (stay.lease.end - stay.lease.start) // (2 * len(stay.reads)))
    pack((stay.lease for stay in stays), target.lx_bytes)
    _apply(flow, [stay for stay in stays if stay.lease.address is not None])


def _stays(flow: Dataflow, geometries: list[Geometry], regions: list[int]) -> list[_Stay]:
    stays = []
    latest: dict[tuple[object, ...], _Stay] = {}
    for position, (node, geometry) in enumerate(zip(flow.nodes, geometries, strict=True)):
        for operand, value in enumerate(node.operands):
            if value.lx_address is None and (ownership := lx_ownership(geometry, operand)):
                key = (value, ownership, regions[position], node.loop)
                stay = latest.get(key)
                if stay is None or (stay.writer is None and position - stay.reads[-1][0] > HORIZON):
                    stay = latest[key] = _Stay(value, ownership, None)
                    stays.append(stay)
                stay.reads.append((position, operand))
        if node.into is None and (ownership := lx_ownership(geometry, -1)):
            stays.append(_Stay(node.result, ownership, position))
            latest[node.result, ownership, regions[position], node.loop] = stays[-1]
    return stays


def _worthwhile(flow: Dataflow, stays: list[_Stay], target: Target) -> list[_Stay]:
    """Give a lease to each stay that saves traffic. Op n is step 3n + 1, between its copies."""
    readers, leaving = flow.readers(), flow.leaving()
    kept = []
    for stay in stays:
        value, size = stay.value, stay.ownership.bytes
        if len(stay.reads) < (2 if stay.writer is None else 1) or size > target.lx_bytes:
            continue
        if stay.writer is None or value in leaving or len(stay.reads) < len(readers[value]):
            whole = geometry_of(copy_of(value.layout), (value.layout, value.layout))
            stay.copy = fold_owning(whole, 0, stay.ownership)
            if stay.copy is None or overlong(stay.copy, target):
                continue
        start = 3 * stay.reads[0][0] if stay.writer is None else 3 * stay.writer + 1
        stay.lease = Lease(start, 3 * stay.reads[-1][0] + 1, size)
        kept.append(stay)
    return kept


def overwrites_safely(geometry: Geometry, operand: int) -> bool:
    """Whether each element of the result may replace the input element that it comes from."""
    walk, result = geometry.walks[operand], geometry.result
    return (
        geometry.compute.opfunc.kind is Kind.POINTWISE
        and walk.lane == result.lane
        and walk.strides(in_lx=True) == result.strides(in_lx=True)
    )


def _pair_in_place(stays: list[_Stay], geometries: list[Geometry]) -> None:
    written = {stay.writer: stay.lease for stay in stays if stay.writer is not None}
    for stay in stays:
        last = stay.reads[-1][0]
        operands = [operand for position, operand in stay.reads if position == last]
        if last in written and all(overwrites_safely(geometries[last], n) for n in operands):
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
        copies.setdefault(position, []).append(replace(copy, fold=stay.copy.fold, loop=node.loop))
    flow.nodes = [
        each
        for position, node in enumerate(flow.nodes)
        for each in (*before.get(position, ()), node, *after.get(position, ()))
    ]
