"""Printing errors as MLIR does, and matching them with a test's `expected-error` comments."""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch_mlir import ir

from ktir.dialect.bindings import OpError, OpWarning
from ktir.dialect.locations import source_of
from ktir.errors import Error

_EXPECTED = re.compile(
    r"expected-(?P<severity>error|warning|note|remark)(?P<regex>-re)?\s*"
    r"(?:@(?P<where>[+-]\d+|above|below|unknown))?\s*\{\{(?P<text>.*)\}\}"
)


class Diagnostic(NamedTuple):
    severity: str
    message: str
    file: str = ""
    line: int = 0
    column: int = 0

    @classmethod
    def at(cls, location: ir.Location, severity: str, message: str) -> "Diagnostic":
        location = ir.Location.from_attr(location.attr)  # a diagnostic's own is not downcast
        _, file, line = source_of(location)
        column = location.start_col if isinstance(location, ir.FileLineColLoc) else 0
        return cls(severity, message, file, line, column)

    def render(self, filename: str, lines: list[str]) -> str:
        """Formats the message, with the line that it points to if that is in this file."""
        place = f"{self.file}:{self.line}:{self.column}" if self.file else filename
        text = f"{place}: {self.severity}: {self.message}"
        if self.file != filename or not 0 < self.line <= len(lines):
            return text
        line = lines[self.line - 1]
        return f"{text}\n{line}\n{'^':>{self.column}}" if len(line) < 400 else text


@contextmanager
def collecting(found: list[Diagnostic]) -> Iterator[None]:
    """Gather what the current context emits, and the error that ends the block if one does."""
    context = ir.Context.current

    def add(diagnostic: ir.Diagnostic | ir.DiagnosticInfo) -> bool:
        for each in (diagnostic, *diagnostic.notes):
            if not each.message.startswith("see current operation"):
                found.append(Diagnostic.at(each.location, each.severity.name.lower(), each.message))
        return True

    def show(warning: Warning | str, *details: Any) -> None:
        if isinstance(warning, OpWarning):
            found.append(Diagnostic.at(warning.location, "warning", warning.message))
        else:
            show_others(warning, *details)

    emitting, context.emit_error_diagnostics = context.emit_error_diagnostics, True
    try:
        with context.attach_diagnostic_handler(add), warnings.catch_warnings():
            warnings.simplefilter("always", OpWarning)
            show_others, warnings.showwarning = warnings.showwarning, show  # type: ignore[assignment]
            yield
    except (Error, ir.MLIRError) as error:
        for diagnostic in getattr(error, "error_diagnostics", ()):
            add(diagnostic)
        if not any(diagnostic.severity == "error" for diagnostic in found):
            if isinstance(error, OpError):
                found.append(Diagnostic.at(error.location, "error", error.message))
            else:
                found.append(Diagnostic("error", str(error)))
    finally:
        context.emit_error_diagnostics = emitting


def mismatches(found: list[Diagnostic], filename: str, lines: list[str]) -> list[Diagnostic]:
    """An error for each expectation that was not met, and each error that was not expected.

    A diagnostic about the whole module has no line, and meets an expectation on any.
    """
    unexpected, missing = list(found), []
    for comment, expected, matches in _expectations(filename, lines):
        candidates = (
            each
            for each in unexpected
            if each.severity == expected.severity
            and each.line in (0, expected.line)
            and matches(each.message)
        )
        if (match := next(candidates, None)) is not None:
            unexpected.remove(match)
        else:
            message = f'expected {expected.severity} "{expected.message}" was not produced'
            missing.append(Diagnostic("error", message, filename, comment, 1))
    return missing + [
        each._replace(severity="error", message=f"unexpected {each.severity}: {each.message}")
        for each in unexpected
        if each.severity != "note"
    ]


def _expectations(
    filename: str, lines: list[str]
) -> Iterator[tuple[int, Diagnostic, Callable[[str], object]]]:
    comments = {n: match for n, line in enumerate(lines, 1) if (match := _EXPECTED.search(line))}
    for number, comment in comments.items():
        where, line = comment["where"] or "0", number
        if step := {"above": -1, "below": 1}.get(where):
            while line in comments:
                line += step
        else:
            line = 0 if where == "unknown" else number + int(where)
        text = comment["text"]
        parts = re.split(r"\{\{(.*?)\}\}", text) if comment["regex"] else [text]
        try:
            pattern = re.compile("".join(p if n % 2 else re.escape(p) for n, p in enumerate(parts)))
        except re.error as error:
            raise Error(f"{filename}:{number}: invalid regular expression: {error}") from None
        yield number, Diagnostic(comment["severity"], text, filename, line), pattern.search
