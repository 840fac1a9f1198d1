"""Exports keep the runtime's rules on fp8, infinities, memory and sums. Old ones still run."""

import json
import shutil
import tarfile
from math import inf
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ktir
from helpers import models
from helpers.oracle import error
from helpers.runs import assert_runs_match
from helpers.superdsc import broken_rules
from helpers.workloads import meta
from ktir.machine.backend_rules import Rule
from ktir.superdsc import run, verify
from ktir.support.arrays import read_arrays, write_arrays

ARCHIVE = Path(__file__).with_name("Inputs") / "3a6ed2a.tar.xz"
"""Written by that commit, with `Inputs/store.py`. Never write it again with later code."""
BROKEN = {"fp8": Rule.FP8_WEIGHT_FOLD, "causal": Rule.FINITE_UPLOAD, "sum": Rule.ALL_REDUCE_FORMAT}
GIB = 2**30


def results_in(folder):
    return {name: torch.tensor(x) for name, x in read_arrays(folder / "results.npz").items()}


def export_error(folder, before):
    return error(torch.tensor(run(folder, before["x"])[0]), before["y"])


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


def rewrite(folder, manifest):
    (folder / "manifest.json").write_text(json.dumps(manifest))


@pytest.fixture(params=BROKEN)
def stored(request, tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / request.param


def test_an_old_export_runs_and_its_fault_is_named(stored):
    before = results_in(stored)
    assert export_error(stored / "export", before) <= 1e-3
    assert broken_rules(stored / "export") == {BROKEN[stored.name]}


def test_an_old_saved_program_runs_and_is_exported_lawfully(stored):
    before, program = results_in(stored), ktir.load(stored / "saved")
    assert error(program.check(before["x"]), before["y"]) <= 3e-2
    program.export_superdsc(stored / "export")
    assert verify(stored / "export")
    assert manifest_of(stored / "export")["target"]["ddr_bytes"] == 96 * GIB
    assert export_error(stored / "export", before) <= 1e-3


@pytest.mark.parametrize("stored", ["sum"], indirect=True)
@pytest.mark.parametrize("stage", ["torch", "graph", "sticks", "spmd", "scratchpad"])
def test_old_ir_with_a_float32_sum_is_exported_lawfully(stored, stage, tmp_path):
    ktir.compile(stored / "saved" / f"{stage}.mlir").export_superdsc(folder := tmp_path / "new")
    assert verify(folder)
    files = {k: v for k, v in manifest_of(stored / "export").items() if k.endswith("weights")}
    for name in files["weights"], *files["card_weights"]:
        shutil.copy(stored / "export" / name, folder)
    rewrite(folder, manifest_of(folder) | files)
    before = results_in(stored)
    assert export_error(folder, before) <= 1e-2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_only_16_bits_are_summed_by_the_collective(dtype, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 384), nn.ReLU(), nn.Linear(384, 70)).to(dtype)
    x = torch.randn(5, 64).to(dtype)
    program = ktir.compile(model, (x,), cards=3, tp_plan={"0": "colwise", "2": "rowwise"})
    assert ("all_reduce" in program.ir("graph")) == (dtype == torch.float16)
    wide = {name: value.float() for name, value in model.state_dict().items()}
    exact = lambda x: torch.func.functional_call(model, wide, x)  # noqa: E731
    assert_runs_match(program, exact, (x,), tmp_path, 1e-2)


class Masked(nn.Module):
    """Infinities in a weight, in a mask made at load time, in a literal and in an input."""

    def __init__(self, dtype):
        super().__init__()
        self.register_buffer("bias", torch.zeros(8, 8, dtype=dtype).fill_diagonal_(-inf))

    def forward(self, x, mask):
        scores = x @ x.mT / 8
        made = torch.zeros_like(self.bias).index_fill(1, torch.tensor([2, 5]), -inf)
        return (
            (scores + self.bias).softmax(-1),
            (scores + made).softmax(-1),
            scores.masked_fill(mask < 0, -inf).amax(-1).isinf().to(x.dtype),
            F.scaled_dot_product_attention(x, x, x, attn_mask=mask),
            mask.isinf().to(x.dtype),
        )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_infinities_are_uploaded_as_the_largest_value(dtype, tmp_path):
    x = torch.randn(1, 2, 8, 64, generator=torch.manual_seed(0)).to(dtype)
    mask = torch.full((8, 8), -inf, dtype=dtype).triu()  # which hides all of the first row
    if dtype == torch.bfloat16:  # a row of its lowest number is not hidden, though beyond DL16
        mask[1] = torch.finfo(dtype).min
    program = ktir.compile(Masked(dtype), (x, mask), strict=True)
    assert_runs_match(program, Masked(torch.float32), (x, mask), tmp_path, 2e-2)

    manifest = manifest_of(tmp_path)
    for step in manifest["steps"]:
        step.pop("saturate", None)
    rewrite(tmp_path, manifest)
    assert broken_rules(tmp_path) == {Rule.FINITE_UPLOAD}
    assert all(np.isnan(y.astype("f4")).any() for y in run(tmp_path, x, mask)[:2])


def test_an_infinite_literal_is_named(tmp_path):
    x = torch.ones(4, 64).half()
    ktir.compile(lambda x: x.masked_fill(x > 0, -inf), (x,)).export_superdsc(tmp_path)
    assert verify(tmp_path) and run(tmp_path, x)[0].max() == -inf
    literals = read_arrays(file := tmp_path / "literals.safetensors")
    write_arrays(file, {name: np.full_like(value, -inf) for name, value in literals.items()})
    assert broken_rules(tmp_path) == {Rule.FINITE_UPLOAD}


@pytest.mark.parametrize(
    ("field", "value", "rule"),
    [("sizes", 16 * GIB + 128, Rule.BUFFER_SIZE), ("arguments", 96 * GIB, Rule.MEMORY_SIZE)],
)
def test_a_buffer_that_no_card_has_is_named(field, value, rule, tmp_path):
    ktir.compile(torch.neg, (meta(4, 64),)).export_superdsc(tmp_path)
    manifest = manifest_of(tmp_path)
    manifest["launches"][0][field][0] = value
    rewrite(tmp_path, manifest)
    assert broken_rules(tmp_path) == {rule}


def test_each_buffer_lies_within_one_region(tmp_path):
    tensors = [meta(5 * 2**19, 1024) for _ in range(7)]
    ktir.compile(lambda *x: [-each for each in x], tensors).export_superdsc(tmp_path)
    launches = manifest_of(tmp_path)["launches"]
    buffers = [
        pair for each in launches for pair in zip(each["arguments"], each["sizes"], strict=True)
    ]
    assert max(buffers)[0] > 16 * GIB
    assert all(at // (16 * GIB) == (at + size - 1) // (16 * GIB) for at, size in buffers)
    assert verify(tmp_path)


def test_a_plan_for_a_larger_target_is_not_exported(tmp_path):
    layers = (nn.Linear(2**16, 2**16, bias=False, device="meta") for _ in range(13))
    model, target = nn.Sequential(*layers).half(), ktir.Target(ddr_bytes=112 * GIB)
    program = ktir.compile(model, (meta(1, 2**16),), target=target)
    with pytest.raises(ktir.Error, match="rule memory-size"):
        program.export_superdsc(tmp_path)


@pytest.mark.parametrize("quantize", [None, "fp8"])
def test_granite_keeps_every_rule(quantize, tmp_path):
    model, inputs = models.granite_8b(tokens=64, layers=1)
    program = ktir.compile(model, kwargs=inputs | {"use_cache": False}, quantize=quantize)
    program.export_superdsc(tmp_path)
    assert verify(tmp_path)


@pytest.mark.models
@pytest.mark.parametrize("name", models.CHECKPOINTS)
def test_a_checkpoint_keeps_every_rule(name, tmp_path):
    model, inputs = models.checkpoint(name)
    ktir.compile(model, kwargs=inputs, strict=True).export_superdsc(tmp_path)
    assert verify(tmp_path)
