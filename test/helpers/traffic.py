"""Traffic to and from LPDDR5, counted from an exported folder alone."""

import json
import re
from functools import cache
from math import prod
from pathlib import Path

STICK_BYTES = 128


def exported_traffic(folder):
    """The padded bytes of each LPDDR5 operand of each op that runs, once however many cores
    share them. An operand that is listed twice counts twice; a gather counts the rows it reads.
    """
    manifest = json.loads(Path(folder, "manifest.json").read_text())
    traffic = cache(lambda name: _bundle_traffic(Path(folder, name)))
    return sum(traffic(launch["bundle"]) for launch in manifest["launches"])


def assert_above_floors(program):
    report = program.report().to_dict()
    assert report["ddr_bytes"] >= report["min_ddr_bytes"], "the traffic is below its minimum"
    assert report["time_us"] >= report["floor_us"], "the time is below its floor"
    return report


def _bundle_traffic(bundle):
    constants, trips, total = {}, [], 0
    for line in (bundle / "bundle.mlir").read_text().splitlines():
        if match := re.search(r"(%\w+) = arith\.constant (\d+)", line):
            constants[match[1]] = int(match[2])
        elif match := re.search(r"scf\.for %\w+ = (%\w+) to (%\w+) step (%\w+)", line):
            trips.append(len(range(*(constants[name] for name in match.groups()))))
        elif match := re.search(r'sdsc_filename\s*=\s*"(.+?)"', line):
            total += prod(trips) * _op_traffic(bundle / match[1])
        elif line.strip() == "}" and trips:
            trips.pop()
    return total


def _op_traffic(path):
    (root,) = json.loads(path.read_text()).values()
    (dsc,) = root["dscs_"][0].values()
    nodes = [node for node in dsc["scheduleTree_"] if node["component_"] == "hbm"]
    return STICK_BYTES * sum(_sticks(dsc, node["ldsIdx_"]) for node in nodes)


def _sticks(dsc, position):
    operand, sizes = dsc["labeledDs_"][position], dsc["N_"]
    label = dsc["primaryDsInfo_"][operand["dsType_"]]
    parts = list(zip(label["stickDimOrder_"], label["stickSize_"], strict=True))
    windows = sizes.get("paddingSizes_", {}) if position == 0 else {}
    sticks = 1
    for dim, scale in zip(label["layoutDimOrder_"], operand["scale_"], strict=True):
        extent = sizes[f"{dim}_"] if scale == 1 else 1
        if window := windows.get(dim):  # windows may overlap, or leave rows out
            extent = min(window["totalSize_"], extent * sizes[f"{window['windowDim_']}_"])
        sticks *= -(-extent // prod(size for own, size in parts if own == dim))
    return sticks
