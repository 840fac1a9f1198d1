"""A pass of your own, which docs/writing-a-pass.md walks through."""

from dataclasses import dataclass, replace

from torch_mlir import ir

import ktir
from ktir.dialect.bindings import children, erase_unused
from ktir.dialect.compute import build_compute, read_compute
from ktir.dialect.module import main_of
from ktir.opfuncs import OPFUNCS


@dataclass(frozen=True)
class FuseSilu(ktir.Pass):
    """Replace x * sigmoid(x) by the device's silu.

    Before:  %gate = sigmoid(%x);  %y = mul(%x, %gate)
    After:   %y = silu(%x)
    Leaves alone: ops with fewer than `min_rank` loops, and a product that views x differently.
    """

    name = "example-fuse-silu"
    accepts = ("graph",)
    min_rank: int = 1

    def run(self, module: ir.Operation) -> None:
        ops = [op for op in children(main_of(module)) if op.name == "ktir.compute"]
        sigmoids = {op.result: op for op in ops if read_compute(op).opfunc.name == "sigmoid"}
        for op in ops:
            product = read_compute(op)
            if product.opfunc.name != "mul" or len(product.sizes) < self.min_rank:
                continue
            x, gate = op.operands
            if gate not in sigmoids or sigmoids[gate].operands[0] != x:
                continue
            sigmoid = read_compute(sigmoids[gate])
            if (product.sizes, product.inputs) != (
                sigmoid.sizes,
                (*sigmoid.inputs, sigmoid.result),
            ):
                continue
            silu = replace(product, opfunc=OPFUNCS["silu"], inputs=sigmoid.inputs)
            with ir.InsertionPoint(op), op.location:
                op.result.replace_all_uses_with(build_compute(silu, [x], op.result.type))
        erase_unused(ops)
