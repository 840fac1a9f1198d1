"""What must hold at each stage. These checks share nothing with the searches that meet them."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

from torch_mlir import ir

from ktir import rules
from ktir.compute import Compute
from ktir.dialect.attributes import tensor_info
from ktir.dialect.bindings import attribute_of, children
from ktir.dialect.compute import read_compute
from ktir.dialect.interface import arguments_of
from ktir.dialect.module import main_of, options_of, stage_of, target_of
from ktir.dialect.schedule import fold_of, layout_of, read_memory, read_schedule
from ktir.errors import Error
from ktir.fold import Fold
from ktir.geometry import Geometry, Walk, geometry_of
from ktir.layout import Layout
from ktir.passes.verify_memory import refusal, verify_memory
from ktir.target import Target

_HOST_OPS = {"func.call", "func.return", "torch.vtensor.literal", "ktir.assign"}
_BUFFER_OPS = {"ktir.compute", "ktir.empty", "ktir.upload"}
_PLANNING_OPS = _HOST_OPS | _BUFFER_OPS | {"ktir.download", "ktir.write_back"}
_LAUNCHING_OPS = _HOST_OPS | {"ktir.buffer", "ktir.launch", "scf.for", "affine.apply"}
_LAUNCHING_OPS |= {"ktir.copy_in", "ktir.copy_out", "ktir.copy_back", "arith.constant"}


def verify_stage(module: ir.Operation) -> None:
    stage, target = stage_of(module), target_of(module)
    options_of(module)
    if stage == "torch":
        return
    checker = _Checker(stage, target)
    for op in children(main_of(module)):
        with _blaming(op):
            checker.visit(op)
    arguments_of(module)
    if stage == "scratchpad":
        verify_memory(read_schedule(module), target)


@contextmanager
def _blaming(op: ir.Operation) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise refusal(op, str(error)) from None


class _Checker:
    """Checks each op of `main` against the ones before it."""

    def __init__(self, stage: str, target: Target) -> None:
        self.stage, self.target = stage, target
        self.device: set[ir.Value] = set()
        self.overwritten: set[ir.Value] = set()
        self.runs = {"loop": _Runs(), "kernel": _Runs()}
        self.trips = 1
        self.tiles: dict[ir.Value, Walk] = {}
        """How the open time loop writes each tensor that it makes."""

    def visit(self, op: ir.Operation) -> None:
        name, stage = op.name, self.stage
        if name not in (_LAUNCHING_OPS if stage == "loops" else _PLANNING_OPS):
            raise Error(f"does not belong in @main at stage {stage}")
        if stage == "loops":
            return
        operands = list(op.operands)
        for operand in operands:
            if isinstance(operand.type, ir.RankedTensorType):
                self._check_read(name, operand)
        if name in _BUFFER_OPS:
            self.device.add(op.result)
            layout = tensor_info(op.result.type).layout
            if (layout is None) != (stage == "graph"):
                raise Error(f"must {'not ' * (stage == 'graph')}have a layout at stage {stage}")
            if stage == "scratchpad":
                read_memory(op.attributes.get("memory"))
            if name == "ktir.upload" and layout:
                _check_fill(layout, attribute_of(op, "fill"))
        if name == "ktir.compute" and stage != "graph":
            self._check_compute(op, operands)
        else:
            for runs in self.runs.values():
                runs.enter(None, "")

    def _check_read(self, name: str, value: ir.Value) -> None:
        if value not in self.device or name in _HOST_OPS:
            raise Error("passes a device tensor to or from the host without a copy")
        if value in self.overwritten:
            raise Error("reads a tensor that an earlier op has overwritten in place")

    def _check_compute(self, op: ir.Operation, operands: list[ir.Value]) -> None:
        compute = read_compute(op)
        into = operands.pop() if len(operands) == len(compute.accesses) else None
        if into is not None:
            if into in operands:
                raise Error("reads the tensor that it overwrites")
            self.overwritten.add(into)
        layouts = tuple(layout_of(value) for value in (*operands, op.result))
        geometry = _legal_geometry(compute, layouts, fold_of(op, len(compute.sizes)))
        if self.stage == "sticks":
            return
        if "fold" not in op.attributes:
            raise Error(f"needs a fold at stage {self.stage}")
        _check_fold(geometry, self.target)
        loop, kernel = attribute_of(op, "loop"), attribute_of(op, "kernel")
        opens_loop = self.runs["loop"].enter(loop, "loop")
        if self.stage == "scratchpad":
            if kernel is None:
                raise Error("needs a kernel at stage scratchpad")
            if self.runs["kernel"].enter(kernel, "kernel") and not opens_loop:
                raise Error(f"starts a kernel inside loop {loop}")
        if opens_loop:
            self.tiles, self.trips = {}, 1 if loop is None else geometry.fold.trips
        if geometry.fold.trips != self.trips:
            raise Error(f"has {geometry.fold.trips} trips, but its loop has {self.trips}")
        if self.trips > 1:
            for value, walk in zip(operands, geometry.walks, strict=False):
                if value in self.tiles and not _same_trips(self.tiles[value], walk):
                    raise Error("reads, in a time loop, what another trip of that loop writes")
            self.tiles[op.result] = geometry.result


class _Runs:
    """Numbers that must each label one unbroken run of ops."""

    def __init__(self) -> None:
        self.current: object = None
        self.seen: set[int] = set()

    def enter(self, number: object, what: str) -> bool:
        """Whether this op starts a run. One with no number is a run by itself."""
        starts = number is None or number != self.current
        if starts and number is not None:
            if type(number) is not int or number in self.seen:
                raise Error(f"has {what} = {number}, which must number one run of adjacent ops")
            self.seen.add(number)
        self.current = number
        return starts


def _check_fill(layout: Layout, fill: float | None) -> None:
    if any(value != fill for _, value in layout.padding):
        raise Error("claims a value for its padding, but does not fill it with that")


def _same_trips(writer: Walk, reader: Walk) -> bool:
    made, read = writer.ownership, reader.ownership
    return made is not None and read is not None and made.time == read.time


@lru_cache(maxsize=1 << 14)
def _legal_geometry(compute: Compute, layouts: tuple[Layout, ...], fold: Fold) -> Geometry:
    rules.check_alignment(compute.accesses, layouts)
    geometry = geometry_of(compute, layouts, fold)
    rules.check_sticks(geometry)
    rules.check_extents(geometry)
    return geometry


@lru_cache(maxsize=1 << 14)
def _check_fold(geometry: Geometry, target: Target) -> None:
    rules.check_fold(geometry, target)
    for walk in geometry.walks:
        rules.check_span(walk, target)
