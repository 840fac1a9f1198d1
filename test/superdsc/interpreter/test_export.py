"""Running a manifest, here one written directly: y = x * w, with one row of y stored in `cache`."""

import contextlib
import copy
import re
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import ktir
from helpers.superdsc import FP16, FP32, SEGMENT, Tensor, broken_rules, describe, places, put, save
from ktir.machine.backend_rules import Rule
from ktir.superdsc import run, verify

X = np.arange(-50, 50, dtype=np.float32).reshape(2, 50)
W = np.full((2, 50), 2, ml_dtypes.bfloat16)


def transfer(op, value, segment, **fields):
    host, device = ("src", "dst") if op == "copy_in" else ("dst", "src")
    nest = {"size_": [50, 2], f"stride_{host}_": [1, 50], f"stride_{device}_": [1, 64]}
    dci = {
        f"dataformat_{host}_": {"x": FP32, "y": "IEEE_FP16"}.get(value, "BFLOAT16"),
        "input_shape_": [50 if host == "src" else 64, 2],
        "output_shape_": [64 if host == "src" else 50, 2],
        "isHostToSen_": op == "copy_in",
        f"dataformat_{device}_": FP16,
        "dcsi_": [nest | {"offset_src_": 0, "offset_dst_": 0}],
    }
    return {
        "op": op,
        "value": value,
        "address": segment * SEGMENT,
        "size": 256,
        "dci": dci,
    } | fields


@pytest.fixture
def manifest():
    return {
        "format": "ktir-superdsc",
        "version": 2,
        "values": {
            "x": {"shape": [2, 50], "dtype": "float32"},
            "w": {"shape": [2, 50], "dtype": "bfloat16"},
            "y": {"shape": [2, 50], "dtype": "float16"},
            "cache": {"shape": [2, 50], "dtype": "bfloat16"},
            "row": {"shape": [1], "dtype": "int64"},
        },
        "inputs": ["x", "cache", "row"],
        "outputs": ["y"],
        "parameters": ["w"],
        "weights": "weights.safetensors",
        "literals": None,
        "host": None,
        "launches": [{"bundle": "kernel", "arguments": []}],
        "steps": [
            transfer("copy_in", "x", 0, fill=None, limit=None),
            transfer("copy_in", "w", 1, fill=0.0, limit=None),
            {"op": "launch", "index": 0},
            transfer("copy_out", "y", 2),
            transfer("copy_back", "cache", 2, dim=0, rows="row", range=None),
        ],
    }


@pytest.fixture
def folder(tmp_path, manifest):
    (tmp_path / "kernel").mkdir()
    rows = Tensor("mb out", "out")
    save(describe("mul", {"mb": 2, "out": 64}, rows, rows, rows), tmp_path / "kernel" / "mul.json")
    (tmp_path / "kernel" / "bundle.mlir").write_text(
        'func.func @f() { sdscbundle.sdsc_execute () {sdsc_filename="mul.json"} return }'
    )
    save_file({"w": W.reshape(-1).view(np.uint8)}, tmp_path / "weights.safetensors")
    save(manifest, tmp_path / "manifest.json")
    return tmp_path


def arguments(x=X, row=1):
    return [x, np.zeros_like(W), np.array([row])]


def test_torch_tensors_go_in_and_written_rows_come_back(folder):
    cache = torch.ones(2, 50, dtype=torch.bfloat16)
    (y,) = run(folder, torch.tensor(X, requires_grad=True), cache, torch.tensor([1]))
    assert y.dtype == np.float16
    assert np.array_equal(y, 2 * X)
    assert cache.tolist() == [[1] * 50, (2 * X[1]).tolist()]
    assert verify(folder) == [folder / "kernel" / "mul.json"]


def test_weights_that_were_not_exported_are_arguments(folder, manifest):
    save(manifest | {"weights": None}, folder / "manifest.json")
    assert np.array_equal(run(folder, *arguments(), -W)[0], -2 * X)


def test_a_computed_nan_is_a_result_but_poison_is_a_fault(folder, manifest):
    assert np.isnan(run(folder, *arguments(X * -np.nan))[0]).all()
    manifest["steps"][0]["address"] += 128
    save(manifest, folder / "manifest.json")
    with pytest.raises(ktir.CheckError, match="50 of the 100 elements of 'y' come from memory"):
        run(folder, *arguments())


def test_neither_the_compiler_nor_torch_is_needed(folder):
    script = f"""
import sys, ml_dtypes, numpy as np, ktir.superdsc
zeros = np.zeros((2, 50), np.float32)
ktir.superdsc.run({str(folder)!r}, zeros, zeros.astype(ml_dtypes.bfloat16), np.array([0]))
print(*sys.modules)
"""
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "ktir.superdsc.interpreter.execute" in loaded
    assert not {"torch", "ktir.superdsc.emit", "ktir.layout", "ktir.opfuncs"} & set(loaded)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([X], "takes the arguments ['x', 'cache', 'row'], but got 1"),
        (arguments(X.T), "'x' must be float32 of shape (2, 50), but is float32 of shape (50, 2)"),
        (arguments("text"), "argument 'x' must hold real numbers"),
        (arguments(torch.empty(2, 50, device="meta")), "argument 'x' cannot be read"),
        (arguments(row=2), "index 2 in 'row' is out of range for a size of 2"),
        ([X, np.broadcast_to(W, W.shape), np.array([0])], "'cache', which is read-only"),
        ([X, [*W], np.array([0])], "'cache', which must be an array or a tensor, not list"),
        (
            [X, torch.zeros(50, dtype=torch.bfloat16).expand(2, 50), np.array([0])],
            "'cache', which has elements that share memory",
        ),
    ],
)
def test_a_wrong_argument_is_named(args, message, folder):
    with pytest.raises(ktir.Error, match=re.escape(message)):
        run(folder, *args)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("version",), 6, "version: must be an integer from 1 to 5"),
        (("weights",), "../weights.safetensors", "weights: '../weights.safetensors' leaves"),
        (("weights",), "manifest.json", "weights: manifest.json cannot be read"),
        (("launches", 0, "bundle"), "/", "launches[0].bundle: '/' leaves its folder"),
        (("launches", 0, "bundle"), "gone", "launches[0].bundle: 'gone' does not exist"),
        (("values", "w", "dtype"), "float32", "weights: 'w' in weights.safetensors is not float32"),
        (("values", "y", "dtype"), "object_", "values.y.dtype: must be"),
        (("values", "y", "shape"), [2**30] * 2, "values.y.shape: must be"),
        (("steps", 0, "op"), "jump", "steps[0].op: unknown or unsupported step"),
        (("steps", 0, "value"), "y", "steps[0].value: nothing has given 'y' a value"),
        (("steps", 0, "size"), 128, "steps[0].dci.dcsi_[0].stride_dst_: reaches element 113"),
        (("steps", 0, "size"), 2**50, "steps[0].size: must be"),
        (("steps", 3, "dci", "dcsi_"), [], "steps[3].dci.dcsi_: copies 0 elements of 100"),
        (("steps", 2, "index"), 1, "steps[2].index: must be an integer from 0 to 0"),
    ],
)
def test_a_wrong_field_is_named(path, value, message, folder, manifest):
    put(manifest, path, value)
    save(manifest, folder / "manifest.json")
    with pytest.raises(ktir.Error, match=re.escape(f"manifest.json: {message}")):
        run(folder, *arguments())


def test_a_folder_must_be_a_path():
    with pytest.raises(ktir.Error, match="path of a file or folder, not ndarray"):
        run(X)


def test_an_argument_that_is_written_overlaps_no_other(folder, manifest):
    save(manifest | {"weights": None}, folder / "manifest.json")
    both, row = torch.ones(3, 100, dtype=torch.bfloat16), np.array([1])
    with pytest.raises(ktir.Error, match="'cache', which shares memory with 'w'"):
        run(folder, X, both[:2, :50], row, both[1:, :50])
    assert (both == 1).all()
    run(folder, X, both[:2, ::2], row, both[:2, 1::2])  # interleaved, but apart
    assert both[1].tolist() == np.stack([X[1], np.ones(50)], 1).ravel().tolist()


def test_a_run_that_fails_writes_nothing(folder, manifest):
    manifest["steps"].append(transfer("copy_out", "y", 5))
    save(manifest, folder / "manifest.json")
    args = arguments()
    with pytest.raises(ktir.CheckError):
        run(folder, *args)
    assert not args[1].any()


@pytest.mark.parametrize(
    ("step", "field", "value", "rule"),
    [
        (0, "input_shape_", [], Rule.DCI_SHAPE),
        (3, "output_shape_", [], Rule.DCI_SHAPE),
        (0, "dataformat_src_", "IEEE_INT32", Rule.DCI_FORMATS),
        (0, "dataformat_src_", "IEEE_FP16", Rule.DCI_FORMATS),
        (3, "dataformat_dst_", "float64", Rule.DCI_FORMATS),
    ],
)
@pytest.mark.parametrize("version", [1, 2])
def test_a_faulty_copy_is_named_but_runs(version, step, field, value, rule, folder, manifest):
    manifest["steps"][step]["dci"][field] = value
    save(manifest | {"version": version}, folder / "manifest.json")
    assert broken_rules(folder) == {rule}
    assert np.array_equal(run(folder, *arguments())[0], 2 * X)


@pytest.mark.slow
def test_nonsense_in_any_field_raises_nothing_but_an_error(folder, manifest):
    for path in places(manifest):
        for nonsense in (None, "?", "void", [[]], {"?": 1}, -3, 0, 2**39):
            broken = copy.deepcopy(manifest)
            put(broken, path, nonsense)
            save(broken, folder / "manifest.json")
            with contextlib.suppress(ktir.Error):
                run(folder, *arguments())
                verify(folder)
