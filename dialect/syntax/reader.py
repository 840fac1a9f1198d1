"""The one way in for MLIR text, whether it is in a custom syntax or in the generic form."""

import codecs
import os
import re
from bisect import bisect_right
from functools import cached_property
from itertools import accumulate

from torch_mlir import ir

from ktir.dialect.bindings import attribute_of
from ktir.dialect.locations import source_of
from ktir.dialect.optional import reading_tags
from ktir.dialect.syntax.arguments import name_arguments, written_names
from ktir.dialect.syntax.df16 import with_df16, with_stand_in
from ktir.dialect.syntax.lexer import Span, TextError, without_comments, without_strings
from ktir.dialect.syntax.limits import MAX_SIZE, check_limits
from ktir.dialect.syntax.translator import translate
from ktir.dialect.upgrade import holds_tags, upgrade
from ktir.errors import Error

_MARKS = {
    codecs.BOM_UTF32_LE: "UTF-32",
    codecs.BOM_UTF32_BE: "UTF-32",
    codecs.BOM_UTF16_LE: "UTF-16",
    codecs.BOM_UTF16_BE: "UTF-16",
}
_PARSED = "-"
"""The file name that MLIR gives to a string."""


def read_text(path: str | os.PathLike[str]) -> str:
    """A file's text, without a byte-order mark and with `\\n` for each line end."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_SIZE + 1)
    except (OSError, ValueError) as error:
        raise Error(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if len(data) > MAX_SIZE:
        raise Error(f"cannot read {path}: it is larger than {MAX_SIZE >> 20} MiB")
    if data.startswith(b"ML\xefR"):
        raise Error(f"cannot read {path}: it is MLIR bytecode, not text")
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "UTF-8")
    try:
        text = _normalized(data.decode(encoding))
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise Error(f"{path}:{line}: error: not valid {encoding}; save the file as UTF-8") from None
    if "\0" in text:
        raise Error(f"cannot read {path}: it has zero bytes, so it is not UTF-8 text")
    return text


def read_upstream(text: str, filename: str = "<text>") -> ir.Module:
    """Parse and verify a module, inside `mlir_context()`.

    Errors, and ops without a location of their own, point into `text`. A failure raises
    `ktir.Error`. As with MLIR's own parser, the context's diagnostic handlers see it first if the
    context has `emit_error_diagnostics` set.
    """
    source = _Source(_normalized(text), filename)
    try:
        translation = source.translate()
        with reading_tags(has_tags := holds_tags(source.code)):
            module = _parse(translation)
    except TextError as error:
        raise _failure([(source.location(error.offset), str(error))], []) from None
    except ir.MLIRError as error:
        found = error.error_diagnostics
        notes = [note for each in found for note in each.notes]
        raise _failure(
            [(source.trace(each.location), with_df16(each.message)) for each in found]
            or [(source.location(0), "MLIR's parser refused the text and gave no reason")],
            [(source.trace(note.location), with_df16(note.message)) for note in notes],
        ) from None
    source.relocate(module.operation)
    if has_tags:
        upgrade(module.operation)
    return module


def _normalized(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _parse(text: str) -> ir.Module:
    """Parse with the errors held back from handlers, since their locations are not yet right."""
    context = ir.Context.current
    emitting, context.emit_error_diagnostics = context.emit_error_diagnostics, False
    try:
        return ir.Module.parse(text)
    except UnicodeError:
        raise TextError(0, "a string in the text is not valid UTF-8") from None
    finally:
        context.emit_error_diagnostics = emitting


def _failure(errors: list[tuple[ir.Location, str]], notes: list[tuple[ir.Location, str]]) -> Error:
    if ir.Context.current.emit_error_diagnostics:
        for location, message in errors:
            location.emit_error(message)
    lines = [f"{_place(location)}: error: {message}" for location, message in errors]
    # An op in the generic form would only puzzle someone who wrote it in its own.
    lines += [
        f"{_place(at)}: note: {note}" for at, note in notes if "current operation" not in note
    ]
    return Error("\n".join(lines))


def _place(location: ir.Location) -> str:
    if isinstance(location, ir.FileLineColLoc):
        return f"{location.filename}:{location.start_line}:{location.start_col}"
    return str(source_of(location))


def _line_starts(text: str) -> list[int]:
    return [0, *(found.end() for found in re.finditer("\n", text))]


class _Source:
    """The user's text, its translation, and the way back from the second to the first."""

    def __init__(self, text: str, filename: str) -> None:
        self.text = text
        self.filename = filename.encode(errors="replace").decode()

    def translate(self) -> str:
        if len(self.text) > MAX_SIZE:
            raise TextError(0, f"the text is larger than {MAX_SIZE >> 20} MiB")
        text = without_comments(self.text)
        self.code = without_strings(text)
        check_limits(self.code)
        self.pieces = with_stand_in(self.code, translate(text, self.code))
        parts = [text[p.start : p.end] if isinstance(p, Span) else p.text for p in self.pieces]
        self.piece_starts = [0, *accumulate(map(len, parts[:-1]))]
        self.translation = "".join(parts)
        return self.translation

    @cached_property
    def lines(self) -> list[int]:
        return _line_starts(self.text)

    @cached_property
    def translated_lines(self) -> list[int]:
        return _line_starts(self.translation)

    def location(self, offset: int) -> ir.Location:
        line = bisect_right(self.lines, offset)
        return ir.Location.file(self.filename, line, offset - self.lines[line - 1] + 1)

    def trace(self, location: ir.Location) -> ir.Location:
        """The place in the user's text for one in the translation."""
        location = ir.Location.from_attr(location.attr)  # a diagnostic's is not downcast
        if not isinstance(location, ir.FileLineColLoc) or location.filename != _PARSED:
            return location
        line, column = location.start_line, location.start_col - 1
        if not 0 < line <= len(self.translated_lines):
            return ir.Location.file(self.filename, 0, 0)
        start = self.translated_lines[line - 1]
        if not self.translation.isascii():  # MLIR counts bytes
            before = self.translation[start : start + column].encode()[:column]
            column = len(before.decode(errors="ignore"))
        index = bisect_right(self.piece_starts, start + column) - 1
        piece, within = self.pieces[index], start + column - self.piece_starts[index]
        return self.location(piece.start + within if isinstance(piece, Span) else piece.blame)

    def relocate(self, module: ir.Operation) -> None:
        names = written_names(self.text, self.code)

        def visit(op: ir.Operation) -> ir.WalkResult:
            op.location = self.trace(op.location)
            for block in (block for region in op.regions for block in region.blocks):
                for argument in block.arguments:
                    argument.set_location(self.trace(argument.location))
            if op.name == "func.func":
                name_arguments(op, names.get(attribute_of(op, "sym_name"), []))
            return ir.WalkResult.ADVANCE

        module.walk(visit)
