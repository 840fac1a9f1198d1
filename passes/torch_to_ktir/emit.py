"""Builds `@main` and its host functions from the recorded work that the results need."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from itertools import groupby

from torch_mlir import ir

from ktir.compute import Choice, Compute, plain_access
from ktir.dialect.aten import AtenFunction, build_calls, build_literal, leaves
from ktir.dialect.attention import build_attention
from ktir.dialect.attributes import host_type, plan_attribute, tensor_type
from ktir.dialect.bindings import body, create, functions, region_of
from ktir.dialect.compute import build_compute
from ktir.dialect.layers import build_call, build_function, build_layer, finish_function
from ktir.dialect.ops import (
    AllGatherOp,
    AllReduceOp,
    AssignOp,
    DownloadOp,
    EmptyOp,
    TimeLoopOp,
    UploadOp,
    WriteBackOp,
    YieldOp,
)
from ktir.opfuncs import IDENTITY
from ktir.passes.torch_to_ktir.values import (
    Attending,
    Carried,
    Collected,
    Computed,
    DeviceValue,
    Final,
    Host,
    HostWork,
    Invocation,
    Layer,
    Origin,
    Ready,
    Repeat,
    Returned,
    Upload,
    Work,
    WriteBack,
)


def needs(item: object) -> Iterable[object]:
    """Returns what a step or a value directly depends on."""
    match item:
        case Computed():
            return (*item.operands, item.into)
        case Carried():
            return item.initial, item.loop.nexts[item]
        case Final():
            return (item.carried,)
        case Upload():
            return (item.host,)
        case Host() | Collected():
            return (item.source,)
        case Invocation() | Attending():
            return item.operands
        case Returned():
            return (item.step,)
        case HostWork():
            return leaves(item.call.args, Host)
    return ()


def live_steps(
    steps: Sequence[Work],
    roots: Iterable[object],
    is_given: Callable[[object], bool] = lambda _: False,
) -> tuple[list[Work], dict[object, None]]:
    """Returns the steps that the roots depend on, and all that those use, in a stable order.

    The search goes no further back than an item that `is_given`.
    """
    live: dict[object, None] = {}
    pending = list(roots)
    while pending:
        if (item := pending.pop()) not in live:
            live[item] = None
            pending.extend(() if is_given(item) else needs(item))
    return [step for step in steps if step in live], live


def type_of(item: Host | DeviceValue) -> ir.Type:
    if isinstance(item, Host):
        return host_type(item.shape, item.dtype)
    return tensor_type(item.shape, item.format)


def argument_attributes(parameter: Host | DeviceValue) -> dict[str, str]:
    """Gives the attributes of an argument of a layer."""
    return {"ktir.kind": parameter.kind or "prep"} if isinstance(parameter, Host) else {}


class Emitter:
    """Builds steps at the insertion point, and copies and time loops where they are first used."""

    def __init__(
        self,
        module: ir.Operation,
        arguments: Mapping[Host | DeviceValue, ir.Value],
        choices: dict[Computed, Choice],
    ) -> None:
        self._module, self._choices = module, choices
        self._values = dict(arguments)
        self._breaks = 0
        self._bodies: dict[Repeat, list[Computed | Attending | Final]] = {}
        self._built: dict[Repeat, dict[Carried, ir.Value]] = {}
        self._live: Collection[object] = ()
        self._layers: dict[Layer, ir.Operation] = {}
        self._ops: dict[Invocation | Attending, ir.Operation] = {}
        self._open: list[ir.Operation] = []
        """The time loops that are being built."""

    @contextmanager
    def before(self, op: ir.Operation, loops: Mapping[Repeat, ir.Operation]) -> Iterator[None]:
        """Builds ahead of an existing op for a block. `loops` are the time loops around that op."""
        self._built.update({loop: {} for loop in loops})
        self._open = list(loops.values())
        with ir.InsertionPoint(op), op.location:
            yield
        self._open = []

    def emit(
        self, steps: Sequence[Work], live: Collection[object], roots: Iterable[object]
    ) -> None:
        """Builds the steps, with each run of host work as a call of a host function.

        The ops of a time loop are set aside until something reads one of the loop's results.
        """
        # Late work that a graph break reads becomes part of the break.
        breaks = [s for s in steps if isinstance(s, HostWork) and s.ready is Ready.HOST]
        for step in live_steps(steps, breaks)[0]:
            if isinstance(step, HostWork) and step.ready is Ready.LATE:
                step.ready = Ready.HOST

        def function_of(step: Work) -> Origin | Ready | None:
            if not isinstance(step, HostWork):
                return None
            return step.origin if step.ready is Ready.HOST else step.ready

        def order(step: Work) -> Ready:
            """Device ops and graph breaks keep their order, between the early and the late."""
            if not isinstance(step, HostWork) or step.ready is Ready.HOST:
                return Ready.DATA
            return step.ready

        # A host function returns only the tensors that something outside it reads.
        wanted = {*roots, *(item.host for item in live if isinstance(item, Upload))}
        wanted.update(
            need
            for step in steps
            for need in needs(step)
            if isinstance(need, Host)
            and isinstance(need.source, HostWork)
            and function_of(need.source) is not function_of(step)
        )
        self._live = live
        for function, group in groupby(sorted(steps, key=order), function_of):
            if function is None:
                for step in group:
                    assert not isinstance(step, HostWork)
                    if isinstance(step, Invocation):
                        self._invoke(step)
                    elif step.loop and step.loop not in self._built:
                        self._bodies.setdefault(step.loop, []).append(step)
                    else:
                        self._perform(step)
            else:
                self._call([step for step in group if isinstance(step, HostWork)], wanted)

    def write_back(self, writes: Sequence[WriteBack]) -> None:
        """Builds the writes to arguments. Every source is uploaded before any argument changes."""
        operands = [[self.value(x) for x in (w.source, w.argument, w.rows) if x] for w in writes]
        for write, values in zip(writes, operands, strict=True):
            name = AssignOp if isinstance(write.source, Host) else WriteBackOp
            create(name, values, attributes={"dim": write.dim, "range": write.range})

    def value(self, item: Host | DeviceValue) -> ir.Value:
        if item not in self._values:
            with self._directly_in(item.loop if isinstance(item, DeviceValue) else None):
                self._values[item] = self._build(item)
        return self._values[item]

    @contextmanager
    def _directly_in(self, loop: Repeat | None) -> Iterator[None]:
        """Builds in one of the open time loops, or in none, ahead of those that lie inside it."""
        around, depth = self._open, len(loop.outer) + 1 if loop else 0
        self._open = around[:depth]
        with ir.InsertionPoint(around[depth]) if around[depth:] else nullcontext():
            yield
        self._open = around

    def _build(self, item: Host | DeviceValue) -> ir.Value:
        if isinstance(item, Host):
            if item.literal is not None:
                return build_literal(item.literal)
            assert isinstance(item.source, DeviceValue)
            return create(DownloadOp, [self.value(item.source)], [type_of(item)]).result
        if isinstance(item, Returned):
            return self._ops[item.step].results[item.position]
        if isinstance(item, Final):
            return self._results(item.carried.loop)[item.carried]
        type = type_of(item)
        if isinstance(item, Collected):
            kind = AllReduceOp if item.shape == item.source.shape else AllGatherOp
            with item.origin.location:
                return create(kind, [self.value(item.source)], [type]).result
        if not isinstance(item, Upload):
            return create(EmptyOp, [], [type]).result
        resident = item.host.ready is Ready.LOAD or item.host.kind == "buffer"
        attributes = {"resident": ir.UnitAttr.get() if resident else None, "limit": item.limit}
        attributes["table"] = ir.UnitAttr.get() if item.is_table else None
        return create(UploadOp, [self.value(item.host)], [type], attributes).result

    def _results(self, loop: Repeat) -> dict[Carried, ir.Value]:
        """Returns the last of each value that a loop carries. The first use builds the loop."""
        if loop not in self._built:
            carried = [each for each in loop.nexts if each in self._live]
            with loop.origin.location:
                starts = [self.value(each.initial) for each in carried]
                types = [start.type for start in starts]
                op = create(TimeLoopOp, starts, types, {"trips": loop.trips}, regions=1)
                self._open.append(op)
                with region_of(op, types) as arguments:
                    self._values.update(zip(carried, arguments, strict=True))
                    for step in self._bodies.get(loop, ()):
                        self._perform(step)
                    create(YieldOp, [self._next(loop, each) for each in carried])
            self._open.pop()
            self._built[loop] = dict(zip(carried, op.results, strict=True))
        return self._built[loop]

    def _next(self, loop: Repeat, carried: Carried) -> ir.Value:
        """Returns what a loop yields for a carried value, with a copy if no op in it makes that."""
        value = self.value(item := loop.nexts[carried])
        if item.loop is loop and not isinstance(item, Carried):
            return value
        access = plain_access(range(len(item.shape)))
        return build_compute(Compute(IDENTITY, item.shape, (access,), access), [value], value.type)

    def _perform(self, step: Computed | Attending | Final) -> None:
        if isinstance(step, Final):
            self.value(step)
            return
        with step.origin.location, self._directly_in(step.loop) if self._open else nullcontext():
            operands = [self.value(operand) for operand in step.operands]
            if isinstance(step, Attending):
                results = step.results[: 1 + (step.results[1] in self._live)]
                types = list(map(type_of, results))
                self._ops[step] = build_attention(step.attention, operands, step.accesses, types)
                return
            into = step.into and self.value(step.into)
            self._values[step] = build_compute(step.compute, operands, type_of(step), into)
            if choice := self._choices.get(step):
                self._values[step].owner.attributes["plan"] = plan_attribute(choice)

    def _invoke(self, step: Invocation) -> None:
        if step.layer not in self._layers:
            self._layers[step.layer] = self._layer(step.layer)
        with step.origin.location:
            operands = [self.value(operand) for operand in step.operands]
            self._ops[step] = build_call(self._layers[step.layer], operands)

    def _layer(self, layer: Layer) -> ir.Operation:
        types = list(map(type_of, layer.parameters))
        kinds = list(map(argument_attributes, layer.parameters))
        with ir.InsertionPoint(body(self._module)), layer.location:
            function = build_layer(f"layer_{len(self._layers)}", types, arg_attrs=kinds or None)
            given = dict(zip(layer.parameters, body(function).arguments, strict=True))
            inner = Emitter(self._module, given, layer.choices)
            with ir.InsertionPoint(body(function)):
                inner.emit(layer.steps, layer.live, ())
                results = [inner.value(result) for result in layer.results]
                inner.write_back(layer.writes)
            finish_function(function, results)
        return function

    def _call(self, works: list[HostWork], wanted: set[object]) -> None:
        """Builds a host function for a run of host work, and a call of it."""
        made = dict.fromkeys(host for work in works for host in work.call.results if host)
        read = dict.fromkeys(host for work in works for host in leaves(work.call.args, Host))
        inputs = [host for host in read if host not in made and host.literal is None]
        outputs = [host for host in made if isinstance(host, Host) and host in wanted]
        name = works[0].ready.name.lower()
        kind = "prep" if works[0].ready is Ready.LATE else name
        ops = [work.call.name for work in works]
        if works[0].ready is Ready.HOST:
            name, ops = f"host_{self._breaks}", [works[0].origin.name]
            self._breaks += 1
        while name in functions(self._module):  # a later pass adds to the host's work
            name += "_more"
        with works[0].origin.location:
            operands = [self.value(host) for host in inputs]
            reason = next((work.reason for work in works if work.reason), None)
            if works[0].ready is Ready.LATE:
                reason = "it finishes integers that float32 would round"
            attributes = {"ktir.kind": kind, "ktir.ops": ops, "ktir.reason": reason}
            with ir.InsertionPoint(self._module.regions[0].blocks[0]):
                types = [operand.type for operand in operands]
                function = build_function(name, types, sym_visibility="private", **attributes)
            with ir.InsertionPoint(block := function.regions[0].blocks[0]):
                stated = AtenFunction([*inputs], [work.call for work in works], [*outputs])
                results = build_calls(stated, block.arguments)
            finish_function(function, results)
            call = build_call(function, operands)
        self._values.update(zip(outputs, call.results, strict=True))
