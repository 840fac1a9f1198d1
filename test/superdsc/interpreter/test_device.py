"""Placing tensors by address and layout, in a sparse and poisoned memory."""

import numpy as np
import pytest
import torch

import ktir
from ktir.superdsc import Device
from ktir.superdsc.interpreter.memory import ByteStore


def test_the_default_layout_is_torch_spyres():
    x = np.arange(5 * 3 * 70).reshape(5, 3, 70)
    device = Device()
    device.write(128, x, format="IEEE_FP32")
    sticks = device.read(128, (3 * 3 * 5 * 32,), format="IEEE_FP32").reshape(3, 3, 5, 32)
    rows = sticks.transpose(2, 0, 1, 3).reshape(5, 3, 96)
    assert np.array_equal(rows[..., :70], x)
    assert np.isnan(rows[..., 70:]).all()
    assert np.array_equal(device.read(128, x.shape, format="IEEE_FP32"), x)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int64, torch.float8_e5m2])
def test_torch_tensors_are_taken(dtype):
    device = Device()
    device.write(0, torch.arange(6).reshape(2, 3).to(dtype).T, core=31)
    assert device.read(0, (3, 2), core=31).tolist() == [[0, 3], [1, 4], [2, 5]]
    assert np.isnan(device.read(0, (), core=30))


def test_sparse_memory_agrees_with_one_array():
    random, byte = np.random.default_rng(0), np.dtype(np.uint8)
    for _ in range(20):
        memory, plain = ByteStore(2**16), np.full(2**16, 0xFF, byte)
        for value in range(100):
            start, size = random.integers(2**16 - 2000), random.integers(1, 2000)
            view = memory.view(start, byte, [size], [1], "test")
            assert np.array_equal(view, plain[start : start + size])
            view[...] = plain[start : start + size] = value


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"address": 64}, "not a multiple of 128"),
        ({"address": -128}, "an address must be"),
        ({"address": 2**37 - 128}, "outside a memory"),
        ({"order": (0, 0)}, "each axis"),
        ({"stick": 2}, "stick must be an axis"),
        ({"format": "f16"}, "format must be one of SEN169_FP16"),
        ({"core": 32}, "core 32 has no LX"),
        ({"core": 0, "address": 2**21 - 128}, "core 0 has no LX"),
        ({"shape": (2**20, 2**20)}, "outside a memory"),
    ],
)
def test_a_bad_placement_is_named(arguments, message):
    with pytest.raises(ktir.Error, match=message):
        Device().read(**{"address": 0, "shape": (2, 64)} | arguments)
