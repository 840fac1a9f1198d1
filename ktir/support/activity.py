"""What every layer tells `ktir.profile()`, if one is open."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

LISTENERS: list[Callable[[str, Any], None]] = []
"""Listeners hear every thread, since a streamer runs `generate` in one of its own."""
_IS_HEARD = ContextVar("is_heard", default=True)


def announce(kind: str, value: object = 1) -> None:
    for listener in tuple(LISTENERS) if _IS_HEARD.get() else ():
        listener(kind, value)


@contextmanager
def unannounced() -> Iterator[None]:
    """Marks work that the simulator does for its own ends, and that a card would not do."""
    token = _IS_HEARD.set(False)
    try:
        yield
    finally:
        _IS_HEARD.reset(token)
