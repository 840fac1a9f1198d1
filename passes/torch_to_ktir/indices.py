"""Makes sure that indices are in range: by proof where it can, and otherwise by a test on the host.

The device holds the integers that it makes as floats. `argmax` over 8 elements lies in 0..7, so
`2 * argmax + 1` lies in 1..15, and may pick from 16 rows as it is. To pick from 10 rows it is
clipped, so that no core strays, and the call fails if the host then finds that one was over 9.
"""

from collections.abc import Sequence
from math import inf, prod
from typing import Any, NamedTuple

import numpy as np

from ktir.dialect.aten import Call, Slot
from ktir.passes.torch_to_ktir.bounds import EXACT, KEEPING
from ktir.passes.torch_to_ktir.dtypes import BOOL, FLOAT16, INT32, INT64, is_integral
from ktir.passes.torch_to_ktir.tensor import COMPARISONS, Tensor, pointwise, where
from ktir.passes.torch_to_ktir.values import Computed, DeviceValue, Host, HostWork, Upload

EXACT_IN_16_BITS = 256


class Range(NamedTuple):
    low: float = -inf
    high: float = inf

    def within(self, start: float, stop: float) -> bool:
        return start <= self.low and self.high < stop


def range_of(x: Tensor) -> Range:
    """Returns bounds on every element of a tensor of integers, from the ops that made it."""
    known, pending = x.builder.ranges, list[Any]([x.view.buffer])
    while pending:  # chains of ops are too long for recursion
        if (value := pending[-1]) not in known:
            name, sources = _made_by(value)
            if missing := [source for source in sources if source not in known]:
                pending += missing
                continue
            known[value] = _range(value, name, [Range(*known[source]) for source in sources])
        pending.pop()
    return Range(*known[x.view.buffer])


def _made_by(value: DeviceValue | Host | float) -> tuple[str, Sequence[Any]]:
    """Returns the op that gives a value, and the operands on which the value's range depends."""
    match value:
        case Upload():
            return "identity", [value.host]
        case Computed():
            name, inputs = value.compute.opfunc.name, value.operands[: len(value.compute.inputs)]
            if name in COMPARISONS:
                return name, []
            filled = value.into is not None and type(value.into) is not DeviceValue
            return name, [*inputs[name == "where3" :], *[value.into] * filled]
        case Host(source=HostWork(call=call)):
            name = call.name.split(".")[1]
            numbers = [arg for arg in call.args if isinstance(arg, Host | int | float)]
            if name in ("add", "sub", "mul") and value.dtype in (INT32, INT64):
                return name, numbers
            if name in ("reshape", "expand", "permute", "slice"):
                return "identity", numbers[:1]
            if name == "to" and is_integral(call.args[0].dtype) and value.dtype.itemsize > 1:
                return "identity" if value.dtype.itemsize > 2 else "narrowing", numbers[:1]
            return "arange" if name == "arange" else "", []
    return "", []


def _range(value: DeviceValue | Host | float, name: str, sources: list[Range]) -> Range:
    if isinstance(value, int | float):
        return Range(value, value)
    if name in COMPARISONS or (isinstance(value, Host) and value.dtype == BOOL):
        return Range(0, 1)
    if isinstance(value, Host) and value.literal is not None and value.literal.size:
        return Range(float(value.literal.min()), float(value.literal.max()))
    if isinstance(value, Host) and isinstance(value.source, HostWork) and name == "arange":
        call = value.source.call
        start = call.args[0] if "start" in call.name else 0
        step = call.args[2] if call.name.endswith("step") else 1
        return Range(*sorted([start, start + step * (prod(value.shape) - 1)]))
    if isinstance(value, Computed) and name == "sum":
        terms = prod(value.compute.sizes[loop] for loop in value.compute.reduced)
        return _arithmetic("mul", sources[0], Range(terms, terms))
    if isinstance(value, Computed) and name == "clip":
        least, most = value.compute.constants
        return Range(*(min(max(end, least), most) for end in sources[0]))
    if name in ("add", "sub") and len(sources) == 3:  # the last is alpha
        return _arithmetic(name, sources[0], _arithmetic("mul", *sources[1:]))
    return _arithmetic(name, *sources) if sources else Range()


def _arithmetic(name: str, first: Range, *others: Range) -> Range:
    lows, highs = zip(first, *others, strict=True)
    corners = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "realdiv": np.divide}
    if name in corners and len(others) == 1:
        with np.errstate(all="ignore"):
            ends = corners[name].outer(first, others[0])
        has_pole = name == "realdiv" and others[0].low <= 0 <= others[0].high
        return Range() if has_pole or np.isnan(ends).any() else Range(ends.min(), ends.max())
    match name:
        case "maximum":
            return Range(max(lows), max(highs))
        case "minimum":
            return Range(min(lows), min(highs))
        case "neg":
            return Range(-first.high, -first.low)
        case "abs" | "absmax":
            return Range(0, max(-first.low, first.high))
        case "floor":
            return Range(*np.floor(first))
        case "relufwd":
            return Range(*np.maximum(first, 0))
        case "narrowing" if first.within(0, EXACT_IN_16_BITS):
            return first
    return Range(min(lows), max(highs)) if name in KEEPING else Range()


def on_host(index: Tensor) -> Tensor:
    """Brings indices to the host, by a graph break if the device computes them."""
    if index.on_host:
        return index
    builder = index.builder
    download = index.host or builder.download(index.view, index.dtype)
    results = [Slot(index.shape, index.dtype)]
    call = Call("aten.clone", (download, None), results, builder.origin.location)
    return Tensor.of(builder, builder.result_of(call, "its indices are computed on the device"))


def clipped(index: Tensor, size: int) -> Tensor:
    """Clips indices into a dim of this size, for a rule that knows their range but has no proof."""
    if index.on_host:
        return index.aten("clamp", 0, size - 1, shape=index.shape)
    if range_of(index).within(0, size):
        return index
    return pointwise("clip", index, constants=(0, size - 1))


def checked(index: Tensor, size: int, wraps: bool = False) -> Tensor:
    """Returns indices that lie in a dim of this size, and has the call fail if any did not.

    With `wraps`, a negative index counts from the end.
    """
    index = (index if size <= EXACT else on_host(index)).to(INT64)
    shape, index = index.shape, index.compact()
    found = range_of(index)
    if not found.within(-size * wraps, size):
        builder = index.builder
        host = index.host or builder.download(index.view, index.dtype)
        line = builder.aten("reshape", (host, (prod(index.shape),)), (prod(index.shape),), INT64)
        # The host tests them by indexing a row of that size, which fails if one is out of range.
        row = index.full([size], 0, BOOL).host
        name, args = (
            ("index.Tensor", (row, (line,))) if wraps else ("gather", (row, 0, line, False))
        )
        builder.checks.append(builder.aten(name, args, line.shape, BOOL))
    if wraps and found.low < 0:
        index = where(index < 0, index + size, index)
    return (index if index.on_host else clipped(index, size)).expand(shape)


def require(test: Tensor, message: str) -> None:
    """Has each call fail with a message, unless the host finds the test true throughout."""
    builder = test.builder
    host = test.host or builder.download(test.view, test.dtype)
    builder.checks.append(builder.aten("ktir.required", (host, host, message), test.shape, BOOL))


def same(a: Tensor, b: Tensor, size: int) -> Tensor:
    """Compares two tensors of positions below `size`, in 16 bits if they are small enough."""
    formats = {x.view.buffer.format.bits for x in (a, b) if not x.on_host}
    if size <= EXACT_IN_16_BITS and formats == {16}:
        a, b = a.to(FLOAT16), b.to(FLOAT16)
    return pointwise("equal", a, b)
