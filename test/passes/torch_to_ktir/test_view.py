"""The view algebra against NumPy: a view that exists picks the elements that NumPy's does."""

import random
from math import prod

import numpy as np

from ktir.machine.formats import F16
from ktir.passes.torch_to_ktir.values import DeviceValue
from ktir.passes.torch_to_ktir.view import View


def elements(view):
    """The positions in the buffer that the view's indexing map reads."""
    sizes = tuple(axis.size for axis in view.axes)
    loops, access = np.indices(sizes), view.regroup(sizes).access()
    assert all(subscript.nests(sizes) for subscript in access)
    where = [s.offset + sum(step * loops[n] for n, step in s.terms) for s in access]
    return np.broadcast_to(np.ravel_multi_index(where, view.buffer.shape), sizes).reshape(
        view.shape
    )


def reshaped(rng, view, array):
    shape, left = [], array.size
    for _ in range(rng.randrange(4)):
        shape.append(rng.choice([n for n in range(1, left + 1) if left % n == 0]))
        left //= shape[-1]
    return view.reshape((*shape, left)), array.reshape((*shape, left))


def permuted(rng, view, array):
    order = rng.sample(range(array.ndim), array.ndim)
    return view.permute(order), array.transpose(order)


def sliced(rng, view, array):
    dim = rng.randrange(array.ndim)
    start = rng.choice([0, rng.randrange(array.shape[dim])])
    stop = rng.choice([array.shape[dim], rng.randint(start + 1, array.shape[dim])])
    taken = range(start, stop, rng.randint(1, 4))
    return view.slice(dim, start, len(taken), taken.step), array.take(taken, dim)


def expanded(rng, view, array):
    shape = (rng.randint(1, 3), *array.shape)
    return view.expand(shape), np.broadcast_to(array, shape)


def test_chains_of_views():
    rng, kept, refused = random.Random(0), 0, 0
    for _ in range(400):
        shape = tuple(rng.choice([1, 2, 3, 4, 6, 8]) for _ in range(rng.randint(1, 3)))
        view, array = View.of(DeviceValue(shape, F16)), np.arange(prod(shape)).reshape(shape)
        for step in rng.choices([reshaped, permuted, sliced, expanded], [3, 2, 3, 1], k=8):
            new_view, new_array = step(rng, view, array)
            if new_view is None:
                refused += 1
                continue
            view, array, kept = new_view, new_array, kept + 1
            np.testing.assert_array_equal(elements(view), array)
    assert kept > 5 * refused > 0
