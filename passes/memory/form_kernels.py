from torch_mlir import ir

from ktir.dialect.bindings import foreign_attributes, ops_in
from ktir.dialect.layers import device_functions
from ktir.dialect.ops import KernelOp
from ktir.dialect.regions import dissolve, enclose, top_level
from ktir.passes.framework.base import Pass
from ktir.passes.framework.dataflow_io import Gathered


class FormKernels(Pass):
    """Group ops into kernels, ending one wherever LX holds nothing and no time loop is open.

    Before:  exp into LX, sum of that, matmul
    After:   kernel { exp, sum }, kernel { matmul }

    Kernels are as small as they can be, so that a model's layers share them.
    """

    name = "ktir-form-kernels"
    accepts = ("spmd",)

    def run(self, module: ir.Operation) -> None:
        notes: dict[ir.Operation, dict[str, ir.Attribute]] = {}
        for op in [op for function in device_functions(module) for op in ops_in(function)]:
            if isinstance(op.opview, KernelOp):
                notes |= dict.fromkeys(ops_in(op)[:-1], foreign_attributes(op))
                dissolve(op)
        flow = Gathered(module).flow
        readers = flow.readers()
        for position, node in enumerate(flow.nodes):  # a loop holds what it carries, read or not
            for before, _ in (pair for each in node.nest for pair in each.carried):
                readers[before].append(position)
        kernels: list[dict[ir.Operation, None]] = []
        held_until, phase = -1, None
        for position, node in enumerate(flow.nodes):
            op = top_level(node.source)
            if node.phase != phase or (position > held_until and op not in kernels[-1]):
                kernels.append({})
            kernels[-1][op], phase = None, node.phase
            if node.result.lx_address is not None:
                held_until = max([held_until, *readers[node.result]])
        for ops in kernels:
            kept = {name: value for op in ops for name, value in notes.get(op, {}).items()}
            enclose(list(ops), KernelOp, kept)
