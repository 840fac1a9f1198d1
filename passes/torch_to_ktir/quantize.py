"""The `quantize` option: linear layers with narrow weights, and a scale for each token."""

from math import prod

from ktir.dialect.aten import AtenFunction, Slot
from ktir.dialect.locations import source_of
from ktir.errors import Error
from ktir.machine.formats import FP8, I4, I8, Format
from ktir.machine.options import SCHEMES, Options, is_within
from ktir.passes.torch_to_ktir.builder import Builder
from ktir.passes.torch_to_ktir.dtypes import DEVICE_FLOATS, FLOAT32, SCALAR_TYPES
from ktir.passes.torch_to_ktir.groups import (
    LEAST_PEAK,
    Grouped,
    int4_product,
    int4_values,
    peaks_of,
)
from ktir.passes.torch_to_ktir.moves import pad
from ktir.passes.torch_to_ktir.narrow import in_dl16, narrow_matmul
from ktir.passes.torch_to_ktir.tensor import Tensor
from ktir.passes.torch_to_ktir.values import Ready

GROUP = 128
"""This many inputs share a scale under `"int4"`."""
TOPS = (7.0, 7.25, 7.5, 7.75, 8.0, 8.25, 8.5, 8.75, 9.0)
"""The search tries taking a group's peak to each of these levels. Those over 8 clip it."""


def check_exclusions(function: AtenFunction, options: Options) -> None:
    calls = [*function.calls, *(x for call in function.calls for f in call.bodies for x in f.calls)]
    for pattern in options.quantize_exclude:
        if not any(is_within(source_of(call.location).module, pattern) for call in calls):
            raise Error(f"quantize_exclude has {pattern!r}, which matches no module's path")


def scheme_here(builder: Builder) -> Format | None:
    """Returns the format that the options ask for in the module that is being lowered, if any."""
    if (scheme := builder.options.quantize) is None:
        return None
    path = source_of(builder.origin.location).module
    excluded = any(is_within(path, pattern) for pattern in builder.options.quantize_exclude)
    return None if excluded else SCHEMES[scheme]


def scheme_for(x: Tensor, weight: Tensor, out: Slot | None = None) -> Format | None:
    """Returns the format for `out = x @ weight`, or None unless it is a layer to quantise."""
    format, host = scheme_here(x.builder), weight.host
    if format is None or host is None or host.ready is not Ready.LOAD:
        return None
    is_matrix = host.learned and weight.rank == 2 and min(weight.shape) > 1
    if not is_matrix or weight.dtype not in DEVICE_FLOATS:
        return None
    return I8 if out in x.builder.heads else format


def quantised_product(x: Tensor, weight: Tensor, format: Format) -> Tensor:
    """Multiplies [..., K] by [K, N]. The host quantises the weight, and the device `x`."""
    if format is I4:
        rows = x.reshape((prod(x.shape[:-1]), x.shape[-1]))
        product = int4_product(rows, _in_groups(weight.transpose()))
        return product.to(x.dtype).reshape((*x.shape[:-1], weight.shape[-1]))
    assert format.limits is not None
    _, top = format.limits
    rows = in_dl16(x)
    if len(rows.view.dims[-1]) > 1:
        rows = rows.merged(-1)
    token_scales = peaks_of(rows) / top
    weight, channel_scales = quantised_weight(weight.to(FLOAT32), format, top)
    product = narrow_matmul(rows / token_scales, weight, format)
    return (product * token_scales * in_dl16(channel_scales)).to(x.dtype)


def _in_groups(weight: Tensor) -> Grouped:
    """Has the host round [..., N, K] to 4 bits, with a searched scale for each group."""
    padded = pad(weight.to(FLOAT32), [(0, -weight.shape[-1] % GROUP)], 0)
    groups = padded.reshape((*padded.shape[:-1], padded.shape[-1] // GROUP, GROUP))
    scales = groups.aten("ktir.int4_scales", TOPS, LEAST_PEAK, shape=groups.shape[:-1])
    return Grouped(int4_values(groups, scales.unsqueeze(-1)).reshape(padded.shape), scales)


def quantised_weight(weight: Tensor, format: Format, top: float) -> tuple[Tensor, Tensor]:
    """Has the host round a [K, N] weight to a format. Returns it with a scale for each column."""
    whole, row = weight.shape, (1, weight.shape[1])
    peaks = weight.aten("abs", shape=whole).aten("amax", (0,), True, shape=row)
    scales = peaks.aten("clamp_min", LEAST_PEAK, shape=row) / top
    scaled = weight.aten("div.Tensor", scales, shape=whole)
    rounded = scaled if format is FP8 else scaled.aten("round", shape=whole)
    cast = (SCALAR_TYPES[format.storage], False, False, None)
    return rounded.aten("to.dtype", *cast, shape=whole, dtype=format.storage), scales
