"""Where each result of a call lies in memory: noted from the trace, and built again after the call.

A program computes values alone, each in an array of its own. In PyTorch a result also has strides,
and may share memory with other results, with an argument or with a tensor of the model. A later
write would show the difference, so the values are moved to where PyTorch would have had them.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import sympy
import torch
from torch import Tensor

from ktir.frontend.calling.calls import Spec
from ktir.frontend.fx_passes.functional import storages
from ktir.frontend.tensors import to_numpy, to_torch, torch_dtype
from ktir.support.memo import memoized

Size: TypeAlias = int | sympy.Expr
"""A number, or for a program whose sizes vary a formula."""

Order = tuple[int, ...]
"""A tensor's dims from the outermost in memory, without those along which it is expanded."""


class Base(NamedTuple):
    """A tensor that exists before the call, as the trace sees it."""

    kind: str
    """Either "argument" or "state"."""
    number: int
    tensor: Tensor


class Place(NamedTuple):
    """The memory of one result."""

    kind: str
    """The kind of the result's `Base`, or "new" for memory that the call allocates."""
    number: int
    """The number of the result's `Base`, or the position of the first result in that memory."""
    offset: Size
    """In elements, from the first element of the base."""
    strides: tuple[Size, ...]
    reinterprets: bool = False
    """Whether the result has another dtype than its base."""
    weight: str | None = None
    """The name by which a saved program knows the base, if that is state."""
    conjugates: bool = False
    """Whether the result is a conjugate view of its base."""

    def with_sizes(self, convert: Callable[[Size], Size | str]) -> "Place":
        return self._replace(offset=convert(self.offset), strides=tuple(map(convert, self.strides)))

    @classmethod
    def from_json(cls, described: Any, read_size: Callable[..., Size] = int) -> "Place":
        kind, number, offset, strides, reinterprets, weight, conjugates = described
        name = None if weight is None else str(weight)
        place = cls(
            str(kind), int(number), offset, strides, bool(reinterprets), name, bool(conjugates)
        )
        place = place.with_sizes(read_size)
        sizes = (*place.strides, place.offset) if kind == "new" else place.strides
        if kind not in ("new", "argument", "state") or any(type(x) is int and x < 0 for x in sizes):
            raise ValueError(f"no tensor lies at {described}")
        return place


@memoized
def order_of(spec: Spec) -> Order:
    """Returns the order of a tensor's dims in memory.

    The strides of what is computed from a tensor follow from this order, whatever gaps it has.
    """
    if 0 in spec.shape:
        return tuple(range(len(spec.shape)))
    moving = iter(
        sorted((d for d, s in enumerate(spec.strides) if s), key=lambda d: -spec.strides[d])
    )
    dims = enumerate(zip(spec.shape, spec.strides, strict=True))
    return tuple(next(moving) if step else dim for dim, (size, step) in dims if step or size == 1)


def dense_strides(shape: Sequence[int], order: Order) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim], step = step, step * max(shape[dim], 1)
    return tuple(strides)


def dense_steps(shape: Sequence[int], order: Order) -> tuple[int, ...]:
    """Returns the dense strides as a `Spec` states them, with 0 for a dim of one element."""
    strides = dense_strides(shape, order)
    return tuple(stride * (size > 1) for size, stride in zip(shape, strides, strict=True))


def extent(shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> int:
    """Returns how many elements a storage needs to hold such a tensor."""
    reach = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return 0 if 0 in shape else offset + reach + 1


def memory_of(value: object) -> int | None:
    """Identifies a tensor's storage. A conjugate or negated view, whose values differ, has none."""
    if not isinstance(value, Tensor) or value.is_conj() or value.is_neg():
        return None
    return next(iter(storages(value)), None)


def places_of(results: Sequence[object], bases: Mapping[int, Base]) -> list[Place]:
    """Returns the place of each traced result, given the base that each storage belongs to."""
    places, first = [], dict[int, int]()
    for n, result in enumerate(results):
        conjugates = isinstance(result, Tensor) and result.is_conj()
        memory = (
            next(iter(storages(result) & bases.keys()), None) if conjugates else memory_of(result)
        )
        if not isinstance(result, Tensor) or memory is None:
            places.append(Place("new", n, 0, ()))
            continue
        offset, strides = result.storage_offset(), result.stride()
        if base := bases.get(memory):
            offset -= base.tensor.storage_offset() * base.tensor.itemsize // result.itemsize
            place = Place(
                base.kind,
                base.number,
                offset,
                strides,
                base.tensor.dtype != result.dtype,
                conjugates=conjugates,
            )
        else:
            place = Place("new", first.setdefault(memory, n), offset, strides)
        places.append(place.with_sizes(lambda x: x.node.expr if isinstance(x, torch.SymInt) else x))
    return places


def rebuild(
    results: Sequence[Tensor], places: Sequence[Place], base_of: Callable[[Place], object]
) -> dict[int, Tensor]:
    """Returns, by position, a tensor in the right place for each result that is not there yet.

    `base_of` gives the tensor or the array that a place lies in, or None if it is not at hand.
    """
    shared = {x.number for n, x in enumerate(places) if x.kind == "new" and x.number != n}
    moved: dict[int, Tensor] = {}
    groups: dict[int, dict[int, Tensor]] = {}
    for n, place in enumerate(places):
        if len(place.strides) != (values := results[n]).ndim:
            continue
        if place.kind != "new":
            if (view := _view_of(base_of(place), place, values)) is not None:
                moved[n] = view.conj() if place.conjugates else view
        elif place.number in shared or (place.offset, place.strides) != (0, values.stride()):
            groups.setdefault(place.number, {})[n] = values
    for group in groups.values():
        memory = _allocate([(values, places[n]) for n, values in group.items()])
        # `torch.compile` can follow writes among tensors only if they are views of one base.
        bases = {values.dtype: memory.view(values.dtype).detach() for values in group.values()}
        for n, values in reversed(group.items()):
            moved[n] = _view(bases[values.dtype], values, places[n], 0)
            to_numpy(moved[n])[...] = to_numpy(values)  # torch would refuse an expanded one
    return moved


def _view(base: Tensor, like: Tensor, place: Place, start: int) -> Tensor:
    with torch.enable_grad():  # autograd restricts writes to a view that was made without it
        whole = base.detach() if base.requires_grad else base
        return whole.as_strided(like.shape, place.strides, start + place.offset)


def _allocate(group: Sequence[tuple[Tensor, Place]]) -> Tensor:
    """Returns zeroed bytes that hold these tensors, and can be viewed in any of their dtypes."""
    size = max(extent(x.shape, place.strides, place.offset) * x.itemsize for x, place in group)
    widest = max(x.itemsize for x, _ in group)
    # NumPy's zeros are not paged in, so the gaps round a small view of much memory cost nothing.
    return torch.from_numpy(np.zeros(max(size + -size % widest, widest), np.uint8))


def _view_of(base: object, place: Place, like: Tensor) -> Tensor | None:
    """Returns the view of `base` at a place, or None if no tensor can share that memory."""
    if isinstance(base, np.ndarray):
        tensor = to_torch(base)
        base = tensor if tensor.data_ptr() == base.ctypes.data else None
    if not isinstance(base, Tensor):
        return None
    dtype = torch_dtype(like) if place.reinterprets else base.dtype
    start, misses = divmod(int(base.storage_offset()) * base.itemsize, dtype.itemsize)
    if misses:
        return None
    if place.reinterprets:
        base = like.new_empty(0).set_(base.untyped_storage())
    return _view(base, like, place, start)
