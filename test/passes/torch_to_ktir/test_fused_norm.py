"""A layer norm as `exx2`, `layernormscale` and `layernormnorm`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ktir
from helpers.random_forms import Case
from helpers.runs import assert_runs_match, three_runs

FUSED = ["exx2", "layernormscale", "layernormnorm"]


def opfuncs(report):
    return [op["opfunc"] for op in report["ops"] if op["opfunc"] != "identity"]


@pytest.mark.parametrize("shape", [(4, 384), (70, 100), (2, 3, 64)])
def test_a_norm_takes_the_fused_ops_and_names_its_reading(shape, tmp_path):
    shapes = {"x": shape, "w": shape[-1:], "b": shape[-1:]}
    report = Case("F.layer_norm(x, w.shape, w, b)", shapes, {"fast_math": True}).check(tmp_path)
    assert sorted(opfuncs(report)) == sorted(["mean", "sub", *FUSED, "mul"])  # of the gain
    assert [op["opfunc"] for op in report["ops"] if "exx2-lanes" in op["unconfirmed"]] == FUSED


def test_only_fast_math_fuses():
    program = ktir.compile(nn.LayerNorm(64).half(), (torch.randn(4, 64).half(),))
    assert not set(FUSED) & set(opfuncs(program.report().to_dict()))


@pytest.mark.parametrize("offset, spread", [(30, 1), (0, 3000), (0, 0.01)])
def test_rows_that_are_far_from_zero_or_whose_squares_leave_float16(offset, spread, tmp_path):
    def norm(x):
        return F.layer_norm(x, (200,))

    x = (torch.randn(5, 200) * spread + offset).bfloat16().half()  # which DL16 holds exactly
    assert_runs_match(ktir.compile(norm, (x,), fast_math=True), norm, (x,), tmp_path, 4e-3)


@pytest.mark.parametrize("numerics", ["ieee", "dl16"])
@pytest.mark.parametrize("width", [100, 384])
def test_a_row_of_equal_values_stays_near_zero(width, numerics, tmp_path):
    x = torch.logspace(-3, 4, 200).half()[:, None].repeat(1, width)
    norm = nn.LayerNorm(width, eps=1e-12).half().requires_grad_(False)
    program = ktir.compile(norm, (x,), fast_math=True, numerics=numerics)
    for (result,) in three_runs(program, (x,), tmp_path):
        assert result.abs().max() < 0.2


def test_the_mean_and_the_scale_are_results_too(tmp_path):
    def norm(x):
        return torch.native_layer_norm(x, (100,), None, None, 1e-5)

    x = (torch.randn(5, 100) + 1).half()
    assert_runs_match(ktir.compile(norm, (x,), fast_math=True), norm, (x,), tmp_path, 4e-3)


def test_the_scale_must_read_the_moments_themselves(tmp_path):
    program = ktir.compile(nn.LayerNorm(64).half(), (torch.randn(4, 64).half(),), fast_math=True)
    text = program.ir("graph", pretty=False).replace('"exx2"', '"sum"')
    head, rest = text.split("constants = {exx2scale")
    (path := tmp_path / "edited.mlir").write_text(head + rest.split("}, ", 1)[1])
    with pytest.raises(ktir.Error, match="expects the result of exx2"):
        ktir.compile(path)
