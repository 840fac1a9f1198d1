"""Writes a few device ops as one bundle, and runs or times it on a runtime."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from tempfile import mkdtemp
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from ktir.cost import op_cost
from ktir.dialect.attributes import HostInfo
from ktir.dialect.context import mlir_context
from ktir.errors import Error
from ktir.layout import Layout
from ktir.machine.formats import Array
from ktir.machine.geometry import Geometry
from ktir.superdsc.driver.runtime import Runtime
from ktir.superdsc.emit.bundle import Bundle, Call, Loop
from ktir.superdsc.emit.describe import describe
from ktir.superdsc.emit.manifest import dci_of
from ktir.superdsc.emit.model import Sdsc
from ktir.superdsc.interpreter.fields import Field
from ktir.superdsc.interpreter.transfer import Buffer, Transfer
from ktir.target import STICK_BYTES, Target

REFUSALS = (Error, RuntimeError)
"""What a runtime raises for a bundle that it does not take. The probe goes on past these."""

_FLOAT32 = np.dtype(np.float32)
_ROUNDS, _LAUNCHES = 5, 20
_REPEATS = 2, 10


@dataclass(frozen=True, eq=False)
class Tensor:
    """An operand of a probe. Unless it has an address in LX, it is uploaded with its `values`."""

    layout: Layout
    values: Array | float = 0.0
    lx: int | None = None
    seen_as: Layout | None = None
    """Another layout of the same bytes, by which the host reaches lanes that `layout` leaves."""


class Op(NamedTuple):
    sdsc: Sdsc
    tensors: Sequence[Tensor]
    """The op's tensors, in the order of the operands in its SuperDSC file."""
    trips: int = 1

    @staticmethod
    def of(geometry: Geometry, tensors: Sequence[Tensor]) -> "Op":
        """`tensors` are the inputs, then any index, and then the result."""
        sdsc = describe(geometry, tuple(each.lx is not None for each in tensors))
        if geometry.index is not None:
            tensors = [tensors[-2], *tensors[:-2], tensors[-1]]
        return Op(sdsc, tensors, geometry.fold.trips)


class Bench:
    """A runtime, with a folder for the bundles that it is given."""

    def __init__(self, runtime: Runtime[Any, Any], folder: Path, model: Target | None) -> None:
        """With a `model`, times are modelled for that target, as the interpreter needs."""
        self.runtime, self.folder, self.model = runtime, folder, model

    def run(self, *ops: Op, read: Sequence[Tensor] = (), rolled: bool = False) -> Array:
        """Gives the values of the tensors in `read` end to end, or else of the last result."""
        kernel, tensors = self._compile(ops, rolled)
        allocations = self._upload(tensors)
        self.runtime.launch(kernel, allocations)
        results = []
        for tensor in read or ops[-1].tensors[-1:]:
            data = self.runtime.download(allocations[tensors.index(tensor)])
            values = _transfer(tensor, False).unpack(data, _FLOAT32, ..., refuses_poison=False)
            results.append(values.ravel())
        return np.concatenate(results)

    def time_us(self, geometry: Geometry) -> float:
        """Gives the time of one op on operands in LPDDR5.

        The host's clock also counts the launch and the wait for it. Those are the same for a bundle
        that repeats the op twice and one that repeats it ten times, so they cancel.
        """
        op = Op.of(geometry, [Tensor(layout) for layout in geometry.layouts])
        few, many = (self._compile([op._replace(trips=n)])[0] for n in _REPEATS)
        if self.model:
            in_lx = (False,) * len(op.tensors)
            return op_cost(geometry, in_lx, self.model.calibration).time_us
        allocations = self._upload(op.tensors)
        longer, shorter = (self._wall_us(kernel, allocations, 1) for kernel in (many, few))
        return (longer - shorter) / (_REPEATS[1] - _REPEATS[0])

    def gap_us(self, geometry: Geometry) -> float:
        """Gives what a further launch of a short op takes, beyond the op's own time."""
        if self.model:
            return self.model.launch_gap_ns / 1000
        kernel, tensors = self._compile([Op.of(geometry, [*map(Tensor, geometry.layouts)])])
        allocations = self._upload(tensors)
        longer, shorter = (self._wall_us(kernel, allocations, n) for n in (1 + _LAUNCHES, 1))
        return max((longer - shorter) / _LAUNCHES - self.time_us(geometry), 0)

    def _wall_us(self, kernel: object, allocations: Sequence[object], launches: int) -> float:
        """A download waits for the launches before it. The first round only warms up."""
        stick, times = self.runtime.allocate(STICK_BYTES), []
        for _ in range(1 + _ROUNDS):
            start = perf_counter()
            for _ in range(launches):
                self.runtime.launch(kernel, allocations)
            self.runtime.download(stick)
            times.append(perf_counter() - start)
        return median(times[1:]) * 1e6

    def _compile(self, ops: Sequence[Op], rolled: bool = False) -> tuple[object, list[Tensor]]:
        tensors = [*dict.fromkeys(x for op in ops for x in op.tensors if x.lx is None)]
        body: list[Call | Loop] = []
        for op in ops:
            call = Call(
                op.sdsc, tuple(tensors.index(x) if x.lx is None else x.lx for x in op.tensors)
            )
            body.append(call if op.trips == 1 else Loop(op.trips, (call,)))
        folder = Path(mkdtemp(prefix=f"{ops[-1].sdsc.opfunc}-", dir=self.folder), "bundle")
        with mlir_context():
            Bundle(len(tensors), tuple(body)).write(folder, "classic")
        return self.runtime.compile(folder, rolled), tensors

    def _upload(self, tensors: Sequence[Tensor]) -> list[object]:
        allocations = [self.runtime.allocate(each.layout.bytes) for each in tensors]
        for tensor, allocation in zip(tensors, allocations, strict=True):
            transfer = _transfer(tensor, True)
            values = np.broadcast_to(np.asarray(tensor.values, _FLOAT32), transfer.shape)
            self.runtime.upload(allocation, transfer.pack(values, fill=0))
        return allocations


def _transfer(tensor: Tensor, to_device: bool) -> Transfer:
    """Gives the copy that a manifest would state for this tensor."""
    layout = tensor.seen_as or tensor.layout
    dci = json.loads(json.dumps(dci_of(HostInfo(layout.shape, _FLOAT32), layout, to_device)))
    step = Field({"dci": dci}, Path("probe"))
    return Transfer.read(step, Buffer(layout.bytes), layout.shape, to_device)
