"""Addressing inside one function: the core's slice, memory views and access tiles."""

from collections.abc import Hashable, Sequence
from math import prod

from torch_mlir import ir

from ktir.dialect.affine import box, box_constraints, inequalities
from ktir.dialect.attributes import digit_exprs
from ktir.dialect.bindings import create, index_constant, segment_sizes, to_attribute
from ktir.dialect.upstream.ktdp import MemorySpaceAttr, tile_type
from ktir.machine.fold import Fold
from ktir.machine.formats import Format
from ktir.machine.geometry import Walk
from ktir.passes.lower_to_loops.nest import Axis, Dim, NestOperand, is_move
from ktir.passes.lower_to_loops.storage import Shape, element_type, format_mark
from ktir.support.memo import memoized

Attributes = dict[str, ir.Attribute]


def shape_of(axes: Sequence[Axis]) -> Shape:
    return tuple(axis.extent for axis in axes)


class Addresses:
    """Builds the addresses of one function, each number and view once.

    Call it only at the function's top level, so that what it has built can be used anywhere.
    """

    def __init__(self) -> None:
        self._built: dict[Hashable, ir.Value] = {}

    def constant(self, number: int) -> ir.Value:
        if number not in self._built:
            self._built[number] = index_constant(number)
        return self._built[number]

    def slice(self, fold: Fold, loop: int) -> ir.Value:
        """Builds the number of this core's slice of a split loop."""
        position = [digit for digit, _ in fold.core].index(loop)
        value = self._once("ktdp.get_compute_tile_id", ())
        if position:
            value = self.apply("arith.divui", value, prod(n for _, n in fold.core[:position]))
        if position < len(fold.core) - 1:
            value = self.apply("arith.remui", value, fold.split(loop))
        return value

    def origin(self, fold: Fold, loop: int, width: int, start: int = 0) -> ir.Value:
        """Builds the position at which this core's slice begins, if slices are `width` apart."""
        if fold.split(loop) == 1:
            return self.constant(start)
        value = self.slice(fold, loop)
        value = self.apply("arith.muli", value, width) if width > 1 else value
        return self.apply("arith.addi", value, start) if start else value

    def tile(self, view: NestOperand, pointer: ir.Value) -> ir.Value:
        operands = [self._memory(view, pointer), *(self._anchor(view, dim) for dim in view.dims)]
        result = tile_type(shape_of(view.axes))
        return create("ktdp.construct_access_tile", operands, [result], _direct(view)).result

    def indirect_tile(
        self, view: NestOperand, pointer: ir.Value, index: NestOperand, index_pointer: ir.Value
    ) -> ir.Value:
        memories = [self._memory(view, pointer), self._memory(index, index_pointer)]
        anchors = [[self._anchor(own, dim) for dim in own.dims] for own in (index, view)]
        captured = [*dict.fromkeys(anchors[0] + anchors[1])]
        dim = ir.AffineExpr.get_dim
        rows, others = (
            [
                dim(captured.index(anchor)) + dim(len(captured) + view.axes.index(own_dim.axis))
                for anchor, own_dim in zip(own_anchors, own.dims, strict=True)
            ]
            for own, own_anchors in zip((index, view), anchors, strict=True)
        )
        shape = shape_of(view.axes)
        attributes = {
            "per_dim_subscript_kinds": [True] + [False] * len(others),
            "per_dim_subscript_maps": [
                ir.AffineMap.get(len(captured) + len(shape), 0, exprs)
                for exprs in (rows, *([expr] for expr in others))
            ],
            "variables_space_set": box(shape),
            "variables_space_order": _identity(len(shape)),
            **segment_sizes(1, 1, len(captured), 0),
        }
        name = "ktdp.construct_indirect_access_tile"
        return create(name, memories + captured, [tile_type(shape)], attributes).result

    def _anchor(self, view: NestOperand, dim: Dim) -> ir.Value:
        if dim.slices == 1:
            return self.constant(dim.start)
        return self.origin(view.walk.geometry.fold, dim.axis.loop, dim.axis.extent, dim.start)

    def _memory(self, view: NestOperand, pointer: ir.Value) -> ir.Value:
        extents = [*filter(None, [view.rows]), *((dim.size, dim.stride) for dim in view.dims)]
        span = None if view.in_lx else view.walk.span
        description = (tuple(extents), view.format, span)
        if (key := (pointer, description)) not in self._built:
            result, attributes = memory_view(*description)
            op = create("ktdp.construct_memory_view", [pointer], [result], attributes)
            self._built[key] = op.result
        return self._built[key]

    def apply(self, name: str, value: ir.Value, number: int) -> ir.Value:
        return self._once(name, (value, self.constant(number)))

    def _once(self, name: str, operands: tuple[ir.Value, ...]) -> ir.Value:
        if (name, operands) not in self._built:
            self._built[name, operands] = create(name, operands, [ir.IndexType.get()]).result
        return self._built[name, operands]


@memoized
def memory_view(
    extents: tuple[tuple[int, int], ...], format: Format, span: int | None, core: int = -1
) -> tuple[ir.Type, Attributes]:
    """Returns the type and attributes of a view, given the size and stride of each dim.

    A view with a `span` is in LPDDR5. Any other is in the LX of `core`, by default the running one.
    """
    sizes, strides = zip(*extents, strict=True)
    space = "ct_local" if span is None else "global"
    attributes = {
        "static_sizes": ir.DenseI64ArrayAttr.get(list(sizes)),
        "static_strides": ir.DenseI64ArrayAttr.get(list(strides)),
        "coordinate_set": box(sizes),
        "memory_space": MemorySpaceAttr.get(to_attribute(space), to_attribute(core)),
        "ktir.span": span,
        **format_mark(format),
        **segment_sizes(1, 0, 0),
    }
    return ir.MemRefType.get(list(sizes), element_type(format)), attributes


def box_tile(
    view: ir.Value, anchor: Sequence[ir.Value], shape: Shape, slice: ir.AffineMap
) -> ir.Value:
    """Builds an access tile for a box in LX that is only moved."""
    attributes = _box(shape) | {"ktir.slice": slice}
    name = "ktdp.construct_access_tile"
    return create(name, [view, *anchor], [tile_type(shape)], attributes).result


def _box(shape: Shape) -> Attributes:
    return {
        "base_map": _identity(len(shape)),
        "access_tile_order": _identity(len(shape)),
        "access_tile_set": box(shape),
        **segment_sizes(1, len(shape), 0),
    }


@memoized
def _direct(view: NestOperand) -> Attributes:
    geometry = view.walk.geometry
    computed = view.walk is geometry.result and not is_move(geometry)
    return _box(shape_of(view.axes)) | {
        "ktir.slice": slice_number(view.walk) if view.in_lx else None,
        "ktir.real": _real_elements(view) if computed else None,
    }


def slice_number(walk: Walk) -> ir.AffineMap:
    """Maps a core to its slice's number, which is that of its first stick in the whole tensor."""
    strides = walk.slice_strides()
    digits = digit_exprs(walk.geometry.fold.core, ir.AffineExpr.get_dim(0))
    terms = (digit * strides[loop] for loop, digit in digits.items() if loop in strides)
    return ir.AffineMap.get(1, 0, [sum(terms, ir.AffineExpr.get_constant(0))])


def _real_elements(view: NestOperand) -> ir.Attribute:
    """Returns the set of a tile's elements that are not padding, with core and trip as symbols."""
    geometry, constraints = view.walk.geometry, box_constraints(shape_of(view.axes))
    core = digit_exprs(geometry.fold.core, ir.AffineExpr.get_symbol(0))
    time = digit_exprs(geometry.fold.time, ir.AffineExpr.get_symbol(1))
    zero = ir.AffineExpr.get_constant(0)
    for loop in geometry.compute.parallel:
        if geometry.extents[loop] > geometry.sizes[loop]:
            position = core.get(loop, zero) * geometry.tile[loop]
            position += time.get(loop, zero) * geometry.per_trip[loop]
            for dim, axis in enumerate(view.axes):
                if axis.loop == loop:
                    position += ir.AffineExpr.get_dim(dim) * axis.step
            constraints.append(position * -1 + (geometry.sizes[loop] - 1))
    return inequalities(len(view.axes), 2, constraints)


@memoized
def _identity(rank: int) -> ir.Attribute:
    return to_attribute(ir.AffineMap.get_identity(rank))
