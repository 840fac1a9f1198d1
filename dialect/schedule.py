"""Reading a planned module as plain values, for everything that follows planning."""

from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import dataclass, replace
from itertools import count
from math import prod
from typing import NamedTuple, TypeAlias

from propcache.api import cached_property
from torch_mlir import ir

from ktir.compute import is_product
from ktir.dialect.attributes import Placement, read_fold, read_memory, tensor_info
from ktir.dialect.bindings import OpError, attribute_of, body, ops_in
from ktir.dialect.compute import operands_of, read_compute
from ktir.dialect.layers import UNCHANGED, Renaming, calls_of
from ktir.dialect.locations import Source, source_of
from ktir.dialect.module import main_of
from ktir.dialect.ops import COLLECTIVES, ComputeOp, EmptyOp, KernelOp, UploadOp
from ktir.dialect.regions import inner_value, yielded_by
from ktir.errors import Error
from ktir.layout import Layout
from ktir.machine.fold import Fold
from ktir.machine.formats import F32
from ktir.machine.geometry import Geometry, geometry_of

_ANYWHERE = Placement("ddr", -1)
"""Stands for the place of a layer's argument."""


@dataclass(frozen=True, eq=False)
class Buffer:
    """Where a device value lives. In LX, `size` is that of one core's tile."""

    layout: Layout
    memory: Placement
    size: int
    resident: bool = False
    is_passed: bool = False
    """Whether the buffer is an argument of a layer, whose address each call gives."""


@dataclass(frozen=True, eq=False)
class DeviceOp:
    """A `ktir.compute`, with a buffer for each of its geometry's walks."""

    op: ir.Operation
    geometry: Geometry
    buffers: tuple[Buffer, ...]
    kernel: int
    loop: int | None
    """The number of the innermost time loop around it."""
    trips: tuple[int, ...] = ()
    """The trips of every time loop around the op, outermost first."""
    renaming: Renaming = UNCHANGED

    @property
    def source(self) -> Source:
        return self.renaming.source(source_of(self.op.location))

    @property
    def in_lx(self) -> tuple[bool, ...]:
        return tuple(buffer.memory.in_lx for buffer in self.buffers)

    @property
    def repeats(self) -> int:
        """How often the whole op runs. A loop that tiles it does not repeat it."""
        return prod(self.trips) // self.geometry.fold.trips


@dataclass(frozen=True, eq=False)
class Group:
    """What a kernel or a time loop holds."""

    op: ir.Operation
    body: tuple["DeviceOp | TimeLoop", ...]

    @cached_property
    def ops(self) -> tuple[DeviceOp, ...]:
        """Gives the device ops in order, including those inside loops."""
        return tuple(op for x in self.body for op in (x.ops if isinstance(x, Group) else [x]))


class Kernel(Group):
    """The ops of one bundle. LX survives from each to the next."""


@dataclass(frozen=True, eq=False)
class TimeLoop(Group):
    trips: int


class Exchange(NamedTuple):
    """A collective. Each card sends its `source`, and receives into its `result`."""

    op: ir.Operation
    source: Buffer
    result: Buffer
    fill: float | None

    @property
    def collective(self) -> str:
        return str(self.op.name).removeprefix("ktir.")

    @property
    def elements(self) -> int:
        return prod(self.source.layout.shape)


class LayerCall(NamedTuple):
    op: ir.Operation
    layer: "Schedule"
    buffers: tuple[Buffer, ...]


Step: TypeAlias = Kernel | Exchange | LayerCall | ir.Operation


@dataclass(frozen=True, eq=False)
class Schedule:
    """A function's steps in order. An op that is no kernel, collective or call stands as it is.

    A value that is written `into` another, or carried in its place, shares that one's `Buffer`.
    """

    function: ir.Operation
    steps: list[Step]
    buffers: dict[ir.Value, Buffer]

    @property
    def device_ops(self) -> list[DeviceOp]:
        return [op for step in self.steps if isinstance(step, Kernel) for op in step.ops]

    @property
    def float32_products(self) -> list[tuple[DeviceOp, DeviceOp]]:
        """The `mul` and the `sum` of each matrix product on the vector unit."""
        ops = self.device_ops
        makers = {op.buffers[-1]: op for op in ops if op.buffers[-1].layout.format is F32}
        pairs = ((makers[op.buffers[0]], op) for op in ops if op.buffers[0] in makers)
        return [(a, b) for a, b in pairs if is_product(a.geometry.compute, b.geometry.compute)]

    @property
    def layers(self) -> list["Schedule"]:
        return [*dict.fromkeys(step.layer for step in self.steps if isinstance(step, LayerCall))]

    @cached_property
    def parameters(self) -> list[Buffer]:
        """The buffers of a layer's arguments."""
        return [self.buffers[argument] for argument in body(self.function).arguments]

    @cached_property
    def own_buffers(self) -> list[Buffer]:
        return [buffer for buffer in dict.fromkeys(self.buffers.values()) if not buffer.is_passed]

    @property
    def end(self) -> int:
        """Where the last buffer in LPDDR5 ends, those of the layers included."""
        own = (buffer for each in (self, *self.layers) for buffer in each.own_buffers)
        return max((x.memory.address + x.size for x in own if not x.memory.in_lx), default=0)

    def as_run(self) -> "Schedule":
        """The steps as they run: each call is replaced by its layer's, on that call's buffers."""
        steps: list[Step] = []
        kernels, has_layers = count(), bool(self.layers)
        for step in self.steps:
            if not isinstance(step, LayerCall):
                steps.append(_placed(step, {}, UNCHANGED, kernels) if has_layers else step)
                continue
            layer, own = step.layer, step.layer.own_buffers
            buffers = dict(
                zip([*layer.parameters, *own], [*step.buffers, *map(copy, own)], strict=True)
            )
            renaming = Renaming.of(layer.function.location, step.op.location)
            work = (each for each in layer.steps if isinstance(each, Kernel | Exchange))
            steps += (_placed(each, buffers, renaming, kernels) for each in work)
        return replace(self, steps=steps)


def _placed(
    step: Step, buffers: Mapping[Buffer, Buffer], renaming: Renaming, kernels: Iterator[int]
) -> Step:
    if isinstance(step, Exchange):
        source, result = (buffers.get(each, each) for each in (step.source, step.result))
        return step._replace(source=source, result=result)
    if not isinstance(step, Kernel):
        return step
    kernel = next(kernels)

    def placed(x: DeviceOp | TimeLoop) -> DeviceOp | TimeLoop:
        if isinstance(x, TimeLoop):
            return TimeLoop(x.op, tuple(map(placed, x.body)), x.trips)
        own = tuple(map(buffers.get, x.buffers, x.buffers))
        return DeviceOp(x.op, x.geometry, own, kernel, x.loop, x.trips, renaming)

    return Kernel(step.op, tuple(map(placed, step.body)))


def layout_of(value: ir.Value) -> Layout:
    layout = tensor_info(value.type).layout
    if layout is None:
        raise Error(f"expects a layout on {value.type}")
    return layout


def fold_of(op: ir.Operation, loops: int) -> Fold:
    attribute = op.attributes.get("fold")
    return Fold() if attribute is None else read_fold(attribute, loops)


def read_schedule(module: ir.Operation) -> Schedule:
    """Reads `main` and its layers. The module must be a verified one at the `scratchpad` stage."""
    return _Reader(calls_of(module), count()).read(main_of(module))


class _Reader:
    def __init__(self, calls: Mapping[ir.Operation, ir.Operation], kernels: Iterator[int]) -> None:
        self.calls, self.layers = calls, dict[ir.Operation, Schedule]()
        self.buffers: dict[ir.Value, Buffer] = {}
        self.replaces: dict[ir.Value, Buffer] = {}
        """For each value that a time loop passes on, the buffer that it is carried in."""
        self.kernel, self.kernels, self.loops = -1, kernels, count()

    def read(self, function: ir.Operation) -> Schedule:
        for argument in body(function).arguments:
            if isinstance(argument.type, ir.RankedTensorType):
                layout = layout_of(argument)
                self.buffers[argument] = Buffer(layout, _ANYWHERE, layout.bytes, is_passed=True)
        return Schedule(function, [self._step(op) for op in ops_in(function)], self.buffers)

    def _step(self, op: ir.Operation) -> Step:
        if op in self.calls:
            return self._call(op, self.calls[op])
        if isinstance(kind := op.opview, KernelOp):
            self.kernel = next(self.kernels)
            return Kernel(op, tuple(self._body(op, None, ())))
        if isinstance(kind, (UploadOp, EmptyOp, *COLLECTIVES)):
            layout, memory = layout_of(op.result), read_memory(op.attributes.get("memory"))
            resident = "resident" in op.attributes
            self.buffers[op.result] = Buffer(layout, memory, layout.bytes, resident)
        if isinstance(kind, COLLECTIVES):
            ends = self.buffers[kind.source], self.buffers[op.result]
            return Exchange(op, *ends, attribute_of(op, "fill"))
        return op

    def _call(self, op: ir.Operation, function: ir.Operation) -> LayerCall:
        if function not in self.layers:
            self.layers[function] = _Reader({}, self.kernels).read(function)
        layer, given = self.layers[function], tuple(map(self.buffers.__getitem__, op.operands))
        for result, value in zip(op.results, yielded_by(function), strict=True):
            if not (buffer := layer.buffers[value]).is_passed:
                raise OpError(op, "expects its layer to return each result in an argument's buffer")
            self.buffers[result] = given[layer.parameters.index(buffer)]
        return LayerCall(op, layer, given)

    def _body(
        self, group: ir.Operation, loop: int | None, trips: tuple[int, ...]
    ) -> Iterator[DeviceOp | TimeLoop]:
        yielded = yielded_by(group)
        for value, argument, after in zip(
            group.operands, body(group).arguments, yielded, strict=False
        ):
            self.buffers[argument] = self.replaces[inner_value(after)] = self.buffers[value]
        for op in ops_in(group)[:-1]:
            if isinstance(op.opview, ComputeOp):
                yield DeviceOp(op, *self._compute(op), self.kernel, loop, trips)
            else:
                own = attribute_of(op, "trips")
                yield TimeLoop(op, tuple(self._body(op, next(self.loops), (*trips, own))), own)
        self.buffers.update(zip(group.results, map(self.buffers.__getitem__, yielded), strict=True))

    def _compute(self, op: ir.Operation) -> tuple[Geometry, tuple[Buffer, ...]]:
        compute, (operands, into) = read_compute(op), operands_of(op)
        layouts = tuple(layout_of(value) for value in (*operands, op.result))
        geometry = geometry_of(compute, layouts, fold_of(op, len(compute.sizes)))
        old = self.replaces.get(op.result) if into is None else self.buffers[into]
        stated = op.attributes.get("memory")
        if stated is None and not (old and old.is_passed):
            raise OpError(op, "needs a memory, unless it writes into an argument of its layer")
        memory = _ANYWHERE if stated is None else read_memory(stated)
        size = geometry.result.tile_bytes if memory.in_lx else layouts[-1].bytes
        is_shared = old is not None and (old.memory, old.size) == (memory, size)
        self.buffers[op.result] = old if old and is_shared else Buffer(layouts[-1], memory, size)
        return geometry, tuple(self.buffers[value] for value in (*operands, op.result))
