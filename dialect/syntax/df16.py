"""Respelling `!spyreop.df16` as the float that stands in for it inside MLIR, and back.

A constant is rounded to DF16 here, since MLIR would round it to the stand-in first. One in hex is
an IEEE half's bits, as upstream has it: `0xFC00` is minus infinity, and so DF16's least value.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence

import numpy as np

from ktir.dialect.syntax.lexer import FLOAT, STRING, SUFFIX, Span, TextError
from ktir.dialect.syntax.pieces import NewText, Piece
from ktir.dialect.upstream.spyreop import DF16, DF16_STAND_IN
from ktir.machine.formats import DL16

_NAN, _HALF_NAN = "0x3FE00", "0x7E00"
_TYPE = rf"(?:(?:tensor|vector)\s*+<[\dx\s]*+)?+(?P<element>!{SUFFIX})"
_ALIAS = re.compile(rf"(?P<name>!{SUFFIX})\s*+=\s*+{_TYPE}")
_CONSTANT = re.compile(
    rf"(?:(?<![\w$.%@^#!\-])(?P<scalar>{FLOAT})|\bdense\s*+<\s*+(?P<dense>[^<>]*+)>)\s*+:\s*+{_TYPE}"
)
_DF16 = re.compile(rf"{re.escape(DF16)}(?![\w$.\-])")
_STAND_IN = re.compile(
    rf"""{STRING} | [%@^\#!]{SUFFIX}
      | (?P<nan>{_NAN}(?=>?\ :\ (?:\w+<[\dx]*)?{DF16_STAND_IN}))
      | (?P<type>(?:\b|(?<=[\d?*\]]x)){DF16_STAND_IN}\b(?!\s*=))""",
    re.VERBOSE,
)


def with_stand_in(code: str, pieces: Sequence[Piece]) -> list[Piece]:
    """The pieces of a translation, with DF16 and its constants respelled in their spans."""
    for found in _STAND_IN.finditer(code) if DF16_STAND_IN in code else ():
        if found["type"]:
            raise TextError(found.start(), f"Spyre has no type '{DF16_STAND_IN}'")
    edits = sorted(_edits(code)) if DF16 in code else []
    starts = [span.start for span, _ in edits]
    edited: list[Piece] = []
    for piece in pieces:
        if isinstance(piece, Span):
            for span, text in edits[slice(*(bisect_left(starts, end) for end in piece))]:
                edited += [Span(piece.start, span.start), NewText(text, span.start)]
                piece = Span(span.end, piece.end)
        edited.append(piece)
    return edited


def with_df16(text: str) -> str:
    """What MLIR printed, as upstream spells it."""
    if DF16_STAND_IN not in text:
        return text
    spellings: dict[str | None, str] = {"type": DF16, "nan": _HALF_NAN}
    return _STAND_IN.sub(lambda found: spellings.get(found.lastgroup, found[0]), text)


def _edits(code: str) -> Iterator[tuple[Span, str]]:
    for found in _DF16.finditer(code):
        yield Span(*found.span()), DF16_STAND_IN
    names = {DF16}
    for alias in _ALIAS.finditer(code):
        if alias["element"] in names:
            names.add(alias["name"])
    for found in _CONSTANT.finditer(code):
        if found["element"] in names:
            span = Span(*found.span("scalar" if found["scalar"] else "dense"))
            yield span, _rounded(code[span.start : span.end].strip(), span.start)


def _rounded(literal: str, offset: int) -> str:
    if re.fullmatch("0x[0-9a-fA-F]{1,4}", literal):
        number = np.array(int(literal, 16), np.uint16).view(np.float16)
    elif re.fullmatch(FLOAT, literal) and "x" not in literal:
        number = np.array(float(literal))
    else:
        raise TextError(offset, f"expected one number of 16 bits for a constant of {DF16}")
    value = float(DL16.decode(DL16.encode(number)))
    return _NAN if np.isnan(value) else f"{value:.9e}"
