"""The changes that a call makes to the user's objects: all of them happen, or none."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import ParamSpec

P = ParamSpec("P")


class Changes:
    """A call adds its changes here while it can still fail, and applies them as its last act.

    An interrupt can fall anywhere, even inside a change, which is then made again from its start.
    So each must be safe to repeat: `x.fill_(3)` is, but `x += 1` is not.
    """

    def __init__(self) -> None:
        self._pending: deque[Callable[[], object]] = deque()

    def add(self, change: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> None:
        self._pending.append(partial(change, *args, **kwargs))

    def apply(self, interrupts: int = 16) -> None:
        """Makes every change before it passes on an interrupt, unless too many of those come."""
        try:
            while self._pending:
                self._pending[0]()
                self._pending.popleft()
        except BaseException:  # a signal's handler may raise anything
            if interrupts:
                self.apply(interrupts - 1)
            raise
