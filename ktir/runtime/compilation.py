"""One program at each stage of the pipeline. A stage is made when it is first asked for."""

import logging
import shlex
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain

from torch_mlir import ir

from ktir.dialect.context import mlir_context
from ktir.dialect.module import STAGES, stage_of
from ktir.dialect.syntax import print_pretty
from ktir.errors import Error, UnsupportedError
from ktir.passes.framework.base import Pass
from ktir.passes.framework.pipeline import run_passes
from ktir.passes.framework.registry import BUILT_IN, PipelineStep, name_of, spelling
from ktir.passes.pipelines import passes_to
from ktir.passes.verifiers.sizes import require_room
from ktir.support.collector import paused_collector

log = logging.getLogger("ktir")

Maker = Callable[[], ir.Operation]


class Stages:
    """Each module here is finished, and nothing changes it again."""

    def __init__(self, makers: Mapping[str, Maker]) -> None:
        self._makers = dict(makers)
        self._modules: dict[str, ir.Operation] = {}

    @classmethod
    def starting_at(
        cls,
        module: ir.Operation,
        extra: Sequence[Pass] = (),
        cached: Callable[[str, Maker], Maker] | None = None,
    ) -> "Stages":
        """Each extra pass runs at the end of the first stage that it accepts."""
        names = STAGES[STAGES.index(stage_of(module)) :]
        places = [_place_of(step, names) for step in extra]
        checked: set[ir.Operation] = set()

        def make(stage: str) -> ir.Operation:
            before = names[max(names.index(stage) - 1, 0)]
            own = [step for step, place in zip(extra, places, strict=True) if place == stage]
            source = module if before == stage else stages[before]
            if source not in checked:
                require_room(source)
                checked.add(source)
            log.info("Compiling to stage %s", stage)
            return _transform(source, stage, own) if own or before != stage else source

        makers: dict[str, Maker] = {stage: partial(make, stage) for stage in names}
        if cached:
            makers |= {s: cached(s, makers[s]) for s in names if s != names[0] or s in places}
        stages = cls(makers)
        return stages

    @property
    def names(self) -> list[str]:
        return list(self._makers)

    @property
    def planned(self) -> str:
        """The first stage at which every decision has been made."""
        return "scratchpad" if "scratchpad" in self._makers else "loops"

    def __getitem__(self, stage: str) -> ir.Operation:
        if stage not in STAGES:
            raise Error(f"the stage must be one of {', '.join(STAGES)}, but is {stage!r}")
        if stage not in self._makers:
            raise Error(f"this needs stage {stage}, but the program began at {self.names[0]}")
        with mlir_context():
            if stage not in self._modules:
                self._modules[stage] = self._makers[stage]()
            return self._modules[stage]

    def text(self, stage: str, locations: bool = False, pretty: bool = False) -> str:
        with mlir_context():
            if pretty:
                return print_pretty(self[stage], locations)
            return str(self[stage].get_asm(enable_debug_info=locations, assume_verified=True))


def _place_of(step: Pass, names: Sequence[str]) -> str:
    accepted = step.accepts or STAGES[1:]
    place = next((stage for stage in names if stage in accepted), None)
    if place is None or step.produces not in (None, place):
        raise Error(
            f"the pass {name_of(step)} must accept one of {', '.join(names)} and keep the stage"
        )
    return place


@paused_collector()
def _transform(source: ir.Operation, stage: str, extra: Sequence[Pass]) -> ir.Operation:
    module, steps = source.clone(ip=False).operation, list[PipelineStep]()
    try:
        for batch in chain(passes_to(module, stage), [extra]):
            steps += batch
            run_passes(module, batch)
    except UnsupportedError:
        raise
    except (Error, ir.MLIRError) as error:
        raise Error(f"{error}\n{_reproducer(source, steps)}") from error
    return module


def _reproducer(source: ir.Operation, steps: Sequence[PipelineStep]) -> str:
    """Leave the failing passes' input in a file, and say how to run them on it."""
    homes = [
        type(s).__module__ for s in steps if isinstance(s, Pass) and name_of(s) not in BUILT_IN
    ]
    files = dict.fromkeys(
        getattr(sys.modules.get(home), "__file__", None) or home for home in homes
    )
    command = ["ktir-opt", *(f"--load-pass-plugin={file}" for file in files)]
    command.append(f"--pass-pipeline=builtin.module({','.join(map(spelling, steps))})")
    try:
        with tempfile.NamedTemporaryFile(
            "w", encoding="utf-8", prefix="ktir-reproducer-", suffix=".mlir", delete=False
        ) as file:
            file.write(print_pretty(source, locations=True))
    except OSError as error:
        return f"(no reproducer could be written: {error.strerror})"
    return f"To reproduce: {shlex.join([*command, file.name])}"
