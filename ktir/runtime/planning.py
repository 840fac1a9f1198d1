"""From a module at any stage to its planned stages, with the caller's settings."""

from collections.abc import Sequence

from torch_mlir import ir

from ktir.dialect.interface import host_work_of
from ktir.dialect.module import options_of
from ktir.errors import HostOpWarning, UnsupportedError, warn
from ktir.passes.framework.base import Pass
from ktir.runtime.cache import cached_in
from ktir.runtime.compilation import Stages
from ktir.runtime.settings import Settings
from ktir.support.activity import announce


def plan(module: ir.Operation, settings: Settings, passes: Sequence[Pass]) -> Stages:
    announce("compilations")
    settings.apply(module)
    cached = cached_in(settings.cache, module, passes) if settings.cache else None
    stages = Stages.starting_at(module, passes, cached)
    for work in host_work_of(stages[stages.planned]):
        if work.kind == "host":
            message = f"{work.op} at {work.source} cannot run on the device: {work.reason}"
            if options_of(module).strict:
                raise UnsupportedError(message)
            warn(f"{message}; it runs on the host", HostOpWarning)
    return stages
