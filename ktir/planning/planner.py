"""Giving every op of a dataflow its fold, under either planner, and timing the finished plan."""

from collections.abc import Callable
from math import inf

from ktir.cost import op_cost
from ktir.machine.fold import Fold
from ktir.machine.geometry import Geometry
from ktir.planning.dataflow import Dataflow
from ktir.planning.folds import baseline
from ktir.planning.folds.search import choose_folds
from ktir.planning.folds.spans import overlong
from ktir.planning.memory.buffers import fit_padding, refit_padding
from ktir.target import Target

PADDING_ROUNDS = 4
"""One op's fold may pad a buffer, and so put another op over the span limit, which then refolds."""

Rule = Callable[[Geometry, baseline.Pin, Target], Fold]


def fold_each(flow: Dataflow, target: Target, rule: Rule) -> None:
    """Give each op the fold that a rule finds for it alone, and a time loop of its own if tiled."""
    tilings = max((node.tiling for node in flow.nodes if node.tiling is not None), default=-1)
    pending = flow.nodes
    for _ in range(PADDING_ROUNDS):
        for node in pending:
            node.fold = rule(node.geometry, node.pin, target)
            if node.fold.trips > 1 and node.tiling is None:
                node.tiling = tilings = tilings + 1
        fit_padding(flow)
        if not (pending := [node for node in flow.nodes if overlong(node.geometry, target)]):
            break


def search_folds(flow: Dataflow, target: Target, lx_planning: bool) -> None:
    """Gives each op its splits and its time loop, by search.

    If the padding that the search calls for puts a span over the limit, every op gets the
    baseline's fold instead.
    """
    _unfold(flow)
    choose_folds(flow, target, lx_planning)
    fit_padding(flow)
    if any(overlong(node.geometry, target) for node in flow.nodes):
        _unfold(flow)
        refit_padding(flow)
        fold_each(flow, target, lambda *op: baseline.planned(*op).fold)


def _unfold(flow: Dataflow) -> None:
    for node in flow.nodes:
        node.fold = node.tiling = None


def modelled_time(flow: Dataflow, target: Target) -> float:
    """Returns the microseconds of a finished plan, or infinity if a span is over the limit."""
    if any(overlong(node.geometry, target) for node in flow.nodes):
        return inf
    time = 0.0
    for node in flow.nodes:
        in_lx = tuple(value.lx_address is not None for value in (*node.operands, node.result))
        time += (
            op_cost(node.geometry, in_lx, target.calibration).time_us
            * node.repeats
            * node.function.calls
        )
    return time
