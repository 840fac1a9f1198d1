"""Carrying a `ktdf_arch.device` declaration through MLIR as the text that it was written in."""

import re

from torch_mlir import ir

from ktir.dialect.syntax.grammar import Parser
from ktir.dialect.syntax.lexer import SYMBOL, Lexer, Span, without_strings
from ktir.dialect.syntax.pieces import Text, commas

NAME = "ktdf_arch.device"

_ALIAS = re.compile(r"(?<![\w$.\-])[#!][A-Za-z_][\w$]*+(?![.<])")
_KEPT = re.compile(r"\s*+\(\s*+\)\s*+\{\s*+text\b")
_PRINTED = re.compile(rf'^( *)"{re.escape(NAME)}"\(\) \{{.*?\btext = (\[.*)$', re.MULTILINE)


def custom_device(parser: Parser) -> Text:
    """`@name attributes {...}`, and then `import("file")` or a body."""
    parser.matching(SYMBOL, "the device's name")
    if parser.accept("attributes"):
        parser.group("{")
    if not parser.at("import", "{"):
        raise parser.expected("'import' or a body")
    parser.group("(" if parser.accept("import") else "{")
    return _kept(parser)


def generic_device(parser: Parser) -> Text:
    if _KEPT.match(parser.code, parser.offset):
        return parser.name
    parser.until(":")
    parser.expect(":", "(", ")", "->", "(", ")")
    return _kept(parser)


def _kept(parser: Parser) -> Text:
    parts: list[Text] = []
    offset = parser.before.end
    for alias in _ALIAS.finditer(parser.code, offset, parser.offset):
        parts += [_quoted(parser.text[offset : alias.start()]), Span(*alias.span())]
        offset = alias.end()
    parts.append(_quoted(parser.text[offset : parser.offset]))
    return [f'"{NAME}"() {{text = [', commas(parts), "]} : () -> ()"]


def _quoted(text: str) -> str:
    return '"' + re.sub(r'["\\\x00-\x1f]', lambda found: f"\\{ord(found[0]):02X}", text) + '"'


def with_devices(text: str) -> str:
    """A printed module, with each declaration as it was written."""

    def declaration(found: re.Match[str]) -> str:
        lexer = Lexer(without_strings(found[2]))
        parts = [found[2][slice(*s)] for s in lexer.enclosed("[", lambda: lexer.until(",", "]"))]
        parts[::2] = [ir.Attribute.parse(part).value for part in parts[::2]]
        return found[1] + "".join(parts)

    return _PRINTED.sub(declaration, text)
