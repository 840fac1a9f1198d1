"""Breaking long lines of MLIR, which may be broken between any two tokens."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from ktir.dialect.syntax.lexer import NOT_A_BRACKET, STRING

WIDTH = 160

_LONG = re.compile(rf"^.{{{WIDTH + 1},}}$", re.MULTILINE)
_PHRASE = re.compile(rf"(?=\S)(?:{STRING}|(?! : | -> |(?<=,) (?:!|tensor<|memref<)).)++")
_MARK = re.compile(
    rf"{STRING}|{NOT_A_BRACKET}|(?P<open>[(\[{{<])|(?P<close>[)\]}}>])|(?P<comma>, )"
)


def filled(parts: Sequence[str], first: str, rest: str) -> list[str]:
    """Lines with as many whole parts as fit, after the indent of the `first` or of the `rest`."""
    lines = [first + parts[0]]
    for part in parts[1:]:
        if len(lines[-1]) + len(part) < WIDTH:
            lines[-1] += f" {part}"
        else:
            lines.append(rest + part)
    return lines


def wrapped(text: str) -> str:
    return _LONG.sub(lambda found: "\n".join(_broken(found[0])), text)


def _broken(line: str) -> Iterator[str]:
    """Open up the widest list. Its items get a line each, unless they are all short.

    A line with no wide list is broken between its types.
    """
    cuts = max(_lists(line), key=lambda cuts: cuts[-1] - cuts[0], default=None)
    indent = line[: len(line) - len(line.lstrip())]
    inner = indent + "    "
    if not cuts or cuts[-1] - cuts[0] < WIDTH // 4:
        yield from filled(_PHRASE.findall(line), indent, inner)
        return
    items = [line[start:end].rstrip() for start, end in pairwise(cuts)]
    is_short = max(map(len, items)) < WIDTH // 4
    middle = filled(items, inner, inner) if is_short else [inner + item for item in items]
    for part in (line[: cuts[0]], *middle, indent + line[cuts[-1] :]):
        yield from _broken(part) if len(part) > WIDTH else [part]


def _lists(line: str) -> Iterator[list[int]]:
    """For each pair of brackets with commas between them: where each item starts, and the end."""
    unclosed: list[list[int]] = []
    for mark in _MARK.finditer(line):
        if mark["open"]:
            unclosed.append([mark.end()])
        elif mark["comma"] and unclosed:
            unclosed[-1].append(mark.end())
        elif mark["close"] and unclosed and len(cuts := unclosed.pop()) > 1:
            yield [*cuts, mark.start()]
