"""What the host does to run a finished plan. The loop nest and the manifest both spell this out."""

from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from torch_mlir import ir

from ktir.dialect.bindings import LAYER, OpError, attribute_of
from ktir.dialect.ops import DownloadOp, EmptyOp, UploadOp, WriteBackOp
from ktir.dialect.schedule import Buffer, Exchange, Kernel, LayerCall, Schedule
from ktir.machine.dci import Nest, copy_nests


class Copy(NamedTuple):
    """A host tensor and a buffer in LPDDR5, and the op of the plan that copies between them."""

    op: ir.Operation
    host: ir.Value
    buffer: Buffer

    @property
    def nests(self) -> tuple[Nest, ...]:
        return copy_nests(self.buffer.layout)


class CopyIn(NamedTuple):
    copy: Copy
    fill: float | None
    limit: int | None


class CopyOut(NamedTuple):
    copy: Copy


class CopyBack(NamedTuple):
    """A copy of written state to the host. With `dim`, only its `rows` or `range` have changed."""

    copy: Copy
    dim: int | None
    rows: ir.Value | None
    range: tuple[int, int] | None


HostStep: TypeAlias = CopyIn | CopyOut | CopyBack | Exchange | Kernel | LayerCall | ir.Operation
"""An op that stands as it is has no device operand: a literal, a call or the return."""


def host_program(schedule: Schedule) -> Iterator[HostStep]:
    buffers = schedule.buffers
    for step in schedule.steps:
        match op := step.opview if isinstance(step, ir.Operation) else step:
            case Kernel() | Exchange() | LayerCall():
                yield op
            case UploadOp():
                copy = Copy(op.operation, op.host, buffers[op.output])
                yield CopyIn(copy, attribute_of(op, "fill"), attribute_of(op, "limit"))
            case DownloadOp():
                yield CopyOut(Copy(op.operation, op.host, buffers[op.source]))
            case WriteBackOp():
                copy = Copy(op.operation, op.host, buffers[op.source])
                yield CopyBack(copy, attribute_of(op, "dim"), op.rows, attribute_of(op, "range"))
            case EmptyOp():
                pass
            case _ if attribute_of(schedule.function, "ktir.kind") == LAYER:
                yield op.operation
            case _ if any(value in buffers for value in op.operands):
                raise OpError(op, "uses a device tensor on the host; download it first")
            case _:
                yield op.operation
