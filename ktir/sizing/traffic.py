"""The requests that a deployment gets: Poisson arrivals, or those of a trace."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

import numpy as np

from ktir.layout import round_up

_MOST_IN_BACKLOG = 1024


class Arrival(NamedTuple):
    time: float
    """The request's time of arrival, in seconds."""
    prompt: int
    output: int


@dataclass(frozen=True)
class Poisson:
    """Requests of one size, which arrive independently of each other."""

    prompt: int
    output: int
    count: int
    seed: int
    rate = None

    @property
    def longest(self) -> int:
        return self.prompt + self.output

    def shares(self, rate: float | None, replicas: int) -> list[list[Arrival]]:
        """Gives the requests of one replica, which stands for all since they are dealt at random.

        Given their number, Poisson arrivals are uniform over their span. So the rate is exact.
        """
        assert rate is not None
        span = self.count * replicas / rate
        times = np.sort(np.random.default_rng(self.seed).uniform(0, span, self.count))
        return [[Arrival(time, self.prompt, self.output) for time in times.tolist()]]

    def sizes(self) -> list[Arrival]:
        return [Arrival(0.0, self.prompt, self.output)]


@dataclass(frozen=True)
class Trace:
    """Recorded requests, in order, of which the first is at time 0."""

    arrivals: Sequence[Arrival]

    @property
    def longest(self) -> int:
        return max(each.prompt + each.output for each in self.arrivals)

    @property
    def rate(self) -> float | None:
        """The mean, or None if all of the requests come at once."""
        span = self.arrivals[-1].time
        return (len(self.arrivals) - 1) / span if span else None

    def shares(self, rate: float | None, replicas: int) -> list[list[Arrival]]:
        """Time is stretched to give the rate, and the replicas take the requests in turn."""
        scale = self.rate / rate if rate and self.rate else 1
        timed = [each._replace(time=each.time * scale) for each in self.arrivals]
        return [timed[n::replicas] for n in range(min(replicas, len(timed)))]

    def sizes(self) -> list[Arrival]:
        return [each._replace(time=0.0) for each in self.arrivals]


Traffic = Poisson | Trace


def backlog(traffic: Traffic, batch: int) -> list[Arrival]:
    """Gives enough of the traffic's requests, all at once, to keep a server full for a while.

    The answers of the first batch are cut to different lengths. Otherwise all sequences would begin
    and end together, which wastes less than real arrivals do.
    """
    sizes = traffic.sizes()
    count = round_up(max(min(len(sizes), _MOST_IN_BACKLOG), 5 * batch), batch) + 1
    stride = max(len(sizes) / count, 1)
    chosen = [sizes[int(n * stride) % len(sizes)] for n in range(count)]
    first = (x._replace(output=ceil(x.output * n / batch)) for n, x in enumerate(chosen[:batch], 1))
    return [*first, *chosen]
