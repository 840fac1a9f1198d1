"""Files from IBM's compiler give NumPy's answer."""

import json
import shutil

import numpy as np
import pytest

import ktir
from helpers.reference import reference_path
from helpers.superdsc import SEGMENT, lean, rounded, save
from ktir.superdsc import Device, verify


def sample(name):
    return reference_path("superdsc", "samples", name)


def integers(*shape, bound=8, seed=0):
    """Small whole numbers, which DL16 holds exactly and float32 sums exactly."""
    values = np.random.default_rng(seed).integers(-bound, bound, shape, np.int8)
    return values.astype(np.float32)


def lean_copy(source, folder):
    shutil.copytree(source, folder)
    for file in folder.glob("*.json"):
        file.chmod(0o644)
        save(lean(json.loads(file.read_text())), file)
    return folder


@pytest.mark.parametrize("schema", ["classic", "lean"])
def test_add_transpose(schema, tmp_path):
    bundle = sample("bundle_add_transpose")
    if schema == "lean":
        bundle = lean_copy(bundle, tmp_path / "lean")
    a, b, c = integers(3, 1024, 1024, bound=100)
    device = Device()
    for segment, values in enumerate((a, b, c)):
        device.write(segment * SEGMENT, values)
    device.run(bundle)
    assert np.array_equal(device.read(6 * SEGMENT, (1024, 1024)), a + b.T + c.T)
    assert len(verify(bundle)) == 4


def test_rmsnorm():
    random = np.random.default_rng(0)
    x = rounded(random.normal(size=(512, 4096)) * random.uniform(0.1, 4, (512, 1)))
    weight, eps = rounded(random.normal(size=4096)), 0.25
    device = Device()
    device.write(SEGMENT, x, order=(1, 0))
    device.write(2 * SEGMENT, eps)
    device.write(3 * SEGMENT, weight)
    device.run(sample("bundle_rmsnorm"), calls=7)
    expected = x / np.sqrt((x * x).mean(1, keepdims=True) + eps) * weight
    np.testing.assert_allclose(device.read(0, (512, 4096)), expected, rtol=5 * 2**-10)


def test_the_call_whose_file_is_left_out_is_named():
    with pytest.raises(ktir.Error, match=r"bundle\.mlir: .*'sdsc_8\.json' does not exist"):
        verify(sample("bundle_rmsnorm"))


def test_matmul():
    a, b = integers(2, 1024, 1024)
    device = Device()
    device.write(0, a)
    device.write(SEGMENT, b)
    device.run(sample("matmul_2d.json"))
    assert np.array_equal(device.read(2 * SEGMENT, (1024, 1024)), rounded(a @ b))


def test_matmul_with_a_split_reduction():
    a, b = integers(64, 32, 128), integers(64, 128, 576, seed=1)
    device = Device()
    device.write(0, a)
    device.write(SEGMENT, b)
    device.run(sample("bmm_split_reduction.json"))
    assert np.array_equal(device.read(2 * SEGMENT, (64, 32, 576)), rounded(a @ b))


@pytest.mark.slow
def test_matmul_with_a_shared_weight():
    a, b = integers(512, 12800), integers(12800, 4096, seed=1)
    device = Device()
    device.write(13107200, a)
    device.write(SEGMENT, b, order=(1, 0))
    device.run(sample("bmm_shared_weight.json"))
    rows = slice(None, None, 17)
    assert np.array_equal(device.read(2 * SEGMENT, (512, 4096))[rows], rounded(a[rows] @ b))


def test_max_along_the_stick():
    block, offsets = integers(32, 32, 4096, bound=100), integers(32, 32, 32, 1, bound=100, seed=1)
    device, symbols = Device(), {}
    for core in range(32):
        symbols[-1473 - core] = 1476919296 + 8388608 * core
        symbols[-1505 - core] = 42401792 + 131072 * core
        device.write(symbols[-1473 - core], block + offsets[core])
    device.run(sample("max_stick_hbm.json"), symbols=symbols)
    expected = np.concatenate(block.max(-1) + offsets[..., 0], axis=1)
    assert np.array_equal(device.read(42401792, (32, 1024), stick=None), expected)


def test_sum_across_sticks_in_lx():
    x = integers(32, 16, 32, 2, 64, 2)  # core, mb, x, y, i, out
    device = Device()
    for core in range(32):
        device.write(262144, x[core], order=(0, 4, 2, 1, 3), stick=3, core=core)
    device.run(sample("sum_nonstick_lx.json"))
    for core in range(32):
        result = device.read(524288, (16, 32, 2, 64), order=(0, 2, 1, 3), core=core)
        assert np.array_equal(result, x[core].sum(-1))


def test_add_of_a_scalar_in_place():
    x = integers(32, 16, 12800)
    device = Device()
    device.write(4 * SEGMENT, 1.5)
    for core in range(32):
        device.write(0, x[core], order=(1, 0), core=core)
    device.run(sample("add_scalar_broadcast.json"))
    for core in range(32):
        assert np.array_equal(device.read(0, (16, 12800), order=(1, 0), core=core), x[core] + 1.5)


def test_neg_of_a_view():
    parent = integers(512, 25600)
    device = Device()
    device.write(209715200, parent, order=(1, 0))
    device.run(sample("neg_backgap.json"))
    assert np.array_equal(device.read(0, (512, 12800)), -parent[:, :12800])


def test_every_file_verifies_alone():
    files = sorted(sample("").rglob("*.json"))
    assert files
    for file in files:
        assert verify(file) == [file]
