"""The types of the SSA values that a text has defined so far, which its `ktir` ops may leave out.

These are a function's arguments and whatever `ktir` ops in their own syntax define. MLIR checks
each use against the definition, so a stale entry can cause an error but never a wrong module.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property

from ktir.dialect.syntax.arguments import SIGNATURE, written_arguments
from ktir.dialect.syntax.lexer import Lexer, Span, TextError, Token
from ktir.dialect.syntax.pieces import Text

MAX_TYPE = 1000
"""Characters in a type that is copied to each use."""

_RESULTS_BACKWARDS = re.compile(r"\s*+=(\s*+[\w$.:\-]++%(?:\s*+,\s*+[\w$.:\-]++%)*+)")


class Values:
    def __init__(self, code: str) -> None:
        self.code = code
        self.types: dict[str, Text] = {}
        self.function = 0
        self.yielded: Sequence[Text] | None = None
        """The types of the latest `ktir.yield`, until its region ends."""

    @cached_property
    def signatures(self) -> list[int]:
        return [found.end() for found in SIGNATURE.finditer(self.code)]

    def enter(self, offset: int) -> None:
        """Start afresh if the op at this offset is in a later function."""
        if (function := bisect_right(self.signatures, offset)) > self.function:
            self.function, self.types = function, {}
            for start, _ in written_arguments(self.code, self.signatures[function - 1]):
                lexer = Lexer(self.code, start)
                name = lexer.next().text
                if lexer.accept(":") and lexer.peek().kind in ("word", "type"):
                    self.define(name, lexer.term("a type"))

    def define(self, name: str, type: Text) -> None:
        text = self.code[type.start : type.end] if isinstance(type, Span) else ""
        if len(text) <= MAX_TYPE and "%" not in text:  # or copying it might never end
            self.types[name.removesuffix("#0")] = type

    def define_results(self, before: Span, types: Sequence[Text]) -> None:
        """Give types to the `%a, %b:2 =` with which the text before an op ends."""
        for name, type in zip(self._results(before), types, strict=False):
            self.define(name, type)

    def type_of(self, value: Token) -> Text:
        if (type := self.types.get(value.text.removesuffix("#0"))) is None:
            message = f"the type of {value.text} is not known here: define it first, or list"
            raise TextError(value.start, f"{message} the operands' types after ':'")
        return type

    def _results(self, before: Span) -> Iterator[str]:
        if found := _RESULTS_BACKWARDS.match(self.code[before.start : before.end][::-1]):
            for result in found[1][::-1].split(","):
                name, _, count = result.strip().partition(":")
                yield from (f"{name}#{n}" for n in range(int(count[:9]) if count.isdigit() else 1))
