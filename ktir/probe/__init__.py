"""`ktir probe`: finds which of our readings of the back end hold on a runtime, and times it."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from ktir.probe.bench import REFUSALS, Bench
from ktir.probe.readings import PROBES
from ktir.probe.timings import time_kernels, write_timings
from ktir.runtime.compilation import log
from ktir.superdsc.driver.runtime import connect
from ktir.support.files import StrPath
from ktir.target import Target


class Verdict(NamedTuple):
    name: str
    reading: str
    holds: bool
    why: str | None
    """What was found instead, or why the bundle was refused."""


class Probed(NamedTuple):
    readings: list[Verdict]
    timed: int
    untimed: list[str]
    """Why each kernel that has no time has none."""
    times: str
    """Whether they are "measured" or "modelled"."""


def probe(runtime: str, timings: StrPath | None = None, target: Target | None = None) -> Probed:
    """Runs every probe. Given a path, it also times kernels and writes their times there.

    The interpreter has no clock, so its times are those that the cost model gives for `target`.
    """
    (card,) = connect(runtime, 1).runtimes.values()
    model = (target or Target()) if runtime == "interpreter" else None
    times = "modelled" if model else "measured"
    with TemporaryDirectory(prefix="ktir-") as folder:
        bench = Bench(card, Path(folder), model)
        readings = [_verdict(name, bench) for name in PROBES]
        log.info("Timing kernels")
        results = [] if timings is None else list(time_kernels(bench))
    rows = [row for row, fault in results if fault is None]
    if timings is not None:
        write_timings(timings, rows, f"{times}, {runtime}")
    untimed = [f"{row['op']}: {fault}" for row, fault in results if fault is not None]
    return Probed(readings, len(rows), untimed, times)


def _verdict(name: str, bench: Bench) -> Verdict:
    log.info("Probing %s", name)
    reading, run = PROBES[name]
    try:
        finding = run(bench)
    except REFUSALS as error:
        return Verdict(name, reading, False, f"refused: {error}")
    found, expected = (np.asarray(each, float).ravel() for each in finding[:2])
    if not (wrong := np.flatnonzero(~np.isclose(found, expected, finding.tolerance, 0))).size:
        return Verdict(name, reading, True, None)
    first = f"the first is {found[wrong[0]]:g}, not {expected[wrong[0]]:g}"
    return Verdict(name, reading, False, f"{wrong.size} of {found.size} values differ; {first}")
