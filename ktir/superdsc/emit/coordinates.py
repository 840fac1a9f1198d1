"""`coordInfo`: which coordinates of a dim each core holds, and in what order."""

from ktir.machine.formats import FP8
from ktir.superdsc.emit import windows
from ktir.superdsc.emit.model import ABSENT, ABSENT_FROM_STICK, Sdsc

Level = tuple[int, int]
"""(step, count)"""


def coordinate_levels(sdsc: Sdsc, n: int, name: str, classic: bool) -> list[Level]:
    """The level of the cores, then those of one core's elements from the outside in.

    Two cores that each hold 128 float16 elements along the stick have (128, 2), (64, 2), (1, 64).
    """
    operand = sdsc.operands[n]
    dim = (operand.division or sdsc).dims[name]
    scale, lanes, tile = operand.axes[name].scale, operand.stick.lanes(name), dim.tile
    if scale == ABSENT:
        return [(1, 1), (1, 1)]
    if scale == ABSENT_FROM_STICK:
        return [(lanes, 1), (lanes, 1), (0, lanes)]
    if n == 0 and dim.window is not None:
        beyond = dim.window.stride - 1 if windows.is_depthwise(sdsc) else 0
        return [
            (tile * dim.window.stride, dim.slices),
            (1, windows.reach(sdsc, name, tile) + beyond),
        ]
    if name not in operand.stick.dims:
        return [(tile, dim.slices), (1, tile)]
    # The first input of an fp8 matmul takes 8 elements from each half of a stick in turn.
    is_interleaved = operand.format == FP8.superdsc and n == 0 and sdsc.unit == "pt"
    levels = [
        (lanes, tile // lanes),
        *([(8, 8), (64, 2), (1, 8)] if is_interleaved else [(1, lanes)]),
    ]
    # Less than a stick is 0 sticks to Torch-Spyre, but 1 to the lean schema.
    return [
        (tile, dim.slices),
        *((step, count if classic else count or 1) for step, count in levels),
    ]
