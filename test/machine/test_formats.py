"""The device's number formats."""

import numpy as np
import pytest

from ktir.machine.formats import BF16, DL16, DL16_MAX, DL16_NAN, F16, F32, FORMATS, I32

CODES = np.arange(2**16, dtype=np.uint16)


def rounded(*values):
    return DL16.decode(DL16.encode(np.array(values, np.float64))).tolist()


@pytest.mark.parametrize(
    ("format", "name", "lanes"),
    [
        (F16, "SEN169_FP16", 64),
        (BF16, "SEN169_FP16", 64),
        (DL16, "SEN169_FP16", 64),
        (F32, "IEEE_FP32", 32),
        (I32, "IEEE_INT32", 32),
    ],
)
def test_device_names_and_lanes(format, name, lanes):
    assert (format.superdsc, format.lanes) == (name, lanes)


@pytest.mark.parametrize("format", FORMATS.values(), ids=str)
def test_small_integers_survive_storage(format):
    values = np.array([0, 1, -2, 7], np.float32)
    stored = format.encode(values)
    assert stored.dtype == format.storage
    np.testing.assert_array_equal(format.decode(stored), values)


def test_dl16_has_six_exponent_bits_with_bias_31_and_nine_fraction_bits():
    codes = CODES[((CODES & 0x7FFF) != 0) & ((CODES & 0x7FFF) != DL16_NAN)].astype(np.int64)
    exact = (-1.0) ** (codes >> 15) * (1 + codes % 512 / 512) * 2.0 ** ((codes >> 9) % 64 - 31)
    np.testing.assert_array_equal(DL16.decode(codes.astype(np.uint16)), exact)
    assert exact.max() == DL16_MAX == 8_573_157_376


def test_every_dl16_code_round_trips():
    np.testing.assert_array_equal(DL16.encode(DL16.decode(CODES)), CODES)


def test_dl16_integers_are_exact_up_to_1024():
    assert rounded(*range(1025)) == list(range(1025))
    assert rounded(1025) != [1025]


def test_dl16_rounds_to_the_nearest_value_and_ties_away_from_zero():
    assert rounded(1024.9, 1025, -1025, 1027, 2047.5) == [1024, 1026, -1026, 1028, 2048]


def test_dl16_saturates_and_flushes_to_zero():
    assert rounded(1e10, 1e300, np.inf, -np.inf) == [DL16_MAX] * 3 + [-DL16_MAX]
    assert rounded(2.0**-32, -1e-40, 2.0**-30) == [0, 0, 2.0**-30]


def test_dl16_keeps_nan():
    assert np.isnan(rounded(np.nan)).all()


def test_ieee_float16_overflows_where_dl16_does_not():
    assert F16.decode(F16.encode(np.float32(131072))) == np.inf
    assert rounded(131072) == [131072]
