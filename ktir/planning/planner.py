"""The two planners from end to end, as pure functions of a dataflow."""

from collections.abc import Callable
from dataclasses import replace
from math import inf

from ktir.cost import op_cost
from ktir.errors import Error
from ktir.fold import Fold
from ktir.geometry import Geometry
from ktir.planning import baseline
from ktir.planning.buffers import fit_padding, order_dims, protect_destinations
from ktir.planning.copies import fold_copies
from ktir.planning.dataflow import Choice, Dataflow, Decision, NodeError
from ktir.planning.expansion import expand
from ktir.planning.fold_search import choose_folds
from ktir.planning.gaps import close_convolution_gaps
from ktir.planning.indices import pack_indices
from ktir.planning.ordering import order_for_locality
from ktir.planning.scratchpad import plan_scratchpad
from ktir.planning.spans import overlong, peel_reductions, tuck_in_rigid_dims
from ktir.planning.splits import pinned_splits
from ktir.planning.stick_search import Option, choose_sticks
from ktir.target import Target

PADDING_ROUNDS = 4
"""One op's fold may pad a buffer, and so put another op over the span limit, which then refolds."""
SHORT_PROGRAM = 128

Rule = Callable[[Geometry, baseline.Pin, Target], Fold]


def stickify(graph: Dataflow, options: list[Option], target: Target, joint: bool) -> Dataflow:
    """The graph with layouts, and with every op that those call for."""
    flow, outermost = expand(graph, options)
    order_dims(flow, outermost, target, joint)
    fold_copies(flow, target)
    protect_destinations(flow)
    fit_padding(flow)
    _check_pins(flow, target)
    tuck_in_rigid_dims(flow, target)
    close_convolution_gaps(flow)
    pack_indices(flow, target)
    peel_reductions(flow, target)
    return flow


def _check_pins(flow: Dataflow, target: Target) -> None:
    for node in flow.nodes:
        try:
            if node.pin is not None:
                pinned_splits(node.geometry, node.pin, target)
        except Error as error:
            raise NodeError(node, str(error)) from None


def plan_jointly(graph: Dataflow, target: Target, lx_planning: bool) -> None:
    """Record a choice and decisions on each op of the graph, unless the baseline is as fast.

    The stick search counts bytes, and cannot see what will fit in LX. So in a short program the
    baseline's sticks also get a turn at the search for folds.
    """
    default = choose_sticks(graph, joint=False)
    plain = stickify(graph, default, target, joint=False)
    fold_each(plain, target, lambda *op: baseline.planned(*op).fold)
    best = _finish(plain, target, lx_planning, joint=False)
    contenders = [choose_sticks(graph, joint=True)]
    if len(graph.nodes) <= SHORT_PROGRAM and _choices(default) != _choices(contenders[0]):
        nodes = (replace(n, choice=c) for n, c in zip(graph.nodes, _choices(default), strict=True))
        contenders.append(choose_sticks(Dataflow(list(nodes), graph.exits), joint=True))
    for options in contenders:
        flow = stickify(graph, options, target, joint=True)
        made = list(flow.nodes)
        order_for_locality(flow, target)
        choose_folds(flow, target, lx_planning)
        decisions = {n: Decision(i, n.geometry.fold, n.loop) for i, n in enumerate(flow.nodes)}
        if (time := _finish(flow, target, lx_planning, joint=True)) < best:
            best, by_source = time, {node.source: node for node in graph.nodes}
            for node, choice in zip(graph.nodes, _choices(options), strict=True):
                node.choice, node.decisions = choice, ()
            for node in made:
                by_source[node.source].decisions += (decisions[node],)


def _choices(options: list[Option]) -> list[Choice]:
    return [option.form.choice for option in options]


def adopt_decisions(graph: Dataflow, flow: Dataflow) -> None:
    """Hand each op of a stickified flow its decision, and put the ops in the decided order.

    If the graph has been edited since it was planned, so that they no longer fit, all are dropped.
    """
    pending = {node.source: list(node.decisions) for node in graph.nodes}
    taken = [pending[node.source].pop(0) for node in flow.nodes if pending[node.source]]
    if len(taken) != len(flow.nodes) or any(pending.values()):
        return
    position = {node.result: d.position for node, d in zip(flow.nodes, taken, strict=True)}
    if all(position.get(v, -1) < position[n.result] for n in flow.nodes for v in n.reads):
        for node, decision in zip(flow.nodes, taken, strict=True):
            node.decisions = (decision,)
        flow.nodes.sort(key=lambda node: (node.phase, position[node.result]))


def fold_each(
    flow: Dataflow, target: Target, rule: Rule, planned: Callable[[Fold], Fold] = lambda fold: fold
) -> None:
    """Give each op some part of its planned fold, or else the fold that a rule finds.

    An op that a rule has tiled gets a time loop of its own.
    """
    taken = [n.loop for n in flow.nodes] + [d.loop for n in flow.nodes for d in n.decisions]
    loops = max((loop for loop in taken if loop is not None), default=-1)
    for node in flow.nodes:
        if node.decisions:
            _, fold, node.loop = node.decisions[0]
            if any(loop >= len(node.compute.sizes) for loop, _ in (*fold.core, *fold.time)):
                raise NodeError(node, "has a plan that cuts a loop which it lacks")
            node.fold = planned(fold)
    pending = ruled = [node for node in flow.nodes if not node.decisions]
    for _ in range(PADDING_ROUNDS):
        for node in pending:
            node.fold = rule(node.geometry, node.pin, target)
            if node.fold.trips > 1 and node.loop is None:
                node.loop = loops = loops + 1
        fit_padding(flow)
        if not (pending := [node for node in ruled if overlong(node.geometry, target)]):
            break


def _finish(flow: Dataflow, target: Target, lx_planning: bool, joint: bool) -> float:
    """Complete a folded plan, and give its modelled time, which is infinite if it is illegal."""
    fit_padding(flow)
    if any(overlong(node.geometry, target) for node in flow.nodes):
        return inf
    if lx_planning:
        plan_scratchpad(flow, target, joint)
    time = 0.0
    for node in flow.nodes:
        in_lx = tuple(value.lx_address is not None for value in (*node.operands, node.result))
        time += op_cost(node.geometry, in_lx, target.calibration).time_us
    return time
