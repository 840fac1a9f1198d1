"""A shuffle: each core loads its box from a view of all the source cores' LX.

That view has a dim for each digit of a source core's number, and then the dims of one core's tile.
Say that 4 cores each hold 16 rows of 4 sticks, and that each is to get all 64 rows of one stick:

    view [4 cores, 4 sticks, 16 rows, 64]    core c loads [0:4, c, 0:16, 0:64]
"""

from itertools import product

from torch_mlir import ir

from ktir.dialect.affine import box_constraints, inequalities
from ktir.dialect.bindings import create
from ktir.layout import row_major_strides
from ktir.machine.formats import Format
from ktir.machine.geometry import Geometry
from ktir.passes.lower_to_loops.storage import Shape, element_type, tensor_of
from ktir.passes.lower_to_loops.tiles import Addresses, box_tile, memory_view, slice_number


def build_shuffle(shuffle: Geometry, source: ir.Value, result: ir.Value, at: Addresses) -> None:
    old, new, format = shuffle.first, shuffle.result, shuffle.result.layout.format
    held, wanted = (walk.reach(walk.geometry.tile) for walk in (old, new))
    digits = dict(reversed(old.geometry.fold.core))
    strides = {dim: sticks * format.lanes for dim, sticks in new.dim_strides(in_lx=True).items()}

    def start(dim: int, unit: int, count: int) -> ir.Value:
        """Builds one digit of the position at which this core's box starts along a dim."""
        origin = at.origin(shuffle.fold, dim, wanted[dim])
        return at.apply("arith.remui", at.apply("arith.divui", origin, unit), count)

    # (anchor, extent, stride in the result's tile) for each dim of the view
    axes = [
        *(
            (start(dim, held[dim], count), -(-wanted[dim] // held[dim]), held[dim] * strides[dim])
            for dim, count in digits.items()
        ),
        *((start(dim, 1, n), min(n, wanted[dim]), strides[dim]) for dim, n in held.items()),
        (at.constant(0), format.lanes, 1),
    ]
    anchor, shape, steps = zip(*axes, strict=True)
    every = _all_cores(source, tuple(digits.values()), (*held.values(), format.lanes), format)
    tile = box_tile(every, anchor, shape, slice_number(old))
    loaded = create("ktdp.load", [tile], [tensor_of(shape, format)]).result
    type, attributes = memory_view(tuple(zip(shape, steps, strict=True)), format, None)
    own = create("ktdp.construct_memory_view", [result], [type], attributes).result
    tile = box_tile(own, [at.constant(0)] * len(shape), shape, slice_number(new))
    create("ktdp.store", [loaded, tile], attributes={"ktir.opfunc": shuffle.compute.opfunc.name})


def _all_cores(pointer: ir.Value, cores: Shape, tile: Shape, format: Format) -> ir.Value:
    sizes, parts = (*[1] * len(cores), *tile), []
    extents = tuple(zip(sizes, row_major_strides(sizes), strict=True))
    for core, place in enumerate(product(*map(range, cores))):
        type, attributes = memory_view(extents, format, None, core)
        held = inequalities(len(sizes), 0, box_constraints(sizes, place))
        attributes = attributes | {"coordinate_set": held}
        parts.append(create("ktdp.construct_memory_view", [pointer], [type], attributes).result)
    whole = ir.MemRefType.get([*cores, *tile], element_type(format))
    return create("ktdp.construct_distributed_memory_view", parts, [whole]).result
