"""Bringing float32 operands into the range of DL16, in which the matrix unit takes them.

The scales are powers of two, so they round nothing. Each is shared by all the terms of a sum, and
is multiplied back into the result.
"""

from collections.abc import Sequence

from ktir.passes.torch_to_ktir.tensor import Tensor, pointwise

PEAKS = (2.0**-100, 2.0**127)
"""A largest magnitude is taken to lie between these, where its last place is a normal number."""
PLACES = 2.0**20
"""The scale is this many units in the last place of the largest magnitude, which so comes to lie
between 8 and 16. Then 2**24 products still add up to less than DL16's largest value."""


def peak_at_load(x: Tensor, dims: Sequence[int]) -> Tensor:
    """Has the host find a weight's largest magnitudes along some dims, which keep size 1."""
    shape = tuple(1 if dim in dims else size for dim, size in enumerate(x.shape))
    return x.aten("abs", shape=x.shape).aten("amax", tuple(dims), True, shape=shape)


def scale_for(peak: Tensor) -> Tensor:
    """Returns the power of two that divides a peak to between 8 and 16.

    The device cannot read an exponent. But a float32 times `1 - 2**-24` rounds to the float32 below
    it, and the difference between the two is a power of two.
    """
    if peak.on_host:
        peak = peak.aten("clamp", *PEAKS, shape=peak.shape)
    else:
        peak = pointwise("clip", peak, constants=PEAKS)
    return (peak - peak * (1 - 2.0**-24)) * PLACES
