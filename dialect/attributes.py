"""The `ktir` dialect's types and attributes, and the plain values that they stand for.

MLIR keeps one copy of each attribute, so both directions are cached: a model's hundredth
layer costs a dictionary look-up for each op.
"""

import re
from math import prod
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from torch_mlir import ir
from torch_mlir.dialects import ext

from ktir.compute import Access, Advance, Choice, Subscript
from ktir.dialect.affine import evaluate, linear_form
from ktir.dialect.bindings import from_attribute, to_attribute
from ktir.errors import Error
from ktir.layout import Layout
from ktir.machine.dci import Nest
from ktir.machine.fold import Digits, Fold
from ktir.machine.formats import DL16, FORMATS, Format
from ktir.support.memo import memoized
from ktir.target import MAX_CORES, MAX_TRIPS


class Ktir(ext.Dialect, name="ktir"):
    pass


class DL16Type(Ktir.Type, name="dl16"):
    """The card's 16-bit float, for values that IEEE float16 might not hold."""


class LayoutAttr(Ktir.Attribute, name="layout"):
    """A tensor encoding: `device_size` and `dims`, with optional `staggered` and `padding`."""

    fields: ir.DictAttr


class FoldAttr(Ktir.Attribute, name="fold"):
    """The ranges of (core, corelet, row, time), and a map from those to a slice of each loop."""

    factors: ir.ArrayAttr
    map: Any


class LxAttr(Ktir.Attribute, name="lx"):
    """A buffer at this byte address in the scratchpad of each core."""

    address: ir.IntegerAttr


class DdrAttr(Ktir.Attribute, name="ddr"):
    """A buffer at this byte address in LPDDR5."""

    address: ir.IntegerAttr


class PlanAttr(Ktir.Attribute, name="plan"):
    """How an op is to meet its stick rule: the loop along the stick, or -1 for one element in
    each; whether its float32 data is staggered; and whether a matmul's operands trade places."""

    lane: ir.IntegerAttr
    staggered: ir.IntegerAttr
    swap: ir.IntegerAttr


class Placement(NamedTuple):
    space: str
    address: int

    @property
    def in_lx(self) -> bool:
        return self.space == "lx"


@memoized
def memory_attribute(memory: Placement) -> ir.Attribute:
    return (LxAttr if memory.in_lx else DdrAttr).get(to_attribute(memory.address))


@memoized
def read_memory(attribute: ir.Attribute | None) -> Placement:
    if not isinstance(attribute, LxAttr | DdrAttr) or (at := from_attribute(attribute.address)) < 0:
        raise Error("expects memory = #ktir.lx<address> or #ktir.ddr<address>")
    return Placement("lx" if isinstance(attribute, LxAttr) else "ddr", at)


@memoized
def plan_attribute(choice: Choice) -> ir.Attribute:
    lane = -1 if choice.lane is None else choice.lane
    return PlanAttr.get(*map(to_attribute, (lane, choice.staggered, choice.swap)))


@memoized
def read_plan(attribute: ir.Attribute) -> Choice:
    lane, staggered, swap = map(from_attribute, attribute.params)
    return Choice(None if lane < 0 else lane, bool(staggered), bool(swap))


def integers(value: object, what: str) -> tuple[int, ...]:
    """A plain value that must be a list of integers."""
    if not isinstance(value, tuple) or any(type(item) is not int for item in value):
        raise Error(f"expects {what} to be a list of integers")
    return value


class TensorInfo(NamedTuple):
    """A device tensor's type. It has a layout from the `sticks` stage on."""

    shape: tuple[int, ...]
    format: Format
    layout: Layout | None = None


@memoized
def tensor_type(shape: tuple[int, ...], format: Format) -> ir.Type:
    element = DL16Type.get() if format is DL16 else ir.Type.parse(format.name)
    return ir.RankedTensorType.get(list(shape), element)


@memoized
def layout_type(layout: Layout) -> ir.Type:
    fields: dict[str, object] = {"device_size": layout.device_size, "dims": layout.dims}
    if layout.staggered:
        fields["staggered"] = True
    if layout.padding:
        fields["padding"] = layout.padding
    element = tensor_type(layout.shape, layout.format).element_type
    encoding = LayoutAttr.get(to_attribute(fields))
    return ir.RankedTensorType.get(list(layout.shape), element, encoding)


@memoized
def tensor_info(type: ir.Type) -> TensorInfo:
    if not isinstance(type, ir.RankedTensorType) or any(size < 1 for size in type.shape):
        raise Error(f"expects a device tensor with static, positive sizes, but found {type}")
    shape, format = tuple(type.shape), FORMATS.get(str(type.element_type).removeprefix("!ktir."))
    if format is None:
        raise Error(f"expects elements in one of {', '.join(FORMATS)}, not {type.element_type}")
    if type.encoding is None:
        return TensorInfo(shape, format)
    if not isinstance(type.encoding, LayoutAttr):
        raise Error(f"expects a #ktir.layout encoding, but found {type.encoding}")
    fields = from_attribute(type.encoding.fields)
    dims, device_size = (integers(fields.get(name), name) for name in ("dims", "device_size"))
    try:
        padding = tuple((int(dim), float(value)) for dim, value in fields.get("padding", ()))
    except (TypeError, ValueError):
        raise Error("expects padding to be a list of [dim, value] pairs") from None
    staggered = fields.get("staggered") is True
    return TensorInfo(shape, format, Layout(shape, format, dims, device_size, staggered, padding))


class HostInfo(NamedTuple):
    """A host tensor's type, which is torch-mlir's `!torch.vtensor`."""

    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]


HOST_DTYPES: dict[str, np.dtype[np.generic]] = {
    "i1": np.dtype(np.bool_),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f8E4M3FN": np.dtype(ml_dtypes.float8_e4m3fn),
    "f8E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "complex<f32>": np.dtype(np.complex64),
    "complex<f64>": np.dtype(np.complex128),
    "ui8": np.dtype(np.uint8),
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"si{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
}


@memoized
def host_type(shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> ir.Type:
    name = next(name for name, known in HOST_DTYPES.items() if known == dtype)
    return ir.Type.parse(f"!torch.vtensor<{list(shape)},{name}>")


@memoized
def host_info(type: ir.Type) -> HostInfo:
    match = re.fullmatch(r"!torch\.vtensor<\[([\d,]*)\],(.+)>", str(type))
    if not match or match[2] not in HOST_DTYPES:
        raise Error(f"expects a host tensor with a static shape and a known dtype, not {type}")
    return HostInfo(tuple(int(size) for size in match[1].split(",") if size), HOST_DTYPES[match[2]])


@memoized
def access_map(access: Access, loops: int) -> ir.Attribute:
    """The symbol s0 is an index, and s1, s2... count the trips of time loops, outermost first."""
    results, symbols = [], int(any(subscript.indirect for subscript in access))
    for subscript in access:
        expr = ir.AffineExpr.get_symbol(0) if subscript.indirect else ir.AffineExpr.get_constant(0)
        for loop, step in subscript.terms:
            expr = expr + ir.AffineExpr.get_dim(loop) * step
        for depth, step, _ in subscript.advances:
            expr, symbols = (
                expr + ir.AffineExpr.get_symbol(depth + 1) * step,
                max(symbols, depth + 2),
            )
        results.append(expr + subscript.offset)
    return ir.AffineMapAttr.get(ir.AffineMap.get(loops, symbols, results))


@memoized
def read_access(attribute: ir.Attribute, loops: int, trips: tuple[int, ...] = ()) -> Access:
    """`trips` are those of the time loops around the op."""
    if not isinstance(attribute, ir.AffineMapAttr) or attribute.value.n_dims != loops:
        raise Error(f"expects an affine map of {loops} loops, but found {attribute}")
    return tuple(_subscript(expr, loops, trips) for expr in attribute.value.results)


def _subscript(expr: ir.AffineExpr, loops: int, trips: tuple[int, ...]) -> Subscript:
    if isinstance(expr, ir.AffineSymbolExpr) and expr.position == 0:
        return Subscript(indirect=True)
    steps, offset = linear_form(expr, first_symbol=loops) or ({loops: 1}, 0)
    terms = tuple(sorted((loop, step) for loop, step in steps.items() if loop < loops))
    counters = sorted((n - loops - 1, step) for n, step in steps.items() if n > loops)
    if counters and counters[-1][0] >= len(trips):
        raise Error(f"counts trips in {expr}, but is inside {len(trips)} time loops")
    advances = tuple(Advance(depth, step, trips[depth]) for depth, step in counters)
    subscript = Subscript(terms, offset, advances=advances)
    if loops in steps or subscript.starts[0] < 0 or any(step < 1 for _, step in terms):
        raise Error(f"expects a sum of loops with positive steps, or s0, but found {expr}")
    return subscript


def digit_exprs(digits: Digits, counter: ir.AffineExpr) -> dict[int, ir.AffineExpr]:
    """Each loop's digit as an affine expression of the counter."""
    exprs, below = {}, 1
    for position, (loop, factor) in enumerate(digits):
        quotient = ir.AffineExpr.get_floor_div(counter, below)
        exprs[loop] = quotient if position == len(digits) - 1 else quotient % factor
        below *= factor
    return exprs


@memoized
def fold_attribute(fold: Fold, loops: int) -> ir.Attribute:
    zero = ir.AffineExpr.get_constant(0)
    core = digit_exprs(fold.core, ir.AffineExpr.get_dim(0))
    time = digit_exprs(fold.time, ir.AffineExpr.get_dim(3))
    results = [core.get(n, zero) + time.get(n, zero) * fold.split(n) for n in range(loops)]
    factors = (fold.cores, 1, 1, fold.trips)
    return FoldAttr.get(to_attribute(factors), to_attribute(ir.AffineMap.get(4, 0, results)))


@memoized
def read_fold(attribute: ir.Attribute, loops: int) -> Fold:
    """Recover the digits by evaluating the map, so that any spelling of a fold is accepted."""
    map = from_attribute(attribute.map) if isinstance(attribute, FoldAttr) else None
    if not isinstance(map, ir.AffineMap):
        raise Error(f"expects a #ktir.fold with an affine map, but found {attribute}")
    factors = integers(from_attribute(attribute.factors), "fold factors")
    limits = (MAX_CORES, 1, 1, MAX_TRIPS)
    if len(factors) != 4 or not all(1 <= f <= top for f, top in zip(factors, limits, strict=True)):
        raise Error(f"expects fold factors from 1 up to {list(limits)}, not {list(factors)}")
    if (map.n_dims, map.n_symbols, len(map.results)) != (4, 0, loops):
        raise Error(f"expects a fold from (core, corelet, row, time) to {loops} loops")
    core, time = np.ogrid[: factors[0], : factors[3]]

    def table(map: ir.AffineMap) -> NDArray[np.int64]:
        columns = [evaluate(expr, (core, 0, 0, time)) + 0 * core * time for expr in map.results]
        return np.reshape(columns, (loops, factors[0], factors[3]))

    slices = table(map)
    fold = Fold(_digits(slices[:, :, 0]), _digits(slices[:, 0, :]))
    if (fold.cores, fold.trips) != (factors[0], factors[3]) or not np.array_equal(
        slices, table(from_attribute(fold_attribute(fold, loops).map))
    ):
        raise Error(f"has a fold that does not count through its slices once each: {map}")
    return fold


def _digits(slices: NDArray[np.int64]) -> Digits:
    """Guess the digits of a counter from the slice that each loop takes at each of its values."""
    moving = [
        (int(np.argmax(row != row[0])), loop, len(set(row))) for loop, row in enumerate(slices)
    ]
    return tuple((loop, factor) for first, loop, factor in sorted(moving) if first)


@memoized
def dci_attribute(nests: tuple[Nest, ...]) -> ir.Attribute:
    return to_attribute([nest._asdict() for nest in nests])


@memoized
def read_dci(attribute: ir.Attribute) -> tuple[Nest, ...]:
    nests = []
    for fields in from_attribute(attribute):
        if not isinstance(fields, dict) or sorted(fields) != sorted(Nest._fields):
            raise Error(f"expects each nest to have {', '.join(Nest._fields)}")
        nest = Nest(**fields)
        lists = [integers(values, "a nest's sizes and strides") for values in nest[:3]]
        numbers = sum(lists, integers(nest[3:], "a nest's offsets"))
        if len({len(values) for values in lists}) > 1 or min(numbers) < 0 or not prod(nest.sizes):
            raise Error("expects each nest to have two strides for each size, and none negative")
        nests.append(nest)
    return tuple(nests)
