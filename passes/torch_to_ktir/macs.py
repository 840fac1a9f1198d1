"""The multiply-adds that the model asks for, whatever ops they are lowered to."""

from ktir.dialect.aten import Call
from ktir.passes.torch_to_ktir.table import op_named


def macs_of(call: Call) -> int:
    """Counts an op's multiply-adds. Of several bodies only one runs, so the largest counts."""
    op = op_named(call.name)
    if op.macs:
        return op.macs(call)
    if call.bodies:
        return max(sum(map(macs_of, body.calls)) for body in call.bodies)
    return op.dims.macs(call)
