"""Has a symbolic size pass for the `int` that it is when the model runs.

The tracer records each comparison of a size, but not `isinstance(size, int)`. Left alone, that
would send the trace down a branch which PyTorch never takes.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import torch

_TRACERS = {"torch", "sympy", "ktir", *sys.stdlib_module_names}
"""The packages that must see a symbol as what it is."""


def _attribute(size: torch.SymInt, name: str) -> object:
    """`isinstance` asks for `__class__` when an object's own type does not settle it."""
    if name == "__class__":
        frame = sys._getframe(1)
        while frame.f_globals.get("__name__") == "abc" and frame.f_back:
            frame = frame.f_back
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _TRACERS:
            return int
    return object.__getattribute__(size, name)


@contextmanager
def sizes_as_integers() -> Iterator[None]:
    with patch.object(torch.SymInt, "__getattribute__", _attribute):
        yield
