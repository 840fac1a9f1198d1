"""Reading a planned `main` as plain values, for everything that follows planning."""

from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple

from torch_mlir import ir

from ktir.dialect.attributes import read_fold, tensor_info
from ktir.dialect.bindings import attribute_of, children, from_attribute, to_attribute
from ktir.dialect.compute import read_compute
from ktir.dialect.module import main_of
from ktir.errors import Error
from ktir.fold import Fold
from ktir.geometry import Geometry, geometry_of
from ktir.layout import Layout


class Memory(NamedTuple):
    space: str
    address: int

    @property
    def in_lx(self) -> bool:
        return self.space == "lx"


@dataclass(frozen=True, eq=False)
class Buffer:
    """Where a device value lives. In LX, `size` is that of one core's tile."""

    layout: Layout
    memory: Memory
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

    @property
    def in_lx(self) -> tuple[bool, ...]:
        return tuple(buffer.memory.in_lx for buffer in self.buffers)


@dataclass(frozen=True)
class Kernel:
    """The ops of one bundle. LX survives from each to the next."""

    ops: tuple[DeviceOp, ...]

    def blocks(self) -> list[tuple[int, list[DeviceOp]]]:
        """(trips, ops) for each time loop, and for each run of ops outside any."""
        runs = (list(ops) for _, ops in groupby(self.ops, lambda op: op.loop))
        return [(ops[0].geometry.fold.trips, ops) for ops in runs]


class Schedule(NamedTuple):
    """`main` in order: its kernels, and every other op as it stands, the return included.

    A value written `into` another shares that one's `Buffer`.
    """

    main: ir.Operation
    steps: list[Kernel | ir.Operation]
    buffers: dict[ir.Value, Buffer]

    @property
    def device_ops(self) -> list[DeviceOp]:
        return [op for step in self.steps if isinstance(step, Kernel) for op in step.ops]


def layout_of(value: ir.Value) -> Layout:
    layout = tensor_info(value.type).layout
    if layout is None:
        raise Error(f"expects a layout on {value.type}")
    return layout


def fold_of(op: ir.Operation, loops: int) -> Fold:
    attribute = op.attributes.get("fold")
    return Fold() if attribute is None else read_fold(attribute, loops)


@cache
def memory_attribute(memory: Memory) -> ir.Attribute:
    return to_attribute(memory._asdict())


@cache
def read_memory(attribute: ir.Attribute | None) -> Memory:
    fields = None if attribute is None else from_attribute(attribute)
    match fields:
        case {"space": "ddr" | "lx" as space, "address": int(address)} if address >= 0:
            return Memory(space, address)
    raise Error('expects memory = {space = "ddr" or "lx", address = bytes}')


def read_schedule(module: ir.Operation) -> Schedule:
    """The module must be a verified one at the `scratchpad` stage."""
    main = main_of(module)
    buffers: dict[ir.Value, Buffer] = {}
    flat: list[DeviceOp | ir.Operation] = []
    for op in children(main):
        name = op.name
        if name in ("ktir.upload", "ktir.empty"):
            layout, memory = layout_of(op.result), read_memory(op.attributes.get("memory"))
            buffers[op.result] = Buffer(layout, memory, layout.bytes, "resident" in op.attributes)
        flat.append(_read_device_op(op, buffers) if name == "ktir.compute" else op)
    steps: list[Kernel | ir.Operation] = []
    for _, group in groupby(flat, lambda op: op.kernel if isinstance(op, DeviceOp) else None):
        run: list[Any] = list(group)
        steps += [Kernel(tuple(run))] if isinstance(run[0], DeviceOp) else run
    return Schedule(main, steps, buffers)


def _read_device_op(op: ir.Operation, buffers: dict[ir.Value, Buffer]) -> DeviceOp:
    compute, layout = read_compute(op), layout_of(op.result)
    operands = [buffers[value] for value in op.operands]
    into = operands.pop() if len(operands) == len(compute.accesses) else None
    layouts = (*(buffer.layout for buffer in operands), layout)
    geometry = geometry_of(compute, layouts, fold_of(op, len(compute.sizes)))
    memory = read_memory(op.attributes.get("memory"))
    size = geometry.result.tile_bytes if memory.in_lx else layout.bytes
    result = into if into and into.memory == memory else Buffer(layout, memory, size)
    buffers[op.result] = result
    kernel, loop = attribute_of(op, "kernel"), attribute_of(op, "loop")
    return DeviceOp(op, geometry, (*operands, result), kernel, loop)
