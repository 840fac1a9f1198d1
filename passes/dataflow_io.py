"""Gathering `main` into the planner's plain data, and writing the planner's answers back."""

from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
from torch_mlir import ir

from ktir.dialect.attributes import fold_attribute, host_type, layout_type, tensor_info
from ktir.dialect.bindings import (
    OpError,
    attribute_of,
    body,
    children,
    create,
    functions,
    to_attribute,
)
from ktir.dialect.compute import create_compute, read_compute
from ktir.dialect.locations import source_of
from ktir.dialect.module import main_of, options_of
from ktir.dialect.schedule import Memory, fold_of, memory_attribute, read_memory
from ktir.errors import Error
from ktir.formats import Array
from ktir.layout import Layout
from ktir.opfuncs import Kind
from ktir.passes.plan_attribute import plan_attribute, read_plan
from ktir.planning.dataflow import Dataflow, Exit, Node, NodeError, Origin, Value

_EXITS = ("ktir.download", "ktir.write_back")


class Main:
    """`main` as a `Dataflow`. `store` makes the IR agree with what has been done to it."""

    def __init__(self, module: ir.Operation) -> None:
        self.module, self.function = module, main_of(module)
        self.flow = Dataflow()
        self._values: dict[ir.Value, Value] = {}
        self._makers: dict[ir.Value, ir.Operation] = {}
        self._phase_ends: list[ir.Operation] = []
        self._states: dict[ir.Value, Value] = {}
        self._stored: dict[Node, tuple[Any, ...]] = {}
        self._functions = functions(module)
        computing = False
        for op in children(self.function):
            name = op.name
            if name == "ktir.compute":
                self._gather_compute(op)
            else:
                if computing:
                    self._phase_ends.append(op)
                self._gather_other(op, name)
            computing = name == "ktir.compute"
        self._order = [node.source for node in self.flow.nodes]
        self._layouts = {value: value.layout for value in self._values.values()}
        self._pin_splits()

    def _value(self, handle: ir.Value) -> Value:
        if handle not in self._values:
            raise Error(f"expects device tensors to be made by ktir ops in @main: {handle.type}")
        return self._values[handle]

    def _define(self, handle: ir.Value, origin: Origin) -> Value:
        shape, format, layout = tensor_info(handle.type)
        self._values[handle] = Value(layout or Layout.of(shape, format), origin, handle)
        return self._values[handle]

    def _gather_compute(self, op: ir.Operation) -> None:
        compute, attributes = read_compute(op), op.attributes
        operands = [self._value(operand) for operand in op.operands]
        into = operands.pop() if len(operands) == len(compute.accesses) else None
        result = self._define(op.result, Origin.COMPUTED)
        node = Node(compute, operands, result, into, len(self._phase_ends), op, is_new=False)
        if "fold" in attributes:
            node.fold, node.loop = fold_of(op, len(compute.sizes)), attribute_of(op, "loop")
        if "plan" in attributes:
            node.choice, node.decisions = read_plan(attributes["plan"])
        if "memory" in attributes and (memory := read_memory(attributes["memory"])).in_lx:
            result.lx_address = memory.address
        self._stored[node] = _annotations(node)
        self.flow.nodes.append(node)

    def _gather_other(self, op: ir.Operation, name: str) -> None:
        self._makers.update(dict.fromkeys(op.results, op))
        if name == "ktir.empty":
            self._define(op.result, Origin.EMPTY)
        elif name == "ktir.upload":
            value = self._define(op.result, self._origin(op))
            if value.origin is Origin.STATE:
                self._states.setdefault(op.operands[0], value)
        elif name in _EXITS:
            state = self._states.get(op.operands[1]) if name == "ktir.write_back" else None
            self.flow.exits.append(Exit(self._value(op.operands[0]), op, state))

    def _origin(self, upload: ir.Operation) -> Origin:
        host = upload.operands[0]
        maker = self._makers.get(host)
        if "resident" in upload.attributes:
            kinds = None if maker else self.function.attributes.get("arg_attrs")
            fields = {} if kinds is None else kinds[ir.BlockArgument(host).arg_number]
            mutated = "ktir.kind" in fields and fields["ktir.kind"].value == "buffer"
            return Origin.STATE if mutated else Origin.CONSTANT
        callee = maker and self._functions.get(attribute_of(maker, "callee"))
        prepared = callee and attribute_of(callee, "ktir.kind") != "host"
        rigid = "limit" in upload.attributes or tensor_info(upload.result.type).format.is_narrow
        return Origin.PREPARED if prepared or rigid else Origin.INPUT

    def _pin_splits(self) -> None:
        if not (pins := options_of(self.module).splits):
            return
        unused = {pattern for pattern, _ in pins} - {"*"}
        for node in self.flow.nodes:
            if node.compute.opfunc.kind is Kind.CONTRACTION and not node.compute.opfunc.windowed:
                path = source_of(node.source.location).module
                matching = [pin for pin in pins if fnmatchcase(path, pin[0])]
                unused -= {pattern for pattern, _ in matching}
                node.pin = matching[0][1] if matching else None
        if unused:
            raise Error(f"no matmul is in a module whose path matches {min(unused)!r}")

    def store(self) -> None:
        flow = self.flow
        stays = [node.source for node in flow.nodes if not node.is_new]
        rebuilt = len(stays) < len(flow.nodes) or stays != self._order
        values = list(flow.values())
        for value in values:
            self._store_value(value)
        for node in flow.nodes:
            op = self._build(node) if node.is_new else node.source
            if rebuilt and not node.is_new:
                op.move_before(self._phase_ends[node.phase])
            if node.is_new or _annotations(node) != self._stored[node]:
                _annotate(op, node)
        if rebuilt or self._layouts.keys() != set(values):
            for exit in flow.exits:
                exit.handle.operands[0] = exit.value.handle
            kept = {value.handle for value in values}
            dead = [op for op in reversed(self._order) if op.result not in kept]
            dead += [self._makers[v] for v in self._values if v in self._makers and v not in kept]
            for op in dead:
                op.erase()

    def _store_value(self, value: Value) -> None:
        if value.handle is not None:
            if self._layouts.get(value) is not value.layout:
                value.handle.set_type(layout_type(value.layout))
        elif value.literal is not None:
            with ir.InsertionPoint.at_block_begin(body(self.function)):
                value.handle = _upload(
                    _literal(value.literal), value, {"resident": ir.UnitAttr.get()}
                )
        elif value.repeats is not None:
            model = self._makers[value.repeats.handle]
            with ir.InsertionPoint(model), model.location:
                if value.origin is Origin.EMPTY:
                    value.handle = create("ktir.empty", [], [layout_type(value.layout)]).result
                else:
                    attributes = {name: model.attributes[name] for name in model.attributes}
                    value.handle = _upload(model.operands[0], value, attributes)

    def _build(self, node: Node) -> ir.Operation:
        result, old = node.result, node.result.handle
        operands, into = [value.handle for value in node.operands], node.into and node.into.handle
        with ir.InsertionPoint(self._phase_ends[node.phase]), node.source.location:
            op = create_compute(node.compute, operands, layout_type(result.layout), into)
        result.handle = op.result
        if old is not None:
            old.replace_all_uses_with(result.handle)
        return op


def _annotate(op: ir.Operation, node: Node) -> None:
    address = node.result.lx_address
    wanted = {
        "fold": node.fold and fold_attribute(node.fold, len(node.compute.sizes)),
        "loop": None if node.loop is None else to_attribute(node.loop),
        "plan": plan_attribute(node.choice, node.decisions),
        "memory": None if address is None else memory_attribute(Memory("lx", address)),
    }
    attributes = op.attributes
    for name, attribute in wanted.items():
        if attribute is not None:
            attributes[name] = attribute
        elif name in attributes:
            del attributes[name]


def _annotations(node: Node) -> tuple[Any, ...]:
    return node.fold, node.loop, node.choice, node.decisions, node.result.lx_address


def _upload(host: ir.Value, value: Value, attributes: dict[str, Any]) -> ir.Value:
    fill = {"fill": 0.0} if value.layout.padding else {}
    return create("ktir.upload", [host], [layout_type(value.layout)], attributes | fill).result


def _literal(contents: Array) -> ir.Value:
    signed = ir.IntegerType.get_signed(32) if contents.dtype == np.int32 else None
    attribute = ir.DenseElementsAttr.get(contents, type=signed)
    type = host_type(contents.shape, contents.dtype)
    return create("torch.vtensor.literal", [], [type], {"value": attribute}).result


def sort_into_phases(module: ir.Operation) -> None:
    """Run all the device work that is ready before returning to the host.

    Each phase is host work, then uploads, device ops and downloads. Write-backs come last.
    """
    *ops, end = children(main_of(module))
    ranks = {"ktir.upload": 1, "ktir.empty": 1, "ktir.compute": 2, "ktir.download": 3}
    phases: dict[ir.Value, int] = {}
    keys = []
    for op in ops:
        name = op.name
        phase = max((phases.get(operand, 0) for operand in op.operands), default=0)
        phases.update(dict.fromkeys(op.results, phase + (name == "ktir.download")))
        keys.append(
            (len(ops) if name in ("ktir.write_back", "ktir.assign") else phase, ranks.get(name, 0))
        )
    if keys != sorted(keys):
        for _, op in sorted(zip(keys, ops, strict=True), key=lambda pair: pair[0]):
            op.move_before(end)


@contextmanager
def editing(module: ir.Operation) -> Iterator[Dataflow]:
    """The module's dataflow, which is written back if the block succeeds."""
    main = Main(module)
    try:
        yield main.flow
    except NodeError as error:
        raise OpError(error.source, str(error)) from None
    main.store()
