"""A float32 `mul` and the `sum` of its result, as one loop nest.

The terms only pass through each core's own LX, from the one op to the other. So the nest leaves
them as values, which lets whatever runs it see a matrix product.
"""

from dataclasses import replace

from ktir.compute import is_product
from ktir.dialect.schedule import DeviceOp
from ktir.machine.formats import F32
from ktir.passes.lower_to_loops.nest import LoopNest, loop_nest
from ktir.support.memo import memoized


def product_nest(first: DeviceOp, second: DeviceOp) -> LoopNest | None:
    """Returns one nest for two adjacent ops, if they are a product.

    The caller must make sure that no other op uses the terms.
    """
    terms = first.buffers[-1]
    if terms is not second.buffers[0] or terms.layout.format is not F32 or not terms.memory.in_lx:
        return None
    return _joined(*(loop_nest(op.geometry, op.in_lx) for op in (first, second)))


@memoized
def _joined(terms: LoopNest, sums: LoopNest) -> LoopNest | None:
    mul, sum = terms.geometry, sums.geometry
    is_aligned = mul.fold == sum.fold and set(terms.axes) == set(sums.axes)
    if not is_product(mul.compute, sum.compute) or sum.compute.mask is not None or not is_aligned:
        return None
    return replace(sums, inputs=terms.inputs, term=mul.compute.opfunc)
