"""Building ops that have a body."""

from collections.abc import Sequence

from torch_mlir import ir

from ktir.dialect.bindings import create, segment_sizes
from ktir.passes.lower_to_loops.nest import Axis
from ktir.support.memo import memoized

Axes = tuple[Axis, ...]


def generic(
    axes: Axes, operands: Sequence[ir.Value], spans: Sequence[Axes], result: ir.Type
) -> ir.Operation:
    """Builds a `linalg.generic` with no body, which reduces the axes its last operand lacks."""
    attributes = {
        "indexing_maps": [_projection(axes, span) for span in spans],
        "iterator_types": [_iterator(axis not in spans[-1]) for axis in axes],
        **segment_sizes(len(operands) - 1, 1),
    }
    return create("linalg.generic", operands, [result], attributes, regions=1)


@memoized
def _projection(axes: Axes, kept: Axes) -> ir.AffineMap:
    return ir.AffineMap.get(len(axes), 0, [ir.AffineExpr.get_dim(axes.index(k)) for k in kept])


@memoized
def _iterator(reduced: bool) -> ir.Attribute:
    return ir.Attribute.parse(f"#linalg.iterator_type<{'reduction' if reduced else 'parallel'}>")
