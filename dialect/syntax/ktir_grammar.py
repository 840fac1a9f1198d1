"""The grammar of the `ktir` ops, as rules that give their generic form."""

import re
from collections.abc import Sequence

from ktir.dialect.bindings import to_attribute
from ktir.dialect.syntax.forms import CLAUSES, FORMS, REGIONS, Loops, number, read_sticks, word
from ktir.dialect.syntax.grammar import Parser
from ktir.dialect.syntax.lexer import SYMBOL, Span, TextError, Token
from ktir.dialect.syntax.pieces import NewText, Text, commas, segments, variables_text
from ktir.dialect.syntax.values import Values

MAX_LOOPS = 32
"""Well over what the verifier allows, which has the better message."""

_COUNTER = re.compile(r"t\d{1,2}")
_OPERATORS = ("+", "-", "*", "(", ")", "floordiv", "ceildiv", "mod")

Subscripts = list[list[Token]]
"""The tokens of each subscript of a tensor. An SSA value among them stands for the index."""


def sticks(parser: Parser) -> Text:
    return f"#ktir.layout<{to_attribute(read_sticks(parser))}>"


def operation(values: Values, parser: Parser) -> Text:
    return _Op(parser, values).generic()


class _Op:
    def __init__(self, parser: Parser, values: Values) -> None:
        self.parser, self.values, self.form = parser, values, FORMS[parser.name]
        self.operands: list[Token] = []
        self.attributes: dict[str, Text] = {}
        self.loops: Loops = ()
        self.index: tuple[Token, Subscripts] | None = None
        self.into: Token | None = None
        values.enter(parser.offset)

    def generic(self) -> Text:
        parser = self.parser
        if parser.name == "ktir.compute":
            self.attributes["opfunc"] = f'"{word(parser)}"'
            self.attributes |= segments(self.formula(), int(bool(self.index)), int(bool(self.into)))
        elif parser.name == "ktir.attention":
            self.formula()
        for part in self.form.head.split():
            self.part(part)
        if parser.name in REGIONS:
            return self.with_region()
        optional = {CLAUSES[name].keyword: name for name in self.form.optional.split()}
        while parser.at(*optional):
            self.clause(optional[parser.peek().text])
        parser.written |= parser.dictionary()
        types, results = self.signature()
        self.values.define_results(parser.before, results)
        if parser.name == "ktir.yield":
            self.values.yielded = types
        return parser.op(self.operands, types, results, self.attributes)

    def part(self, part: str) -> None:
        parser = self.parser
        if part == "%":
            self.operands.append(parser.value())
        elif part == "%*":
            self.operands += parser.separated(parser.value) if parser.peek().kind == "value" else []
        elif part in ("(%*)", "[%]"):
            written = part == "(%*)" or parser.at("[")
            self.operands += parser.enclosed(part[0], parser.value) if written else []
        elif part == "@":
            name = parser.matching(SYMBOL, "a function's name")
            self.attributes["callee"] = Span(parser.offset - len(name), parser.offset)
        elif part[0] == "$":
            self.clause(part[1:])
        else:
            parser.expect(part)

    def clause(self, name: str) -> None:
        keyword, read, _ = CLAUSES[name]
        if name in self.attributes:
            raise TextError(self.parser.peek().start, f"'{keyword}' is given twice")
        self.parser.expect(*keyword.split())
        self.attributes[name] = str(to_attribute(read(self.parser, self.loops)))

    def signature(self) -> tuple[Sequence[Text], Sequence[Text]]:
        """`: operands -> result`, without whichever side goes without saying."""
        parser, result = self.parser, self.form.result
        start = parser.peek().start
        types: Sequence[Text] | None = parser.types() if parser.accept(":") else None
        results: Sequence[Text] = [result] if result else []
        if result == "?":
            if types is not None:
                types, results = (types, parser.types()) if parser.accept("->") else (None, types)
            elif self.into:
                results = [self.values.type_of(self.into)]
            else:
                raise parser.expected("':' and the type of the result")
        if types is None:
            types = [self.values.type_of(operand) for operand in self.operands]
        if len(types) != len(self.operands):
            raise TextError(start, f"expected {len(self.operands)} types, but found {len(types)}")
        return types, results

    def with_region(self) -> Text:
        parser, values, before = self.parser, self.values, self.parser.before

        def carried() -> Token:
            argument = parser.value()
            parser.expect("=")
            self.operands.append(parser.value())
            return argument

        carries = parser.name == "ktir.time_loop" and parser.accept("carrying")
        arguments = parser.enclosed("(", carried) if carries else []
        types, _ = self.signature()
        if parser.accept("attributes"):
            parser.written |= parser.dictionary()
        start, end = parser.group("{")
        for argument, type in zip(arguments, types, strict=True):
            values.define(argument.text, type)
        values.yielded = None

        def results() -> Text:
            yielded, values.yielded = values.yielded, None
            if yielded is None:
                raise TextError(end - 1, "expected 'ktir.yield' before the end of the region")
            values.define_results(before, yielded)
            return commas(yielded)

        block = commas([name.span, ": ", type] for name, type in zip(arguments, types, strict=True))
        region = ["{ ^bb0(", block, "): ", Span(start + 1, end)]
        return parser.op(self.operands, types, [results], self.attributes, region)

    def formula(self) -> int:
        """Reads `(%x[i, j], c = 1.0) -> [i] for (i: 8, reduce j: 64)`, and counts its inputs."""
        parser = self.parser
        accesses: list[Subscripts] = []
        constants: dict[str, float] = {}

        def argument() -> None:
            if (token := parser.peek()).kind != "word":
                self.operands.append(parser.value())
                accesses.append(self.subscripts())
            elif token.text in constants:
                raise TextError(token.start, f"'{token.text}' is given twice")
            else:
                parser.expect(token.text, "=")
                constants[token.text] = number(parser)

        parser.enclosed("(", argument)
        self.into = parser.value() if parser.one_of("->", "into") == "into" else None
        inputs, result = len(accesses), self.subscripts()
        if self.index:
            self.operands.append(self.index[0])
            accesses.append(self.index[1])
        self.operands += [self.into] if self.into else []
        self.iteration_space()
        self.attributes["maps"] = ["[", commas(map(self.map, [*accesses, result])), "]"]
        if constants:
            self.attributes["constants"] = str(to_attribute(constants))
        return inputs

    def subscripts(self, indirect: bool = True) -> Subscripts:
        parser = self.parser

        def subscript() -> list[Token]:
            if parser.peek().kind == "value":
                index = parser.next()
                if self.index or not indirect:
                    raise TextError(index.start, "an op has one index operand at most")
                self.index = index, self.subscripts(indirect=False)
                return [index]
            tokens: list[Token] = []
            while not (tokens and parser.at(",", "]")):
                if parser.peek().kind not in ("word", "number") and not parser.at(*_OPERATORS):
                    raise parser.expected("a sum of loops, such as 2 * i + 1")
                tokens.append(parser.next())
            return tokens

        return parser.enclosed("[", subscript)

    def iteration_space(self) -> None:
        parser = self.parser
        sizes: dict[str, int] = {}
        reduced = []

        def loop() -> None:
            if parser.accept("reduce"):
                reduced.append(len(sizes))
            start, name = parser.peek().start, word(parser)
            if name in sizes or _COUNTER.fullmatch(name) or name in _OPERATORS:
                raise TextError(start, f"the name '{name}' is taken")
            if len(sizes) == MAX_LOOPS:
                raise TextError(start, f"an op cannot have more than {MAX_LOOPS} loops")
            parser.expect(":")
            sizes[name] = parser.integer()

        parser.expect("for")
        parser.enclosed("(", loop)
        self.loops = tuple(sizes)
        self.attributes["sizes"] = str([*sizes.values()])
        if reduced:
            self.attributes["reduced"] = str(reduced)

    def map(self, subscripts: Subscripts) -> Text:
        symbols = 0

        def variable(token: Token) -> Text:
            nonlocal symbols
            text = token.text
            if text in self.loops:
                text = f"d{self.loops.index(text)}"
            elif token.kind == "value" or _COUNTER.fullmatch(text):
                symbol = 0 if token.kind == "value" else int(text[1:]) + 1
                text, symbols = f"s{symbol}", max(symbols, symbol + 1)
            elif token.kind == "word" and text not in _OPERATORS:
                raise TextError(token.start, f"'{text}' is not a loop of this op, nor t0, t1...")
            return NewText(f"{text} ", token.start)

        results = commas([[variable(token) for token in tokens] for tokens in subscripts])
        variables = f"({variables_text(len(self.loops))})[{variables_text(symbols, 's')}]"
        return [f"affine_map<{variables} -> (", results, ")>"]
