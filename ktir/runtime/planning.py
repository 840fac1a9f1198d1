"""From a module at any stage to its planned stages, with the caller's settings."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from torch_mlir import ir

from ktir.dialect.interface import host_work_of
from ktir.dialect.module import options_of, stage_of
from ktir.errors import Error, HostOpWarning, TooLargeError, UnsupportedError, warn
from ktir.machine.options import MAX_CARDS
from ktir.passes.aten.shard import workable_cards
from ktir.passes.framework.base import Pass
from ktir.runtime.cache import cached_in
from ktir.runtime.compilation import Stages
from ktir.runtime.settings import Settings, settings_for
from ktir.support.activity import announce
from ktir.support.memo import make_room


class Planner(NamedTuple):
    """All that decides how an entry point's graphs are planned."""

    settings: Settings
    passes: Sequence[Pass] = ()
    model: object = None
    """It serves only to say how many cards would hold one that is too large."""

    def plan(self, module: ir.Operation, precision: str | None = None) -> Stages:
        """`precision` is that of float32 products, if the module comes from a call."""
        make_room()
        return plan(module, self.settings.with_precision(precision), self.passes, self.model)


def plan(
    module: ir.Operation, settings: Settings, passes: Sequence[Pass] = (), model: object = None
) -> Stages:
    """Runs the passes up to the stage at which every decision has been made."""
    announce("compilations")
    settings.apply(module)
    cached = cached_in(settings.cache, module, passes) if settings.cache else None
    stages = Stages.starting_at(module, passes, cached)
    try:
        planned = stages[stages.planned]
    except TooLargeError as error:
        raise TooLargeError(
            f"{error}; {_advice(module, model, error.cards)}", error.cards
        ) from None
    for work in host_work_of(planned):
        if work.kind == "host":
            message = f"{work.op} at {work.source} cannot run on the device: {work.reason}"
            if options_of(module).strict:
                raise UnsupportedError(message)
            warn(f"{message}; it runs on the host", HostOpWarning)
    return stages


def _advice(module: ir.Operation, model: object, least: int) -> str:
    counts, tp_plan = range(1, MAX_CARDS + 1), options_of(module).tp_plan
    with suppress(Error):
        tp_plan = tp_plan or settings_for(model, cards=2).options.get("tp_plan", ())
    workable = (
        workable_cards(module, tp_plan) if tp_plan and stage_of(module) == "torch" else counts
    )
    if least and (enough := [cards for cards in workable if cards >= least]):
        return f"{enough[0]} cards would hold it" + ("" if tp_plan else ", given a tp_plan")
    return (
        f"no number of cards up to {MAX_CARDS} would hold it, so quantise it or use smaller sizes"
    )
