"""Each of the back end's rules, broken in a file that is otherwise sound, is named by `verify`."""

import copy

import pytest

import ktir
from helpers.superdsc import (
    FP8,
    FP16,
    FP32,
    Tensor,
    broken_rules,
    coordinates,
    describe,
    dsc_of,
    indirect,
    put,
    root_of,
    save,
    shuffle,
    windowed,
)
from ktir.machine.backend_rules import Rule
from ktir.superdsc import verify

SIZES = {"mb": 4, "out": 128}
ROWS = Tensor("mb out", "out")
HALVES = Tensor("mb out", "out", steps={"out": 4 * 128})
DEPTHWISE = "depthwiseconv2dnative"
NODES, LABELS = "scheduleTree_", "labeledDs_"


def changed(document, *path, to):
    document = copy.deepcopy(document)
    put(dsc_of(document), path, to)
    return document


def masked(name="max", ranges=([100, 28],), format=FP16, bits=0, cores=1):
    source = Tensor("mb out", "out", format, steps={"out": 4 * 128})
    result = Tensor("mb -out" if name == "max" else "mb out", "out", format)
    mask = {"coordinateMasking_": {"out": list(ranges)}, "maskingConstId_": 0}
    document = describe(
        name, SIZES, source, result, slices={"out": cores}, constants={"samv-maskvalue": 0}, **mask
    )
    constant = dsc_of(document)["constantInfo_"]["0"]
    constant["dataFormat_"], constant["data_"]["data_"] = format, {"[0, 0, 0]": [bits]}
    return document


def widen(dims, at=(None, None)):
    sizes = {dim: {"mb": 1, "out": 128}[dim] for dim in dims.split()}
    return describe(
        "dl16tofp32", sizes, Tensor(dims, "out", lx=at[0]), Tensor(dims, "out", FP32, at[1])
    )


def fp8_weights(cores, columns=((64, 2), (1, 64))):
    levels = {
        "in": [(256 // cores, cores), (128, 2 // cores), (1, 128)],
        "out": [(128, 1), *columns],
    }
    return Tensor("in out", "in out", FP8, steps={"in": 64 * 128}, node=coordinates(**levels))


def fp8_matmul(cores=1, lanes=((8, 8), (64, 2), (1, 8)), **weights):
    levels = coordinates(**{"in": [(256 // cores, cores), (128, 2 // cores), *lanes]})
    rows = Tensor("mb in", "in", FP8, steps={"in": 4 * 128}, node=levels)
    operands = rows, fp8_weights(cores, **weights), ROWS
    return describe("batchmatmulfp8", SIZES | {"in": 256}, *operands, slices={"in": cores})


def fp8_quantise(cores):
    operands = Tensor("in out", "out", steps={"in": 128 * 128}), fp8_weights(cores)
    return describe("qfp8wt", {"in": 256, "out": 128}, *operands, slices={"in": cores})


def topk(k=4, cores=1):
    operands = Tensor("mb out -x", "out", steps={"mb": 8 * 128}), Tensor("x out -mb", "out")
    return describe("topkvalue", {"mb": 16, "x": k, "out": 64}, *operands, slices={"mb": cores})


def classic(document):
    root_of(document)["coreFoldProp_"] = {"factor_": 1, "label_": "core"}
    return document


def index_last():
    document = indirect(dense=False)
    dsc = dsc_of(document)
    dsc[NODES][0]["ldsIdx_"] = dsc[LABELS][0]["ldsIdx_"] = 3
    dsc["computeOp_"][0]["indirectAccessIndexLabeledDs"] = ["Tensor0-idx3"]
    return document


def index_with_a_data_dim():
    document = indirect(dense=False)
    dsc, order = dsc_of(document), {"layoutDimOrder_": ["out", "mb", "x"]}
    dsc[NODES][0] |= order | {"maxDimSizes_": [-1, -1, 1]}
    dsc["primaryDsInfo_"]["A"] |= order
    dsc[LABELS][0]["scale_"] = [-1, 1, 1]
    return document


SPARSE_GATHER, CONV, EXCHANGE = indirect(dense=False), windowed("conv2d"), shuffle((4, 1), (1, 4))
GAP = {"backGapCore_": {"mb": {"0": "2"}}}
ALL_REDUCED = Tensor("-mb -out", "out")

SOUND = [
    fp8_matmul(columns=[(128, 1), (1, 128)]),
    masked(),
    masked("exp"),
    *(masked(format=FP32, bits=bits) for bits in (0, 0xFF7FFF7F, 0x7F7F7F7F)),
    widen("mb out"),
    indirect(slices={"mb": 2}),
    SPARSE_GATHER,
    CONV,
    changed(classic(windowed("conv2d")), "pdsRelation_", to={"isPdsReuse": 1}),
    windowed("conv2d", (1, 3), slices={"i": 2}),
    windowed("conv2d", stride=2, lx=(0, None)),
    windowed(DEPTHWISE, (9, 9)),
    windowed("avgpoolfwd", stride=2, slices={"i": 2}),
    fp8_matmul(),
    fp8_quantise(1),
    topk(),
    describe("neg", {"mb": 65535 * 32, "out": 64}, ROWS, ROWS),
    describe("sum", SIZES, ROWS, ALL_REDUCED),
    describe("neg", SIZES, Tensor("mb out", "out", node=GAP), ROWS),
    EXCHANGE,
]

FAULTS = {
    Rule.MASK_UNSPLIT: [masked(cores=2)],
    Rule.MASK_FORM: [masked(ranges=([84, 12], [116, 12])), masked(format=FP32, bits=0xFF7FFFFF)],
    Rule.MASK_OP: [masked("neg")],
    Rule.CONVERSION_DIMS: [widen("out")],
    Rule.TABLE_UNSPLIT: [indirect(slices={"out": 2}), indirect(scatter=True, slices={"out": 2})],
    Rule.INDEX_FORM: [
        index_last(),
        index_with_a_data_dim(),
        changed(SPARSE_GATHER, NODES, 0, "maxDimSizes_", to=[-1, -1]),
        changed(SPARSE_GATHER, NODES, 0, "layoutDimOrder_", to=["x", "mb"]),
        changed(SPARSE_GATHER, NODES, 1, "maxDimSizes_", to=[-1, -1, 1]),
        changed(SPARSE_GATHER, NODES, 1, "layoutDimOrder_", to=["mb", "out", "x"]),
        changed(SPARSE_GATHER, NODES, 2, "maxDimSizes_", to=[-1, -1, -1]),
        changed(SPARSE_GATHER, LABELS, 2, "scale_", to=[1, 1, 1]),
    ],
    Rule.WINDOW_FIELDS: [
        changed(CONV, NODES, 0, "padding_", to={}),
        changed(CONV, NODES, 0, "coordinates_", "coordInfo", "j", "padding", to="nopad"),
        changed(
            CONV,
            NODES,
            0,
            "coordinates_",
            to=dsc_of(windowed("conv2d", (3, 3)))[NODES][0]["coordinates_"],
        ),
        changed(CONV, LABELS, 0, "memOrg_", "hbm", "isPadded", to=0),
        changed(CONV, "primaryDsInfo_", "A", "stickRepl_", to=None),
        classic(windowed("maxpoolfwd")),
    ],
    Rule.CONV_SHAPE: [
        windowed("conv2d", (1, 1)),
        windowed("conv2d", (1, 4)),
        windowed("conv2d", dilation=2),
        windowed("conv2d", stride=2, spare=1),
        windowed("conv2d", stride=2, slices={"i": 2}),
        changed(CONV, NODES, 2, "backGapCore_", to={"j": {"-1": "2"}}),
    ],
    Rule.DEPTHWISE_SHAPE: [
        windowed(DEPTHWISE, (10, 1)),
        windowed(DEPTHWISE, dilation=2),
        windowed(DEPTHWISE, stride=2, slices={"i": 2}),
    ],
    Rule.POOL_SHAPE: [windowed("avgpoolfwd", (1, 2))],
    Rule.POOL_INPUT: [windowed("maxpoolfwd", lx=(0, None))],
    Rule.TAPS_UNSPLIT: [
        changed(
            windowed("maxpoolfwd", slices={"ki": 2}),
            *(NODES, 0, "startAddressCoreCorelet_", "data_", "[1, 0, 0]"),
            to=str(5 * 128),
        )
    ],
    Rule.WINDOW_RESULT: [
        windowed(name, lx=(None, 0)) for name in ("conv2d", DEPTHWISE, "avgpoolfwd")
    ],
    Rule.FP8_LANES: [fp8_matmul(lanes=[(1, 128)])],
    Rule.FP8_WEIGHT_FOLD: [
        fp8_matmul(columns=[(16, 64), (8, 2), (1, 1)]),
        changed(fp8_matmul(), NODES, 1, "coordinates_", to={}),
    ],
    Rule.FP8_DEPTH: [fp8_matmul(cores=2)],
    Rule.FP8_WEIGHT: [fp8_quantise(2)],
    Rule.RESTICKIFY_SCALES: [
        describe(
            "ReStickifyOpHBM", {"mb": 64, "x": 64}, Tensor("mb -x", "x"), Tensor("mb -x", "mb")
        )
    ],
    Rule.SPLIT_SUM_RESULT: [
        describe("sum", SIZES, HALVES, Tensor("mb -out", "out", lx=0), slices={"out": 2})
    ],
    Rule.REDUCED_DIMS: [describe("sum", SIZES, HALVES, ALL_REDUCED, slices={"out": 2})],
    Rule.TOPK_SPLIT: [topk(k=5), topk(cores=2)],
    Rule.LX_GAP: [describe("neg", SIZES, Tensor("mb out", "out", lx=0, node=GAP), ROWS)],
    Rule.SPAN: [
        describe("neg", {"mb": 65535 * 32 + 1, "out": 64}, ROWS, ROWS),
        describe("neg", {"mb": 2**21, "out": 128}, ROWS, ROWS),
    ],
    Rule.SHUFFLE_FORM: [
        changed(EXCHANGE, NODES, 0, "component_", to="hbm"),
        changed(EXCHANGE, NODES, 1, "coordinates_", to={}),
        changed(EXCHANGE, NODES, 1, "coordinates_", to=dsc_of(EXCHANGE)[NODES][0]["coordinates_"]),
        changed(EXCHANGE, LABELS, 0, "scale_", to=[-1, 1]),
        changed(EXCHANGE, LABELS, 0, "dsType_", to="A"),
    ],
    Rule.SHUFFLE_OVERLAP: [shuffle((4, 1), (1, 4), at=at) for at in ((0, 12160), (12160, 0))],
    Rule.SHUFFLE_BALANCE: [
        shuffle((3, 4), (12, 1), 24),
        shuffle((3, 2), (2, 1), 6),
        shuffle((4, 1), (1, 2), 4),
        shuffle((4, 1), (2, 1)),
        shuffle((2, 1), (1, 1), 4),
        shuffle((1, 1), (2, 1), 3),
        changed(EXCHANGE, NODES, 0, "coordinates_", "coreIdToWkSlice_", "0", "mb", to=1),
    ],
}


def bundle(folder, *documents, loop=False):
    files = [save(document, folder / f"{n}.json") for n, document in enumerate(documents)]
    calls = " ".join(f'sdscbundle.sdsc_execute () {{sdsc_filename="{f.name}"}}' for f in files)
    if loop:
        calls = f"scf.for %i = %one to %two step %one {{ {calls} }}"
    constants = "%one = arith.constant 1 : index %two = arith.constant 2 : index"
    (folder / "bundle.mlir").write_text(f"func.func @f() {{ {constants} {calls} return }}")
    return folder


def scatter_from_lx(address):
    document = changed(indirect(scatter=True), LABELS, 1, "memOrg_", to={"lx": {"isPresent": 1}})
    node = dsc_of(document)[NODES][1]
    node["component_"], node["startAddressCoreCorelet_"]["data_"] = "lx", {"[0, 0, 0]": address}
    return document


def wide(name, source, result):
    operands = (Tensor("mb out", "out", FP32, lx) for lx in (source, result))
    return describe(name, {"mb": 1, "out": 128}, *operands)


WIDE_EXCHANGE = shuffle((4, 1), (1, 4), format=FP32)
WIDENED = widen("mb out", (None, 1024)), wide("exp", 1024, 0)
BUNDLE_FAULTS = {
    Rule.SHUFFLE_LOOP: ([EXCHANGE], True),
    Rule.SHUFFLE_STAGGER: ([*WIDENED, WIDE_EXCHANGE], False),
    Rule.SHUFFLE_READER: ([EXCHANGE, scatter_from_lx(2**17)], False),
}


def name_of(value):
    return value.label if isinstance(value, Rule) else next(iter(value))[2:]


def test_no_rule_is_left_out():
    in_manifests = {Rule.DCI_SHAPE, Rule.DCI_FORMATS}  # which test_export.py breaks
    # And these, ../test_runtime_rules.py.
    in_manifests |= {Rule.FINITE_UPLOAD, Rule.BUFFER_SIZE, Rule.MEMORY_SIZE, Rule.ALL_REDUCE_FORMAT}
    assert {*FAULTS, *BUNDLE_FAULTS, *in_manifests} == set(Rule)


@pytest.mark.parametrize("document", SOUND, ids=name_of)
def test_the_nearest_sound_file_passes(document, tmp_path):
    assert verify(save(document, tmp_path / "op.json"))


@pytest.mark.parametrize(
    ("rule", "document"), [(rule, each) for rule in FAULTS for each in FAULTS[rule]], ids=name_of
)
def test_a_planted_fault_is_named(rule, document, tmp_path):
    assert broken_rules(save(document, tmp_path / "op.json")) == {rule}


@pytest.mark.parametrize("rule", BUNDLE_FAULTS, ids=name_of)
def test_a_fault_between_files_is_named(rule, tmp_path):
    documents, loop = BUNDLE_FAULTS[rule]
    assert broken_rules(bundle(tmp_path, *documents, loop=loop)) == {rule}


def test_a_buffer_that_is_overwritten_loses_its_history(tmp_path):
    documents = *WIDENED, wide("exp", None, 0), WIDE_EXCHANGE, wide("exp", None, 2**17)
    assert len(verify(bundle(tmp_path, *documents, scatter_from_lx(2**17)))) == 6


def test_every_fault_is_listed_with_its_file(tmp_path):
    twice = masked(ranges=([84, 12], [116, 12]), cores=2)
    with pytest.raises(ktir.Error) as raised:
        verify(bundle(tmp_path, twice, {"0_stub": {"dscs_": []}}, masked(), widen("out")))
    title, *faults = str(raised.value).splitlines()
    assert title == "4 faults:"
    expected = {"mask-unsplit": 0, "mask-form": 0, "is a stub": 1, "conversion-dims": 3}
    for fault, (words, file) in zip(faults, expected.items(), strict=True):
        assert fault.startswith(f"{tmp_path / str(file)}.json: ") and words in fault
