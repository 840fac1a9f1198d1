"""How a tensor gets from the boxes in which cores hold it to those in which an op reads it."""

from enum import Enum
from typing import NamedTuple

from ktir.cost import op_cost
from ktir.layout import Layout
from ktir.machine.geometry import Geometry, Ownership
from ktir.machine.ring import is_late_form, shuffle_between
from ktir.planning.dataflow import Node
from ktir.support.memo import memoized
from ktir.target import Calibration

LATE_FORM_FACTOR, LATE_FORM_US = 1.25, 0.1
"""A shuffle that only later back ends take is priced at its time by this factor, plus this much."""


class Medium(Enum):
    FREE = "each core has its box already"
    RING = "a shuffle passes the boxes from core to core"
    LPDDR5 = "the tensor is written out, and read again"


class Transfer(NamedTuple):
    medium: Medium
    shuffle: Geometry | None = None
    price: float = 0.0
    """The microseconds that a shuffle must save. The cost of LPDDR5 is in the ops' own times."""


def may_shuffle(node: Node) -> bool:
    """Tells whether an op may stand at an end of a shuffle: it has no time loop and no `into`."""
    return node.within is None and node.into is None and node.tiling is None


@memoized
def transfer(
    layout: Layout, held: Ownership, wanted: Ownership | None, calibration: Calibration
) -> Transfer:
    """Returns the most direct way from the boxes `held` to those `wanted`."""
    if held == wanted:
        return Transfer(Medium.FREE)
    if wanted is None or (shuffle := shuffle_between(layout, held, wanted)) is None:
        return Transfer(Medium.LPDDR5)
    time = op_cost(shuffle, (True, True), calibration).time_us
    price = time * LATE_FORM_FACTOR + LATE_FORM_US if is_late_form(shuffle) else time
    return Transfer(Medium.RING, shuffle, price)


@memoized
def lx_saving(geometry: Geometry, position: int, calibration: Calibration) -> float:
    """Returns the microseconds that an op saves if just this operand, or its result, is in LX."""
    outside = [False] * len(geometry.walks)
    inside = outside.copy()
    inside[position] = True
    slow, fast = (op_cost(geometry, tuple(in_lx), calibration) for in_lx in (outside, inside))
    return slow.time_us - fast.time_us
