"""The `quantize` option: linear layers with a scale for each output channel and for each token."""

from math import inf

from ktir.dialect.aten import AtenFunction
from ktir.dialect.locations import source_of
from ktir.errors import Error
from ktir.machine.formats import FP8, Format
from ktir.machine.options import SCHEMES, Options, is_within
from ktir.passes.torch_to_ktir.dtypes import DEVICE_FLOATS, FLOAT32, SCALAR_TYPES
from ktir.passes.torch_to_ktir.narrow import in_dl16, narrow_matmul
from ktir.passes.torch_to_ktir.primitives import reduce
from ktir.passes.torch_to_ktir.tensor import Tensor, pointwise
from ktir.passes.torch_to_ktir.values import Ready

LEAST_PEAK = 2.0**-20
"""A row whose largest magnitude is smaller is scaled as if it had this one, which DL16 can do."""


def check_exclusions(function: AtenFunction, options: Options) -> None:
    calls = [*function.calls, *(x for call in function.calls for f in call.bodies for x in f.calls)]
    for pattern in options.quantize_exclude:
        if not any(is_within(source_of(call.location).module, pattern) for call in calls):
            raise Error(f"quantize_exclude has {pattern!r}, which matches no module's path")


def scheme_for(x: Tensor, weight: Tensor) -> Format | None:
    """The format in which to compute `x @ weight`, if that is a linear layer to quantise."""
    options, host = x.builder.options, weight.host
    if options.quantize is None or host is None or host.ready is not Ready.LOAD:
        return None
    is_matrix = host.learned and weight.rank == 2 and min(weight.shape) > 1
    path = source_of(x.builder.origin.location).module
    excluded = any(is_within(path, pattern) for pattern in options.quantize_exclude)
    wanted = is_matrix and weight.dtype in DEVICE_FLOATS and not excluded
    return SCHEMES[options.quantize] if wanted else None


def quantised_product(x: Tensor, weight: Tensor, format: Format) -> Tensor:
    """[..., K] by [K, N]. The host quantises the weight at load time, and the device `x`."""
    assert format.limits is not None
    _, top = format.limits
    rows = in_dl16(x)
    if len(rows.view.dims[-1]) > 1:
        rows = rows.merged(-1)
    peaks = pointwise("clip", reduce("absmax", rows, [-1]), constants=(LEAST_PEAK, inf))
    token_scales = peaks / top
    weight, channel_scales = _quantised_weight(weight.to(FLOAT32), format, top)
    product = narrow_matmul(rows / token_scales, weight, format)
    return (product * token_scales * in_dl16(channel_scales)).to(x.dtype)


def _quantised_weight(weight: Tensor, format: Format, top: float) -> tuple[Tensor, Tensor]:
    whole, row = weight.shape, (1, weight.shape[1])
    peaks = weight.aten("abs", shape=whole).aten("amax", (0,), True, shape=row)
    scales = peaks.aten("clamp_min", LEAST_PEAK, shape=row) / top
    scaled = weight.aten("div.Tensor", scales, shape=whole)
    rounded = scaled if format is FP8 else scaled.aten("round", shape=whole)
    cast = (SCALAR_TYPES[format.storage], False, False, None)
    return rounded.aten("to.dtype", *cast, shape=whole, dtype=format.storage), scales
