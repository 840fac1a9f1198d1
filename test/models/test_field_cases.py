"""Faults that were reported against Spyre compilers, in each of the three ways to run a plan."""

import copy

import pytest

import ktir
import ktir.superdsc
from helpers.field_cases import CASES
from ktir.accuracy import deviation
from ktir.frontend.reference_models import arrays_of
from ktir.machine.options import PLANNERS

TOLERANCE = 1e-2


@pytest.mark.parametrize("planner", PLANNERS)
@pytest.mark.parametrize("cores", [32, 5])
@pytest.mark.parametrize("name", CASES)
def test_field_case(name, cores, planner, tmp_path):
    module, inputs = CASES[name]()
    expected = arrays_of(copy.deepcopy(module).float()(*(x.float() for x in inputs)))
    program = ktir.compile(module, inputs, cores=cores, planner=planner, strict=True)
    program.export_superdsc(tmp_path)
    ktir.superdsc.verify(tmp_path)
    runs = {
        "plain": program(*inputs),
        "checked": program.check(*inputs),
        "SuperDSC": ktir.superdsc.run(tmp_path, *inputs),
    }
    for label, results in runs.items():
        for ours, reference in zip(arrays_of(results), expected, strict=True):
            assert deviation(label, ours, reference).error <= TOLERANCE
