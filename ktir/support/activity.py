"""What every layer tells `ktir.profile()`, if one is open."""

from collections.abc import Callable
from typing import Any

LISTENERS: list[Callable[[str, Any], None]] = []
"""They hear every thread, since a streamer runs `generate` in one of its own."""


def announce(kind: str, value: Any = 1) -> None:
    for listener in tuple(LISTENERS):
        listener(kind, value)
