"""How a Python call maps to the tensors of `main`, and its results back."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from ktir.errors import Error
from ktir.frontend.calling import trees
from ktir.frontend.calling.backward import refusing_backward
from ktir.frontend.calling.calls import Spec, by_name, describe
from ktir.frontend.calling.places import Place, rebuild
from ktir.frontend.calling.trees import Tree
from ktir.frontend.python_state import effects
from ktir.frontend.python_state.effects import Binding, Effect
from ktir.frontend.tensors import (
    NUMPY_DTYPES,
    TORCH_DTYPES,
    CastTensor,
    TensorLike,
    as_host_tensor,
    to_numpy,
    to_torch,
    torch_dtype,
)
from ktir.machine.formats import Array
from ktir.support.changes import Changes
from ktir.support.host import ArrayTensor, HostTensor

_DTYPES = {dtype.name: dtype for dtype in TORCH_DTYPES}
_MOST_FORMS = 16
_ADVICE = "compile again for these arguments, or compile without any to accept every shape"


class Input(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str
    """What the caller passes."""
    compiled: str
    """What `main` takes, which differs if the model was compiled in another dtype."""


@dataclass(frozen=True)
class Signature:
    """The arguments that a program was compiled for, and how to rebuild what the model returns.

    A call goes through `flatten`, then `main`, then `accept` and `unflatten`.
    """

    parameters: tuple[str, ...]
    """The names that arguments given by position have."""
    arguments: Tree
    inputs: tuple[Input, ...]
    results: Tree
    result_dtypes: tuple[str, ...]
    guards: tuple[str, ...] = ()
    """The lines that test for overflow. If there are any, `main` returns their verdicts last."""

    effects: tuple[Effect, ...] = ()
    """What the model does to Python objects. `main` returns their tensors after the results."""
    strides: tuple[tuple[int, ...], ...] | None = None
    """The strides of the inputs, if they decide what writes reach or what results view."""
    returned: dict[int, int] = field(default_factory=dict)
    """For each result that is an argument, as in `return x.add_(1)`, that argument's number."""
    places: tuple[Place, ...] = ()
    """Where the results lie in memory. A program that an old release saved has none."""
    joined: dict[int, int] = field(default_factory=dict)
    """For each tensor of the state that a result takes the place of, that result's number."""
    described: dict[str, str | None] | None = None
    """For a loaded program, what its tree of arguments no longer holds."""
    binding: Binding | None = field(default=None, compare=False)
    _matched: set[Hashable] = field(default_factory=set, init=False, compare=False, repr=False)
    """The forms of the calls that have matched. They differ in little but their strides."""

    def flatten(self, args: tuple[object, ...], kwargs: dict[str, object]) -> list[HostTensor]:
        """Checks a call's arguments, and returns their tensors as `main` takes them."""
        named = self._named(by_name(self.parameters, args, kwargs))
        tensors, tree = trees.flatten(named)
        specs = list(map(Spec.of, tensors))
        self.match(tree, specs)
        for input, spec, strides in zip(self.inputs, specs, self.strides or (), strict=False):
            if spec.strides != strides:
                raise Error(
                    f"what shares memory in the model depends on the strides of {input.name}, "
                    f"which were {list(strides)} at compile time, not {list(spec.strides)}; "
                    f"{_ADVICE}"
                )
        if self.effects:
            self._check_targets(list(trees.nodes(named, tree)))
        return [_cast(*pair) for pair in zip(self.inputs, tensors, strict=True)]

    def match(self, tree: Tree, specs: Sequence[Spec]) -> None:
        """Raise unless these arguments have the shapes and constants that were compiled for."""
        if self.described is not None:
            _check_described(self.described, describe(tree))
        if (form := (trees.hashable(tree), *specs)) in self._matched:
            return
        self._named(dict.fromkeys(tree.keys))
        _check_leaves(self.arguments, tree, is_loaded=self.binding is None)
        paths = (path for path, leaf in tree.paths() if leaf.kind == "tensor")
        found = sorted(zip(paths, specs, strict=True), key=lambda pair: pair[0])
        for input, (_, spec) in zip(sorted(self.inputs, key=_name), found, strict=True):
            _check_tensor(input, spec)
        if len(self._matched) >= _MOST_FORMS:
            self._matched.clear()
        self._matched.add(form)

    def accept(self, arrays: Sequence[Array]) -> None:
        """Raises if a verdict, which `main` returns last, says that a test for overflow failed."""
        verdicts = arrays[-1] if self.guards else ()
        if failed := [line for line, ok in zip(self.guards, verdicts, strict=False) if not ok]:
            raise Error(
                f"{failed[0]} met values that are not finite, and only its branch for finite "
                "ones was compiled; use a wider dtype, or torch.compile(model, backend='ktir')"
            )

    def unflatten(
        self,
        arrays: Sequence[Array],
        like_torch: bool,
        call: tuple[Sequence[object], dict[str, object]] | None = None,
        changes: Changes | None = None,
        weights: Mapping[str, HostTensor] | None = None,
    ) -> Any:
        """Builds what the model would return from the arrays that `main` has returned.

        Given the `call`, as `(args, kwargs)`, it also carries out the model's effects on Python
        objects, or adds them to `changes` to be done later.
        """
        arrays = arrays[:-1] if self.guards else arrays
        # Equal results are computed once, but the caller may write to either.
        pairs = enumerate(zip(arrays, self.result_dtypes, strict=True))
        first = {id(array): n for n, array in reversed(list(enumerate(arrays)))}
        cast = [np.asarray(x).astype(_DTYPES[to], copy=first[id(x)] != n) for n, (x, to) in pairs]
        given: dict[int, object] = {}
        if call is not None:
            named = self._named(by_name(self.parameters, *call))
            given = dict(enumerate(trees.parts(named)))
        tensors = list(map(to_torch, cast))
        moved = rebuild(tensors, self.places, partial(self._base_of, given, weights or {}))
        tensors = [moved.get(n, x) for n, x in enumerate(tensors)]
        plain = (to_numpy(moved[n]) if n in moved else x for n, x in enumerate(cast))
        outputs: list[object] = [*(tensors if like_torch else plain)]
        if call is not None:
            outputs = [given.get(self.returned.get(n, -1), x) for n, x in enumerate(outputs)]
            state = self.binding.snapshot.objects if self.binding else ()
            outputs = refusing_backward(
                outputs, given, state, self.binding.dependence if self.binding else None, changes
            )
            if self.effects:
                effects.apply(self.effects, [*given.values()], self.binding, outputs, changes)
            if self.joined:
                both = zip(outputs, tensors, strict=True)
                tensors = [x if torch.is_tensor(x) else y for x, y in both]
                successors = {number: tensors[n] for number, n in self.joined.items()}
                effects.succeed(successors, self.binding, changes)
        return trees.unflatten(
            self.results,
            outputs,
            lambda leaf: given.get(leaf.value) if leaf.kind == "argument" else leaf.value,
        )

    def _base_of(
        self, arguments: Mapping[int, object], weights: Mapping[str, HostTensor], place: Place
    ) -> Any:
        """Returns the tensor or array that a result is a view of, if this call has it at hand."""
        if place.kind == "argument":
            # Without `strides`, the result is the whole argument, which `returned` sees to.
            return arguments.get(place.number) if self.strides else None
        if self.binding is not None:
            return self.binding.get(place.number)
        if not isinstance(weight := weights.get(place.weight or ""), ArrayTensor):
            return None
        weight.private = False  # the caller can write to it from now on
        return weight.values

    def _named(self, given: dict[str, object]) -> dict[str, object]:
        if given.keys() != set(names := self.arguments.keys):
            raise Error(
                f"the program was compiled for {len(names)} arguments ({', '.join(names)}), "
                f"but got {len(given)} ({', '.join(given)}); {_ADVICE}"
            )
        return {name: given[name] for name in names}

    def _check_targets(self, nodes: list[tuple[str, object, Tree]]) -> None:
        """Raises if the call reaches a container that the model writes to in two ways.

        The trace had its own copy of each container, so it never saw the write by the other way.
        """
        counts = Counter(id(value) for _, value, _ in nodes)
        state = self.binding.snapshot.numbers if self.binding else {}
        for name, target, _, _ in self.effects:
            if target.kind == "argument":
                path, value, node = nodes[target.value]
                if node.kind != _flat(self.arguments)[target.value].kind:
                    raise Error(f"the model writes to {name}, so {path} cannot be a {node.kind}")
                is_shared = counts[id(value)] > 1 or id(value) in state
            else:
                assert self.binding is not None
                value = self.binding.get(target.value)
                is_shared = any(x is value and n.kind in trees.MUTABLE for _, x, n in nodes)
            if is_shared:
                raise Error(
                    f"the model writes to {name}, which it reaches in two ways; "
                    "pass each list, dictionary or object once, and none of the model's own"
                )

    def to_json(self) -> dict[str, object]:
        return {
            "parameters": list(self.parameters),
            "arguments": trees.to_json(self.arguments),
            "inputs": [input._asdict() | {"shape": list(input.shape)} for input in self.inputs],
            "results": trees.to_json(self.results),
            "result_dtypes": list(self.result_dtypes),
            "guards": list(self.guards),
            "effects": [effect.to_json() for effect in self.effects if not effect.is_on_model],
            "strides": self.strides,
            "returned": list(self.returned.items()),
            "places": self.places,
            "described": describe(self.arguments) if self.binding else self.described,
        }

    @classmethod
    def from_json(cls, described: Any) -> "Signature":
        try:
            signature = cls(
                tuple(map(str, described["parameters"])),
                trees.from_json(described["arguments"]),
                tuple(_input(**each) for each in described["inputs"]),
                trees.from_json(described["results"]),
                tuple(described["result_dtypes"]),
                tuple(map(str, described.get("guards", ()))),
                tuple(map(Effect.from_json, described.get("effects", ()))),
                None if (strides := described.get("strides")) is None else (*map(tuple, strides),),
                {int(n): int(argument) for n, argument in described.get("returned", ())},
                tuple(map(Place.from_json, described.get("places", ()))),
                {},
                None if (texts := described.get("described")) is None else dict(texts),
            )
            dtypes = {*signature.result_dtypes, *(d for i in signature.inputs for d in i[2:4])}
        except (TypeError, ValueError, LookupError, AttributeError, RuntimeError) as error:
            raise Error(f"the saved signature is malformed: {error!r}") from None
        if dtypes - _DTYPES.keys() or not signature._is_consistent():
            raise Error("the saved signature is malformed: its tensors do not match its trees")
        return signature

    def _is_consistent(self) -> bool:
        sizes = {"argument": len(_flat(self.arguments)), "output": len(self.result_dtypes)}
        targets = [effect.target for effect in self.effects]
        wholes = [self.results, *targets, *(effect.content for effect in self.effects)]
        references = [x for whole in wholes for x in _flat(whole) if x.kind in trees.REFERENCES]
        return (
            all(x.value in range(sizes.get(x.kind, 0)) for x in references)
            and all(target.kind == "argument" for target in targets)
            and len(self.places) in (0, len(self.result_dtypes))
            and _count(self.arguments) == len(self.inputs)
            and _count(self.results) <= len(self.result_dtypes)
        )


def _input(name: str, shape: list[int], dtype: str, compiled: str, mutated: object = None) -> Input:
    return Input(name, tuple(shape), dtype, compiled)


def _name(input: Input) -> str:
    return input.name


def _flat(tree: Tree) -> list[Tree]:
    return [tree, *(node for child in tree.children for node in _flat(child))]


def _count(tree: Tree) -> int:
    return sum(leaf.kind == "tensor" for _, leaf in tree.paths())


def _describe(leaf: Tree | None) -> str:
    return "absent" if leaf is None else "a tensor" if leaf.kind == "tensor" else repr(leaf.value)


def _check_leaves(compiled: Tree, given: Tree, is_loaded: bool) -> None:
    children = dict(zip(given.keys, given.children, strict=True))
    given = given._replace(keys=compiled.keys, children=tuple(children[k] for k in compiled.keys))
    expected, found = dict(compiled.paths()), dict(given.paths())
    for path in expected | found:
        was, now = expected.get(path), found.get(path)
        is_lost = is_loaded and was and now and was.kind == now.kind == "opaque"
        if is_lost or (was and now and trees.hashable(was) == trees.hashable(now)):
            continue
        raise Error(f"{path} was {_describe(was)} at compile time, not {_describe(now)}; {_ADVICE}")
    if list(expected) != list(found):
        raise Error(f"expected the items in the order {', '.join(expected)}")


def _check_described(expected: dict[str, str | None], found: dict[str, str | None]) -> None:
    for path in expected | found:
        was, now = expected.get(path, "something else"), found.get(path, "something else")
        if was is None:
            raise Error(
                f"{path} was an object that a saved program cannot recognise; "
                "have the model hold it, or pass tensors and plain values, and save again"
            )
        # A loaded program returns objects as records, and may be given those back.
        if was != now and not (was.startswith("a ") and path not in found):
            raise Error(f"{path} was {was} at compile time, not {now or 'this object'}; {_ADVICE}")


def _check_tensor(input: Input, spec: Spec) -> None:
    dtype = NUMPY_DTYPES[spec.dtype].name
    if spec.shape != input.shape or dtype not in (input.dtype, input.compiled):
        raise Error(
            f"{input.name} must have shape {list(input.shape)} and dtype {input.dtype}, "
            f"but has shape {list(spec.shape)} and dtype {dtype}; {_ADVICE}"
        )


def _cast(input: Input, value: TensorLike) -> HostTensor:
    tensor, dtype = as_host_tensor(value), _DTYPES[input.compiled]
    return tensor if torch_dtype(value) == TORCH_DTYPES[dtype] else CastTensor(tensor, dtype)
