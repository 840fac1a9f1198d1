"""Reads where an operand's tiles lie in memory."""

from collections.abc import Collection
from itertools import pairwise, takewhile
from math import prod

import numpy as np

from ktir.machine.backend_rules import Rule
from ktir.superdsc.interpreter.division import by_dim
from ktir.superdsc.interpreter.fields import LARGEST, Field
from ktir.superdsc.interpreter.formats import FORMATS, NARROW, Format
from ktir.superdsc.interpreter.memory import HBM_BYTES, STICK_BYTES
from ktir.superdsc.interpreter.operation import Digit, Operand, Work


def read_operand(
    dsc: Field,
    label: Field,
    work: Work,
    picked: Collection[str] = (),
    *,
    windowed: bool = False,
    paired: bool = False,
    written: bool = False,
) -> Operand:
    """The address formula: each dim's stride is the size of all that lies inside it.

    In a table, the index stands in for the `picked` dims. A sparse stick is read in lane 0, or in
    two lanes if `paired`, but is `written` whole.
    """
    node, scales, stick = (
        node_of(dsc, label),
        _scales(dsc, label, work),
        stick_of(dsc, label).text(),
    )
    format = label["dataFormat_"].lookup(FORMATS, "format")
    lanes, parts = format.lanes, _parts(dsc, label, format)
    widths = {dim: prod(size for own, size in parts if own == dim) for dim, _ in parts}
    order = _dim_order(node["layoutDimOrder_"], work)
    if set(order) != set(scales):
        node["layoutDimOrder_"].reject(f"an order of {list(scales)}")
    in_lx = node["component_"].lookup({"hbm": False, "lx": True}, "memory")
    unified = not in_lx and not node.get("nonUnifiedAllocInHBM_").value
    indexed = node.get("indirectAllocType_").value == "value_tensor"
    paged = _paged_dims(node, order, picked, work) if indexed else []
    moving = [dim for dim in order if scales[dim] == 1 and dim not in paged]
    windows = {dim: window for dim, window in work.windows.items() if windowed and dim in moving}

    extents = dict(work.sizes if unified else work.tile)
    extents |= {dim: w.total if unified else w.tile_total for dim, w in windows.items()}
    gaps, strides, size = _gaps(node, work), {}, STICK_BYTES
    for dim in order:
        unit, gap = widths.get(dim, 1), 0 if dim in paged else gaps.get(dim, 0)
        extent = extents[dim] if dim in moving else unit
        if gap and (extent + gap) % unit:
            node["backGapCore_"][dim].fail(f"a gap of {gap} does not leave whole sticks")
        strides[dim] = size
        size *= -(-(extent + gap) // unit)
    if size > HBM_BYTES:
        node.fail(f"N_ and backGapCore_ make a tensor of {size} bytes, more than the device has")

    outermost = takewhile(lambda dim: dim in paged or work.sizes[dim] == 1, reversed(order))
    page = min((strides[dim] for dim in outermost if dim in paged), default=size)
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
    starts = per_core(node["startAddressCoreCorelet_"], work)
    bounds = (-LARGEST, -1) if symbolic else (0, LARGEST)
    return Operand(
        node,
        label,
        _layout_class(dsc, label),
        work,
        format,
        in_lx,
        unified,
        parts,
        scales,
        {dim: gap for dim, gap in gaps.items() if gap},
        frozenset([*steps, *paged]),
        digits,
        tuple(slice_steps.values()),
        np.reshape([start.integer(*bounds) for start in starts], work.cores.shape),
        symbolic,
        page if indexed else None,
    )


def node_of(dsc: Field, label: Field) -> Field:
    tree, number = dsc["scheduleTree_"], label["ldsIdx_"].integer()
    nodes = [node for node in tree.elements() if node["ldsIdx_"].integer() == number]
    if len(nodes) != 1:
        tree.fail(f"must have one node for operand {number}, but has {len(nodes)}")
    return nodes[0]


def _layout_class(dsc: Field, label: Field) -> Field:
    return dsc["primaryDsInfo_"][label["dsType_"].text()]


def stick_of(dsc: Field, label: Field) -> Field:
    """The dim that runs along the stick, which is that of its outermost part."""
    order = _layout_class(dsc, label)["stickDimOrder_"]
    return (order.elements() or order.elements(1))[-1]


def per_core(fold: Field, work: Work) -> list[Field]:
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


def _dim_order(order: Field, work: Work) -> list[str]:
    dims = [dim.text() for dim in order.elements()]
    if len(set(dims)) != len(dims) or not set(dims) <= set(work.sizes):
        order.reject(f"distinct dims out of {sorted(work.sizes)}")
    return dims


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


def _scales(dsc: Field, label: Field, work: Work) -> dict[str, int]:
    """`scale_` follows the order of the label's class, not that of the operand's node."""
    dims = _dim_order(_layout_class(dsc, label)["layoutDimOrder_"], work)
    stick = stick_of(dsc, label)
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
    for dim, per_core in by_dim(node.get("backGapCore_", {}), work.sizes).items():
        values = {gap.integer() for gap in per_core.members().values()}
        if len(values) != 1:
            per_core.reject("one gap for all cores")
        gaps[dim] = values.pop()
    return gaps


def _paged_dims(node: Field, order: list[str], picked: Collection[str], work: Work) -> list[str]:
    """The dims of a table that the index stands in for. A page is all the rest.

    Torch-Spyre's page size on such a dim is 1, -1 or the index's own size, by its position.
    """
    limits = node["maxDimSizes_"]
    sizes = dict(zip(order, limits.integers(-1, len(order)), strict=True))
    if any(sizes[dim] not in (1, -1) for dim in order if dim not in picked):
        limits.fail("pages that hold several entries of a dim are not supported")
    paged = [dim for dim in order if dim in picked or sizes[dim] == 1]
    real = [dim for dim in order if work.sizes[dim] > 1]
    for inner, outer in pairwise(real):
        if inner in paged and outer not in paged:
            limits.refuse(Rule.INDEX_FORM, f"the index's dim {inner} lies inside dim {outer}")
    return paged


def _digits(size: int, stride: int | None) -> tuple[Digit, ...]:
    return () if stride is None else (Digit(size, stride),)
