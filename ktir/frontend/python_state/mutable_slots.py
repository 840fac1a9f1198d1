"""Which of the places in a Python object are a model's state, and which are machinery."""

import os
import random
import sys
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from types import FunctionType, ModuleType
from typing import Any

from torch import nn

from ktir.support import python_objects
from ktir.support.memo import memoized
from ktir.support.python_objects import (
    ABSENT,
    Encoded,
    Holder,
    Items,
    Named,
    function_holders,
    globals_named,
)

_MACHINERY = sys.stdlib_module_names | {"ktir", "torch", "torch_mlir", "numpy"}
_RECORDS = (
    "types",
    "argparse",
    "collections",
    "functools",
    "queue",
    "torch.nn",
    "torch.distributions",
)
"""The parts of the machinery whose objects are plain data, as loggers, locks and graphs are not."""

_PATCHED = ("compressed_tensors.", "transformers.integrations.moe")
"""Tracing patches classes of these modules, which a snapshot would undo."""


@memoized
def is_library(module: str | None) -> bool:
    """Whether a module is installed code, whose global variables are its own affair."""
    file = getattr(sys.modules.get(module or ""), "__dict__", {}).get("__file__") or ""
    installed = "site-packages" in file or "dist-packages" in file
    return installed or (module or "").partition(".")[0] in _MACHINERY


@memoized
def is_record(cls: type) -> bool:
    """Whether an object's attributes are data that a model might compute with."""
    module = str(cls.__module__)
    is_machinery = module.partition(".")[0] in _MACHINERY and not module.startswith(_RECORDS)
    return issubclass(cls, nn.Module) or not is_machinery


class _Variable(Holder):
    def __init__(self, variable: ContextVar[object]) -> None:
        self.views, self._variable = (self,), variable

    def __iter__(self) -> Iterator[object]:
        if (value := self._variable.get(ABSENT)) is not ABSENT:
            yield value

    def write(self, content: list[object]) -> None:
        for value in content:
            self._variable.set(value)


def _function(function: FunctionType) -> list[Holder]:
    """Returns what can change about a function, including the globals that its code names."""
    scope, code = function.__globals__, function.__code__
    names, further = globals_named(code), list[Holder]()
    if any(scope.get(name) is nn.functional for name in names):  # which people patch
        further.append(Named(nn.functional, [n for n in code.co_names if n in vars(nn.functional)]))
    if is_library(scope.get("__name__")):
        names = tuple(name for name in names if isinstance(scope.get(name), FunctionType))
    elif "environ" in code.co_names or "getenv" in code.co_names:
        further.append(Encoded(os.environ.copy, _set_environment))
    return [*function_holders(function, names), *further]


def _set_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)


def holders_of(value: Any) -> list[Holder]:
    """Lists the places in an object that can change, and that a model might compute with."""
    cls: Any = type(value)
    if cls is FunctionType:
        return _function(value)
    if issubclass(cls, type):
        is_ours = value is nn.Module or str(value.__module__).startswith(_PATCHED)
        if is_ours or not is_record(value):
            return []
    elif issubclass(cls, ModuleType) and is_library(value.__name__):
        return []
    elif issubclass(cls, threading.local):
        return [Items(vars(value))]
    elif cls is ContextVar:
        return [_Variable(value)]
    elif cls is random.Random:
        return [Encoded(value.getstate, value.setstate)]
    return python_objects.holders_of(value, with_attributes=is_record(cls))
