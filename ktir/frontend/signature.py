"""How a Python call maps to the tensors of `main`, and its results back."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ktir.errors import Error
from ktir.formats import Array
from ktir.frontend import trees
from ktir.frontend.tensors import (
    NUMPY_DTYPES,
    TORCH_DTYPES,
    CastTensor,
    as_host_tensor,
    to_torch,
    torch_dtype,
)
from ktir.frontend.trees import Tree
from ktir.host import HostTensor

_DTYPES = {dtype.name: dtype for dtype in TORCH_DTYPES}
_ADVICE = "compile again for these arguments, or compile without any to accept every shape"


class Input(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str
    """What the caller passes."""
    compiled: str
    """What `main` takes, which differs if the model was compiled in another dtype."""
    mutated: bool


def by_name(names: Sequence[str], args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments by name, so that it does not matter how each one was passed."""
    positional = {names[n] if n < len(names) else f"arg{n}": arg for n, arg in enumerate(args)}
    if twice := sorted(positional.keys() & kwargs.keys()):
        raise Error(f"{twice[0]} is given both by position and by name")
    return positional | kwargs


def call_key(args: Sequence[Any], kwargs: dict[str, Any]) -> Hashable:
    """Equal for calls that one compiled program can serve."""
    tensors, tree = trees.flatten((tuple(args), dict(sorted(kwargs.items()))))
    return trees.hashable(tree), tuple((tuple(x.shape), torch_dtype(x)) for x in tensors)


@dataclass(frozen=True)
class Signature:
    parameters: tuple[str, ...]
    """The names that arguments given by position have."""
    arguments: Tree
    inputs: tuple[Input, ...]
    results: Tree
    result_dtypes: tuple[str, ...]
    guards: tuple[str, ...] = ()
    """The lines that test for overflow. If there are any, `main` returns their verdicts last."""

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[HostTensor]:
        given, names = by_name(self.parameters, args, kwargs), self.arguments.keys
        if given.keys() != set(names):
            raise Error(
                f"the program was compiled for {len(names)} arguments ({', '.join(names)}), "
                f"but got {len(given)} ({', '.join(given)}); {_ADVICE}"
            )
        tensors, tree = trees.flatten({name: given[name] for name in names})
        _check_leaves(dict(self.arguments.paths()), dict(tree.paths()))
        checked = [_checked(*pair) for pair in zip(self.inputs, tensors, strict=True)]
        if any(input.mutated for input in self.inputs):
            _check_writes(self.inputs, [as_host_tensor(tensor).array() for tensor in tensors])
        return checked

    def unflatten(self, arrays: Sequence[Array], like_torch: bool) -> Any:
        if self.guards:
            *arrays, verdicts = arrays
            if failed := [line for line, ok in zip(self.guards, verdicts, strict=False) if not ok]:
                raise Error(
                    f"{failed[0]} met values that are not finite, and only its branch for finite "
                    "ones was compiled; use a wider dtype, or torch.compile(model, backend='ktir')"
                )
        # Equal results are computed once, but the caller may write to either.
        pairs = enumerate(zip(arrays, self.result_dtypes, strict=True))
        first = {id(array): n for n, array in reversed(list(enumerate(arrays)))}
        cast = [np.asarray(x).astype(_DTYPES[to], copy=first[id(x)] != n) for n, (x, to) in pairs]
        return trees.unflatten(self.results, [*map(to_torch, cast)] if like_torch else cast)

    def to_json(self) -> dict[str, Any]:
        return {
            "parameters": list(self.parameters),
            "arguments": trees.to_json(self.arguments),
            "inputs": [input._asdict() | {"shape": list(input.shape)} for input in self.inputs],
            "results": trees.to_json(self.results),
            "result_dtypes": list(self.result_dtypes),
            "guards": list(self.guards),
        }

    @classmethod
    def from_json(cls, described: Any) -> "Signature":
        try:
            signature = cls(
                tuple(map(str, described["parameters"])),
                trees.from_json(described["arguments"]),
                tuple(Input(**i | {"shape": tuple(i["shape"])}) for i in described["inputs"]),
                trees.from_json(described["results"]),
                tuple(described["result_dtypes"]),
                tuple(map(str, described.get("guards", ()))),
            )
            dtypes = {*signature.result_dtypes, *(d for i in signature.inputs for d in i[2:4])}
        except (TypeError, ValueError, LookupError, AttributeError, RecursionError) as error:
            raise Error(f"the saved signature is malformed: {error!r}") from None
        counts = [_count(signature.arguments), _count(signature.results)]
        if dtypes - _DTYPES.keys() or counts != [
            len(signature.inputs),
            len(signature.result_dtypes),
        ]:
            raise Error("the saved signature is malformed: its tensors do not match its trees")
        return signature


def _count(tree: Tree) -> int:
    return sum(leaf.kind == "tensor" for _, leaf in tree.paths())


def _describe(leaf: Tree | None) -> str:
    return "absent" if leaf is None else "a tensor" if leaf.kind == "tensor" else repr(leaf.value)


def _check_leaves(expected: dict[str, Tree], found: dict[str, Tree]) -> None:
    for path in expected | found:
        was, now = expected.get(path), found.get(path)
        # Saving a program loses its opaque constants, so any will do in their place.
        if was and now and (trees.hashable(was) == trees.hashable(now) or was == Tree(now.kind)):
            continue
        raise Error(f"{path} was {_describe(was)} at compile time, not {_describe(now)}; {_ADVICE}")
    if list(expected) != list(found):
        raise Error(f"expected the items in the order {', '.join(expected)}")


def _check_writes(inputs: Sequence[Input], arrays: Sequence[Array]) -> None:
    """The program works on copies, so a write would not show through another input."""
    for n, (input, array) in enumerate(zip(inputs, arrays, strict=True)):
        if not input.mutated:
            continue
        repeats = any(
            n > 1 and not step for n, step in zip(array.shape, array.strides, strict=True)
        )
        if (repeats and array.size) or not array.flags.writeable:
            raise Error(f"the model writes to {input.name}, which is not writable; pass a copy")
        for other in (m for m in range(len(arrays)) if m != n):
            if np.shares_memory(array, arrays[other]):
                shared = f"which shares memory with {inputs[other].name}"
                raise Error(f"the model writes to {input.name}, {shared}; pass a copy")


def _checked(input: Input, value: Any) -> HostTensor:
    shape, dtype = tuple(value.shape), NUMPY_DTYPES[torch_dtype(value)].name
    if shape != input.shape or dtype not in (input.dtype, input.compiled):
        raise Error(
            f"{input.name} must have shape {list(input.shape)} and dtype {input.dtype}, "
            f"but has shape {list(shape)} and dtype {dtype}; {_ADVICE}"
        )
    tensor = as_host_tensor(value)
    return tensor if dtype == input.compiled else CastTensor(tensor, _DTYPES[input.compiled])
