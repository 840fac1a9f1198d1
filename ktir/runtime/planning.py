"""From a module at any stage to its planned stages, with the caller's settings."""

from collections.abc import Sequence
from typing import NamedTuple

from torch_mlir import ir

from ktir.dialect.interface import host_work_of
from ktir.dialect.module import options_of
from ktir.errors import HostOpWarning, TooLargeError, UnsupportedError, warn
from ktir.machine.options import MAX_CARDS
from ktir.passes.framework.base import Pass
from ktir.runtime.cache import cached_in
from ktir.runtime.compilation import Stages
from ktir.runtime.settings import Settings
from ktir.support.activity import announce
from ktir.support.memo import make_room


class Planner(NamedTuple):
    """All that decides how an entry point's graphs are planned."""

    settings: Settings
    passes: Sequence[Pass] = ()

    def plan(self, module: ir.Operation, precision: str | None = None) -> Stages:
        """`precision` is that of float32 products, if the module comes from a call."""
        make_room()
        return plan(module, self.settings.with_precision(precision), self.passes)


def plan(module: ir.Operation, settings: Settings, passes: Sequence[Pass] = ()) -> Stages:
    """Runs the passes up to the stage at which every decision has been made."""
    announce("compilations")
    settings.apply(module)
    cached = cached_in(settings.cache, module, passes) if settings.cache else None
    stages = Stages.starting_at(module, passes, cached)
    try:
        planned = stages[stages.planned]
    except TooLargeError as error:
        raise TooLargeError(f"{error}; {_advice(error.cards)}", error.cards) from None
    for work in host_work_of(planned):
        if work.kind == "host":
            message = f"{work.op} at {work.source} cannot run on the device: {work.reason}"
            if options_of(module).strict:
                raise UnsupportedError(message)
            warn(f"{message}; it runs on the host", HostOpWarning)
    return stages


def _advice(cards: int) -> str:
    if 0 < cards <= MAX_CARDS:
        return f"it needs at least {cards} cards"
    return (
        f"no number of cards up to {MAX_CARDS} would hold it, so quantise it or use smaller sizes"
    )
