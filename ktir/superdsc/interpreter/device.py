"""A card's memories, for running anyone's bundle on data that the caller places."""

import operator
from collections.abc import Mapping, Sequence
from itertools import islice
from math import prod
from os import PathLike

import numpy as np
from numpy.typing import ArrayLike

from ktir.errors import Error
from ktir.machine.formats import Array
from ktir.superdsc.interpreter.arguments import as_array
from ktir.superdsc.interpreter.execute import execute
from ktir.superdsc.interpreter.fields import as_path
from ktir.superdsc.interpreter.formats import FORMATS, FP16, Format
from ktir.superdsc.interpreter.library import Library
from ktir.superdsc.interpreter.memory import (
    CORES,
    HBM_BYTES,
    LX_BYTES,
    STICK_BYTES,
    ByteStore,
    Scratchpads,
)
from ktir.support.host import Index


class Device:
    """HBM and 32 scratchpads, in which whatever was never written reads as NaN.

    `write` and `read` describe a tensor's layout as SuperDSC does:

    - `stick` is the axis that runs along the stick, or None for one value in each stick.
    - `order` lists the axes innermost first, as a node's `layoutDimOrder_` does, with the stick
      axis counting whole sticks. The default is Torch-Spyre's: (0, 1) for two axes, (0, 2, 1) for
      three, and so on.
    - `format` is a SuperDSC format name.
    - `core` selects that core's LX instead of HBM.

    `run` refuses a file that breaks a rule of the device. It leaves to `verify` the fields that
    only restate others, and the part of LX that the back end reserves.
    """

    def __init__(self) -> None:
        self.hbm = ByteStore(HBM_BYTES)
        self.lx = Scratchpads()

    def clear_lx(self) -> None:
        self.lx.clear()

    def run(
        self,
        path: str | PathLike[str],
        *arguments: int,
        symbols: Mapping[int, int] | None = None,
        calls: int | None = None,
    ) -> None:
        """Run a bundle on `arguments`, up to `calls` calls, or one JSON file with `symbols`."""
        path, library = as_path(path), Library(strict=False)
        if path.suffix.lower() == ".json":
            bound = {id: _address(value) for id, value in (symbols or {}).items()}
            execute(library.operation(path), bound, self.hbm, self.lx, strict=False)
            return
        for op, values in islice(library.calls(path, [*map(_address, arguments)]), calls):
            execute(op, values, self.hbm, self.lx, strict=False)

    def write(
        self,
        address: int,
        values: ArrayLike,
        *,
        order: Sequence[int] | None = None,
        stick: int | None = -1,
        format: str = FP16.name,
        core: int | None = None,
    ) -> None:
        """Round an array or a torch tensor to `format` and store it. Padding is left as it was."""
        array, element = as_array(values, "values"), _format(format)
        stored = element.encode(array)
        for part, view in self._parts(address, array.shape, order, stick, element, core):
            view[...] = stored[part].reshape(view.shape)

    def read(
        self,
        address: int,
        shape: Sequence[int],
        *,
        order: Sequence[int] | None = None,
        stick: int | None = -1,
        format: str = FP16.name,
        core: int | None = None,
    ) -> Array:
        """A tensor's values, as float32 if `format` is a float."""
        element = _format(format)
        parts = self._parts(address, tuple(shape), order, stick, element, core)
        stored = np.empty(shape, element.storage)
        for part, view in parts:
            stored[part] = view.reshape(stored[part].shape)
        return np.asarray(element.decode(stored))

    def _parts(
        self,
        address: int,
        shape: tuple[int, ...],
        order: Sequence[int] | None,
        stick: int | None,
        format: Format,
        core: int | None,
    ) -> list[tuple[Index, Array]]:
        """Host slices and the device views that match them: whole sticks, then a ragged one."""
        rank, lanes = len(shape), format.lanes
        order = [0, *range(rank - 1, 0, -1)][:rank] if order is None else list(order)
        if sorted(order) != list(range(rank)) or min(shape, default=1) < 1:
            raise Error(f"order {order} must list each axis of a non-empty shape {shape} once")
        if rank and stick is not None and not -rank <= stick < rank:
            raise Error(f"stick must be an axis of shape {shape} or None, but is {stick}")
        along = stick % rank if rank and stick is not None else None
        counts = [-(-size // lanes) if axis == along else size for axis, size in enumerate(shape)]

        address, memory = _address(address), self.hbm
        if address % STICK_BYTES:
            raise Error(f"address {address} is not a multiple of {STICK_BYTES}")
        if core is not None:
            if core not in range(CORES) or address + prod(counts) * STICK_BYTES > LX_BYTES:
                raise Error(f"core {core} has no LX that holds shape {shape} at {address}")
            self.lx.use(address + prod(counts) * STICK_BYTES)
            address, memory = address + core * LX_BYTES, self.lx
        strides = [
            STICK_BYTES * prod(counts[inner] for inner in order[: order.index(axis)])
            for axis in range(rank)
        ]
        user = f"a tensor of shape {shape}"
        sticks = memory.view(
            address, format.storage, [*counts, lanes], [*strides, format.width], user
        )
        if along is None:
            return [(..., sticks[..., 0])]
        sticks, outer = np.moveaxis(sticks, -1, along + 1), (slice(None),) * along
        whole, rest = divmod(shape[along], lanes)
        return [
            ((*outer, slice(whole * lanes)), sticks[*outer, :whole]),
            ((*outer, slice(whole * lanes, None)), sticks[*outer, whole:, :rest]),
        ]


def _format(name: str) -> Format:
    known = [format.name for format in FORMATS.values() if format.shared == 1]
    if name not in known:
        raise Error(f"format must be one of {', '.join(known)}, but is {name!r}")
    return FORMATS[name]


def _address(value: int) -> int:
    if not isinstance(value, int | np.integer) or not 0 <= value < HBM_BYTES:
        raise Error(f"an address must be an integer from 0 to {HBM_BYTES}, but is {value!r}")
    return operator.index(value)
