"""The figures for a deployment under load, and the fewest replicas that meet the limits."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import pairwise
from math import floor
from os import PathLike

import numpy as np

from ktir.errors import Error
from ktir.integrations.vllm import MAX_SEQUENCES
from ktir.sizing.costs import Costs
from ktir.sizing.load_result import LoadSizing, meets
from ktir.sizing.members import language_model
from ktir.sizing.result import Limits, Row
from ktir.sizing.servers import Replica, Servers
from ktir.sizing.sweep import Sweep, listed, rows_for
from ktir.sizing.trace_file import read_trace
from ktir.sizing.traffic import Arrival, Poisson, Trace, Traffic, backlog
from ktir.target import WATTS, Target

PERCENTILES = 50, 90, 99
MOST_REPLICAS = 4096
_MOST_TOKENS = 10**8
_POISSON = {"prompt": 1024, "output": 64, "requests": 200, "seed": 0}
_FIGURES = (
    *(f"{name}_token_p{n}_ms" for name in ("first", "next") for n in PERCENTILES),
    *("max_rate", "tokens_per_s", "joules_per_token", "busy_ms"),
    *("memory_bytes", "weight_bytes", "state_bytes"),
)


def size_under_load(
    sweep: Sweep, rate: object, trace: object, poisson: Mapping[str, int]
) -> LoadSizing:
    """Sizes servers for the requests in `trace`, or else for those that `poisson` describes."""
    traffic = _poisson(poisson) if trace is None else _trace(trace)
    axes = {"rate": _rates(rate, traffic)} | sweep.axes(MAX_SEQUENCES, traffic.longest)
    if sweep.context and traffic.longest > min(sweep.context):
        raise Error(f"the context must hold the longest request, of {traffic.longest:,} tokens")
    members, target = sweep.members(), sweep.target
    servers = Servers(language_model(members), target)
    if sweep.dtype is None and servers.default_dtype != members[0].dtype:
        members = replace(sweep, dtype=servers.default_dtype).members()
        servers = Servers(language_model(members), target)
    workloads = language_model(members)

    @cache
    def costs(cards: int, quantize: str) -> Costs:
        return Costs(workloads.skeleton, cards, quantize, sweep.tp_plan, target)

    @cache
    def deployment(cards: int, batch: int, context: int, quantize: str) -> Deployment:
        replica = servers.replica(cards, batch, context, costs(cards, quantize))
        return Deployment(replica, traffic, cards, batch)

    def figures(row: Row) -> Row:
        chosen = deployment(row["cards"], row["batch"], row["context"], row["quantize"])
        return chosen.figures(row["rate"], sweep.limits, target)

    blank = {"replicas": 1, "sustained": False} | dict.fromkeys(_FIGURES)
    rows = rows_for(axes, members, blank, figures)
    return LoadSizing(rows, sweep.limits, tuple(workloads.left_out(sees_images=False)))


def _trace(path: object) -> Trace:
    if not isinstance(path, str | PathLike):
        raise Error(f"trace must be the path of a CSV file, but is {path!r}")
    return read_trace(path)


def _poisson(given: Mapping[str, int]) -> Poisson:
    for name, value in given.items():
        least = 0 if name == "seed" else 1
        if type(value) is not int or value < least:
            raise Error(f"{name} must be a whole number of at least {least}, but is {value!r}")
    traffic = Poisson(*{**_POISSON, **given}.values())
    if (tokens := traffic.count * traffic.longest) > _MOST_TOKENS:
        raise Error(f"the requests have {tokens:,} tokens, but at most {_MOST_TOKENS:,} can be run")
    return traffic


def _rates(values: object, traffic: Traffic) -> list[float | None]:
    if values is None:
        return [traffic.rate]
    rates = listed(values)
    if not rates or not all(isinstance(x, int | float) and 1e-6 <= x <= 1e9 for x in rates):
        raise Error(f"rate must be numbers from 0.000001 to 1,000,000,000, but is {values!r}")
    if isinstance(traffic, Trace) and traffic.rate is None:
        raise Error("the trace's requests all come at once, so it cannot be given a rate")
    return list(dict.fromkeys(map(float, rates)))


class Deployment:
    """Any number of replicas of one server, and their traffic."""

    def __init__(self, replica: Replica, traffic: Traffic, cards: int, batch: int) -> None:
        self._replica, self._traffic, self._cards, self._batch = replica, traffic, cards, batch

    def figures(self, rate: float | None, limits: Limits, target: Target) -> Row:
        """Gives the figures of one replica, unless more would meet limits that one does not."""
        row, replicas = cache(lambda count: self._row(rate, count)), 1
        capacity = self._capacity
        if self._replica.memory()["memory_bytes"] <= target.ddr_bytes:
            if any(x is not None for x in limits.values()) and meets(self._alone, limits):
                least = floor((rate or 0) / capacity) + 1
                replicas = _fewest(least, lambda count: meets(row(count), limits)) or 1
            row(replicas)
        if (memory := self._replica.memory())["memory_bytes"] > target.ddr_bytes:
            return memory | {"reason": "memory"}
        return row(replicas) | memory

    @cached_property
    def _capacity(self) -> float:
        """The requests a second that one replica takes on while it is full and more wait."""
        stamps, _ = self._replica.serve(backlog(self._traffic, self._batch))
        begun = sorted(times[0] for times in stamps)[self._batch :]
        return (len(begun) - 1) / (begun[-1] - begun[0])

    @cached_property
    def _alone(self) -> Row:
        """The times of requests that each have a replica to themselves."""
        stamps = cache(lambda arrival: self._replica.serve([arrival])[0][0])
        sizes = self._traffic.sizes()
        return {"sustained": True} | _percentiles(sizes, [*map(stamps, sizes)])

    def _row(self, rate: float | None, replicas: int) -> Row:
        shares = self._traffic.shares(rate, replicas)
        served = [self._replica.serve(share) for share in shares]
        arrivals = [arrival for share in shares for arrival in share]
        stamps = [times for answers, _ in served for times in answers]
        copies = replicas if isinstance(self._traffic, Poisson) else 1
        seconds = max(times[-1] for times in stamps)
        tokens_per_s = copies * sum(map(len, stamps)) / seconds
        return _percentiles(arrivals, stamps) | {
            "fits": True,
            "replicas": replicas,
            "sustained": rate is None or rate < replicas * self._capacity,
            "max_rate": replicas * self._capacity,
            "tokens_per_s": tokens_per_s,
            "joules_per_token": WATTS * self._cards * replicas / tokens_per_s,
            "busy_ms": 1000 * sum(busy for _, busy in served),
        }


def _percentiles(arrivals: Sequence[Arrival], stamps: Sequence[Sequence[float]]) -> Row:
    waits = [times[0] - arrival.time for arrival, times in zip(arrivals, stamps, strict=True)]
    gaps = [after - before for times in stamps for before, after in pairwise(times)]
    return dict((*_named("first", waits), *_named("next", gaps)))


def _named(name: str, seconds: Sequence[float]) -> Iterable[tuple[str, float]]:
    """Gives the percentiles. None is interpolated, so a short run cannot hide a slow request."""
    for n in PERCENTILES if seconds else ():
        yield f"{name}_token_p{n}_ms", 1000 * float(np.percentile(seconds, n, method="higher"))


def _fewest(least: int, is_enough: Callable[[int], bool]) -> int | None:
    """Doubles a count until it is enough, and then halves the gap to the last that was not."""
    low, high = least - 1, least
    while not is_enough(high):
        if high >= max(MOST_REPLICAS, least):
            return None
        low, high = high, 2 * high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if is_enough(middle) else (middle, high)
    return high
