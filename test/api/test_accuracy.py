import json
from dataclasses import replace
from math import inf, nan

import numpy as np
import pytest
import torch
from torch_mlir import ir

import ktir
from helpers.small_models import Counter, mlp, overflowing, rows
from ktir.accuracy import deviation
from ktir.dialect.bindings import children
from ktir.dialect.compute import build_compute, read_compute
from ktir.dialect.locations import source_of
from ktir.dialect.module import main_of
from ktir.machine.formats import DL16_MAX
from ktir.opfuncs import OPFUNCS


class SubtractBias(ktir.Pass):
    """Plants a miscompile in the module `down`."""

    def run(self, module):
        for op in children(main_of(module)):
            if op.name == "ktir.compute" and source_of(op.location).module == "down":
                compute = read_compute(op)
                if compute.opfunc.name == "add":
                    with ir.InsertionPoint(op), op.location:
                        wrong = replace(compute, opfunc=OPFUNCS["sub"])
                        result = build_compute(wrong, list(op.operands), op.result.type)
                    op.result.replace_all_uses_with(result)
                    op.erase()


@pytest.mark.parametrize("exported", [False, True])
def test_a_sound_model_passes_in_every_module(exported):
    model, args = mlp()
    accuracy = (
        ktir.verify(torch.export.export(model, args)) if exported else ktir.verify(model, args)
    )
    assert accuracy.ok and accuracy.first is None and 0 < accuracy.error < 1e-2
    assert [each.module for each in accuracy.modules] == ["up", "down"]


def test_a_miscompiled_module_is_named():
    accuracy = ktir.verify(*mlp(), passes=[SubtractBias()])
    assert not accuracy.ok and accuracy.first.module == "down"
    assert "first module over it is down" in str(accuracy)
    assert accuracy.trace_error is None and "trace" not in str(accuracy)


def test_a_wrong_trace_is_told_from_a_wrong_lowering():
    class TwoFaced(Counter):
        def forward(self, x):
            return super().forward(x) * (1.5 if torch.compiler.is_compiling() else 1)

    accuracy = ktir.verify(TwoFaced(), rows())
    assert accuracy.trace_error == pytest.approx(0.5, rel=1e-5)
    assert "The trace is at fault" in str(accuracy) and accuracy.to_dict()["trace_at_fault"]


def test_the_first_overflow_is_named_and_dl16_has_the_range_to_avoid_it():
    accuracy = ktir.verify(*overflowing())
    assert (accuracy.ok, accuracy.first.module, accuracy.first.overflow) == (False, "1", True)
    assert accuracy.trace_error is None
    assert json.loads(json.dumps(accuracy.to_dict(), allow_nan=False))["first_module"] == "1"
    accuracy = ktir.verify(*overflowing(), numerics="dl16")
    assert accuracy.ok and accuracy.first is None


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_reference_is_float32_however_the_model_holds_its_weights():
    model, (x,) = mlp()
    normed = torch.nn.utils.weight_norm(torch.nn.Linear(64, 64)).half()
    for each in (model.forward, lambda x: model(x.float().half()), normed):
        assert 1e-5 < ktir.verify(each, x).error < 1e-2


def test_verifying_changes_neither_state_nor_inputs():
    model, x = Counter(), rows()
    assert ktir.verify(model, x).ok and ktir.verify(lambda x: x.mul_(2) + 1, x).ok
    assert not model.total.any() and torch.equal(x, rows())


@pytest.mark.parametrize(
    ("ours", "reference", "error", "overflow"),
    [
        ([1.0, 3.0], [1.0, 4.0], 0.25, False),
        ([2**60, 3], [2**60 + 1, 3], inf, False),
        ([True, False], [True, True], inf, False),
        ([0, 0], [0, 0], 0, False),
        ([nan, 1], [1.0, 1], inf, True),
        ([-inf, nan, 2], [-inf, nan, 2], 0, False),
        ([0, 2], [-inf, 2], inf, False),
        ([-DL16_MAX, 2], [-inf, 2], 0, False),
        ([DL16_MAX], [2 * DL16_MAX], 0.5, True),
    ],
)
def test_error_at_the_edges(ours, reference, error, overflow):
    assert deviation("m", np.array(ours), np.array(reference))[1:3] == (error, overflow)
