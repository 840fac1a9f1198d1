"""A digest of what some Python code would do, which is the same in every process.

It follows attributes, classes, closures and the globals that functions name. It is sound or it
refuses: code that may look at a file, the environment or a clock has no fingerprint.
"""

import dataclasses
import dis
import hashlib
import logging
import re
import sys
from collections.abc import Iterator
from enum import Enum
from functools import cache, cached_property, partial
from importlib import metadata
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np

from ktir.support.memo import memoized

_PACKAGES = {"ktir", "ml_dtypes", "numpy", "torch", "torch_mlir"}
_PURE = """_abc _functools _operator abc bisect builtins collections contextlib copy dataclasses
enum fnmatch fractions functools heapq itertools json logging math operator re string types typing
warnings"""
_KNOWN = {*_PURE.split(), *_PACKAGES}
"""Their code is known by its name."""

_OUTSIDE = re.compile(
    r"open|input|eval|exec|globals|__import__|load(txt)?|from_?file|genfromtxt|memmap|hash"
    r"|rand\w*|default_rng|environ|getenv"
)
_VALUES = (type(None), bool, int, float, complex, str, bytes, range, slice, type(...))
_WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    type(memoized(len)): ("__wrapped__",),
    re.Pattern: ("pattern", "flags"),
    dataclasses.Field: ("name",),
    logging.Logger: (),
    GetSetDescriptorType: (),
    MemberDescriptorType: (),
}
_IS_PYTHON_CLASS = 1 << 9
_BOOKKEEPING = {"_abc_impl", "__annotations__", "__dataclass_params__", "__doc__", "__slotnames__"}
_GENERATED = re.compile(r"__(repr|hash)__")
"""Methods that a dataclass is given, which name much that a compilation never meets."""


class Unknowable(Exception):
    """What the code does depends on something that cannot be compared between processes."""


def fingerprint(value: Any) -> str:
    digest = hashlib.sha256()
    try:
        for token in _Walk().tokens(value):
            digest.update(repr(token).encode(errors="backslashreplace") + b"\0")
    except RecursionError:
        raise Unknowable("objects that nest too deeply") from None
    return digest.hexdigest()


@cache
def version_of(package: str) -> str:
    try:
        return metadata.version(package) if package in _PACKAGES - {"ktir"} else ""
    except metadata.PackageNotFoundError:
        return str(getattr(sys.modules.get(package), "__version__", ""))


def _package(module: Any) -> str:
    return str(module).partition(".")[0]


def _codes(code: CodeType) -> list[CodeType]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [code, *(nested for each in inner for nested in _codes(each))]


class _Walk:
    def __init__(self) -> None:
        self._seen: dict[int, tuple[int, Any]] = {}

    def tokens(self, value: Any) -> Iterator[Any]:
        cls: Any = type(value)
        if cls in _VALUES or isinstance(value, np.dtype | np.generic):
            yield cls.__name__, value
        elif id(value) in self._seen and cls not in (tuple, frozenset):
            yield "again", self._seen[id(value)][0]
        else:
            if cls not in (tuple, frozenset):
                self._seen[id(value)] = len(self._seen), value
            parts = self._parts(value)
            yield cls.__name__, len(parts)
            for part in parts:
                yield from self.tokens(part)

    def _parts(self, value: Any) -> list[Any]:
        cls: Any = type(value)
        if cls in (tuple, list):
            return list(value)
        if cls in (set, frozenset):
            return sorted(map(fingerprint, value))
        if cls in (dict, MappingProxyType):
            return list(value.items())
        if cls in _WRAPPERS:
            return [getattr(value, name) for name in _WRAPPERS[cls]]
        if cls is np.ndarray and not value.dtype.hasobject:
            return [value.shape, value.dtype, value.tobytes()]
        if cls is CodeType:
            counts = value.co_argcount, value.co_kwonlyargcount, value.co_flags
            names = value.co_names, value.co_varnames, value.co_freevars
            return [value.co_code, value.co_exceptiontable, value.co_consts, names, counts]
        if cls is BuiltinFunctionType and not isinstance(value.__self__, ModuleType | None):
            return [value.__self__, value.__name__]
        if isinstance(value, ModuleType | type | FunctionType | BuiltinFunctionType | np.ufunc):
            return self._code(value)
        if isinstance(value, Enum):
            return [cls, value.name, value.value]
        if _package(cls.__module__) == "typing":
            return [repr(value)]
        return self._instance(value)

    def _code(self, value: Any) -> list[Any]:
        is_module = isinstance(value, ModuleType)
        home = value.__name__ if is_module else getattr(value, "__module__", "numpy")
        if isinstance(value, FunctionType):  # whose `__module__` a decorator may have changed
            home = value.__globals__.get("__name__")
        name = getattr(value, "__qualname__", value.__name__)
        if (package := _package(home)) in _KNOWN:
            if _OUTSIDE.fullmatch(name.rpartition(".")[2]):
                raise Unknowable(name)
            is_function = isinstance(value, FunctionType)
            cells = [value.__code__.co_name, *_cells(value)] if is_function else []
            return [home, name, version_of(package), *cells]
        if package in sys.stdlib_module_names or isinstance(value, BuiltinFunctionType):
            raise Unknowable(home)
        if isinstance(value, FunctionType):
            return _function(value)
        if is_module and not str(getattr(value, "__file__", "")).endswith(".py"):
            raise Unknowable(home)
        items = [
            (key, each)
            for key, each in vars(value).items()
            if not (key.startswith("__") if is_module else key in _BOOKKEEPING)
            and not (dataclasses.is_dataclass(value) and _GENERATED.fullmatch(key))
        ]
        return [name, *items] if is_module else [name, value.__bases__, *items]

    def _instance(self, value: Any) -> list[Any]:
        """An object is its class and its attributes, unless some of it is native."""
        cls: Any = type(value)
        native = next(base for base in cls.__mro__ if not base.__flags__ & _IS_PYTHON_CLASS)
        is_plain = "__dict__" in dir(cls) or hasattr(cls, "__slots__") or cls is object
        if native not in (object, tuple, list, dict) or not is_plain:
            raise Unknowable(f"a {cls.__qualname__}")
        slots = [
            (name, getattr(value, name, None))
            for base in cls.__mro__
            for name, member in vars(base).items()
            if isinstance(member, MemberDescriptorType)
        ]
        content = None if native is object else native(value)
        return [cls, getattr(value, "__dict__", None), content, *slots]


def _cells(function: FunctionType) -> list[Any]:
    try:
        return [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:
        raise Unknowable(f"a variable of {function.__qualname__} that has no value") from None


def _function(function: FunctionType) -> list[Any]:
    scope, named = function.__globals__, list[Any]()
    for code in _codes(function.__code__):
        if outside := next(filter(_OUTSIDE.fullmatch, code.co_names), None):
            raise Unknowable(outside)
        for instruction in dis.get_instructions(code):
            name = instruction.argval
            if instruction.opname == "IMPORT_NAME":
                if _package(name) not in _KNOWN:
                    raise Unknowable(f"an import of {name} inside a function")
                named.append(version_of(_package(name)))
            elif instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") and name in scope:
                named.append((name, scope[name]))
    defaults = function.__defaults__, function.__kwdefaults__
    return [function.__code__, defaults, vars(function), *_cells(function), *named]
