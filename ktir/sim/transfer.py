"""The strided copy that every load, store, conversion and host copy comes down to."""

from collections.abc import Callable
from functools import partial
from math import prod

from ktir.machine.formats import Array
from ktir.sim.elements import Element
from ktir.sim.native.copies import foresee, kernel_for
from ktir.sim.native.jobs import Job
from ktir.sim.native.nests import nests
from ktir.sim.steps import Action, Aimed
from ktir.sim.tensors import Shape, Strided, coalesce, is_injective
from ktir.support.memo import memoized

_NUMPY_BLOCK = 1 << 16
_WORTH_A_THREAD = 1 << 15
_STREAMS = 16
"""Rows read side by side in a transposition. More would evict each other from the cache."""
_CALL_ELEMENTS = 4096
"""NumPy converts about this many elements in the time that it takes to start."""


def transfer(source: Strided, target: Strided) -> Aimed:
    """A step that copies `source`, broadcast, over `target`. They must not overlap.

    It looks up both places when it runs, so a pointer may have moved by then.
    """
    given, via, wanted = source.element, source.rounding, target.element
    via = None if via is wanted else via
    shape, to_strides, from_strides = _loops(
        target.shape, target.strides, source.strides_in(target.shape)
    )
    from_place, from_offset, from_bytes = source.place, source.offset, source.offset * given.size
    to_place, to_offset, to_bytes = target.place, target.offset, target.offset * wanted.size
    job, work = None, prod(shape) + _CALL_ELEMENTS
    foresee(given, via, wanted, work)

    def compiled(work: int) -> Job | None:
        nonlocal job
        if job is None and (kernel := kernel_for(given, via, wanted, work)):
            # Threads must not race for an element that a hand-written store covers twice.
            threads = prod(shape) // _WORTH_A_THREAD if is_injective(shape, to_strides) else 1
            strides, sizes = (from_strides, to_strides), (given.size, wanted.size)
            job = Job(kernel, nests(shape, strides, sizes, threads))
        return job

    def bind() -> Action:
        addresses = from_place.address + from_bytes, to_place.address + to_bytes
        if found := job or compiled(0):
            return found.on(*addresses)
        source = Strided(from_place, from_offset, shape, from_strides, given).array(shape)
        target = Strided(to_place, to_offset, shape, to_strides, wanted).array(shape)
        in_numpy = partial(_copy, source, target, _converter(given, via, wanted))
        return lambda: (later.on(*addresses) if (later := compiled(work)) else in_numpy)()

    return Aimed(bind)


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
