"""Products with a narrow weight that has a scale for each group of its inputs.

The matrix unit multiplies one *span* of K at a time, as a batch of matmuls. The vector unit then
scales each group's sums, and adds them up. A span is a group, unless groups are shorter than the
128 elements that a narrow matmul sums at the least. Then several groups share a span, so that no
weight is padded: each row of `x` becomes one row for each of them, with zeros in the others.

The vector unit's work grows with the rows of `x`. For a long prompt it is cheaper to widen and
scale the weight on the device, and to multiply in 16 bits. Both forms read the same buffers.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import inf, prod

from ktir.layout import round_up
from ktir.machine.formats import DL16, FP8, I4, Format
from ktir.passes.torch_to_ktir.dtypes import FLOAT16, FLOAT32, INT8, SCALAR_TYPES
from ktir.passes.torch_to_ktir.moves import arange, concatenate, pad
from ktir.passes.torch_to_ktir.narrow import from_float8, in_dl16, narrow_batches, to_float8
from ktir.passes.torch_to_ktir.primitives import matmul, reduce
from ktir.passes.torch_to_ktir.tensor import Tensor, pointwise

LEAST_SPAN = 128
LEAST_PEAK = 2.0**-20
"""A row whose largest magnitude is smaller is scaled as if it had this one, which DL16 can do."""

_TOP = 7 + 7 / 16
"""The largest number that two halves of 4 bits hold, as `high + low / 16`."""

_Multiply = Callable[[Tensor, Tensor], Tensor]
"""Takes batches of [M, K] and of narrow [N, K], and gives their products."""


@dataclass(frozen=True)
class Grouped:
    """A weight of [..., N, K] on the host, which stands for `values * scales + offsets`."""

    values: Tensor
    """The values are float8, or int8 within the range of 4 bits."""
    scales: Tensor
    """[..., N, groups]. The groups divide K evenly. If there are several, their size divides 128
    or is a multiple of it."""
    offsets: Tensor | None = None

    @property
    def size(self) -> int:
        """The inputs in a group, with the padding of a lone one."""
        depth, groups = self.values.shape[-1], self.scales.shape[-1]
        return depth // groups if groups > 1 else self.depth

    @property
    def depth(self) -> int:
        """K, padded to whole spans."""
        return round_up(self.values.shape[-1], LEAST_SPAN)

    @property
    def span(self) -> int:
        return max(self.size, LEAST_SPAN)

    @property
    def per_span(self) -> int:
        """The number of groups in a span."""
        return self.span // self.size

    def by_span(self) -> Tensor:
        """Gives the values as [..., spans, N, span]."""
        return _split(_pad_to(self.values, self.depth), self.span).transpose(-3, -2)

    def by_group(self, numbers: Tensor) -> Tensor:
        """Gives the scales or the offsets as [..., groups, N] in DL16, padded as K is."""
        return in_dl16(_pad_to(numbers, self.depth // self.size).transpose().dense())


def peaks_of(rows: Tensor) -> Tensor:
    """Gives the largest magnitude in each row, but no less than `LEAST_PEAK`."""
    return pointwise("clip", reduce("absmax", rows, [-1]), constants=(LEAST_PEAK, inf))


def int4_values(weight: Tensor, scales: Tensor) -> Tensor:
    """Has the host round `weight / scales` to 4 bits."""
    shape = weight.shape
    whole = (weight / scales).aten("round", shape=shape).aten("clamp", -8, 7, shape=shape)
    return whole.aten("to.dtype", SCALAR_TYPES[INT8], False, False, None, shape=shape, dtype=INT8)


def int4_product(x: Tensor, weight: Grouped) -> Tensor:
    """Multiplies [..., M, K] by a weight of 4 bits. The result is DL16.

    Both inputs of a matmul have one format, so each row of `x` is rounded to 8 bits, and goes in as
    two rows of 4. Say that an element is 2.7 once its row is scaled. Its halves are 3 and -5, which
    stand for 3 - 5/16.
    """
    x = _padded(x, weight)
    if _widening_pays(x, weight, I4, copies=2):
        return matmul(x, _scaled(_widened(weight, I4), weight))
    steps = peaks_of(x) / _TOP
    rows = _rows_by_group(x / steps, weight)
    # With the 1/32, the low half rounds to -8 at the least and to 7 at the most.
    high = pointwise("floor", rows + (1 / 2 + 1 / 32))
    halves = concatenate([each.unsqueeze(-2) for each in (high, (rows - high) * 16)], -2)
    halves = halves.reshape((*rows.shape[:-2], 2 * rows.shape[-2], weight.depth))
    both = _total(_sums(halves, weight, partial(narrow_batches, format=I4), copies=2), weight)
    result = (both.select(-2, 0) + both.select(-2, 1) * (1 / 16)) * steps
    if weight.offsets is None:
        return result
    totals = reduce("sum", _split(x, weight.size), [-1]).select(-1, 0)
    return result + matmul(totals, weight.by_group(weight.offsets))


def float8_product(x: Tensor, weight: Grouped, rounds_inputs: bool) -> Tensor:
    """Multiplies [..., M, K] by a weight of float8. The result is DL16.

    With `rounds_inputs`, each group of `x` is scaled by its own peak, and rounded to float8.
    """
    x = _padded(x, weight)
    if not rounds_inputs:
        if _widening_pays(x, weight, DL16):
            values = from_float8(_pad_to(weight.values, weight.depth), FLOAT16)
            return matmul(x, _scaled(values.transpose(), weight))
        sums = _sums(_rows_by_group(x, weight), weight, _in_16_bits)
        return _total(sums, weight).select(-2, 0)

    assert FP8.limits is not None
    groups = _split(x, weight.size)
    steps = peaks_of(groups) / FP8.limits[1]
    rows = (groups / steps).reshape(x.shape)
    if _widening_pays(x, weight, FP8):
        rounded = _split(in_dl16(to_float8(rows)), weight.size) * steps
        return matmul(rounded.reshape(x.shape), _scaled(_widened(weight, FP8), weight))
    sums = _sums(_rows_by_group(rows, weight), weight, partial(narrow_batches, format=FP8))
    steps = _split(steps.select(-1, 0), weight.per_span).transpose(-3, -2)
    return _total(sums * steps.reshape((*steps.shape, 1, 1)), weight).select(-2, 0)


def _widening_pays(x: Tensor, weight: Grouped, format: Format, copies: int = 1) -> bool:
    """Tells whether widening the weight is faster, from each form's time for one of its elements.

    The widened weight is taken to pass through LPDDR5. So do the groups' sums, if they are longer
    than a core can span.
    """
    target, rows = x.builder.target, x.shape[-2]
    rates, wide_bytes = target.calibration, DL16.bits / 8
    multiplying = rows / (rates.pt_macs_per_ns * target.cores)
    round_trip = 2 / rates.ddr_bytes_per_ns
    sum_bytes = rows * copies * wide_bytes / weight.size
    in_groups = multiplying * copies * weight.per_span * format.bits / DL16.bits
    in_groups += 2 * sum_bytes / (rates.sfu_bytes_per_ns * target.cores)
    if sum_bytes * prod(weight.values.shape) > target.span_bytes:
        in_groups += sum_bytes * round_trip
    return multiplying + wide_bytes * round_trip < in_groups


def _widened(weight: Grouped, format: Format) -> Tensor:
    """Gives the values as [..., K, N] in DL16, from the sticks in which a matmul reads them.

    No op widens those, but in a product with the identity matrix each value is a sum of its own.
    """
    values = weight.by_span()
    positions = arange(values, 0, weight.span)
    identity = pointwise("equal", positions, positions.unsqueeze(1)).to(values.dtype)
    wide = narrow_batches(identity.expand((*values.shape[:-2], *identity.shape)), values, format)
    return wide.reshape((*wide.shape[:-3], weight.depth, wide.shape[-1]))


def _scaled(values: Tensor, weight: Grouped) -> Tensor:
    """Applies the scales and the offsets to widened values of [..., K, N]."""
    *outer, depth, columns = values.shape
    groups = values.reshape((*outer, depth // weight.size, weight.size, columns))
    groups *= weight.by_group(weight.scales).unsqueeze(-2)
    if weight.offsets is not None:
        groups += weight.by_group(weight.offsets).unsqueeze(-2)
    return groups.reshape(values.shape)


def _in_16_bits(a: Tensor, b: Tensor) -> Tensor:
    return matmul(a, from_float8(b, FLOAT16).transpose())


def _split(x: Tensor, size: int) -> Tensor:
    """Cuts the last dim into runs of this size."""
    return x.reshape((*x.shape[:-1], x.shape[-1] // size, size))


def _pad_to(x: Tensor, size: int) -> Tensor:
    return pad(x, [(0, size - x.shape[-1])], 0)


def _padded(x: Tensor, weight: Grouped) -> Tensor:
    """Gives `x` in DL16, in whole spans along one axis. Padding must not round 16 bits again."""
    x = in_dl16(_pad_to(in_dl16(x) if x.dtype == FLOAT32 else x, weight.depth))
    return x.merged(-1) if len(x.view.dims[-1]) > 1 or not x.view.moves(-1) else x


def _rows_by_group(x: Tensor, weight: Grouped) -> Tensor:
    """Gives each row once for each group of a span, with zeros in the other groups."""
    if (count := weight.per_span) == 1:
        return x
    depth = weight.depth
    group = arange(x, 0, depth).aten("floor_divide.Scalar", weight.size, shape=(depth,))
    place = group.aten("remainder.Scalar", count, shape=(depth,))
    masks = pointwise("equal", place, arange(x, 0, count).unsqueeze(1)).to(FLOAT32)
    return (x.unsqueeze(-2) * in_dl16(masks)).reshape((*x.shape[:-2], x.shape[-2] * count, depth))


def _sums(rows: Tensor, weight: Grouped, multiply: _Multiply, copies: int = 1) -> Tensor:
    """Gives each group's sums, as [..., spans, M, groups in a span, copies, N]."""
    sums = multiply(_split(rows, weight.span).transpose(-3, -2), weight.by_span())
    *outer, count, columns = sums.shape
    each = (weight.per_span, copies)
    return sums.reshape((*outer, count // prod(each), *each, columns))


def _total(sums: Tensor, weight: Grouped) -> Tensor:
    """Scales what `_sums` gives, and adds the groups up to [..., M, copies, N]."""
    *outer, spans, _, per_span, _, columns = sums.shape
    scales = weight.by_group(weight.scales).reshape((*outer, spans, 1, per_span, 1, columns))
    return reduce("sum", sums * scales, [-5, -3]).select(-3, 0).select(-4, 0)
