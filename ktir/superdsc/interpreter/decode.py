"""Turns a JSON file of either schema into an `Operation`. The Classic fields are never needed."""

from collections.abc import Collection
from math import prod
from pathlib import Path

import numpy as np

from ktir.formats import Array
from ktir.superdsc.interpreter.fields import LARGEST, Field, read_json
from ktir.superdsc.interpreter.formats import FORMATS, NARROW, Format
from ktir.superdsc.interpreter.memory import CORES, HBM_BYTES, STICK_BYTES
from ktir.superdsc.interpreter.operation import Digit, Operand, Operation, Window, Work
from ktir.superdsc.interpreter.opfuncs import OPFUNCS, OpFunc

DIMS = ("mb", "x", "x1", "y", "i", "j", "ij", "ki", "kj", "kij", "in", "out")
MASK_VALUE = "samv-maskvalue"


def decode(path: Path) -> Operation:
    root = Field(read_json(path).only_member().value, path)
    dsc = Field(root["dscs_"].elements(1)[0].only_member().value, path)
    (compute,) = dsc["computeOp_"].elements(1)
    opfunc = compute["opFuncName"].lookup(OPFUNCS, "OpFunc")
    for unsupported in (root.get("datadscs_"), dsc.get("dimToSymbolMapping_")):
        if unsupported.value:
            unsupported.fail("data ops and symbolic sizes are not supported")

    labels = dsc["labeledDs_"].elements()
    named = {f"{each['dsName_'].text()}-idx{each['ldsIdx_'].integer()}": each for each in labels}

    def listed(names: Field, count: int | None = None) -> list[Field]:
        return [name.lookup(named, "operand") for name in names.elements(count)]

    inputs = listed(compute["inputLabeledDs"])
    (output,) = listed(compute["outputLabeledDs"], 1)
    index_names = compute.get("indirectAccessIndexLabeledDs", [])
    indices = listed(index_names, 1) if index_names.value else []
    if opfunc.kind.reduces and inputs[opfunc.arity :] == [output]:
        inputs.pop()  # an accumulator, whose old contents are not used
    if len(inputs) != opfunc.arity:
        compute["inputLabeledDs"].fail(f"must list {opfunc.arity} inputs, but lists {len(inputs)}")

    work = _work(root, dsc, [_stick(dsc, label).text() for label in (inputs[0], output)])
    operands = [
        _operand(dsc, label, work, n == 0, n == opfunc.paired, label is output)
        for n, label in enumerate([*inputs, output, *indices])
    ]
    masks = _masks(dsc, work)
    constants = {each["name_"].text(): each for each in constants_of(dsc).values()}
    return Operation(
        root,
        dsc,
        compute,
        compute["opFuncName"].text(),
        opfunc,
        work,
        tuple(operands[: opfunc.arity]),
        operands[-1] if indices else None,
        operands[opfunc.arity],
        _arguments(dsc, constants, opfunc, work),
        masks,
        _constant(_mask_constant(dsc, constants), work) if masks else None,
    )


def sizes_of(dims: Field) -> dict[str, int]:
    """The sizes in `N_`, `ss_` or `el_`, where -1 means that a dim is unused."""
    given = {dim: dims.get(f"{dim}_", -1) for dim in DIMS}
    return {dim: size.integer(1) for dim, size in given.items() if size.value != -1}


def _by_dim(table: Field, dims: Collection[str]) -> dict[str, Field]:
    members = table.members()
    for dim, member in members.items():
        if dim not in dims:
            member.fail("is not a dim of N_")
    return members


def _dim_order(order: Field, work: Work) -> list[str]:
    dims = [dim.text() for dim in order.elements()]
    if len(set(dims)) != len(dims) or not set(dims) <= set(work.sizes):
        order.reject(f"distinct dims out of {sorted(work.sizes)}")
    return dims


def _work(root: Field, dsc: Field, innermost: list[str]) -> Work:
    """Orders the dims so that the stick dims come last, which makes loads and stores contiguous."""
    sizes = sizes_of(dsc["N_"])
    if not sizes or prod(sizes.values()) > LARGEST * 2**10:
        dsc["N_"].reject("an iteration space that the device could hold")
    rank = {dim: n for n, dim in enumerate(innermost, 1)}
    sizes = {dim: sizes[dim] for dim in sorted(sizes, key=lambda dim: rank.get(dim, 0))}

    counts = root.get("numWkSlicesPerDim_", {})
    slices = dict.fromkeys(sizes, 1)
    for dim, count in _by_dim(counts, sizes).items():
        slices[dim] = count.integer(1, CORES)
        if sizes[dim] % slices[dim]:
            count.reject(f"a divisor of the dim's size {sizes[dim]}")
    used = dsc["coreIdsUsed_"].elements()
    if prod(slices.values()) != len(used):
        counts.fail(f"makes {prod(slices.values())} slices for {len(used)} cores")

    assignments = root.get("coreIdToWkSlice_", {})
    cores = np.full(tuple(slices.values()), -1)
    for entry in used:
        core = entry.integer(0, CORES - 1)
        own = assignments[str(core)] if len(used) > 1 else assignments.get(str(core), {})
        position = tuple(own.get(dim, 0).integer(0, count - 1) for dim, count in slices.items())
        if cores[position] >= 0:
            own.fail(f"is also the slice of core {cores[position]}")
        cores[position] = core
    return Work(sizes, slices, cores, _windows(dsc, sizes, slices))


def _windows(dsc: Field, sizes: dict[str, int], slices: dict[str, int]) -> dict[str, Window]:
    windows = {}
    for dim, entry in _by_dim(dsc["N_"].get("paddingSizes_", {}), sizes).items():
        for pad in ("padFront_", "padBack_"):
            entry.get(pad, 0).expect(0, "implicit borders are not supported")
        tap = entry["windowDim_"]
        taps = tap.lookup({other: size for other, size in sizes.items() if other != dim}, "dim")
        stride, dilation = (entry.get(key, 1).integer(1) for key in ("stride_", "dilation_"))
        tile_entry = dsc["dataStageParam_"]["0"]["ss_"]["paddingSizes_"][dim]
        totals = (
            each["totalSize_"].integer(stride * (positions - 1) + dilation * (taps - 1) + 1)
            for each, positions in ((entry, sizes[dim]), (tile_entry, sizes[dim] // slices[dim]))
        )
        windows[dim] = Window(tap.text(), stride, dilation, *totals)
    return windows


def _layout_class(dsc: Field, label: Field) -> Field:
    return dsc["primaryDsInfo_"][label["dsType_"].text()]


def _stick(dsc: Field, label: Field) -> Field:
    """The dim that runs along the stick, which is that of its outermost part."""
    order = _layout_class(dsc, label)["stickDimOrder_"]
    return (order.elements() or order.elements(1))[-1]


def _parts(dsc: Field, label: Field, format: Format) -> tuple[tuple[str, int], ...]:
    layout = _layout_class(dsc, label)
    dims = layout["stickDimOrder_"].elements(None if format in NARROW else 1)
    if len(dims) == 1:
        layout["stickSize_"].expect([format.lanes], f"a stick of {format.name}")
    sizes = layout["stickSize_"].integers(2, len(dims))
    if prod(sizes) != format.lanes:
        layout["stickSize_"].reject(f"sizes that multiply to {format.lanes} for {format.name}")
    return tuple((dim.text(), size) for dim, size in zip(dims, sizes, strict=True))


def _lane_digits(parts: tuple[tuple[str, int], ...], dim: str, format: Format) -> list[Digit]:
    """A narrow stick's parts of one dim, outermost first. They count bytes, not halves of one."""
    sizes = [parts[0][1] // format.shared, *(size for _, size in parts[1:])]
    return [Digit(sizes[n], prod(sizes[:n])) for n in range(len(parts)) if parts[n][0] == dim][::-1]


def _node(dsc: Field, label: Field) -> Field:
    tree, number = dsc["scheduleTree_"], label["ldsIdx_"].integer()
    nodes = [node for node in tree.elements() if node["ldsIdx_"].integer() == number]
    if len(nodes) != 1:
        tree.fail(f"must have one node for operand {number}, but has {len(nodes)}")
    if (own := nodes[0].get("coordinates_", {}).get("coreIdToWkSlice_")).value:
        own.fail("an operand that is spread over the cores unlike the work is not supported")
    return nodes[0]


def _scales(dsc: Field, label: Field, work: Work) -> dict[str, int]:
    """`scale_` follows the order of the label's class, not that of the operand's node."""
    dims = _dim_order(_layout_class(dsc, label)["layoutDimOrder_"], work)
    stick = _stick(dsc, label)
    if stick.text() not in dims:
        stick.reject(f"one of {dims}")
    scales = {}
    for dim, scale in zip(dims, label["scale_"].elements(len(dims)), strict=True):
        broadcast = -2 if dim == stick.value else -1
        if scale.value not in (1, broadcast):
            scale.reject(f"1 or {broadcast} for dim {dim}")
        scales[dim] = scale.integer(-2)
    return scales


def _gaps(node: Field, work: Work) -> dict[str, int]:
    gaps = {}
    for dim, per_core in _by_dim(node.get("backGapCore_", {}), work.sizes).items():
        values = {gap.integer() for gap in per_core.members().values()}
        if len(values) != 1:
            per_core.reject("one gap for all cores")
        gaps[dim] = values.pop()
    return gaps


def _paged_dims(node: Field, order: list[str], work: Work) -> list[str]:
    """The dims of a value tensor that the index stands in for."""
    limits = node["maxDimSizes_"]
    sizes = dict(zip(order, limits.integers(-1, len(order)), strict=True))
    paged = [dim for dim in order if sizes[dim] != -1]
    outer = order[order.index(paged[0]) :] if paged else []
    if any(sizes[dim] != 1 and (sizes[dim], work.sizes[dim]) != (-1, 1) for dim in outer):
        limits.reject("1 for the outermost dims and -1 for the others")
    return paged


def _operand(
    dsc: Field, label: Field, work: Work, first: bool, paired: bool, written: bool
) -> Operand:
    """The address formula: each dim's stride is the size of all that lies inside it.

    Only the `first` input is read through windows. A sparse stick is read in lane 0, or in two
    lanes if `paired`, but is `written` whole.
    """
    node, scales, stick = _node(dsc, label), _scales(dsc, label, work), _stick(dsc, label).text()
    format = label["dataFormat_"].lookup(FORMATS, "format")
    lanes, parts = format.lanes, _parts(dsc, label, format)
    widths = {dim: prod(size for own, size in parts if own == dim) for dim, _ in parts}
    order = _dim_order(node["layoutDimOrder_"], work)
    if set(order) != set(scales):
        node["layoutDimOrder_"].reject(f"an order of {list(scales)}")
    in_lx = node["component_"].lookup({"hbm": False, "lx": True}, "memory")
    unified = not in_lx and not node.get("nonUnifiedAllocInHBM_").value
    indexed = node.get("indirectAllocType_").value == "value_tensor"
    paged = _paged_dims(node, order, work) if indexed else []
    moving = [dim for dim in order if scales[dim] == 1 and dim not in paged]
    windows = {dim: window for dim, window in work.windows.items() if first and dim in moving}

    extents = dict(work.sizes if unified else work.tile)
    extents |= {dim: w.total if unified else w.tile_total for dim, w in windows.items()}
    gaps, strides, size = _gaps(node, work), {}, STICK_BYTES
    for dim in order:
        unit, gap = widths.get(dim, 1), gaps.get(dim, 0)
        extent = extents[dim] if dim in moving else unit
        if gap and (extent + gap) % unit:
            node["backGapCore_"][dim].fail(f"a gap of {gap} does not leave whole sticks")
        strides[dim] = size
        size *= -(-(extent + gap) // unit)
    if size > HBM_BYTES:
        node.fail(f"N_ and backGapCore_ make a tensor of {size} bytes, more than the device has")

    steps = {dim: strides[dim] for dim in moving}
    for dim, window in windows.items():
        steps[dim], steps[window.tap] = window.stride * strides[dim], window.dilation * strides[dim]
    digits = {dim: _digits(work.tile[dim], steps.get(dim)) for dim in work.sizes}
    slice_steps = {dim: work.tile[dim] * steps.get(dim, 0) for dim in work.sizes}
    if format in NARROW:
        for dim, width in widths.items():
            if dim not in steps or work.tile[dim] % width:
                node.fail(f"each core needs whole sticks of {format.name}, {width} along dim {dim}")
            sticks = work.tile[dim] // width
            digits[dim] = (Digit(sticks, steps[dim]), *_lane_digits(parts, dim, format))
            slice_steps[dim] = sticks * steps[dim]
    elif stick in steps:
        sticks, used = -(-work.tile[stick] // lanes), min(work.tile[stick], lanes)
        digits[stick] = (Digit(sticks, steps[stick]), Digit(used, format.width))
        whole, part = divmod(work.tile[stick], lanes)
        slice_steps[stick] = whole * steps[stick] + part * format.width
    elif written or paired:
        digits[stick] = (Digit(lanes if written else 2, format.width),)

    symbolic = bool(node.get("isStartAddrSymbolic_").value)
    starts = _per_core(node["startAddressCoreCorelet_"], work)
    bounds = (-LARGEST, -1) if symbolic else (0, LARGEST)
    return Operand(
        node,
        label,
        format,
        in_lx,
        unified,
        parts,
        scales,
        frozenset([*steps, *paged]),
        digits,
        tuple(slice_steps.values()),
        np.reshape([start.integer(*bounds) for start in starts], work.cores.shape),
        symbolic,
        (strides[paged[0]] if paged else size) if indexed else None,
    )


def _digits(size: int, stride: int | None) -> tuple[Digit, ...]:
    return () if stride is None else (Digit(size, stride),)


def _per_core(fold: Field, work: Work) -> list[Field]:
    """Each core's entry in a fold of `Map` and `Const` indices."""
    functions = fold["dim_prop_func"].elements()
    key = []
    for function, index in zip(
        functions, fold["dim_prop_attr"].elements(len(functions)), strict=True
    ):
        if function.value not in ({"Map": {}}, {"Const": {}}):
            function.reject("Map or Const")
        mapped, on_core = "Map" in function.value, index["label_"].text() == "core"
        if mapped and not on_core:
            index["factor_"].expect(1, "only the core may select an entry")
        key.append("{0}" if mapped and on_core else "0")
    data, pattern = fold["data_"], f"[{', '.join(key)}]"
    return [data[pattern.format(core)] for core in work.cores.ravel().tolist()]


def constants_of(dsc: Field) -> dict[str, Field]:
    """The entries of `constantInfo_`, which is the string "{}" when it has none."""
    table = dsc.get("constantInfo_", {})
    return {} if table.value == "{}" else table.members()


def _constant(constant: Field, work: Work) -> Array:
    format = constant["dataFormat_"].lookup(FORMATS, "format")
    entry, *others = _per_core(constant["data_"], work)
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
    for dim, ranges in _by_dim(dsc.get("coordinateMasking_", {}), work.sizes).items():
        for entry in ranges.elements():
            first, count = entry.integers(count=2)
            if first + count > work.sizes[dim]:
                entry.reject(f"a range within the dim's size {work.sizes[dim]}")
            masks.setdefault(dim, []).append(range(first, first + count))
    return masks
