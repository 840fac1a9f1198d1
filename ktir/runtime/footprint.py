"""What variants ask of a card together, worked out from their plans without running them."""

from collections.abc import Hashable, Iterable
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ktir.dialect.context import mlir_context
from ktir.dialect.schedule import read_schedule
from ktir.report.card import ResidentKey, resident_buffers
from ktir.runtime.compilation import Stages
from ktir.runtime.variant import Variant

_FIGURES = ("time_us", "latency_us", "calls_per_s", "memory_bytes", "weight_bytes", "state_bytes")


class _Use(NamedTuple):
    residents: dict[ResidentKey, int]
    arena: int
    """The bytes that hold nothing from one call to the next."""


_USES = WeakKeyDictionary[Stages, _Use]()


def memory_of(variants: Iterable[Variant], apart: bool = False) -> int:
    """Gives the LPDDR5 that variants take: each resident buffer once, and the largest arena.

    A weight that a variant does not hold is known only by its name. With `apart`, the variants
    are of different programs, in which equal names need not mean equal weights.
    """
    residents, arena = dict[Hashable, int](), 0
    for variant in variants:
        use, identify = _use_of(variant.stages), partial(_identity, variant, apart)
        for (recipe, layout, names), size in use.residents.items():
            residents[recipe, layout, *map(identify, names)] = size
        arena = max(arena, use.arena)
    return sum(residents.values()) + arena


def figures_of(name: str, variant: Variant) -> dict[str, object]:
    """Gives the main figures of one call, for a list of entry points or of programs."""
    report = variant.report().totals()
    return {"name": name} | {figure: report[figure] for figure in _FIGURES}


def _identity(variant: Variant, apart: bool, name: str) -> object:
    if name in variant.weights:
        return variant.weights[name].source()
    return name, variant if apart else None


def _use_of(stages: Stages) -> _Use:
    if stages not in _USES:
        with mlir_context():
            residents = resident_buffers(stages["scratchpad"], kinds=("weight", "buffer"))
            arena = read_schedule(stages["scratchpad"]).end - sum(residents.values())
        _USES[stages] = _Use(residents, arena)
    return _USES[stages]
