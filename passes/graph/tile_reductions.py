from collections.abc import Sequence

import numpy as np
from torch_mlir import ir

from ktir.compute import loops_of
from ktir.dialect.attributes import tensor_info
from ktir.dialect.compute import read_compute
from ktir.dialect.ops import ComputeOp
from ktir.machine.formats import BF16, F32
from ktir.passes.framework.base import Pass
from ktir.passes.graph.splicing import Reader, replace_ops
from ktir.passes.torch_to_ktir.dtypes import BFLOAT16, FLOAT16, FLOAT32
from ktir.passes.torch_to_ktir.long_dims import in_blocks, is_long
from ktir.passes.torch_to_ktir.recompute import MAX_DEPTH
from ktir.passes.torch_to_ktir.tensor import Tensor
from ktir.passes.torch_to_ktir.view import View

_REDUCTIONS = {"sum": "sum", "max": "max", "min": "min", "batchmatmul": "sum"}
"""For each OpFunc, the reduction that combines the results of its blocks."""


class TileReductions(Pass):
    """Reduce a long dim block by block, so that the pointwise result that it reads is never stored.

    Before:  %d = sub(%a[i, k], %b[j, k]);  sum(%d[i, j, k]) over millions of k
    After:   time_loop carrying(%total) { sub of one block of %a and %b;  sum;  add to %total }
    Leaves alone: a dim that fits in LX, an operand that costs less to store than to make afresh,
    and an op that has a `plan`.
    """

    name = "ktir-tile-reductions"
    accepts = ("graph",)

    def run(self, module: ir.Operation) -> None:
        replace_ops(module, ComputeOp, _in_blocks)


def _in_blocks(op: ir.Operation, reader: Reader) -> Sequence[Tensor]:
    compute, builder = read_compute(op), reader.builder
    if compute.opfunc.name not in _REDUCTIONS or "plan" in op.attributes:
        return ()
    if not is_long(compute.sizes[loop := compute.reduced[0]], builder.target):
        return ()
    dtype = {F32: FLOAT32, BF16: BFLOAT16}.get(tensor_info(op.result.type).format, FLOAT16)
    views = (
        View.through(reader.buffer(value, MAX_DEPTH + 1), access, compute.sizes)
        for value, access in zip(op.operands, compute.inputs, strict=True)
    )
    operands = [(reader.tensor(view, dtype).compact(), loop) for view in views]

    def work(*parts: Tensor) -> Tensor:
        shape = np.broadcast_shapes(*(x.shape for x in parts))
        views = [x.view.expand(shape) for x in parts]
        return parts[0].with_view(builder.apply(compute.opfunc, views, parts[0].format, [loop]))

    total = in_blocks(_REDUCTIONS[compute.opfunc.name], work, *operands)
    return [total.permute([*loops_of(compute.result), loop])] if total else ()
