"""The one walk over Python objects: through attributes, containers, closures and named globals.

An object refers to others in two ways. Its `parts_of` are fixed for good. Its `holders_of` are the
places that can change, each of which is read and written as a flat list. A subclass of `Walk`
decides how far to follow them, and what to make of an object that it does not follow.
"""

import array
import dis
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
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
from typing import Any, Generic, TypeVar

import numpy as np

from ktir.support.memo import memoized

State = TypeVar("State")
Probe = Callable[[], object]

ABSENT = object()
_BOOKKEEPING = ("__slotnames__", "__annotations__", "__warningregistry__", "__builtins__")
"""Python adds these to classes and modules by itself."""
WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    partial: ("func", "args", "keywords"),
    partialmethod: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


class Walk:
    """Numbers all that some roots can reach, breadth first, and describes it as `tokens`."""

    def __init__(self) -> None:
        self.objects: list[Any] = []
        self.numbers: dict[int, int] = {}
        """Each object's position in `objects`, by its `id`."""
        self.routes: list[tuple[int, object]] = []
        """For each object, the number of the first that held it, and the name that it had there."""
        self.tokens: list[object] = []

    def run(self, roots: Iterable[object]) -> None:
        for root in roots:
            self.meet(root, -1, None)
        for number, value in enumerate(self.objects):  # which grows meanwhile
            self.open(number, value)

    def meet(self, value: object, parent: int, step: object) -> None:
        """Note that an object refers to this one, which is opened later if it is new."""
        number = self.numbers.setdefault(id(value), len(self.objects))
        if number == len(self.objects):
            self.objects.append(value)
            self.routes.append((parent, step))
        self.tokens.append(number)

    def open(self, number: int, value: object) -> None:
        """Describe an object, and `meet` those of its parts and contents that matter."""
        raise NotImplementedError


class Holder:
    """`[a, b]` has the content `[a, b]`, and `{"x": a, "y": b}` has `["x", "y", a, b]`."""

    keyed = False
    views: tuple[Iterable[object], ...]
    """Going through these gives the content as it is at that moment."""

    def quick(self) -> tuple[Sequence[Iterable[object]], Sequence[Probe]]:
        """Gives views and probes that change if the content does, and run no Python if possible."""
        return self.views, ()

    def read(self) -> list[object]:
        return list(chain(*self.views))

    def write(self, content: list[object]) -> None:
        raise NotImplementedError

    def label(self, content: list[object], position: int) -> object:
        return content[position % (len(content) // 2)] if self.keyed else position


def as_dict(content: list[object]) -> dict[object, object]:
    return dict(zip(content, content[len(content) // 2 :], strict=False))


class _Elements(Holder):
    def __init__(self, container: list[object] | set[object] | deque[object]) -> None:
        self.views, self._container = (container,), container

    def write(self, content: list[object]) -> None:
        container = self._container
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(content)


class Items(Holder):
    keyed = True

    def __init__(self, table: dict[Any, object]) -> None:
        self._table = table
        self._base: Any = OrderedDict if isinstance(table, OrderedDict) else dict
        self.views = self._base.keys(table), self._base.values(table)

    def write(self, content: list[object]) -> None:
        items = as_dict(content)
        if list(self.views[0]) != list(items)[: len(self._table)]:
            self._base.clear(self._table)
        for key, value in items.items():
            self._base.__setitem__(self._table, key, value)


class _Namespace(Items):
    """The `__dict__` of an object, which an assignment may replace as a whole."""

    def __init__(self, owner: object) -> None:
        super().__init__(vars(owner))
        self._owner = owner

    def quick(self) -> tuple[Sequence[Iterable[object]], Sequence[Probe]]:
        return self.views, [partial(vars, self._owner)]


class _Attributes(Holder):
    """This holds the attributes of an object that `find` gives."""

    keyed = True

    def __init__(self, owner: object, find: Callable[[], dict[str, object]]) -> None:
        self.views, self._owner, self._find = (self,), owner, find

    def quick(self) -> tuple[Sequence[Iterable[object]], Sequence[Probe]]:
        return (vars(self._owner).keys(), vars(self._owner).values()), ()

    def __iter__(self) -> Iterator[object]:
        found = self._find()
        return chain(found, found.values())

    def write(self, content: list[object]) -> None:
        old, new = self._find(), {str(name): x for name, x in as_dict(content).items()}
        for name in old | new:
            if old.get(name, ABSENT) is not (value := new.get(name, ABSENT)):
                self._set(name, value)

    def _set(self, name: str, value: object) -> None:
        base: Any = type if isinstance(self._owner, type) else object
        if value is ABSENT:
            base.__delattr__(self._owner, name)
        else:
            base.__setattr__(self._owner, name, value)


class _Globals(_Attributes):
    def __init__(self, scope: dict[str, object], names: Sequence[str]) -> None:
        super().__init__(scope, lambda: {name: scope[name] for name in names if name in scope})
        self._scope, self._names = scope, names

    def quick(self) -> tuple[Sequence[Iterable[object]], Sequence[Probe]]:
        return (), [partial(self._scope.get, name, ABSENT) for name in self._names]

    def _set(self, name: str, value: object) -> None:
        self._scope[name] = value
        if value is ABSENT:
            del self._scope[name]


class Encoded(Holder, Generic[State]):
    """State that is not made of objects. Its content stays one object while it is equal."""

    def __init__(self, get: Callable[[], State], put: Callable[[State], object]) -> None:
        self.views, self._get, self._put = (self,), get, put
        self._last: State | None = None

    def __iter__(self) -> Iterator[object]:
        if (now := self._get()) != self._last:
            self._last = now
        yield self._last

    def write(self, content: list[Any]) -> None:
        self._put(*content)
        (self._last,) = content


def codes_in(code: CodeType) -> list[CodeType]:
    """A function's code, and that of the functions and classes that it defines."""
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [code, *chain.from_iterable(map(codes_in, inner))]


@memoized
def globals_named(code: CodeType) -> tuple[str, ...]:
    steps = chain.from_iterable(map(dis.get_instructions, codes_in(code)))
    named = (each.argval for each in steps if each.opname.endswith(("_GLOBAL", "LOAD_NAME")))
    return tuple(dict.fromkeys(named))


@memoized
def _slots(cls: type) -> tuple[str, ...]:
    members = (vars(base).items() for base in cls.__mro__ if "__slots__" in vars(base))
    return tuple(name for name, each in chain(*members) if isinstance(each, MemberDescriptorType))


class Named(_Attributes):
    """This holds some attributes of an object, by name, as far as it has them."""

    def __init__(self, owner: object, names: Sequence[str]) -> None:
        def find() -> dict[str, object]:
            try:
                return {name: getattr(owner, name) for name in names if hasattr(owner, name)}
            except ValueError:  # an empty cell
                return {}

        super().__init__(owner, find)
        self._names = names

    def quick(self) -> tuple[Sequence[Iterable[object]], Sequence[Probe]]:
        """The probe of a cell that has since been emptied raises `ValueError`."""
        if type(self._owner) is CellType and not self._find():
            return self.views, ()
        return (), [partial(getattr, self._owner, name, ABSENT) for name in self._names]


def function_holders(function: FunctionType, names: Sequence[str]) -> list[Holder]:
    """A function's code, defaults and attributes, and its globals that have these names."""
    scope = function.__globals__
    return [
        Named(function, ("__code__", "__defaults__", "__kwdefaults__")),
        Items(vars(function)),
        _Globals(scope, names),
    ]


def _array(values: np.ndarray) -> Holder:
    def put(data: bytes) -> None:
        values[...] = np.frombuffer(data, values.dtype).reshape(values.shape)

    return Encoded(values.tobytes, put)


def _packed(values: Any) -> Holder:
    """Holds the bytes of a `bytearray` or an `array.array`, whose length may change too."""

    def put(data: bytes) -> None:
        values[:] = data if type(values) is bytearray else array.array(values.typecode, data)

    return Encoded(partial(bytes, values), put)


def holders_of(value: Any, with_attributes: bool = True) -> list[Holder]:
    """Everything about an object that Python code can change."""
    cls: Any = type(value)
    holders: list[Holder] = []
    if issubclass(cls, dict):
        holders.append(Items(value))
    elif issubclass(cls, list | set | deque):
        holders.append(_Elements(value))
    elif cls is FunctionType:
        return function_holders(value, globals_named(value.__code__))
    elif cls is CellType:
        return [Named(value, ("cell_contents",))]
    elif issubclass(cls, type | ModuleType):
        items = vars(value).items
        return [_Attributes(value, lambda: {k: v for k, v in items() if k not in _BOOKKEEPING})]
    elif cls is np.ndarray and not value.dtype.hasobject:
        return [_array(value)]
    elif cls in (bytearray, array.array):
        return [_packed(value)]
    if with_attributes and cls is not OrderedDict and cls not in WRAPPERS:
        holders += [_Namespace(value)] if cls.__dictoffset__ else []
        holders += [Named(value, _slots(cls))] if _slots(cls) else []
    return holders


def parts_of(value: Any) -> Iterable[object] | None:
    """The objects that this one refers to for good, if it is of a kind that has such."""
    cls = type(value)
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
    return [getattr(value, name) for name in WRAPPERS[cls]] if cls in WRAPPERS else None
