"""Keeping Python's cycle collector out of work that makes many objects and frees few."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def paused_collector() -> Iterator[None]:
    """A full collection walks all of PyTorch's objects too, and would find next to nothing."""
    if not gc.isenabled():  # Whoever paused it, perhaps another thread, will resume it.
        yield
        return
    try:
        gc.disable()  # within the `try`, since an interrupt may fall as the call returns
        yield
    finally:
        gc.enable()
