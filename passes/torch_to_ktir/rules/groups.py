"""The linear layers of checkpoints whose weights have a scale for each group of inputs."""

from math import gcd, prod

from ktir.dialect.aten import Slot
from ktir.dialect.locations import source_of
from ktir.errors import UnsupportedError
from ktir.machine.formats import I4
from ktir.passes.torch_to_ktir.dims import GroupedProduct
from ktir.passes.torch_to_ktir.dtypes import FLOAT8, FLOAT32
from ktir.passes.torch_to_ktir.groups import (
    LEAST_SPAN,
    Grouped,
    float8_product,
    int4_product,
    int4_values,
)
from ktir.passes.torch_to_ktir.quantize import scheme_here
from ktir.passes.torch_to_ktir.rules.contractions import product
from ktir.passes.torch_to_ktir.table import Place, rule
from ktir.passes.torch_to_ktir.tensor import Tensor, pointwise, where
from ktir.passes.torch_to_ktir.values import NoLowering


@rule(
    "ktir::grouped_product", narrow=True, dims=GroupedProduct(transposed=True), place=Place.DEVICE
)
def grouped_product(
    x: Tensor, weight: Tensor, scales: Tensor, *args: *tuple[Tensor | None, int, bool], out: Slot
) -> Tensor:
    """Weights of 4 bits stay narrow only under `quantize="int4"`, since that rounds `x` too."""
    offsets, stated, rounds_inputs = args
    rows, depth = x.reshape((prod(x.shape[:-1]), x.shape[-1])), x.shape[-1]
    if not all(each.on_host for each in (weight, scales, offsets) if each):
        if weight.dtype == FLOAT8:
            raise NoLowering("its weight or its scales change between calls")
        return product(x, weight.transpose(), out=out)
    # Part of a group has that group's scale, so groups can be cut to fit a card's share or a span.
    size = gcd(stated, depth)
    size = size if size == depth or size % LEAST_SPAN == 0 else gcd(size, LEAST_SPAN)

    def per_group(numbers: Tensor) -> Tensor:
        shape = (numbers.shape[0], depth // size)
        return numbers.aten("ktir.one_per_group", size, shape=shape).to(FLOAT32)

    if weight.dtype == FLOAT8:
        if rounds_inputs and size != stated:
            where_at = source_of(x.builder.origin.location)
            raise UnsupportedError(
                f"{where_at} rounds {depth} inputs on each card in groups of {stated}, but a group "
                f"must divide those, and divide {LEAST_SPAN} or be a multiple of it"
            )
        grouped = Grouped(weight, per_group(scales))
        return float8_product(rows, grouped, rounds_inputs).to(x.dtype).reshape(out.shape)
    if scheme_here(x.builder) is not I4:
        return product(x, weight.aten("ktir.widened", shape=weight.shape).transpose(), out=out)

    # The widened weight keeps at least 8 bits of each scaled value, so the values can be read back.
    steps, shifts = per_group(scales), offsets and per_group(offsets)
    groups = weight.to(FLOAT32).reshape((*steps.shape, size))
    divisors = where(pointwise("equal", steps, 0), 1, steps).unsqueeze(-1)
    values = int4_values(groups - shifts.unsqueeze(-1) if shifts else groups, divisors)
    grouped = Grouped(values.reshape(weight.shape), steps, shifts)
    return int4_product(rows, grouped).to(x.dtype).reshape(out.shape)
