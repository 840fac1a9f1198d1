"""The grammar of the `spyreop` ops, in upstream's custom syntax and in its generic one."""

import re

from ktir.dialect.syntax.grammar import Parser
from ktir.dialect.syntax.lexer import FLOAT, Span
from ktir.dialect.syntax.pieces import Text, commas
from ktir.dialect.upstream.spyreop import INTRINSICS, NUMERIC_CAST, PREDICATES

_NUMBER = re.compile(rf"\s*+({FLOAT})")


def custom_intrinsic(parser: Parser) -> Text:
    intrinsic, operands = INTRINSICS[parser.name], []
    attributes: dict[str, Text] = {}
    for word in intrinsic.words:
        if word == "%":
            operands.append(parser.value())
        elif word == "$predicate":
            parser.accept("#spyreop.compare_predicate")
            attributes["predicate"] = predicate(parser)
        elif word[0] == "$":
            attributes[word[1:]] = _number(parser)
        else:
            parser.expect(word)
    parser.written |= parser.dictionary()
    type: Text = intrinsic.types[0]
    if len(intrinsic.types) > 1:
        parser.expect(":")
        type = parser.type()
    result = type
    if parser.name == NUMERIC_CAST:
        parser.expect("->")
        result = parser.type()
    for name in attributes.keys() - {"predicate"}:
        attributes[name] = [attributes[name], " : ", type if name == "value" else "f32"]
    return parser.op(operands, [type] * len(operands), [result] * intrinsic.results, attributes)


def generic_intrinsic(parser: Parser) -> Text:
    """Upstream's `<{properties}>` become attributes, which are all that our ops can have."""
    operands = parser.group("(")
    if parser.accept("<"):
        parser.written |= parser.dictionary()
        parser.expect(">")
    entries = [*parser.written.values(), *parser.dictionary().values()]
    return [parser.name, operands, " {", commas(entries), "}"]


def predicate(parser: Parser) -> Text:
    parser.expect("<")
    name = parser.one_of(*PREDICATES)
    parser.expect(">")
    return f'"{name}"'


def _number(parser: Parser) -> Span:
    digits = parser.matching(_NUMBER, "a number")
    return Span(parser.offset - len(digits), parser.offset)
