"""Checks the fields that restate others. Running needs none of them, but a back end reads them."""

from collections.abc import Iterator

from ktir.superdsc.interpreter.decode import MASK_VALUE, constants_of, sizes_of
from ktir.superdsc.interpreter.fields import Field
from ktir.superdsc.interpreter.memory import CORES
from ktir.superdsc.interpreter.operation import Operand, Operation

Levels = dict[str, tuple[int, int]]
"""The step (`alpha_`) and count (`factor_`) of each level of a coordinate fold."""


def check_consistency(op: Operation) -> None:
    cores = op.work.cores.size
    for owner in (op.root, op.dsc):
        owner["numCoresUsed_"].expect(cores, "the number of slices")
    op.compute["exUnit"].expect(op.opfunc.unit, f"the unit of {op.name}")
    _check_tiles(op)
    _check_core_factors(op)
    _check_constants(op)
    for operand in op.operands:
        format = operand.format
        length = format.width if format.shared == 1 else format.width / format.shared
        operand.label.get("wordLength", length).expect(length, format.name)
        if not operand.label["memOrg_"][operand.node["component_"].text()]["isPresent"].value:
            operand.label["memOrg_"].fail("lacks the memory that the operand's node names")
        _check_coordinates(op, operand)


def _check_tiles(op: Operation) -> None:
    for stage in op.dsc.get("dataStageParam_", {}).members().values():
        for tile in (stage["ss_"], stage["el_"]):
            if (given := sizes_of(tile)) != op.work.tile:
                tile.fail(f"must be N_ over the slice counts, {op.work.tile}, but is {given}")
            for dim, window in op.work.windows.items():
                entry = tile["paddingSizes_"][dim]
                entry["windowDim_"].expect(window.tap, "as in N_")
                entry.get("stride_", 1).expect(window.stride, "as in N_")
                entry.get("dilation_", 1).expect(window.dilation, "as in N_")


def _core_factors(op: Operation) -> Iterator[Field]:
    folds = [operand.addresses for operand in op.operands]
    for fold in folds + [constant["data_"] for constant in constants_of(op.dsc).values()]:
        for index in fold["dim_prop_attr"].elements():
            if index["label_"].value == "core":
                yield index["factor_"]
    if op.root.get("coreFoldProp_").value is not None:
        yield op.root["coreFoldProp_"]["factor_"]


def _check_core_factors(op: Operation) -> None:
    factors = list(_core_factors(op))
    for factor in factors:
        factor.integer(int(op.work.cores.max()) + 1, CORES)
        factor.expect(factors[0].value, "as in the first core fold")


def _check_constants(op: Operation) -> None:
    for key, constant in constants_of(op.dsc).items():
        name = constant["name_"].text()
        if name == MASK_VALUE and op.masks:
            op.dsc["maskingConstId_"].expect(Field(key, constant.file).integer(), f"{name}'s key")
        if name in (MASK_VALUE, *op.opfunc.constants):
            constant["dataFormat_"].expect(op.inputs[0].format.name, "the op's format")


def _expected_levels(operand: Operand, dim: str, tile: int, slices: int) -> Levels:
    lanes = operand.lanes(dim)
    if operand.scales[dim] == -2:
        return {"elem_arr_0": (0, lanes)}
    if operand.scales[dim] == -1:
        return {}
    levels = {"core_fold": (tile, slices), "elem_arr_0": (1, tile)}
    if lanes > 1:
        levels |= {"elem_arr_1": (lanes, tile // lanes), "elem_arr_0": (1, lanes)}
    return {label: level for label, level in levels.items() if level[1] > 1}


def _levels(folds: Field) -> Levels:
    """The levels that have more than one entry; the step of any other means nothing."""
    functions = folds["dim_prop_func"].elements()
    levels = {}
    indices = folds["dim_prop_attr"].elements(len(functions))
    for function, index in zip(functions, indices, strict=True):
        function["Affine"].get("beta_", 0).expect(0)
        if (count := index["factor_"].integer(1)) > 1:
            levels[index["label_"].text()] = (function["Affine"]["alpha_"].integer(), count)
    return levels


def _check_coordinates(op: Operation, operand: Operand) -> None:
    work = op.work
    for dim, entry in operand.node.get("coordinates_", {}).get("coordInfo", {}).members().items():
        if dim not in operand.scales:
            entry.fail("is not a dim of the operand")
        # No public file shows the coordinates of a window, or of an index's stick dim.
        if (dim in work.windows and operand is op.inputs[0]) or (
            dim == operand.stick and operand is op.index
        ):
            continue
        given = _levels(entry["folds"])
        expected = _expected_levels(operand, dim, work.tile[dim], work.slices[dim])
        # The specification's examples describe a unified tensor whole; real files go by tiles.
        whole = operand.unified and given == _expected_levels(operand, dim, work.sizes[dim], 1)
        if given != expected and not whole:
            entry["folds"].fail(f"must have the (alpha_, factor_) of {expected}, but has {given}")
