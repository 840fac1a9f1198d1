"""Building a `scratchpad` module by hand, with every layout, fold and address given."""

from contextlib import contextmanager
from itertools import groupby

import numpy as np
from torch_mlir import ir

from ktir.dialect.attributes import (
    Placement,
    fold_attribute,
    host_type,
    layout_type,
    memory_attribute,
    tensor_info,
)
from ktir.dialect.bindings import body, create, to_attribute
from ktir.dialect.compute import build_compute
from ktir.dialect.context import mlir_context
from ktir.dialect.module import set_stage
from ktir.dialect.ops import KernelOp, TimeLoopOp
from ktir.dialect.regions import enclose
from ktir.machine.fold import Fold
from ktir.machine.formats import DL16


class Plan:
    """Appends to `main`. A buffer that is given no address gets fresh LPDDR5."""

    def __init__(self):
        self.module = ir.Module.parse("func.func @main() { return }")
        set_stage(self.module.operation, "scratchpad")
        self.main = self.module.body.operations[0].operation
        self.end = body(self.main).operations[0]
        self.free = 0
        self.ops = []
        """Each device op, between the number of its kernel and its trips."""

    def upload(self, layout, address=None, dtype=None, **attributes):
        """A new input of `main`, on the device."""
        type = host_type(layout.shape, np.dtype(dtype or layout.format.storage))
        host = body(self.main).add_argument(type, ir.Location.unknown())
        attributes["memory"] = self._memory(layout, address)
        with ir.InsertionPoint(self.end):
            return create("ktir.upload", [host], [layout_type(layout)], attributes).result

    def compute(
        self, compute, operands, layout, fold=None, *, address=None, lx=None, into=None, kernel=0
    ):
        """Adjacent ops whose folds have as many trips share a time loop."""
        with ir.InsertionPoint(self.end):
            result = build_compute(compute, operands, layout_type(layout), into)
        if into is not None:
            memory = into.owner.attributes["memory"]
        else:
            memory = (
                self._memory(layout, address)
                if lx is None
                else memory_attribute(Placement("lx", lx))
            )
        op, fold = result.owner.operation, fold or Fold()
        op.attributes["memory"] = memory
        op.attributes["fold"] = fold_attribute(fold, len(compute.sizes))
        self.ops.append((kernel, op, fold.trips))
        return result

    def finish(self, *results):
        """Download and return these, and give the verified module."""
        with ir.InsertionPoint(self.end):
            hosts = []
            for result in results:
                shape, format, _ = tensor_info(result.type)
                type = host_type(shape, np.dtype(np.float32) if format is DL16 else format.storage)
                hosts.append(create("ktir.download", [result], [type]).result)
            create("func.return", hosts)
        self.end.erase()
        for _, run in groupby(self.ops, lambda each: each[0]):
            ops = []
            for trips, tiled in groupby(run, lambda each: each[2]):
                own = [op for _, op, _ in tiled]
                ops += own if trips == 1 else [enclose(own, TimeLoopOp, {"trips": trips})]
            for op in ops[:-1]:  # past any upload that came between them
                op.move_before(ops[-1])
            enclose(ops, KernelOp)
        inputs = [argument.type for argument in body(self.main).arguments]
        signature = ir.FunctionType.get(inputs, [host.type for host in hosts])
        self.main.attributes["function_type"] = to_attribute(signature)
        self.module.operation.verify()
        return self.module.operation

    def _memory(self, layout, address):
        if address is None:
            address, self.free = self.free, self.free + layout.bytes
        return memory_attribute(Placement("ddr", address))


@contextmanager
def planning():
    with mlir_context():
        yield Plan()
