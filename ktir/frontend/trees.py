"""Nested Python values, taken apart into their tensors and a tree that JSON can hold.

Unlike `torch.utils._pytree`, this sees into any object that holds tensors, such as a Hugging Face
cache, and needs no class to be registered.
"""

import dataclasses
import sys
from collections.abc import Iterator, Sequence
from enum import Enum
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch

from ktir.errors import Error
from ktir.frontend.tensors import TensorLike

_MAX_DEPTH = 32
_SCALARS = (type(None), bool, int, float, str)
_OPAQUE = (type, Enum, FunctionType, MethodType, ModuleType, torch.nn.Module)


class Tree(NamedTuple):
    kind: str
    """tensor, constant, opaque, tuple, list, dict or object."""
    value: Any = None
    """A constant, or the class of a container."""
    keys: tuple[Any, ...] = ()
    children: tuple["Tree", ...] = ()

    def paths(self, prefix: str = "") -> Iterator[tuple[str, "Tree"]]:
        """Each leaf, with the way to it."""
        if self.kind in ("tensor", "constant", "opaque"):
            yield prefix, self
        for key, child in zip(self.keys, self.children, strict=True):
            yield from child.paths(f"{prefix}.{key}" if prefix else str(key))


class Record(dict[str, Any]):
    """Stands in for an object whose class is not at hand. Its items are also its attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


def flatten(value: Any) -> tuple[list[Any], Tree]:
    tensors: list[Any] = []
    return tensors, _flatten(value, tensors, ())


def _flatten(value: Any, tensors: list[Any], parents: tuple[int, ...]) -> Tree:
    if isinstance(value, TensorLike):
        tensors.append(value)
        return Tree("tensor")
    if type(value) in _SCALARS:
        return Tree("constant", value)
    if id(value) in parents or isinstance(value, _OPAQUE):
        return Tree("opaque", value)
    if len(parents) > _MAX_DEPTH:
        raise Error(f"arguments and results may nest {_MAX_DEPTH} deep at most")
    items: dict[Any, Any]
    if isinstance(value, list | tuple):
        kind, items = "list" if isinstance(value, list) else "tuple", dict(enumerate(value))
    elif isinstance(value, dict):
        kind, items = "dict", dict(value.items())
    elif dataclasses.is_dataclass(value):
        kind, items = "object", {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
    else:
        kind, items = "object", dict(getattr(value, "__dict__", {}))
    children = tuple(_flatten(item, tensors, (*parents, id(value))) for item in items.values())
    if kind == "object" and not items:
        return Tree("opaque", value)
    return Tree(kind, type(value), tuple(items), children)


def unflatten(tree: Tree, tensors: Sequence[Any]) -> Any:
    return _unflatten(tree, iter(tensors))


def _unflatten(tree: Tree, tensors: Iterator[Any]) -> Any:
    if tree.kind in ("tensor", "constant", "opaque"):
        return next(tensors) if tree.kind == "tensor" else tree.value
    cls, values = tree.value, [_unflatten(child, tensors) for child in tree.children]
    if tree.kind in ("tuple", "list"):
        return cls(*values) if hasattr(cls, "_fields") else cls(values)
    items = dict(zip(tree.keys, values, strict=True))
    made = cls.__new__(cls)
    if not isinstance(made, dict):
        for name, value in items.items():
            object.__setattr__(made, name, value)
    elif hasattr(cls, "__dataclass_fields__"):  # a Hugging Face output, which is both
        made = cls(**items)
    else:
        made.update(items)
    return made


def hashable(tree: Tree) -> Any:
    """Equal for trees that trace alike. True is not 1 here, and NaN is NaN."""
    value = tree.value
    if tree.kind == "constant" or (tree.kind == "opaque" and type(value).__hash__ is None):
        value = repr(value)
    return tree.kind, value, tree.keys, tuple(map(hashable, tree.children))


def to_json(tree: Tree) -> dict[str, Any]:
    if tree.kind in ("tensor", "opaque"):
        return {"kind": tree.kind}
    if tree.kind == "constant":
        return {"kind": tree.kind, "value": tree.value}
    return {
        "kind": tree.kind,
        "class": [tree.value.__module__, tree.value.__qualname__],
        "keys": [key if type(key) in _SCALARS else str(key) for key in tree.keys],
        "children": [to_json(child) for child in tree.children],
    }


def from_json(described: dict[str, Any]) -> Tree:
    """Nothing is imported: a class is used only if it is loaded, and is a plain record."""
    kind = described["kind"]
    if kind in ("tensor", "constant", "opaque"):
        return Tree(kind, described.get("value"))
    keys, children = tuple(described["keys"]), tuple(map(from_json, described["children"]))
    if len(keys) != len(children):
        raise ValueError("a container has more keys than items, or fewer")
    module, name = described["class"]
    cls: Any = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if not isinstance(cls, type):
        fits = False
    elif kind == "tuple":
        fits = issubclass(cls, tuple) and len(getattr(cls, "_fields", ())) == len(keys) > 0
    else:
        fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
        fits = bool(fields) and set(keys) <= {field.name for field in fields}
    plain = {"tuple": tuple, "list": list, "dict": dict if cls is dict else Record}
    return Tree(kind, cls if fits else {**plain, "object": Record}[kind], keys, children)
