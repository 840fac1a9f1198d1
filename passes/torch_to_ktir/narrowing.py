"""Under `fast_math`, float32 work between float16 values is done in DL16.

Models widen a tensor, work on it and round it again, as in a norm or a state-space layer:

    x = x.float();  y = (x * scale).half()

The product is then rounded to DL16 at once, so it takes half the bytes and no conversions. That is
done only for ops whose error stays in proportion to their operands. So a difference, a running sum
and an exponential stay in float32, and so does any op on a large tensor that is truly float32.
So does all that leads to a float32 result, or to an op that would magnify the rounding: an angle
of 999 in ten bits has no sine to speak of.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import isinf, prod

from ktir.dialect.aten import AtenFunction, Call, Slot, leaves, substitute
from ktir.machine.formats import DL16, F16
from ktir.passes.torch_to_ktir.builder import NORMAL_RANGES
from ktir.passes.torch_to_ktir.dims import Cast, Convolution, Product
from ktir.passes.torch_to_ktir.dtypes import FLOAT16, FLOAT32
from ktir.passes.torch_to_ktir.moves import arange, concatenate
from ktir.passes.torch_to_ktir.narrow import in_dl16
from ktir.passes.torch_to_ktir.primitives import matmul, reduce, times_constant
from ktir.passes.torch_to_ktir.rules.arithmetic import rsqrt
from ktir.passes.torch_to_ktir.rules.indexing import constant_pad, pad
from ktir.passes.torch_to_ktir.table import op_named
from ktir.passes.torch_to_ktir.tensor import Tensor, pointwise, where
from ktir.passes.torch_to_ktir.values import Ready

SMALL_SHARE = 8
"""An operand that is truly float32 is rounded only if another has this many times its elements."""
LONGEST_SEGMENT = 512
_FILL, _CUMSUM = "aten.masked_fill.Scalar", "aten.cumsum"


class Narrowing:
    """Knows which float32 values of a function come from float16, and which go back to it."""

    def __init__(self, function: AtenFunction) -> None:
        self._rounded, self._widened = set[Slot](), set[Slot]()
        for call in reversed(function.calls):
            is_cast = isinstance(op_named(call.name).dims, Cast)
            if any(
                x in self._rounded or (x and is_cast and x.dtype == FLOAT16) for x in call.results
            ):
                self._rounded.update(x for x in leaves(call.args, Slot) if x.dtype == FLOAT32)
        self._rounded -= _needed_in_full(function)
        for call in function.calls:
            op, first = op_named(call.name), next(leaves(call.args, Slot), None)
            is_half = first and (first.dtype == FLOAT16 or first in self._widened)
            if is_half and (op.lazy or isinstance(op.dims, Cast)):
                self._widened.update(filter(None, call.results))

    def lower(self, call: Call, args: tuple[object, ...]) -> Tensor | None:
        """Gives the op's result, held in DL16, or None if it must be computed in float32."""
        out, x = call.results[0], next(leaves(args, Tensor), None)
        if not out or out not in self._rounded or x is None:
            return None
        if call.name == _CUMSUM:
            result = _segment_sums(x, args[1])
        elif call.name in _FORMS and _may_round(args) and self._stays_in_range(call, x):
            narrow = substitute(
                args, Tensor, lambda x: in_dl16(x) if x.dtype == FLOAT32 else x.wide()
            )
            result = _FORMS[call.name](*narrow)
        else:
            return None
        return result and replace(result.reshape(out.shape), dtype=FLOAT32, is_wide=False)

    def _stays_in_range(self, call: Call, x: Tensor) -> bool:
        """DL16 holds the square of any float16, but not that of any value of its own."""
        if call.name == "aten.exp":  # That of a segment's sum is a decay.
            name, args = x.producer or ("", ())
            return name == _FILL and (args[0].producer or ("",))[0] == _CUMSUM
        is_square = "pow" in call.name or call.args[1:2] == call.args[:1]
        return not is_square or call.args[0] in self._widened


def _needed_in_full(function: AtenFunction) -> set[Slot]:
    """Gives the values whose every bit may show. A product rounds its operands in any case."""
    makers = {x: call for call in function.calls for x in call.results}

    def is_decay(call: Call) -> bool:
        fill = makers.get(call.args[0]) if call.name == "aten.exp" else None
        sums = makers.get(fill.args[0]) if fill and fill.name == _FILL else None
        return sums is not None and sums.name == _CUMSUM

    needed = {x for x in function.results if x.dtype == FLOAT32}
    for call in reversed(function.calls):
        op = op_named(call.name)
        if isinstance(op.dims, Product | Convolution):
            needed.difference_update(call.results)
            continue
        is_steady = op.lazy or isinstance(op.dims, Cast) or call.name in _STEADY or is_decay(call)
        if not is_steady or not needed.isdisjoint(call.results):
            needed.update(x for x in leaves(call.args, Slot) if x.dtype == FLOAT32)
    return needed


def _may_round(args: Sequence[object]) -> bool:
    """Tells whether an op's numbers fit DL16, and nearly all its data is in 16 bits already."""
    low, high = NORMAL_RANGES[DL16]
    numbers = (abs(x) for x in args if isinstance(x, int | float) and x and not isinf(x))
    floats = [x for x in leaves(args, Tensor) if x.dtype.kind != "b"]
    if not all(low <= x <= high for x in numbers) or any(
        x.dtype not in (FLOAT16, FLOAT32) for x in floats
    ):
        return False
    # What the host prepares may be a mask, whose lowest values need all of float32's range.
    if any(x.host and x.on_host and (x.host.ready is not Ready.LOAD or not x.rank) for x in floats):
        return False
    # These are the sizes of the device's operands, by whether they are held in 16 bits.
    sizes = {True: [0], False: [0]}
    for x in (x for x in floats if not x.on_host):
        sizes[x.view.buffer.format in (F16, DL16)].append(prod(x.shape))
    return max(sizes[True]) > 0 and max(sizes[True]) >= SMALL_SHARE * max(sizes[False])


def _segment_sums(x: Tensor, dim: object) -> Tensor | None:
    """Gives the running sums of a masked broadcast, as a product with a triangle of ones.

    That is how a chunked state-space layer finds the decay from each token to each later one. No
    sum is taken from another, so each keeps its own ten bits, however far the decay has gone.
    """
    name, args = x.producer or ("", ())
    if name != _FILL or args[2] != 0 or not isinstance(dim, int) or x.rank < 2:
        return None
    terms, mask, size = args[0], args[1], x.shape[dim]
    if terms.on_host or 2 * terms.view.distinct > prod(x.shape) or size > LONGEST_SEGMENT:
        return None
    rows = where(mask, 0, in_dl16(terms.compact()).expand(x.shape)).movedim(dim, -1)
    positions = arange(x, 0, size)
    triangle = (positions.unsqueeze(1) <= positions).to(FLOAT16)
    return times_constant(rows, triangle).movedim(-1, dim)


def _product(a: Tensor, b: Tensor) -> Tensor | None:
    return matmul(a, b) if min(a.rank, b.rank) > 1 else None


def _mean(x: Tensor, dims: Sequence[int] | None, *_: object) -> Tensor | None:
    return reduce("mean", x, dims) if dims and 0 not in x.shape else None


_FORMS: dict[str, Callable[..., Tensor | None]] = {
    "aten.mul.Tensor": lambda a, b: a * b,
    "aten.add.Tensor": lambda a, b, alpha: a + b * alpha,
    "aten.pow.Tensor_Scalar": lambda x, exponent: x * x if exponent == 2 else None,
    "aten.cat": lambda parts, dim: (
        concatenate(parts, dim) if all(prod(x.shape) for x in parts) else None
    ),
    "aten.pad": pad,
    "aten.constant_pad_nd": constant_pad,
    "aten.mean.dim": _mean,
    _FILL: lambda x, mask, value: where(mask, value, x),
    **dict.fromkeys(("aten.bmm", "aten.matmul", "aten.mm"), _product),
    **{f"aten.{n}": partial(pointwise, n) for n in ("silu", "sigmoid", "exp")},
    "aten.rsqrt": rsqrt,
}
_STEADY = {*_FORMS, _CUMSUM} - {"aten.exp"}
_STEADY |= {f"aten.{name}" for name in ("div.Tensor", "neg", "sqrt", "sum.dim_IntList", "tanh")}
_STEADY |= {f"aten.{name}" for name in ("relu", "where.self", "tril", "triu", "stack")}
"""The ops whose results are about as exact as their operands."""
