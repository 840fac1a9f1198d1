"""The grammar of each `ktdp` op, type and attribute, as a rule that gives its generic form."""

import re
from collections.abc import Callable, Mapping, Sequence

from ktir.dialect.syntax.legacy_ktdp import unit_dims_dropped, whole_view
from ktir.dialect.syntax.lexer import SUFFIX, Lexer, Span, TextError, Token
from ktir.dialect.syntax.pieces import (
    Aliased,
    Text,
    commas,
    dense_array,
    first_uses,
    map_over,
    segments,
    variables_text,
)
from ktir.dialect.upstream.ktdp_verifiers import DYNAMIC

_ONE_RESULT = re.compile(rf"(?<![\w$.\-,])(%{SUFFIX})\s*=\s*\Z")
_MEMORY_SPACES = {"HBM": "global", "unspecified": "global", "LX": "ct_local"}


class Parser(Lexer):
    """A rule for each op, type and attribute. Each starts just after the name."""

    def __init__(self, text: str, code: str, before: Span) -> None:
        super().__init__(code, before.end)
        self.text = text
        self.name = text[before.end : self.next().end]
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
        alias = groups if self.code[groups.start] == "#" else Aliased(groups)
        return ["!ktdp.tile_future<[", commas(partials), "], ", alias, ">"], partials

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
            "static_sizes": dense_array("i64", sizes),
            "static_strides": dense_array("i64", strides),
            **segments(1, len(size_values), len(stride_values)),
        }
        if "coordinate_set" not in self.written:
            attributes["coordinate_set"] = whole_view(sizes)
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
            indices, dims = [tokens[0] for tokens in subscripts], variables_text(len(subscripts))
            identity = f"affine_map<({dims}) -> ({dims})>"
            attributes = {} if "base_map" in self.written else {"base_map": identity}
        else:
            values = first_uses(subscripts)
            indices, attributes = [*values.values()], {"base_map": map_over([*values], subscripts)}
        attributes |= segments(1, len(indices), len(symbols))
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
        used = first_uses(tokens for _, expressions in subscripts for tokens in expressions)
        captured = {name: token for name, token in used.items() if name not in variables}
        maps = [map_over([*captured, *variables], expressions) for _, expressions in subscripts]
        kinds = ["true" if view else "false" for view, _ in subscripts]
        attributes: dict[str, Text] = {
            "per_dim_subscript_kinds": ["[", commas(kinds), "]"],
            "per_dim_subscript_maps": ["[", commas(maps), "]"],
            **segments(1, len(views), len(captured), len(symbols)),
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
            if groups := unit_dims_dropped(full, reduced):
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
        region: Text | None = None,
    ) -> Text:
        """The generic form. Operands past the end of `types` are indices."""
        entries = [[f"{name} = ", value] for name, value in (attributes or {}).items()]
        return [
            [f'"{self.name}"(', commas(operand.span for operand in operands), ")"],
            [" (", region, ")"] if region else "",
            [" {", commas([*entries, *self.written.values()]), "} : ("],
            commas([*types, *["index"] * (len(operands) - len(types))]),
            [") -> (", commas(results), ")"],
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
        lexer = Lexer(self.code, start)
        tokens: list[Token] = []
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


RULES: dict[str, Callable[[Parser], Text]] = {
    "#ktdp.memory_space": Parser.memory_space,
    "#ktdp.spyre_memory_space": Parser.spyre_memory_space,
    "!ktdp.access_tile": Parser.access_tile,
    "!ktdp.runtime_arg": Parser.runtime_arg,
    "!ktdp.tile_future": Parser.tile_future,
    "ktdp.construct_access_tile": Parser.construct_access_tile,
    "ktdp.construct_distributed_memory_view": Parser.construct_distributed_memory_view,
    "ktdp.construct_indirect_access_tile": Parser.construct_indirect_access_tile,
    "ktdp.construct_memory_view": Parser.construct_memory_view,
    "ktdp.get_compute_tile_id": Parser.get_compute_tile_id,
    "ktdp.inter_tile_consume": Parser.inter_tile_consume,
    "ktdp.inter_tile_produce": Parser.inter_tile_produce,
    "ktdp.inter_tile_reduce": Parser.inter_tile_reduce,
    "ktdp.load": Parser.load,
    "ktdp.runtime_arg_extract": Parser.runtime_arg_extract,
    "ktdp.store": Parser.store,
    "ktdp.yield_partial": Parser.terminator,
    "ktdp.yield_reduced": Parser.terminator,
}
