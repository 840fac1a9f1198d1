"""Hand-planned ops: what the files say, and that running them gives NumPy's answer."""

import json

import numpy as np
import pytest

import ktir
import ktir.superdsc
from helpers.planned import planning
from helpers.schemas import check_export
from helpers.traffic import exported_traffic
from ktir.compute import Compute, Subscript, plain_access
from ktir.layout import UNIT, Layout
from ktir.machine.fold import Fold
from ktir.machine.formats import F16, F32, I32
from ktir.opfuncs import IDENTITY, OPFUNCS, RESTICKIFY
from ktir.superdsc.emit import SCHEMAS, write_export

BOTH = plain_access((0, 1))
ROW = plain_access((0,))


def integers(*shape, dtype=np.float16):
    """Small enough that DL16 holds them and their sums exactly."""
    return np.random.default_rng(sum(shape)).integers(-3, 4, shape).astype(dtype)


def sparse(shape, format=F16):
    return Layout.of(shape, format, (*range(len(shape)), UNIT))


@pytest.fixture(params=SCHEMAS)
def run(tmp_path, request):
    """Export one op and run it; gives its result and its DSC."""

    def run(compute, layouts, arrays, fold=None, into=False):
        with planning() as plan:
            values = [plan.upload(layout) for layout in layouts[: len(arrays)]]
            destination = values.pop() if into else None
            result = plan.compute(compute, values, layouts[-1], fold, into=destination)
            write_export(plan.finish(result), tmp_path, request.param)
        check_export(tmp_path)
        (root,) = json.loads((tmp_path / "bundle_0" / "sdsc_0.json").read_text()).values()
        (dsc,) = root["dscs_"][0].values()
        return ktir.superdsc.run(tmp_path, *arrays)[0], dsc

    return run


def gaps(dsc, operand):
    listed = dsc["scheduleTree_"][operand].get("backGapCore_", {})
    return {dim: int(gap["-1"]) for dim, gap in listed.items()}


def constants(dsc):
    return {c["name_"]: c["data_"]["data_"]["[0, 0, 0]"][0] for c in dsc["constantInfo_"].values()}


def test_loops_that_share_a_dim_become_dims_with_gaps(run):
    """The first 128 of each 192 columns, from the second group on."""
    x = integers(4, 576)
    view = (Subscript.of(0), Subscript(((1, 192), (2, 1)), 192))
    compute = Compute(OPFUNCS["neg"], (4, 2, 128), (view,), plain_access(range(3)))
    layouts = Layout.of(x.shape, F16), Layout.of((4, 2, 128), F16)
    result, dsc = run(compute, layouts, [x], Fold(core=((1, 2), (2, 2))))
    assert dsc["scheduleTree_"][0]["layoutDimOrder_"] == ["mb", "out", "x"]
    assert gaps(dsc, 0) == {"out": 64}
    np.testing.assert_array_equal(result, -x.reshape(4, 3, 192)[:, 1:, :128])


def test_an_innermost_step_gets_a_dim_of_its_own(run):
    x = integers(12, 128)
    view = (Subscript(((0, 3),), 1), Subscript.of(1))
    layouts = Layout.of(x.shape, F16), Layout.of((4, 128), F16)
    result, dsc = run(Compute(IDENTITY, (4, 128), (view,), BOTH), layouts, [x])
    assert (dsc["N_"]["x_"], gaps(dsc, 0)) == (1, {"x": 2})
    np.testing.assert_array_equal(result, x[1::3])


@pytest.mark.parametrize("padded", [0, 1])
def test_matmul_steps_over_a_padded_unit_dim(run, padded):
    a, b = integers(1, 2, 128), integers(1, 128, 128)
    layouts = [Layout.of(shape, F16) for shape in (a.shape, b.shape, (2, 128))]
    layouts[padded] = layouts[padded].resized({0: 64})
    maps = tuple((Subscript(), *plain_access(loops)) for loops in ((0, 2), (2, 1)))
    compute = Compute(OPFUNCS["batchmatmul"], (2, 128, 128), maps, BOTH, (2,))
    result, dsc = run(compute, layouts, [a, b])
    assert gaps(dsc, padded) == {"x": 63}
    np.testing.assert_array_equal(result, a[0] @ b[0])


def test_a_mask_covers_the_padding_with_a_finite_value(run):
    x = integers(3, 100) - 9
    compute = Compute(OPFUNCS["max"], x.shape, (BOTH,), ROW, (1,), mask=-np.inf)
    result, dsc = run(compute, (Layout.of(x.shape, F16), sparse((3,))), [x], Fold(core=((0, 3),)))
    assert dsc["coordinateMasking_"] == {"out": [[100, 28]]}
    assert constants(dsc) == {"samv-maskvalue": 0xFFFE}
    np.testing.assert_array_equal(result, x.max(1))


def test_the_mask_of_a_mean_is_constant_0(run):
    """Torch-Spyre writes `maskingConstId_` 0 whichever constant has that key."""
    x = integers(3, 32)
    compute = Compute(OPFUNCS["mean"], x.shape, (BOTH,), ROW, (1,), constants=(1 / 32,), mask=0.0)
    result, dsc = run(compute, (Layout.of(x.shape, F16), sparse((3,))), [x])
    assert (dsc["maskingConstId_"], dsc["constantInfo_"]["0"]["name_"]) == (0, "samv-maskvalue")
    np.testing.assert_array_equal(result, x.mean(1))


@pytest.mark.parametrize("to_sparse", [True, False])
def test_restickify_between_dense_and_sparse_sweeps_64_planes(run, to_sparse):
    x = integers(128)
    dense = Layout.of(x.shape, F16).with_planes().resized({UNIT: 64})
    layouts = (dense, sparse(x.shape))[:: 1 if to_sparse else -1]
    result, dsc = run(Compute(RESTICKIFY, x.shape, (ROW,), ROW), layouts, [x])
    assert (dsc["N_"]["x_"], [ds["scale_"] for ds in dsc["labeledDs_"]]) == (64, [[1, 1]] * 2)
    np.testing.assert_array_equal(result, x)


def test_widening_leaves_the_stagger_that_the_copy_undoes(run):
    x = integers(2, 100)
    layouts = Layout.of(x.shape, F16), Layout.of(x.shape, F32, staggered=True)
    result, dsc = run(Compute(OPFUNCS["dl16tofp32"], x.shape, (BOTH,), BOTH), layouts, [x])
    assert [info["stickSize_"] for info in dsc["primaryDsInfo_"].values()] == [[64], [32]]
    np.testing.assert_array_equal(result, x)


def test_restickify_moves_staggered_lanes_by_position(run):
    x = integers(32, 64, dtype=np.float32)
    layouts = Layout.of(x.shape, F32, staggered=True), Layout.of(x.shape, F32, (1, 0))
    result, _ = run(Compute(RESTICKIFY, x.shape, (BOTH,), BOTH), layouts, [x])
    np.testing.assert_array_equal(result, x.reshape(32, 8, 2, 4).swapaxes(1, 2).reshape(x.shape))


def test_time_loop_advances_along_two_loops(run, tmp_path):
    x = integers(8, 256)
    fold = Fold(core=((0, 2),), time=((1, 2), (0, 2)))
    layouts = Layout.of(x.shape, F16), Layout.of(x.shape, F16).resized({}, (0, 1))
    result, dsc = run(Compute(OPFUNCS["abs"], x.shape, (BOTH,), BOTH), layouts, [x], fold)
    assert (dsc["N_"]["mb_"], dsc["N_"]["out_"]) == (4, 128)
    assert exported_traffic(tmp_path) == 2 * x.nbytes
    np.testing.assert_array_equal(result, abs(x))


def test_convolution_split_along_its_overlapping_windows(run):
    image, filters = integers(6, 64), integers(3, 64, 128)
    maps = ((Subscript(((0, 1), (3, 1))), Subscript.of(2)), plain_access((3, 2, 1)))
    compute = Compute(OPFUNCS["conv2d"], (4, 128, 64, 3), maps, BOTH, (2, 3))
    layouts = [Layout.of(shape, F16) for shape in (image.shape, filters.shape, (4, 128))]
    result, dsc = run(compute, layouts, [image, filters], Fold(core=((0, 2),)))
    assert dsc["N_"]["paddingSizes_"]["i"]["totalSize_"] == 6
    folds = dsc["scheduleTree_"][0]["coordinates_"]["coordInfo"]["i"]["folds"]
    assert folds["dim_prop_func"][0]["Affine"]["alpha_"] == 2
    assert [level["factor_"] for level in folds["dim_prop_attr"]] == [2, 1, 1, 4]
    np.testing.assert_array_equal(result, sum(image[n : n + 4] @ filters[n] for n in range(3)))


def test_gather_reads_part_of_each_row(run, tmp_path):
    table, rows = integers(10, 192), np.array([7, 0, 9, 7], np.int32)
    picked = (Subscript(indirect=True), Subscript(((1, 1),), 64))
    compute = Compute(IDENTITY, (4, 128), (picked,), BOTH, index=ROW)
    layouts = Layout.of(table.shape, F16).resized({}, (0, 1)), sparse((4,), I32)
    layouts += (Layout.of((4, 128), F16),)
    result, dsc = run(compute, layouts, [table, rows], Fold(core=((0, 2),)))
    assert dsc["computeOp_"][0]["indirectAccessIndexLabeledDs"] == ["Tensor0-idx0"]
    assert exported_traffic(tmp_path) == 2 * result.nbytes + 4 * 128
    np.testing.assert_array_equal(result, table[rows, 64:])


ROW_MAJOR = Layout.of((10, 128), F16).resized({}, (0, 1))
PICKED = (Subscript(indirect=True), Subscript.of(1))
RAGGED_MAX = Compute(OPFUNCS["max"], (3, 100), (BOTH,), ROW, (1,), mask=-np.inf)
DILATED = (Subscript(((0, 1), (3, 2))), Subscript.of(2)), plain_access((3, 2, 1))
FORBIDDEN = {
    "mask-unsplit": (RAGGED_MAX, [Layout.of((3, 100), F16), sparse((3,))], ((1, 2),)),
    "mask-form": (RAGGED_MAX, [Layout.of((3, 100), F32), sparse((3,), F32)], ()),
    "table-unsplit": (
        Compute(IDENTITY, (4, 128), (PICKED,), BOTH, index=ROW),
        [ROW_MAJOR, sparse((4,), I32), Layout.of((4, 128), F16)],
        ((1, 2),),
    ),
    "index-form": (
        Compute(IDENTITY, (2, 3), (PICKED,), BOTH, index=BOTH),
        [sparse((5, 3)).resized({}, (0, 1, UNIT)), sparse((2, 3), I32), sparse((2, 3))],
        (),
    ),
    "restickify-scales": (
        Compute(RESTICKIFY, (128,), (ROW,), ROW),
        [sparse((128,)), Layout.of((128,), F16)],
        (),
    ),
    "conv-shape": (
        Compute(OPFUNCS["conv2d"], (4, 64, 64, 3), DILATED, BOTH, (2, 3)),
        [Layout.of(shape, F16) for shape in ((8, 64), (3, 64, 64), (4, 64))],
        (),
    ),
}


@pytest.mark.parametrize("rule", FORBIDDEN)
def test_a_plan_that_breaks_a_rule_is_not_exported(rule, tmp_path):
    compute, (*operands, result), cores = FORBIDDEN[rule]
    with planning() as plan:
        values = [plan.upload(layout) for layout in operands]
        module = plan.finish(plan.compute(compute, values, result, Fold(cores)))
        with pytest.raises(ktir.Error, match=f"{compute.opfunc} at .* rule {rule} "):
            write_export(module, tmp_path)


def test_scatter_keeps_the_other_rows(run):
    new, rows, table = integers(2, 128), np.array([4, 1], np.int32), integers(6, 128)
    picked = (Subscript(indirect=True), Subscript.of(1))
    compute = Compute(IDENTITY, new.shape, (BOTH,), picked, index=ROW)
    layouts = Layout.of(new.shape, F16), sparse((2,), I32)
    layouts += (Layout.of(table.shape, F16).resized({}, (0, 1)),)
    result, _ = run(compute, layouts, [new, rows, table.copy()], Fold(core=((0, 2),)), into=True)
    table[rows] = new
    np.testing.assert_array_equal(result, table)


def test_equal_kernels_share_a_bundle(tmp_path):
    x, layout = integers(4, 64), Layout.of((4, 64), F16)
    with planning() as plan:
        value = plan.upload(layout)
        for kernel, name in enumerate(("neg", "neg", "abs", "neg")):
            compute = Compute(OPFUNCS[name], x.shape, (BOTH,), BOTH)
            value = plan.compute(compute, [value], layout, kernel=kernel)
        write_export(plan.finish(value), tmp_path)
    launches = json.loads((tmp_path / "manifest.json").read_text())["launches"]
    assert [launch["bundle"][-1] for launch in launches] == list("0010")
    np.testing.assert_array_equal(ktir.superdsc.run(tmp_path, x)[0], -abs(x))


def test_an_op_that_cannot_be_stated_is_named_and_nothing_is_written(tmp_path):
    """A stride of 2 rows does not divide the stride of the next dim, which is 5."""
    layouts = Layout.of((5, 128), F16), Layout.of((2, 128), F16)
    compute = Compute(IDENTITY, (2, 128), ((Subscript(((0, 2),)), Subscript.of(1)),), BOTH)
    with planning() as plan:
        module = plan.finish(plan.compute(compute, [plan.upload(layouts[0])], layouts[1]))
        with pytest.raises(ktir.Error, match=r"identity at .* strides of 2 and 5 that do not nest"):
            write_export(module, tmp_path / "export")
    assert not (tmp_path / "export").exists()
