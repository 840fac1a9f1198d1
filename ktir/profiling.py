"""`ktir.profile()`: what ran on the simulated card, by any route."""

import json
import threading
from collections import Counter
from functools import cache
from typing import Any

from ktir.errors import NothingRanWarning, warn
from ktir.program import Program
from ktir.runtime.variant import Variant
from ktir.support.activity import LISTENERS
from ktir.support.files import StrPath, atomic_file

_TIMES = ("time_us", "gap_us", "collective_us")
_COUNTS = ("compilations", "uploaded_bytes", "downloaded_bytes")
_TRACKS = ("calls", "device ops")


class Profile:
    """A context manager. Its times are modelled."""

    def __init__(self) -> None:
        self._calls: list[tuple[Program, Variant]] = []
        self._are_on_card: list[bool] = []
        """For each call, whether its arguments and results are tensors of the torch device."""
        self._counts, self._lock = Counter[str](), threading.Lock()
        self._figures = cache(lambda variant: variant.report().totals())

    def __enter__(self) -> "Profile":
        LISTENERS.append(self._hear)
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        LISTENERS.remove(self._hear)
        if kind is None and not any(each.launches for _, each in self._calls):
            advice = "under torch.compile, Dynamo may have captured no graph"
            warn(f"nothing ran on the device inside ktir.profile(); {advice}", NothingRanWarning)

    @property
    def programs(self) -> list[Program]:
        """Each distinct one that ran, in the order of their first calls."""
        return list(dict.fromkeys(program for program, _ in self._calls))

    def to_dict(self) -> dict[str, float]:
        """Totals over the calls."""
        figures = [self._figures(variant) for _, variant in self._calls]
        times = {name: sum(each[name] for each in figures) for name in _TIMES}
        # A host op makes its copies wherever the arguments are.
        pairs = zip(figures, self._are_on_card, strict=True)
        copies = (each["copy_us"] for each, on_card in pairs if each["host_ops"] or not on_card)
        times["copy_us"] = sum(copies) + self._counts["copy_us"]
        return times | {"calls": len(figures)} | {name: self._counts[name] for name in _COUNTS}

    def write_trace(self, path: StrPath) -> None:
        """Write JSON for Perfetto, with the calls end to end in modelled time."""
        events: list[dict[str, object]] = [
            {"ph": "M", "name": "thread_name", "pid": 0, "tid": n, "args": {"name": name}}
            for n, name in enumerate(_TRACKS)
        ]
        numbers, now = {program: n for n, program in enumerate(self.programs)}, 0.0
        explained = cache(lambda variant: variant.report().to_dict())
        for program, variant in self._calls:
            figures = explained(variant)
            events.append(_slice(f"program {numbers[program]}", 0, now, figures))
            for op in figures["ops"]:
                events.append(_slice(op["opfunc"], 1, now, op, "module", "source", "sizes", "why"))
                now += op["time_us"]
        with atomic_file(path) as file:
            file.write_text(json.dumps({"traceEvents": events, "times": "modelled"}), "utf-8")

    def __repr__(self) -> str:
        return (
            "{calls} calls, {time_us:,.1f} us modelled, {compilations} compilations, "
            "{uploaded_bytes:,} bytes to the card and {downloaded_bytes:,} from it"
        ).format(**self.to_dict())

    def _hear(self, kind: str, value: Any) -> None:
        with self._lock:
            if kind in ("call", "call_on_card"):
                self._calls.append(value)
                self._are_on_card.append(kind == "call_on_card")
            else:
                self._counts[kind] += value


def _slice(
    name: str, track: int, start: float, figures: dict[str, object], *shown: str
) -> dict[str, object]:
    place = {"ph": "X", "pid": 0, "tid": track, "ts": start, "dur": figures["time_us"]}
    return {"name": name, **place, "args": {key: figures[key] for key in shown}}


def profile() -> Profile:
    """Record whatever runs inside `with ktir.profile() as profile:`, in any thread."""
    return Profile()
