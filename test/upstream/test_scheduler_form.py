"""An export for IBM's scheduler meets its rules, lists what does not, and keeps its values."""

import json
import re

import numpy as np
import pytest
import torch
from torch import nn

import ktir


def exported(model, args, folder, **options):
    ktir.compile(model, args, **options).export_ktir(folder, args, intrinsics="spyreop")
    text = "".join(path.read_text() for path in folder.glob("*.mlir"))
    assert not re.search(r"tensor\.reshape|linalg\.fill|arith\.(ext|trunc)f.*tensor", text)
    return json.loads((folder / "scheduler.json").read_text())


def only_result(folder):
    (path,) = folder.glob("*.npz")
    (result,) = (array for name, array in np.load(path).items() if name.startswith("out_ddr"))
    return result.astype(np.float64)


def test_only_matmuls_and_exchanges_keep_a_layer_from_the_scheduler(tmp_path):
    layer = nn.TransformerEncoderLayer(128, 4, 200, batch_first=True, activation="gelu")
    listed = exported(layer.eval().half(), (torch.randn(1, 40, 128).half(),), tmp_path, cores=4)
    assert {*listed["accepted"], *listed["refused"]} == {p.stem for p in tmp_path.glob("*.mlir")}
    assert listed["accepted"] and listed["refused"]
    for name, refusal in listed["refused"].items():
        assert {"matmul", "exchange"} & {*refusal["needs"]}, (name, refusal)
    assert not any(name.startswith("batchmatmul") for name in listed["accepted"])


def test_a_function_with_no_intrinsic_is_listed(tmp_path):
    listed = exported(torch.log, (torch.ones(4, 64).half(),), tmp_path, cores=1)
    reason = "'math.log' op is refused in the body of a linalg op"
    assert [*listed["refused"].values()] == [{"needs": ["op"], "reasons": [reason]}]


def test_tanh_is_accurate_for_every_float16(tmp_path):
    bits = torch.arange(0x7C00, dtype=torch.int16).view(torch.float16)
    x = torch.cat([bits, -bits])
    assert not exported(torch.tanh, (x,), tmp_path, cores=1, lx_planning=False)["refused"]
    (path,) = tmp_path.glob("*.mlir")
    kernel = ktir.load_kernel(path)
    source, result = kernel.arguments
    found = kernel.run(**{source: x.numpy(), result: np.zeros_like(x.numpy())})[result]
    np.testing.assert_allclose(found, x.double().tanh(), rtol=2e-3)


@pytest.mark.parametrize("length", [100, 40_000])
def test_a_mean_skips_its_padding_and_does_not_overflow(length, tmp_path):
    x = torch.full((1, length), 1024.0).half()
    listed = exported(lambda x: (x + x).mean(-1), (x,), tmp_path, cores=1)
    assert not listed["refused"]
    np.testing.assert_allclose(only_result(tmp_path).max(), 2048, rtol=2e-3)


def test_a_maximum_skips_its_padding(tmp_path):
    x = -torch.arange(1.0, 101.0).half()[None]
    assert not exported(lambda x: x.amax(-1), (x,), tmp_path, cores=1)["refused"]
    assert only_result(tmp_path)[0] == -1
