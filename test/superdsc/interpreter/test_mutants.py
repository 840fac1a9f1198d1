"""No mistake in an export goes unseen.

Each mutant changes one thing in the files. It must be refused, or give a result that fails the
comparison with PyTorch, or else be harmless for a reason that is stated before it runs.
"""

import json
import random
import re
from typing import NamedTuple

import numpy as np
import pytest
import torch

import ktir
from helpers.superdsc import at, dsc_of, places, put, root_of
from ktir.machine.formats import DL16

TOLERANCE = 2e-2
MUTANTS_OF_A_KIND = 60


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(40, 100)
        self.linear = torch.nn.Linear(100, 150)

    def forward(self, ids, x, y):
        h = self.linear(self.table(ids) * x) + y.T
        shifted = h + 1
        return (
            h.clamp(-1, 1.5),
            shifted.mean(1),
            shifted.mean(0),
            (h - 8).amax(1),
            (h + 8).amin(1),
            torch.nn.functional.softplus(y, 2, 1).sum(1),
            x.float().square().mean(1),
        )


class Mutant(NamedTuple):
    where: object
    text: str
    harmless: str | None = None
    """Why the result must not change, if so."""


def edited(document, changes, harmless=None, within=lambda document: document):
    document = json.loads(json.dumps(document))
    for path, value in changes.items():
        put(within(document), path, value)
    return Mutant(changes, json.dumps(document), harmless)


def addresses(file):
    text = file.read_text()
    if file.name == "bundle.mlir":
        for found in re.finditer(r"(?<=arith\.constant )\d+", text):
            moved = int(found[0]) + 128
            yield Mutant(found.span(), f"{text[: found.start()]}{moved}{text[found.end() :]}")
    elif file.name == "manifest.json":
        document = json.loads(text)
        for path in places(document):
            if path[-1] == "buffer":
                yield edited(document, {path: at(document, path) + 1})
    elif file.suffix == ".json":
        document = json.loads(text)
        for n, node in enumerate(dsc_of(document)["scheduleTree_"]):
            path = ("scheduleTree_", n, "startAddressCoreCorelet_", "data_")
            starts = at(dsc_of(document), path)
            if node["component_"] == "lx":
                moved = {core: str(int(start) + 128) for core, start in starts.items()}
                yield edited(document, {path: moved}, within=dsc_of)
            first, *_, last = [*starts, *starts]
            if starts[first] != starts[last]:
                yield edited(document, {(*path, last): starts[first]}, within=dsc_of)


def folds(document):
    root, dsc = root_of(document), dsc_of(document)
    if root["numCoresUsed_"] > 1:
        slices = root["coreIdToWkSlice_"]
        swap = {("coreIdToWkSlice_", "0"): slices["1"], ("coreIdToWkSlice_", "1"): slices["0"]}
        starts = [node["startAddressCoreCorelet_"]["data_"] for node in dsc["scheduleTree_"]]
        alike = all(each["[0, 0, 0]"] == each["[1, 0, 0]"] for each in starts)
        alike &= all(slices["0"][dim] == slices["1"][dim] for dim in dsc["coordinateMasking_"])
        reason = "both cores have the same addresses and mask" if alike else None
        yield edited(document, swap, reason, root_of)
    for dim, count in root["numWkSlicesPerDim_"].items():
        yield edited(document, {("numWkSlicesPerDim_", dim): 2 * count}, within=root_of)
    levels = [path for path in places(dsc) if "folds" in path and path[-1] == "factor_"]
    for path in random.Random(0).sample(levels, 3):
        yield edited(document, {path: at(dsc, path) + 1}, within=dsc_of)
        alpha = (*path[:-3], "dim_prop_func", path[-2], "Affine", "alpha_")
        reason = "a level with one entry takes no step" if at(dsc, path) == 1 else None
        yield edited(document, {alpha: at(dsc, alpha) + 1}, reason, dsc_of)


def dim_orders(document):
    dsc = dsc_of(document)
    for n, (node, label) in enumerate(zip(dsc["scheduleTree_"], dsc["labeledDs_"], strict=True)):
        layout = dsc["primaryDsInfo_"][label["dsType_"]]
        scales = dict(zip(layout["layoutDimOrder_"], label["scale_"], strict=True))
        sizes = dsc["N_"] if node["component_"] == "hbm" else dsc["dataStageParam_"]["0"]["ss_"]
        lanes = {layout["stickDimOrder_"][0]: layout["stickSize_"][0]}
        single = {
            dim
            for dim, scale in scales.items()
            if (scale < 0 or sizes[f"{dim}_"] <= lanes.get(dim, 1))
            and dim not in node.get("backGapCore_", {})
        }
        order, path = node["layoutDimOrder_"], ("scheduleTree_", n, "layoutDimOrder_")
        for k in range(len(order) - 1):
            inner, outer = order[k : k + 2]
            swap = {(*path, k): outer, (*path, k + 1): inner}
            if node.get("indirectAllocType_") != "value_tensor":
                reason = "a dim of one stick has no stride" if single & {inner, outer} else None
                yield edited(document, swap, reason, dsc_of)


def masks(document):
    for dim, ranges in dsc_of(document)["coordinateMasking_"].items():
        path = ("coordinateMasking_", dim)
        yield edited(document, {path: []}, within=dsc_of)
        for k, (first, count) in enumerate(ranges):
            for wrong in ([first + 1, count - 1], [first, count - 1], [0, first + count]):
                yield edited(document, {(*path, k): wrong}, within=dsc_of)


def constants(document):
    table = dsc_of(document)["constantInfo_"]
    for key, constant in {} if table == "{}" else table.items():
        path = ("constantInfo_", key, "data_", "data_", "[0, 0, 0]", 0)
        yield edited(
            document, {("constantInfo_", key): constant | {"name_": "", "data_": {}}}, within=dsc_of
        )
        for value in np.float32([-0.5, 0.25, 0.75]):
            narrow = constant["dataFormat_"] == DL16.superdsc
            bits = DL16.encode(value) if narrow else value.view(np.uint32)
            yield edited(document, {path: int(bits)}, within=dsc_of)


def of_ops(mutate):
    def of_file(file):
        is_op = file.suffix == ".json" and file.name != "manifest.json"
        return mutate(json.loads(file.read_text())) if is_op else ()

    return of_file


KINDS = {
    "addresses": addresses,
    **{mutate.__name__: of_ops(mutate) for mutate in (folds, dim_orders, masks, constants)},
}


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    torch.manual_seed(0)
    model = Model().half()
    args = torch.randperm(40)[:12], torch.randn(12, 100).half(), torch.randn(150, 12).half()
    folder = tmp_path_factory.mktemp("mutants") / "export"
    ktir.compile(model, args, cores=4, strict=True).export_superdsc(folder)
    with torch.no_grad():
        expected = model.float()(args[0], args[1].float(), args[2].float())
    return folder, args, [each.numpy() for each in expected]


def is_close(results, expected):
    return all(
        abs(result - reference).max() <= TOLERANCE * abs(reference).max()
        for result, reference in zip(results, expected, strict=True)
    )


def verifies(file):
    """Fields that only the back end reads are for `verify` to check, and not for a run."""
    try:
        return bool(ktir.superdsc.verify(file.parent))
    except ktir.Error:
        return False


@pytest.fixture(scope="module")
def mutants(export):
    files = sorted(file for file in export[0].rglob("*") if file.suffix in (".json", ".mlir"))
    chosen = {}
    for kind, mutate in KINDS.items():
        candidates = [(file, mutant) for file in files for mutant in mutate(file)]
        random.Random(0).shuffle(candidates)
        chosen[kind] = candidates[:MUTANTS_OF_A_KIND]
    return chosen


def test_there_are_enough_mutants_that_must_be_caught(mutants):
    counts = [sum(not mutant.harmless for _, mutant in each) for each in mutants.values()]
    assert min(counts) >= 5
    assert sum(map(len, mutants.values())) >= 200


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_each_mutant_is_caught_or_harmless(kind, export, mutants):
    folder, args, expected = export
    baseline = ktir.superdsc.run(folder, *args)
    assert is_close(baseline, expected)

    def verdict(file):
        try:
            results = ktir.superdsc.run(folder, *args)
        except ktir.Error:
            return "caught"
        if all(map(np.array_equal, results, baseline)):
            return "unchanged" if verifies(file) else "caught"
        return "unseen" if is_close(results, expected) else "caught"

    surprises = []
    for file, mutant in mutants[kind]:
        original = file.read_text()
        file.write_text(mutant.text)
        try:
            if (found := verdict(file)) != ("unchanged" if mutant.harmless else "caught"):
                surprises.append(f"{file.name} {mutant.where}: {found}")
        finally:
            file.write_text(original)
    assert not surprises, "\n".join(surprises)
