"""What a trace may depend on in a call, apart from the values in its tensors."""

import copy
import hashlib
import inspect
from collections.abc import Hashable, Mapping, Sequence
from enum import Enum
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch.nn.modules import module as every_module

from ktir.errors import Error
from ktir.frontend.calling import trees
from ktir.frontend.calling.trees import Tree
from ktir.frontend.capture.precision import matmul_precision
from ktir.frontend.tensors import TensorLike, torch_dtype

T = TypeVar("T")
Names = tuple[tuple[str, ...], tuple[str, ...]]
"""The names of a function's positional parameters, and then those of all its parameters."""

_PARAMETERS = WeakKeyDictionary[FunctionType, dict[bool, Names]]()

GLOBAL_HOOKS = every_module._global_forward_pre_hooks, every_module._global_forward_hooks


class Spec(NamedTuple):
    """What a trace can see of a tensor, apart from its values."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, ...]
    """In elements, and 0 for a dim of one element."""
    is_meta: bool

    @classmethod
    def of(cls, tensor: TensorLike) -> "Spec":
        if not isinstance(tensor, torch.Tensor):
            steps = tuple(abs(step) // tensor.itemsize for step in tensor.strides)
        else:
            steps = tensor.stride() if tensor.layout == torch.strided else (0,) * tensor.ndim
        if min(shape := tuple(tensor.shape), default=2) < 2:
            steps = tuple(step * (size > 1) for size, step in zip(shape, steps, strict=True))
        return cls(shape, torch_dtype(tensor), steps, getattr(tensor, "is_meta", False))


class Call:
    """Describes one call of a model, and keeps none of the caller's tensors."""

    def __init__(self, model: object, args: Sequence[object], kwargs: dict[str, object]) -> None:
        self.parameters, every = _parameters(getattr(model, "forward", model))
        self.positional = len(args)
        # In the order of the model's parameters, since IR and exports take tensors by position.
        kwargs = {name: kwargs[name] for name in every if name in kwargs} | kwargs
        tensors, self.tree = trees.flatten(by_name(self.parameters, args, kwargs))
        self.names = [path for path, leaf in self.tree.paths() if leaf.kind == "tensor"]
        self.specs = list(map(Spec.of, tensors))
        self.roots = [model, GLOBAL_HOOKS, *_identities(self.tree)]
        """Where the Python state that the call can reach begins."""
        casts = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        self.constants, self.precision = trees.hashable(self.tree), matmul_precision()
        self._modes = casts, torch.get_default_dtype(), self.precision
        self.strides = tuple(spec.strides for spec in self.specs)
        seen: dict[int, int] = {}
        self.firsts = tuple(seen.setdefault(id(x), n) for n, x in enumerate(tensors))
        """For each tensor, the position at which that very object first stands."""
        self.has_gradients = torch.is_grad_enabled()
        self.requires_grad = tuple(getattr(x, "requires_grad", False) for x in tensors)
        self.are_parameters = tuple(isinstance(x, torch.nn.Parameter) for x in tensors)
        self._is_inference = torch.is_inference_mode_enabled()

    @property
    def circumstances(self) -> Hashable:
        """Returns facts about the call that a model might read without any tracer noticing."""
        modes = self.has_gradients, self._is_inference
        return self.firsts, *modes, self.requires_grad, self.are_parameters

    def apart(self) -> "Call":
        """Returns the call as it would be if no tensor were passed twice."""
        call = copy.copy(self)
        call.firsts = tuple(range(len(self.firsts)))
        return call

    @property
    def key(self) -> Hashable:
        """Returns a key that is equal for calls that trace alike, unless `strides` matter too."""
        return self.constants, tuple((spec.shape, spec.dtype) for spec in self.specs), self._modes

    def resized(self, shapes: Mapping[str, Sequence[int]]) -> "Call":
        call, pairs = copy.copy(self), zip(self.names, self.specs, strict=True)
        call.specs = [spec._replace(shape=tuple(shapes[name])) for name, spec in pairs]
        return call

    def split(self, named: dict[str, T]) -> tuple[list[T], dict[str, T]]:
        """Divides arguments into `args` and `kwargs`, as this call passed them."""
        items = list(named.items())
        return [value for _, value in items[: self.positional]], dict(items[self.positional :])


def by_name(names: Sequence[str], args: Sequence[T], kwargs: dict[str, T]) -> dict[str, T]:
    """Returns a call's arguments by name, so that it does not matter how each one was passed."""
    positional = {names[n] if n < len(names) else f"arg{n}": arg for n, arg in enumerate(args)}
    if twice := sorted(positional.keys() & kwargs.keys()):
        raise Error(f"{twice[0]} is given both by position and by name")
    return positional | kwargs


def _parameters(function: object) -> Names:
    """Returns a function's parameter names. They are cached, since reading a signature is slow."""
    plain = function.__func__ if type(function) is MethodType else function
    if type(plain) is not FunctionType:
        return _read_parameters(function)
    known, is_method = _PARAMETERS.setdefault(plain, {}), plain is not function
    if is_method not in known:
        known[is_method] = _read_parameters(function)
    return known[is_method]


def _read_parameters(function: object) -> Names:
    try:
        every = inspect.signature(function).parameters if callable(function) else {}
    except (TypeError, ValueError):
        return (), ()
    return tuple(p.name for p in every.values() if p.kind <= p.POSITIONAL_OR_KEYWORD), tuple(every)


def _identities(tree: Tree) -> list[object]:
    """Lists the objects that a trace is given as they are, and the classes of the copied ones."""
    is_root = tree.kind == "object" or (tree.kind == "opaque" and not trees.is_value(tree.value))
    return [tree.value] * is_root + [each for child in tree.children for each in _identities(child)]


def describe(tree: Tree, path: str = "") -> dict[str, str | None]:
    """Describes by path what JSON would lose of some arguments, as text that can be compared.

    None stands for an object that no text identifies, such as a module or a closure.
    """
    described: dict[str, str | None] = {}
    if tree.kind == "opaque":
        described[path] = _text(tree.value)
    elif tree.kind == "object":
        described[path] = f"a {tree.value.__qualname__}"
    elif tree.kind not in ("tensor", "constant") and not tree.children:
        described[path] = "empty"
    for key, child in zip(tree.keys, tree.children, strict=True):
        described |= describe(child, f"{path}.{key}" if path else str(key))
    return described


def _text(value: object) -> str | None:
    if isinstance(value, Enum) or trees.is_value(value):
        return repr(value)
    if isinstance(value, set | frozenset) and all(type(x) in trees.SCALARS for x in value):
        return "{" + ", ".join(sorted(map(repr, value))) + "}"
    if isinstance(value, BuiltinFunctionType | type | ModuleType):
        return f"{getattr(value, '__module__', 'module')}.{value.__name__}"
    if not isinstance(value, FunctionType):
        return None
    if "<" not in value.__qualname__:
        return f"{value.__module__}.{value.__qualname__}"
    code = _source(value.__code__), value.__defaults__, value.__kwdefaults__
    digest = hashlib.sha256(repr(code).encode()).hexdigest()[:12]
    return None if value.__closure__ else f"{value.__name__} with the code {digest}"


def _source(code: CodeType) -> tuple[object, ...]:
    constants = [_source(each) if isinstance(each, CodeType) else each for each in code.co_consts]
    return code.co_code, code.co_names, constants
