"""Work next to a linear layer that a change to its weights, at load time, makes cheaper."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from math import prod

from ktir.compute import Choice
from ktir.dialect.aten import Slot
from ktir.machine.formats import F16
from ktir.passes.torch_to_ktir.dims import Pointwise
from ktir.passes.torch_to_ktir.dtypes import FLOAT16, FLOAT32
from ktir.passes.torch_to_ktir.narrow import in_dl16
from ktir.passes.torch_to_ktir.quantize import scheme_for
from ktir.passes.torch_to_ktir.table import OPS, idiom, op_named
from ktir.passes.torch_to_ktir.tensor import Operand, Tensor
from ktir.passes.torch_to_ktir.values import Computed, Ready

LINEAR, _MUL = "aten.linear", "aten.mul.Tensor"
SHARING_ROWS = 4
"""A large matmul is quickest when about this many cores share each of its rows."""
MOST_PARTS, PART_OF_LX = 8, 0.3
"""A layer is cut into at most so many parts, each within this share of LX. The rest of LX holds the
layer's input, its other hidden values and the residual stream."""


def _is_weight(x: object, rank: int) -> bool:
    is_loaded = isinstance(x, Tensor) and x.host is not None and x.host.ready is Ready.LOAD
    return is_loaded and isinstance(x, Tensor) and (x.rank, x.dtype) == (rank, FLOAT16)


def _is_plain(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether a linear layer has weights of float16 that stay so."""
    has_weights = _is_weight(weight, 2) and (bias is None or _is_weight(bias, 1))
    return has_weights and not scheme_for(x, weight.transpose())


def _times(weight: Tensor, factor: Operand) -> Tensor:
    """Scales a weight on the host. The result stays float32, as it may overflow float16."""
    return weight.to(FLOAT32) * factor


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, out: Slot) -> Tensor:
    """Lowers a linear layer. A weight that `_times` has changed goes to the device as DL16."""
    if weight.dtype == FLOAT32:
        weight = replace(in_dl16(weight), is_wide=False)
    return OPS[LINEAR].result(x, weight, bias, out=out)


@contextmanager
def _in_place_of(x: Tensor) -> Iterator[None]:
    """Gives new ops the module and the line of the op that made a tensor."""
    builder, before = x.builder, x.builder.origin
    builder.origin = replace(getattr(x.view.buffer, "origin", before))
    try:
        yield
    finally:
        builder.origin = before


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = Slot((*x.shape[:-1], weight.shape[0]), x.dtype)
    return _in_parts(x, weight, bias, out) or _product(x, weight, bias, out)


@idiom("mul.Tensor")
def multiplier(x: Operand, factor: Operand, *, out: Slot) -> Tensor | None:
    """Under `fast_math`, `linear(x, w) * c` is `linear(x, w * c)`, which rounds the weight again.

    A factor far from 1 could take a weight out of the range of DL16.
    """
    if not isinstance(x, Tensor):
        return multiplier(factor, x, out=out) if isinstance(factor, Tensor) else None
    name, args = x.producer or ("", ())
    if name != LINEAR or not x.builder.options.fast_math or isinstance(factor, Tensor):
        return None
    if not _is_plain(*args) or not 1 / 16 <= abs(factor) <= 16:
        return None
    rows, weight, bias = args
    with _in_place_of(x):
        return _linear(rows, _times(weight, factor), bias and _times(bias, factor).to(bias.dtype))


@idiom("linear")
def gain(x: Tensor, weight: Tensor, bias: Tensor | None, *, out: Slot) -> Tensor | None:
    """Under `fast_math`, a norm's gain goes into the columns of the layers that read the norm."""
    name, args = x.producer or ("", ())
    if name != _MUL or not x.builder.options.fast_math or not _is_plain(x, weight, bias):
        return None
    for gains, rows in args, args[::-1]:
        fits = isinstance(rows, Tensor) and (rows.shape, rows.dtype) == (x.shape, x.dtype)
        if fits and _is_weight(gains, 1):
            return _linear(rows, _times(weight, gains), bias)
    return None


@idiom("linear")
def in_parts(x: Tensor, weight: Tensor, bias: Tensor | None, *, out: Slot) -> Tensor | None:
    """Takes a wide feed-forward layer as several narrow ones, each of which stays in LX.

    Programs that share their weights must cut them alike, so those do without this. So does the
    baseline planner, which would not keep the parts in LX, and would only be slower for them.
    """
    return _in_parts(x, weight, bias, out) if _is_plain(x, weight, bias) else None


def _in_parts(x: Tensor, weight: Tensor, bias: Tensor | None, out: Slot) -> Tensor | None:
    builder, (*rows, width) = x.builder, x.shape
    share = 2 * prod(rows) * width * SHARING_ROWS / builder.target.cores / builder.target.lx_bytes
    sticks, rest = divmod(width, SHARING_ROWS * F16.lanes)
    counts = [n for n in range(2, MOST_PARTS + 1) if sticks % n == 0 and share / n <= PART_OF_LX]
    if builder.options.shares_weights or rest or share <= 3 / 4 or not counts:
        return None
    if builder.options.planner == "baseline" or not _has_own_columns(x):
        return None
    total, size, first = None, width // counts[0], len(builder.steps)
    for start in range(0, width, size):
        product = _product(_columns(x, start, size).wide(), weight.slice(1, start, size), None, out)
        total = product if total is None else total + product
    for step in builder.steps[first:]:  # The parts fit only if the cores share rows, as usual.
        if isinstance(step, Computed) and step.compute.opfunc.name == "batchmatmul":
            builder.choices[step] = Choice(next(iter(step.compute.roles().n), None))
    assert total is not None
    return total if bias is None else total + bias


def _has_own_columns(x: Tensor) -> bool:
    """Whether each column follows from some rows of weights, by way of pointwise ops alone."""
    name, args = x.producer or ("", ())
    if name == LINEAR:
        return _is_plain(*args)
    tensors = [each for each in args if isinstance(each, Tensor)]
    is_pointwise = type(op_named(name).dims) is Pointwise and not op_named(name).lazy
    are_alike = all((each.shape, each.dtype) == (x.shape, x.dtype) for each in tensors)
    return is_pointwise and are_alike and all(_has_own_columns(each) for each in tensors)


def _columns(x: Tensor, start: int, count: int) -> Tensor:
    """Computes some columns of `x` afresh, from just the rows of weights that lead to them."""
    assert x.producer is not None
    (name, args), out = x.producer, Slot((*x.shape[:-1], count), x.dtype)
    if name == LINEAR:
        rows, *weights = args
        parts = [each and each.slice(0, start, count) for each in weights]
        with _in_place_of(x):
            return gain(rows, *parts, out=out) or OPS[name].result(rows, *parts, out=out)
    parts = [_columns(each, start, count) if isinstance(each, Tensor) else each for each in args]
    with _in_place_of(x):
        return op_named(name).result(*parts, out=out, builder=x.builder).to(x.dtype)
