"""A pattern with an option, which matches through views. See docs/writing-a-pass.md."""

from dataclasses import dataclass, replace

import ktir
from ktir.dialect.ops import ComputeOp
from ktir.opfuncs import OPFUNCS
from ktir.passes.framework.patterns import Rewriter, producer, replace_compute


@dataclass(frozen=True)
class FuseSilu(ktir.Pattern):
    """Replace x * sigmoid(x) by the device's silu.

    Before:  %gate = sigmoid(%x);  %y = mul(%x, %gate)
    After:   %y = silu(%x)
    Leaves alone: ops with fewer than `min_rank` loops, and a product that views x differently.
    """

    name = "example-fuse-silu"
    accepts = ("graph",)
    min_rank: int = 1

    def rewrite(self, op: ComputeOp, rewriter: Rewriter) -> bool:
        product = op.compute
        if product.opfunc.name != "mul" or len(product.sizes) < self.min_rank:
            return False
        x, gate = op.inputs[0], producer(op.inputs[1])
        if gate is None or gate.compute.opfunc.name != "sigmoid" or gate.inputs[0] != x:
            return False
        sigmoid = gate.compute
        if product.sizes != sigmoid.sizes or product.inputs != sigmoid.accesses:
            return False
        silu = replace(product, opfunc=OPFUNCS["silu"], inputs=sigmoid.inputs)
        replace_compute(rewriter, op, silu, [x])
        return True
