"""Which ops can meet in LX, and the fold under which an op would own a given box of a tensor."""

from ktir.machine.backend_checks import lx_rule
from ktir.machine.fold import Digits, Fold
from ktir.machine.geometry import Geometry, Ownership, Stride, Walk
from ktir.planning.folds.splits import refold
from ktir.support.memo import memoized


@memoized
def lx_ownership(geometry: Geometry, position: int) -> Ownership | None:
    """Returns the boxes that an operand or the result would have in LX, if it may be there."""
    walk = geometry.walks[position]
    ownership = None if walk is geometry.index or lx_rule(walk) else walk.ownership
    if ownership is None or any(move is None for _, move in (*ownership.core, *ownership.time)):
        return None  # one writer cannot put a box in several cores
    return ownership


@memoized
def fold_owning(geometry: Geometry, position: int, ownership: Ownership) -> Geometry | None:
    """Refold an op so that one of its walks has this ownership, if that can be done."""
    walk = geometry.walks[position]
    core, time = _digits(walk, ownership.core), _digits(walk, ownership.time)
    if core is None or time is None:
        return None
    refolded = refold(geometry, Fold(core, time))
    return refolded if refolded.walks[position].ownership == ownership else None


def _digits(walk: Walk, motion: tuple[tuple[int, Stride | None], ...]) -> Digits | None:
    """Finds the cuts of an op's loops that move its box in this way. It inverts `Walk._motion`.

    Say that 32 cores each hold 16 of 512 rows, and the op reads row `128 * h + i`. Steps of 16 rows
    reach the end of `i` after 8 cores, and go on in `h`. So `i` is cut 8 ways, and `h` 4 ways.
    """
    digits: dict[int, int] = {}
    steps = {n: move for n, move in walk.moves.items() if walk.geometry.units(n) > 1}
    for factor, stride in motion:
        if stride is None:
            return None
        step = stride.step
        while factor > 1:
            moves = [(m.step, n) for n, m in steps.items() if m.dim == stride.dim]
            inner = max((move for move in moves if move[0] <= step), default=None)
            if inner is None or inner[1] in digits:
                return None
            outer = min((move[0] for move in moves if move[0] > step), default=step * factor)
            count = min(factor, outer // step)
            if count < 2 or factor % count:
                return None
            digits[inner[1]] = count
            factor, step = factor // count, step * count
    return tuple(digits.items())
