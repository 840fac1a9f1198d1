"""Stick layouts. The known answers are those of Torch-Spyre's tests, guide and bug reports."""

import pytest

from ktir.errors import Error
from ktir.layout import STAGGER_DIGITS, UNIT, Layout
from ktir.machine.formats import F16, F32, I4, I8

KNOWN = [
    ((), None, (1, 64), (-1, -1)),
    ((120,), None, (2, 64), (64, 1)),
    ((512, 240), None, (4, 512, 64), (64, 240, 1)),
    ((512, 256), None, (4, 512, 64), (64, 256, 1)),
    ((512, 8, 240), None, (8, 4, 512, 64), (240, 64, 1920, 1)),
    ((5, 100, 150), None, (100, 3, 5, 64), (150, 64, 15000, 1)),
    ((128, 256, 512), None, (256, 8, 128, 64), (512, 64, 131072, 1)),
    ((5, 100, 150), (1, 0, 2), (5, 3, 100, 64), (15000, 64, 150, 1)),
    ((512, 256), (1, 0), (8, 256, 64), (16384, 1, 256)),
    ((512, 8, 256), (0, 2, 1), (256, 1, 512, 64), (1, 16384, 2048, 256)),
    ((512, 8, 256), (2, 1, 0), (8, 8, 256, 64), (256, 131072, 1, 2048)),
    ((512, 256), (0, 1, UNIT), (256, 1, 512, 64), (1, -1, 256, -1)),
    ((256,), (0, UNIT), (1, 256, 64), (-1, 1, -1)),
]


@pytest.mark.parametrize(("shape", "dim_order", "device_size", "stride_map"), KNOWN)
def test_known_float16_layouts(shape, dim_order, device_size, stride_map):
    layout = Layout.of(shape, F16, dim_order)
    assert (layout.device_size, layout.stride_map) == (device_size, stride_map)


def test_known_float32_layout():
    layout = Layout.of((2, 4, 8, 4), F32)
    assert (layout.device_size, layout.stride_map) == ((4, 8, 1, 2, 32), (32, 4, 32, 128, 1))


def test_a_dim_of_size_one_keeps_its_place_and_does_not_move():
    layout = Layout.of((4, 1, 128), F16)
    assert (layout.device_size, layout.stride_map) == ((1, 2, 4, 64), (-1, 64, 128, 1))


def test_padding_counts_towards_extents_and_bytes():
    layout = Layout.of((100, 200), F16)
    assert (layout.extent(0), layout.extent(1), layout.bytes) == (100, 256, 100 * 256 * 2)
    assert (layout.stride(0), layout.stride(1)) == (1, 100)


def test_a_sparse_tensor_spends_a_stick_on_each_element():
    assert Layout.of((3, 5), F16, (0, 1, UNIT)).bytes == 15 * 128


def test_staggered_data_takes_whole_pairs_of_sticks():
    assert Layout.of((3, 70), F32).device_size == (3, 3, 32)
    assert Layout.of((3, 70), F32, staggered=True).device_size == (4, 3, 32)


def test_staggering_deals_groups_of_four_to_two_sticks():
    def stored(element):
        return sum(element // step % count * to for count, step, to in STAGGER_DIGITS)

    elements = sorted(range(64), key=stored)
    assert elements[:32] == [n for n in range(64) if n // 4 % 2 == 0]
    assert elements[32:] == [n for n in range(64) if n // 4 % 2 == 1]


def test_a_stick_of_several_parts_pads_each_of_its_dims():
    layout = Layout.of((99, 200), I8, parts=((1, 64), (0, 2)))
    assert (layout.device_size, layout.stride_map) == ((4, 50, 64, 2), (64, 400, 1, 200))
    assert (layout.stick, layout.extent(0), layout.extent(1)) == (1, 100, 256)
    assert Layout.of((99, 200), I4, parts=((1, 8), (0, 2), (1, 16))).bytes == 100 * 256 // 2


def test_resizing_changes_padding_and_order_alone():
    layout = Layout.of((100, 200), F16).resized({0: 128}, order=(0, 1))
    assert layout == Layout((100, 200), F16, (0, 1, 1), (128, 4, 64))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (((4, 64), F16, (1, 0, 1), (4, 64)), "has 2 device dims"),
        (((4, 64), F16, (0, 0, 1), (1, 4, 64)), "must list each dim"),
        (((4, 64), F16, (2, 0, 1, 2), (1, 4, 1, 64)), "must list each dim"),
        (((4, 64), F16, (1, 0, 1), (2, 4, 32)), "a stick holds 64 of f16, not 32"),
        (((4, 64), F16, (1, 0, 1), (1, 4, 64), True), "only float32"),
        (((4, 32), F32, (1, 0, 1), (1, 4, 32), True), "whole pairs"),
        (((4, 64), I8, (1, 0, 1, 0), (1, 1, 64, 4)), "a stick holds 128 of i8, not 64x4"),
        (((4, 64), F16, (1, 0, 1, 0), (2, 2, 32, 2)), "only a dense tensor in a narrow format"),
        (((4, 65), F16, (1, 0, 1), (1, 4, 64)), "holds 64 of the 65 in dim 1"),
    ],
)
def test_malformed_layouts_are_refused(fields, message):
    with pytest.raises(Error, match=message):
        Layout(*fields)
