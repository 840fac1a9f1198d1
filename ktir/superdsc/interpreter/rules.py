"""The device's rules for one op, which the schema cannot express."""

from math import prod

from ktir.machine.backend_rules import Rule
from ktir.superdsc.interpreter.formats import INT32, NARROW, UINT32
from ktir.superdsc.interpreter.operation import Operand, Operation
from ktir.superdsc.interpreter.opfuncs import Kind


def check_rules(op: Operation) -> None:
    _check_shuffle(op)
    _check_formats(op)
    _check_reduced_dims(op)
    _check_sticks(op)
    _check_parts(op)
    _check_windows(op)
    _check_indexing(op)
    for operand in op.operands:
        _check_tile(op, operand)


def _check_shuffle(op: Operation) -> None:
    if op.opfunc.kind is not Kind.SHUFFLE:
        return
    if op.index or op.masks:
        op.compute.refuse(Rule.SHUFFLE_FORM, "has an index or a mask")
    for operand in op.operands:
        if not operand.in_lx:
            operand.node["component_"].refuse(Rule.SHUFFLE_FORM, "is not LX")
        if operand.varies != op.work.sizes.keys():
            operand.label["scale_"].refuse(Rule.SHUFFLE_FORM, "is not 1 for every dim of N_")
        if (operand.format, operand.parts) != (op.output.format, op.output.parts):
            operand.label.refuse(Rule.SHUFFLE_FORM, "differs from the output in format or stick")


def _check_formats(op: Operation) -> None:
    opfunc = op.opfunc
    allowed = [(operand, opfunc.formats) for operand in op.inputs]
    allowed.append((op.output, opfunc.output_formats or (op.inputs[0].format,)))
    if op.index:
        allowed.append((op.index, (UINT32, INT32)))
    for operand, formats in allowed:
        if operand.format not in formats:
            names = " or ".join(format.name for format in formats)
            operand.label["dataFormat_"].reject(f"{names} for {op.name}")


def _check_reduced_dims(op: Operation) -> None:
    kind, work = op.opfunc.kind, op.work
    scale = op.output.label["scale_"]
    if not kind.reduces:
        for dim in op.reduced:
            if work.sizes[dim] > 1 and any(dim in operand.varies for operand in op.operands):
                scale.fail(f"the output lacks dim {dim}, but {op.name} does not reduce")
    split = [dim for dim in op.reduced if work.slices[dim] > 1]
    if len(split) > 1:
        op.root["numWkSlicesPerDim_"].fail(f"may split one reduced dim, but splits {split}")
    if kind is Kind.TOPK:
        k, searched = (prod(work.sizes[dim] for dim in dims) for dims in (op.created, op.reduced))
        if k > searched:
            scale.fail(f"{op.name} cannot pick {k} values out of {searched}")
    if kind is Kind.CONTRACTION:
        _check_matrix_dims(op)


def _check_matrix_dims(op: Operation) -> None:
    a, b, out = (operand.varies for operand in (*op.inputs, op.output))
    taps = {window.tap for window in op.work.windows.values()}
    roles = (
        ("K", (a & b) - out - taps, 1),
        ("N", (b & out) - a, 1),
        ("M", (a & out) - b - set(op.work.windows), 2),
        ("batch", a & b & out, 2),
        ("unshared", set(op.work.sizes) - (a & b) - (a & out) - (b & out), 0),
    )
    for role, dims, most in roles:
        if len(real := sorted(dim for dim in dims if op.work.sizes[dim] > 1)) > most:
            op.dsc["primaryDsInfo_"].fail(f"{op.name} allows {most} {role} dims, but has {real}")


def _check_sticks(op: Operation) -> None:
    kind, first, output = op.opfunc.kind, op.inputs[0], op.output

    def require(holds: bool, operand: Operand, rule: str) -> None:
        if not holds:
            operand.layout["stickDimOrder_"].fail(
                f"{op.name} needs {rule}, but it is {operand.stick}"
            )

    if kind is Kind.CONTRACTION:
        second = op.inputs[1]
        is_k = first.stick in second.varies - output.varies
        require(is_k, first, "K as the first input's stick dim")
        is_n = second.stick in output.varies - first.varies
        require(is_n, second, "N as the second input's stick dim")
        require(output.stick == second.stick, output, "N as the output's stick dim")
    elif kind is not Kind.RESTICKIFY:
        for operand in op.inputs:
            require(operand.stick == output.stick, operand, f"{output.stick} in every stick")
        if kind is Kind.STICK_REDUCTION:
            require(output.stick in op.reduced, output, "a stick dim that is reduced")
        elif kind.reduces:
            require(output.stick not in op.reduced, output, "a stick dim that is kept")
        if kind is Kind.TOPK:
            require(output.stick not in op.created, output, "a stick dim other than k")
    if kind is not Kind.CONVERSION and not op.opfunc.sticks:
        dense = [operand for operand in (*op.inputs, output) if operand.stick in operand.varies]
        for operand in dense:
            if operand.format.lanes != dense[0].format.lanes:
                operand.label["dataFormat_"].reject(f"as wide as {dense[0].format.name}")


def _check_parts(op: Operation) -> None:
    """Narrow data has the stick that its OpFunc names, or that of the tensor which it copies."""

    def refuse(operand: Operand, wanted: str) -> None:
        operand.layout.fail(
            f"{op.name} needs a stick of {wanted}, but it has {list(operand.parts)}"
        )

    first = op.inputs[0]
    if op.opfunc.keeps_bits and first.format in NARROW and op.output.parts != first.parts:
        refuse(op.output, str(list(first.parts)))
    for operand, stick in zip((*op.inputs, op.output), op.opfunc.sticks, strict=False):
        if tuple((dim == operand.stick, size) for dim, size in operand.parts) != stick:
            refuse(operand, f"sizes {[size for _, size in stick]}")
    if op.opfunc.sticks and op.opfunc.kind is Kind.CONTRACTION:
        second = op.inputs[1]
        if second.parts[0][0] != first.stick:
            refuse(second, "K and N")
        if any(dim in second.varies for dim, _ in first.parts if dim != first.stick):
            refuse(first, "K and M")


def _check_windows(op: Operation) -> None:
    sticks = {operand.stick for operand in op.operands}
    for dim, window in op.work.windows.items():
        entry = op.dsc["N_"]["paddingSizes_"][dim]
        if op.opfunc.kind not in (Kind.WINDOW, Kind.CONTRACTION):
            entry.fail(f"{op.name} has no window")
        if window.tap not in op.reduced or dim in op.reduced:
            entry.fail(f"the output must keep dim {dim} and reduce dim {window.tap}")
        if sticks & {dim, window.tap}:
            entry.fail("no dim of a window may be in a stick")


def _check_indexing(op: Operation) -> None:
    indexed = [operand for operand in op.operands if operand.page is not None]
    if len(indexed) != bool(op.index) or op.index in indexed:
        op.compute.get("indirectAccessIndexLabeledDs").fail(
            "an index operand and one other node of type value_tensor must come together"
        )
    if op.index:
        (values,) = indexed
        op.index.node["indirectAllocType_"].expect("index_tensor")
        op.index.node.get("indexTensorType_", "index").expect("index")
        for one, other in ((op.index, values), (values, op.index)):
            one.node["relatedIndirectAccessAlloc_"].expect(other.node["name_"].value)
            one.node["component_"].expect("hbm", "indirect access")
        if op.work.sizes[values.stick] > 1 and values.stick in op.index.varies:
            op.index.node.refuse(Rule.INDEX_FORM, f"has the table's stick dim {values.stick}")


def _check_tile(op: Operation, operand: Operand) -> None:
    tile, lanes = operand.work.tile[operand.stick], operand.lanes(operand.stick)
    part_of_a_stick = operand is op.index and tile < lanes
    if operand.stick in operand.varies and tile % lanes and not part_of_a_stick:
        op.dsc["N_"][f"{operand.stick}_"].fail(
            f"a core's tile of {tile} is not whole sticks of {lanes}"
        )
