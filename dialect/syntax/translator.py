"""Translating custom syntax, ours and upstream's, to MLIR's generic form.

A translation is a list of pieces: spans of the user's text, and new text with the offset that is
to blame for it. So whatever MLIR says about the result can be traced back.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial

from ktir.dialect.syntax import device, grammar, intrinsics, ktir_grammar
from ktir.dialect.syntax.forms import FORMS
from ktir.dialect.syntax.grammar import Parser
from ktir.dialect.syntax.lexer import Span, TextError
from ktir.dialect.syntax.pieces import Aliased, NewText, Piece, Text
from ktir.dialect.syntax.values import Values
from ktir.dialect.upstream.spyreop import DF16, INTRINSICS

_CUSTOM = re.compile(
    rf"""ktdp\.(?:
        (?<![\w$.%@^\#!"]ktdp\.) \w
      | (?<=[\#!]ktdp\.) (?!
            access_tile\s*+<\s*+(?:tensor|!)
          | memory_space\s*+<\s*+"
          | runtime_arg\s*+<\s*+\w++\s*+,\s*+[-\d]
        )
    )
    | ktir\.(?:
        (?<![\w$.%@^\#!"\-]ktir\.) (?:{"|".join(name.removeprefix("ktir.") for name in FORMS)})
      | (?<=\#ktir\.) sticks
    ) (?![\w$.]|\s*+=)
    | spyreop\.(?<![\w$.%@^]spyreop\.) \w++ (?<!{re.escape(DF16)}) (?P<generic>"\s*+\()?
    | ktdf_arch\.(?<![\w$.%@^]ktdf_arch\.) \w++ (?P<generic_device>"\s*+\()?""",
    re.VERBOSE,
)
_RULES: dict[str, Callable[[Parser], Text]] = {
    **grammar.RULES,
    **dict.fromkeys(INTRINSICS, intrinsics.custom_intrinsic),
    **{f'"{name}"': intrinsics.generic_intrinsic for name in INTRINSICS},
    "#ktir.sticks": ktir_grammar.sticks,
    "#spyreop.compare_predicate": intrinsics.predicate,
    device.NAME: device.custom_device,
    f'"{device.NAME}"': device.generic_device,
}


def translate(text: str, code: str) -> list[Piece]:
    """The pieces of the translation: one span, if the text has no custom syntax.

    `code` is the text with nothing inside its strings.
    """
    aliases: list[Piece] = []
    pieces: list[Piece] = []
    translator = _Translator(text, code)
    for piece in translator.span(Span(0, len(code))):
        if isinstance(piece, Aliased):
            name = NewText(f"#_set_at_{piece.span.start}", piece.span.start)
            aliases += [name, NewText(" = ", name.blame), piece.span, NewText("\n", name.blame)]
            piece = name
        pieces.append(piece)
    if translator.unknown:
        raise translator.unknown
    return aliases + pieces


class _Translator:
    def __init__(self, text: str, code: str) -> None:
        self.text, self.code = text, code
        self.rules = _RULES | dict.fromkeys(FORMS, partial(ktir_grammar.operation, Values(code)))
        self.unknown: TextError | None = None
        """The first unknown type or attribute. It waits, since an unknown op explains more."""

    def span(self, span: Span) -> Iterator[Piece | Aliased]:
        offset = span.start
        while (start := self._next_name(offset, span.end)) is not None:
            parser = Parser(self.text, self.code, Span(offset, start))
            name = parser.name
            if name not in self.rules and not parser.at("="):  # or it names an attribute of some op
                if name[0] not in "#!":
                    raise _unknown(name, start)
                self.unknown = self.unknown or _unknown(name, start)
            text = self.rules[name](parser) if name in self.rules else name
            if parser.offset > span.end:
                raise TextError(start, f"did not expect '{name}' here")
            yield parser.before
            yield from self._pieces(text, start)
            offset = parser.offset
        yield Span(offset, max(offset, span.end))

    def _next_name(self, offset: int, end: int) -> int | None:
        """Where the next name that needs a rule starts, with its sigil or its quote."""
        for found in _CUSTOM.finditer(self.text, offset, end):
            start = found.start()
            before = self.code[start - 1 : start]
            if self.code[start] != " ":
                return start - (before in ("#", "!"))
            if before == '"' and found.lastgroup:  # the only strings that count are ops' names
                return start - 1
        return None

    def _pieces(self, text: Text, blame: int) -> Iterator[Piece | Aliased]:
        match text:
            case str():
                yield NewText(text, blame)
            case NewText() | Aliased():
                yield text
            case Span():
                yield from self.span(text)
            case _ if callable(text):
                yield from self._pieces(text(), blame)
            case _:
                for part in text:
                    yield from self._pieces(part, blame)


def _unknown(name: str, offset: int) -> TextError:
    kind, name = {"#": "attribute", "!": "type"}.get(name[0], "op"), name.strip('"')
    if name.lstrip("#!").startswith("ktdp."):
        return TextError(offset, f"the ktdp dialect has no {kind} '{name}'")
    return TextError(offset, f"the {kind} '{name}' is not supported")
