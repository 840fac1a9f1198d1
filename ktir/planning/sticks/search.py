"""Choosing what every op puts in the stick: a beam search for the least time.

Costs are in bytes. Most ops are bound by memory, and cost the bytes that they move. A matmul that
has several forms costs the bytes that LPDDR5 could have moved in its modelled time.
"""

from collections.abc import Callable, Hashable
from functools import cache
from math import prod
from typing import NamedTuple

from ktir.compute import Compute
from ktir.layout import UNIT, Layout
from ktir.opfuncs import Kind
from ktir.planning.dataflow import Dataflow, Node, Origin, Value
from ktir.planning.sticks.demands import Form, forms_of, is_reshape
from ktir.planning.sticks.routes import (
    Move,
    Route,
    Stick,
    all_sticks,
    cheapest_route,
    packed,
    relayout_bytes,
)
from ktir.planning.sticks.timing import timed
from ktir.planning.ties import tied_before_sticks
from ktir.support.memo import memoized
from ktir.target import Target

BEAM_WIDTH = 8
FORESEEN_BYTES = 1 << 23
"""The search looks ahead only where this much is at stake."""
LX_GAIN = 8
"""About how many times faster a relayout is within LX than by way of LPDDR5."""
REPEATABLE = (Origin.CONSTANT, Origin.PREPARED)

Sticks = tuple[Stick, ...]
"""The forms in which a tensor exists so far. Empty for an upload that nothing has read yet."""


class Option(NamedTuple):
    """One form of an op, with a route for each operand and then for its destination."""

    bytes: int
    form: Form
    routes: tuple[Route, ...]
    after: tuple[Sticks, ...]


class _Problem(NamedTuple):
    """All that decides an op's options, so that repeated layers are solved once."""

    compute: Compute
    layouts: tuple[Layout, ...]
    origins: tuple[Origin, ...]
    tables: tuple[bool, ...]
    aliases: tuple[int, ...]
    """For each value read, its first position among them."""
    reuses: tuple[int, ...]
    """For each value read, by how much its relayout is cheaper than its bytes say: the number of
    trips of time loops on which it is the same, and more if it arrives in LX anyway."""
    forms: tuple[Form, ...]
    free_inputs: bool


_Trail = tuple["_Trail", Option] | None
Solver = Callable[[tuple[Sticks, ...]], list[Option]]
"""An op's options, given the forms in which each value that it reads exists."""
Outlooks = dict[Value, dict[int, dict[Stick, int]]]
"""For a value and the position of an op that reads it, the cost of each stick over the best."""


def choose_sticks(
    flow: Dataflow, target: Target, joint: bool, settled: bool = False
) -> list[Option]:
    """Returns an option for each op, such that they cost little in all.

    Only the `joint` planner swaps operands or lays inputs out. Until the ops' choices are
    `settled`, one that is not staggered may become so.

    Each entry of the beam is a cost, a state and a trail of the options taken. The state has the
    sticks in which each live tensor exists, so entries with equal states are merged.
    """
    readers, replaced = flow.readers(), flow.replaced()
    buffers = flow.buffers()
    carried = {buffers[value] for value in replaced}
    # Each write into a carried buffer keeps the stick of its first value, which so stays live.
    last_writes = {buffers[node.result]: position for position, node in enumerate(flow.nodes)}
    for buffer in carried:
        readers[buffer] = sorted([*readers[buffer], last_writes[buffer]])
    # Tied values have the stick of the first that an op makes. The state keeps it for their group.
    ties = tied_before_sticks(flow)
    groups = {group: Value(group.layout) for group in ties.values()}
    group_of = {value: groups[group] for value, group in ties.items()}
    group_of |= {n.result: groups[n.result.joins] for n in flow.nodes if n.result.joins}
    solvers = _solvers(flow, target, joint, settled)
    outlooks = _outlooks(flow, solvers)
    beam: list[tuple[int, dict[Value, Sticks], _Trail]] = [(0, {}, None)]
    # The sticks on which the whole beam agrees are kept out of the states until an op needs them.
    # Otherwise each step would copy an entry for every live tensor.
    agreed: dict[Value, Sticks] = {}
    for position, (node, solve) in enumerate(zip(flow.nodes, solvers, strict=True)):
        reads = node.reads
        lives = [v.origin not in REPEATABLE and readers[v][-1] > position for v in reads]
        buffer = buffers[node.result]
        joined, passed = group_of.get(node.result), [group_of.get(value) for value in reads]
        needed = filter(None, (*reads, buffer, joined, *passed))
        wanted = {value: agreed.pop(value) for value in needed if value in agreed}
        for _, state, _ in beam:
            state.update(wanted)
        children: dict[tuple[Sticks, ...], tuple[int, dict[Value, Sticks], _Trail]] = {}
        for cost, state, trail in beam:
            before = tuple(
                state.get(value) or state.get(group or value, ())
                for value, group in zip(reads, passed, strict=True)
            )
            kept = state.get(joined or buffer, ())[:1] if joined or buffer in carried else ()
            for option in solve(before):
                if kept and option.form.result != kept[0]:
                    continue
                child = dict(state)
                for value, sticks, is_live in zip(reads, option.after, lives, strict=True):
                    if is_live:
                        child[value] = sticks
                    else:
                        child.pop(value, None)
                if buffer in carried and readers[buffer][-1] == position:
                    child.pop(buffer, None)
                if readers[node.result]:
                    child[node.result] = (option.form.result,)
                if joined:
                    child[joined] = (option.form.result,)
                key, total = (
                    tuple(child.values()),
                    cost + option.bytes * node.repeats * node.function.calls,
                )
                if key not in children or total < children[key][0]:
                    children[key] = (total, child, (trail, option))
        for value in reads:
            outlooks.get(value, {}).pop(position, None)
        ranked = sorted(children.values(), key=lambda child: child[0] + _ahead(outlooks, child[1]))
        beam = ranked[:BEAM_WIDTH]
        for value, sticks in list(beam[0][1].items()):
            if all(state[value] == sticks for _, state, _ in beam):
                for _, state, _ in beam:
                    agreed[value] = state.pop(value)
    options, trail = [], beam[0][2]
    while trail is not None:
        trail, option = trail
        options.append(option)
    return options[::-1]


def _solvers(flow: Dataflow, target: Target, joint: bool, settled: bool) -> list[Solver]:
    """Returns a solver for each op. Ops that pose the same problem share one, and its cache."""

    def solver(problem: _Problem) -> Solver:
        return cache(lambda before: [_option(problem, form, before) for form in problem.forms])

    varying, shared, solvers = flow.varying(), cache(solver), []
    # The cores gather a tile at a time into LX, and can pass it on from there.
    gains = {n.result: LX_GAIN for n in flow.nodes if joint and n.compute.spread and not n.into}
    for node, forms in zip(flow.nodes, _forms(flow, target, joint, settled), strict=True):
        reads = node.reads
        origins, aliases = tuple(v.origin for v in reads), tuple(map(reads.index, reads))
        reuses = tuple(
            prod(r.trips for r in node.nest if r not in varying[v]) * gains.get(v, 1) for v in reads
        )
        tables = tuple(v.is_table for v in reads)
        problem = _Problem(
            node.compute, node.layouts, origins, tables, aliases, reuses, forms, joint
        )
        solvers.append(shared(problem))
    return solvers


def _outlooks(flow: Dataflow, solvers: list[Solver]) -> Outlooks:
    """Estimates what each stick of a large tensor would cost the ops that read it later.

    The estimates are worked out backwards, as if each op's other operands were at hand in any
    stick. Without them, the beam would fill up with ways to treat small tensors, and lose the one
    that pays off forty ops later.
    """
    outlooks: Outlooks = {}
    for position, node in reversed(list(enumerate(flow.nodes))):
        for value in dict.fromkeys(node.reads):
            layout = value.layout
            is_moved = value.origin not in REPEATABLE and not layout.format.is_narrow
            if is_moved and (node.result in outlooks or layout.bytes >= FORESEEN_BYTES):
                costs = {
                    stick: min(
                        option.bytes * node.repeats * node.function.calls
                        + _ahead(outlooks, {node.result: (option.form.result,)})
                        for option in solvers[position](
                            tuple((stick,) if each is value else () for each in node.reads)
                        )
                    )
                    for stick in all_sticks(layout.shape, layout.format)
                }
                least = min(costs.values())
                if max(costs.values()) - least >= FORESEEN_BYTES:
                    extra = {stick: cost - least for stick, cost in costs.items()}
                    outlooks.setdefault(value, {})[position] = extra
    return outlooks


def _ahead(outlooks: Outlooks, state: dict[Value, Sticks]) -> int:
    """Estimates what tensors in these sticks will cost the ops that are still to read them."""
    return sum(
        min(extra.get(stick, 0) for stick in sticks)
        for value, sticks in (state.items() if outlooks else ())
        if value in outlooks
        for extra in outlooks[value].values()
    )


def without_stale_choices(flow: Dataflow) -> list[Node]:
    """Forget each choice that its op cannot follow, as after an edit. Gives those ops."""
    stale = [node for node in flow.nodes if node.choice and not _allowed(node, joint=True)]
    for node in stale:
        node.choice = None
    return stale


def _forms(flow: Dataflow, target: Target, joint: bool, settled: bool) -> list[tuple[Form, ...]]:
    """Lists each op's forms. All the writes into one tensor keep to a stick that suits them all."""

    def may_swap(node: Node) -> bool:
        has_weight = any(value.origin is Origin.CONSTANT for value in node.operands)
        return joint and not (flow.shares_weights and has_weight)

    forms = [_allowed(node, may_swap(node), settled) for node in flow.nodes]
    if joint and flow.shares_weights:
        _hold_weights_once(flow, forms, settled)
    buffers = flow.buffers()
    carried = {buffers[value] for value in flow.replaced()}
    writes = {
        position: buffers[node.result]
        for position, node in enumerate(flow.nodes)
        if node.into is not None or buffers[node.result] in carried
    }
    shared: dict[Value, set[Stick]] = {}
    for position, buffer in writes.items():
        sticks = {form.result for form in forms[position]}
        shared[buffer] = shared.get(buffer, sticks) & sticks
    for position, buffer in writes.items():
        if sticks := shared[buffer]:
            forms[position] = tuple(form for form in forms[position] if form.result in sticks)
    indexed = flow.indexed()
    for position, node in enumerate(flow.nodes):
        if node.compute.opfunc.kind is Kind.CONTRACTION and len(forms[position]) > 1:
            dims = tuple(indexed.get(buffers[value]) for value in node.operands)
            forms[position] = timed(node.compute, forms[position], dims, target)
    return forms


def _hold_weights_once(flow: Dataflow, forms: list[tuple[Form, ...]], settled: bool) -> None:
    """Has each matmul read a weight in the stick that the first one wants, if some form does.

    A backward pass multiplies by the transpose of a weight. With its operands swapped, it reads the
    very tensor that the forward pass does, so the card need not hold a second.
    """
    sticks: dict[Hashable, int | None] = {}
    for position, node in enumerate(flow.nodes):
        weights = [n for n, x in enumerate(node.operands) if x.origin is Origin.CONSTANT]
        if node.compute.opfunc.kind is Kind.CONTRACTION and len(weights) == 1 and forms[position]:
            (n,) = weights
            weight = node.operands[n]
            held = [(x, weight.layout.shape) for x in flow.sources.get(weight, [weight])]
            known = (sticks[each] for each in held if each in sticks)
            wanted = next(known, _stick_read(forms[position][0], n))
            sticks |= {each: wanted for each in held if each not in sticks}
            alike = (x for x in _allowed(node, True, settled) if _stick_read(x, n) == wanted)
            if _stick_read(forms[position][0], n) != wanted:
                forms[position] = tuple(alike) or forms[position]


def _stick_read(form: Form, operand: int) -> int | None:
    view, need, _ = form.demands[operand]
    return next((dim for dim, each in enumerate(view.access) if need.lane in each.loops), None)


def _allowed(node: Node, joint: bool, settled: bool = True) -> tuple[Form, ...]:
    """Returns the forms that an op may take, which its recorded choice limits if it has one.

    Unless it is `settled`, a choice leaves the search free to stagger, since a rule that picks a
    lane cannot know how the data will arrive.
    """
    forms = forms_of(node.compute, node.layouts)
    if node.choice is not None:
        choices = node.choice, node.choice._replace(staggered=node.choice.staggered or not settled)
        return tuple(form for form in forms if form.choice in choices)
    may_swap = joint and node.pin is None
    return forms if may_swap else tuple(form for form in forms if not form.choice.swap)


def _option(problem: _Problem, form: Form, before: tuple[Sticks, ...]) -> Option:
    """Routes each value that an op reads to what a form needs, from the sticks it has `before`."""
    have, routes = list(before), []
    for position, (origin, alias) in enumerate(zip(problem.origins, problem.aliases, strict=True)):
        layout = problem.layouts[position]
        starts = have[alias] or _upload_sticks(layout, origin, problem.free_inputs)
        if position == len(form.demands):
            route = _destination_route(layout, starts, form.result)
        else:
            view, need, _ = form.demands[position]
            if origin in REPEATABLE and is_reshape(view) and not problem.tables[position]:
                view = view.compacted()
                starts = all_sticks(view.shape, view.format)
            if origin in REPEATABLE and need.parts:
                starts = (packed(need.parts, view.access),)
            route = cheapest_route(view, starts, need, problem.reuses[position])
        routes.append(route)
        if origin not in REPEATABLE:
            made = [move.to for move in route.moves[:1] if not move.compacts]
            have[alias] = tuple(dict.fromkeys([*have[alias], route.start, *made]))
    total = form.bytes + sum(route.bytes for route in routes)
    return Option(total, form, tuple(routes), tuple(have[alias] for alias in problem.aliases))


@memoized
def _upload_sticks(default: Layout, origin: Origin, free_inputs: bool) -> Sticks:
    """Lists the sticks in which a tensor that nothing has read yet may be uploaded."""
    sticks = all_sticks(default.shape, default.format)
    if free_inputs and origin is Origin.STATE:
        # State stays on the card, where a sparse layout would take 32 or 64 times the room.
        return tuple(x for x in sticks if x.dim != UNIT and default.shape[x.dim] > 1) or sticks
    if free_inputs or origin not in (Origin.INPUT, Origin.STATE):
        return sticks
    return tuple(stick for stick in sticks if stick.dim == default.stick)


def _destination_route(layout: Layout, starts: Sticks, stick: Stick) -> Route:
    if stick in starts:
        return Route(0, stick)
    costs = [(relayout_bytes(layout.shape, layout.format, start, stick), start) for start in starts]
    return Route(*min(costs), (Move(stick),))
