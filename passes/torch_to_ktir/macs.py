"""The multiply-adds that the model asks for, whatever ops they are lowered to."""

from math import prod

from ktir.dialect.aten import Call

_LEFT_FACTORS = {
    **dict.fromkeys(("matmul", "mm", "bmm", "mv", "dot", "vdot", "linear"), 0),
    **dict.fromkeys(("_int_mm", "_scaled_mm", "_scaled_mm_v2", "narrow_product"), 0),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), 1),
}
"""For each product, the argument whose last dim is summed over."""


def macs_of(call: Call) -> int:
    """Those of a matrix product, a convolution, an attention or a recurrence; else 0."""
    stem, args = call.name.split(".")[1], call.args
    results = prod(call.results[0].shape) if call.results and call.results[0] else 0
    if stem in _LEFT_FACTORS:
        return int(results * args[_LEFT_FACTORS[stem]].shape[-1])
    if stem == "routed_product":
        return int(prod(args[0].shape[1:]) * args[1].shape[-1] * args[2])
    if "grouped_mm" in stem:  # each row meets one group's matrix
        return int(prod(args[0].shape) * args[1].shape[-1])
    if stem.startswith("conv_transpose") or (stem == "convolution" and args[6]):
        return int(prod(args[0].shape) * prod(args[1].shape[1:]))
    if stem in ("conv1d", "conv2d", "conv3d", "convolution"):
        return int(results * prod(args[1].shape[1:]))
    if stem == "convolution_backward":
        spread = args[1] if args[7] else args[0]
        return int(prod(spread.shape) * prod(args[2].shape[1:]) * sum(args[-1][:2]))
    if call.name.endswith(".input") and stem in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        matrices = (weight.shape for weight in args[2] if len(weight.shape) == 2)
        return int(prod(args[0].shape[:2]) * sum(map(prod, matrices)))
    if call.bodies:  # the data decide on a branch, and on the trips of a `while_loop`
        trips = args[1][0].shape[0] if stem == "scan" else 1
        return int(trips * max(sum(map(macs_of, body.calls)) for body in call.bodies))
    if "scaled_dot_product" in stem:
        backward = stem.endswith("backward")
        query, key, value = (each.shape for each in args[backward : backward + 3])
        return int((1 + backward) * prod(query[:-1]) * key[-2] * (key[-1] + value[-1]))
    return 0
