"""Refusing text on which MLIR's recursive parser or printer would crash or never finish.

Dumps run to many megabytes, so these checks use whole-text searches and arrays, not tokens.
"""

import re
from bisect import bisect_left

import numpy as np

from ktir.dialect.syntax.lexer import NOT_A_BRACKET, SUFFIX, TextError

MAX_SIZE = 256 << 20
"""Characters in a text."""

MAX_NESTING = 128
"""Brackets of any kind, regions included, that are open at once."""

MAX_OPERATORS = 200
"""Operators in one affine expression."""

MAX_ALIAS_NESTING = 400
"""How deep an alias may be, with the aliases in it written out."""

MAX_ALIAS_GROWTH = 4 << 20
"""Characters by which an alias, written out, may exceed the whole text."""

_NOT_A_BRACKET = re.compile(NOT_A_BRACKET)
_ALIAS = re.compile(rf"[#!]{SUFFIX}")
_DEFINITION = re.compile(rf"([#!](?>{SUFFIX}))\s*+=")
_TOP_LEVEL = re.compile(rf'{_DEFINITION.pattern}|%|\bmodule\b|\bfunc\.func\b|" *+"\s*+\(|\Z')
_INTEGER = r"-?\s*+(?:0x[0-9a-fA-F]{1,15}|\d{1,18})\s*+"
_DIMS_KEYWORDS = [re.compile(rf"{word}\s*+=") for word in ("dimensions", "permutation")]
_DIMS = re.compile(rf"\s*+\[\s*+(?:{_INTEGER}(?:,\s*+{_INTEGER})*+)?\]")
_ITERATORS = re.compile(r'iterator_types\s*+=(?!\s*+\[(?:\s*+" *+"\s*+,?)*+\s*+\])')
_NOT_A_KEYWORD = re.compile(r"(?:[{,]\s*|[\w$.%#!@^-])\Z")


def check_limits(code: str) -> None:
    """Check code that has neither comments nor anything inside its strings."""
    if not code.isascii():
        offset, stray = next((at, found) for at, found in enumerate(code) if not found.isascii())
        raise TextError(offset, f"unexpected character U+{ord(stray):04X} outside a string")
    # From here on, `<` and `>` are only brackets.
    plain = _NOT_A_BRACKET.sub(lambda found: "," * len(found[0]), code).encode()
    positions = _positions(plain, b"([{<)]}>")
    opens = np.isin(np.frombuffer(plain, np.uint8)[positions], list(b"([{<"))
    depths = np.cumsum(np.where(opens, 1, -1))
    depths -= np.minimum(np.minimum.accumulate(depths), 0)  # a stray closer earns no credit
    if (deep := np.flatnonzero(depths > MAX_NESTING)).size:
        raise TextError(int(positions[deep[0]]), f"brackets nest more than {MAX_NESTING} deep")
    _check_expressions(plain)
    _check_dims(code)
    _check_iterators(code)
    _check_aliases(code, positions.tolist(), [0, *depths.tolist()])


def _positions(code: bytes, characters: bytes) -> np.ndarray:
    table = bytes(byte in characters for byte in range(256))
    return np.flatnonzero(np.frombuffer(code.translate(table), np.bool_))


def _check_expressions(code: bytes) -> None:
    code = code.replace(b"mod", b"*  ").replace(b"div", b"*  ")
    operators = _positions(code, b"+-*")
    expression = np.searchsorted(_positions(code, b",=:[]{}<>"), operators)
    if (long := np.flatnonzero(expression[MAX_OPERATORS:] == expression[:-MAX_OPERATORS])).size:
        message = f"an affine expression has more than {MAX_OPERATORS} operators"
        raise TextError(int(operators[long[0]]), message)


def _check_dims(code: str) -> None:
    """The parsers of `linalg.reduce`, `broadcast` and `transpose` crash on a malformed list."""
    for found in (found for keyword in _DIMS_KEYWORDS for found in keyword.finditer(code)):
        is_keyword = not _NOT_A_KEYWORD.search(code, max(found.start() - 200, 0), found.start())
        if is_keyword and not _DIMS.match(code, found.end()):
            raise TextError(found.start(), "expected a list of integers, such as [1, 0]")


def _check_iterators(code: str) -> None:
    """The parser of `linalg.generic` crashes on an iterator that is not a string."""
    for found in _ITERATORS.finditer(code):
        brace = code.rfind("{", 0, found.start())
        in_generic_form = code[max(brace - 200, 0) : brace].rstrip().endswith(("<", ")"))
        if not in_generic_form:
            raise TextError(found.start(), 'expected a list of strings, such as ["parallel"]')


def _check_aliases(code: str, brackets: list[int], depths: list[int]) -> None:
    """`depths[n]` brackets are open after the first `n` of those at the offsets `brackets`."""
    nesting: dict[str, int] = {}
    size: dict[str, int] = {}
    for definition in _DEFINITION.finditer(code):
        name, start = definition[1], definition.end()
        first = bisect_left(brackets, start)
        if depths[first]:
            continue
        ends = (found.start() for found in _TOP_LEVEL.finditer(code, start))
        end = next((at for at in ends if not depths[bisect_left(brackets, at)]), len(code))
        used = [alias for alias in _ALIAS.findall(code, start, end) if alias in size]
        own = max(depths[first : bisect_left(brackets, end) + 1])
        nesting[name] = max(own, 1) + max((nesting[alias] for alias in used), default=0)
        size[name] = end - start + sum(size[alias] for alias in used)
        if nesting[name] > MAX_ALIAS_NESTING:
            raise TextError(definition.start(), f"aliases nest more than {MAX_ALIAS_NESTING} deep")
        if size[name] > len(code) + MAX_ALIAS_GROWTH:
            message = f"this alias stands for {size[name]} characters, which is too many"
            raise TextError(definition.start(), message)
