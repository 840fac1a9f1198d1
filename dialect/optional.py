"""Optional attributes. IRDL has none, and lets an op have any that it does not declare."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from difflib import get_close_matches
from types import UnionType
from typing import get_args

from torch_mlir import ir

from ktir.dialect.bindings import verifier
from ktir.errors import Error

TAGS = ("kernel", "loop", "memory", "plan")
"""What release 0.1.0 wrote as plain numbers and dictionaries."""

_reading_tags = ContextVar("reading_tags", default=False)


def checked(
    check: Callable[[ir.Operation], None], **optional: type[ir.Attribute] | UnionType
) -> "staticmethod[[ir.Operation], bool]":
    """An op's verifier, given the class of each of its optional attributes.

    An attribute that is not listed is an error, unless it has the prefix of another dialect.
    """

    def verify(op: ir.Operation) -> None:
        attributes, known = op.attributes, vars(type(op.opview)).get("__annotations__", {})
        for name in attributes:
            if name in TAGS and _reading_tags.get():
                continue
            if name in optional and not isinstance(attributes[name], optional[name]):
                raise Error(
                    f"expects {name} to be {_spelled(optional[name])}, not {attributes[name]}"
                )
            is_foreign = "." in name and not name.startswith("ktir.")
            if not (
                is_foreign or name in optional or name in known or name.endswith("SegmentSizes")
            ):
                near = get_close_matches(name, [*optional, *known], n=1)
                raise Error(f"has no attribute '{name}'" + "".join(f"; is it '{n}'?" for n in near))
        check(op)

    method = verifier(verify)
    vars(method.__func__)["optional"] = optional
    return method


@contextmanager
def reading_tags(allowed: bool) -> Iterator[None]:
    """MLIR verifies a module as it parses it, which is before it can be upgraded."""
    token = _reading_tags.set(allowed)
    try:
        yield
    finally:
        _reading_tags.reset(token)


def _spelled(kind: type[ir.Attribute] | UnionType) -> str:
    kinds: Sequence[type[ir.Attribute]] = get_args(kind) if isinstance(kind, UnionType) else [kind]
    names = (each.attr_name.removeprefix("builtin.") for each in kinds)
    return " or ".join(f"#{name}" if "." in name else f"of kind {name}" for name in names)
