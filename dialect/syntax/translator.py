"""Translating upstream's custom `ktdp` syntax to MLIR's generic form.

A translation is a list of pieces: spans of the user's text, and new text with the offset that is
to blame for it. So whatever MLIR says about the result can be traced back.
"""

import re
from collections.abc import Iterator

from ktir.dialect.syntax.grammar import RULES, Parser
from ktir.dialect.syntax.lexer import Span, TextError
from ktir.dialect.syntax.pieces import Aliased, NewText, Piece, Text

_CUSTOM = re.compile(
    r"""ktdp\.(?:
        (?<![\w$.%@^\#!]ktdp\.) \w
      | (?<=[\#!]ktdp\.) (?!
            access_tile\s*+<\s*+(?:tensor|!)
          | memory_space\s*+<\s*+"
          | runtime_arg\s*+<\s*+\w++\s*+,\s*+[-\d]
        )
    )""",
    re.VERBOSE,
)


def translate(code: str) -> list[Piece]:
    """The pieces of the translation: one span, if the code has no custom syntax."""
    aliases: list[Piece] = []
    pieces: list[Piece] = []
    for piece in _translate(code, Span(0, len(code))):
        if isinstance(piece, Aliased):
            name = NewText(f"#_set_at_{piece.span.start}", piece.span.start)
            aliases += [name, NewText(" = ", name.blame), piece.span, NewText("\n", name.blame)]
            piece = name
        pieces.append(piece)
    return aliases + pieces


def _translate(code: str, span: Span) -> Iterator[Piece | Aliased]:
    offset = span.start
    while found := _CUSTOM.search(code, offset, span.end):
        start = found.start() - (code[found.start() - 1 : found.start()] in ("#", "!"))
        parser = Parser(code, start, Span(offset, start))
        name = parser.next().text
        if name not in RULES and not parser.at("="):  # or it names an attribute of some op
            kind = {"#": "attribute", "!": "type"}.get(name[0], "op")
            raise TextError(start, f"the ktdp dialect has no {kind} '{name}'")
        text = RULES[name](parser) if name in RULES else name
        if parser.offset > span.end:
            raise TextError(start, f"did not expect '{name}' here")
        yield parser.before
        yield from _pieces(code, text, start)
        offset = parser.offset
    yield Span(offset, max(offset, span.end))


def _pieces(code: str, text: Text, blame: int) -> Iterator[Piece | Aliased]:
    match text:
        case str():
            yield NewText(text, blame)
        case NewText() | Aliased():
            yield text
        case Span():
            yield from _translate(code, text)
        case _:
            for part in text:
                yield from _pieces(code, part, blame)
