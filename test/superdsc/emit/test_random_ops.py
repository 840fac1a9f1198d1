"""Any legal op, whatever its views, layouts and fold, is exported as what it means."""

import os
from random import Random

import numpy as np
import pytest

import ktir.superdsc
from helpers.planned import planning
from helpers.random_ops import DRAWN, evaluate, random_op, storable
from helpers.traffic import exported_traffic
from ktir.machine.formats import I32
from ktir.opfuncs import IDENTITY, RESTICKIFY, Kind
from ktir.superdsc.emit import write_export

DRAWS = int(os.environ.get("KTIR_TEST_DRAWS", 12))


def export(geometry, folder):
    """`main` takes the operands, then the destination if the op is an identity."""
    compute, (*layouts, layout) = geometry.compute, geometry.layouts
    with planning() as plan:

        def upload(layout):
            if layout.format is I32:
                return plan.upload(layout, limit=131)
            return plan.upload(layout, dtype=np.float32, fill=0.0 if layout.padding else None)

        operands = [upload(layout) for layout in layouts]
        into = upload(layout) if compute.opfunc is IDENTITY else None
        result = plan.compute(compute, operands, layout, geometry.fold, into=into)
        write_export(plan.finish(result), folder)


def draw_values(layout, numbers, signed):
    if layout.format is I32:
        return numbers.permutation(131)[: layout.shape[0]].astype(np.int32)
    values = numbers.integers(-15 if signed else 1, 16, layout.shape) / 8
    return np.asarray(storable(values, layout.format), np.float32)


@pytest.mark.parametrize("opfunc", DRAWN, ids=str)
def test_export_gives_the_ops_meaning_and_traffic(opfunc, tmp_path):
    plain = opfunc.kind is Kind.POINTWISE and opfunc is not IDENTITY
    signed = opfunc.name not in ("log", "sqrt", "rsqrt", "reciprocal", "realdiv")
    for seed in range(DRAWS // 6 if plain else DRAWS * (3 if opfunc is IDENTITY else 1)):
        geometry = random_op(opfunc, Random(f"export {opfunc} {seed}"), exportable=True)
        if opfunc is RESTICKIFY and any(layout.staggered for layout in geometry.layouts):
            continue  # it goes by stored position, which `evaluate` does not know
        what = f"{geometry.compute} {geometry.layouts} {geometry.fold}"
        numbers = np.random.default_rng(seed)
        *operands, into = (draw_values(layout, numbers, signed) for layout in geometry.layouts)
        export(geometry, tmp_path)
        (result,) = ktir.superdsc.run(tmp_path, *operands, *[into] * (opfunc is IDENTITY))
        expected = evaluate(geometry.compute, operands, into)
        np.testing.assert_allclose(result, expected, rtol=2**-9, atol=1e-5, err_msg=what)
        assert exported_traffic(tmp_path) == sum(walk.traffic for walk in geometry.walks), what
