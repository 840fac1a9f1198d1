"""The table of operators: one record for each, with all that the compiler knows of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from fnmatch import fnmatchcase
from functools import cache
from inspect import signature
from typing import TypedDict, TypeVar, Unpack

from ktir.dialect.aten import Call
from ktir.passes.torch_to_ktir.dims import Dims
from ktir.passes.torch_to_ktir.tensor import Tensor

Lower = Callable[..., Tensor | Sequence[Tensor | None]]
Idiom = Callable[..., Tensor | None]
_Lower = TypeVar("_Lower", bound=Lower)


class Place(Enum):
    """What the host may do of an op, without a graph break, when it depends on an input."""

    INTEGERS = auto()
    """The host runs it if it takes integers and booleans to the same."""
    POSITIONS = auto()
    """The host also runs it on floats made of those: rotary angles, additive masks, counts."""
    DEVICE = auto()
    """The host never runs it, since it is the model's real work."""
    OUTER = auto()
    """The host runs this product only with one term in each sum, as of positions and angles."""
    RANDOM = auto()
    """The op draws random numbers, which the device cannot."""


@dataclass(frozen=True)
class Op:
    """The record of one operator. `lower` is its rule, if the device can run it."""

    lower: Lower | None = None
    lazy: bool = False
    """Whether the op only makes views or constants, so its rule also takes weights and integers."""
    narrow: bool = False
    """Whether the rule also takes and gives int8 and float8."""
    dims: Dims = Dims()  # noqa: RUF009
    """How the dims of the op's tensors relate, from which padding and sharding follow."""
    place: Place = Place.INTEGERS
    macs: Callable[[Call], int] | None = None
    """Counts the multiply-adds of a call, where they do not follow from `dims`."""
    linear: tuple[int, ...] = ()
    """The arguments whose elements the op only moves, adds or negates. Its rule can then work on
    large integers byte by byte."""

    @property
    def family(self) -> str:
        return self.lower.__module__.rpartition(".")[2] if self.lower else ""

    def result(self, *args: object, **extras: object) -> Tensor:
        """Call the lowering from another rule, for its first result."""
        first = self.apply(*args, **extras)[0]
        assert first is not None
        return first

    def apply(self, *args: object, **extras: object) -> Sequence[Tensor | None]:
        """Call the lowering, with those of the `extras` that it takes, and list its results."""
        assert self.lower is not None
        given = self.lower(*args, **{name: extras[name] for name in _keywords_of(self.lower)})
        return [given] if isinstance(given, Tensor) else given


class Facts(TypedDict, total=False):
    """The fields of `Op` that `rule` and `declare` take as keywords."""

    lazy: bool
    narrow: bool
    dims: Dims
    place: Place
    macs: Callable[[Call], int]
    linear: tuple[int, ...]


OPS: dict[str, Op] = {}
"""The records, by a name such as `aten.add.Tensor` or a pattern such as `aten.rand*`."""
IDIOMS: dict[str, list[Idiom]] = {}
_PATTERNS: list[str] = []


def op_named(name: str) -> Op:
    """Returns the record of an operator, which is blank if nothing is known."""
    name = name.removesuffix(".default")
    if name in OPS:
        return OPS[name]
    return next((OPS[pattern] for pattern in _PATTERNS if fnmatchcase(name, pattern)), Op())


def declare(*names: str, **facts: Unpack[Facts]) -> None:
    """State facts of ops that have no lowering, or add to those that `rule` has stated.

    A name with a `*` stands for the ops that match it and have no record of their own.
    """
    for name in map(_qualified, names):
        OPS[name] = replace(op_named(name), **facts)
        if "*" in name:
            _PATTERNS.append(name)


def rule(*names: str, **facts: Unpack[Facts]) -> Callable[[_Lower], _Lower]:
    """Register a function as the lowering of ops like `add.Tensor`, `prims.neg` or `mine::op`.

    It takes the op's arguments in the order of its schema: `Tensor`s, constants and tuples. If it
    has keyword-only parameters `out` or `builder`, they get the first result's shape and dtype,
    and the `Builder`. It gives a `Tensor` or a sequence of them, which are then rounded to the
    op's dtypes, or it raises `NoLowering` to leave the op to the host. So does None in place of
    a result, if anything reads that one.

    The keywords are the other fields of `Op`.
    """

    def register(lower: _Lower) -> _Lower:
        for name in map(_qualified, names):
            if (known := op_named(name)).lower:
                raise ValueError(f"{name} already has a rule in {known.family}")
            OPS[name] = replace(known, lower=lower, **facts)
        return lower

    return register


def idiom(name: str) -> Callable[[Idiom], Idiom]:
    """Register a shortcut for an op, which looks at the `producer`s of its operands.

    It is called as a rule with `out` is, and gives None to leave the op to its rule.
    """

    def register(lower: Idiom) -> Idiom:
        IDIOMS.setdefault(_qualified(name), []).append(lower)
        return lower

    return register


@cache
def _keywords_of(lower: Lower) -> list[str]:
    return [p.name for p in signature(lower).parameters.values() if p.kind is p.KEYWORD_ONLY]


def _qualified(name: str) -> str:
    return name.replace("::", ".") if "::" in name or name.startswith("prims.") else f"aten.{name}"
