"""Any legal op, whatever its views, layouts and fold, runs as defined and passes the checker."""

import os
from random import Random

import numpy as np
import pytest

from helpers.planned import planning
from helpers.random_ops import evaluate, random_op
from helpers.simulated import loops_text, simulate
from ktir.machine.formats import I32
from ktir.opfuncs import IDENTITY, OPFUNCS

DRAWS = int(os.environ.get("KTIR_TEST_DRAWS", 6))
NAMES = """identity ReStickifyOpHBM dl16tofp32 fp32todl16 sub where3 sum mean max min absmax
    maxpoolfwd avgpoolfwd depthwiseconv2dnative batchmatmul conv2d"""
VARIED = [OPFUNCS[name] for name in NAMES.split()]


def lowered(geometry):
    """`main` takes the operands, then the destination if the op is an identity."""
    with planning() as plan:
        values = [
            plan.upload(layout, dtype=array_type(layout), fill=0.0 if layout.padding else None)
            for layout in geometry.layouts[: None if geometry.compute.opfunc is IDENTITY else -1]
        ]
        into = values.pop() if geometry.compute.opfunc is IDENTITY else None
        result = plan.compute(
            geometry.compute, values, geometry.layouts[-1], geometry.fold, into=into
        )
        return loops_text(plan.finish(result))


def array_type(layout):
    return np.int32 if layout.format is I32 else np.float32


def draw(layout, numbers):
    """Quarters, which every format holds, or distinct rows of an indexed tensor."""
    if layout.format is I32:
        return numbers.permutation(131)[: layout.shape[0]].astype(np.int32)
    return np.asarray(numbers.integers(-8, 9, layout.shape) / 4, np.float32)


@pytest.mark.parametrize("opfunc", VARIED, ids=str)
def test_random_op(opfunc):
    for seed in range(DRAWS * (3 if opfunc is IDENTITY else 1)):
        geometry = random_op(opfunc, Random(f"simulate {opfunc} {seed}"))
        numbers = np.random.default_rng(seed)
        *operands, into = (draw(layout, numbers) for layout in geometry.layouts)
        arrays = [*operands, into] if opfunc is IDENTITY else operands
        (result,) = simulate(lowered(geometry), *arrays, check=True)
        expected = evaluate(geometry.compute, operands, into)
        what = f"{geometry.compute} {geometry.layouts} {geometry.fold}"
        np.testing.assert_allclose(result.astype(np.float32), expected, rtol=2**-8, err_msg=what)
