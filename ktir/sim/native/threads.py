"""Sharing calls of compiled code between the CPU's cores."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial

from ktir.sim.native.jit import Routine

THREADS = min(os.cpu_count() or 1, 16)


def shared(kernel: Routine, parts: Sequence[bytes]) -> Routine:
    """A function that calls `kernel(part, *arguments)` for each part."""
    return partial(kernel, parts[0]) if len(parts) == 1 else partial(_share, kernel, parts)


def _share(kernel: Routine, parts: Sequence[bytes], *arguments: int | bytes) -> None:
    """Shares out parts. The caller works too, and waits for no thread that has yet to start."""
    pending, helpers = iter(parts), []

    def work() -> None:
        for part in pending:
            kernel(part, *arguments)

    with suppress(RuntimeError):  # Python is exiting, and starts no more threads
        for _ in range(min(len(parts), THREADS) - 1):
            helpers.append(_pool(os.getpid()).submit(work))
    try:
        work()
    finally:
        for helper in helpers:
            if not helper.cancel():
                helper.result()


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """A forked process needs one of its own."""
    return ThreadPoolExecutor(THREADS - 1, "ktir")
