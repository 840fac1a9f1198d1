"""The loop nest computes what the plan means, and its functions end where cores could race."""

import os
from random import Random

import numpy as np
import pytest
from torch_mlir import ir

from helpers.planned import planning
from helpers.random_ops import DRAWN, evaluate, random_op, storable
from ktir.compute import Compute, Subscript, plain_access
from ktir.dialect.bindings import attribute_of, children, functions
from ktir.dialect.locations import split_location
from ktir.dialect.schedule import read_schedule
from ktir.errors import Error
from ktir.layout import UNIT, Layout
from ktir.machine.fold import Fold
from ktir.machine.formats import F16, F32, I32
from ktir.machine.geometry import Geometry
from ktir.opfuncs import IDENTITY, OPFUNCS, RESTICKIFY, Kind
from ktir.passes.framework.pipeline import run_passes
from ktir.passes.lower_to_loops import LowerToLoops
from ktir.passes.lower_to_loops.partition import partition
from ktir.sim import Simulator
from ktir.support.host import ArrayTensor

DRAWS = int(os.environ.get("KTIR_TEST_DRAWS", 12))
"""Random ops for each OpFunc. Pointwise ops share their addressing, so each gets fewer."""


def random_values(layout, compute, numbers):
    """Positive, exact in every format, and with enough ties for the comparisons."""
    if layout.format is I32:
        return numbers.permutation(131)[: layout.shape[0]].astype(np.int32)
    values = numbers.integers(1, 16, layout.shape) / 8
    signs = numbers.choice((-1, 1), layout.shape)
    values = values if compute.opfunc.name in ("log", "sqrt", "rsqrt") else values * signs
    return np.asarray(storable(values, layout.format))


def copy_from_lx(geometry):
    """An identity that reads the result where each core left it, if LX can hold that result."""
    compute, fold, layout = geometry.compute, geometry.fold, geometry.layouts[-1]
    if compute.result != plain_access(compute.parallel) or compute.index is not None:
        return None
    if geometry.partial_sums > 1:
        return None
    access = plain_access(range(len(layout.shape)))
    core, time = (
        tuple((compute.parallel.index(loop), factor) for loop, factor in digits)
        for digits in (fold.core, fold.time)
    )
    copy = Geometry(
        Compute(IDENTITY, layout.shape, (access,), access), (layout,) * 2, Fold(core, time)
    )
    fits = geometry.result.tile_bytes < 2**20
    return copy if fits and copy.first.ownership == geometry.result.ownership else None


def simulator_for(geometry):
    """`main` takes the operands, then the destination if the op is an identity."""
    compute, (*layouts, layout) = geometry.compute, geometry.layouts
    with planning() as plan:

        def upload(layout):
            if layout.format is I32:
                return plan.upload(layout, limit=131)
            return plan.upload(layout, dtype=np.float64, **{"fill": 0.0} if layout.padding else {})

        operands = [upload(layout) for layout in layouts]
        into = upload(layout) if compute.opfunc is IDENTITY else None
        copy = None if into else copy_from_lx(geometry)
        lx = 256 if copy else None
        result = plan.compute(compute, operands, layout, geometry.fold, into=into, lx=lx)
        if copy:
            result = plan.compute(copy.compute, [result], layout, copy.fold)
        module = plan.finish(result)
        run_passes(module, [LowerToLoops()], verify_each=True)
        return Simulator(module, None)


@pytest.mark.parametrize("opfunc", DRAWN, ids=str)
def test_random_ops_give_what_they_mean(opfunc):
    plain = opfunc.kind is Kind.POINTWISE and opfunc is not IDENTITY
    for seed in range(DRAWS // 4 if plain else DRAWS * (3 if opfunc is IDENTITY else 1)):
        geometry = random_op(opfunc, Random(f"{opfunc} {seed}"))
        compute, numbers = geometry.compute, np.random.default_rng(seed)
        *operands, into = (random_values(layout, compute, numbers) for layout in geometry.layouts)
        expected = evaluate(compute, operands, into)
        arguments = [ArrayTensor(x) for x in operands + [into] * (opfunc is IDENTITY)]
        simulator, what = simulator_for(geometry), f"{compute} {geometry.layouts} {geometry.fold}"
        for check in (False, True):
            (result,) = simulator.run(arguments, check=check)
            np.testing.assert_allclose(result, expected, rtol=2**-10, atol=1e-5, err_msg=what)


def test_a_restickify_moves_staggered_lanes_by_stored_position():
    access = plain_access((0,))
    layouts = Layout.of((64,), F32, staggered=True), Layout.of((64,), F32, (0, UNIT))
    geometry = Geometry(Compute(RESTICKIFY, (64,), (access,), access), layouts, Fold())
    (result,) = simulator_for(geometry).run([ArrayTensor(np.arange(64.0))])
    assert result.tolist() == sorted(range(64), key=lambda element: element // 4 % 2)


def test_a_loop_of_size_one_needs_no_padding_inside_a_stick():
    layouts = Layout.of((64,), F16), Layout.of((1,), F16, (0, UNIT))
    access = plain_access((0,))
    geometry = Geometry(Compute(IDENTITY, (1,), (access,), access), layouts, Fold())
    assert geometry.first.needed_extents() == {0: (64, 64)}


SQUARE = Layout.of((128, 128), F16)
BOTH = plain_access((0, 1))
NEGATE = Compute(OPFUNCS["neg"], (128, 128), (BOTH,), BOTH)
FIRST_ROW = Compute(OPFUNCS["neg"], (128, 128), ((Subscript(), Subscript.of(1)),), BOTH)
ROWS, COLUMNS = Fold(((0, 2),)), Fold(((1, 2),))
X, Y, Z = (n * SQUARE.bytes for n in range(3))


@pytest.mark.parametrize(
    ("compute", "reads", "address", "folds", "count"),
    [
        pytest.param(NEGATE, Y, Z, (ROWS, ROWS), 1, id="read-own-slice"),
        pytest.param(NEGATE, Y, X, (ROWS, ROWS), 1, id="overwrite-own-slice"),
        pytest.param(NEGATE, X, Z, (ROWS, COLUMNS), 1, id="read-after-read"),
        pytest.param(FIRST_ROW, Y, Z, (Fold(), Fold()), 1, id="one-core"),
        pytest.param(NEGATE, Y, Z, (ROWS, COLUMNS), 2, id="read-after-write"),
        pytest.param(FIRST_ROW, Y, Z, (ROWS, ROWS), 2, id="shared-read-after-write"),
        pytest.param(NEGATE, Z, X, (ROWS, COLUMNS), 2, id="write-after-read"),
        pytest.param(NEGATE, X, Y, (ROWS, COLUMNS), 2, id="write-after-write"),
        pytest.param(NEGATE, X, Y + 128, (ROWS, ROWS), 2, id="write-after-write-shifted"),
        pytest.param(NEGATE, X, Z, (ROWS, Fold(((0, 4),))), 2, id="other-core-count"),
    ],
)
def test_where_a_function_ends(compute, reads, address, folds, count):
    """The first op reads at X and writes at Y."""
    with planning() as plan:
        values = {place: plan.upload(SQUARE, place) for place in (X, Z)}
        values[Y] = plan.compute(NEGATE, [values[X]], SQUARE, folds[0], address=Y)
        result = plan.compute(compute, [values[reads]], SQUARE, folds[1], address=address)
        assert len(partition(read_schedule(plan.finish(result)).device_ops)) == count


def test_layers_share_functions_even_where_nothing_races():
    product = Compute(
        OPFUNCS["batchmatmul"], (128,) * 3, (plain_access((0, 2)), plain_access((2, 1))), BOTH, (2,)
    )
    with planning() as plan:
        value = weight = plan.upload(SQUARE)
        for _ in range(60):
            value = plan.compute(product, [value, weight], SQUARE)
            for _ in range(4):
                value = plan.compute(NEGATE, [value], SQUARE)
        module = plan.finish(value)
        LowerToLoops().run(module)
        assert list(functions(module)) == ["main", "batchmatmul_0", "neg_1", "neg_2"]


def test_launches_of_a_shared_function_keep_the_location_of_each_op():
    with planning() as plan:
        line = [ir.Location.name("layer", ir.Location.file("model.py", n, 0)) for n in (1, 2)]
        kernels = [[line[0], line[0], line[1]], [line[1], ir.Location.unknown(), line[0]]]
        value = plan.upload(SQUARE)
        for kernel, locations in enumerate(kernels):
            for location in locations:
                with location:
                    value = plan.compute(NEGATE, [value], SQUARE, ROWS, kernel=kernel)
        LowerToLoops().run(plan.finish(value))
        launches = [op for op in children(plan.main) if op.name == "ktir.launch"]
        assert [attribute_of(launch, "callee") for launch in launches] == ["neg_0"] * 2
        assert [split_location(launch.location) for launch in launches] == kernels


def test_a_device_tensor_cannot_be_used_on_the_host():
    text = """func.func @main() {
      %0 = "ktir.empty"() {memory = #ktir.ddr<0>}
        : () -> tensor<64xf16, #ktir.layout<{device_size = [1, 64], dims = [0, 0]}>>
      %1 = arith.negf %0 : tensor<64xf16, #ktir.layout<{device_size = [1, 64], dims = [0, 0]}>>
      return
    }"""
    with planning(), pytest.raises(Error, match="uses a device tensor on the host"):
        LowerToLoops().run(ir.Module.parse(text).operation)
