"""Translating upstream's custom `ktdp` syntax to MLIR's generic form.

A translation is a list of pieces: spans of the user's text, and new text with the offset that is
to blame for it. So whatever MLIR says about the result can be traced back.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ktir.dialect.syntax.lexer import SUFFIX, Lexer, Span, TextError, Token

DYNAMIC = -(2**63)
"""MLIR's marker for a size or stride that an operand gives."""


class NewText(NamedTuple):
    text: str
    blame: int


class _Aliased(NamedTuple):
    """An integer set inside a type. MLIR would take the `>` of its `>=` for the type's end."""

    span: Span


Piece = Span | NewText

Text = str | Piece | _Aliased | Sequence["Text"]
"""What a rule returns. A span in it is translated in turn."""

_CUSTOM = re.compile(
    r"""ktdp\.(?:
        (?<![\w$.%@^\#!]ktdp\.) \w[\w$.]*+ (?!\s*+=)
      | (?<=[\#!]ktdp\.) (?!
            access_tile\s*+<\s*+(?:tensor|!)
          | memory_space\s*+<\s*+"
          | runtime_arg\s*+<\s*+\w++\s*+,\s*+[-\d]
        )
    )""",
    re.VERBOSE,
)
_ONE_RESULT = re.compile(rf"(?<![\w$.\-,])(%{SUFFIX})\s*=\s*\Z")
_STATIC_TENSOR = re.compile(r"tensor\s*<\s*((?:\d{1,18}\s*x\s*)*)(\w+)\s*>")
_MEMORY_SPACES = {"HBM": "global", "unspecified": "global", "LX": "ct_local"}


def translate(code: str) -> list[Piece]:
    """The pieces of the translation: one span, if the code has no custom syntax."""
    aliases: list[Piece] = []
    pieces: list[Piece] = []
    for piece in _translate(code, Span(0, len(code))):
        if isinstance(piece, _Aliased):
            name = NewText(f"#_set_at_{piece.span.start}", piece.span.start)
            aliases += [name, NewText(" = ", name.blame), piece.span, NewText("\n", name.blame)]
            piece = name
        pieces.append(piece)
    return aliases + pieces


def _translate(code: str, span: Span) -> Iterator[Piece | _Aliased]:
    offset = span.start
    while found := _CUSTOM.search(code, offset, span.end):
        start = found.start() - (code[found.start() - 1 : found.start()] in ("#", "!"))
        parser = _Parser(code, start, Span(offset, start))
        name = parser.next().text
        if name not in _RULES:
            kind = {"#": "attribute", "!": "type"}.get(name[0], "op")
            raise TextError(start, f"the ktdp dialect has no {kind} '{name}'")
        text = _RULES[name](parser)
        yield parser.before
        yield from _pieces(code, text, start)
        offset = parser.offset
    yield Span(offset, max(offset, span.end))


def _pieces(code: str, text: Text, blame: int) -> Iterator[Piece | _Aliased]:
    match text:
        case str():
            yield NewText(text, blame)
        case NewText() | _Aliased():
            yield text
        case Span():
            yield from _translate(code, text)
        case _:
            for part in text:
                yield from _pieces(code, part, blame)


def _commas(items: Iterable[Text]) -> Text:
    return [part for item in items for part in (", ", item)][1:]


def _segments(*sizes: int) -> dict[str, Text]:
    return {"operandSegmentSizes": _array("i32", sizes)}


def _array(element: str, numbers: Sequence[int]) -> str:
    return f"array<{element}{': ' * bool(numbers)}{', '.join(map(str, numbers))}>"


def _dims(count: int, prefix: str = "d") -> str:
    return ", ".join(f"{prefix}{position}" for position in range(count))


def _box(sizes: Sequence[int]) -> str:
    """The set of all of a view's coordinates, with a symbol for each dynamic size."""
    symbols = iter(range(len(sizes)))
    extents = [f"s{next(symbols)}" if size == DYNAMIC else size for size in sizes]
    bounds = [f"d{dim} >= 0, {extent} - d{dim} - 1 >= 0" for dim, extent in enumerate(extents)]
    variables = f"({_dims(len(sizes))})[{_dims(sizes.count(DYNAMIC), 's')}]"
    return f"affine_set<{variables} : ({', '.join(bounds)})>"


def _values(expressions: Iterable[Sequence[Token]]) -> dict[str, Token]:
    """The first use of each SSA value."""
    first: dict[str, Token] = {}
    for token in (token for tokens in expressions for token in tokens if token.kind == "value"):
        first.setdefault(token.text, token)
    return first


def _map(values: Sequence[str], expressions: Iterable[Sequence[Token]]) -> Text:
    """An affine map with a dim for each of the values that the expressions use."""
    dims = {name: f"d{position}" for position, name in enumerate(values)}
    results = [
        [NewText(f"{dims.get(token.text, token.text)} ", token.start) for token in tokens]
        for tokens in expressions
    ]
    return [f"affine_map<({_dims(len(values))}) -> (", _commas(results), ")>"]


def _unit_dims_dropped(full: str, reduced: str) -> str | None:
    """The reassociation between two tensor types that differ by unit dims alone."""
    source, result = _STATIC_TENSOR.fullmatch(full), _STATIC_TENSOR.fullmatch(reduced)
    if not source or not result or source[2] != result[2]:
        return None
    sizes, kept = ([int(size) for size in re.findall(r"\d+", t[1])] for t in (source, result))
    groups: list[list[int]] = [[] for _ in kept]
    matched = 0
    for dim, size in enumerate(sizes):
        if matched < len(kept) and size == kept[matched]:
            groups[matched].append(dim)
            matched += 1
        elif size != 1:
            return None
        elif groups:
            groups[min(matched, len(kept) - 1)].append(dim)
    return str(groups) if matched == len(kept) < len(sizes) else None


class _Parser(Lexer):
    """A rule for each op, type and attribute. Each starts just after the name."""

    def __init__(self, code: str, offset: int, before: Span) -> None:
        super().__init__(code, offset)
        self.name = self.peek().text
        self.before = before
        self.written: dict[str, Span] = {}

    def memory_space(self) -> Text:
        self.expect("<")
        kind = self.one_of("global", "ct_local")
        return self._memory_space(kind, "ct_id")

    def spyre_memory_space(self) -> Text:
        self.expect("<")
        return self._memory_space(_MEMORY_SPACES[self.one_of(*_MEMORY_SPACES)], "core")

    def _memory_space(self, kind: str, key: str) -> Text:
        core = -1
        if self.accept(","):
            self.expect(key, "=")
            core = self.integer(least=0)
        self.expect(">")
        return f'#ktdp.memory_space<"{kind}", {core}>'

    def access_tile(self) -> Text:
        return ["!ktdp.access_tile<tensor", self.group("<"), ">"]

    def tile_future(self) -> Text:
        return self._future()[0]

    def _future(self) -> tuple[Text, list[Span]]:
        self.expect("<")
        generic = self.at("[")
        if self.at("(", "["):
            partials = self.enclosed(self.peek().text, self.type)
            self.expect(",")
        else:
            partials = []
            while not partials or not self.at("groups"):
                partials.append(self.type())
                self.expect(",")
        groups = self.term("an integer set") if generic else self.keyword("groups")
        self.expect(">")
        alias = groups if self.code[groups.start] == "#" else _Aliased(groups)
        return ["!ktdp.tile_future<[", _commas(partials), "], ", alias, ">"], partials

    def runtime_arg(self) -> Text:
        self.expect("<")
        scalar, hints = self.type(), {"granularity": -1, "upperbound": -1}
        while (missing := [name for name in hints if hints[name] < 0]) and self.accept(","):
            name = self.one_of(*missing)
            self.expect("=")
            hints[name] = self.integer(least=1)
        self.expect(">")
        return ["!ktdp.runtime_arg<", scalar, *(f", {hint}" for hint in hints.values()), ">"]

    def get_compute_tile_id(self) -> Text:
        self.attributes_until(":")
        return self.op([], [], self.separated(self.type))

    def construct_memory_view(self) -> Text:
        offset = self.value()
        sizes, size_values = self.mixed_list("sizes")
        strides, stride_values = self.mixed_list("strides")
        self.attributes_until(":")
        attributes: dict[str, Text] = {
            "static_sizes": _array("i64", sizes),
            "static_strides": _array("i64", strides),
            **_segments(1, len(size_values), len(stride_values)),
        }
        if "coordinate_set" not in self.written:
            attributes["coordinate_set"] = _box(sizes)
        return self.op([offset, *size_values, *stride_values], [], [self.type()], attributes)

    def construct_distributed_memory_view(self) -> Text:
        self.expect("(")
        views, types = self.typed_values()
        self.expect(")")
        self.attributes_until(":")
        return self.op(views, types, [self.type()])

    def construct_access_tile(self) -> Text:
        base = self.value()
        subscripts = self.enclosed("[", self.expression)
        symbols = self.symbols()
        self.attributes_until(":")
        base_type = self.type()
        self.expect("->")
        attributes: dict[str, Text]
        if all(len(tokens) == 1 and tokens[0].kind == "value" for tokens in subscripts):
            indices, dims = [tokens[0] for tokens in subscripts], _dims(len(subscripts))
            identity = f"affine_map<({dims}) -> ({dims})>"
            attributes = {} if "base_map" in self.written else {"base_map": identity}
        else:
            values = _values(subscripts)
            indices, attributes = [*values.values()], {"base_map": _map([*values], subscripts)}
        attributes |= _segments(1, len(indices), len(symbols))
        return self.op([base, *indices, *symbols], [base_type], [self.tile_type()], attributes)

    def construct_indirect_access_tile(self) -> Text:
        self.expect("intermediate_variables")
        variables: list[str] = []
        for variable in self.enclosed("(", self.value):
            if variable.text in variables:
                raise TextError(variable.start, f"the variable {variable.text} is declared twice")
            variables.append(variable.text)
        base = self.value()
        subscripts = self.enclosed("[", self.subscript)
        symbols = self.symbols()
        self.attributes_until(":")
        views = [view for view, _ in subscripts if view]
        types = self.types_of([base, *views])
        self.expect("->")
        used = _values(tokens for _, expressions in subscripts for tokens in expressions)
        captured = {name: token for name, token in used.items() if name not in variables}
        maps = [_map([*captured, *variables], expressions) for _, expressions in subscripts]
        kinds = ["true" if view else "false" for view, _ in subscripts]
        attributes: dict[str, Text] = {
            "per_dim_subscript_kinds": ["[", _commas(kinds), "]"],
            "per_dim_subscript_maps": ["[", _commas(maps), "]"],
            **_segments(1, len(views), len(captured), len(symbols)),
        }
        operands = [base, *views, *captured.values(), *symbols]
        return self.op(operands, types, [self.tile_type()], attributes)

    def load(self) -> Text:
        tile = self.value()
        self.attributes_until(":")
        tile_type = self.tile_type()
        self.expect("->")
        return self.op([tile], [tile_type], [self.type()])

    def store(self) -> Text:
        data = self.value()
        self.expect(",")
        tile = self.value()
        self.attributes_until(":")
        data_type = self.type()
        self.expect(",")
        return self.op([data, tile], [data_type, self.tile_type()], [])

    def runtime_arg_extract(self) -> Text:
        kind = self.one_of("value", "granularity", "upperbound")
        self.expect("from")
        argument = self.value()
        self.attributes_until(":")
        argument_type = self.runtime_arg() if self.at("<") else self.type()
        self.expect("->")
        return self.op([argument], [argument_type], [self.type()], {"kind": f'"{kind}"'})

    def inter_tile_produce(self) -> Text:
        attributes = {"producer_tiles_per_group": self.keyword("producer_tiles_per_group")}
        self.written |= self.dictionary()
        if self.accept(":"):  # a draft repeated the partials' types here
            self.types()
        self.expect("->")
        return self.op([], [], [self.future_type()[0]], attributes, self.region())

    def inter_tile_reduce(self) -> Text:
        future, attributes = self.delivery()
        self.expect("identity", "(")
        identities, types = self.typed_values()
        self.expect(")")
        self.attributes_until(":")
        future_type, partials = self.future_type()
        self.expect("->")
        results, region = self.types(), self.region()
        operands, operand_types = [future, *identities], [future_type, *types]
        # A draft let the result drop unit dims. That is a reshape after the reduction.
        named = _ONE_RESULT.search(
            self.code, max(self.before.start, self.before.end - 999), self.before.end
        )
        if named and len(partials) == len(results) == 1:
            full, reduced = (self.code[start:end] for start, end in (*partials, *results))
            if groups := _unit_dims_dropped(full, reduced):
                self.before, whole = Span(self.before.start, named.start()), f"%.{named.start()}"
                op = self.op(operands, operand_types, partials, attributes, region)
                reshape = f"tensor.collapse_shape {whole} {groups} : {full} into {reduced}"
                return [f"{whole} = ", op, f" {named[1]} = {reshape}"]
        return self.op(operands, operand_types, results, attributes, region)

    def inter_tile_consume(self) -> Text:
        future, attributes = self.delivery()
        self.attributes_until(":")
        future_type, _ = self.future_type()
        self.expect("->")
        return self.op([future], [future_type], self.types(), attributes)

    def terminator(self) -> Text:
        self.written |= self.dictionary()
        if self.peek().kind != "value":
            return self.op([], [], [])
        return self.op(*self.typed_values(), [])

    def op(
        self,
        operands: Sequence[Token],
        types: Sequence[Text],
        results: Sequence[Text],
        attributes: Mapping[str, Text] | None = None,
        region: Span | None = None,
    ) -> Text:
        """The generic form. Operands past the end of `types` are indices."""
        entries = [[f"{name} = ", value] for name, value in (attributes or {}).items()]
        return [
            [f'"{self.name}"(', _commas(operand.span for operand in operands), ")"],
            [" (", region, ")"] if region else "",
            [" {", _commas([*entries, *self.written.values()]), "} : ("],
            _commas([*types, *["index"] * (len(operands) - len(types))]),
            [") -> (", _commas(results), ")"],
        ]

    def attributes_until(self, separator: str) -> None:
        self.written |= self.dictionary()
        self.expect(separator)

    def keyword(self, name: str) -> Span:
        self.expect(name, "=")
        return self.term("an integer set")

    def region(self) -> Span:
        if self.accept("attributes"):
            self.written |= self.dictionary()
        region = self.group("{")
        self.written |= self.dictionary()
        return region

    def type(self) -> Span:
        return self.term("a type")

    def types(self) -> list[Span]:
        return self.enclosed("(", self.type) if self.at("(") else self.separated(self.type)

    def types_of(self, values: Sequence[Token]) -> list[Span]:
        types = self.separated(self.type)
        if len(types) != len(values):
            message = f"expected {len(values)} types, but found {len(types)}"
            raise TextError(types[0].start, message)
        return types

    def typed_values(self) -> tuple[list[Token], list[Span]]:
        values = self.separated(self.value)
        self.attributes_until(":")
        return values, self.types_of(values)

    def tile_type(self) -> Text:
        return self.access_tile() if self.at("<") else self.type()

    def future_type(self) -> tuple[Text, list[Span]]:
        """The type, and its partials' types unless an alias hides them."""
        if self.at("<") or self.accept("!ktdp.tile_future"):
            return self._future()
        return self.type(), []

    def mixed_list(self, name: str) -> tuple[list[int], list[Token]]:
        """`, name: [4, %n]`, as its literals with markers for the values, and the values."""
        self.expect(",", name, ":")
        entries: list[Token | int] = self.enclosed(
            "[", lambda: self.next() if self.peek().kind == "value" else self.integer()
        )
        static = [DYNAMIC if isinstance(entry, Token) else entry for entry in entries]
        return static, [entry for entry in entries if isinstance(entry, Token)]

    def symbols(self) -> list[Token]:
        return self.enclosed("(", self.value) if self.accept("symbols") else []

    def expression(self) -> list[Token]:
        """The tokens of an affine expression over SSA values."""
        start, end = self.until(",", "]")
        lexer, tokens = Lexer(self.code, start), []
        while (token := lexer.peek()).start < end or not tokens:
            operator = token.text in ("(", ")", "+", "-", "*", "floordiv", "ceildiv", "mod")
            if token.kind in ("value", "number") or operator:
                tokens.append(token)
            elif token.text != "symbol":
                raise lexer.expected("an affine expression of SSA values")
            lexer.next()
        return tokens

    def subscript(self) -> tuple[Token | None, list[list[Token]]]:
        """`ind(%view[expressions])`, or one expression and no view."""
        if not self.accept("ind"):
            return None, [self.expression()]
        self.expect("(")
        view, expressions = self.value(), self.enclosed("[", self.expression)
        self.expect(")")
        return view, expressions

    def delivery(self) -> tuple[Token, dict[str, Text]]:
        """What both ops that deliver a future start with."""
        self.expect("(")
        future = self.value()
        self.expect(")")
        name = "consumer_tiles_per_group"
        sets: dict[str, Text] = {name: self.keyword(name)}
        self.accept(",")
        if self.at(name := "producer_dependency_per_consumer"):
            sets[name] = self.keyword(name)
            self.accept(",")
        return future, sets


_RULES: dict[str, Callable[[_Parser], Text]] = {
    "#ktdp.memory_space": _Parser.memory_space,
    "#ktdp.spyre_memory_space": _Parser.spyre_memory_space,
    "!ktdp.access_tile": _Parser.access_tile,
    "!ktdp.runtime_arg": _Parser.runtime_arg,
    "!ktdp.tile_future": _Parser.tile_future,
    "ktdp.construct_access_tile": _Parser.construct_access_tile,
    "ktdp.construct_distributed_memory_view": _Parser.construct_distributed_memory_view,
    "ktdp.construct_indirect_access_tile": _Parser.construct_indirect_access_tile,
    "ktdp.construct_memory_view": _Parser.construct_memory_view,
    "ktdp.get_compute_tile_id": _Parser.get_compute_tile_id,
    "ktdp.inter_tile_consume": _Parser.inter_tile_consume,
    "ktdp.inter_tile_produce": _Parser.inter_tile_produce,
    "ktdp.inter_tile_reduce": _Parser.inter_tile_reduce,
    "ktdp.load": _Parser.load,
    "ktdp.runtime_arg_extract": _Parser.runtime_arg_extract,
    "ktdp.store": _Parser.store,
    "ktdp.yield_partial": _Parser.terminator,
    "ktdp.yield_reduced": _Parser.terminator,
}
