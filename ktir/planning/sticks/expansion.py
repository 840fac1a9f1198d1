"""Carrying out the stick search's choices: each op, preceded by the moves that it needs."""

from dataclasses import replace

import numpy as np

from ktir.compute import Access, Compute, Sizes, Subscript, plain_access
from ktir.errors import Error
from ktir.layout import STAGGER_BLOCK, STAGGER_DIGITS, UNIT, Layout, round_up
from ktir.machine.formats import F32, I32, Array, Format
from ktir.machine.geometry import lane_loop
from ktir.machine.readings import WORTH_SPREADING
from ktir.machine.stick_checks import depth, ends_dim
from ktir.opfuncs import IDENTITY, OPFUNCS, RESTICKIFY, Kind
from ktir.planning.dataflow import (
    Dataflow,
    Exit,
    Node,
    Origin,
    Repetition,
    Value,
    copy_of,
    whole_access,
)
from ktir.planning.memory.buffers import fit_padding, reorder
from ktir.planning.sticks.demands import Demand, is_reshape, swapped
from ktir.planning.sticks.routes import (
    IMPOSSIBLE,
    SPARSE,
    Reading,
    Route,
    Stick,
    layout_with_stick,
    stick_of,
    waypoints,
)
from ktir.planning.sticks.search import REPEATABLE, Option
from ktir.planning.ties import tied_before_sticks


def expand(flow: Dataflow, options: list[Option]) -> None:
    """Give every tensor the stick that its option names, with any indexed dim outermost."""
    expansion = _Expansion(_ragged_tails(flow), flow.varying())
    pairs = list(zip(flow.nodes, options, strict=True))
    sticks = {node.result.joins: option.form.result for node, option in pairs}
    for value, group in tied_before_sticks(flow).items():
        expansion.receive(value, group, sticks[group])
    for node, option in pairs:
        expansion.add(node, option)
    for exit in flow.exits:
        exit.value = expansion.leaving(exit, keeps_stick=flow.shares_weights)
    for repetition in flow.repetitions():
        repetition.carried = [
            (expansion.any_form(before), expansion.any_form(after))
            for before, after in repetition.carried
        ]
    flow.nodes = sorted(expansion.nodes, key=lambda node: node.phase)
    reorder(flow, lambda value, buffer: value.layout.order)
    fit_padding(flow)


def _ragged_tails(flow: Dataflow) -> dict[Value, int]:
    """Maps each narrow operand whose K is ragged to its K dim, which needs zeros after its end."""
    tails = {}
    for node in flow.nodes:
        compute = node.compute
        if compute.opfunc.kind is Kind.CONTRACTION and compute.opfunc.packings:
            k = compute.roles().k[0]
            for value, access in zip(node.operands, compute.inputs, strict=True):
                if compute.sizes[k] % depth(value.layout.format):
                    tails[value] = _dim_of(access, k)
    return tails


def stagger_positions(size: int) -> Array:
    """Returns the position at which each element of a staggered dim is stored."""
    element = np.arange(size)
    block = element - element % STAGGER_BLOCK
    return block + sum(element // step % count * stored for count, step, stored in STAGGER_DIGITS)


class _Expansion:
    """Builds a new list of ops from the old one, in which every tensor has a stick.

    One old value may exist in several layouts. `forms` has each of them by shape and stick, and
    `first` has the earliest. `outermost` has the dim by which a new value is indexed, and `made`
    has the moves and constants that can be used again. `node` is the old op being expanded.
    """

    node: Node

    def __init__(self, tails: dict[Value, int], varying: dict[Value, set[Repetition]]) -> None:
        self.tails, self.varying = tails, varying
        self.nodes: list[Node] = []
        self.first: dict[Value, Value] = {}
        self.forms: dict[tuple[Value, Sizes, Stick], Value] = {}
        self.outermost: dict[Value, int] = {}
        self.made: dict[tuple[object, ...], Value] = {}
        self.tied: dict[Value, Value] = {}
        """The group of each value that is passed. No op may ask more of its layout than a stick."""

    def receive(self, value: Value, group: Value, stick: Stick) -> None:
        """Gives an argument of a layer, or a result of a call, the stick of its group."""
        value.layout = layout_with_stick(value.layout.shape, value.layout.format, stick)
        self.first[value] = self.forms[value, value.layout.shape, stick] = value
        self.tied[value] = group

    def add(self, node: Node, option: Option) -> None:
        """Appends the moves that an op's operands need, and then the op in its chosen form."""
        self.node = node
        compute, form = node.compute, option.form
        accesses, operands = [], []
        for position, demand in enumerate(form.demands):
            value, access = self._operand(position, demand, option.routes[position])
            accesses.append(access)
            operands.append(value)
        inputs = len(compute.inputs)
        index = None if compute.index is None else accesses[inputs]
        compute = replace(compute, inputs=tuple(accesses[:inputs]), index=index)
        if form.choice.swap:
            compute, operands = swapped(compute), operands[::-1]
        lane, monoid = form.choice.lane, compute.opfunc.monoid
        source = operands[0].layout
        ragged = lane in compute.reduced and compute.sizes[lane] % source.grain
        if monoid and ragged and source.format is not F32:
            compute = replace(compute, mask=monoid.neutral)
        shape, format = node.result.layout.shape, node.result.layout.format
        result, into = Value(layout_with_stick(shape, format, form.result)), None
        # The op is a copy from `add_handovers`, which is left out if it would change nothing.
        if group := node.result.joins:
            if self._may_pass(operands[0], result.layout, group):
                self.first[node.result], self.tied[operands[0]] = operands[0], group
                return
            self.tied[result] = group
        if (dim := self.tails.get(node.result)) is not None and compute.opfunc.packings:
            compute, operands = self._quantise_zeros(compute, operands[0], dim)
            result.layout = replace(result.layout, padding=((dim, 0.0),))
        if node.into is not None:
            self._form(node.into, shape, option.routes[-1].start)
            into = self._indexable(self._form(node.into, shape, form.result), compute.result)
            if into.layout.has_planes:
                result.layout = result.layout.with_planes()
            if into in self.outermost:
                self.outermost[result] = self.outermost[into]
        made = node.helper(compute, operands, result, into)
        self.nodes.append(replace(made, pin=node.pin, is_helper=node.is_helper))
        self.varying[result] = self.varying[node.result]
        self.first[node.result] = self.forms[node.result, shape, form.result] = result

    def _may_pass(self, value: Value, layout: Layout, group: Value) -> bool:
        """Whether a value can join a group of tied ones as it is, with no copy."""
        is_free = value not in self.outermost and self.tied.get(value, group) is group
        return (
            is_free and value.layout == layout and value.origin in (Origin.COMPUTED, Origin.INPUT)
        )

    def leaving(self, exit: Exit, keeps_stick: bool) -> Value:
        """Returns the new value that leaves by an exit.

        State can stay on the card only if its new value lies as the old one did. So with
        `keeps_stick`, a value that is written back is first given the stick of the old state.
        """
        form, old = self.any_form(exit.value), exit.replaces and self.first.get(exit.replaces)
        if not keeps_stick or not old or old.layout.shape != form.layout.shape:
            return form
        exit.replaces = old
        if old.layout.format is not form.layout.format or not self.nodes:
            return form
        last = next((node for node in reversed(self.nodes) if node.phase <= exit.phase), self.node)
        self.node = replace(last, within=None, phase=exit.phase, function=exit.function)
        return self._relayout(form, stick_of(old.layout))

    def any_form(self, value: Value) -> Value:
        known = self.first.get(value)
        if known is not None and known.layout.shape == value.layout.shape:
            return known
        return self._form(value, value.layout.shape, stick_of(value.layout))

    def _form(self, value: Value, shape: Sizes, stick: Stick, start: Stick | None = None) -> Value:
        """Returns an old value with this stick, which is found, uploaded or made by a relayout."""
        if (value, shape, stick) not in self.forms:
            if value not in self.first or (value.origin in REPEATABLE and start is None):
                made = Value(
                    layout_with_stick(shape, value.layout.format, stick),
                    value.origin,
                    original=value,
                    is_table=value.is_table,
                )
                self.first.setdefault(value, made)
                self.varying[made] = self.varying[value]
            else:
                source = self.first[value] if start is None else self.forms[value, shape, start]
                made = self._relayout(source, stick)
            self.forms[value, shape, stick] = made
        return self.forms[value, shape, stick]

    def _operand(self, position: int, demand: Demand, route: Route) -> tuple[Value, Access]:
        """Takes an operand along its route, and returns the new value and how the op reads it."""
        old, compute = self.node.operands[position], self.node.compute
        view, access = demand.view, compute.accesses[position]
        # A constant that is read through a reshape is simply uploaded in that shape.
        if old.origin in REPEATABLE and is_reshape(view) and not old.is_table:
            view, access = view.compacted(), demand.loops
        if route.bytes >= IMPOSSIBLE:
            raise Error(f"{compute.opfunc} needs {view.format} in a stick that no op can give it")
        value = self._form(old, view.shape, route.start)
        for step, move in enumerate(route.moves):
            if move.compacts:
                value = self._compact(value, view, move.to)
                view, access = view.compacted(), demand.loops
            elif step == 0:
                value = self._form(old, view.shape, move.to, route.start)
            else:
                value = self._relayout(value, move.to)
        # Where no mask can hide the tail of a reduced loop, the tail must hold a neutral value. An
        # upload can bring zeros with it. Any other tensor takes one more op.
        if (k := _unmaskable(compute, access, value.layout)) is not None and compute.opfunc.monoid:
            neutral = compute.opfunc.monoid.neutral
            grain = STAGGER_BLOCK if value.layout.staggered else depth(view.format)
            if compute.sizes[k] % grain and not (neutral == 0 and self._fill(value, access, k)):
                if view.format.is_narrow:
                    raise Error(f"{compute.opfunc} needs zeros after K, which only a whole dim has")
                loop = demand.loops.index(Subscript.of(k))
                value, access = self._fill_tail(value, view, loop, grain, neutral), demand.loops
        return self._indexable(value, access), access

    def _emit(self, compute: Compute, operands: list[Value], layout: Layout) -> Value:
        """Adds a move, unless it exists already, ahead of the time loops that it does not need."""
        nest = self.node.nest
        depths = [a.depth for access in compute.accesses for s in access for a in s.advances]
        depths += (n for n, each in enumerate(nest) for v in operands if each in self.varying[v])
        depth = max(depths, default=-1) + 1
        key = (compute, layout, nest[:depth], *operands)
        if key not in self.made:
            result = self.made[key] = Value(layout)
            self.varying[result], position = set(nest[:depth]), len(self.nodes)
            while position and nest[depth:] and nest[depth] in self.nodes[position - 1].nest:
                position -= 1
            move = self.node.helper(compute, operands, result)
            self.nodes.insert(position, replace(move, within=nest[depth - 1] if depth else None))
        return self.made[key]

    def _constant(self, contents: Array, format: Format, stick: Stick) -> Value:
        key = (contents.tobytes(), contents.shape, format, stick, self.node.function)
        layout = layout_with_stick(contents.shape, format, stick)
        return self.made.setdefault(key, Value(layout, Origin.CONSTANT, literal=contents))

    def _compact(self, value: Value, view: Reading, to: Stick) -> Value:
        """Copies a view into a tensor of its own, with a dim for each loop and the stick `to`."""
        lane = lane_loop(view.access, value.layout)
        if lane is not None and to == SPARSE:
            return self._relayout(self._compact(value, view, Stick(lane)), to)
        opfunc = IDENTITY if to.dim == (UNIT if lane is None else lane) else RESTICKIFY
        compute = Compute(opfunc, view.sizes, (view.access,), view.compacted().access)
        layout = layout_with_stick(view.sizes, view.format, to)
        return self._emit(compute, [value], layout.with_planes() if lane is None else layout)

    def _relayout(self, value: Value, end: Stick) -> Value:
        """Gives a whole tensor another stick.

        No op reorders the lanes of a stick. So a dim is staggered or unstaggered by a gather, while
        another dim is in the stick.
        """
        shape = value.layout.shape
        for stick in waypoints(shape, stick_of(value.layout), end)[1:]:
            start = stick_of(value.layout)
            if start.staggered:
                stored = _whole_blocks(shape, start.dim)
                value = self._restickify(value, stored, stored, stick)
                value = self._gather(value, start.dim, stagger_positions(shape[start.dim]))
            elif stick.staggered:
                stored = _whole_blocks(shape, stick.dim)
                elements = np.argsort(stagger_positions(stored[stick.dim]))
                value = self._gather(value, stick.dim, np.minimum(elements, shape[stick.dim] - 1))
                value = self._restickify(value, stored, shape, stick)
            else:
                value = self._restickify(value, shape, shape, stick)
        return value

    def _restickify(self, value: Value, visited: Sizes, shape: Sizes, to: Stick) -> Value:
        source, layout = value.layout, layout_with_stick(shape, value.layout.format, to)
        if to == SPARSE and not source.has_planes:
            value = self._emit(copy_of(source), [value], replace(source, padding=()).with_planes())
        access, dims = whole_access(visited, (source.stick, to.dim))
        compute = Compute(RESTICKIFY, tuple(visited[dim] for dim in dims), (access,), access)
        return self._emit(
            compute, [value], layout.with_planes() if source.stick == UNIT else layout
        )

    def _gather(self, value: Value, dim: int, rows: Array) -> Value:
        layout = value.layout
        shape = _with(layout.shape, dim, len(rows))
        result, dims = whole_access(shape, (layout.stick, dim))
        source = (*result[:dim], Subscript(indirect=True), *result[dim + 1 :])
        sizes = tuple(shape[d] for d in dims)
        spread = layout.bytes >= WORTH_SPREADING  # Only later back ends stagger anyway.
        compute = Compute(IDENTITY, sizes, (source,), result, index=(result[dim],), spread=spread)
        operands = [
            self._indexable(value, source),
            self._constant(rows.astype(np.int32), I32, SPARSE),
        ]
        return self._emit(
            compute, operands, layout_with_stick(shape, layout.format, stick_of(layout))
        )

    def _indexable(self, value: Value, access: Access) -> Value:
        """Returns a value that an access can index, which needs the indexed dim outermost.

        That is a copy if the value is tied, or another op indexes it along a different dim.
        """
        dim = next((dim for dim, subscript in enumerate(access) if subscript.indirect), None)
        if dim is None or (value not in self.tied and self.outermost.setdefault(value, dim) == dim):
            return value
        copy = Value(replace(value.layout, padding=()))
        self.nodes.append(self.node.helper(copy_of(value.layout), [value], copy))
        self.outermost[copy], self.varying[copy] = dim, set(self.node.nest)
        return copy

    def _fill(self, value: Value, access: Access, k: int) -> bool:
        """Tries to get zeros in the tail of loop `k` without an op, and tells whether it could.

        An upload can be asked for them, and a computed value may have them already.
        """
        dim, layout, sizes = _dim_of(access, k), value.layout, self.node.compute.sizes
        zeroed = value.origin in (Origin.INPUT, *REPEATABLE) or (dim, 0.0) in layout.padding
        if not zeroed or value in self.tied or not ends_dim(access[dim], k, sizes, layout, dim):
            return False
        value.layout = replace(layout, padding=tuple(sorted({*layout.padding, (dim, 0.0)})))
        return True

    def _quantise_zeros(
        self, compute: Compute, source: Value, dim: int
    ) -> tuple[Compute, list[Value]]:
        """Makes a quantising op write zeros in the tail of `dim`. Returns the op and its operands.

        No op selects among narrow values, so the zeros go in before they are quantised.
        """
        k, grain = compute.result[dim].loops[0], depth(self.node.result.layout.format)
        view = Reading(source.layout.shape, source.layout.format, compute.inputs[0], compute.sizes)
        zeroed = self._fill_tail(source, view, k, grain, 0.0)
        sizes = _with(compute.sizes, k, round_up(compute.sizes[k], grain))
        return replace(compute, sizes=sizes, inputs=(view.compacted().access,)), [zeroed]

    def _fill_tail(self, value: Value, view: Reading, k: int, grain: int, fill: float) -> Value:
        """Copies a view, with `fill` in the padding of loop `k`.

        It selects and does not multiply, since the tail may hold anything, NaN included.
        """
        lane = lane_loop(view.access, value.layout)
        sizes = _with(view.sizes, k, round_up(view.sizes[k], grain))
        real = (np.arange(sizes[k]) < view.sizes[k]).astype(np.float16)
        stick = SPARSE if lane is None else Stick(lane, value.layout.staggered)
        mask = self._constant(real, view.format, stick._replace(dim=0) if lane == k else SPARSE)
        filler = self._constant(np.array(fill, np.float32), view.format, SPARSE)
        inputs = (plain_access([k]), view.access, ())
        compute = Compute(OPFUNCS["where3"], sizes, inputs, view.compacted().access)
        layout = replace(layout_with_stick(view.sizes, view.format, stick), padding=((k, fill),))
        return self._emit(compute, [mask, value, filler], layout)


def _unmaskable(compute: Compute, access: Access, layout: Layout) -> int | None:
    """Returns the reduced loop whose tail an operand must hold filled, if there is one.

    The back end masks only 16-bit reductions, and so neither a matmul nor a float32 reduction.
    """
    if compute.opfunc.kind is Kind.CONTRACTION:
        return compute.roles().k[0]
    lane = lane_loop(access, layout)
    return lane if layout.format is F32 and lane in compute.reduced else None


def _dim_of(access: Access, loop: int) -> int:
    return next(dim for dim, subscript in enumerate(access) if loop in subscript.loops)


def _with(sizes: Sizes, position: int, size: int) -> Sizes:
    return (*sizes[:position], size, *sizes[position + 1 :])


def _whole_blocks(shape: Sizes, dim: int) -> Sizes:
    return _with(shape, dim, round_up(shape[dim], STAGGER_BLOCK))
