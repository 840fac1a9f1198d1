"""The JSON file of one operation, in either schema."""

from collections.abc import Sequence

from ktir.superdsc.emit import windows
from ktir.superdsc.emit.coordinates import coordinate_levels
from ktir.superdsc.emit.model import Json, Operand, Sdsc
from ktir.support.memo import memoized

SCHEMAS = ("classic", "lean")
"""Classic is what Torch-Spyre writes, and lean is the part of it that Deeptools 2.1.0 takes."""

_LABELS = {"pt": ("INPUT", "KERNEL", "OUTPUT"), "sfp": ("OUTPUT", "KERNEL", "INPUT")}
_DEPTHWISE_LABELS = ("OUTPUT", "INPUT", "KERNEL")


def document(sdsc: Sdsc, number: int, starts: Sequence[Sequence[int]], schema: str) -> Json:
    """`starts` has, for each operand and core, an address in LX or the id of a symbol."""
    classic, cores = schema == "classic", len(sdsc.slices)
    dsc = _dsc(sdsc, classic)
    nodes = [
        node | {"startAddressCoreCorelet_": _addresses(addresses)}
        for node, addresses in zip(dsc["scheduleTree_"], starts, strict=True)
    ]
    root = {
        **(_classic_root(cores) if classic else {}),
        "numCoresUsed_": cores,
        "numWkSlicesPerDim_": {name: dim.slices for name, dim in sdsc.dims.items()},
        "coreIdToWkSlice_": {str(core): slices for core, slices in enumerate(sdsc.slices)},
        "dscs_": [{sdsc.opfunc: dsc | {"scheduleTree_": nodes}}],
    }
    return {f"{number}_{sdsc.opfunc}": root}


def _classic_root(cores: int) -> Json:
    return {
        "sdscFoldProps_": [_factor("time", 1)],
        "sdscFolds_": _fold(("time", 1, _affine(1))) | {"data_": {"[0]": "0"}},
        "coreFoldProp_": _factor("core", cores),
        "coreletFoldProp_": _factor("corelet", 1),
        "coreIdToDsc_": {str(core): 0 for core in range(cores)},
        "coreIdToDscSchedule": {str(core): [[-1, 0, 0, 0]] for core in range(cores)},
    }


@memoized
def _dsc(sdsc: Sdsc, classic: bool) -> Json:
    """Describes an op without its addresses, in which alone its repeats differ."""
    cores, labels = len(sdsc.slices), _labels(sdsc)
    classes: dict[str, Operand] = {}
    for label, operand in zip(labels, sdsc.operands, strict=True):
        classes.setdefault(label, operand)
    orders = [list(classes[label].axes) for label in labels]
    tile: Json = {"symbolicDimInfo_": {}, "maxSymbolicVolume_": {}, "paddingSizes_": {}}
    if classic:
        tile |= {"coreletSplit_": {}, "rowSplit_": {}, "peSfpSplit_": {}}
    tile = {"name_": "core", **tile, **_sizes(sdsc, of_tile=True)}
    reuses = windows.is_windowed(sdsc) and not windows.is_depthwise(sdsc)
    return {
        "numCoresUsed_": cores,
        "numCoreletsUsed_": 1,
        "coreIdsUsed_": list(range(cores)),
        "N_": {"name_": "n", **_sizes(sdsc, of_tile=False)},
        "coordinateMasking_": sdsc.mask,
        "maskingConstId_": 0 if sdsc.mask else -1,
        "dataStageParam_": {"0": {"ss_": tile, "el_": tile}},
        "primaryDsInfo_": {
            label: {
                "layoutDimOrder_": list(operand.axes),
                "stickDimOrder_": operand.stick.dims,
                "stickSize_": operand.stick.sizes,
                **({"stickRepl_": [1]} if reuses else {}),
            }
            for label, operand in classes.items()
        },
        **({"pdsRelation_": {"isPdsReuse": 1}} if reuses and classic else {}),
        "scheduleTree_": [_node(sdsc, n, order, classic) for n, order in enumerate(orders)],
        "labeledDs_": [
            _labeled(sdsc, n, labels[n], order, classic) for n, order in enumerate(orders)
        ],
        "constantInfo_": _constants(sdsc) or "{}",
        "computeOp_": [_compute_op(sdsc) | ({"location": "Inner"} if classic else {})],
    }


def _labels(sdsc: Sdsc) -> list[str]:
    """Operands with the same dims and the same stick share a label."""
    unused = iter(_DEPTHWISE_LABELS if windows.is_depthwise(sdsc) else _LABELS[sdsc.unit])
    given: dict[object, str] = {}
    labels = []
    for n, operand in enumerate(sdsc.operands):
        layout_class = (frozenset(operand.axes), operand.stick)
        if layout_class not in given:
            given[layout_class] = "KERNEL_IDX" if _is_index(sdsc, n) else next(unused)
        labels.append(given[layout_class])
    return labels


def _is_index(sdsc: Sdsc, n: int) -> bool:
    return sdsc.table is not None and n == 0


def _sizes(sdsc: Sdsc, of_tile: bool) -> Json:
    """The extents of the whole iteration space or of one core's tile, and of its windows."""
    fields = {f"{name}_": dim.tile if of_tile else dim.size for name, dim in sdsc.dims.items()}
    sliding = windows.padding_sizes(sdsc, of_tile)
    return fields | ({"paddingSizes_": sliding} if sliding else {})


def _node(sdsc: Sdsc, n: int, label_order: list[str], classic: bool) -> Json:
    operand = sdsc.operands[n]
    gaps = {name: {"-1": str(axis.gap)} for name, axis in operand.axes.items() if axis.gap}
    coordinates = {name: _coordinates(sdsc, n, name, classic) for name in label_order}
    padding = {name: windows.PADDING for name in sdsc.dims if windows.slides(sdsc, n, name)}
    slices = enumerate(operand.division.slices if operand.division else ())
    return {
        "nodeType_": "allocate",
        "name_": sdsc.node_name(n),
        "prev_": "",
        "ldsIdx_": n,
        "component_": operand.component,
        "layoutDimOrder_": list(operand.axes),
        "maxDimSizes_": [1 if axis.paged else -1 for axis in operand.axes.values()],
        **_indirection(sdsc, n),
        **({} if operand.in_lx else {"isStartAddrSymbolic_": 1}),
        "startAddressCoreCorelet_": None,
        **({"padding_": padding} if padding else {}),
        **({"backGapCore_": gaps} if gaps else {}),
        "coordinates_": {
            "coordInfo": coordinates,
            "coreIdToWkSlice_": {str(core): own for core, own in slices},
        },
    }


def _indirection(sdsc: Sdsc, n: int) -> Json:
    if sdsc.table is None or n not in (0, sdsc.table):
        return {"indirectAllocType_": "no_indirection"}
    index, value = 0, sdsc.table
    return {
        "indirectAllocType_": "index_tensor" if n == index else "value_tensor",
        "relatedIndirectAccessAlloc_": sdsc.node_name(value if n == index else index),
        **({"indexTensorType_": "index"} if n == index else {}),
    }


def _coordinates(sdsc: Sdsc, n: int, name: str, classic: bool) -> Json:
    core, *elements = coordinate_levels(sdsc, n, name, classic)
    levels = {"core_fold": core, "corelet_fold": (0, 1), "row_fold": (0, 1)}
    levels |= {f"elem_arr_{len(elements) - 1 - n}": level for n, level in enumerate(elements)}
    folds = _fold(*((label, count, _affine(step)) for label, (step, count) in levels.items()))
    return {
        "spatial": 3,
        "temporal": 0,
        "elemArr": len(elements),
        "padding": windows.PADDING if windows.slides(sdsc, n, name) else "nopad",
        "folds": folds,
    }


def _labeled(sdsc: Sdsc, n: int, label: str, label_order: list[str], classic: bool) -> Json:
    operand = sdsc.operands[n]
    memories = ["lx"] if operand.in_lx else ["hbm"] if _is_index(sdsc, n) else ["hbm", "lx"]
    return {
        "ldsIdx_": n,
        "dsName_": f"Tensor{n}",
        "dsType_": label,
        "scale_": [operand.axes[name].scale for name in label_order],
        "wordLength": operand.word_length,
        "dataFormat_": operand.format,
        "memOrg_": {
            memory: {"isPresent": 1, **windows.organisation(sdsc, n, memory, classic)}
            for memory in memories
        },
    }


def _constants(sdsc: Sdsc) -> Json:
    fold = _placement(len(sdsc.slices), varying="time")
    return {
        str(key): {
            "dataFormat_": sdsc.format,
            "name_": name,
            "data_": fold | {"data_": {"[0, 0, 0]": [bits]}},
        }
        for key, (name, bits) in enumerate(sdsc.constants)
    }


def _compute_op(sdsc: Sdsc) -> Json:
    *inputs, output = (f"Tensor{n}-idx{n}" for n in range(len(sdsc.operands)))
    index = {"indirectAccessIndexLabeledDs": [inputs.pop(0)]} if sdsc.table is not None else {}
    return {
        "exUnit": sdsc.unit,
        "opFuncName": sdsc.opfunc,
        "attributes_": {"dataFormat_": sdsc.format, "fidelity_": "regular"},
        "inputLabeledDs": [*inputs, output] if sdsc.accumulates else inputs,
        "outputLabeledDs": [output],
        **index,
    }


def _addresses(starts: Sequence[int]) -> Json:
    data = {f"[{core}, 0, 0]": str(start) for core, start in enumerate(starts)}
    return _placement(len(starts), varying="core") | {"data_": data}


@memoized
def _placement(cores: int, varying: str) -> Json:
    """A fold over (core, corelet, time) that looks up `data_` by one of them."""
    factors = {"core": cores, "corelet": 1, "time": 1}
    return _fold(
        *((label, n, {"Map" if label == varying else "Const": {}}) for label, n in factors.items())
    )


def _fold(*indices: tuple[str, int, Json]) -> Json:
    """A fold from the (label, factor, function) of each of its indices."""
    return {
        "dim_prop_func": [function for _, _, function in indices],
        "dim_prop_attr": [_factor(label, factor) for label, factor, _ in indices],
    }


def _factor(label: str, factor: int) -> Json:
    return {"factor_": factor, "label_": label}


def _affine(step: int) -> Json:
    return {"Affine": {"alpha_": step, "beta_": 0}}
