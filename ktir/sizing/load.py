"""The figures for a deployment under load, and the fewest replicas that meet the limits."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property
from itertools import pairwise
from math import floor

import numpy as np

from ktir.sizing.load_result import meets
from ktir.sizing.result import Limits, Row
from ktir.sizing.servers import Replica
from ktir.sizing.traffic import Arrival, Poisson, Traffic, backlog
from ktir.target import WATTS, Target

PERCENTILES = 50, 90, 99
MOST_REPLICAS = 4096
FIGURES = (
    *(f"{name}_token_p{n}_ms" for name in ("first", "next") for n in PERCENTILES),
    *("max_rate", "tokens_per_s", "joules_per_token", "busy_ms"),
    *("memory_bytes", "weight_bytes", "state_bytes"),
)


class Deployment:
    """Any number of replicas of one server, and their traffic."""

    def __init__(self, replica: Replica, traffic: Traffic, cards: int, batch: int) -> None:
        self._replica, self._traffic, self._cards, self._batch = replica, traffic, cards, batch

    def figures(self, rate: float | None, limits: Limits, target: Target) -> Row:
        """They are those of one replica, unless more would meet limits that one does not."""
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
    """Each is a time that some request had, so that a few requests hide no slow one."""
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
