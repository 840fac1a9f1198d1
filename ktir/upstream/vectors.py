"""Test vectors: what each function's buffers hold before and after it runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
from torch_mlir import ir

from ktir.dialect.bindings import attribute_of, body, functions, to_attribute
from ktir.dialect.module import store_settings, target_of
from ktir.dialect.ops import BufferOp
from ktir.errors import Error
from ktir.machine.formats import F16, Array
from ktir.sim import Simulator
from ktir.sim.elements import FP8
from ktir.sim.kernel import load_kernel
from ktir.sim.memory import Allocation
from ktir.sim.pointers import Pointer
from ktir.sim.run import LaunchHook
from ktir.support.host import HostTensor
from ktir.target import STICK_BYTES
from ktir.upstream.builders import ops_named, transfers
from ktir.upstream.function import Parameter


class Runner(Protocol):
    def run(self, arguments: Sequence[HostTensor], *, before_launch: LaunchHook) -> object: ...


SimulatorOf = Callable[[ir.Operation], Runner]
"""Gives a `Simulator` of a module, or what runs it in the same way on several cards."""

UNWRITTEN = -77
"""Fills a buffer that a function only writes, so that an element that it misses shows."""


class Snapshot(NamedTuple):
    before: Array
    is_written: bool


def snapshots(
    module: ir.Operation,
    launched: Mapping[str, Sequence[Parameter]],
    arguments: Sequence[HostTensor],
    simulator_of: SimulatorOf | None,
) -> dict[str, dict[str, Snapshot]]:
    """Run the program, and keep each function's buffers as its first launch finds them."""
    known = functions(module)
    taken: dict[str, dict[str, Snapshot]] = {}

    def take(name: str, pointers: Sequence[Pointer[Allocation]]) -> None:
        if name in taken:
            return
        (cores,), taken[name] = attribute_of(known[name], "grid"), {}
        own = body(known[name]).arguments
        for parameter, pointer, argument in zip(launched[name], pointers, own, strict=True):
            array, (reads, writes) = contents(pointer, cores), transfers(argument)
            if not reads and not array.any():  # a destination keeps what it holds
                array[...] = np.asarray(UNWRITTEN).astype(array.dtype)
            taken[name][parameter.name] = Snapshot(array, bool(writes))

    simulator_of = simulator_of or partial(Simulator, host_call=_no_host_call)
    simulator_of(without_reuse(module)).run(arguments, before_launch=take)
    return taken


def vectors(text: str, buffers: Mapping[str, Snapshot]) -> dict[str, Array]:
    """Every argument of an exported function, and afterwards those that it writes."""
    kernel = load_kernel(text)
    before = {name: buffers[name].before for name in kernel.arguments}
    after = kernel.run(**before)
    inputs = {f"in_{name}": array for name, array in before.items()}
    return inputs | {f"out_{name}": after[name] for name in before if buffers[name].is_written}


def without_reuse(module: ir.Operation) -> ir.Operation:
    """A copy in which no buffers share bytes, so that padding holds zeros, not stale data."""
    copy = module.clone(False).operation
    used = {"ddr": STICK_BYTES, "lx": STICK_BYTES}
    for buffer in ops_named(copy, BufferOp.OPERATION_NAME):
        space = attribute_of(buffer, "space")
        buffer.attributes["address"] = to_attribute(used[space])
        used[space] += -(-attribute_of(buffer, "size") // STICK_BYTES) * STICK_BYTES
    store_settings(copy, replace(target_of(copy), ddr_bytes=used["ddr"], lx_bytes=used["lx"]))
    return copy


def contents(pointer: Pointer[Allocation], cores: int) -> Array:
    """A copy in the export's element type, with a row for each core if the buffer is in LX."""
    buffer, memory, element = pointer.base, pointer.base.memory, pointer.base.element
    assert element is not None
    rows = memory.origin.bytes.reshape(memory.cores, -1)[:cores]
    stored = rows[:, buffer.address : buffer.address + buffer.size].copy().view(element.storage)
    values = element.decode(stored if memory.pitch else stored[0, pointer.offset :])
    if element is FP8:
        return element.encode(values).view(np.uint8)
    if not element.is_narrow:
        return values
    largest = np.finfo(F16.storage).max
    return F16.encode(np.where(np.isinf(values), values, np.clip(values, -largest, largest)))


def _no_host_call(name: str, arguments: Sequence[Array]) -> Sequence[Array]:
    raise Error(f"test vectors need a way to run the host function @{name}")
