"""Reading a planned `main` as plain values, for everything that follows planning."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from math import prod
from typing import NamedTuple

from torch_mlir import ir

from ktir.compute import is_product
from ktir.dialect.attributes import Placement, read_fold, read_memory, tensor_info
from ktir.dialect.bindings import attribute_of, body, ops_in
from ktir.dialect.compute import operands_of, read_compute
from ktir.dialect.module import main_of
from ktir.dialect.ops import COLLECTIVES, ComputeOp, EmptyOp, KernelOp, UploadOp
from ktir.dialect.regions import inner_value, yielded_by
from ktir.errors import Error
from ktir.layout import Layout
from ktir.machine.fold import Fold
from ktir.machine.formats import F32
from ktir.machine.geometry import Geometry, geometry_of


@dataclass(frozen=True, eq=False)
class Buffer:
    """Where a device value lives. In LX, `size` is that of one core's tile."""

    layout: Layout
    memory: Placement
    size: int
    resident: bool = False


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
    """Those of every time loop around it, outermost first."""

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
        """In order, those inside loops included."""
        return tuple(op for x in self.body for op in (x.ops if isinstance(x, Group) else [x]))


class Kernel(Group):
    """The ops of one bundle. LX survives from each to the next."""


@dataclass(frozen=True, eq=False)
class TimeLoop(Group):
    trips: int


class Schedule(NamedTuple):
    """`main` in order: its kernels, and every other op as it stands, the return included.

    A value that is written `into` another, or carried in its place, shares that one's `Buffer`.
    """

    main: ir.Operation
    steps: list[Kernel | ir.Operation]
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


def layout_of(value: ir.Value) -> Layout:
    layout = tensor_info(value.type).layout
    if layout is None:
        raise Error(f"expects a layout on {value.type}")
    return layout


def fold_of(op: ir.Operation, loops: int) -> Fold:
    attribute = op.attributes.get("fold")
    return Fold() if attribute is None else read_fold(attribute, loops)


def read_schedule(module: ir.Operation) -> Schedule:
    """The module must be a verified one at the `scratchpad` stage."""
    main, reader = main_of(module), _Reader()
    return Schedule(main, [reader.step(op) for op in ops_in(main)], reader.buffers)


class _Reader:
    def __init__(self) -> None:
        self.buffers: dict[ir.Value, Buffer] = {}
        self.replaces: dict[ir.Value, Buffer] = {}
        """For each value that a time loop passes on, the buffer that it is carried in."""
        self.kernel, self.loops = -1, count()

    def step(self, op: ir.Operation) -> Kernel | ir.Operation:
        if isinstance(op.opview, KernelOp):
            self.kernel += 1
            return Kernel(op, tuple(self._body(op, None, ())))
        if isinstance(op.opview, (UploadOp, EmptyOp, *COLLECTIVES)):
            layout, memory = layout_of(op.result), read_memory(op.attributes.get("memory"))
            resident = "resident" in op.attributes
            self.buffers[op.result] = Buffer(layout, memory, layout.bytes, resident)
        return op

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
        memory = read_memory(op.attributes.get("memory"))
        size = geometry.result.tile_bytes if memory.in_lx else layouts[-1].bytes
        old = self.replaces.get(op.result) if into is None else self.buffers[into]
        is_shared = old is not None and (old.memory, old.size) == (memory, size)
        self.buffers[op.result] = old if old and is_shared else Buffer(layouts[-1], memory, size)
        return geometry, tuple(self.buffers[value] for value in (*operands, op.result))
