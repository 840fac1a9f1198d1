"""Small SuperDSC files written directly, so that the interpreter is tested without the emitter."""

import copy
import json
import re
from dataclasses import dataclass, field
from itertools import product

import numpy as np

from ktir import Error
from ktir.machine.backend_rules import Rule
from ktir.machine.formats import DL16
from ktir.superdsc import verify

SEGMENT = 2**34
FP16, FP32, FP8, INDEX = "SEN169_FP16", "IEEE_FP32", "SEN143_FP8", "SENUINT32"
PADDED = "padded_fullspan_wunneeded"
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
    """`order` names the dims innermost first. A leading minus marks a negative scale.

    A `stick` of two dims is that of fp8 weights.
    """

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
                "exUnit": "pt" if opfunc.startswith(("batchmatmul", "conv2d")) else "sfp",
                "opFuncName": opfunc,
                "inputLabeledDs": [name for n, name in enumerate(names[:-1]) if n != index],
                "outputLabeledDs": names[-1:],
                "indirectAccessIndexLabeledDs": [] if index is None else [names[index]],
            }
        ],
        **fields,
    }
    for n, tensor in enumerate(tensors):
        label, width = "ABCDEF"[n], {FP16: 2, FP8: 1}.get(tensor.format, 4)
        marked = tensor.order.split()
        order = [dim.lstrip("-") for dim in marked]
        memory, base = ("hbm", n * SEGMENT) if tensor.lx is None else ("lx", tensor.lx)
        starts = [base + sum(own[dim] * step for dim, step in tensor.steps.items()) for own in work]
        dsc["primaryDsInfo_"][label] = {
            "layoutDimOrder_": order,
            "stickDimOrder_": tensor.stick.split(),
            "stickSize_": [2, 64] if " " in tensor.stick else [128 // width],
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
                **copy.deepcopy(tensor.node),
            }
        )
    root = {
        "numCoresUsed_": len(work),
        "numWkSlicesPerDim_": slices,
        "coreIdToWkSlice_": {str(core): own for core, own in enumerate(work)},
        "dscs_": [{opfunc: dsc}],
    }
    return {f"0_{opfunc}": root}


def coordinates(**dims):
    """A node's `coordInfo`, from each dim's (step, count) over the cores and then within one."""
    info = {}
    for dim, levels in dims.items():
        labels = ["core_fold", *(f"elem_arr_{n}" for n in reversed(range(len(levels) - 1)))]
        functions = [{"Affine": {"alpha_": step, "beta_": 0}} for step, _ in levels]
        indices = [{"label_": a, "factor_": n} for a, (_, n) in zip(labels, levels, strict=True)]
        info[dim] = {"folds": {"dim_prop_func": functions, "dim_prop_attr": indices}}
    return {"coordinates_": {"coordInfo": info}}


def indirect(rows=64, dense=True, scatter=False, slices=None):
    """Rows of a row-major table 128 wide, with the index first as Torch-Spyre lists it."""
    slices, spare = {"mb": 1} | (slices or {}), "" if dense else " x"
    tile = rows // slices["mb"]
    stick = {"mb": [(tile, slices["mb"]), (32, tile // 32), (1, 32)]}
    limits = [] if dense else [1]
    index = {
        "indirectAllocType_": "index_tensor",
        "relatedIndirectAccessAlloc_": "node2" if scatter else "node1",
        "maxDimSizes_": [-1, *limits],
        **coordinates(**stick if dense else {"x": [(1, 1), (32, 0), (1, 32)]}),
    }
    table = {
        "indirectAllocType_": "value_tensor",
        "relatedIndirectAccessAlloc_": "node0",
        "maxDimSizes_": [-1, -1 if dense else 1, *limits],
    }
    pair = [
        Tensor(
            f"out mb{spare}", "out", steps=dict.fromkeys(slices.keys() - {"mb"}, 128), node=table
        ),
        Tensor(
            f"mb out{spare.replace('x', '-x')}",
            "out",
            steps={dim: 128 * (tile if dim == "mb" else rows) for dim in slices},
            node={"maxDimSizes_": [-1, -1, *limits]},
        ),
    ]
    steps = {"mb": tile * (4 if dense else 128)}
    return describe(
        "identity",
        {"mb": rows, "out": 128} | ({} if dense else {"x": 1}),
        Tensor(f"mb{spare}", "mb" if dense else "x", INDEX, steps=steps, node=index),
        *pair[:: -1 if scatter else 1],
        slices=slices,
        index=0,
    )


def windowed(name, taps=(2, 2), stride=1, dilation=1, spare=0, slices=None, lx=(None, None)):
    """4 x 4 results of 64 channels, from an image with `spare` columns that no window reaches.

    Images are stored by rows, then columns. `lx` has the addresses of the image and the result.
    """
    slices, channels = {"i": 1} | (slices or {}), "in" if name == "conv2d" else "out"
    rows, levels, windows = 4 // slices["i"], {}, {}
    for dim, count, extra in zip("ij", taps, (0, spare), strict=True):
        parts, reach = slices.get(dim, 1), dilation * (count - 1) + 1
        advance, total = 4 // parts * stride, 3 * stride + reach + extra
        extent = advance + count - 1 if name.startswith("depth") else advance - stride + reach
        levels[dim] = [(advance, parts), (1, extent)]
        window = {"stride_": stride, "dilation_": dilation, "totalSize_": total}
        windows[dim] = window | {"windowDim_": f"k{dim}"}
    node = coordinates(**levels) | {"padding_": dict.fromkeys("ij", PADDED)}
    for entry in node["coordinates_"]["coordInfo"].values():
        entry["padding"] = PADDED
    steps = [{"i": rows * stride * windows["j"]["totalSize_"] * 128}, {"i": rows * 4 * 128}]
    image, result = (
        Tensor(f"{dim} j i", dim, lx=at, steps=step if at is None else {})
        for dim, at, step in zip((channels, "out"), lx, steps, strict=True)
    )
    image.node = node
    kernel = Tensor("out in kj ki" if name == "conv2d" else "out kj ki", "out")
    sizes = {"i": 4, "j": 4, "ki": taps[0], "kj": taps[1], "out": 64, channels: 64}
    operands = [image, result] if "pool" in name else [image, kernel, result]
    document = describe(name, sizes, *operands, slices=slices, constants={"nmap": 0.25})
    dsc = dsc_of(document)
    for dims in (dsc["N_"], *dsc["dataStageParam_"]["0"].values()):
        dims["paddingSizes_"] = windows
    dsc["primaryDsInfo_"]["A"]["stickRepl_"] = [1]
    root_of(dsc["labeledDs_"][0]["memOrg_"])["isPadded"] = 1
    return document


def shuffle(source, destination, cores=None, format=FP16, at=(0, 2**17)):
    """96 x 256 in LX, from one (mb, out) split to another, whose slices repeat to fill `cores`."""

    def holders(split, count):
        slices = list(product(*map(range, split)))
        return {
            str(core): dict(zip(("mb", "out"), slices[core % len(slices)], strict=True))
            for core in range(count or len(slices))
        }

    owners = holders(source, None), holders(destination, cores)
    operands = (
        Tensor("mb out", "out", format, lx, node={"coordinates_": {"coreIdToWkSlice_": own}})
        for lx, own in zip(at, owners, strict=True)
    )
    slices = dict(zip(("mb", "out"), destination, strict=True))
    document = describe("shuffle", {"mb": 96, "out": 256}, *operands, slices=slices)
    root, dsc, count = root_of(document), dsc_of(document), len(owners[1])
    root |= {"numCoresUsed_": count, "coreIdToWkSlice_": owners[1]}
    dsc |= {"numCoresUsed_": count, "coreIdsUsed_": list(range(count))}
    dsc["primaryDsInfo_"]["OUTPUT"] = dsc["primaryDsInfo_"]["A"]
    for label, node, lx in zip(dsc["labeledDs_"], dsc["scheduleTree_"], at, strict=True):
        most = max(map(len, owners))
        label["dsType_"], node["startAddressCoreCorelet_"] = (
            "OUTPUT",
            _fold("Map", most, [lx] * most),
        )
    return document


def broken_rules(path):
    """The rules that `verify` names. It must find no other kind of fault."""
    try:
        verify(path)
    except Error as error:
        faults = [
            line for line in str(error).splitlines() if not re.fullmatch(r"\d+ faults:", line)
        ]
    else:
        return set()
    named = {fault: [rule for rule in Rule if str(rule) in fault] for fault in faults}
    assert all(rules and fault.startswith(str(path)) for fault, rules in named.items()), faults
    return {rule for rules in named.values() for rule in rules}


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
