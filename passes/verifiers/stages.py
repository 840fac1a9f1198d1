"""What must hold at each stage. These checks read the IR alone, whatever made it."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch_mlir import ir

from ktir.compute import Compute
from ktir.dialect import ops
from ktir.dialect.attributes import read_memory, tensor_info
from ktir.dialect.bindings import attribute_of, body, ops_in
from ktir.dialect.compute import operands_of, read_compute
from ktir.dialect.interface import arguments_of
from ktir.dialect.layers import calls_of, device_functions
from ktir.dialect.module import STAGES, main_of, options_of, stage_of, target_of
from ktir.dialect.regions import block_of, buffer_history, inner_value, tiles, yielded_by
from ktir.dialect.schedule import fold_of, layout_of, read_schedule
from ktir.errors import Error
from ktir.layout import Layout
from ktir.machine import stick_checks
from ktir.machine.fold import Fold
from ktir.machine.geometry import Geometry, Walk, geometry_of
from ktir.opfuncs import Kind
from ktir.passes.verifiers.backend import verify_back_end
from ktir.passes.verifiers.memory import refusal, verify_memory
from ktir.support.memo import memoized
from ktir.target import Target


def _names(*kinds: type[ir.OpView]) -> set[str]:
    return {kind.OPERATION_NAME for kind in kinds}


_HOST_OPS = {"func.call", "func.return", "torch.vtensor.literal"} | _names(ops.AssignOp)
_BUFFER_OPS = _names(ops.ComputeOp, ops.EmptyOp, ops.UploadOp, *ops.COLLECTIVES)
_UNFOLDED = _HOST_OPS | _BUFFER_OPS | _names(ops.DownloadOp, ops.WriteBackOp, ops.TimeLoopOp)
_LAUNCHING = _names(ops.BufferOp, ops.LaunchOp, ops.CopyInOp, ops.CopyOutOp, ops.CopyBackOp)
_LAUNCHING |= _names(ops.ExchangeOp)
_IN_MAIN = {
    "graph": _UNFOLDED | _names(ops.AttentionOp),
    "sticks": _UNFOLDED,
    "spmd": _UNFOLDED | _names(ops.KernelOp),
    "scratchpad": _UNFOLDED | _names(ops.KernelOp),
    "loops": _HOST_OPS | _LAUNCHING | {"scf.for", "affine.apply", "arith.constant"},
}


def verify_stage(module: ir.Operation) -> None:
    stage, target = stage_of(module), target_of(module)
    cards = options_of(module).cards
    if stage == "torch":
        return
    calls, overwrites = calls_of(module), dict[ir.Operation, list[int]]()
    for function in device_functions(module):
        is_layer, name = function != main_of(module), attribute_of(function, "sym_name")
        if is_layer and (function not in calls.values() or len(function.regions[0].blocks) != 1):
            raise refusal(function, "is a layer, so it needs one block, and a call from @main")
        allowed = _IN_MAIN[stage] - _not_in_layers(stage) if is_layer else _IN_MAIN[stage]
        checker = _Checker(stage, target, function if is_layer else None)
        checker.overwrites = {call: overwrites.get(layer, []) for call, layer in calls.items()}
        for op in ops_in(function):
            if op.name not in allowed:
                raise refusal(op, f"does not belong in @{name} at stage {stage}")
            if isinstance(op.opview, (ops.ExchangeOp, *ops.COLLECTIVES)):
                _check_cards(op, cards)
            if stage != "loops":
                checker.visit(op)
        arguments = enumerate(body(function).arguments)
        overwrites[function] = [n for n, value in arguments if value in checker.overwritten]
    arguments_of(module)
    if stage == "scratchpad":
        verify_memory(schedule := read_schedule(module), target)
        verify_back_end(schedule)


def _not_in_layers(stage: str) -> set[str]:
    """Returns the ops that a layer may not hold at a stage.

    A layer never waits for the host. Once it has addresses, its caller does its copies too.
    """
    barred = {"func.call"} | _names(ops.DownloadOp, ops.AssignOp)
    copies = _names(ops.UploadOp, ops.WriteBackOp, ops.CopyInOp, ops.CopyOutOp, ops.CopyBackOp)
    return barred | copies | {"torch.vtensor.literal"} if stage in STAGES[-2:] else barred


@contextmanager
def _blaming(op: ir.Operation) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise refusal(op, str(error)) from None


class _Checker:
    """Checks each op of a function against the ones before it."""

    def __init__(self, stage: str, target: Target, layer: ir.Operation | None) -> None:
        self.stage, self.target, self.in_layer = stage, target, layer is not None
        self.overwrites: dict[ir.Operation, list[int]] = {}
        """For each call of a layer, the operands that the layer updates in place."""
        self.is_folded = stage in ("spmd", "scratchpad")
        self.device: set[ir.Value] = set(body(layer).arguments if layer else ())
        self.overwritten: set[ir.Value] = set()
        """From `spmd` on, destinations and carried values are updated in place."""
        self.replaces: dict[ir.Value, ir.Value] = {}
        self.trips = 1
        self.tiles: dict[ir.Value, Walk] = {}
        """How the ops of the open tiling loop, which has `trips` trips, write each tensor."""

    def visit(self, op: ir.Operation) -> None:
        with _blaming(op):
            self._check(op)
        if isinstance(op.opview, ops.KernelOp | ops.TimeLoopOp):
            self._visit_body(op)

    def _check(self, op: ir.Operation) -> None:
        name, stage = op.name, self.stage
        passes = op in self.overwrites or (self.in_layer and name == "func.return")
        for operand in op.operands:
            if isinstance(operand.type, ir.RankedTensorType):
                self._check_read(operand, name in _HOST_OPS and not passes)
            elif passes and (name == "func.return" or stage == "scratchpad"):
                raise Error(f"cannot pass a host tensor to or from a layer at stage {stage}")
        if op in self.overwrites:
            self.device.update(op.results)
            for value in (op.operands[position] for position in self.overwrites[op]):
                if list(op.operands).count(value) > 1:
                    raise Error("passes a tensor twice to a layer that overwrites it")
                self.overwritten.add(value)
        if isinstance(op.opview, ops.AttentionOp):
            self.device.update(op.results)
        if name in _BUFFER_OPS:
            self.device.add(op.result)
            layout = tensor_info(op.result.type).layout
            if (layout is None) != (stage == "graph"):
                raise Error(f"must {'not ' * (stage == 'graph')}have a layout at stage {stage}")
            if stage == "scratchpad" and not (self.in_layer and name == "ktir.compute"):
                read_memory(op.attributes.get("memory"))
            if isinstance(op.opview, (ops.UploadOp, *ops.COLLECTIVES)) and layout:
                _check_fill(layout, attribute_of(op, "fill"))
        if (
            isinstance(op.opview, ops.ComputeOp)
            and "source" in op.attributes
            and not self.is_folded
        ):
            raise Error(f"cannot shuffle at stage {stage}, where no core holds anything yet")
        if isinstance(op.opview, ops.ComputeOp) and stage != "graph":
            self._check_compute(op)
        if isinstance(op.opview, ops.TimeLoopOp) and self.is_folded:
            self._check_loop(op)
        is_device_work = isinstance(op.opview, ops.ComputeOp | ops.TimeLoopOp)
        if stage == "scratchpad" and is_device_work and op.parent.name == "func.func":
            raise Error("needs a kernel at stage scratchpad")

    def _visit_body(self, group: ir.Operation) -> None:
        *inside, end = ops_in(group)
        self.device.update((*body(group).arguments, *group.results))
        if isinstance(group.opview, ops.TimeLoopOp) and tiles(group):
            self.trips = attribute_of(group, "trips")
        for op in inside:
            self.visit(op)
        with _blaming(end):
            self._check(end)
        self.trips, self.tiles = 1, {}

    def _check_read(self, value: ir.Value, on_host: bool = False) -> None:
        if value not in self.device or on_host:
            raise Error("passes a device tensor to or from the host without a copy")
        if value in self.overwritten:
            raise Error("reads a tensor that an earlier op has overwritten in place")

    def _overwrite(self, value: ir.Value, op: ir.Operation) -> None:
        whole = op.parent if self.trips > 1 else op  # each trip that tiles it writes another part
        is_repeated = isinstance(whole.parent.opview, ops.TimeLoopOp)
        if is_repeated and block_of(value) not in (whole.block, op.block):
            raise Error("overwrites a tensor that the next trip of its loop needs")
        self.overwritten.add(value)

    def _check_loop(self, loop: ir.Operation) -> None:
        if self.trips > 1 or (tiles(loop) and loop.operands):
            raise Error("cannot both tile its ops and carry values or hold another loop")
        for initial, argument, yielded in zip(
            loop.operands, body(loop).arguments, yielded_by(loop), strict=False
        ):
            self._check_read(initial)
            self._overwrite(initial, loop)
            if (oldest := buffer_history(yielded)[-1]) == argument:
                continue
            after = inner_value(yielded)
            is_fresh = oldest == after and isinstance(after, ir.OpResult)
            if not is_fresh or block_of(yielded) != body(loop) or after in self.replaces:
                raise Error("must carry values that its own ops make, each in a buffer of its own")
            self.replaces[after] = argument

    def _check_compute(self, op: ir.Operation) -> None:
        compute, (operands, into) = read_compute(op), operands_of(op)
        layouts = tuple(layout_of(value) for value in (*operands, op.result))
        geometry = _legal_geometry(compute, layouts, fold_of(op, len(compute.sizes)))
        if not self.is_folded:
            return
        if into is not None:
            if into in operands:
                raise Error("reads the tensor that it overwrites")
            self._overwrite(into, op)
        elif (old := self.replaces.get(op.result)) is not None:
            reads = (
                a for value, a in zip(operands, compute.accesses, strict=False) if value == old
            )
            if any(compute.opfunc.kind is not Kind.POINTWISE or a != compute.result for a in reads):
                raise Error("reads the carried tensor that it overwrites, other than in place")
            self.overwritten.add(old)
        if "fold" not in op.attributes:
            raise Error(f"needs a fold at stage {self.stage}")
        _check_fold(geometry, self.target)
        if geometry.fold.trips != self.trips:
            raise Error(f"has {geometry.fold.trips} trips, but its loop has {self.trips}")
        if self.trips > 1:
            for value, walk in zip(operands, geometry.walks, strict=False):
                if value in self.tiles and not _same_trips(self.tiles[value], walk):
                    raise Error("reads, in a time loop, what another trip of that loop writes")
            self.tiles[op.result] = geometry.result


def _check_cards(op: ir.Operation, cards: int) -> None:
    gathers = isinstance(op.opview, ops.AllGatherOp)
    stated = tensor_info(op.result.type).shape[0] if gathers else attribute_of(op, "cards", cards)
    if cards == 1 or stated != cards:
        wanted = stated if stated > 1 else "several"
        raise refusal(op, f"needs {wanted} cards, but the module's options state {cards}")


def _check_fill(layout: Layout, fill: float | None) -> None:
    if any(value != fill for _, value in layout.padding):
        raise Error("claims a value for its padding, but does not fill it with that")


def _same_trips(writer: Walk, reader: Walk) -> bool:
    made, read = writer.ownership, reader.ownership
    return made is not None and read is not None and made.time == read.time


@memoized
def _legal_geometry(compute: Compute, layouts: tuple[Layout, ...], fold: Fold) -> Geometry:
    stick_checks.check_alignment(compute.accesses, layouts)
    geometry = geometry_of(compute, layouts, fold)
    stick_checks.check_sticks(geometry)
    stick_checks.check_extents(geometry)
    return geometry


@memoized
def _check_fold(geometry: Geometry, target: Target) -> None:
    stick_checks.check_fold(geometry, target)
    for walk in geometry.walks:
        stick_checks.check_span(walk, target)
