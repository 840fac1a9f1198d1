"""Absorbing a copy into the op that feeds it, which then writes through the copy's map."""

from dataclasses import replace

from ktir.compute import Compute, Subscript, loops_of
from ktir.errors import Error
from ktir.layout import Layout
from ktir.machine.backend_checks import broken_rule
from ktir.machine.geometry import Geometry, geometry_of
from ktir.machine.stick_checks import check_alignment, check_sticks
from ktir.opfuncs import RESTICKIFY
from ktir.planning.folds.spans import finest, overlong
from ktir.support.memo import memoized
from ktir.target import Target


def overreaches(fused: Geometry, target: Target) -> bool:
    """Tells whether an op that has absorbed a copy is over the span limit for good.

    A restickify steps over a stick of rows at once. If it merges them into a longer dim, no order
    of dims can shorten that span.
    """
    compute = fused.compute
    merges = compute.opfunc is RESTICKIFY and any(len(s.terms) > 1 for s in compute.result)
    return merges and overlong(finest(fused), target) is not None


@memoized
def absorbed(
    producer: Compute, layouts: tuple[Layout, ...], copy: Compute, ends: tuple[Layout, ...]
) -> Compute | None:
    """Returns the producer rewritten to write where the copy does, or None if that is illegal.

    `layouts` are those of the producer's operands and result, and `ends` those of the copy's.
    """
    source, result = ends[0], ends[-1]
    if copy.index is not None or source.format is not result.format or source.format.is_narrow:
        return None
    # The copy must read all of the result plainly, so that its loops match the producer's.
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
