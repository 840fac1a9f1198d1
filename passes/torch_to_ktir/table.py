"""The table of lowering rules, by ATen op."""

from collections.abc import Callable
from dataclasses import dataclass
from inspect import signature
from typing import Any, TypeVar

Lower = TypeVar("Lower", bound=Callable[..., Any])


@dataclass(frozen=True)
class Rule:
    lower: Callable[..., Any]
    extras: tuple[str, ...]
    lazy: bool
    narrow: bool

    @property
    def family(self) -> str:
        return self.lower.__module__.rpartition(".")[2]


RULES: dict[str, Rule] = {}
IDIOMS: dict[str, list[Callable[..., Any]]] = {}


def rule(*names: str, lazy: bool = False, narrow: bool = False) -> Callable[[Lower], Lower]:
    """Register a function as the lowering of ops like `add.Tensor`, `prims.neg` or `mine::op`.

    It takes the op's arguments in the order of its schema: `Tensor`s, constants and tuples. If it
    has keyword-only parameters `out` or `builder`, they get the first result's shape and dtype,
    and the `Builder`. It gives a `Tensor` or a sequence of them, which are then rounded to the
    op's dtypes, or it raises `NoLowering` to leave the op to the host. So does None in place of
    a result, if anything reads that one.

    A `lazy` rule only makes views or constants, so it also runs on weights and integers.
    A `narrow` rule also takes and gives int8 and float8.
    """

    def register(lower: Lower) -> Lower:
        parameters = signature(lower).parameters.values()
        extras = tuple(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)
        for name in names:
            is_qualified = "::" in name or name.startswith("prims.")
            qualified = name.replace("::", ".") if is_qualified else f"aten.{name}"
            if qualified in RULES:
                raise ValueError(f"{qualified} already has a rule in {RULES[qualified].family}")
            RULES[qualified] = Rule(lower, extras, lazy, narrow)
        return lower

    return register


def idiom(name: str) -> Callable[[Lower], Lower]:
    """Register a shortcut for an op, which looks at the `producer`s of its operands.

    It is called as a rule with `out` is, and gives None to leave the op to its rule.
    """

    def register(lower: Lower) -> Lower:
        IDIOMS.setdefault(f"aten.{name}", []).append(lower)
        return lower

    return register
