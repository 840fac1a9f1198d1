"""The tensors that rules compute with. Views and widening casts are lazy, and record no op."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from math import prod
from operator import mul
from typing import Any

import numpy as np
from propcache.api import cached_property

from ktir.dialect.verifiers import MAX_LOOPS
from ktir.machine.formats import DL16, F16, F32, Format
from ktir.opfuncs import OPFUNCS
from ktir.passes.torch_to_ktir.builder import Builder, storage_shape
from ktir.passes.torch_to_ktir.dtypes import (
    BOOL,
    DEVICE_FLOATS,
    FLOAT32,
    FLOAT64,
    INT64,
    SCALAR_TYPES,
    DType,
    is_integral,
    result_dtype,
)
from ktir.passes.torch_to_ktir.values import Host, NoLowering, Ready, Shape, Upload
from ktir.passes.torch_to_ktir.view import View, common_loops, flat


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value of the model. Arithmetic on it broadcasts and promotes as PyTorch's does."""

    builder: Builder
    shape: Shape
    dtype: DType
    view: View
    """Where the device finds the value. The buffer may be in a narrower format than the dtype's."""
    host: Host | None = None
    """The same value on the host, if it is there."""
    is_wide: bool = False
    """Whether float16 results that follow from this tensor are held in DL16, for its range."""
    producer: tuple[str, tuple[Any, ...]] | None = None
    """The op that gave the value, with its arguments, if one op or only linear layers read it."""

    @classmethod
    def of(cls, builder: Builder, host: Host) -> "Tensor":
        # State keeps its shape on the device, so that it can be written back.
        stored = host.shape if host.mutated or 0 in host.shape else storage_shape(host.shape)
        view = View.of(builder.upload(host, stored), host.shape)
        return cls(builder, host.shape, host.dtype, view, host)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def on_host(self) -> bool:
        """Tells whether the host may work on this, as on weights, constants and indices."""
        return self.host is not None and (self.host.ready <= Ready.PREP or self.host.is_index)

    @property
    def format(self) -> Format:
        """Returns the format of results that are computed from this tensor."""
        if self.view.buffer.format.is_narrow:  # such data is only ever gathered or scattered
            return self.view.buffer.format
        format = self.builder.format_of(self.dtype)
        return DL16 if self.is_wide and format is F16 else format

    def dim(self, dim: int) -> int:
        """Resolves a dim that may count from the end. As in PyTorch, rank 0 accepts 0 and -1."""
        return range(max(self.rank, 1))[dim]

    def with_view(self, view: View) -> "Tensor":
        """Returns a tensor of the same dtype with this view, which only the device has.

        So `x.with_view(x.view)` keeps the host from doing any of the work on `x`.
        """
        return Tensor(self.builder, view.shape, self.dtype, view, None, self.is_wide)

    def full(self, shape: Sequence[int], number: float, dtype: DType | None = None) -> "Tensor":
        """Returns a constant, which has this tensor's dtype by default."""
        return full(self.builder, shape, number, dtype or self.dtype)

    def aten(self, name: str, *args: object, shape: Shape, dtype: DType | None = None) -> "Tensor":
        """Have the host call an ATen op on this tensor and others that are `on_host`."""
        hosts = tuple(arg.host if isinstance(arg, Tensor) else arg for arg in (self, *args))
        return Tensor.of(self.builder, self.builder.aten(name, hosts, shape, dtype or self.dtype))

    # Formats

    def wide(self) -> "Tensor":
        """Marks the tensor so that float16 results from it are DL16, whose range holds squares."""
        return replace(self, is_wide=True, producer=None)

    def precise(self) -> "Tensor":
        """Widens to float32, for a formula whose steps lose too much in 16 bits.

        Integers, and any tensor under `fast_math`, are only marked as `wide`.
        """
        keeps = self.builder.options.fast_math or is_integral(self.dtype)
        return self.wide() if keeps else self.to(FLOAT32)

    def to(self, dtype: DType) -> "Tensor":
        if dtype == self.dtype and not self.is_wide:
            return self
        builder, exact = self.builder, self.dtype in DEVICE_FLOATS and dtype == FLOAT32
        if self.on_host and dtype != self.dtype:
            tensor = self.compact()
            code = SCALAR_TYPES[dtype]
            cast = tensor.aten(
                "to.dtype", code, False, False, None, shape=tensor.shape, dtype=dtype
            )
            return (replace(cast, view=tensor.view) if exact else cast).expand(self.shape)
        if dtype == BOOL and self.dtype != BOOL:
            return pointwise("notequal", self, 0)
        if is_integral(dtype) and not is_integral(self.dtype):
            raise NoLowering("the device has no casts to integers")
        view, format = self.view, builder.format_of(dtype)
        held = format is F32 or self.dtype == BOOL or (view.buffer.format, format) == (DL16, F16)
        if not held or (format is not F32 and builder.is_fresh(view.buffer)):
            view = builder.convert(view, format)
        return Tensor(builder, self.shape, dtype, view, self.host if dtype == self.dtype else None)

    def operand(self, format: Format) -> View:
        """Returns the view for an op whose result has this format. 16-bit formats mix freely."""
        if self.view.buffer.format.bits == format.bits:
            return self.view
        return self.builder.convert(self.view, format)

    # Views

    def permute(self, order: Iterable[int]) -> "Tensor":
        dims = tuple(self.dim(dim) for dim in order)
        if dims == tuple(range(self.rank)):
            return self
        shape = tuple(self.shape[dim] for dim in dims)
        return self._viewed(self.view.permute(dims), shape, "permute", dims)

    def transpose(self, a: int = -2, b: int = -1) -> "Tensor":
        swap = {self.dim(a): self.dim(b), self.dim(b): self.dim(a)}
        return self.permute(swap.get(dim, dim) for dim in range(self.rank))

    def movedim(self, source: int, target: int) -> "Tensor":
        order = [dim for dim in range(self.rank) if dim != self.dim(source)]
        order.insert(self.dim(target), self.dim(source))
        return self.permute(order[: self.rank])

    def expand(self, sizes: Sequence[int]) -> "Tensor":
        if (shape := tuple(sizes)) == self.shape:
            return self
        return self._viewed(self.view.expand(shape), shape, "expand", shape, False)

    def flatten(self) -> "Tensor":
        return self.reshape([prod(self.shape)])

    def reshape(self, sizes: Sequence[int]) -> "Tensor":
        if (shape := tuple(sizes)) == self.shape:
            return self
        if prod(shape) != prod(self.shape):
            raise ValueError(f"cannot reshape {list(self.shape)} to {list(shape)}")
        view, buffer = None if 0 in shape else self.view.reshape(shape), self.view.buffer
        is_free = isinstance(buffer, Upload) and not (buffer.host.mutated or buffer.is_table)
        if isinstance(buffer, Upload) and is_free and self.view.is_row_major:
            stored = shape if 0 in shape else storage_shape(shape)
            view = View.of(self.builder.upload(buffer.host, stored, buffer.format), shape)
        if view is None and not self.on_host:
            # Copy into the dims that the two shapes have in common, which both can split.
            cuts = sorted({1, *accumulate(shape, mul)} & {1, *accumulate(self.shape, mul)})
            merged = self.view.regroup(tuple(b // a for a, b in pairwise(cuts)))
            view = self.builder.dense(merged).regroup(shape)
        return self._viewed(view, shape, "reshape", shape)

    def unsqueeze(self, dim: int) -> "Tensor":
        at = range(self.rank + 1)[dim]
        return self.reshape((*self.shape[:at], 1, *self.shape[at:]))

    def slice(self, dim: int, start: int, count: int, step: int = 1) -> "Tensor":
        """Takes `count` elements of a dim, from `start`."""
        dim = self.dim(dim)
        if count == self.shape[dim]:
            return self
        shape = (*self.shape[:dim], count, *self.shape[dim + 1 :])
        if 0 in shape:
            return self.full(shape, 0)
        view = self.view.slice(dim, start, count, step)
        if view is None and not self.on_host:
            ahead = self.movedim(dim, -1).merged(-1)
            view = ahead.movedim(-1, dim).view.slice(dim, start, count, step)
        stop = start + (count - 1) * step + 1
        return self._viewed(view, shape, "slice.Tensor", dim, start, stop, step)

    def select(self, dim: int, index: int) -> "Tensor":
        dim = self.dim(dim)
        row = self.slice(dim, range(self.shape[dim])[index], 1)
        return row.reshape(self.shape[:dim] + self.shape[dim + 1 :])

    def compact(self, keep: Sequence[int] = ()) -> "Tensor":
        """Cuts each dim that is only a broadcast down to size 1, except those to `keep`."""
        tensor = self
        for dim, size in enumerate(self.shape):
            if size > 1 and dim not in keep and not self.view.moves(dim):
                tensor = tensor.slice(dim, 0, 1)
        return tensor

    def dense(self) -> "Tensor":
        """Returns the tensor in a buffer of its own shape, by a copy if need be."""
        if self.on_host and self.host is not None and not self.view.broadcasts:
            return replace(Tensor.of(self.builder, self.host), is_wide=self.is_wide)
        return self.with_view(self.builder.dense(self.view))

    def stored_as(self, stored: Shape, format: Format) -> View:
        """Returns a view as `operand` does, but row-major in a buffer of the shape `stored`."""
        view = self.operand(format)
        if self.on_host and self.host is not None:
            return View.of(self.builder.upload(self.host, stored, view.buffer.format), self.shape)
        if (
            isinstance(buffer := view.buffer, Upload)
            and view.is_row_major
            and not buffer.host.mutated
        ):
            return View.of(self.builder.upload(buffer.host, stored, buffer.format), self.shape)
        return self.builder.dense(view, stored)

    def merged(self, *dims: int) -> "Tensor":
        """Returns a copy in which each of these dims is one axis. Other dims stay as they are."""
        whole = [self.dim(dim) for dim in dims]
        loops = [
            (self.shape[dim],) if dim in whole else tuple(axis.size for axis in axes)
            for dim, axes in enumerate(self.view.dims)
        ]
        split = self.reshape(flat(loops))
        keep = [len(flat(loops[:dim])) for dim in whole]
        return split.compact(keep).dense().expand(split.shape).reshape(self.shape)

    def _viewed(self, view: View | None, shape: Shape, name: str, *args: object) -> "Tensor":
        if not self.on_host:
            assert view is not None
            return Tensor(self.builder, shape, self.dtype, view, None, self.is_wide)
        host = self.builder.aten(name, (self.host, *args), shape, self.dtype)
        # The host cuts and regroups a tensor for nothing, so only order and broadcasts stay lazy.
        if view is None or not (view.broadcasts or view.is_permutation):
            view = Tensor.of(self.builder, host).view
        return Tensor(self.builder, shape, self.dtype, view, host, self.is_wide)

    # Arithmetic

    def _unscaled_by(self, factor: "Operand") -> bool:
        return isinstance(factor, int | float) and factor == 1 and not is_integral(self.dtype)

    def __neg__(self) -> "Tensor":
        return pointwise("neg", self)

    def __add__(self, other: "Operand") -> "Tensor":
        return pointwise("add", self, other)

    def __sub__(self, other: "Operand") -> "Tensor":
        return pointwise("sub", self, other)

    def __mul__(self, other: "Operand") -> "Tensor":
        return self if self._unscaled_by(other) else pointwise("mul", self, other)

    def __truediv__(self, other: "Operand") -> "Tensor":
        return self if self._unscaled_by(other) else pointwise("realdiv", self, other)

    def __rsub__(self, other: float) -> "Tensor":
        return pointwise("sub", other, self)

    def __rtruediv__(self, other: float) -> "Tensor":
        return pointwise("realdiv", other, self)

    def __lt__(self, other: "Operand") -> "Tensor":
        return pointwise("lesserthan", self, other)

    def __le__(self, other: "Operand") -> "Tensor":
        return pointwise("lesserequal", self, other)

    def __gt__(self, other: "Operand") -> "Tensor":
        return pointwise("greaterthan", self, other)

    def __ge__(self, other: "Operand") -> "Tensor":
        return pointwise("greaterequal", self, other)

    __radd__, __rmul__ = __add__, __mul__


Operand = Tensor | float

COMPARISONS = {
    "equal": "eq.Tensor",
    "notequal": "ne.Tensor",
    "lesserthan": "lt.Tensor",
    "lesserequal": "le.Tensor",
    "greaterthan": "gt.Tensor",
    "greaterequal": "ge.Tensor",
}
_HOST_FORMS: dict[str, tuple[str, *tuple[int, ...]]] = {
    "add": ("add.Tensor", 1),
    "sub": ("sub.Tensor", 1),
    "mul": ("mul.Tensor",),
    "realdiv": ("div.Tensor",),
    "where3": ("where.self",),
    **{name: (name,) for name in ("neg", "sqrt", "rsqrt", "reciprocal", "maximum", "minimum")},
    **{name: (aten,) for name, aten in COMPARISONS.items()},
}
"""The ATen op, with its last arguments, for an OpFunc on operands that are all `on_host`."""
_CLOSED = {"add", "sub", "mul", "neg", "abs", "floor", "maximum", "minimum", "clip", "where3"}
"""The OpFuncs that take integers to integers."""


def full(builder: Builder, shape: Sequence[int], number: float, dtype: DType) -> Tensor:
    """Returns a constant. Literals in the IR come in three dtypes, from which the host casts."""
    wide = INT64 if is_integral(dtype) else FLOAT32 if dtype.itemsize <= 4 else FLOAT64
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = np.asarray(number).astype(dtype).real.astype(wide).item()
    host = builder.literal(rounded, wide)
    if dtype != wide:
        host = builder.aten("to.dtype", (host, SCALAR_TYPES[dtype], False, False, None), (), dtype)
    upload = builder.upload(builder.literal(rounded, FLOAT32), (), builder.format_of(dtype))
    return Tensor(builder, (), dtype, View.of(upload), host).expand(shape)


def suits_host(tensors: Sequence[Tensor]) -> bool:
    """Whether the host may combine them: all are `on_host`, and no input meets a weight matrix."""
    hosts = [tensor.host for tensor in tensors if tensor.on_host and tensor.host]
    mixed = any(host.learned for host in hosts) and any(host.ready > Ready.LOAD for host in hosts)
    return len(hosts) == len(tensors) and not mixed


def pointwise(
    name: str, *operands: Operand, constants: Sequence[float] = (), dtype: DType | None = None
) -> Tensor:
    """Apply a pointwise OpFunc. On weights and constants alone, the host does so at load time.

    The result is rounded to `dtype`, by default the promoted one. An OpFunc that has no float32
    form narrows to DL16, so the rules that are exact in float32 do without those.
    """
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    builder, opfunc = tensors[0].builder, OPFUNCS[name]
    shape = np.broadcast_shapes(*(tensor.shape for tensor in tensors))
    tests = 1 if name == "where3" else 0
    dtype = dtype or result_dtype(operands[tests:])
    if is_integral(dtype) and name not in _CLOSED and name not in COMPARISONS:
        dtype = FLOAT32
    result = BOOL if name in COMPARISONS else dtype
    wide = any(tensor.is_wide for tensor in tensors)

    if name in _HOST_FORMS and suits_host(tensors):
        aten, *last = _HOST_FORMS[name]
        first, *rest = (
            x.compact() if isinstance(x, Tensor) else full(builder, (), x, dtype) for x in operands
        )
        moving = np.broadcast_shapes(*(tensor.shape for tensor in (first, *rest)))
        tensor = first.aten(aten, *rest, *last, shape=moving, dtype=result).expand(shape)
        return replace(tensor, is_wide=wide)

    format = builder.format_of(dtype)
    if (wide and format is F16) or (format is F32 and not opfunc.float32):
        format = DL16
    views = [
        x.operand(format) if isinstance(x, Tensor) else builder.scalar(x, format) for x in operands
    ]
    views = align(builder, [view.expand(shape) for view in views])
    view = builder.apply(opfunc, views, format, constants=constants).regroup(shape)
    return Tensor(builder, shape, result, view, None, wide and result != BOOL)


def align(builder: Builder, views: Sequence[View]) -> list[View]:
    """Regroups views of one shape so that one op can walk them, with copies if need be.

    Afterwards each dim has at most one axis, and there are at most `MAX_LOOPS` dims.
    """
    loops = common_loops(views)
    if loops is None or len(flat(loops)) > MAX_LOOPS:
        stored = storage_shape(views[0].shape)
        views = [builder.dense(v) if any(a.dim is not None for a in v.axes) else v for v in views]
        return [view.regroup(stored) for view in views]
    return [view.regroup(flat(loops)) for view in views]


def where(test: Tensor, a: Operand, b: Operand) -> Tensor:
    return pointwise("where3", test, a, b)
