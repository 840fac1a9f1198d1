"""Narrow data in an export: its sticks as the specification lists them, and its very bytes."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import ktir
import ktir.superdsc
from helpers.superdsc import dsc_of

STICKS = {
    "int8": ("SENINT8", 1, [("in", 128)], [("in", 2), ("out", 64)]),
    "fp8": ("SEN143_FP8", 1, [("in", 128)], [("in", 2), ("out", 64)]),
    "int4": ("SENINT4", 0.5, [("in", 16), ("mb", 2), ("in", 8)], [("in", 4), ("out", 64)]),
}


def export(scheme, folder, tokens=2):
    """The file of each OpFunc in a layer with a weight of 128x64."""
    x = torch.ones(tokens, 128).half()
    program = ktir.compile(
        nn.Linear(128, 64).half(), (x,), quantize=scheme, lx_planning=False, cores=1
    )
    program.export_superdsc(folder)
    files = {next(iter(json.loads(f.read_text()))): f for f in folder.glob("*/*.json")}
    return {name.partition("_")[2]: file for name, file in files.items()}


@pytest.mark.parametrize("scheme", STICKS)
def test_a_matmul_states_the_specifications_sticks(scheme, tmp_path):
    dsc = dsc_of(json.loads(export(scheme, tmp_path)[f"batchmatmul{scheme}"].read_text()))
    format, length, *inputs = STICKS[scheme]
    sticks = [
        list(zip(each["stickDimOrder_"], each["stickSize_"], strict=True))
        for each in dsc["primaryDsInfo_"].values()
    ]
    assert sticks == [*inputs, [("out", 64)]]
    found = [(each["dataFormat_"], each["wordLength"]) for each in dsc["labeledDs_"]]
    assert found == [(format, length), (format, length), ("SEN169_FP16", 2)]


def test_int4_is_packed_from_four_sticks_by_eights(tmp_path):
    """The two rows are the two halves of one token's 8 bits."""
    file, device = export("int4", tmp_path, tokens=1)["csqint4"], ktir.superdsc.Device()
    source, result = dsc_of(json.loads(file.read_text()))["scheduleTree_"]
    symbols = [
        int(node["startAddressCoreCorelet_"]["data_"]["[0, 0, 0]"]) for node in (source, result)
    ]
    x = np.random.default_rng(0).integers(-8, 8, (2, 128))
    assert source["layoutDimOrder_"] == ["out", "mb"]  # so each row's first stick comes first
    device.write(0, x.reshape(2, 2, 64).transpose(1, 0, 2).reshape(2, 128))
    device.run(file, symbols=dict(zip(symbols, (0, 1024), strict=True)))
    stick = device.read(1024, (128,), format="SENINT8").astype(int) & 255
    group, row, half, lane = np.indices((8, 2, 2, 8)).reshape(4, -1)
    nibbles = x[row, 64 * half + 8 * group + lane] & 15
    assert np.array_equal(stick, nibbles[::2] | nibbles[1::2] << 4)


@pytest.mark.parametrize(
    ("scheme", "label", "field", "value", "message"),
    [
        ("int8", "KERNEL", "stickSize_", [4, 32], r"needs a stick of sizes \[2, 64\]"),
        ("int8", "KERNEL", "stickSize_", [2, 32], "multiply to 128"),
        ("int8", "KERNEL", "stickDimOrder_", ["out", "in"], "whole sticks|needs N"),
        ("int8", "KERNEL", "stickDimOrder_", ["mb", "out"], "whole sticks"),
        ("int8", "KERNEL", "stickDimOrder_", [], "stickDimOrder_"),
        ("int4", "INPUT", "stickSize_", [8, 2, 16], r"needs a stick of sizes \[16, 2, 8\]"),
        ("int4", "OUTPUT", "stickDimOrder_", ["mb", "out"], "stickDimOrder_"),
    ],
)
def test_other_sticks_are_refused(scheme, label, field, value, message, tmp_path):
    file = export(scheme, tmp_path)[f"batchmatmul{scheme}"]
    document = json.loads(file.read_text())
    dsc_of(document)["primaryDsInfo_"][label][field] = value
    file.write_text(json.dumps(document))
    with pytest.raises(ktir.Error, match=message):
        ktir.superdsc.verify(tmp_path)
