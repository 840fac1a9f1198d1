"""Turns a JSON file of either schema into an `Operation`. The Classic fields are never needed."""

from pathlib import Path

import numpy as np

from ktir.machine.backend_rules import Rule
from ktir.machine.formats import Array
from ktir.superdsc.interpreter.division import by_dim, read_spread, read_work
from ktir.superdsc.interpreter.fields import Field, read_json
from ktir.superdsc.interpreter.formats import FORMATS
from ktir.superdsc.interpreter.operands import node_of, per_core, read_operand, stick_of
from ktir.superdsc.interpreter.operation import Operation, Work
from ktir.superdsc.interpreter.opfuncs import OPFUNCS, Kind, OpFunc

MASK_VALUE = "samv-maskvalue"


def decode(path: Path) -> Operation:
    """Reads one SuperDSC file into an op that can be run, or raises at the faulty field."""
    root = Field(read_json(path).only_member().value, path)
    dsc = _only_dsc(root)
    compute = dsc["computeOp_"].elements()[0]
    opfunc = compute["opFuncName"].lookup(OPFUNCS, "OpFunc")
    inputs, index, output = _labels(dsc, compute, opfunc)

    shuffles = opfunc.kind is Kind.SHUFFLE
    sticks = [stick_of(dsc, label).text() for label in (inputs[0], output)]
    work, *repeats = works = read_work(root, dsc, sticks, shuffles)
    for label in (output,) if shuffles else (*inputs, *index, output):
        _require_spread_like(works, node_of(dsc, label), shuffles)
    source = _source(node_of(dsc, inputs[0]), work) if shuffles else work

    indices = [read_operand(dsc, label, work) for label in index]
    # Version 1 of our exports listed the index after the inputs, and marked every page's dims.
    picked = [dim for each in indices if each.number == 0 for dim in each.varies]
    result, *copies = (
        read_operand(dsc, output, each, picked, written=True) for each in (work, *repeats)
    )
    masks = _masks(dsc, work)
    constants = {each["name_"].text(): each for each in constants_of(dsc).values()}
    return Operation(
        root,
        dsc,
        compute,
        compute["opFuncName"].text(),
        opfunc,
        work,
        tuple(
            read_operand(dsc, label, source, picked, windowed=n == 0, paired=n == opfunc.paired)
            for n, label in enumerate(inputs)
        ),
        indices[0] if indices else None,
        result,
        tuple(copies),
        _arguments(dsc, constants, opfunc, work),
        masks,
        _constant(_mask_constant(dsc, constants), work) if masks else None,
    )


def _only_dsc(root: Field) -> Field:
    """Refuses, by its name, each form that is not one compute op of fixed sizes."""
    if (data_ops := root.get("datadscs_")).value:
        data_ops.fail("data ops are not supported")
    if not (dscs := root["dscs_"].elements()):
        root["dscs_"].fail("is empty, so the file is a stub with no op to run")
    if len(dscs) > 1:
        root["dscs_"].fail(f"files that hold several DSCs ({len(dscs)}) are not supported")
    dsc = Field(dscs[0].only_member().value, root.file)
    if (symbolic := dsc.get("dimToSymbolMapping_")).value:
        symbolic.fail("symbolic sizes are not supported")
    for part in (dsc.get(key) for key in ("computeOp_", "labeledDs_", "scheduleTree_", "N_")):
        if not part.value:
            part.fail("is missing or empty, so the file is a stub with no op to run")
    if (count := len(dsc["computeOp_"].elements())) > 1:
        dsc["computeOp_"].fail(f"fused ops ({count} in one file) are not supported")
    if dsc["computeOp_"].elements()[0].get("opFuncName").value is None:
        dsc["computeOp_"].fail("names no OpFunc, so the file is a stub with no op to run")
    return dsc


def _labels(dsc: Field, compute: Field, opfunc: OpFunc) -> tuple[list[Field], list[Field], Field]:
    """The entries of `labeledDs_` for the inputs, the index if there is one, and the output."""
    labels = dsc["labeledDs_"].elements()
    named = {f"{each['dsName_'].text()}-idx{each['ldsIdx_'].integer()}": each for each in labels}

    def listed(names: Field, count: int | None = None) -> list[Field]:
        return [name.lookup(named, "operand") for name in names.elements(count)]

    inputs = listed(compute["inputLabeledDs"])
    (output,) = listed(compute["outputLabeledDs"], 1)
    if opfunc.kind.reduces and inputs[opfunc.arity :] == [output]:
        inputs.pop()  # an accumulator, whose old contents are not used
    if len(inputs) != opfunc.arity:
        compute["inputLabeledDs"].fail(f"must list {opfunc.arity} inputs, but lists {len(inputs)}")
    index_names = compute.get("indirectAccessIndexLabeledDs", [])
    if len(indices := listed(index_names) if index_names.value else []) > 1:
        index_names.fail(f"ops with several indices ({len(indices)}) are not supported")
    return inputs, indices, output


def _require_spread_like(works: list[Work], node: Field, shuffles: bool) -> None:
    if not (table := node.get("coordinates_", {}).get("coreIdToWkSlice_")).value:
        return
    dims = works[0].sizes
    stated = {
        core: [own.get(dim, 0).value for dim in dims] for core, own in table.members().items()
    }
    expected = {
        str(core): list(position) for work in works for position, core in np.ndenumerate(work.cores)
    }
    if stated != expected and shuffles:
        table.refuse(Rule.SHUFFLE_FORM, "the destination is not divided as the root says")
    if stated != expected:
        table.fail(
            "an operand that is spread over the cores unlike the work is not supported,"
            " except as the source of a shuffle"
        )


def _source(node: Field, work: Work) -> Work:
    source, *repeats = read_spread(node, work) or [work]
    if repeats:
        table = node["coordinates_"]["coreIdToWkSlice_"]
        table.refuse(Rule.SHUFFLE_BALANCE, f"{1 + len(repeats)} source cores hold each slice")
    return source


def constants_of(dsc: Field) -> dict[str, Field]:
    """The entries of `constantInfo_`, which is the string "{}" when it has none."""
    table = dsc.get("constantInfo_", {})
    return {} if table.value == "{}" else table.members()


def _constant(constant: Field, work: Work) -> Array:
    format = constant["dataFormat_"].lookup(FORMATS, "format")
    entry, *others = per_core(constant["data_"], work)
    for other in others:
        other.expect(entry.value, "the same on every core")
    bits = entry.elements(1)[0] if isinstance(entry.value, list) else entry
    return format.from_bits(bits.integer(0, 256**format.width - 1)).astype(np.float32)


def _arguments(
    dsc: Field, constants: dict[str, Field], opfunc: OpFunc, work: Work
) -> tuple[Array, ...]:
    for name in opfunc.constants:
        if name not in constants:
            dsc.get("constantInfo_").fail(f"has no constant named {name!r}")
    return tuple(
        _constant(constants[name], work) if name in constants else np.zeros((), np.float32)
        for name in opfunc.constants + opfunc.optional_constants
    )


def _mask_constant(dsc: Field, constants: dict[str, Field]) -> Field:
    # By name first, since Torch-Spyre writes 0 as the id whatever the constant's key is.
    if MASK_VALUE in constants:
        return constants[MASK_VALUE]
    if not constants:
        dsc.get("constantInfo_").fail(f"has no constant named {MASK_VALUE!r}")
    return dsc["constantInfo_"][str(dsc["maskingConstId_"].integer())]


def _masks(dsc: Field, work: Work) -> dict[str, list[range]]:
    masks: dict[str, list[range]] = {}
    for dim, ranges in by_dim(dsc.get("coordinateMasking_", {}), work.sizes).items():
        for entry in ranges.elements():
            first, count = entry.integers(count=2)
            if first + count > work.sizes[dim]:
                entry.reject(f"a range within the dim's size {work.sizes[dim]}")
            masks.setdefault(dim, []).append(range(first, first + count))
    return masks
