"""A real checkpoint, unmodified, through every stage and both back ends."""

import pytest
import torch

import ktir
from helpers import models
from helpers.oracle import error, reference
from ktir.dialect.module import STAGES
from ktir.tools import opt

pytestmark = pytest.mark.models


@pytest.fixture(scope="module", params=[0, 28], ids=["unmasked", "masked"])
def minilm(request):
    """The model, its inputs and PyTorch's answer."""
    model, inputs = models.checkpoint("minilm", padding=request.param)
    assert inputs["input_ids"].shape == (1, 128)
    return model, inputs, reference(model, **inputs)


@pytest.mark.parametrize("lx_planning", [True, False], ids=["lx", "no-lx"])
@pytest.mark.parametrize("cores", [32, 24, 1])
def test_error(minilm, cores, lx_planning):
    model, inputs, expected = minilm
    program = ktir.compile(model, kwargs=inputs, cores=cores, lx_planning=lx_planning, strict=True)
    assert error(program(**inputs), expected) <= 1e-2
    report = program.report().to_dict()
    assert max(op["cores"] for op in report["ops"]) == cores
    assert (report["lx_peak_bytes"] > 0) == lx_planning


@pytest.mark.parametrize("planner", ["joint", "baseline"])
def test_the_checker_finds_no_fault(minilm, planner):
    model, inputs, expected = minilm
    program = ktir.compile(model, kwargs=inputs, planner=planner, strict=True)
    assert error(program.check(**inputs), expected) <= 1e-2


def test_the_cards_own_format_keeps_the_direction(minilm):
    model, inputs, expected = minilm
    ours = ktir.compile(model, kwargs=inputs, numerics="dl16", strict=True)(**inputs)
    cosines = torch.cosine_similarity(ours[0].float(), expected[0], dim=-1)
    assert cosines.min() >= 0.9995


@pytest.mark.parametrize("minilm", [28], ids=["masked"], indirect=True)
def test_each_stage_resumes_to_the_same_loop_nest(minilm, tmp_path):
    model, inputs, _ = minilm
    program, path = ktir.compile(model, kwargs=inputs, strict=True), tmp_path / "stage.mlir"
    for stage in STAGES:
        path.write_text(program.ir(stage))
        flags = ["--mlir-print-debuginfo"] * (stage == "torch")  # layers are found by their paths
        assert opt.main([str(path), *flags, "-o", str(path)]) == 0
        assert ktir.compile(path).ir("loops") == program.ir("loops"), stage
