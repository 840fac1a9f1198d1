"""Folding a copy into the op that feeds it, which then writes through the copy's map."""

from dataclasses import replace
from functools import lru_cache

from ktir.compute import Compute, Subscript, loops_of
from ktir.conformance import broken_rule
from ktir.errors import Error
from ktir.geometry import geometry_of
from ktir.layout import Layout
from ktir.opfuncs import IDENTITY, RESTICKIFY
from ktir.planning.dataflow import Dataflow, Node, Value
from ktir.planning.spans import finest, overlong
from ktir.rules import check_alignment, check_sticks
from ktir.target import Target


def fold_copies(flow: Dataflow, target: Target) -> None:
    readers, leaving = flow.readers(), flow.leaving()
    producers: dict[Value, Node] = {}
    for node in flow.nodes:
        source = node.operands[0]
        producer = producers.get(source) if node.compute.opfunc is IDENTITY else None
        if (
            producer is not None
            and producer.into is None
            and producer.phase == node.phase
            and len(readers[source]) == 1
            and source not in leaving
            and (fused := _fused(producer.compute, producer.layouts, node.compute, node.layouts))
            and not _overreaches(fused, (*producer.layouts[:-1], node.layouts[-1]), target)
        ):
            del producers[source]
            node.compute, node.operands = fused, producer.operands
            node.source, node.pin = producer.source, producer.pin
        producers[node.result] = node
    flow.nodes = list(producers.values())


def _overreaches(fused: Compute, layouts: tuple[Layout, ...], target: Target) -> bool:
    """A restickify steps over a stick of rows at once. If it merges them into a longer dim, no
    order of dims can shorten that span."""
    merges = fused.opfunc is RESTICKIFY and any(len(s.terms) > 1 for s in fused.result)
    return merges and overlong(finest(geometry_of(fused, layouts)), target) is not None


@lru_cache(maxsize=1 << 12)
def _fused(
    producer: Compute, layouts: tuple[Layout, ...], copy: Compute, ends: tuple[Layout, ...]
) -> Compute | None:
    source, result = ends[0], ends[-1]
    if copy.index is not None or source.format is not result.format or source.format.is_narrow:
        return None
    renamed = {}
    for written, read, size in zip(producer.result, copy.inputs[0], source.shape, strict=True):
        if written == read == Subscript():
            continue
        if not all(s.terms and s == Subscript.of(s.loops[0]) for s in (written, read)):
            return None
        if not producer.sizes[written.loops[0]] == copy.sizes[read.loops[0]] == size:
            return None
        renamed[read.loops[0]] = written.loops[0]
    if renamed.keys() != set(loops_of(copy.result)):
        return None
    access = tuple(
        s._replace(terms=tuple(sorted((renamed[loop], step) for loop, step in s.terms)))
        for s in copy.result
    )
    fused, layouts = replace(producer, result=access), (*layouts[:-1], result)
    try:
        check_alignment(fused.accesses, layouts)
        check_sticks(geometry := geometry_of(fused, layouts))
    except Error:
        return None
    return None if broken_rule(geometry, (False,) * len(layouts)) else fused
