"""Every error that ktir raises on purpose."""

import sys
import warnings
from itertools import takewhile
from traceback import walk_stack


class Error(Exception):
    """The input cannot be compiled, loaded or run; the message says why."""


class UnsupportedError(Error):
    """The model uses something that has no lowering to the device."""


class TooLargeError(UnsupportedError):
    """A program does not fit. `cards` would hold it, if its weights and state divided evenly."""

    def __init__(self, message: str, cards: int = 0) -> None:
        super().__init__(message)
        self.cards = cards


class CheckError(Error):
    """A checked run found a fault in a program."""


class HostOpWarning(UserWarning):
    """An op cannot run on the device, so the program breaks off and runs it on the host."""


class RangeWarning(UserWarning):
    """A checked run met a value that the device's 16-bit format is too narrow for."""


class BackEndWarning(UserWarning):
    """A plan breaks a rule of IBM's back end. It runs in the simulator, but not on a card."""


class CacheWarning(UserWarning):
    """A plan could not be written to `cache_dir`, so the next process will make it again."""


class NothingRanWarning(UserWarning):
    """No program ran on the device inside `ktir.profile()`."""


class RecompileWarning(UserWarning):
    """A program has been compiled for many sets of shapes, one at a time."""


def warn(message: str, category: type[Warning]) -> None:
    """Warn from the first line outside ktir and the wrappers that hide it from Dynamo."""
    names = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(sys._getframe()))
    inside = takewhile(lambda name: name.startswith(("ktir.", "torch._dynamo.eval_frame")), names)
    warnings.warn(message, category, 1 + len(list(inside)))
