"""Given a real file's op, layouts, splits and addresses, the emitter writes that file's fields."""

import json
import re
from math import inf

import pytest

from helpers.planned import planning
from helpers.reference import reference_path
from ktir.compute import Compute, Subscript, plain_access
from ktir.layout import UNIT, Layout
from ktir.machine.fold import Fold
from ktir.machine.formats import DL16, F16, F32, FP8, I32
from ktir.opfuncs import OPFUNCS, RIGHT
from ktir.superdsc.emit import write_export

SEGMENT = 2**34
ROWS = Fold(core=((0, 32),))


def hbm(address, shape, order, stick):
    """An operand in LPDDR5, whose dims lie in this order from the outside in."""
    sizes = [-(-(*shape, 1)[dim] // 64) if dim == stick else shape[dim] for dim in order]
    return Layout(shape, F16, (*order, stick), (*sizes, 64)), {"address": address}


def lx(address, *layout):
    return hbm(address, *layout)[0], {"lx": address}


def op(name, sizes, *maps, **fields):
    *inputs, result = (plain_access(loops) for loops in maps)
    return Compute(OPFUNCS[name], sizes, tuple(inputs), result, **fields)


SAMPLES = {
    "bundle_add_transpose/sdsc_1_add.json": (
        op("add", (1024, 1024), (0, 1), (1, 0), (0, 1)),
        Fold(core=((1, 32),)),
        hbm(3 * SEGMENT, (1024, 1024), (0, 1), 0),
        hbm(SEGMENT, (1024, 1024), (1, 0), 1),
        hbm(4 * SEGMENT, (1024, 1024), (0, 1), 0),
    ),
    "add_scalar_broadcast.json": (
        op("add", (512, 12800), (0, 1), (), (0, 1)),
        ROWS,
        lx(0, (512, 12800), (0, 1), 1),
        hbm(4 * SEGMENT, (), (UNIT,), UNIT),
        lx(0, (512, 12800), (0, 1), 1),
    ),
    "neg_backgap.json": (
        op("neg", (512, 12800), (0, 1), (0, 1)),
        ROWS,
        hbm(209715200, (512, 25600), (0, 1), 1),
        hbm(0, (512, 12800), (1, 0), 1),
    ),
    "bundle_rmsnorm/sdsc_3.json": (
        op("add", (512,), (0,), (), (0,)),
        ROWS,
        lx(262144, (512,), (UNIT, 0), UNIT),
        hbm(2 * SEGMENT, (), (UNIT,), UNIT),
        lx(262144, (512,), (UNIT, 0), UNIT),
    ),
    "bundle_rmsnorm/sdsc_5.json": (
        op("mul", (512, 4096), (0, 1), (0,), (0, 1)),
        ROWS,
        lx(131072, (512, 4096), (0, 1), 1),
        lx(262144, (512,), (UNIT, 0), UNIT),
        lx(0, (512, 4096), (1, 0), 1),
    ),
    "bundle_rmsnorm/sdsc_2.json": (
        op("mean", (512, 4096), (0, 1), (0,), reduced=(1,), constants=(1 / 4096,)),
        ROWS,
        lx(0, (512, 4096), (0, 1), 1),
        lx(262144, (512,), (UNIT, 0), UNIT),
    ),
    "sum_nonstick_lx.json": (
        op("sum", (512, 32, 2, 64, 2), range(5), range(4), reduced=(4,)),
        ROWS,
        lx(262144, (512, 32, 2, 64, 2), (3, 1, 2, 4, 0), 3),
        lx(524288, (512, 32, 2, 64), (3, 1, 2, 0), 3),
    ),
    "matmul_2d.json": (
        op("batchmatmul", (1024,) * 3, (0, 2), (2, 1), (0, 1), reduced=(2,)),
        ROWS,
        *(hbm(n * SEGMENT, (1024, 1024), (1, 0), 1) for n in range(3)),
    ),
    "bmm_split_reduction.json": (
        op("batchmatmul", (64, 32, 576, 128), (0, 1, 3), (0, 3, 2), (0, 1, 2), reduced=(3,)),
        Fold(core=((3, 2), (1, 4), (2, 3))),
        hbm(0, (64, 32, 128), (1, 2, 0), 2),
        hbm(SEGMENT, (64, 128, 576), (1, 2, 0), 2),
        hbm(2 * SEGMENT, (64, 32, 576), (1, 2, 0), 2),
    ),
    "bmm_shared_weight.json": (
        op("batchmatmul", (1, 512, 4096, 12800), (0, 1, 3), (3, 2), (0, 1, 2), reduced=(3,)),
        Fold(core=((1, 4), (2, 8))),
        hbm(13107200, (1, 512, 12800), (0, 2, 1), 2),
        hbm(SEGMENT, (12800, 4096), (0, 1), 1),
        hbm(2 * SEGMENT, (1, 512, 4096), (0, 2, 1), 2),
    ),
    "bundle_add_transpose/sdsc_0_ReStickifyOpHBM.json": (
        op("ReStickifyOpHBM", (1024, 1024), (0, 1), (0, 1)),
        Fold(core=((0, 16), (1, 2))),
        hbm(0, (1024, 1024), (1, 0), 1),
        hbm(3 * SEGMENT, (1024, 1024), (0, 1), 0),
    ),
}


def export(folder, schema, compute, fold, *operands):
    """Export the op after whatever puts its inputs in LX; give its file and launch arguments."""
    *inputs, (result, place) = operands
    with planning() as plan:
        values = [plan.upload(layout, where.get("address")) for layout, where in inputs]
        for n, (layout, where) in enumerate(inputs):
            if "lx" in where:
                loops = range(len(layout.shape))
                copy = op("identity", layout.shape, loops, loops)
                values[n] = plan.compute(copy, [values[n]], layout, fold, **where)
        plan.compute(compute, values, result, fold, **place)
        write_export(plan.finish(), folder, schema)
    (launch,) = json.loads((folder / "manifest.json").read_text())["launches"]
    return max((folder / launch["bundle"]).glob("*.json")), launch["arguments"]


def fields(path, arguments=()):
    """A file's content with symbols looked up, less the empty fields that only later files have."""
    (root,) = json.loads(path.read_text()).values()
    (dsc,) = root["dscs_"][0].values()
    for tile in dsc["dataStageParam_"]["0"].values():
        for name in [name for name, value in tile.items() if value == {}]:
            del tile[name]
    for node in dsc["scheduleTree_"]:
        node.setdefault("indirectAllocType_", "no_indirection")
        if node.pop("isStartAddrSymbolic_", 0):
            values = symbol_values(path.with_name("bundle.mlir").read_text(), arguments)
            starts = node["startAddressCoreCorelet_"]["data_"]
            starts |= {core: str(values[int(symbol)]) for core, symbol in starts.items()}
    return root


def symbol_values(text, arguments):
    values = {f"%arg{n}": address for n, address in enumerate(arguments)}
    for name, operands in re.findall(r"(%\w+) = [\w.]+ (?:value from )?(.+?) :", text):
        values[name] = sum(int(values.get(term, term)) for term in operands.split(", "))
    return {
        int(symbol): values[name]
        for names, symbols in re.findall(r'execute \((.+)\).*symbol_ids"?=\[(.+)\]', text)
        for name, symbol in zip(names.split(", "), symbols.split(", "), strict=True)
    }


@pytest.mark.parametrize("name", SAMPLES)
def test_reproduces_sample(name, tmp_path):
    sample = fields(reference_path("superdsc", "samples", name))
    assert fields(*export(tmp_path, "classic", *SAMPLES[name])) == sample


def row_major(shape, format=F16):
    rank = len(shape)
    return Layout.of(shape, format).resized({}, range(rank)), {}


def default(shape, format=F16, order=None, **fields):
    return Layout.of(shape, format, order, **fields), {}


def window(position, tap):
    return Subscript(((position, 2), (tap, 1)))


GATHER = Compute(
    OPFUNCS["identity"],
    (128, 256),
    ((Subscript(indirect=True), Subscript.of(1)),),
    plain_access((0, 1)),
    index=plain_access((0,)),
)
GENERATED = {
    "masked_max": (
        op("max", (64, 100), (0, 1), (0,), reduced=(1,), mask=-inf),
        ROWS,
        default((64, 100)),
        default((64,), order=(0, UNIT)),
    ),
    "widen": (
        op("dl16tofp32", (64, 128), (0, 1), (0, 1)),
        ROWS,
        default((64, 128)),
        default((64, 128), F32, staggered=True),
    ),
    "restickify": (
        op("ReStickifyOpHBM", (128, 256), (0, 1), (0, 1)),
        Fold(core=((0, 2), (1, 4))),
        default((128, 256)),
        default((128, 256), order=(1, 0)),
    ),
    "gather_dense_index": (
        GATHER,
        Fold(),
        row_major((1000, 256)),
        default((128,), I32),
        row_major((128, 256)),
    ),
    "gather_sparse_index": (
        GATHER,
        Fold(),
        row_major((1000, 256)),
        default((128,), I32, (0, UNIT)),
        row_major((128, 256)),
    ),
    "matmul_fp8": (
        op("batchmatmulfp8", (64, 128, 256), (0, 2), (2, 1), (0, 1), reduced=(2,)),
        Fold(),
        default((64, 256), FP8),
        default((256, 128), FP8, parts=RIGHT[FP8].over(1, 0)),
        default((64, 128), DL16),
    ),
    "avgpool": (
        Compute(
            OPFUNCS["avgpoolfwd"],
            (4, 4, 64, 2, 2),
            ((window(0, 3), window(1, 4), Subscript.of(2)),),
            plain_access(range(3)),
            reduced=(3, 4),
            constants=(0.25,),
        ),
        Fold(),
        row_major((8, 8, 64)),
        row_major((4, 4, 64)),
    ),
    "conv2d": (
        Compute(
            OPFUNCS["conv2d"],
            (4, 4, 64, 64, 2, 2),
            ((window(0, 4), window(1, 5), Subscript.of(3)), plain_access((4, 5, 3, 2))),
            plain_access(range(3)),
            reduced=(3, 4, 5),
        ),
        Fold(),
        row_major((8, 8, 64)),
        row_major((2, 2, 64, 64)),
        row_major((4, 4, 64)),
    ),
}


def levels(entry):
    steps = [each["Affine"]["alpha_"] for each in entry["folds"]["dim_prop_func"]]
    return steps, [each["factor_"] for each in entry["folds"]["dim_prop_attr"]]


@pytest.mark.parametrize("name", GENERATED)
def test_reproduces_the_file_of_torch_spyres_generator(name, tmp_path):
    """Its addresses are symbols with no bundle, so only their sharing among cores is compared."""
    ours, _ = export(tmp_path, "classic", *GENERATED[name])
    roots = []
    for path in ours, reference_path("superdsc", "generated", f"{name}.json"):
        (root,) = json.loads(path.read_text()).values()
        root.pop("debug_handle_", None)
        for node in next(iter(root["dscs_"][0].values()))["scheduleTree_"]:
            starts = node["startAddressCoreCorelet_"]["data_"]
            starts |= {core: list(starts.values()).index(at) for core, at in starts.items()}
        roots.append(root)
    if name == "matmul_fp8":  # the generator's fold of the weight has since been withdrawn
        weights = (root["dscs_"][0]["batchmatmulfp8"]["scheduleTree_"][1] for root in roots)
        stated, _ = [weight["coordinates_"].pop("coordInfo") for weight in weights]
        assert levels(stated["in"]) == ([256, 0, 0, 2, 1], [1, 1, 1, 128, 2])
        assert levels(stated["out"]) == ([128, 0, 0, 64, 1], [1, 1, 1, 2, 64])
    assert roots[0] == roots[1]


def test_a_view_moves_the_start_by_its_offset(tmp_path):
    compute, *rest = SAMPLES["neg_backgap.json"]
    right_half = (Subscript.of(0), Subscript(((1, 1),), 12800))
    view = Compute(compute.opfunc, compute.sizes, (right_half,), compute.result)
    node = fields(*export(tmp_path, "lean", view, *rest))["dscs_"][0]["neg"]["scheduleTree_"][0]
    assert node["startAddressCoreCorelet_"]["data_"]["[0, 0, 0]"] == str(209715200 + 12800 * 2)
    assert node["backGapCore_"] == {"out": {"-1": "12800"}}
