"""What an earlier release stored still opens, and gives the results that it gave then."""

import shutil
import tarfile
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch

import ktir
from ktir.dialect.module import STAGES
from ktir.support.arrays import read_arrays
from ktir.tools import cli

ARCHIVE = Path(__file__).with_name("Inputs") / "0.1.0.tar.xz"
"""Written by commit 38c01f6, with `Inputs/store.py`. Never write it again with later code."""


@pytest.fixture(scope="module", params=["gather", "convolution", "ragged_norm", "time_loop"])
def stored(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("release")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(root, filter="data")
    return root / request.param


def inputs(stored):
    return list(read_arrays(stored / "inputs.npz").values())


def assert_as_before(found, stored, kind, tolerance):
    before = read_arrays(stored / "results.npz")[kind]
    assert found.dtype == before.dtype
    np.testing.assert_allclose(found, before, rtol=0, atol=tolerance * np.abs(before).max())


def test_a_saved_program_runs(stored):
    program = ktir.load(stored / "saved")
    assert_as_before(program(*inputs(stored)), stored, "simulated", 1e-3)
    assert_as_before(program.check(*inputs(stored)), stored, "simulated", 1e-3)
    looped = any(op["trips"] > 1 for op in program.report().to_dict()["ops"])
    assert looped == (stored.name == "time_loop")


@pytest.mark.parametrize("stage", STAGES)
def test_ir_resumes(stored, stage):
    program = ktir.compile(stored / f"{stage}.mlir")
    weights, given = read_arrays(stored / "saved" / "weights.safetensors"), iter(inputs(stored))
    arguments = [
        next(given) if each.kind == "input" else weights[each.name].copy()
        for each in program.variant.arguments
    ]
    assert_as_before(program.check(*arguments), stored, "simulated", 1e-2)


@pytest.mark.parametrize("schema", ["lean", "classic"])
def test_an_export_runs(stored, schema):
    (found,) = ktir.superdsc.run(stored / schema, *inputs(stored))
    assert_as_before(found, stored, "exported", 1e-3)


BROKEN = {"gather": "table-unsplit", "convolution": "window-result", "ragged_norm": "mask-unsplit"}


@pytest.mark.parametrize("stored", BROKEN, indirect=True)
def test_the_rule_that_an_old_plan_breaks_is_named(stored, tmp_path):
    with pytest.raises(ktir.Error, match=f"rule {BROKEN[stored.name]} "):
        ktir.superdsc.verify(stored / "lean")
    with pytest.raises(ktir.Error, match=f"rule {BROKEN[stored.name]} "):
        ktir.compile(stored / "scratchpad.mlir").export_superdsc(tmp_path)


def test_a_saved_program_is_exported_and_saved_over_the_old_files(stored, tmp_path):
    program = ktir.load(stored / "saved")
    export, saved = (shutil.copytree(stored / name, tmp_path / name) for name in ("lean", "saved"))
    with pytest.warns(match="planned again") if stored.name in BROKEN else nullcontext():
        program.export_superdsc(export)
    assert ktir.superdsc.verify(export)
    assert_as_before(ktir.superdsc.run(export, *inputs(stored))[0], stored, "exported", 1e-2)
    program.export_ktir(tmp_path / "kernels")
    assert [ktir.load_kernel(file) for file in (tmp_path / "kernels").glob("*.mlir")]
    program.save(saved)
    assert_as_before(ktir.load(saved)(*inputs(stored)), stored, "simulated", 1e-3)


@pytest.mark.parametrize("stored", ["ragged_norm"], indirect=True)
def test_the_command_says_that_it_planned_again(stored, tmp_path, capsys):
    assert cli.main(["compile", str(stored / "saved"), "--superdsc", str(tmp_path)]) == 0
    assert "planned again" in capsys.readouterr().err


@pytest.fixture(scope="module")
def later(tmp_path_factory):
    """Written by commit 3a6ed2a, with `Inputs/store_whole.py`. Never write it again either."""
    root = tmp_path_factory.mktemp("later")
    with tarfile.open(ARCHIVE.with_name("3a6ed2a.tar.xz")) as archive:
        archive.extractall(root, filter="data")
    return root


@pytest.mark.parametrize(("name", "rows"), [("shards", 5), ("traces", 3)])
def test_shards_and_traces_run_and_are_saved_again(later, name, rows, tmp_path):
    call, program = read_arrays(later / "call.npz"), ktir.load(later / name)
    program.save(tmp_path)
    for each in program, ktir.load(tmp_path):
        np.testing.assert_allclose(each(call["x"][:rows]), call["y"][:rows], rtol=0, atol=2e-3)


def test_training_goes_on_from_the_float32_state_of_a_checkpoint(later):
    model = torch.nn.Linear(16, 8).half()
    optimizer = torch.optim.Adam(model.parameters())
    for each, state in zip((model, optimizer), torch.load(later / "checkpoint.pt"), strict=True):
        each.load_state_dict(state)
    step = ktir.compile_training(model, optimizer, lambda y: y.float().square().mean())
    step(torch.from_numpy(read_arrays(later / "call.npz")["x"]))
    (found,), (before,) = optimizer.param_groups, torch.load(later / "next.pt")["param_groups"]
    torch.testing.assert_close(
        found["float32_state"], before["float32_state"], rtol=1e-3, atol=1e-5
    )
