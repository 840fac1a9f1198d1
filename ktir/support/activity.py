"""What every layer tells `ktir.profile()`, if one is open."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

LISTENERS: list[Callable[[str, Any], None]] = []
"""Listeners hear every thread, since a streamer runs `generate` in one of its own."""
_IS_HEARD = ContextVar("is_heard", default=True)
_IS_ON_CARD = ContextVar("is_on_card", default=False)
_ON_CARD = {"call": "call_on_card", "uploaded_bytes": None, "downloaded_bytes": None}


def announce(kind: str, value: object = 1) -> None:
    if not LISTENERS or not _IS_HEARD.get():
        return
    if heard := _ON_CARD.get(kind, kind) if _IS_ON_CARD.get() else kind:
        for listener in tuple(LISTENERS):
            listener(heard, value)


@contextmanager
def on_card() -> Iterator[None]:
    """Marks calls whose arguments and results are the card's own, so that none crosses PCIe."""
    token = _IS_ON_CARD.set(True)
    try:
        yield
    finally:
        _IS_ON_CARD.reset(token)


def is_on_card() -> bool:
    return _IS_ON_CARD.get()


@contextmanager
def unannounced() -> Iterator[None]:
    """Marks work that the simulator does for its own ends, and that a card would not do."""
    token = _IS_HEARD.set(False)
    try:
        yield
    finally:
        _IS_HEARD.reset(token)
