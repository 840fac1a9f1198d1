"""Calls of compiled kernels, each in parts for the threads, and many of them as one call."""

import ctypes
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from struct import pack

from ktir.sim.native.jit import Kernel
from ktir.sim.native.threads import crew_kernel, run_jobs
from ktir.sim.steps import Action

_MOST_PARTS = 256
"""Python handles no interrupt during a call of compiled code, so one call does no more parts."""


class Job:
    """A call of `kernel(part, *addresses)` for each of some parts, in any order."""

    def __init__(self, kernel: Kernel, parts: Sequence[bytes]) -> None:
        self.kernel, self.parts = kernel, parts
        self.table = pack(f"{1 + len(parts)}q", len(parts), *map(address_of, parts))
        crew_kernel()  # so that it is compiled in the same batch

    def on(self, *addresses: int) -> "Call":
        """Gives the call for these addresses, which keeps nothing alive at them."""
        return Call(self, pack(f"{len(addresses)}q", *addresses))


class Call:
    """A job with its addresses."""

    __slots__ = ("arguments", "job")

    def __init__(self, job: Job, arguments: bytes) -> None:
        self.job, self.arguments = job, arguments

    def __call__(self) -> None:
        if len(self.job.parts) == 1:
            self.job.kernel.routine(self.job.parts[0], self.arguments)
        else:
            _in_one_call([self])()

    def posting(self) -> bytes:
        """Gives the job in the form that the board takes."""
        self.job.kernel.compile()
        return pack("2q", self.job.kernel.address, address_of(self.arguments)) + self.job.table


def joined(steps: Iterable[Action]) -> Iterator[Action]:
    """Gives steps that do the same, with one step for many consecutive calls of compiled code."""
    for _, run in groupby(steps, type):
        calls, parts = list[Call](), 0
        for step in run:
            if type(step) is not Call:
                yield step
                continue
            calls.append(step)
            if (parts := parts + len(step.job.parts)) >= _MOST_PARTS:
                yield _in_one_call(calls)
                calls, parts = [], 0
        if calls:
            yield _in_one_call(calls)


def _in_one_call(calls: Sequence[Call]) -> Action:
    jobs = [call.posting() for call in calls]
    listed = pack(f"{1 + len(jobs)}q", len(jobs), *map(address_of, jobs))
    is_shared = any(len(call.job.parts) > 1 for call in calls)
    return partial(run_jobs, pack("q", address_of(listed)), is_shared, (listed, jobs, calls))


def address_of(data: bytes) -> int:
    return ctypes.c_size_t.from_buffer(ctypes.c_char_p(data)).value
