"""Host functions call operators that compute tensors, and nothing else."""

import numpy as np
import pytest
from torch_mlir import ir

import ktir
from ktir.dialect.context import mlir_context
from ktir.frontend.evaluator import Evaluator

FUNCTION = """
!t = !torch.vtensor<[3],si64>
func.func private @f(%x: !t) -> !t attributes {{ktir.kind = "prep"}} {{
  %y = torch.operator "torch.{}"(%x) : (!t) -> !t
  return %y : !t
}}
"""


def evaluator(name):
    with mlir_context():
        return Evaluator(ir.Module.parse(FUNCTION.format(name)).operation)


def test_it_runs_outside_the_context():
    assert evaluator("aten.neg")("f", [np.arange(3)])[0].tolist() == [0, -1, -2]


def test_a_result_never_shares_memory_with_an_argument():
    x = np.arange(3)
    assert not np.shares_memory(evaluator("aten.alias")("f", [x])[0], x)


@pytest.mark.parametrize("name", ["aten.from_file", "aten._print", "aten.neg_", "aten.item"])
def test_operators_with_effects_are_refused(name):
    with pytest.raises(ktir.Error, match="does more than compute tensors"):
        evaluator(name)


@pytest.mark.parametrize("name", ["aten.nothing", "load_library.x", "aten.neg.__call__"])
def test_unknown_operators_are_refused(name):
    with pytest.raises(ktir.Error, match="not an operator that PyTorch knows"):
        evaluator(name)


def test_a_result_of_another_shape_is_an_error():
    with pytest.raises(ktir.Error, match=r"it gave shape \[\], not \[3\]"):
        evaluator("aten.max")("f", [np.arange(3)])
