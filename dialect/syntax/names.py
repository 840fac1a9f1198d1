"""Respelling printed SSA names in the plainest way, which is all that some consumers read."""

import re
from collections.abc import Iterable, Sequence
from itertools import count

from ktir.dialect.syntax.lexer import STRING, SUFFIX

_FUNCTION = re.compile(r"^(?= *func\.func )", re.MULTILINE)
_NAME = re.compile(rf"{STRING}|%(?P<name>{SUFFIX})(?:#(?P<result>\d+)|:(?P<results>\d+))?")


def with_plain_names(text: str, arguments: Iterable[Sequence[str]]) -> str:
    """Start each name with a letter, name each result, and give each function's arguments theirs.

    `%7` becomes `%v7`, and `%x:2` becomes `%x_0, %x_1`.
    """
    preamble, *functions = _FUNCTION.split(text)
    scopes = zip([preamble, *functions], [(), *arguments], strict=True)
    return "".join(_NAME.sub(_Scope(names).respell, part) for part, names in scopes)


class _Scope:
    def __init__(self, arguments: Sequence[str]) -> None:
        self.taken = set(arguments)
        self.spellings = {f"arg{position}": name for position, name in enumerate(arguments)}

    def respell(self, found: re.Match[str]) -> str:
        name, result, results = found.group("name", "result", "results")
        if name is None:
            return found[0]
        if results:
            return ", ".join(self._spelling(f"{name}#{each}") for each in range(int(results)))
        return self._spelling(f"{name}#{result}" if result else name)

    def _spelling(self, name: str) -> str:
        if name not in self.spellings:
            stem = re.sub(r"\W", "_", name.lstrip("$"))
            stem = stem if stem[:1].isalpha() else f"v{stem}"
            candidates = (f"{stem}_{number}" if number else stem for number in count())
            self.spellings[name] = next(each for each in candidates if each not in self.taken)
            self.taken.add(self.spellings[name])
        return f"%{self.spellings[name]}"
