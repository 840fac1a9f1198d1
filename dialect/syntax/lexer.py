"""MLIR's tokens, read on demand from any place in a text."""

import re
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from ktir.errors import Error

Item = TypeVar("Item")

SUFFIX = r"(?:\d+|[A-Za-z_$.\-][\w$.\-]*)"
"""What follows the sigil in the name of a value, a block or an alias."""

VALUE = rf"%{SUFFIX}(?:\#\d+)?"

SYMBOL = re.compile(rf'\s*+(@(?:{SUFFIX}|" *+"))')

FLOAT = r"-?(?:0x[0-9a-fA-F]++|\d++(?:\.\d*+(?:[eE][-+]?\d++)?)?)"

NOT_A_BRACKET = r'->|[<>]\s*+=(?!\s*+["#{\[])'
"""An arrow or a comparison, but not the end of the key in `#map<#key<1> = "value">`."""

STRING = r'"(?:[^"\\\n]++|\\.)*+"?'
_TOKEN = re.compile(
    rf"""\s*+(?:
        (?P<value>{VALUE})
      | (?P<attribute>\#{SUFFIX})
      | (?P<type>!{SUFFIX})
      | (?P<word>[A-Za-z_][\w$.]*)
      | (?P<number>0x[0-9a-fA-F]+|\d+)
      | (?P<string>{STRING})
      | (?P<punctuation>->|[<>=]=|.)
      | (?P<end>\Z)
    )""",
    re.VERBOSE,
)
_BRACKET = re.compile(NOT_A_BRACKET + r"|[()\[\]{}<>]")
_CLOSERS = {"(": ")", "[": "]", "{": "}", "<": ">"}


class TextError(Error):
    """An error at an offset in a text."""

    def __init__(self, offset: int, message: str) -> None:
        super().__init__(message)
        self.offset = offset


class Span(NamedTuple):
    start: int
    end: int


class Token(NamedTuple):
    kind: str
    text: str
    start: int
    end: int

    @property
    def span(self) -> Span:
        return Span(self.start, self.end)


def without_comments(text: str) -> str:
    """The text with spaces for its comments, so that every offset stays."""
    if "//" not in text:
        return text
    return re.sub(rf"({STRING})|//.*", lambda found: found[1] or " " * len(found[0]), text)


def without_strings(text: str) -> str:
    """The text with spaces inside its strings, so that a search finds only code."""
    return re.sub(STRING, lambda found: f'"{" " * len(found[0])}'[: len(found[0]) - 1] + '"', text)


class Lexer:
    """A cursor over code that has neither comments nor anything inside its strings."""

    def __init__(self, code: str, offset: int = 0) -> None:
        self.code = code
        self.offset = offset
        self._peeked: tuple[int, Token] | None = None

    def peek(self) -> Token:
        if self._peeked is None or self._peeked[0] != self.offset:
            found = _TOKEN.match(self.code, self.offset)
            assert found and found.lastgroup
            kind = found.lastgroup
            self._peeked = self.offset, Token(kind, found[kind], *found.span(kind))
        return self._peeked[1]

    def next(self) -> Token:
        token = self.peek()
        self.offset = token.end
        return token

    def at(self, *texts: str) -> bool:
        return self.peek().text in texts

    def accept(self, text: str) -> bool:
        return self.at(text) and bool(self.next())

    def expect(self, *texts: str) -> None:
        """Pass over these tokens, in order."""
        for text in texts:
            if not self.accept(text):
                raise self.expected(f"'{text}'")

    def one_of(self, *texts: str) -> str:
        if not self.at(*texts):
            raise self.expected(" or ".join(f"'{text}'" for text in texts))
        return self.next().text

    def expected(self, what: str) -> TextError:
        token = self.peek()
        found = "the end of the text" if token.kind == "end" else f"'{token.text[:40]}'"
        return TextError(token.start, f"expected {what}, but found {found}")

    def matching(self, pattern: re.Pattern[str], what: str) -> str:
        """Pass over what is not a single token, and give the pattern's first group."""
        if not (found := pattern.match(self.code, self.offset)):
            raise self.expected(what)
        self.offset = found.end()
        return found[1]

    def value(self) -> Token:
        if self.peek().kind != "value":
            raise self.expected("an SSA value")
        return self.next()

    def integer(self, least: int = -(2**63) + 1) -> int:
        start = self.peek().start
        sign = -1 if self.accept("-") else 1
        if self.peek().kind != "number":
            raise self.expected("an integer")
        digits = self.next().text
        number = sign * int(digits[:40], 16 if "x" in digits else 10)
        if len(digits) > 40 or not least <= number < 2**63:
            bound = f" of at least {least}" if least >= 0 else ""
            raise TextError(start, f"expected a 64-bit integer{bound}")
        return number

    def separated(self, item: Callable[[], Item]) -> list[Item]:
        """Reads one item or more, with commas between them."""
        items = [item()]
        while self.accept(","):
            items.append(item())
        return items

    def enclosed(self, opener: str, item: Callable[[], Item]) -> list[Item]:
        """Reads any number of items in brackets."""
        self.expect(opener)
        items = [] if self.at(_CLOSERS[opener]) else self.separated(item)
        self.expect(_CLOSERS[opener])
        return items

    def group(self, opener: str) -> Span:
        """Pass over a bracket, all that it holds, and its partner."""
        start = self.peek().start
        self.expect(opener)
        awaited = [_CLOSERS[opener]]
        for found in _BRACKET.finditer(self.code, self.offset):
            if found[0] in _CLOSERS:
                awaited.append(_CLOSERS[found[0]])
            elif len(found[0]) == 1 and (closer := awaited.pop()) != found[0]:
                raise TextError(found.start(), f"expected '{closer}', but found '{found[0]}'")
            if not awaited:
                self.offset = found.end()
                return Span(start, self.offset)
        raise TextError(start, f"this '{opener}' is never closed")

    def term(self, what: str) -> Span:
        """Pass over a type or an attribute that is a name, with or without `<parameters>`."""
        if self.peek().kind not in ("word", "type", "attribute"):
            raise self.expected(what)
        start = self.next().start
        if self.at("<"):
            self.group("<")
        return Span(start, self.offset)

    def until(self, *stops: str) -> Span:
        """Pass over tokens and groups, up to one of `stops`."""
        start = self.offset = self.peek().start
        while (token := self.peek()).text not in stops:
            if token.kind == "end" or token.text in _CLOSERS.values():
                raise self.expected(" or ".join(f"'{stop}'" for stop in stops))
            if token.text in _CLOSERS:
                self.group(token.text)
            else:
                self.next()
        return Span(start, self.offset)

    def dictionary(self) -> dict[str, Span]:
        """Reads each `name = value` in the braces that come next, if there are any."""
        entries: dict[str, Span] = {}
        for span in self.enclosed("{", lambda: self.until(",", "}")) if self.at("{") else ():
            key = Lexer(self.code, span.start).peek()
            if key.kind not in ("word", "string"):
                raise Lexer(self.code, span.start).expected("an attribute's name")
            name = key.text if key.kind == "word" else f'"{key.start}"'
            if entries.setdefault(name, span) != span:
                raise TextError(span.start, f"the attribute '{name}' is given twice")
        return entries
