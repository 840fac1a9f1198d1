"""What a plan asks of the card besides its ops: room in LPDDR5, copies and collectives."""

from collections.abc import Collection, Sequence
from math import prod
from typing import NamedTuple

from torch_mlir import ir

from ktir.dialect.bindings import body, users
from ktir.dialect.derivations import derivations_of
from ktir.dialect.host_program import CopyBack, CopyIn, CopyOut, HostStep, host_program
from ktir.dialect.interface import arguments_of
from ktir.dialect.module import options_of
from ktir.dialect.schedule import Exchange, LayerCall, Schedule, read_schedule
from ktir.layout import Layout
from ktir.report import regions
from ktir.report.minimum import copied_out
from ktir.target import Target


class CardUse(NamedTuple):
    memory_bytes: int
    weight_bytes: int
    state_bytes: int
    copies: int
    """The number of copies in each call. What is resident is uploaded once, and is not counted."""
    copy_bytes: int
    copy_us: float
    collectives: int
    collective_us: float


def card_use(
    module: ir.Operation, schedule: Schedule, target: Target, keeps_state: bool = False
) -> CardUse:
    """Adds up a plan's memory, copies and collectives.

    With `keeps_state`, the runtime leaves state on the card wherever it can, and so copies less.
    """
    steps = list(host_program(schedule))
    arguments = zip(body(schedule.function).arguments, arguments_of(module), strict=True)
    state = {value for value, argument in arguments if argument.kind == "buffer"}
    state.update(step.copy.host for step in steps if isinstance(step, CopyBack))
    staying = _staying(steps) if keeps_state else set()
    weight_bytes, state_bytes, sizes = 0, 0, []
    for step in steps:
        if isinstance(step, CopyIn | CopyOut | CopyBack):
            op, host, buffer = step.copy
            elements = prod(buffer.layout.shape)
            if isinstance(step, CopyIn):
                state_bytes += buffer.size * (host in state)
                weight_bytes += buffer.size * (buffer.resident and host not in state)
            else:
                elements = regions.count([copied_out(op)])
            if not (buffer.resident if isinstance(step, CopyIn) else op in staying):
                sizes.append(elements * buffer.layout.format.bits // 8)
    copy_ns = len(sizes) * target.pcie_latency_ns + sum(sizes) / target.pcie_bytes_per_ns
    cards = options_of(module).cards
    steps += [x for step in steps if isinstance(step, LayerCall) for x in step.layer.steps]
    links = [collective_us(step, cards, target) for step in steps if isinstance(step, Exchange)]
    copies = len(sizes), sum(sizes), copy_ns / 1000
    return CardUse(schedule.end, weight_bytes, state_bytes, *copies, len(links), sum(links))


def _staying(steps: Sequence[HostStep]) -> set[ir.Operation]:
    """Gives the write-backs of state that has no other use than one upload, which is resident."""
    uploads = {x.copy.op for x in steps if isinstance(x, CopyIn) and x.copy.buffer.resident}
    found = set()
    for op, host, _ in (step.copy for step in steps if isinstance(step, CopyBack)):
        others = set(users(host)) - {op}
        if len(others) <= 1 and others <= uploads:
            found.add(op)
    return found


class ResidentKey(NamedTuple):
    """What a resident buffer holds. It is equal in any plan that could share the buffer."""

    recipe: str
    layout: Layout
    names: tuple[str, ...]
    """The arguments that the value is computed from."""


def resident_buffers(module: ir.Operation, kinds: Collection[str]) -> dict[ResidentKey, int]:
    """Gives the bytes of each resident buffer that depends only on arguments of these kinds."""
    derivations, arguments, sizes = derivations_of(module), arguments_of(module), {}
    for step in host_program(read_schedule(module)):
        if isinstance(step, CopyIn) and step.copy.buffer.resident and step.copy.host in derivations:
            (recipe, positions), buffer = derivations[step.copy.host], step.copy.buffer
            if all(arguments[n].kind in kinds for n in positions):
                names = tuple(arguments[n].name for n in positions)
                sizes[ResidentKey(recipe, buffer.layout, names)] = buffer.size
    return sizes


def collective_us(step: Exchange, cards: int, target: Target) -> float:
    """Round a ring, each card sends every other's part of a gather, and of a sum twice."""
    own = step.elements * step.source.layout.format.bits / 8
    sent = own * (cards - 1) * (2 / cards if step.collective == "all_reduce" else 1)
    return (target.link_latency_ns + sent / target.link_bytes_per_ns) / 1000
