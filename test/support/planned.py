"""Building a `scratchpad` module by hand, with every layout, fold and address given."""

from contextlib import contextmanager

import numpy as np
from torch_mlir import ir

from ktir.dialect.attributes import fold_attribute, host_type, layout_type, tensor_info
from ktir.dialect.bindings import body, create, to_attribute
from ktir.dialect.compute import build_compute
from ktir.dialect.context import mlir_context
from ktir.dialect.module import set_stage
from ktir.fold import Fold
from ktir.formats import DL16


class Plan:
    """Appends to `main`. A buffer that is given no address gets fresh LPDDR5."""

    def __init__(self):
        self.module = ir.Module.parse("func.func @main() { return }")
        set_stage(self.module.operation, "scratchpad")
        self.main = self.module.body.operations[0].operation
        self.end = body(self.main).operations[0]
        self.free = 0

    def upload(self, layout, address=None, dtype=None, **attributes):
        """A new input of `main`, on the device."""
        type = host_type(layout.shape, np.dtype(dtype or layout.format.storage))
        host = body(self.main).add_argument(type, ir.Location.unknown())
        attributes["memory"] = self._memory(layout, address)
        with ir.InsertionPoint(self.end):
            return create("ktir.upload", [host], [layout_type(layout)], attributes).result

    def compute(
        self, compute, operands, layout, fold=None, *, address=None, lx=None, into=None, **numbers
    ):
        """`numbers` are the op's `kernel` and `loop`."""
        with ir.InsertionPoint(self.end):
            result = build_compute(compute, operands, layout_type(layout), into)
        if into is not None:
            memory = into.owner.attributes["memory"]
        else:
            memory = self._memory(layout, address) if lx is None else {"space": "lx", "address": lx}
        fold = fold_attribute(fold or Fold(), len(compute.sizes))
        for name, value in {"kernel": 0, "memory": memory, "fold": fold, **numbers}.items():
            result.owner.attributes[name] = to_attribute(value)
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
        inputs = [argument.type for argument in body(self.main).arguments]
        signature = ir.FunctionType.get(inputs, [host.type for host in hosts])
        self.main.attributes["function_type"] = to_attribute(signature)
        self.module.operation.verify()
        return self.module.operation

    def _memory(self, layout, address):
        if address is None:
            address, self.free = self.free, self.free + layout.bytes
        return {"space": "ddr", "address": address}


@contextmanager
def planning():
    with mlir_context():
        yield Plan()
