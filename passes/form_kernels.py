from torch_mlir import ir

from ktir.dialect.bindings import to_attribute
from ktir.passes.base import Pass
from ktir.passes.dataflow_io import Main


class FormKernels(Pass):
    """Group ops into kernels, ending one wherever LX holds nothing and no time loop is open.

    Before:  exp into LX, sum of that, matmul
    After:   exp and sum with `kernel = 0`, matmul with `kernel = 1`

    Kernels are as small as they can be, so that a model's layers share them.
    """

    name = "ktir-form-kernels"
    accepts = ("spmd",)

    def run(self, module: ir.Operation) -> None:
        flow = Main(module).flow
        readers = flow.readers()
        kernel, held_until, loop = -1, -1, None
        for position, node in enumerate(flow.nodes):
            if position > held_until and (node.loop is None or node.loop != loop):
                kernel += 1
            node.source.attributes["kernel"] = to_attribute(kernel)
            loop = node.loop
            if node.result.lx_address is not None:
                held_until = max([held_until, *readers[node.result]])
