"""The runtime's rules for what a manifest uploads, allocates and adds up among cards."""

from collections.abc import Iterator

import numpy as np

from ktir.machine.backend_rules import Rule
from ktir.superdsc.interpreter.fields import Field
from ktir.superdsc.interpreter.formats import FP16
from ktir.superdsc.interpreter.manifest import CopyIn, Exchange, Manifest

_REGION_BYTES = 16 * 2**30
_TENSOR_REGIONS = 6


def _uploads(export: Manifest) -> Iterator[str]:
    for step in export.steps:
        if isinstance(step, CopyIn) and step.transfer.format is FP16 and not step.saturate:
            name, stored = step.value, export.stored[0].get(step.value.value)
            if stored and np.isinf(stored.read(export.type_of(name))).any():
                yield name.breach(Rule.FINITE_UPLOAD, f"{name.value!r} holds an infinity")


def _exchanges(export: Manifest) -> list[Exchange]:
    return [step for step in export.steps if isinstance(step, Exchange)]


def _buffers(export: Manifest) -> Iterator[tuple[Field, Field]]:
    """The address and the size of each. A launch states no sizes before version 4."""
    sides = (side for each in _exchanges(export) for side in (each.source, each.result))
    for transfer in (*export.transfers, *sides):
        yield transfer.step["address"], transfer.step["size"]
    for launch in export.root["launches"].elements():
        addresses = launch["arguments"].elements()
        sizes = launch.get("sizes", [1] * len(addresses)).elements(len(addresses))
        yield from zip(addresses, sizes, strict=True)


def _memory(export: Manifest) -> Iterator[str]:
    for address, size in _buffers(export):
        if size.integer() > _REGION_BYTES:
            yield size.breach(Rule.BUFFER_SIZE, f"is {size.value}")
        if address.integer() + size.integer() > _TENSOR_REGIONS * _REGION_BYTES:
            yield address.breach(Rule.MEMORY_SIZE, f"is {address.value}")


def _sums(export: Manifest) -> Iterator[str]:
    for exchange in _exchanges(export):
        if exchange.sums and (format := exchange.source.format) is not FP16:
            yield exchange.source.step.breach(Rule.ALL_REDUCE_FORMAT, f"is {format.name}")


CHECKS = (_uploads, _memory, _sums)
