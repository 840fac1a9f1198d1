"""Nested Python values, taken apart into their tensors and a tree that JSON can hold.

Unlike `torch.utils._pytree`, this sees into any object that holds tensors, such as a Hugging Face
cache, and needs no class to be registered.
"""

import dataclasses
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from enum import Enum
from types import EllipsisType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch

from ktir.errors import Error
from ktir.frontend.tensors import TensorLike

_MAX_DEPTH = 32
SCALARS = (type(None), bool, int, float, str)
_VALUES = (slice, range, complex, EllipsisType, torch.dtype, torch.device, torch.memory_format)
MUTABLE = ("list", "dict", "object")
REFERENCES = ("argument", "state", "output")
"""Kinds of leaf that stand, by number, for an object that exists apart from the tree."""
_LEAVES = ("tensor", "constant", "opaque", *REFERENCES)
_PLAIN = (dict, list, tuple)
_OPAQUE = (type, Enum, FunctionType, MethodType, ModuleType, torch.nn.Module)


class Tree(NamedTuple):
    """The structure of a Python value, without its tensors.

    `{"x": tensor, "n": 3}` is a "dict" with the keys "x" and "n", whose children are a "tensor" and
    the "constant" 3. An "opaque" leaf is an object that is kept whole, such as a function.
    """

    kind: str
    """tensor, constant, opaque, tuple, list, dict, object, or one of `REFERENCES`."""
    value: Any = None
    """A constant, or the class of a container."""
    keys: tuple[Any, ...] = ()
    children: tuple["Tree", ...] = ()
    factory: Callable[[], object] | None = None
    """The default factory of a `defaultdict`."""

    def paths(self, prefix: str = "") -> Iterator[tuple[str, "Tree"]]:
        """Yields each leaf with its dotted path, such as `cache.layers.0`."""
        if self.kind in _LEAVES:
            yield prefix, self
        for key, child in zip(self.keys, self.children, strict=True):
            yield from child.paths(f"{prefix}.{key}" if prefix else str(key))


_TENSOR = Tree("tensor")


class Attribute(NamedTuple):
    """The key of an attribute that a tuple, a list or a dictionary has beside its items."""

    name: str

    def __str__(self) -> str:
        return self.name


_ITSELF = Attribute("__dict__")
"""Marks a dictionary whose items are its attributes."""


class Record(dict[str, object]):
    """Stands in for an object whose class is not at hand. Its items are also its attributes."""

    def __getattr__(self, name: str) -> object:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


Known = Callable[[object], Tree | None]
"""Gives the leaf for a value that is not to be taken apart."""


def is_value(value: object) -> bool:
    """Tells whether a value is an opaque object of which its `repr` says everything."""
    return type(value) in _VALUES or type(value) is bytes


def flatten(value: object, known: Known | None = None) -> tuple[list[Any], Tree]:
    """Takes a value apart into its tensors and its tree."""
    tensors: list[TensorLike] = []
    return tensors, _flatten(value, known, tensors, ())


def _flatten(
    value: object, known: Known | None, tensors: list[TensorLike], parents: tuple[int, ...]
) -> Tree:
    if known and (leaf := known(value)):
        return leaf
    if (cls := type(value)) in SCALARS:
        return Tree("constant", value)
    if cls not in _PLAIN and isinstance(value, TensorLike):
        if isinstance(value, torch.Tensor) and value.is_nested:
            raise Error("nested tensors are not supported; pad them, and pass a mask")
        tensors.append(value)
        return _TENSOR
    if id(value) in parents or (cls not in _PLAIN and isinstance(value, _OPAQUE)):
        return Tree("opaque", value)
    if len(parents) > _MAX_DEPTH:
        raise Error(f"arguments and results may nest {_MAX_DEPTH} deep at most")
    kind, items = ("dict", value) if type(value) is dict else _items(value)
    inside = *parents, id(value)
    children = tuple([_flatten(item, known, tensors, inside) for item in items.values()])
    if kind == "object" and not items:
        return Tree("opaque", value)
    factory = value.default_factory if isinstance(value, defaultdict) else None
    return Tree(kind, cls, tuple(items), children, factory)


def _items(value: object) -> tuple[str, dict[Hashable, object]]:
    if isinstance(value, list | tuple):
        kind = "list" if isinstance(value, list) else "tuple"
        return kind, dict[Hashable, object](enumerate(value)) | _attributes(value)
    if isinstance(value, dict):
        return "dict", dict(value.items()) | _attributes(value)
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    declared = {
        field.name: getattr(value, field.name) for field in fields if hasattr(value, field.name)
    }
    return "object", declared | dict(getattr(value, "__dict__", {}))


def _attributes(container: object) -> dict[Attribute, object]:
    """Returns the attributes of a container that are not just its items by another name."""
    own = getattr(container, "__dict__", {})
    if own is container:
        return {_ITSELF: None}
    if not own:
        return {}
    is_output = dataclasses.is_dataclass(container)  # of Hugging Face's, whose fields are items
    return {} if is_output else {Attribute(name): value for name, value in own.items()}


def parts(value: object) -> list[object]:
    """Lists each part of a value, in the order of `nodes`."""
    found: list[object] = []
    flatten(value, found.append)
    return found


def nodes(value: object, tree: Tree, path: str = "") -> Iterator[tuple[str, Any, Tree]]:
    """Yields the path, value and tree of each part of a value, a container before its items."""
    yield path, value, tree
    items = _items(value)[1].values() if tree.children else ()
    for key, item, child in zip(tree.keys, items, tree.children, strict=True):
        yield from nodes(item, child, f"{path}.{key}" if path else str(key))


def unflatten(
    tree: Tree,
    tensors: Sequence[object],
    resolve: Callable[[Tree], object] = lambda leaf: leaf.value,
) -> Any:
    """Builds a value from its tree and tensors. `resolve` gives opaque objects and references."""
    return _unflatten(tree, iter(tensors), resolve)


def _unflatten(tree: Tree, tensors: Iterator[object], resolve: Callable[[Tree], object]) -> object:
    if tree.kind in ("tensor", "constant"):
        return next(tensors) if tree.kind == "tensor" else tree.value
    if tree.kind in _LEAVES:
        return resolve(tree)
    values = [_unflatten(child, tensors, resolve) for child in tree.children]
    pairs = list(zip(tree.keys, values, strict=True))
    try:
        made = _container(tree, {key: x for key, x in pairs if not isinstance(key, Attribute)})
    except Exception as error:  # the class is the user's, and may refuse in any way
        raise Error(
            f"cannot make a {tree.value.__qualname__} from its items: {error!r}; "
            "use a tuple, a list, a dictionary or a dataclass"
        ) from error
    for key, value in pairs:
        # A loaded program may have a plain container in place of the class.
        if isinstance(key, Attribute) and hasattr(made, "__dict__"):
            object.__setattr__(made, key.name, made if key == _ITSELF else value)
    return made


def _container(tree: Tree, items: dict[Any, object]) -> object:
    """Makes a container from its items, without the class's constructor where it can.

    The constructor has seen these items once already. It may take other arguments, convert them, or
    check values that a trace does not have.
    """
    cls = tree.value
    if tree.kind == "tuple":
        is_native = not isinstance(cls.__new__, FunctionType)  # such as `torch.Size`
        return cls(items.values()) if is_native else tuple.__new__(cls, items.values())
    if tree.kind == "list":
        list.extend(made := list.__new__(cls), items.values())
        return made
    if not issubclass(cls, dict):
        is_plain = isinstance(cls.__new__, FunctionType)
        record = object.__new__(cls) if is_plain else cls.__new__(cls)
        for name, value in items.items():
            object.__setattr__(record, name, value)
        return record
    if dataclasses.is_dataclass(cls):  # a Hugging Face output, which is both
        return cls(**items)  # type: ignore[operator]
    base: Any = OrderedDict if issubclass(cls, OrderedDict) else dict
    mapping = base.__new__(cls)
    for key, value in items.items():
        base.__setitem__(mapping, key, value)
    if isinstance(mapping, defaultdict):
        mapping.default_factory = tree.factory
    return mapping


def hashable(tree: Tree) -> Hashable:
    """Returns a key that is equal for trees that trace alike. True is not 1, and NaN is NaN."""
    value = tree.value
    if tree.kind in ("constant", "opaque"):
        # What is in any other opaque object is state, of which a snapshot keeps track.
        value = repr(value) if tree.kind == "constant" or is_value(value) else None
    return tree.kind, value, tree.keys, tree.factory, tuple(map(hashable, tree.children))


def survives_json(tree: Tree) -> bool:
    if tree.kind in _LEAVES:
        return tree.kind != "state" and (tree.kind != "opaque" or _is_torch_name(tree.value))
    keys_survive = all(type(key) in SCALARS for key in tree.keys)
    is_plain = tree.value in (tuple, list, dict) and keys_survive
    return is_plain and all(map(survives_json, tree.children))


def _is_torch_name(value: object) -> bool:
    return isinstance(value, torch.dtype | torch.device)


def to_json(tree: Tree) -> dict[str, object]:
    if tree.kind == "opaque" and _is_torch_name(tree.value):
        return {"kind": tree.kind, "torch": str(tree.value).removeprefix("torch.")}
    if tree.kind in ("tensor", "opaque"):
        return {"kind": tree.kind}
    if tree.kind in _LEAVES:
        return {"kind": tree.kind, "value": tree.value}
    return {
        "kind": tree.kind,
        "class": [tree.value.__module__, tree.value.__qualname__],
        "keys": list(map(_key_to_json, tree.keys)),
        "children": [to_json(child) for child in tree.children],
    }


def _key_to_json(key: object) -> object:
    if isinstance(key, Attribute):
        return {"attribute": key.name}
    return key if type(key) in SCALARS else str(key)


def from_json(described: dict[str, Any]) -> Tree:
    """Reads a tree back, without importing anything.

    A class is used only if it is loaded already, and is a named tuple or a dataclass that fits. A
    plain container or a `Record` stands in for any other.
    """
    kind = described["kind"]
    if name := described.get("torch"):
        dtype = vars(torch).get(name)
        return Tree(kind, dtype if isinstance(dtype, torch.dtype) else torch.device(name))
    if kind in _LEAVES:
        return Tree(kind, described.get("value"))
    keys = tuple(Attribute(k["attribute"]) if type(k) is dict else k for k in described["keys"])
    children = tuple(map(from_json, described["children"]))
    if len(keys) != len(children):
        raise ValueError("a container has more keys than items, or fewer")
    module, name = described["class"]
    cls = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if not isinstance(cls, type):
        fits = False
    elif kind == "tuple":
        fits = issubclass(cls, tuple) and len(getattr(cls, "_fields", ())) == len(keys) > 0
    else:
        fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
        fits = bool(fields) and set(keys) <= {field.name for field in fields}
    plain = {"tuple": tuple, "list": list, "dict": dict if cls is dict else Record}
    return Tree(kind, cls if fits else {**plain, "object": Record}[kind], keys, children)
