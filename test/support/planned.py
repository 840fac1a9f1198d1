"""Writing `scratchpad` IR by hand, for tests of what comes after planning."""

from collections.abc import Sequence

import numpy as np
from torch_mlir import ir

from ktir.compute import Compute
from ktir.dialect.attributes import fold_attribute, host_type, layout_type
from ktir.dialect.bindings import create, to_attribute
from ktir.dialect.compute import build_compute
from ktir.dialect.module import set_stage
from ktir.dialect.schedule import layout_of
from ktir.fold import Fold
from ktir.formats import I32
from ktir.layout import Layout


def _host_type(layout: Layout) -> ir.Type:
    return host_type(layout.shape, np.dtype(np.int32 if layout.format is I32 else np.float32))


class Planned:
    """A `main` of one kernel. Buffers follow one another in LPDDR5 unless they are placed."""

    def __init__(self) -> None:
        self.module = ir.Module.create()
        set_stage(self.module.operation, "scratchpad")
        with ir.InsertionPoint(self.module.body):
            self.main = create("func.func", attributes={"sym_name": "main"}, regions=1)
        self.block = ir.Block.create_at_start(self.main.regions[0])
        self.free = 0

    def upload(self, layout: Layout, **attributes: object) -> ir.Value:
        host = self.block.add_argument(_host_type(layout), ir.Location.unknown())
        attributes["memory"] = self._allocate(layout)
        with ir.InsertionPoint(self.block):
            return create("ktir.upload", [host], [layout_type(layout)], attributes).result

    def compute(
        self,
        compute: Compute,
        operands: Sequence[ir.Value],
        layout: Layout,
        fold: Fold = Fold(),  # noqa: B008
        into: ir.Value | None = None,
        memory: tuple[str, int] | None = None,
    ) -> ir.Value:
        with ir.InsertionPoint(self.block):
            result = build_compute(compute, operands, layout_type(layout), into)
        attributes = result.owner.attributes
        if into is not None:
            attributes["memory"] = into.owner.attributes["memory"]
        elif memory is not None:
            attributes["memory"] = to_attribute({"space": memory[0], "address": memory[1]})
        else:
            attributes["memory"] = self._allocate(layout)
        attributes["fold"] = fold_attribute(fold, len(compute.sizes))
        attributes["kernel"] = to_attribute(0)
        if fold.trips > 1:
            attributes["loop"] = to_attribute(0)
        return result

    def finish(self, *results: ir.Value) -> ir.Operation:
        types = [_host_type(layout_of(result)) for result in results]
        with ir.InsertionPoint(self.block):
            pairs = zip(results, types, strict=True)
            create("func.return", [create("ktir.download", [r], [t]).result for r, t in pairs])
        inputs = list(self.block.arguments.types)
        self.main.attributes["function_type"] = to_attribute(ir.FunctionType.get(inputs, types))
        names = [{"ktir.name": f"input{n}"} for n in range(len(inputs))]
        self.main.attributes["arg_attrs"] = to_attribute(names)
        self.module.operation.verify()
        return self.module.operation

    def _allocate(self, layout: Layout) -> ir.Attribute:
        self.free += layout.bytes
        return to_attribute({"space": "ddr", "address": self.free - layout.bytes})
