"""Checks the fields that restate others. Running needs none of them, but a back end reads them."""

from collections.abc import Iterator

from ktir.superdsc.interpreter.coordinates import plain_levels, read_levels, special_levels
from ktir.superdsc.interpreter.decode import MASK_VALUE, constants_of
from ktir.superdsc.interpreter.division import sizes_of
from ktir.superdsc.interpreter.fields import Field
from ktir.superdsc.interpreter.memory import CORES
from ktir.superdsc.interpreter.operation import Operand, Operation


def check_consistency(op: Operation) -> None:
    cores = op.work.cores.size * (1 + len(op.copies))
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
        factor.integer(1 + max(int(each.work.cores.max()) for each in op.operands), CORES)
        factor.expect(factors[0].value, "as in the first core fold")


def _check_constants(op: Operation) -> None:
    for key, constant in constants_of(op.dsc).items():
        name = constant["name_"].text()
        if name == MASK_VALUE and op.masks:
            op.dsc["maskingConstId_"].expect(Field(key, constant.file).integer(), f"{name}'s key")
        if name in (MASK_VALUE, *op.opfunc.constants):
            constant["dataFormat_"].expect(op.inputs[0].format.name, "the op's format")


def _check_coordinates(op: Operation, operand: Operand) -> None:
    for dim, entry in operand.coordinates.members().items():
        if dim not in operand.scales:
            entry.fail("is not a dim of the operand")
        if special_levels(op, operand, dim):
            continue  # a matter for the back end's rules, which a run does not apply
        given, expected = read_levels(entry), plain_levels(operand, dim)
        # The specification's examples describe a unified tensor whole; real files go by tiles.
        whole = operand.unified and given == plain_levels(operand, dim, whole=True)
        if given != expected and not whole:
            entry["folds"].fail(f"must have the (alpha_, factor_) of {expected}, but has {given}")
