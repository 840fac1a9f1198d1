"""What a model does to Python objects: noted while it is traced, and done again after each call.

`state["h"] = state["h"] + x` gives the graph one more result. The effect is the new content of
`state`, as a tree in which that result stands for the tensor.
"""

import copy
import gc
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView, Sequence, Set
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ktir.errors import Error, UnsupportedError
from ktir.frontend.calling import trees
from ktir.frontend.calling.backward import Dependence
from ktir.frontend.calling.places import Base, Place, memory_of, places_of
from ktir.frontend.calling.trees import Tree
from ktir.frontend.capture.aliasing import last_writes
from ktir.frontend.capture.recording import Originals, as_traced, is_traced, untraced
from ktir.frontend.fx_passes.functional import storages
from ktir.frontend.python_state.mutable_slots import holders_of, is_record
from ktir.frontend.python_state.snapshot import TRACING, Snapshot, Watched, is_dense, same
from ktir.frontend.tensors import to_numpy, to_torch
from ktir.support.changes import Changes
from ktir.support.python_objects import Holder

_DERIVED = ("_flat_weights", "_flat_weight_refs")
"""A recurrent layer makes these again whenever it finds other weights, as it does in a trace."""

_COPIED = (set, deque, bytearray, np.ndarray)

_CLOSED = (MappingView, BaseException)
"""A snapshot does not see what these refer to."""


class Effect(NamedTuple):
    """One write to a Python object, which gives one of its holders a new content."""

    name: str
    target: Tree
    """An "argument" or a "state"."""
    part: int
    """Which of the target's holders gets the content."""
    content: Tree

    @property
    def is_on_model(self) -> bool:
        return self.target.kind == "state"

    def to_json(self) -> list[object]:
        if not trees.survives_json(self.content):
            raise Error(f"the model puts an object in {self.name} that a saved program cannot make")
        return [self.name, trees.to_json(self.target), self.part, trees.to_json(self.content)]

    @classmethod
    def from_json(cls, described: Any) -> "Effect":
        name, target, part, content = described
        return cls(str(name), trees.from_json(target), int(part), trees.from_json(content))


@dataclass(eq=False)
class Binding:
    """The objects that a trace's numbers stand for. Any snapshot with the same key will do."""

    snapshot: Snapshot
    baked: dict[int, bytes] = field(default_factory=dict)
    """The tensors whose values Python read during the trace, and those values."""
    draws: bool = False
    """Whether the trace holds random numbers, and so is good for only one call."""
    neighbours: dict[tuple[int, int], int | None] = field(default_factory=dict)
    """Tensors that share the storage of a result, in pairs, with how far apart they begin."""
    dependence: Dependence | None = None

    def fits(self, snapshot: Snapshot) -> bool:
        """Tells whether the trace also holds for the objects of another snapshot."""
        values = {n: to_numpy(snapshot.objects[n]).tobytes() for n in self.baked}
        apart = {pair: _distance(snapshot, *pair) for pair in self.neighbours}
        return values == self.baked and apart == self.neighbours and not self.draws

    def get(self, number: int) -> Any:
        return self.snapshot.objects[number]

    def replace(self, number: int, value: object) -> None:
        """Puts a value in the place of the object that has this number."""
        with TRACING:
            self.snapshot.replace(number, value)


def _distance(snapshot: Snapshot, first: int, second: int) -> int | None:
    one, other = snapshot.objects[first], snapshot.objects[second]
    return other.data_ptr() - one.data_ptr() if storages(one) == storages(other) else None


class Recorder:
    """Notes what a model returns, and what it does to Python objects, during one trace.

    It is made inside the trace, just before the model runs on `arguments`. `finish` then takes the
    model's result, and `seal` ends the graph. A *successor* is a tensor that the model assigns in
    place of one of its own, as in `self.h = self.h + x`.
    """

    def __init__(
        self, snapshot: Snapshot, arguments: object, tree: Tree, closed_over: Originals
    ) -> None:
        self.outputs: list[torch.Tensor] = []
        self.effects: list[Effect] = []
        self.replaced: list[int] = []
        """Tensors of the state whose successors the graph gives as if it wrote to them."""
        self.returned: dict[int, int] = {}
        """For each output that is an argument, which one."""
        self.places: list[Place] = []
        self.joined: dict[int, int] = {}
        """For each of `replaced` whose successor is also an output, the number of that output."""
        self.neighbours: dict[tuple[int, int], int | None] = {}
        self.lasting = Counter[int]()
        """For each storage, how many tensors in it can be reached after the call."""
        self._snapshot, self._closed_over = snapshot, closed_over
        self._bases: list[Base] = []
        self._writes: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._made: set[int] = set()
        self._kept: dict[int, tuple[str, torch.Tensor]] = {}
        """The tensors that the model has put somewhere, each with the name of that place."""
        self._state = [each._replace(content=each.holder.read()) for each in snapshot.watched]
        self._known = {key: Tree("state", number) for key, number in snapshot.numbers.items()}
        for real, traced in zip(snapshot.watched, self._state, strict=True):
            for tensor, fake in zip(real.content, traced.content, strict=False):
                if fake is not tensor and isinstance(tensor, torch.Tensor):
                    assert isinstance(fake, torch.Tensor)
                    self._known[id(fake)] = self._known[id(tensor)]
                    self._bases.append(Base("state", self._known[id(tensor)].value, fake))
        self._nodes = list(trees.nodes(arguments, tree))
        self._arguments: list[Watched] = []
        for number, (_, value, node) in enumerate(self._nodes):
            if node.kind != "constant" and not trees.is_value(value):
                self._known[id(value)] = Tree("argument", number)
            if node.kind == "tensor":
                self._bases.append(Base("argument", number, value))
            for part, holder in enumerate(holders_of(value) if node.kind in trees.MUTABLE else ()):
                self._arguments.append(Watched(number, part, holder, holder.read()))

    def __enter__(self) -> "Recorder":
        return self

    def __exit__(self, *exception: object) -> None:
        self._undo()

    def finish(self, result: object, line_of: Callable[[torch.Tensor], str]) -> Tree:
        """Notes the outputs and the effects, undoes the effects, and returns the result's tree."""
        self.outputs, tree = trees.flatten(result, self._given)
        written = last_writes().keys()
        for number, tensor in enumerate(self.outputs):
            known = self._known.setdefault(id(tensor), Tree("output", number))
            if known.kind == "argument":
                self.returned[number] = known.value
        changed = [(each, self._read(each)) for each in self._state]
        changed = [
            (each._replace(content=[*each.content]), now)
            for each, now in changed
            if not same(each.content, now)
        ]
        self._writes = self._replacements(changed)
        for each, now in changed:
            self._note("state", each, now)
        for each in self._arguments:
            self._note("argument", each, each.holder.read())
        with untraced():
            self._refuse_kept_views(written)
            self._undo()
            self._locate([new for _, new in self._writes])
        for effect in self.effects:
            self._refuse_hidden_tensors(effect.content, effect.name, line_of)
        self._refuse_hidden_tensors(tree, "its result", line_of)
        return tree

    def seal(self) -> list[torch.Tensor]:
        """End the graph with the writes that stand for assignments, and give its outputs."""
        # Outputs may be views of what is about to be written.
        outputs = [torch.as_tensor(output).clone() for output in self.outputs]
        for old, new in [(old, new.clone()) for old, new in self._writes]:
            old.copy_(new)
        return outputs

    @property
    def views_arguments(self) -> bool:
        """Whether a place holds only for arguments with the strides that were traced."""
        places = enumerate(self.places)
        return any(place.kind == "argument" and n not in self.returned for n, place in places)

    def _locate(self, successors: Sequence[torch.Tensor]) -> None:
        """Note where the outputs lie. A successor that shares its memory becomes an output too."""
        given = [*self.outputs, *successors]
        bases = [*self._bases, *self._closed_over_bases(given)]
        sharing: dict[int, dict[tuple[str, int], Base]] = {}
        for base in bases:
            is_gone = base.kind == "state" and base.number in self.replaced
            if not is_gone and (memory := memory_of(base.tensor)) is not None:
                sharing.setdefault(memory, {}).setdefault((base.kind, base.number), base)
        self.lasting.update(sharing.keys())
        # An argument that is returned counts twice, since a copy of it could have been.
        distinct = {id(x): x for x in given}.values()
        traced = ([x, as_traced(x)] if is_dense(x) else x for x in distinct)
        self.lasting.update(memory for x in traced for memory in storages(x))
        for number, new in zip(self.replaced, successors, strict=True):
            position = next((n for n, x in enumerate(self.outputs) if x is new), None)
            if position is not None:
                self.joined[number] = position
            elif any(self.lasting[memory] > 1 for memory in storages(new)):
                self.joined[number] = len(self.outputs)
                self.outputs.append(new)
        firsts = {memory: next(iter(found.values())) for memory, found in sharing.items()}
        with untraced():  # where a view begins is not the model's to read, but is ours
            self.places = places_of(self.outputs, firsts)
        for memory in sharing.keys() & map(memory_of, self.outputs):
            first, *others = (base.number for base in sharing[memory].values())
            self.neighbours |= {(first, n): _distance(self._snapshot, first, n) for n in others}

    def _closed_over_bases(self, results: Sequence[torch.Tensor]) -> Iterable[Base]:
        """Yields the bases that the model reaches but does not own, such as a global tensor.

        The tracer makes no stand-ins for those ahead of the call, so `_bases` lacks them.
        """
        real = [(self._closed_over.original(x), x) for x in results if is_dense(x)]
        real += [(original, as_traced(x)) for original, x in real]
        for original, traced in (*self._closed_over.viewed, *real):
            if (number := self._snapshot.number_of(original)) is not None:
                yield Base("state", number, traced)

    def _undo(self) -> None:
        for _, _, holder, content in self._state:
            if not same(holder.read(), content):
                holder.write(content)

    def _given(self, value: object) -> Tree | None:
        """Returns a reference for a result that is an object among the arguments, such as a cache.

        The caller then gets that very object back, and not a copy.
        """
        known = self._known.get(id(value))
        is_argument = known and known.kind == "argument"
        return known if is_argument and not isinstance(value, torch.Tensor | tuple) else None

    def _read(self, watched: Watched) -> list[object]:
        """Returns a holder's present content, ignoring changes to what is in `_DERIVED`."""
        _, _, holder, old = watched
        now = holder.read()
        if isinstance(self._snapshot.objects[watched.owner], nn.RNNBase):
            for position, before in _kept_keys(holder, old, now):
                if holder.label(now, position) in _DERIVED:
                    now[position] = before
        return now

    def _replacements(
        self, changed: list[tuple[Watched, list[object]]]
    ) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Treats `self.h = value` as `self.h.copy_(value)`, where no other name would notice.

        Such state can stay on the device, and in a saved program. Returns each old tensor with its
        successor, and edits `changed` so that the assignment does not also count as an effect.
        """
        writes, snapshot = [], self._snapshot
        with untraced():
            after = Snapshot(snapshot.roots if changed else ())
        for (_, _, holder, content), now in changed:
            for position, old in _kept_keys(holder, content, now):
                new = now[position]
                if not isinstance(new, torch.Tensor) or new is old or not _are_alike(old, new):
                    continue
                number = self._known[id(old)].value
                if snapshot.uses[id(snapshot.objects[number])] == after.uses[id(new)] == 1:
                    writes.append((old, new))
                    self._kept[id(new)] = snapshot.name(number), new
                    self.replaced.append(number)
                    # The number will stand for the successor, so the old value is like any other.
                    was = next(n for n, each in enumerate(content) if each is old)
                    now[position] = content[was] = successor = object()
                    self._known[id(successor)] = self._known.pop(id(old))
        return writes

    def _note(self, kind: str, watched: Watched, now: list[object]) -> None:
        """Adds an effect for a holder, if its content has changed."""
        owner, part, holder, old = watched
        if same(old, now):
            return
        kept = {n for n, was in _kept_keys(holder, old, now) if was is now[n]}
        places = [n for n in range(len(now) // 2, len(now)) if holder.keyed and n not in kept]
        steps = [holder.label(now, n) for n in places[:1]]
        if kind == "state":
            name = self._snapshot.name(owner, *steps)
        else:
            name = ".".join(map(str, [self._nodes[owner][0], *steps]))
        if kind == "state" and isinstance(self._snapshot.objects[owner], FunctionType):
            self._made.clear()  # each function that names a global shows the same change to it
        _, content = trees.flatten(tuple(now), partial(self._leaf, name))
        self.effects.append(Effect(name, Tree(kind, owner), part, content))

    def _leaf(self, name: str, value: object) -> Tree | None:
        """Returns the leaf for a value in an effect, or None to have the value taken apart.

        A new tensor becomes one more output of the graph.
        """
        if id(value) not in self._known and isinstance(value, torch.Tensor):
            self._known[id(value)] = Tree("output", len(self.outputs))
            self.outputs.append(value)
        if known := self._known.get(id(value)):
            if known.kind == "output" and isinstance(value, torch.Tensor):
                self._kept[id(value)] = name, value
            return known
        if isinstance(value, list | dict):
            if id(value) in self._made:
                raise UnsupportedError(
                    f"the model keeps one new {type(value).__name__} in two places, "
                    f"such as {name}; make it in __init__"
                )
            self._made.add(id(value))
        cls: Any = type(value)
        is_plain = cls in trees.SCALARS or issubclass(cls, list | tuple | dict) or is_record(cls)
        return None if is_plain else Tree("opaque", value)

    def _refuse_kept_views(self, written: Set[int]) -> None:
        """Raises if the model keeps a view of a tensor that it writes to.

        The next call would write to one of two tensors that share memory, and be refused.
        """
        kept = [(name, x) for name, x in self._kept.values() if storages(x) & written]
        contents = (x for each in (*self._state, *self._arguments) for x in each.holder.read())
        tensors = (as_traced(x) for x in contents if isinstance(x, torch.Tensor))
        others = list(filter(is_traced, tensors)) if kept else []
        for name, view in kept:
            for whole in (*others, *(x for _, x in kept)):
                if whole is not view and storages(whole) == storages(view) and _is_whole(whole):
                    raise UnsupportedError(
                        f"the model keeps in {name} a view of a tensor that it writes to; "
                        "take the view anew in each call, or keep a clone"
                    )

    def _refuse_hidden_tensors(
        self, tree: Tree, name: str, line_of: Callable[[torch.Tensor], str]
    ) -> None:
        """Raises if a traced tensor is inside an object that the tree does not take apart.

        The caller would be left with the trace's own tensor, which has no values.
        """
        for whole in (x for x in _unopened(tree) if id(x) not in self._known):
            kind = type(whole).__name__
            if isinstance(whole, Iterator):
                raise UnsupportedError(f"the model keeps a new {kind} in {name}; use a list")
            inside = gc.get_referents(whole) if isinstance(whole, _CLOSED) else []
            with untraced():
                reached = Snapshot([whole, *inside], skip=self._known).objects
            for value in reached:
                if is_traced(value):
                    how = "as a key" if value is whole else f"inside a new {kind}"
                    raise UnsupportedError(
                        f"the model keeps a tensor{line_of(value)} in {name}, {how}; "
                        "keep it in a buffer, a list or a dictionary"
                    )


def _unopened(tree: Tree) -> Iterator[object]:
    """Yields the opaque leaves of a tree, and those of its keys that are objects."""
    if tree.kind == "opaque":
        yield tree.value
    yield from (key for key in tree.keys if type(key) not in (*trees.SCALARS, trees.Attribute))
    for child in tree.children:
        yield from _unopened(child)


def _kept_keys(holder: Holder, old: list[object], now: list[object]) -> list[tuple[int, Any]]:
    """Lists, for each key that was there before, its value's position in `now` and its old value.

    The content of a keyed holder is all its keys, followed by all its values.
    """
    if not holder.keyed:
        return []
    before, half = dict(zip(old, old[len(old) // 2 :], strict=False)), len(now) // 2
    return [(half + n, before[key]) for n, key in enumerate(now[:half]) if key in before]


def _is_whole(tensor: torch.Tensor) -> bool:
    return tensor.numel() * tensor.itemsize == tensor.untyped_storage().nbytes()


def _are_alike(old: object, new: torch.Tensor) -> bool:
    if not isinstance(old, torch.Tensor):
        return False
    return (old.shape, old.dtype) == (new.shape, new.dtype) and not old.requires_grad


def apply(
    effects: Sequence[Effect],
    arguments: Sequence[object],
    binding: Binding | None,
    outputs: Sequence[object],
    changes: Changes | None = None,
) -> None:
    """Do to the caller's objects what the model did to those of the trace."""
    state = binding.snapshot.objects if binding else []
    tables = {"argument": arguments, "state": state, "output": outputs}

    def resolve(for_model: bool, leaf: Tree) -> object:
        if leaf.kind == "opaque":
            return copy.copy(leaf.value) if isinstance(leaf.value, _COPIED) else leaf.value
        value = tables[leaf.kind][leaf.value]
        is_array = leaf.kind != "state" and isinstance(value, np.ndarray)
        return to_torch(value) if for_model and is_array else value

    def write(holder: Holder, content: list[object]) -> None:
        with TRACING:
            holder.write(content)

    own = Changes()
    for effect in effects:
        values = trees.unflatten(effect.content, (), partial(resolve, effect.is_on_model))
        holder = holders_of(resolve(False, effect.target))[effect.part]
        (changes or own).add(write, holder, list(values))
    own.apply()


def succeed(
    successors: Mapping[int, torch.Tensor], binding: Binding | None, changes: Changes | None
) -> None:
    """Put these very tensors in the state, where the program would leave copies of them."""
    own = Changes()
    if binding is not None:
        for number, successor in successors.items():
            (changes or own).add(binding.replace, number, successor)
    own.apply()
