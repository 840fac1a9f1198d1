"""The strided copy that every load, store, conversion and host copy comes down to."""

from collections.abc import Callable
from functools import lru_cache
from math import prod

import numpy as np

from ktir.formats import Array
from ktir.sim import native
from ktir.sim.elements import Element
from ktir.sim.tensors import Shape, Tensor, coalesce

Step = Callable[[], object]

NATIVE_ELEMENTS = 2048
"""Below this, NumPy is done long before a kernel would be compiled."""
_NUMPY_BLOCK = 1 << 16


def transfer(source: Tensor, target: Tensor) -> Step:
    """A step that copies `source`, broadcast, over `target`. They must not overlap.

    It looks up both places when it runs, so a pointer may have moved by then.
    """
    via = None if source.rounding is target.element else source.rounding
    shape, to_strides, from_strides = _loops(
        target.shape, target.strides, source.strides_in(target.shape)
    )
    from_place, to_place = source.place, target.place
    elements = (source.element, via, target.element)
    if kernel := native.kernel_for(*elements, compile=prod(shape) >= NATIVE_ELEMENTS):
        nest = _nest(shape, from_strides, source.element.size, to_strides, target.element.size)
        start, end = source.offset * source.element.size, target.offset * target.element.size
        return lambda: kernel(nest, from_place.address + start, to_place.address + end)

    # These hold no lease, which would keep its block from being lent again.
    source = Tensor(from_place, source.offset, shape, from_strides, source.element)
    target = Tensor(to_place, target.offset, shape, to_strides, target.element)
    convert = _converter(*elements)
    return lambda: _copy(source.array(shape), target.array(shape), convert)


@lru_cache(4096)
def _loops(shape: Shape, to_strides: Shape, from_strides: Shape) -> tuple[Shape, ...]:
    moving = zip(shape, to_strides, from_strides, strict=True)
    sizes = tuple(size if to or source or not size else 1 for size, to, source in moving)
    return coalesce(sizes, to_strides, from_strides)


@lru_cache(4096)
def _nest(
    shape: Shape, from_strides: Shape, from_size: int, to_strides: Shape, to_size: int
) -> bytes:
    loops = [
        (size, source * from_size, to * to_size)
        for size, source, to in zip(shape, from_strides, to_strides, strict=True)
    ]
    loops = [(1, 0, 0)] * (2 - len(loops)) + loops
    return np.array([len(loops), *np.ravel(loops)], np.int64).tobytes()


def _converter(source: Element, via: Element | None, target: Element) -> Callable[[Array], Array]:
    if via:
        return lambda stored: target.encode(via.round(source.decode(stored)))
    if source is target:
        return lambda stored: stored
    return lambda stored: target.encode(source.decode(stored))


def _copy(source: Array, target: Array, convert: Callable[[Array], Array]) -> None:
    """In blocks, so that NumPy's temporaries stay small."""
    if target.size <= _NUMPY_BLOCK:
        target[...] = convert(source)
        return
    rows = _NUMPY_BLOCK * len(target) // target.size
    for start in range(0, len(target), rows or 1):
        block = slice(start, start + rows) if rows else start
        _copy(source[block], target[block], convert)
