"""Which ops the host may run without a graph break."""

from collections.abc import Sequence

from ktir.dialect.aten import AtenFunction, Call
from ktir.passes.torch_to_ktir.dtypes import DEVICE_FLOATS, is_float8, is_integral
from ktir.passes.torch_to_ktir.tensor import Tensor, suits_host
from ktir.passes.torch_to_ktir.values import Ready

_RANDOM_PREFIXES = ("rand", "bernoulli", "normal", "uniform", "multinomial", "rrelu", "poisson")
_RANDOM = {
    *("dropout", "native_dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"),
    *("exponential", "geometric", "cauchy", "log_normal", "binomial", "_standard_gamma"),
}
_CASTS = {"to", "_to_copy", "type_as", "convert_element_type"}
_BYTES = ("int8", "uint8")
_PRODUCTS = {"matmul", "mm", "bmm"}
_CONTRACTIONS = {
    *_PRODUCTS,
    *("addmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "vdot", "inner", "linear", "einsum"),
    *("tensordot", "_int_mm", "conv1d", "conv2d", "conv3d", "convolution", "embedding"),
}
_POSITION_ARITHMETIC = {
    *("add", "sub", "rsub", "mul", "div", "neg", "abs", "pow", "log", "floor", "ceil", "clamp"),
    *("sin", "cos", "outer", "where", "masked_fill", "cat", "stack", "repeat", "tril", "triu"),
    *("eq", "ne", "lt", "le", "gt", "ge", "minimum", "maximum", "sum", "cumsum", "all", "any"),
    *("to", "_to_copy", "type_as", "repeat_interleave", "slice_scatter", "select_scatter", "copy"),
}
"""What turns positions and masks into floats: rotary angles, additive masks, token counts."""


def _stem(call: Call) -> str:
    return call.name.split(".")[1]


def is_random(call: Call) -> bool:
    if call.bodies:
        return any(is_random(inner) for body in call.bodies for inner in body.calls)
    return _stem(call) in _RANDOM or _stem(call).startswith(_RANDOM_PREFIXES)


def masks_drawn_ahead(function: AtenFunction) -> list[Call]:
    """Draws that need only a shape are preparation, unless that would put them before others."""
    zeros = {slot for call in function.calls if call.name == "aten.zeros" for slot in call.results}
    draws = list(filter(is_random, function.calls))
    return draws if all(c.name == "aten.bernoulli.p" and c.args[0] in zeros for c in draws) else []


def _widens_float8_weight(call: Call, operands: Sequence[Tensor]) -> bool:
    """Doing so at load time would double the weight's traffic."""
    if _stem(call) not in _CASTS or not (host := operands[0].host) or not host.learned:
        return False
    return is_float8(host.dtype) and all(s and s.dtype in DEVICE_FLOATS for s in call.results)


def is_host_work(call: Call, operands: Sequence[Tensor]) -> bool:
    """Whether the op depends on no input, or is index, mask or position arithmetic."""
    if not suits_host(operands) or _widens_float8_weight(call, operands):
        return False
    varying = [t.host for t in operands if t.host and t.host.ready > Ready.LOAD]
    if not varying:
        return True
    if _stem(call) in _CONTRACTIONS:
        # With one term in each sum, it is a product of positions and frequencies.
        return _stem(call) in _PRODUCTS and operands[0].shape[-1] == 1
    if all(is_integral(slot.dtype) for slot in (*operands, *call.results) if slot):
        return True
    # Bytes are data, such as pixels or quantised activations, and never positions.
    is_data = any(host.dtype.name in _BYTES or host.ready is Ready.HOST for host in varying)
    return _stem(call) in _POSITION_ARITHMETIC and not is_data
