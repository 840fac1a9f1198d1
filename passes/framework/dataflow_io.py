"""Gathering a module's device work into the planner's plain data, and writing the answers back.

The planner sees one flat list of ops, with each layer in the place of its first call. A value has
the same `Value` inside a region and outside, and a block argument is the value that its loop is
given.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from itertools import groupby

import numpy as np
from torch_mlir import ir

from ktir.dialect.attributes import host_type, layout_type
from ktir.dialect.bindings import (
    OpError,
    attribute_of,
    body,
    children,
    create,
    foreign_attributes,
    ops_in,
    to_attribute,
    users,
)
from ktir.dialect.layers import calls_of, refresh_type
from ktir.dialect.module import main_of, options_of
from ktir.dialect.ops import (
    COLLECTIVES,
    EXITS,
    ComputeOp,
    EmptyOp,
    KernelOp,
    TimeLoopOp,
    UploadOp,
    WriteBackOp,
)
from ktir.dialect.regions import (
    block_of,
    dissolve,
    enclose,
    outermost,
    tiles,
    top_level,
    yielded_by,
)
from ktir.errors import Error
from ktir.machine.formats import Array
from ktir.passes.framework.nodes import annotate, build, node_of, pins_of, value_of
from ktir.planning.dataflow import (
    MAIN,
    Dataflow,
    Exit,
    Function,
    Node,
    NodeError,
    Origin,
    Repetition,
    Value,
)
from ktir.planning.memory.buffers import refit_padding


class Gathered:
    """A module as a `Dataflow`. `store` makes the IR agree with what has been done to it."""

    def __init__(self, module: ir.Operation) -> None:
        self.module, self._calls = module, calls_of(module)
        self.flow = Dataflow(shares_weights=options_of(module).shares_weights)
        self._functions: dict[Function, ir.Operation] = {}
        self._returns: dict[ir.Operation, list[Exit]] = {}
        self._values: dict[ir.Value, Value] = {}
        self._phase_ends: list[ir.Operation] = []
        self._groups: list[ir.Operation] = []
        self._kernels: dict[ir.Operation, int] = {}
        """For each op in a kernel, that kernel's position among the groups."""
        self._stored: dict[Node, tuple[object, ...]] = {}
        for op in children(main_of(module)):
            if op.name == "ktir.attention":
                raise OpError(op, "must be tiled first, by ktir-tile-attention")
        self._gather(main_of(module), MAIN)
        self._order = [node.source for node in self.flow.nodes]
        self._loops = _tilings(self.flow)
        self._layouts = {value: value.layout for value in self._values.values()}
        self._pin_splits()

    def _gather(self, holder: ir.Operation, function: Function) -> None:
        """Adds a function's device ops and exits to the dataflow."""
        self._functions[function], is_open = holder, False
        for op in ops_in(holder):
            if isinstance(op.opview, ComputeOp | KernelOp | TimeLoopOp):
                self._gather_device(op, function, None, None)
                is_open = True
                continue
            # Host work after device ops ends a phase. New ops of that phase are built before it.
            returns = function is not MAIN and op.name == "func.return"
            if is_open or returns or op in self._calls:
                self._phase_ends.append(op)
            is_open = op in self._calls  # so that ops can be put after a call
            if op in self._calls:
                self._gather_call(op, self._calls[op])
            elif returns:
                self._returns[holder] = [
                    self._exit(op, n, function) for n in range(len(op.operands))
                ]
            elif isinstance(op.opview, EXITS):
                exit = self._exit(op, 0, function)
                if isinstance(op.opview, WriteBackOp):
                    uploads = (x.result for x in users(op.opview.host) if x.name == "ktir.upload")
                    exit.replaces = next(filter(None, map(self._values.get, uploads)), None)
            if isinstance(op.opview, (UploadOp, EmptyOp, *COLLECTIVES)):
                self._values[op.result] = value_of(op.result)
            if isinstance(op.opview, UploadOp):
                self.flow.sources[self._values[op.result]] = self._in_main(op.operands[0], holder)

    def _in_main(self, host: ir.Value, holder: ir.Operation) -> list[Hashable]:
        calls = [call for call, layer in self._calls.items() if layer == holder]
        if calls and isinstance(host, ir.BlockArgument):
            return [call.operands[host.arg_number] for call in calls]
        return [host]

    def _gather_call(self, call: ir.Operation, layer: ir.Operation) -> None:
        is_first = layer not in self._returns
        for position, argument in enumerate(body(layer).arguments):
            if isinstance(argument.type, ir.RankedTensorType):
                if is_first:
                    self._values[argument] = value_of(argument)
                self._exit(call, position, MAIN).targets = (self._values[argument],)
        if is_first:
            self._gather(layer, Function(Counter(self._calls.values())[layer]))
        for exit, result in zip(self._returns[layer], call.results, strict=True):
            self._values[result] = value_of(result)
            exit.targets += (self._values[result],)

    def _exit(self, op: ir.Operation, operand: int, function: Function) -> Exit:
        value, phase = self._value(op.operands[operand]), len(self._phase_ends) - 1
        self.flow.exits.append(Exit(value, op, operand=operand, phase=phase, function=function))
        return self.flow.exits[-1]

    def _value(self, handle: ir.Value) -> Value:
        if handle not in self._values:
            raise Error(f"expects device tensors to be made by ktir ops or layers: {handle.type}")
        return self._values[handle]

    def _gather_device(
        self, op: ir.Operation, function: Function, within: Repetition | None, tiling: int | None
    ) -> None:
        if isinstance(op.opview, ComputeOp):
            node = node_of(op, self._value)
            node.phase, node.within, node.tiling = len(self._phase_ends), within, tiling
            node.function = function
            self._values[op.result], self._stored[node] = node.result, _annotations(node)
            self.flow.nodes.append(node)
            return
        own = None
        if isinstance(op.opview, TimeLoopOp) and tiles(op):
            tiling = len(self._groups)
        elif isinstance(op.opview, TimeLoopOp):
            _require_isolated(op)
            within = own = Repetition(attribute_of(op, "trips"), within, source=len(self._groups))
        else:
            self._kernels |= dict.fromkeys(children(op), len(self._groups))
        self._groups.append(op)
        initial = [self._value(operand) for operand in op.operands]
        self._values.update(zip(body(op).arguments, initial, strict=True))
        for inner in ops_in(op)[:-1]:
            self._gather_device(inner, function, within, tiling)
        final = [self._value(operand) for operand in yielded_by(op)]
        self._values.update(zip(op.results, final, strict=True))
        if own is not None:
            own.carried = list(zip(initial, final, strict=False))

    def _pin_splits(self) -> None:
        options = options_of(self.module)
        unused = {pattern for pattern, _ in options.splits} - {"*"}
        for node in self.flow.nodes:
            if pins := pins_of(node, options):
                unused -= {pattern for pattern, _ in pins}
                node.pin = pins[0][1]
        if unused:
            raise Error(
                f"no matmul is in a module whose path matches {min(unused)!r}; a float32 product "
                'is one only under torch.set_float32_matmul_precision("high")'
            )

    def store(self) -> None:
        """Writes the dataflow back to the IR.

        Time loops and kernels are built anew only if ops have been added, moved or tiled anew.
        """
        flow, values = self.flow, list(self.flow.values())
        stays = [node.source for node in flow.nodes if not node.is_new]
        moved = len(stays) < len(flow.nodes) or stays != self._order
        if moved or self._layouts.keys() != set(values) or self._loops != _tilings(flow):
            self._rebuild(values, moved)
        else:
            for handle, value in self._values.items():
                if self._layouts[value] is not value.layout:
                    handle.set_type(layout_type(value.layout))
            for node in flow.nodes:
                self._store_node(node, moved=False)
        for layer in self._returns:
            refresh_type(layer)

    def _rebuild(self, values: list[Value], moved: bool) -> None:
        """Dissolves every time loop and kernel, stores the flat ops, and encloses them again."""
        flow, notes = self.flow, dict(enumerate(map(foreign_attributes, self._groups)))
        kernels = [self._kernels.get(node.source) for node in flow.nodes]
        for group in self._groups:
            dissolve(group)
        handles = [value.handle for value in self._layouts]
        readers = {value: node for node in flow.nodes for value in node.reads}
        for value in values:
            self._store_value(value, readers)
        ops = [self._store_node(node, moved) for node in flow.nodes]
        for exit in flow.exits:
            exit.handle.operands[exit.operand] = exit.value.handle
        kept = {value.handle for value in values}
        for handle in reversed([handle for handle in handles if handle not in kept]):
            handle.owner.erase()
        _enclose_in_loops(list(zip(flow.nodes, ops, strict=True)), 0, notes)
        if self._kernels:
            kernel_of = dict(zip(map(top_level, ops), kernels, strict=True))
            for kernel, run in groupby(kernel_of, kernel_of.get):
                if kernel is not None:
                    enclose(list(run), KernelOp, notes[kernel])

    def _store_value(self, value: Value, readers: dict[Value, Node]) -> None:
        if value.handle is not None:
            if self._layouts.get(value) is not value.layout:
                value.handle.set_type(layout_type(value.layout))
        elif value.literal is not None:
            with ir.InsertionPoint.at_block_begin(body(self._functions[readers[value].function])):
                resident = {"resident": ir.UnitAttr.get()}
                value.handle = _upload(_literal(value.literal), value, resident)
        elif value.original is not None and isinstance(value.original.handle.owner, COLLECTIVES):
            value.handle = value.original.handle  # it runs once, so this is its only layout
            value.handle.set_type(layout_type(value.layout))
            if value.layout.padding:
                value.handle.owner.attributes["fill"] = to_attribute(0.0)
        elif value.original is not None:
            model = value.original.handle.owner
            attributes = {name: model.attributes[name] for name in model.attributes}
            with ir.InsertionPoint(model), model.location:
                if value.origin is Origin.EMPTY:
                    value.handle = create(
                        EmptyOp, [], [layout_type(value.layout)], attributes
                    ).result
                else:
                    value.handle = _upload(model.operands[0], value, attributes)

    def _store_node(self, node: Node, moved: bool) -> ir.Operation:
        if node.is_new:
            with ir.InsertionPoint(self._phase_ends[node.phase]):
                return build(node)
        if moved:
            node.source.move_before(self._phase_ends[node.phase])
        if _annotations(node) != self._stored[node]:
            annotate(node.source, node)
        return node.source


def _tilings(flow: Dataflow) -> list[tuple[int, int] | None]:
    """Lists for each op the time loop that tiles it and that loop's trips, or else None."""
    return [None if n.tiling is None else (n.tiling, n.geometry.fold.trips) for n in flow.nodes]


def _annotations(node: Node) -> tuple[object, ...]:
    return node.fold, node.choice, node.result.lx_address


def _enclose_in_loops(
    ops: list[tuple[Node, ir.Operation]], depth: int, notes: dict[int, dict[str, ir.Attribute]]
) -> None:
    """Build the time loops inside those that `depth` counts: the last first, and then inwards.

    That way a value's users exist before a loop is put around it, and so the loop yields it.
    """

    def loop_of(pair: tuple[Node, ir.Operation]) -> Repetition | int | None:
        nest = pair[0].nest
        return nest[depth] if depth < len(nest) else pair[0].tiling

    for loop, run in reversed([(loop, list(run)) for loop, run in groupby(ops, loop_of)]):
        if isinstance(loop, int):
            attributes = notes.get(loop, {}) | {"trips": run[0][0].geometry.fold.trips}
            enclose([op for _, op in run], TimeLoopOp, attributes)
        elif loop is not None:
            carried = [(before.handle, after.handle) for before, after in loop.carried]
            attributes = notes[loop.source] | {"trips": loop.trips}
            made = enclose([op for _, op in run], TimeLoopOp, attributes, carried)
            for (before, _), argument in zip(loop.carried, body(made).arguments, strict=True):
                before.handle = argument
            _enclose_in_loops(run, depth + 1, notes)
            for (before, _), initial in zip(loop.carried, made.operands, strict=True):
                before.handle = initial


def _require_isolated(loop: ir.Operation) -> None:
    """Raises if a value that a time loop carries is still read in or after the loop.

    The planner has one `Value` for a block argument and for what the loop is given, so it could not
    tell the two apart.
    """
    for initial in loop.operands:
        is_local = block_of(initial) == loop.block
        readers = [outermost(user, loop.block) for user in users(initial) if is_local]
        if sum(not reader.is_before_in_block(loop) for reader in readers) != 1:
            raise OpError(loop, "carries a value that is still wanted; run ktir-isolate-carried")


def _upload(host: ir.Value, value: Value, attributes: dict[str, object]) -> ir.Value:
    fill = {"fill": 0.0} if value.layout.padding else {}
    return create(UploadOp, [host], [layout_type(value.layout)], attributes | fill).result


def _literal(contents: Array) -> ir.Value:
    signed = ir.IntegerType.get_signed(32) if contents.dtype == np.int32 else None
    attribute = ir.DenseElementsAttr.get(contents, type=signed)
    type = host_type(contents.shape, contents.dtype)
    return create("torch.vtensor.literal", [], [type], {"value": attribute}).result


@contextmanager
def editing(module: ir.Operation) -> Iterator[Dataflow]:
    """Yields the module's dataflow, and writes it back if the block succeeds."""
    gathered = Gathered(module)
    try:
        yield gathered.flow
    except NodeError as error:
        raise OpError(error.source, str(error)) from None
    gathered.store()


def refit(module: ir.Operation) -> None:
    """Pad each buffer to just what its ops reach, after a rewrite has changed who they are."""
    with editing(module) as flow:
        refit_padding(flow)
