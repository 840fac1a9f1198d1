"""Where in the model an op comes from: its source lines, and the module that it runs in."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from types import FrameType

import torch
from torch import fx

from ktir.frontend.torch_private import MODULE_CALL
from ktir.support.memo import memoized

LIBRARIES = (
    f"{Path(torch.__file__).parent}{os.sep}",
    f"{Path(__file__).parents[2]}{os.sep}",
    "<eval_with_key>",
)
"""The code in these is not the model's own."""

_Sites = tuple[tuple[str, int, str], ...]
_Module = dict[str, tuple[str, str]] | None


class Lines:
    """Reads the call stack, up to the frame that made it."""

    def __init__(self, paths: Mapping[int, str]) -> None:
        """`paths` has that of each module, by its `id`."""
        # To hold the frame would make a cycle, which keeps every caller's tensors alive.
        self._paths, self._outermost = paths, id(sys._getframe(1))
        self._calls: dict[FrameType, tuple[_Sites | None, _Module]] = {}
        self._traces: dict[_Sites, str] = {}

    def here(self) -> dict[str, object]:
        """Gives the fields of `node.meta` that `torch.export` would give the op now running."""
        given = fx.traceback.get_current_meta() if fx.traceback.has_preserved_node_meta() else {}
        sites, module = self._above(sys._getframe(1))
        if (key := sites or ()) not in self._traces:
            lines = ('File "{}", line {}, in {}'.format(*site) for site in reversed(key))
            self._traces[key] = "\n\n".join(lines)
        found = {"stack_trace": self._traces[key], "nn_module_stack": module}
        return {name: given.get(name) or value for name, value in found.items()}

    def _above(self, frame: FrameType | None) -> tuple[_Sites | None, _Module]:
        """The model's lines from a frame outwards, if the trace began there, and its module.

        What lies outside a module's call stays the same while that runs, so it is read once.
        """
        sites: list[tuple[str, int, str]] = []
        while id(frame) != self._outermost:
            if frame is None:
                return None, None
            if (code := frame.f_code) is MODULE_CALL:
                if frame not in self._calls:
                    outer, module = self._above(frame.f_back)
                    path = self._paths.get(id(frame.f_locals["self"]))
                    self._calls[frame] = outer, module if path is None else {path: (path, "")}
                outer, module = self._calls[frame]
                return None if outer is None else (*sites, *outer), module
            if _is_the_models(code.co_filename, code.co_name):
                sites.append((code.co_filename, frame.f_lineno, code.co_name))
            frame = frame.f_back
        return tuple(sites), None


@memoized
def _is_the_models(file: str, function: str) -> bool:
    return not file.startswith(LIBRARIES) or (function == "forward" and "modules" in file)
