"""Small SuperDSC files written directly, so that the interpreter is tested without the emitter."""

import json
from dataclasses import dataclass, field
from itertools import product

import numpy as np

from ktir.formats import DL16

SEGMENT = 2**34
FP16, FP32, FP8, INDEX = "SEN169_FP16", "IEEE_FP32", "SEN143_FP8", "SENUINT32"
CLASSIC_ONLY = {
    "coreFoldProp_",
    "coreletFoldProp_",
    "coreIdToDsc_",
    "coreIdToDscSchedule",
    "sdscFoldProps_",
    "sdscFolds_",
    "location",
    "coreletSplit_",
    "rowSplit_",
    "peSfpSplit_",
    "pdsRelation_",
    "dsOffset",
    "allocateNode_",
}


@dataclass
class Tensor:
    """`order` names the dims innermost first. A leading minus marks a negative scale."""

    order: str
    stick: str
    format: str = FP16
    lx: int | None = None
    steps: dict = field(default_factory=dict)
    """Bytes between the tiles of neighbouring slices of each split dim."""
    node: dict = field(default_factory=dict)


def rounded(values):
    return DL16.decode(DL16.encode(values))


def _fold(function, cores, data):
    return {
        "dim_prop_func": [{function: {}}, {"Const": {}}, {"Const": {}}],
        "dim_prop_attr": [
            {"factor_": factor, "label_": label}
            for factor, label in ((cores, "core"), (1, "corelet"), (1, "time"))
        ],
        "data_": {f"[{core}, 0, 0]": value for core, value in enumerate(data)},
    }


def describe(opfunc, sizes, *tensors, slices=None, constants=None, index=None, **fields):
    """An op whose nth tensor is in segment n. The output is last, and `index` is a position."""
    slices = dict.fromkeys(sizes, 1) | (slices or {})
    work = [dict(zip(slices, at, strict=True)) for at in product(*map(range, slices.values()))]
    tile = {f"{dim}_": size // slices[dim] for dim, size in sizes.items()}
    names = [f"Tensor{n}-idx{n}" for n in range(len(tensors))]
    dsc = {
        "numCoresUsed_": len(work),
        "coreIdsUsed_": list(range(len(work))),
        "N_": {f"{dim}_": size for dim, size in sizes.items()},
        "dataStageParam_": {"0": {"ss_": tile, "el_": dict(tile)}},
        "primaryDsInfo_": {},
        "labeledDs_": [],
        "scheduleTree_": [],
        "constantInfo_": {
            str(key): {
                "name_": name,
                "dataFormat_": FP16,
                "data_": _fold("Const", len(work), [[int(DL16.encode(np.float32(value)))]]),
            }
            for key, (name, value) in enumerate((constants or {}).items())
        },
        "computeOp_": [
            {
                "exUnit": "pt" if opfunc in ("batchmatmul", "conv2d") else "sfp",
                "opFuncName": opfunc,
                "inputLabeledDs": [name for n, name in enumerate(names[:-1]) if n != index],
                "outputLabeledDs": names[-1:],
                "indirectAccessIndexLabeledDs": [] if index is None else [names[index]],
            }
        ],
        **fields,
    }
    for n, tensor in enumerate(tensors):
        label, width = "ABCDEF"[n], 2 if tensor.format == FP16 else 4
        marked = tensor.order.split()
        order = [dim.lstrip("-") for dim in marked]
        memory, base = ("hbm", n * SEGMENT) if tensor.lx is None else ("lx", tensor.lx)
        starts = [base + sum(own[dim] * step for dim, step in tensor.steps.items()) for own in work]
        dsc["primaryDsInfo_"][label] = {
            "layoutDimOrder_": order,
            "stickDimOrder_": [tensor.stick],
            "stickSize_": [128 // width],
        }
        dsc["labeledDs_"].append(
            {
                "ldsIdx_": n,
                "dsName_": f"Tensor{n}",
                "dsType_": label,
                "scale_": [1 if d in marked else -2 if d == tensor.stick else -1 for d in order],
                "wordLength": width,
                "dataFormat_": tensor.format,
                "memOrg_": {memory: {"isPresent": 1}},
            }
        )
        dsc["scheduleTree_"].append(
            {
                "name_": f"node{n}",
                "ldsIdx_": n,
                "component_": memory,
                "layoutDimOrder_": list(order),
                "startAddressCoreCorelet_": _fold("Map", len(work), map(str, starts)),
                **tensor.node,
            }
        )
    root = {
        "numCoresUsed_": len(work),
        "numWkSlicesPerDim_": slices,
        "coreIdToWkSlice_": {str(core): own for core, own in enumerate(work)},
        "dscs_": [{opfunc: dsc}],
    }
    return {f"0_{opfunc}": root}


def lean(document):
    """What the schema of Deeptools 2.1.0 lets through of a classic file."""

    def kept(fields):
        fields = {key: value for key, value in fields.items() if key not in CLASSIC_ONLY}
        return fields | {"factor_": 1} if fields.get("factor_") == 0 else fields

    return json.loads(json.dumps(document), object_hook=kept)


def root_of(document):
    return next(iter(document.values()))


def dsc_of(document):
    return root_of(root_of(document)["dscs_"][0])


def save(document, path):
    path.write_text(json.dumps(document))
    return path


def places(value, path=()):
    """The path of every value inside a JSON document."""
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield (*path, key)
            yield from places(child, (*path, key))


def at(document, path):
    for key in path:
        document = document[key]
    return document


def put(document, path, value):
    at(document, path[:-1])[path[-1]] = value
