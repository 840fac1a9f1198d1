"""All the Python state that a model can reach, as it is at one moment.

A trace bakes that state in, and may change it. A snapshot undoes those changes, and tells later
whether the trace still holds.
"""

import threading
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from itertools import chain
from operator import call, is_
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ktir.frontend.calling.trees import SCALARS, is_value
from ktir.frontend.python_state.mutable_slots import holders_of, is_library, is_record
from ktir.support.changes import Changes
from ktir.support.python_objects import Holder, Probe, Walk, parts_of

TRACING = threading.RLock()
"""This lock keeps other threads from reading a model's state while it holds fake tensors."""

_END = (object(),)
_MEMOIZED = type(cache(len))
_UNSPOKEN = ("_modules", "_parameters", "_buffers", "cell_contents", None)
"""Steps that are left out of a name, as they are in the model's own code."""


class Watched(NamedTuple):
    """One place that can change in the object numbered `owner`, with what it held."""

    owner: int
    part: int
    """The `holder` is `holders_of(objects[owner])[part]`."""
    holder: Holder
    content: list[object]


@dataclass(frozen=True)
class Key:
    """States that trace alike have equal keys, and their `objects` correspond one for one."""

    tokens: tuple[object, ...]
    alive: list[object] = field(compare=False)
    """The objects that are known by their `id`, which must not be used again."""

    def __hash__(self) -> int:
        return len(self.tokens)


def same(first: Sequence[object], second: Sequence[object]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


def is_dense(value: Any) -> bool:
    is_plain = type(value) in (torch.Tensor, nn.Parameter)
    return is_plain and value.layout == torch.strided and not value.is_nested


def _facts(tensor: torch.Tensor) -> tuple[Hashable, ...]:
    """Returns what can change about a tensor besides its values, as by an assignment to `.data`."""
    layout = tensor.shape, tensor.stride(), tensor.dtype
    return tensor.data_ptr(), *layout, tensor.is_meta, tensor.requires_grad


class Snapshot(Walk):
    """A walk over all the objects that some roots reach, which remembers what each place holds.

    It does not look inside machinery, such as a logger or a lock, and knows that only by identity.
    """

    def __init__(self, roots: Sequence[object], skip: Collection[int] = ()) -> None:
        super().__init__()
        self.roots, self._skip = roots, skip
        self.uses = Counter[int]()
        """How many places hold each object, by its `id`."""
        self.watched: list[Watched] = []
        self._alive: list[object] = []
        self._tensors: list[torch.Tensor] = []
        self._places: dict[Hashable, int] = {}
        self._views: list[Iterable[object]] = []
        self._empty: list[Sized] = []
        """Most views are of a module's empty tables of hooks, whose length says enough."""
        self._probes: list[Probe] = []
        self._viewed: list[object] = []
        self._probed: list[object] = []
        self.run(roots)
        self.key = Key(tuple(self.tokens), self._alive)
        self._facts = self._read_facts()
        self._memos = [(f, f.cache_info().misses) for f in self.objects if type(f) is _MEMOIZED]

    def is_current(self, roots: Sequence[object]) -> bool:
        """Whether every place still holds the very same object."""
        if not same(roots, self.roots):
            return False
        try:
            probed = list(map(call, self._probes))
        except ValueError:  # a cell was emptied
            return False
        return (
            same(probed, self._probed)
            and not any(map(len, self._empty))
            and same(list(chain.from_iterable(self._views)), self._viewed)
            and self._read_facts() == self._facts
        )

    def restore(self, stand_ins: Mapping[int, object] = {}) -> None:
        """Put everything back, with stand-ins for the objects that have these `id`s."""
        for _, _, holder, content in self.watched:
            wanted = [stand_ins.get(id(each), each) for each in content] if stand_ins else content
            if not same(holder.read(), wanted):
                holder.write(wanted)
        for function, misses in self._memos:
            if function.cache_info().misses != misses:
                function.cache_clear()

    @contextmanager
    def restoring(self, stand_ins: Mapping[int, object] = {}) -> Iterator[None]:
        """Has the stand-ins in place for a block, and then puts everything back."""
        try:
            try:
                if stand_ins:
                    self.restore(stand_ins)
                yield
            finally:
                self.restore()
        except BaseException:
            self.restore()  # again, in case an interrupt fell in the first
            raise

    def replace(self, number: int, value: object) -> None:
        """Put a value in place of an object that only one holder has."""
        self.roots = ()  # so that it is never taken for current, even if the old object returns
        old, changes = self.objects[number], Changes()
        for holder in holders_of(self.objects[self.routes[number][0]]):
            if any(each is old for each in holder.read()):
                changes.add(holder.write, [value if x is old else x for x in holder.read()])
        changes.add(self.objects.__setitem__, number, value)
        changes.apply()

    def number_of(self, tensor: torch.Tensor) -> int | None:
        """Returns the number of a tensor, or of one with the same elements, like its `.data`."""
        has_place = is_dense(tensor) and tensor.data_ptr()
        return self.numbers.get(
            id(tensor), self._places.get(_facts(tensor)[:-1]) if has_place else None
        )

    def name(self, number: int, *further: object) -> str:
        """Returns a dotted path to an object, such as `layers.0.cache`."""
        steps = list(further)
        while number >= 0:
            number, step = self.routes[number]
            steps.insert(0, step)
        spoken = (step for step in steps if type(step) in SCALARS and step not in _UNSPOKEN)
        return ".".join(map(str, spoken))

    def first_change(self) -> str:
        """Names something that is not as it was, such as `block.count`."""
        for owner, _, holder, old in self.watched:
            if not same(old, now := holder.read()):
                position = next((n for n, x in enumerate(now) if not same([x], old[n : n + 1])), 0)
                return self.name(owner, holder.label(now, position) if now else None)
        return "a Python object"

    def shapes(self) -> dict[str, torch.Size]:
        found = enumerate(self.objects)
        return {self.name(number): each.shape for number, each in found if is_dense(each)}

    def _watch(self, number: int, part: int, holder: Holder) -> list[object]:
        """Gives a holder's content, and remembers how to tell quickly whether it has changed."""
        # These are read first, so that a write by another thread in between counts as a change.
        views, probes = holder.quick()
        if views and isinstance(views[0], Sized) and not len(views[0]):
            self._empty.append(views[0])
        elif views:
            self._views += *views, _END
            self._viewed += chain(*views, _END)
        self._probes += probes
        self._probed += map(call, probes)
        self.watched.append(Watched(number, part, holder, content := holder.read()))
        return content

    def _read_facts(self) -> list[object]:
        return [*map(type, self.objects), *map(_facts, self._tensors)]

    def meet(self, value: object, parent: int, step: object) -> None:
        if (cls := type(value)) in SCALARS or cls is bytes:
            self.tokens += cls, repr(value) if cls is float else value
        elif is_value(value) or issubclass(cls, np.generic):
            self.tokens += cls, repr(value)
        else:
            self.uses[id(value)] += 1
            super().meet(value, parent, step)

    def _pin(self, value: object) -> None:
        """Makes an object's identity part of the key, in place of its content."""
        self.tokens.append(id(value))
        self._alive.append(value)

    def open(self, number: int, value: Any) -> None:
        if id(value) in self._skip:
            return
        cls: Any = type(value)
        if is_dense(value):
            self._tensors.append(value)
            facts = _facts(value)
            self.tokens += facts[1:], self._places.setdefault(facts[:-1], number)
            return
        holders, parts = [] if issubclass(cls, torch.Tensor) else holders_of(value), parts_of(value)
        if issubclass(cls, (type, ModuleType)) or (not holders and parts is None):
            self._pin(value)
        self.tokens.append((value.shape, value.dtype) if cls is np.ndarray else cls)
        if holders and is_record(cls) and not issubclass(cls, type):
            self.meet(cls, number, None)
        names = value.__code__.co_freevars if cls is FunctionType else ()
        for position, part in enumerate(parts or ()):
            step = names[position] if names else position if issubclass(cls, tuple) else None
            self.meet(part, number, step)
        # Of the hundreds of methods that a library's class may have, a call runs one.
        is_shallow = issubclass(cls, type) and is_library(value.__module__)
        for part, holder in enumerate(holders):
            content = self._watch(number, part, holder)
            self.tokens.append(_END)
            for position, each in enumerate(content):
                step = holder.label(content, position)
                if is_shallow and step != "forward" and type(each) not in SCALARS:
                    self._pin(each)
                else:
                    self.meet(each, number, step)
