"""The places where a Python object keeps other objects, each read and written as a flat list."""

import dis
import os
import random
import sys
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import cached_property, partial, partialmethod
from itertools import chain
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
from torch import nn

from ktir.support.memo import memoized

_ABSENT = object()
_BOOKKEEPING = ("__slotnames__", "__annotations__", "__warningregistry__", "__builtins__")
"""Python adds these to classes and modules by itself."""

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

_WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    partial: ("func", "args", "keywords"),
    partialmethod: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


class Holder:
    """`[a, b]` has the content `[a, b]`, and `{"x": a, "y": b}` has `["x", "y", a, b]`."""

    keyed = False
    views: tuple[Iterable[Any], ...]
    """Going through these gives the content as it is at that moment."""

    def read(self) -> list[Any]:
        return list(chain(*self.views))

    def write(self, content: list[Any]) -> None:
        raise NotImplementedError

    def label(self, content: list[Any], position: int) -> Any:
        return content[position % (len(content) // 2)] if self.keyed else position


def _as_dict(content: list[Any]) -> dict[Any, Any]:
    return dict(zip(content, content[len(content) // 2 :], strict=False))


class _Elements(Holder):
    def __init__(self, container: Any) -> None:
        self.views, self._container = (container,), container

    def write(self, content: list[Any]) -> None:
        container = self._container
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(content)


class _Items(Holder):
    keyed = True

    def __init__(self, table: dict[Any, Any]) -> None:
        self._table = table
        self._base: Any = OrderedDict if isinstance(table, OrderedDict) else dict
        self.views = self._base.keys(table), self._base.values(table)

    def write(self, content: list[Any]) -> None:
        items = _as_dict(content)
        if list(self.views[0]) != list(items)[: len(self._table)]:
            self._base.clear(self._table)
        for key, value in items.items():
            self._base.__setitem__(self._table, key, value)


class _Attributes(Holder):
    """Those attributes of an object that `find` gives."""

    keyed = True

    def __init__(self, owner: Any, find: Callable[[], dict[str, Any]]) -> None:
        self.views, self._owner, self._find = (self,), owner, find

    def __iter__(self) -> Iterator[Any]:
        found = self._find()
        return chain(found, found.values())

    def write(self, content: list[Any]) -> None:
        old, new = self._find(), _as_dict(content)
        for name in old | new:
            if old.get(name, _ABSENT) is not (value := new.get(name, _ABSENT)):
                self._set(name, value)

    def _set(self, name: str, value: Any) -> None:
        base: Any = type if isinstance(self._owner, type) else object
        if value is _ABSENT:
            base.__delattr__(self._owner, name)
        else:
            base.__setattr__(self._owner, name, value)


class _Globals(_Attributes):
    def _set(self, name: str, value: Any) -> None:
        self._owner[name] = value
        if value is _ABSENT:
            del self._owner[name]


class _Variable(Holder):
    def __init__(self, variable: ContextVar[Any]) -> None:
        self.views, self._variable = (self,), variable

    def __iter__(self) -> Iterator[Any]:
        if (value := self._variable.get(_ABSENT)) is not _ABSENT:
            yield value

    def write(self, content: list[Any]) -> None:
        for value in content:
            self._variable.set(value)


class _Encoded(Holder):
    """State that is not made of objects. Its content stays one object while it is equal."""

    def __init__(self, get: Callable[[], Any], put: Callable[[Any], Any]) -> None:
        self.views, self._get, self._put, self._last = (self,), get, put, None

    def __iter__(self) -> Iterator[Any]:
        if (now := self._get()) != self._last:
            self._last = now
        yield self._last

    def write(self, content: list[Any]) -> None:
        self._put(*content)
        (self._last,) = content


_PATCHED = ("compressed_tensors.", "transformers.integrations.moe")
"""Tracing patches classes of these modules, which a snapshot would undo."""


@memoized
def is_library(module: str | None) -> bool:
    """Whether a module is installed code, whose global variables are its own affair."""
    file = getattr(sys.modules.get(module or ""), "__dict__", {}).get("__file__") or ""
    installed = "site-packages" in file or "dist-packages" in file
    return installed or (module or "").partition(".")[0] in _MACHINERY


@memoized
def is_record(cls: Any) -> bool:
    """Whether an object's attributes are data that a model might compute with."""
    module = str(cls.__module__)
    is_machinery = module.partition(".")[0] in _MACHINERY and not module.startswith(_RECORDS)
    return issubclass(cls, nn.Module) or not is_machinery


@memoized
def _globals_named(code: CodeType) -> tuple[str, ...]:
    own = [each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")]
    inner = [_globals_named(each) for each in code.co_consts if isinstance(each, CodeType)]
    return tuple(dict.fromkeys(chain(own, *inner)))


@memoized
def _slots(cls: Any) -> tuple[str, ...]:
    members = (vars(base).items() for base in cls.__mro__ if "__slots__" in vars(base))
    return tuple(name for name, each in chain(*members) if isinstance(each, MemberDescriptorType))


def _named(owner: Any, names: Iterable[str]) -> Holder:
    def find() -> dict[str, Any]:
        try:
            return {name: getattr(owner, name) for name in names if hasattr(owner, name)}
        except ValueError:  # an empty cell
            return {}

    return _Attributes(owner, find)


def _namespace(owner: Any) -> Holder:
    table = vars(owner)
    return _Attributes(owner, lambda: {k: v for k, v in table.items() if k not in _BOOKKEEPING})


def _function(function: FunctionType) -> list[Holder]:
    scope, code = function.__globals__, function.__code__
    names, further = _globals_named(code), list[Holder]()
    if any(scope.get(name) is nn.functional for name in names):  # which people patch
        further.append(
            _named(nn.functional, [n for n in code.co_names if n in vars(nn.functional)])
        )
    if is_library(scope.get("__name__")):
        names = tuple(name for name in names if isinstance(scope.get(name), FunctionType))
    elif "environ" in code.co_names or "getenv" in code.co_names:
        further.append(_Encoded(os.environ.copy, _set_environment))
    return [
        _named(function, ("__code__", "__defaults__", "__kwdefaults__")),
        _Items(vars(function)),
        _Globals(scope, lambda: {name: scope[name] for name in names if name in scope}),
        *further,
    ]


def _set_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)


def _array(array: np.ndarray) -> Holder:
    def put(data: bytes) -> None:
        array[...] = np.frombuffer(data, array.dtype).reshape(array.shape)

    return _Encoded(array.tobytes, put)


def holders_of(value: Any) -> list[Holder]:
    """Everything about an object that can change."""
    cls: Any = type(value)
    holders: list[Holder] = []
    if issubclass(cls, dict):
        holders.append(_Items(value))
    elif issubclass(cls, list | set | deque):
        holders.append(_Elements(value))
    elif cls is FunctionType:
        return _function(value)
    elif cls is CellType:
        return [_named(value, ("cell_contents",))]
    elif issubclass(cls, type):
        is_ours = value is nn.Module or str(value.__module__).startswith(_PATCHED)
        return [_namespace(value)] if is_record(value) and not is_ours else []
    elif issubclass(cls, ModuleType):
        return [] if is_library(value.__name__) else [_namespace(value)]
    elif cls is np.ndarray and not value.dtype.hasobject:
        return [_array(value)]
    elif issubclass(cls, threading.local):
        return [_Items(vars(value))]
    elif cls is ContextVar:
        return [_Variable(value)]
    elif cls is random.Random:
        return [_Encoded(value.getstate, value.setstate)]
    if is_record(cls) and cls is not OrderedDict and cls not in _WRAPPERS:
        holders += [_Items(vars(value))] if cls.__dictoffset__ else []
        holders += [_named(value, _slots(cls))] if _slots(cls) else []
    return holders


def parts_of(value: Any) -> Iterable[Any] | None:
    """The objects that this one refers to for good, if it is of a kind that has such."""
    cls: Any = type(value)
    if issubclass(cls, tuple | frozenset):
        return tuple(value)
    if cls is FunctionType:
        return value.__closure__ or ()
    if cls is weakref.ref:
        return [value()]
    if cls is BuiltinMethodType and not isinstance(value.__self__, ModuleType | type | None):
        return value.__self__, value.__name__
    if issubclass(cls, type):
        return tuple(value.__bases__)
    return [getattr(value, name) for name in _WRAPPERS[cls]] if cls in _WRAPPERS else None
