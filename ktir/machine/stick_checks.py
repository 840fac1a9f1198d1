"""The device's rules for one op, which both the stage verifiers and the searches apply."""

from ktir.compute import Access, Sizes, Subscript
from ktir.errors import Error
from ktir.layout import INTERLEAVE_BLOCK, UNIT, Layout
from ktir.machine.backend_checks import tap_loops
from ktir.machine.formats import F32, I4, Format
from ktir.machine.geometry import Geometry, Walk, is_aligned
from ktir.machine.ring import check_shuffle
from ktir.opfuncs import Kind
from ktir.target import Target


def can_overrun(
    access: Access, shape: Sizes, sizes: Sizes, extents: Sizes, writes: bool, sliding: bool = False
) -> bool:
    """Whether loops of `sizes` may run on to `extents` without reaching other real elements.

    A read may run into anything but the next step of an outer loop; a write only into padding.
    """
    for size, subscript in zip(shape, access, strict=True):
        padded = [loop for loop in subscript.loops if extents[loop] > sizes[loop]]
        if padded and not sliding and not subscript.nests(extents):
            return False
        if writes:
            for loop, step in subscript.terms:
                if loop in padded and subscript.starts[0] + step * sizes[loop] < size:
                    return False
    return True


def is_unstrided(access: Access, layout: Layout, sliding: bool = False) -> bool:
    """Whether no dim is stepped over. The matrix unit's operands have no name for such a gap."""
    return all(
        dim == layout.stick
        or layout.shape[dim] == 1
        or (sliding and len(subscript.terms) == 2)
        or any(step == 1 for _, step in subscript.terms)
        for dim, subscript in enumerate(access)
    )


def depth(format: Format) -> int:
    """The elements of a reduced dim in one stick. An int4 stick has that many of two rows."""
    return min(format.lanes, INTERLEAVE_BLOCK)


def ends_dim(subscript: Subscript, loop: int, sizes: Sizes, layout: Layout, dim: int) -> bool:
    """Whether a loop's padding, up to a whole stick, is the padding of a dim."""
    alone = subscript.terms == ((loop, 1),) and subscript.offset % depth(layout.format) == 0
    return alone and not subscript.advances and subscript.last(sizes) + 1 == layout.size(dim)


def is_outermost(dim: int, layout: Layout) -> bool:
    outer = layout.device_size[: layout.dims.index(dim)]
    return dim not in layout.widths and all(count == 1 for count in outer)


def check_alignment(accesses: tuple[Access, ...], layouts: tuple[Layout, ...]) -> None:
    """What must hold before an op has a geometry at all."""
    for access, layout in zip(accesses, layouts, strict=True):
        if not is_aligned(access, layout):
            raise Error(f"has a view that starts or steps inside a stick of dim {layout.stick}")


def check_sticks(geometry: Geometry) -> None:
    """The stick rule of the op's OpFunc, and what follows from padding."""
    compute = geometry.compute
    kind, result = compute.opfunc.kind, geometry.result
    inputs = geometry.walks[: len(compute.inputs)]
    if any(walk.lane in (None, geometry.spare) and _is_dense(walk) for walk in geometry.walks):
        legal = False
    elif kind is Kind.CONTRACTION:
        roles = compute.roles()
        n = roles.n[0] if roles.n else geometry.spare
        legal = [walk.lane for walk in geometry.walks] == [roles.k[0], n, n]
    elif kind is Kind.RESTICKIFY:
        legal = geometry.first.lane != result.lane
    elif geometry.reduces_stick:
        legal = result.lane is None
    else:
        legal = all(
            walk.lane == result.lane or (walk.lane is None and result.lane not in walk.moves)
            for walk in inputs
        )
    if not legal or any(geometry.grains[loop] > 1 for w in compute.windows() for loop in w[1:]):
        raise Error(f"breaks the stick rule of {compute.opfunc}: {kind.value}")
    _check_norm(geometry)
    _check_arrangement(geometry, inputs)
    _check_packings(geometry)
    _check_indexing(geometry)
    _check_tails(geometry)
    if kind in (Kind.CONTRACTION, Kind.WINDOW):
        for access, layout in zip(compute.accesses, geometry.layouts, strict=True):
            if not is_unstrided(access, layout, compute.opfunc.windowed):
                raise Error(f"steps over part of a tensor, which {compute.opfunc} cannot")
    check_overrun(geometry)


def _is_dense(walk: Walk) -> bool:
    """Whether a walk that is meant to touch lane 0 alone would touch other real lanes."""
    along = walk.subscripts[walk.layout.stick]
    if walk is walk.geometry.result:
        return walk.layout.size(walk.layout.stick) > 1 or len(along.terms) > 1
    return not along.nests(walk.geometry.extents)


def _check_norm(geometry: Geometry) -> None:
    compute = geometry.compute
    if compute.normalised is None:
        return
    lane, paired = geometry.first.lane, compute.opfunc.paired
    if compute.normalised != (() if lane is None else (lane,)):
        raise Error(f"needs the dim that {compute.opfunc} normalises alone in the stick")
    if geometry.layouts[1 if paired is None else paired].stick != UNIT:
        raise Error("needs a stick for the moments of each row")


def _check_arrangement(geometry: Geometry, inputs: tuple[Walk, ...]) -> None:
    kind = geometry.compute.opfunc.kind
    dense = [
        walk.layout
        for walk in (*inputs, geometry.result)
        if walk.lane not in (None, geometry.spare) and walk.layout.format is F32
    ]
    if kind is Kind.CONVERSION and not all(layout.staggered for layout in dense):
        raise Error("converts float32 data that is not staggered")
    if kind is not Kind.RESTICKIFY and len({layout.staggered for layout in dense}) > 1:
        raise Error("mixes staggered and unstaggered operands")


def _check_packings(geometry: Geometry) -> None:
    """Each narrow operand has the stick that its OpFunc names. A copy keeps the one it finds."""
    compute, opfunc = geometry.compute, geometry.compute.opfunc
    if not opfunc.packings:
        narrow = [walk for walk in geometry.walks if walk.layout.format.is_narrow]
        if narrow and (_parts(narrow[0]) != _parts(narrow[-1]) or None in dict(_parts(narrow[0]))):
            raise Error(f"changes the stick of {narrow[0].layout.format} data, which no copy can")
        return
    roles = compute.roles() if opfunc.kind is Kind.CONTRACTION else None
    crossing = (roles.m, roles.k, ()) if roles else (compute.parallel,) * 2
    walks = [walk for walk in geometry.walks if walk is not geometry.index]
    for walk, packing, loops in zip(walks, opfunc.packings, crossing, strict=True):
        lane = walk.lane if walk.lane != geometry.spare else None
        across = [loop for loop in loops if loop != lane] or [UNIT]
        if packing and (lane is None or all(_parts(walk) != packing.over(lane, n) for n in across)):
            counts = "x".join(str(count) for _, count in packing.parts)
            raise Error(f"needs {packing.format} in sticks of {counts}, walked by its own loops")
    innermost, _ = _parts(geometry.result)[-1]
    if geometry.result.layout.format is I4 and geometry.sizes[innermost or 0] % 2:
        raise Error("ends in the middle of a byte of its result")


def _parts(walk: Walk) -> tuple[tuple[int | None, int], ...]:
    """An operand's stick, with the loop that walks each part."""
    loops = {walk.moves[loop].dim: loop for loop in walk.widths}
    return tuple((loops.get(dim), count) for dim, count in walk.layout.parts)


def _check_indexing(geometry: Geometry) -> None:
    if (index := geometry.index) is None:
        return
    if any(geometry.grains[loop] > 1 for loop in index.moves):
        raise Error("needs an index operand whose loops are outside the sticks of its data")
    if index.layout.stick != UNIT and (index.lane is None or len(index.moves) > 1):
        raise Error("needs an index operand that is sparse, or that one loop walks along")
    _check_index_tile(geometry)
    for walk in geometry.walks:
        if walk.indexed is not None and not is_outermost(walk.indexed, walk.layout):
            raise Error(f"indexes dim {walk.indexed}, which is not outermost on the device")


def _check_index_tile(geometry: Geometry) -> None:
    if (index := geometry.index) is not None and (loop := index.lane) is not None:
        tile, lanes = geometry.tile[loop], index.layout.format.lanes
        if tile % lanes and (tile > lanes or geometry.fold.slices(loop) > 1):
            raise Error(f"takes {tile} indices at a time: neither whole sticks, nor all of one")


def _check_tails(geometry: Geometry) -> None:
    """Padding along a reduced loop must be neutral."""
    compute = geometry.compute
    if compute.mask is not None and not geometry.reduces_stick:
        raise Error("has a mask but does not reduce along the stick")
    for loop in compute.reduced:
        if compute.opfunc.monoid and geometry.sizes[loop] % geometry.grains[loop]:
            neutral = compute.opfunc.monoid.neutral
            for walk in geometry.walks[:-1]:
                dim = walk.moves[loop].dim
                tail = ends_dim(walk.subscripts[dim], loop, geometry.sizes, walk.layout, dim)
                known = tail and (dim, neutral) in walk.layout.padding
                if compute.mask != neutral and not known:
                    raise Error(f"reduces over padding that is not known to hold {neutral}")


def check_overrun(geometry: Geometry) -> None:
    """Loops padded to whole sticks, or to equal slices, must stay off real elements."""
    compute = geometry.compute
    if geometry.extents == geometry.sizes:
        return
    for access, walk in zip(compute.accesses, geometry.walks, strict=True):
        writes, sliding = (
            walk is geometry.result,
            compute.opfunc.windowed and walk is geometry.first,
        )
        if not can_overrun(
            access, walk.layout.shape, geometry.sizes, geometry.extents, writes, sliding
        ):
            raise Error("pads a loop into elements that belong to another part of the tensor")


def check_extents(geometry: Geometry) -> None:
    """Every buffer must be allocated at the padded size."""
    for walk in geometry.walks:
        for dim, (least, multiple) in walk.needed_extents().items():
            extent = walk.layout.extent(dim)
            if extent < least or extent % multiple:
                need = f"at least {least}, a multiple of {multiple}"
                raise Error(f"needs dim {dim} padded to {need}, but its layout holds {extent}")


def check_fold(geometry: Geometry, target: Target) -> None:
    compute, fold = geometry.compute, geometry.fold
    if fold.cores > target.cores:
        raise Error(f"uses {fold.cores} cores, but the target has {target.cores}")
    split = [loop for loop in compute.reduced if fold.slices(loop) > 1]
    taps = tap_loops(geometry)
    if len(split) > 1 or any(fold.tiles(loop) > 1 or loop in taps for loop in split):
        raise Error("may split one reduced loop, over cores only, and not a window")
    if split and fold.core[0][0] != split[0]:
        raise Error("must give adjacent cores to the slices of a reduced loop")
    for loop in (*compute.reduced, *(geometry.index.moves if geometry.index else ())):
        if geometry.units(loop) % fold.slices(loop):
            units, slices = geometry.units(loop), fold.slices(loop)
            raise Error(f"cannot cut the {units} steps of loop {loop} into {slices} equal slices")
    if compute.opfunc.kind is Kind.SHUFFLE:
        check_shuffle(geometry)
    _check_index_tile(geometry)
    check_overrun(geometry)


def check_span(walk: Walk, target: Target) -> None:
    if walk.span > target.span_bytes:
        limit = target.span_bytes
        raise Error(f"spans {walk.span} bytes of a tensor on one core, over the limit of {limit}")
