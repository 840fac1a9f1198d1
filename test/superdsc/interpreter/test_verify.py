"""Each static rule, broken in turn, is named with its file and field."""

import contextlib
import copy
import random
import re

import pytest

import ktir
from helpers.superdsc import (
    FP32,
    SEGMENT,
    Tensor,
    at,
    coordinates,
    describe,
    dsc_of,
    indirect,
    places,
    put,
    root_of,
    save,
    shuffle,
    windowed,
)
from ktir.superdsc import Device, verify

ROWS = Tensor("mb out", "out")
SIZES = {"mb": 64, "out": 128}
STARTS = "startAddressCoreCorelet_"
SECOND_CORE = (STARTS, "data_", "[1, 0, 0]")


def masked_mean():
    return describe(
        "mean",
        {"mb": 4, "out": 128},
        Tensor("mb out", "out", lx=0, node=coordinates(mb=[(2, 2), (1, 2)])),
        Tensor("mb -out", "out", steps={"mb": 256}),
        slices={"mb": 2},
        constants={"scaling_factor": 0.01, "samv-maskvalue": 0},
        coordinateMasking_={"out": [[100, 28]]},
        maskingConstId_=1,
    )


def assert_refused(document, message, tmp_path):
    with pytest.raises(ktir.Error, match=rf"op\.json: .*{re.escape(message)}"):
        verify(save(document, tmp_path / "op.json"))


def test_the_unbroken_file_passes(tmp_path):
    assert verify(save(masked_mean(), tmp_path / "op.json")) == [tmp_path / "op.json"]


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("computeOp_", 0, "opFuncName"), "fft", "opFuncName: unknown or unsupported OpFunc 'fft'"),
        (("computeOp_", 0, "opFuncName"), "neg", "scale_: the output lacks dim out"),
        (("computeOp_", 0, "opFuncName"), "add", "inputLabeledDs: must list 2 inputs"),
        (("computeOp_", 0, "opFuncName"), "sumnonstick", "needs a stick dim that is kept"),
        (("computeOp_", 0, "exUnit"), "pt", "exUnit: must be 'sfp'"),
        (("computeOp_", 0, "outputLabeledDs"), ["x"], "unknown or unsupported operand 'x'"),
        (("N_", "mb_"), 10**30, "N_.mb_: must be an integer"),
        (("N_", "mb_"), 2**36, "N_ and backGapCore_ make a tensor of"),
        (("N_", "mb_"), 5, "numWkSlicesPerDim_.mb: must be a divisor"),
        (("N_", "out_"), 130, "N_.out_: a core's tile of 130 is not whole sticks"),
        (("numCoresUsed_",), 3, "numCoresUsed_: must be 2"),
        (("coreIdsUsed_",), [0], "makes 2 slices for 1 cores"),
        (("dataStageParam_", "0", "el_", "mb_"), 1, "el_: must be N_ over the slice counts"),
        (("dimToSymbolMapping_",), {"mb": ["-1"]}, "symbolic sizes are not supported"),
        (("computeOp_",), [], "computeOp_: is missing or empty, so the file is a stub"),
        (("computeOp_",), [{}], "computeOp_: names no OpFunc, so the file is a stub"),
        (("computeOp_",), [{}, {}], "fused ops (2 in one file) are not supported"),
        (("constantInfo_",), "{}", "constantInfo_: has no constant named"),
        (("constantInfo_", "0", "dataFormat_"), FP32, "0.dataFormat_: must be 'SEN169_FP16'"),
        (("maskingConstId_",), 0, "maskingConstId_: must be 1"),
        (("coordinateMasking_", "out"), [[100, 29]], "must be a range within"),
        (("labeledDs_", 0, "dataFormat_"), "SENINT2", "unsupported format 'SENINT2'"),
        (("labeledDs_", 0, "dataFormat_"), FP32, "stickSize_: must be [32]"),
        (("labeledDs_", 0, "wordLength"), 4, "wordLength: must be 2"),
        (("labeledDs_", 1, "scale_"), [1, -1], "scale_[1]: must be 1 or -2"),
        (("scheduleTree_", 0, "layoutDimOrder_"), ["mb"], "must be an order of"),
        (("scheduleTree_", 0, "backGapCore_"), {"out": {"0": "3"}}, "does not leave whole sticks"),
        (("scheduleTree_", 0, *SECOND_CORE), "64", "not a multiple of 128"),
        (("scheduleTree_", 0, *SECOND_CORE), "128", "not its tile of the tensor at 0"),
        (("scheduleTree_", 0, *SECOND_CORE), "1625216", "leave the 1625344 usable bytes of LX"),
        (("scheduleTree_", 1, *SECOND_CORE), str(2**37), "usable bytes of HBM"),
        (("scheduleTree_", 1, STARTS, "dim_prop_attr", 0, "factor_"), 4, "as in the first core"),
        (("scheduleTree_", 1, "indirectAllocType_"), "value_tensor", "maxDimSizes_: is missing"),
        (("scheduleTree_", 0, "coordinates_", "coreIdToWkSlice_"), {"0": {}}, "unlike the work"),
        (
            ("scheduleTree_", 0, "coordinates_", "coordInfo", "mb", "folds", "dim_prop_func", 0),
            {"Affine": {"alpha_": 4}},
            "coordInfo.mb.folds: must have",
        ),
    ],
)
def test_a_wrong_field(path, value, message, tmp_path):
    document = masked_mean()
    put(dsc_of(document), path, value)
    assert_refused(document, message, tmp_path)


def matmul(a, b, out):
    return describe("batchmatmul", {"mb": 64, "in": 64, "out": 64}, a, b, out)


A, B = Tensor("mb in", "in"), Tensor("in out", "out")
BROKEN = {
    "needs out in every stick": describe("add", SIZES, ROWS, Tensor("mb out", "mb"), ROWS),
    "needs a stick dim that is reduced": describe("sum", SIZES, ROWS, Tensor("out -mb", "out")),
    "needs K as the first input's": matmul(Tensor("mb in", "mb"), B, ROWS),
    "needs N as the second input's": matmul(A, Tensor("in out", "in"), ROWS),
    "needs N as the output's": matmul(A, B, Tensor("mb out", "mb")),
    "allows 1 K dims": matmul(A, Tensor("in out mb", "out"), Tensor("out", "out")),
    "must be SEN169_FP16 for tanh": describe("tanh", SIZES, *[Tensor("mb out", "out", FP32)] * 2),
    "as wide as": describe("add", SIZES, ROWS, Tensor("mb out", "out", FP32), ROWS),
    "may split one reduced dim": describe(
        "sum", SIZES, ROWS, Tensor("-mb -out", "out"), slices={"mb": 2, "out": 2}
    ),
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_rule(message, tmp_path):
    assert_refused(BROKEN[message], message, tmp_path)


def test_two_cores_with_one_slice(tmp_path):
    document = masked_mean()
    root_of(document)["coreIdToWkSlice_"]["1"]["mb"] = 0
    assert_refused(document, "coreIdToWkSlice_.1: is also the slice of core 0", tmp_path)


def test_a_run_refuses_output_tiles_that_overlap(tmp_path):
    document = masked_mean()
    put(dsc_of(document), ("scheduleTree_", 1, *SECOND_CORE), str(SEGMENT + 128))
    with pytest.raises(ktir.Error, match="the output tiles of two cores overlap"):
        Device().run(save(document, tmp_path / "op.json"))


def test_a_run_refuses_work_that_this_computer_cannot_hold(tmp_path):
    scalar = Tensor("-mb -out", "out")
    document = describe("sum", {"mb": 2**24, "out": 2**24}, scalar, scalar)
    with pytest.raises(ktir.Error, match=r"op\.json: N_: needs \d+ bytes"):
        Device().run(save(document, tmp_path / "op.json"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"0_add": {', "is not valid JSON: .* line 1"),
        (b"[" * 100_000, "is not valid JSON"),
        (b"\xff\xfe", "cannot be read"),
        (b"[]", "must be an object"),
        (b'{"0_add": {}}', "dscs_: is missing"),
        (b'{"0_add": {"dscs_": []}}', "dscs_: is empty, so the file is a stub"),
        (b'{"0_add": {"dscs_": [], "datadscs_": [{}]}}', "datadscs_: data ops are not supported"),
    ],
    ids=["truncated", "deep", "binary", "list", "empty", "stub", "data ops"],
)
def test_broken_json(content, message, tmp_path):
    (tmp_path / "op.json").write_bytes(content)
    with pytest.raises(ktir.Error, match=rf"op\.json: {message}"):
        verify(tmp_path / "op.json")


@pytest.mark.parametrize("name", ["op.json", "bundle", "."])
def test_a_missing_file(name, tmp_path):
    with pytest.raises(ktir.Error, match="no such file"):
        verify(tmp_path / name)


@pytest.mark.parametrize(
    "original",
    [masked_mean(), indirect(2, dense=False), windowed("avgpoolfwd"), shuffle((2, 1), (1, 1), 2)],
    ids=lambda document: next(iter(document)),
)
def test_nonsense_in_any_field_raises_nothing_but_an_error(original, tmp_path):
    for path in places(original):
        nonsense = [None, "?", [[]], {"?": 1}, -3, 2**39, [at(original, path)]]
        for value in random.Random(str(path)).sample(nonsense, 2):
            document = copy.deepcopy(original)
            put(document, path, value)
            for use in (Device().run, verify):
                with contextlib.suppress(ktir.Error):
                    use(save(document, tmp_path / "op.json"))
