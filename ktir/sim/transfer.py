"""The strided copy that every load, store, conversion and host copy comes down to."""

from collections.abc import Callable
from math import prod
from threading import Thread

import numpy as np

from ktir.machine.formats import Array
from ktir.sim.elements import Element
from ktir.sim.native import kernel_for
from ktir.sim.tensors import Shape, Strided, coalesce
from ktir.support.memo import memoized

Action = Callable[[], object]

_NUMPY_BLOCK = 1 << 16
_WORTH_A_THREAD = 1 << 19
_STREAMS = 16
"""Rows read side by side in a transposition. More would evict each other from the cache."""
_CALL_ELEMENTS = 4096
"""NumPy converts about this many elements in the time that it takes to start."""


def transfer(source: Strided, target: Strided) -> Action:
    """A step that copies `source`, broadcast, over `target`. They must not overlap.

    It looks up both places when it runs, so a pointer may have moved by then.
    """
    given, via, wanted = source.element, source.rounding, target.element
    via = None if via is wanted else via
    shape, to_strides, from_strides = _loops(
        target.shape, target.strides, source.strides_in(target.shape)
    )
    nest = _nest(shape, from_strides, given.size, to_strides, wanted.size)
    from_place, from_offset, from_bytes = source.place, source.offset, source.offset * given.size
    to_place, to_offset, to_bytes = target.place, target.offset, target.offset * wanted.size
    kernel = None

    def step() -> None:
        nonlocal kernel
        if kernel or (kernel := kernel_for(given, via, wanted, prod(shape) + _CALL_ELEMENTS)):
            kernel(nest, from_place.address + from_bytes, to_place.address + to_bytes)
        else:
            source = Strided(from_place, from_offset, shape, from_strides, given).array(shape)
            target = Strided(to_place, to_offset, shape, to_strides, wanted).array(shape)
            _copy(source, target, _converter(given, via, wanted))

    return step


def transfer_now(source: Strided, target: Strided) -> None:
    """Copy between equal shapes. Compiled kernels release the GIL, so two threads can share one."""
    count = prod(target.shape)
    if count < _WORTH_A_THREAD or not kernel_for(source.element, None, target.element, count):
        transfer(source, target)()
        return
    rows = target.shape[0]
    first, second = (
        transfer(source.sliced(0, *half), target.sliced(0, *half))
        for half in ((0, rows // 2), (rows // 2, rows))
    )
    (helper := Thread(target=first)).start()
    try:
        second()
    finally:
        helper.join()


@memoized
def _loops(shape: Shape, to_strides: Shape, from_strides: Shape) -> tuple[Shape, ...]:
    moving = zip(shape, to_strides, from_strides, strict=True)
    sizes = tuple(size if to or source or not size else 1 for size, to, source in moving)
    *outer, (count, to, source) = zip(*coalesce(sizes, to_strides, from_strides), strict=True)
    along_source = next((loop for loop in outer if loop[2] == 1), None)
    if along_source and source > 1 and count % _STREAMS == 0:  # a transposition
        outer.remove(along_source)
        outer += [(count // _STREAMS, to * _STREAMS, source * _STREAMS), along_source]
        count = _STREAMS
    elif to == source == 1 and count >= _STREAMS:  # the source is the colder, so read it in order
        outer.sort(key=lambda loop: -abs(loop[2]))
    return tuple(zip(*outer, (count, to, source), strict=True))


@memoized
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
