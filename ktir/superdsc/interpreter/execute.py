"""Runs one op on all of its cores at once."""

from collections.abc import Mapping
from math import prod
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ktir.machine.formats import Array
from ktir.superdsc.interpreter.addresses import bind
from ktir.superdsc.interpreter.formats import join_bytes, split_bytes
from ktir.superdsc.interpreter.memory import LX_BYTES, ByteStore, Scratchpads, require_host_memory
from ktir.superdsc.interpreter.operation import Operand, Operation
from ktir.superdsc.interpreter.opfuncs import Kind
from ktir.superdsc.interpreter.tiles import Tiles, slice_strides

_BYTES_PER_ELEMENT = 8  # as stored, and as float32


class _Places(NamedTuple):
    starts: Array
    steps: list[int] | None
    lx_end: int


_KNOWN = WeakKeyDictionary[Operand, dict[tuple[int | None, ...], _Places]]()
_MOST_KNOWN = 256  # for one operand, which a long loop moves on every trip


def execute(
    op: Operation, symbols: Mapping[int, int], hbm: ByteStore, lx: Scratchpads, strict: bool
) -> None:
    """All loads come before any store."""

    def tiles(operand: Operand, index: Array | None = None) -> Tiles:
        starts, steps, lx_end = _places(op, operand, symbols, strict)
        lx.use(lx_end)
        pages = None if operand.page is None else index
        return Tiles(operand, lx if operand.in_lx else hbm, starts, steps, pages)

    require_host_memory(_working_bytes(op), op.dsc["N_"])
    if op.opfunc.kind is Kind.SHUFFLE:
        # Each dim's slices and tile are neighbouring axes, so dividing it anew is a reshape.
        source = tiles(op.inputs[0])
        whole = np.broadcast_to(source.load(), source.full_shape)
        for destination in map(tiles, (op.output, *op.copies)):
            destination.store(whole.reshape(destination.full_shape))
        return
    index = tiles(op.index).load().view(np.uint32) if op.index else None
    output = tiles(op.output, index)
    stored = [tiles(operand, index).load() for operand in op.inputs]
    keeps_bits = op.opfunc.keeps_bits and not op.masks
    output.store(_fill_stick(op, stored[0] if keeps_bits else _compute(op, stored)))


def _places(op: Operation, operand: Operand, symbols: Mapping[int, int], strict: bool) -> _Places:
    """Binds and checks an operand's addresses, unless it has had just those before."""
    ids = operand.starts.ravel().tolist() if operand.symbolic else ()
    known, key = _KNOWN.setdefault(operand, {}), (strict, *map(symbols.get, ids))
    if key not in known:
        starts, lx_end = bind(op, operand, symbols, strict), 0
        if operand.in_lx:
            lx_end = int(starts.max()) + operand.footprint
            starts = starts + operand.work.cores * LX_BYTES
        if operand is op.output:  # of the cores that share a reduction, the last one stores
            starts = op.last_of_each_group(starts)
        places = _Places(starts, slice_strides(operand, starts), lx_end)
        if len(known) >= _MOST_KNOWN:
            return places
        known[key] = places
    return known[key]


def _working_bytes(op: Operation) -> int:
    reduced = set(op.reduced) if op.opfunc.kind.reduces else set()
    dims = [operand.varies | reduced for operand in op.inputs] + [op.output.varies]
    return _BYTES_PER_ELEMENT * sum(prod(op.work.sizes[dim] for dim in own) for own in dims)


def _compute(op: Operation, stored: list[Array]) -> Array:
    with np.errstate(all="ignore"):
        inputs = [
            _masked(op, operand.format.decode(_unpacked(operand, values)))
            for operand, values in zip(op.inputs, stored, strict=True)
        ]
        result = op.output.format.encode(op.opfunc.meaning(op.space, *inputs, *op.constants))
    if (axis := op.output.packed_axis) is None:
        return result
    shape = (*result.shape[:axis], op.space.shape[axis], *result.shape[axis + 1 :])
    return join_bytes(np.broadcast_to(result, shape), axis)


def _unpacked(operand: Operand, stored: Array) -> Array:
    return stored if operand.packed_axis is None else split_bytes(stored, operand.packed_axis)


def _masked(op: Operation, values: Array) -> Array:
    for axis, (dim, size) in enumerate(op.work.sizes.items()):
        if dim in op.masks and op.mask_value is not None:
            hidden = np.zeros(size, bool)
            for span in op.masks[dim]:
                hidden[span.start : span.stop] = True
            shape = op.space.shape[2 * axis : 2 * axis + 2] + (1,) * (values.ndim - 2 * axis - 2)
            values = np.where(hidden.reshape(shape), op.mask_value, values)
    return values


def _fill_stick(op: Operation, values: Array) -> Array:
    """Fit a result to the output, where the spare lanes of a reduced stick are undefined."""
    # A dim that is split but not really reduced leaves each core of a group with the same result.
    last = [
        slice(-1, None) if n in op.space.reduced[::2] else slice(None) for n in range(values.ndim)
    ]
    values = values[tuple(last)]
    output = op.output
    if output.stick in output.varies:
        return values
    sticks = np.full((*values.shape[:-1], output.format.lanes), output.format.poison)
    sticks[..., : values.shape[-1]] = values
    return sticks
