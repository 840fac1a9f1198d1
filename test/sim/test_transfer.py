"""The compiled copies against their NumPy twins, and the stride arithmetic under both."""

from itertools import product

import numpy as np
import pytest

from ktir.sim.elements import BF16, DL16, F16, F32, FP8
from ktir.sim.memory import Place
from ktir.sim.native import copies
from ktir.sim.tensors import Strided, reshaped_strides
from ktir.sim.transfer import transfer

HALVES = F16, BF16, DL16
EVERY_CODE = np.arange(1 << 16, dtype=np.uint32)


def converted(stored, source, target, via=None, step=1):
    """With a step, through the scalar loop rather than the vector one."""
    assert copies.kernel_for(source, via, target, copies.WORTH_COMPILING)
    result = np.zeros(len(stored) * step, target.storage)
    given = Strided(Place.of(stored), 0, stored.shape, (1,), source, via)
    transfer(given, Strided(Place.of(result), 0, stored.shape, (step,), target))()
    return result[::step]


def assert_same_bits(ours, expected, element):
    """Only the payload of a NaN is left to the hardware."""
    nan, bits = np.isnan(element.decode(expected)), f"u{element.size}"
    np.testing.assert_array_equal(np.isnan(element.decode(ours)), nan)
    np.testing.assert_array_equal(ours[~nan].view(bits), expected[~nan].view(bits))


@pytest.mark.parametrize(("element", "step"), list(product(HALVES, (1, 2))), ids=str)
def test_widening_every_code(element, step):
    stored = EVERY_CODE.astype(np.uint16).view(element.storage)
    assert_same_bits(converted(stored, element, F32, step=step), element.decode(stored), F32)


@pytest.mark.parametrize(("element", "step"), list(product((*HALVES, FP8), (1, 2))), ids=str)
@np.errstate(invalid="ignore")
def test_narrowing_on_and_beside_every_tie(element, step):
    ties = np.array([0, 0x1000, 0x2000, 0x3000, 0x6000, 0x8000, 0x10000], np.uint32)
    bits = (EVERY_CODE << 16)[:, None, None] + ties[:, None] + np.arange(3, dtype=np.uint32) - 1
    floats = bits.ravel().view(np.float32)
    assert_same_bits(converted(floats, F32, element, step=step), element.encode(floats), element)
    assert_same_bits(converted(floats, F32, F32, element, step), element.round(floats), F32)


@pytest.mark.parametrize("uses_native", ["0", "1"])
def test_random_permutations_and_broadcasts(uses_native, monkeypatch):
    monkeypatch.setenv("KTIR_NATIVE", uses_native)
    monkeypatch.setattr(copies, "WORTH_COMPILING", 0)
    random = np.random.default_rng(0)
    for _ in range(60):
        shape = tuple(random.choice([1, 2, 3, 17, 40], random.integers(0, 5)).tolist())
        array = random.normal(size=shape).astype(np.float16)
        order, repeats = random.permutation(len(shape)), int(random.integers(1, 20))
        view = np.broadcast_to(
            array.transpose(order)[..., None], (*array.transpose(order).shape, repeats)
        )
        result = np.zeros(view.shape, np.float32)
        source = Strided(Place.of(array), 0, view.shape, tuple(s // 2 for s in view.strides), F16)
        target = Strided(
            Place.of(result), 0, view.shape, tuple(s // 4 for s in result.strides), F32
        )
        transfer(source, target)()
        np.testing.assert_array_equal(result, view)


def test_reshapes_need_a_copy_exactly_when_they_do_in_numpy():
    random, base = np.random.default_rng(0), np.arange(4 * 6 * 10, dtype=np.uint8).reshape(4, 6, 10)
    for _ in range(300):
        view = base[:: random.choice([1, 2]), :, : random.choice([1, 6, 10])]
        view = view.transpose(random.permutation(3))
        first = int(random.choice([n for n in range(1, 25) if view.size % n == 0]))
        second = int(random.choice([n for n in range(1, 25) if view.size // first % n == 0]))
        shape = (first, second, view.size // first // second)
        strides = reshaped_strides(view.shape, view.strides, shape)
        assert (strides is not None) == np.shares_memory(view.reshape(shape), base)
        if strides is not None:
            np.testing.assert_array_equal(
                np.ndarray(shape, np.uint8, base, 0, strides), view.reshape(shape)
            )


@pytest.mark.parametrize("shape", [(1, 1 << 21), (1031, 2048)])
def test_threads_share_a_large_copy(shape):
    values = np.random.default_rng(0).standard_normal(shape[::-1], np.float32)
    result = np.zeros(shape, np.float16)
    source = Strided(Place.of(values), 0, shape, (1, shape[0]), F32)
    transfer(source, Strided(Place.of(result), 0, shape, (shape[1], 1), F16))()
    np.testing.assert_array_equal(result, values.T.astype(np.float16))
