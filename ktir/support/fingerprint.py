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
from collections.abc import Iterable
from enum import Enum
from functools import cache
from importlib import metadata
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    ModuleType,
)
from typing import Any

import numpy as np

from ktir.support.memo import memoized
from ktir.support.python_objects import WRAPPERS, Walk, as_dict, codes_in, holders_of, parts_of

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
_CODE_FIELDS = "code exceptiontable consts names varnames freevars argcount kwonlyargcount flags"
_KNOWN_BY: dict[type, tuple[str, ...]] = {
    CodeType: tuple(f"co_{name}" for name in _CODE_FIELDS.split()),
    type(memoized(len)): ("__wrapped__",),
    re.Pattern: ("pattern", "flags"),
    dataclasses.Field: ("name",),
    logging.Logger: (),
    GetSetDescriptorType: (),
    MemberDescriptorType: (),
}
"""Native objects that these attributes describe in full."""
_IS_PYTHON_CLASS = 1 << 9
_BOOKKEEPING = {"_abc_impl", "__dataclass_params__", "__doc__"}
_GENERATED = re.compile(r"__(repr|hash)__")
"""Methods that a dataclass is given, which name much that a compilation never meets."""


class Unknowable(Exception):
    """What the code does depends on something that cannot be compared between processes."""


def fingerprint(value: object) -> str:
    walk = _Description()
    try:
        walk.run([value])
    except RecursionError:
        raise Unknowable("objects that nest too deeply") from None
    return hashlib.sha256(repr(walk.tokens).encode(errors="backslashreplace")).hexdigest()


@cache
def version_of(package: str) -> str:
    try:
        return metadata.version(package) if package in _PACKAGES - {"ktir"} else ""
    except metadata.PackageNotFoundError:
        return str(getattr(sys.modules.get(package), "__version__", ""))


def _package(module: object) -> str:
    return str(module).partition(".")[0]


class _Description(Walk):
    """The walk that knows nothing by its identity, which would differ in another process."""

    def meet(self, value: object, parent: int, step: object) -> None:
        if type(value) in _VALUES or isinstance(value, np.dtype | np.generic):
            self.tokens += type(value).__name__, repr(value)
        elif type(value) in (tuple, frozenset):  # equal ones may or may not be one object
            self.open(parent, value)
        else:
            super().meet(value, parent, step)

    def open(self, number: int, value: object) -> None:
        parts = _described_by(value)
        self.tokens += type(value).__name__, len(parts)
        for part in parts:
            self.meet(part, number, None)


def _references(value: object) -> list[object]:
    return [*(parts_of(value) or ()), *(tuple(holder.read()) for holder in holders_of(value))]


def _described_by(value: Any) -> list[object]:
    """The objects that together say what this one is."""
    cls = type(value)
    if cls in (set, frozenset):
        return [*sorted(map(fingerprint, value))]
    if cls is MappingProxyType:
        return list(value.items())
    if cls in _KNOWN_BY:
        return [getattr(value, name) for name in _KNOWN_BY[cls]]
    if cls is np.ndarray and not value.dtype.hasobject:
        return [value.shape, value.dtype, *_references(value)]
    if cls is BuiltinFunctionType and not isinstance(value.__self__, ModuleType | None):
        return [value.__self__, value.__name__]
    if isinstance(value, ModuleType | type | FunctionType | BuiltinFunctionType | np.ufunc):
        return _code(value)
    if isinstance(value, Enum):
        return [cls, value.name, value.value]
    if _package(cls.__module__) == "typing":
        return [repr(value)]
    if cls in (tuple, list, dict, CellType) or cls in WRAPPERS:
        return _references(value)
    # Any other object is its class and its attributes, unless some of it is native.
    native = next(base for base in cls.__mro__ if _is_native(base))
    is_plain = "__dict__" in dir(cls) or hasattr(cls, "__slots__") or cls is object
    if native not in (object, tuple, list, dict) or not is_plain:
        raise Unknowable(f"a {cls.__qualname__}")
    return [cls, *_references(value)]


def _is_native(cls: type) -> bool:
    """A class that C code makes at run time passes for Python's, but has members without slots."""
    has_members = any(isinstance(each, MemberDescriptorType) for each in vars(cls).values())
    return not cls.__flags__ & _IS_PYTHON_CLASS or (has_members and "__slots__" not in vars(cls))


def _code(value: Any) -> list[object]:
    """A module, class or function is known by its name if it is a library's, or else whole."""
    is_module, is_function = isinstance(value, ModuleType), isinstance(value, FunctionType)
    home = value.__name__ if is_module else getattr(value, "__module__", "numpy")
    if is_function:  # whose `__module__` a decorator may have changed
        home = value.__globals__.get("__name__")
    name = getattr(value, "__qualname__", value.__name__)
    if (package := _package(home)) in _KNOWN:
        if _OUTSIDE.fullmatch(name.rpartition(".")[2]):
            raise Unknowable(name)
        closure = [value.__code__.co_name, value.__closure__] if is_function else []
        return [home, name, version_of(package), *closure]
    if package in sys.stdlib_module_names or isinstance(value, BuiltinFunctionType):
        raise Unknowable(home)
    if is_function:
        return [*_imports(value.__code__), *_references(value)]
    if is_module and not str(getattr(value, "__file__", "")).endswith(".py"):
        raise Unknowable(home)
    (namespace,) = holders_of(value)
    items = [
        (key, each)
        for key, each in as_dict(namespace.read()).items()
        if not (str(key).startswith("__") if is_module else key in _BOOKKEEPING)
        and not (dataclasses.is_dataclass(value) and _GENERATED.fullmatch(str(key)))
    ]
    return [name, parts_of(value), *items]


def _imports(function: CodeType) -> Iterable[str]:
    """The versions of what a function imports. It is refused if it may look outside."""
    for code in codes_in(function):
        if outside := next(filter(_OUTSIDE.fullmatch, code.co_names), None):
            raise Unknowable(outside)
        for step in dis.get_instructions(code):
            if step.opname == "IMPORT_NAME":
                if _package(step.argval) not in _KNOWN:
                    raise Unknowable(f"an import of {step.argval} inside a function")
                yield version_of(_package(step.argval))
