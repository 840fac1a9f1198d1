"""The copy descriptors, against a known answer and against the layout's own definition."""

from math import prod

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ktir.layout import UNIT, Layout
from ktir.machine.dci import Nest, copy_nests
from ktir.machine.formats import F16, F32, I4, I8
from ktir.opfuncs import LEFT, RIGHT


def test_known_answer():
    assert copy_nests(Layout.of((1024, 256), F16)) == (
        Nest(sizes=(4, 1024, 64), host_strides=(64, 256, 1), device_strides=(65536, 64, 1)),
    )


def test_a_ragged_stick_dim_adds_a_nest_for_the_remainder():
    assert copy_nests(Layout.of((100, 200), F16)) == (
        Nest((3, 100, 64), (64, 200, 1), (6400, 64, 1)),
        Nest((100, 8), (200, 1), (64, 1), host_offset=192, device_offset=19200),
    )


def test_a_scalar_is_one_element():
    assert copy_nests(Layout.of((), F16)) == (Nest((1,), (1,), (1,)),)


@st.composite
def layouts(draw):
    shape = draw(st.lists(st.integers(1, 3), max_size=2))
    shape += draw(st.lists(st.integers(1, 140), max_size=1))
    dims = draw(st.permutations(range(len(shape))))
    order = draw(st.sampled_from([None, dims, [*dims, UNIT]]))
    format, staggered = draw(st.sampled_from([(F16, False), (F32, False), (F32, True)]))
    layout = Layout.of(shape, format, order, staggered)
    padded = {dim: layout.extent(dim) * draw(st.integers(1, 2)) for dim in layout.order}
    return layout.resized(padded, draw(st.permutations(layout.order)))


def expected_image(layout):
    """The host offset at each device position, or -1, by reshaping instead of by strides."""
    dims = [*range(len(layout.shape)), *([UNIT] if layout.stick == UNIT else [])]
    image = np.arange(prod(layout.shape)).reshape([layout.size(dim) for dim in dims])
    padding = [(0, layout.extent(dim) - layout.size(dim)) for dim in dims]
    image = np.pad(image, padding, constant_values=-1)
    others = [dim for dim in dims if dim != layout.stick]
    image = image.transpose([dims.index(dim) for dim in (*others, layout.stick)])
    rows = image.shape[:-1]
    if layout.staggered:
        image = image.reshape(*rows, -1, 8, 2, 4).swapaxes(-3, -2)
    image = image.reshape(*rows, -1, layout.format.lanes)
    return image.transpose([*map([*others, layout.stick].index, layout.order), -1]).ravel()


def copied_image(layout):
    image, copied = np.full(prod(layout.device_size), -1), 0
    for nest in copy_nests(layout):
        points = np.indices(nest.sizes).reshape(len(nest.sizes), -1).T
        host = nest.host_offset + points @ nest.host_strides
        image[nest.device_offset + points @ nest.device_strides] = host
        copied += len(points)
    assert copied == prod(layout.shape)
    return image


@given(layouts())
@settings(max_examples=150, derandomize=True, deadline=None)
def test_nests_put_each_element_in_its_place_once_and_leave_padding_alone(layout):
    np.testing.assert_array_equal(copied_image(layout), expected_image(layout))


@pytest.mark.parametrize(
    ("packing", "split", "stored"),
    [
        (LEFT[I8], (1, 2, 8, 8), (0, 2, 1, 3)),
        (LEFT[I4], (2, 2, 8, 8), (2, 0, 1, 3)),
        (RIGHT[I8], (2, 1, 1, 64), (3, 0, 1, 2)),
        (RIGHT[I4], (4, 1, 1, 64), (3, 0, 1, 2)),
    ],
)
def test_narrow_sticks_that_are_ragged_in_both_dims(packing, split, stored):
    """A stick's rows and three digits of its columns are `split`, and `stored` in that order."""
    layout = Layout.of((7, 203), packing.format, parts=packing.over(1, 0))
    padding = [(0, layout.extent(dim) - layout.size(dim)) for dim in (0, 1)]
    image = np.pad(np.arange(7 * 203).reshape(7, 203), padding, constant_values=-1)
    sticks = image.reshape(-1, split[0], image.shape[1] // prod(split[1:]), *split[1:])
    sticks = np.moveaxis(sticks, 2, 0).transpose(0, 1, *(2 + digit for digit in stored))
    np.testing.assert_array_equal(copied_image(layout), sticks.ravel())
