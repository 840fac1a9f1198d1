"""Test vectors: what each function's buffers hold before and after it runs."""

from collections.abc import Mapping, Sequence

import numpy as np
from torch_mlir import ir

from ktir.dialect.bindings import attribute_of, functions
from ktir.errors import Error
from ktir.formats import F16, Array
from ktir.host import HostCall, HostTensor
from ktir.sim import Simulator
from ktir.sim.kernel import load_kernel
from ktir.sim.memory import Buffer
from ktir.sim.pointers import Pointer
from ktir.upstream.builders import transfers
from ktir.upstream.function import Parameter

UNWRITTEN = -77
"""Fills a buffer that a function only produces, so that an element that it misses shows."""


def snapshots(
    module: ir.Operation,
    launched: Mapping[str, Sequence[Parameter]],
    arguments: Sequence[HostTensor],
    host_call: HostCall | None,
) -> dict[str, dict[str, Array]]:
    """Run the program, and keep each function's buffers as its first launch finds them."""
    known = functions(module)
    taken: dict[str, dict[str, Array]] = {}

    def take(name: str, pointers: Sequence[Pointer[Buffer]]) -> None:
        if name in taken:
            return
        function, taken[name] = known[name], {}
        (cores,), own = attribute_of(function, "grid"), function.regions[0].blocks[0].arguments
        for parameter, pointer, argument in zip(launched[name], pointers, own, strict=True):
            array = _contents(pointer, parameter, cores)
            if not _is_read_first(argument):
                array[...] = UNWRITTEN
            taken[name][parameter.name] = array

    Simulator(module, host_call or _no_host_call).run(arguments, before_launch=take)
    return taken


def vectors(exported: str, literal: str, buffers: Mapping[str, Array]) -> dict[str, Array]:
    """The outputs come from the function as it was planned, so they test the export too."""
    names, after = load_kernel(exported).arguments, load_kernel(literal).run(**buffers)
    arrays = {f"in_{name}": buffers[name] for name in names}
    written = [name for name in names if after[name].tobytes() != buffers[name].tobytes()]
    return arrays | {f"out_{name}": after[name] for name in written}


def _contents(pointer: Pointer[Buffer], parameter: Parameter, cores: int) -> Array:
    """A copy in the export's element type, with a row for each core if the buffer is in LX."""
    buffer, format = pointer.base, parameter.format
    memory = buffer.memory
    rows = memory.origin.bytes.reshape(memory.cores, -1)[:cores]
    stored = rows[:, buffer.address : buffer.address + buffer.size].copy().view(format.storage)
    values = format.decode(stored if parameter.in_lx else stored[0, pointer.offset :])
    if values.dtype.kind != "f":
        return values
    # A NaN is most likely padding that nothing wrote, and would spoil a comparison.
    values = np.where(np.isnan(values), 0, values)
    if format.bits == 16:
        largest = np.finfo(F16.storage).max
        return F16.encode(np.where(np.isinf(values), values, np.clip(values, -largest, largest)))
    return values


def _is_read_first(pointer: ir.Value) -> bool:
    reads, writes = transfers(pointer)
    return not writes or any(
        not any(write.block == read.block and write.is_before_in_block(read) for write in writes)
        for read in reads
    )


def _no_host_call(name: str, arguments: Sequence[Array]) -> Sequence[Array]:
    raise Error(f"test vectors need a way to run the host function @{name}")
