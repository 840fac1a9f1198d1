"""Sharing calls of compiled code between the CPU's cores."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache, cached_property, partial

from ktir.sim.native.jit import Kernel, Routine

THREADS = min(os.cpu_count() or 1, 16)


class Job:
    """`run(*arguments)` calls `kernel(part, *arguments)` for each part."""

    def __init__(self, kernel: Kernel, parts: Sequence[bytes]) -> None:
        self._kernel, self._parts = kernel, parts

    @cached_property
    def run(self) -> Routine:
        """The kernel is not compiled until this is first asked for."""
        routine, parts = self._kernel.routine(), self._parts
        return partial(routine, parts[0]) if len(parts) == 1 else partial(_share, routine, parts)


def _share(kernel: Routine, parts: Sequence[bytes], *arguments: int | bytes) -> None:
    """Shares out parts. The caller works too."""
    pending = iter(parts)

    def work() -> None:
        for part in pending:
            kernel(part, *arguments)

    with helped_by(work, min(len(parts), THREADS) - 1):
        work()


@contextmanager
def helped_by(work: Callable[[], None], threads: int) -> Iterator[None]:
    """Offers work to other threads. The block's end waits for just those that have taken it up."""
    helpers = []
    try:
        with suppress(RuntimeError):  # Python is exiting, and starts no more threads
            for _ in range(threads):
                helpers.append(_pool(os.getpid()).submit(work))
        yield
    finally:
        for helper in helpers:
            if not helper.cancel():
                helper.result()


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """A forked process needs one of its own."""
    return ThreadPoolExecutor(THREADS - 1, "ktir")
