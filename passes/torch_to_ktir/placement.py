"""Which ops the host may run without a graph break."""

from collections.abc import Sequence

from ktir.dialect.aten import AtenFunction, Call
from ktir.passes.torch_to_ktir.dims import Cast
from ktir.passes.torch_to_ktir.dtypes import DEVICE_FLOATS, is_float8, is_integral
from ktir.passes.torch_to_ktir.table import Place, op_named
from ktir.passes.torch_to_ktir.tensor import Tensor, suits_host
from ktir.passes.torch_to_ktir.values import Ready

_BYTES = ("int8", "uint8")


def is_random(call: Call) -> bool:
    if call.bodies:
        return any(is_random(inner) for body in call.bodies for inner in body.calls)
    return op_named(call.name).place is Place.RANDOM


def masks_drawn_ahead(function: AtenFunction) -> list[Call]:
    """Lists the random draws that the host can make before any device work, with no break.

    A dropout mask needs only a shape. But if any other op draws too, none is moved, since the
    numbers must be drawn in PyTorch's order.
    """
    zeros = {slot for call in function.calls if call.name == "aten.zeros" for slot in call.results}
    draws = list(filter(is_random, function.calls))
    return draws if all(c.name == "aten.bernoulli.p" and c.args[0] in zeros for c in draws) else []


def _widens_float8_weight(call: Call, operands: Sequence[Tensor]) -> bool:
    """Tells whether an op widens a float8 weight, which at load time would double its traffic."""
    is_cast = isinstance(op_named(call.name).dims, Cast)
    if not is_cast or not (host := operands[0].host) or not host.learned:
        return False
    return is_float8(host.dtype) and all(s and s.dtype in DEVICE_FLOATS for s in call.results)


def is_host_work(call: Call, operands: Sequence[Tensor]) -> bool:
    """Whether the op depends on no input, or is index, mask or position arithmetic."""
    if not suits_host(operands) or _widens_float8_weight(call, operands):
        return False
    varying = [t.host for t in operands if t.host and t.host.ready > Ready.LOAD]
    if not varying:
        return True
    if (place := op_named(call.name).place) in (Place.DEVICE, Place.OUTER):
        return place is Place.OUTER and operands[0].shape[-1] == 1
    if all(is_integral(slot.dtype) for slot in (*operands, *call.results) if slot):
        return True
    # Bytes are data, such as pixels or quantised activations, and never positions.
    is_data = any(host.dtype.name in _BYTES or host.ready is Ready.HOST for host in varying)
    return place is Place.POSITIONS and not is_data
