"""The encodings of Torch-Spyre's own generator verify, and give NumPy's answer."""

import json

import ml_dtypes
import numpy as np
import pytest

from helpers.reference import reference_path
from helpers.superdsc import (
    FP8,
    FP32,
    INDEX,
    SEGMENT,
    broken_rules,
    dsc_of,
    lean,
    root_of,
    rounded,
    save,
)
from ktir.machine.backend_rules import Rule
from ktir.superdsc import Device


@pytest.fixture
def device():
    return Device()


@pytest.fixture(params=["classic", "lean"])
def run(request, device, tmp_path):
    """Runs a file with its nth tensor in segment n, given the bytes between slices of each."""

    def run(name, *steps):
        document = json.loads(reference_path("superdsc", "generated", f"{name}.json").read_text())
        path = save(lean(document) if request.param == "lean" else document, tmp_path / "op.json")
        # Torch-Spyre has since withdrawn the fold that this file gives an fp8 weight.
        assert broken_rules(path) == ({Rule.FP8_WEIGHT_FOLD} if name == "matmul_fp8" else set())
        symbols = {}
        for n, node in enumerate(dsc_of(document)["scheduleTree_"]):
            for core, own in root_of(document)["coreIdToWkSlice_"].items():
                offset = sum(own[dim] * step for dim, step in (steps[n] if steps else {}).items())
                symbol = node["startAddressCoreCorelet_"]["data_"][f"[{core}, 0, 0]"]
                symbols[int(symbol)] = n * SEGMENT + offset
        device.run(path, symbols=symbols)

    return run


def integers(*shape, bound=8, seed=0):
    return np.random.default_rng(seed).integers(-bound, bound, shape).astype(np.float32)


def test_masked_max(device, run):
    device.write(0, x := integers(64, 100, bound=200) - 300)
    run("masked_max", {"mb": 256}, {"mb": 256})
    assert np.array_equal(device.read(SEGMENT, (64,), stick=None), x.max(1))


def test_widen(device, run):
    device.write(0, x := integers(64, 128, bound=500))
    run("widen", {"mb": 256}, {"mb": 256})
    staggered = x.reshape(64, 2, 8, 2, 4).swapaxes(2, 3).reshape(64, 128)
    assert np.array_equal(device.read(SEGMENT, (64, 128), format=FP32), staggered)


def test_restickify(device, run):
    device.write(0, x := integers(128, 256, bound=500))
    run("restickify", {"mb": 64 * 128, "out": 128 * 128}, {"mb": 256 * 128, "out": 64 * 128})
    assert np.array_equal(device.read(SEGMENT, (256, 128)), x.T)


@pytest.mark.parametrize(("kind", "stick"), [("dense", 0), ("sparse", None)])
def test_gather(kind, stick, device, run):
    rows = np.random.default_rng(1).integers(1000, size=128)
    device.write(0, rows, stick=stick, format=INDEX)
    device.write(SEGMENT, table := integers(1000, 256, bound=500), order=(1, 0))
    run(f"gather_{kind}_index")
    assert np.array_equal(device.read(2 * SEGMENT, (128, 256), order=(1, 0)), table[rows])


def test_matmul_fp8(device, run):
    a, b = integers(64, 256), integers(256, 128, seed=1)
    assert np.array_equal(a.astype(ml_dtypes.float8_e4m3fn), a)
    # The first input's lanes are those of its coordInfo: 8 steps of 8, 2 of 64, then 8 of 1.
    sticks, eights, halves, ones = np.indices((2, 8, 2, 8)).reshape(4, -1)
    device.write(0, a[:, 128 * sticks + 8 * eights + 64 * halves + ones], format=FP8)
    pairs = b.reshape(128, 2, 128).swapaxes(1, 2).reshape(128, 256)
    device.write(SEGMENT, pairs, format=FP8)
    run("matmul_fp8")
    assert np.array_equal(device.read(2 * SEGMENT, (64, 128)), rounded(a @ b))


def test_avgpool(device, run):
    device.write(0, x := integers(8, 8, 64), order=(2, 1, 0))
    run("avgpool")
    expected = x.reshape(4, 2, 4, 2, 64).mean((1, 3))
    assert np.array_equal(device.read(SEGMENT, (4, 4, 64), order=(2, 1, 0)), expected)


def test_conv2d(device, run):
    device.write(0, x := integers(8, 8, 64), order=(2, 1, 0))
    device.write(SEGMENT, w := integers(2, 2, 64, 64, seed=1), order=(3, 2, 1, 0))
    run("conv2d")
    expected = rounded(np.einsum("iajbc,abco->ijo", x.reshape(4, 2, 4, 2, 64), w))
    assert np.array_equal(device.read(2 * SEGMENT, (4, 4, 64), order=(2, 1, 0)), expected)


def test_shuffle(device, run):
    x = integers(64, 256, bound=500)
    for core, rows in enumerate(np.split(x, 4)):
        device.write(0, rows, core=core)
    run("shuffle")
    for core, columns in enumerate(np.split(x, 4, axis=1)):
        assert np.array_equal(device.read(8192, (64, 64), core=core), columns)
