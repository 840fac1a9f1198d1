"""Weighing the two forms of a matmul by modelled time, which their bytes do not always follow.

Swapping the operands of `query @ keys.T` spares a cache its restickify. But with four queries the
cache then streams past a sliver of a matrix, in short bursts, and takes three times as long.
"""

from collections.abc import Sequence
from dataclasses import replace

from ktir.compute import Compute, loops_of, plain_access
from ktir.cost import op_cost
from ktir.layout import UNIT, Layout
from ktir.machine.geometry import Geometry, geometry_of
from ktir.planning.folds.seeds import seeds
from ktir.planning.memory.buffers import for_bursts
from ktir.planning.sticks.demands import Form
from ktir.planning.sticks.routes import Stick, layout_with_stick
from ktir.support.memo import memoized
from ktir.target import Target


@memoized
def timed(
    compute: Compute, forms: tuple[Form, ...], indexed: tuple[int | None, ...], target: Target
) -> tuple[Form, ...]:
    """Returns the forms, each with the `bytes` that LPDDR5 would move in its modelled time.

    `indexed` is the dim of each operand that some scatter or gather keeps outermost.
    """
    rate, weighed = target.calibration.ddr_bytes_per_ns * 1000, []
    for form in forms:
        if not (folds := seeds(_alone(compute, form, indexed, target), None, None, target)):
            return forms
        time = op_cost(folds[0], (False,) * 3, target.calibration).time_us
        weighed.append(form._replace(bytes=int(time * rate) + form.choice.swap))
    return tuple(weighed)


def _alone(
    compute: Compute, form: Form, indexed: tuple[int | None, ...], target: Target
) -> Geometry:
    """Returns the matmul in one form, on tensors of its own that have a dim for each loop."""
    batch, format = compute.roles().batch, form.demands[0].view.format

    def layout(loops: Sequence[int], lane: int | None, outermost: Sequence[int] = ()) -> Layout:
        stick = UNIT if lane is None else loops.index(lane)
        plain = layout_with_stick(
            tuple(compute.sizes[loop] for loop in loops), format, Stick(stick)
        )
        batched = frozenset(n for n, loop in enumerate(loops) if loop in batch)
        order = for_bursts(plain, batched, plain.bytes > target.span_bytes)
        first = [loops.index(loop) for loop in outermost if loop != lane]
        return plain.resized({}, sorted(order, key=lambda dim: dim not in first))

    inputs = []
    for (_, need, own), access, dim in zip(form.demands, compute.inputs, indexed, strict=True):
        loops = loops_of(own)
        lane = None if need.lane is None else loops[need.lane]
        inputs.append((own, layout(loops, lane, () if dim is None else access[dim].loops)))
    accesses, layouts = zip(*(inputs[::-1] if form.choice.swap else inputs), strict=True)
    plain = replace(compute, inputs=accesses, result=plain_access(compute.parallel))
    return geometry_of(plain, (*layouts, layout(compute.parallel, form.choice.lane)))
