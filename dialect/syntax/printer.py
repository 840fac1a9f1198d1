"""Printing a module in upstream's syntax: MLIR prints it, and upstream's dialects are respelled."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from torch_mlir import ir

from ktir.dialect.syntax.arguments import argument_names
from ktir.dialect.syntax.device import with_devices
from ktir.dialect.syntax.df16 import with_df16
from ktir.dialect.syntax.lexer import STRING, SUFFIX, Lexer, Span, without_strings
from ktir.dialect.syntax.names import with_plain_names
from ktir.dialect.upstream.ktdp_verifiers import DYNAMIC
from ktir.dialect.upstream.spyreop import INTRINSICS, NUMERIC_CAST

_MAP_DEFINITION = re.compile(r"^(#map\d*) = (.*)\n", re.MULTILINE)
_ALIAS = re.compile(rf"{STRING}|#{SUFFIX}")
_SUBSCRIPTS = re.compile(rf"{STRING}|base_map = #\w+|per_dim_subscript_maps = \[[#\w, ]*\]")
_OP = re.compile(r'^ *(?:%[^"=]*= )?(?="(?:ktdp|spyreop)\.)', re.MULTILINE)
_PARAMETERS = re.compile(r"[#!]ktdp\.\w+(?=<)")
_UNTYPED_END = re.compile(r'(?<=[])}e])\n(?= *[%"a-z])')


def print_upstream(module: ir.Operation) -> str:
    """The text of a module, inside `mlir_context()`. `read_upstream` reads it back.

    Maps are inline, there are no locations, and a blank line follows each op that does not end in
    a type: ktir-cpu's line-based parser needs all three.
    """
    module.verify()
    text = _with_maps_inline(module.get_asm(assume_verified=True))
    text = with_df16(_with_types(_with_ops(text)))
    text = with_plain_names(text, _arguments(module))
    return with_devices(_UNTYPED_END.sub("\n\n", text.replace(" \n", "\n"))).rstrip() + "\n"


def with_upstream_ops(text: str) -> str:
    """What MLIR printed, with upstream's ops respelled, and the aliases of maps still in use."""
    maps = dict(_MAP_DEFINITION.findall(text))
    text = _SUBSCRIPTS.sub(lambda found: _inlined(found[0], maps), text)
    text = _with_types(_with_ops(text))
    uses = Counter(_ALIAS.findall(text))
    return _MAP_DEFINITION.sub(lambda found: found[0] if uses[found[1]] > 1 else "", text)


def _arguments(module: ir.Operation) -> list[list[str]]:
    names = []

    def visit(op: ir.Operation) -> ir.WalkResult:
        if op.name == "func.func":
            names.append(argument_names(op) if op.regions[0].blocks else [])
        return ir.WalkResult.ADVANCE

    module.walk(visit, ir.WalkOrder.PRE_ORDER)
    return names


def _with_maps_inline(text: str) -> str:
    return _inlined(_MAP_DEFINITION.sub("", text), dict(_MAP_DEFINITION.findall(text)))


def _inlined(text: str, maps: dict[str, str]) -> str:
    return _ALIAS.sub(lambda found: maps.get(found[0], found[0]), text)


def _with_ops(text: str) -> str:
    code, parts, offset = without_strings(text), [], 0
    while found := _OP.search(text, offset):
        op = _Op(text, code, found.end())
        parts += [text[offset : found.end()], op.name, _OP_RULES[op.name](op)]
        offset = op.offset
    return "".join([*parts, text[offset:]])


def _with_types(text: str) -> str:
    code, parts, offset = without_strings(text), [], 0
    while found := _PARAMETERS.search(code, offset):
        reader = _Reader(text, code, found.end())
        parameters = [_with_types(parameter) for parameter in reader.items("<", ">")]
        parts += [text[offset : found.end()], f"<{_PARAMETER_RULES[found[0]](*parameters)}>"]
        offset = reader.offset
    return "".join([*parts, text[offset:]])


def _hint(name: str, number: str) -> str:
    value = number.partition(" : ")[0]
    return "" if value == "-1" else f", {name}{value}"


_PARAMETER_RULES: dict[str, Callable[..., str]] = {
    "#ktdp.memory_space": lambda kind, core: kind.strip('"') + _hint("ct_id = ", core),
    "!ktdp.access_tile": lambda tensor: tensor[7:-1] if tensor.startswith("tensor<") else tensor,
    "!ktdp.tile_future": lambda partials, groups: f"({partials[1:-1]}), groups = {groups}",
    "!ktdp.runtime_arg": lambda scalar, granularity, upperbound: (
        scalar + _hint("granularity=", granularity) + _hint("upperbound=", upperbound)
    ),
}


class _Reader(Lexer):
    def __init__(self, text: str, code: str, offset: int) -> None:
        super().__init__(code, offset)
        self.text = text

    def spelled(self, span: Span) -> str:
        return self.text[span.start : span.end]

    def items(self, opener: str, closer: str) -> list[str]:
        return self.enclosed(opener, lambda: self.spelled(self.until(",", closer)))


class _Op(_Reader):
    """The parts of a verified op in the generic form, and a rule to respell each kind of op."""

    def __init__(self, text: str, code: str, offset: int) -> None:
        super().__init__(text, code, offset)
        self.name = self.spelled(self.next().span).strip('"')
        self.operands = self.items("(", ")")
        self.region = _with_ops(self.spelled(self.group("("))[1:-1]) if self.at("(") else ""
        entries = self.items("{", "}") if self.at("{") else []
        self.entries = {entry.partition(" = ")[0]: entry for entry in entries}
        self.expect(":")
        self.types = self.items("(", ")")
        self.expect("->")
        results = self.items("(", ")") if self.at("(") else [self.spelled(self.term("a type"))]
        self.results = ", ".join(results)

    def take(self, name: str) -> str:
        """The value of an attribute that the op's syntax spells out."""
        return self.entries.pop(name).partition(" = ")[2]

    def numbers(self, name: str) -> list[int]:
        return [int(number) for number in re.findall(r"(?<= )-?\d+", self.take(name))]

    def segments(self) -> list[list[str]]:
        operands = iter(self.operands)
        return [list(islice(operands, size)) for size in self.numbers("operandSegmentSizes")]

    def rest(self) -> str:
        """The attributes that nothing has taken."""
        return f" {{{', '.join(self.entries.values())}}}" if self.entries else ""

    def get_compute_tile_id(self) -> str:
        return f"{self.rest()} : {self.results}"

    def construct_memory_view(self) -> str:
        (offset,), *dynamic = self.segments()
        sizes, strides = (
            _mixed(self.numbers(name), iter(values))
            for name, values in zip(("static_sizes", "static_strides"), dynamic, strict=True)
        )
        return f" {offset}, sizes: [{sizes}], strides: [{strides}]{self.rest()} : {self.results}"

    def construct_distributed_memory_view(self) -> str:
        return f" ({_typed(self.operands, self.types)}){self.rest()} : {self.results}"

    def construct_access_tile(self) -> str:
        (base,), indices, symbols = self.segments()
        place = f"{base}[{_applied(self.take('base_map'), indices)}]{_symbols(symbols)}"
        return f" {place}{self.rest()} : {self.types[0]} -> {self.results}"

    def construct_indirect_access_tile(self) -> str:
        (base,), views, captured, symbols = self.segments()
        kinds = re.findall("true|false", self.take("per_dim_subscript_kinds"))
        maps = re.findall(r"affine_map<.*?\)>", self.take("per_dim_subscript_maps"))
        count = maps[0].partition("->")[0].count("d") - len(captured) if maps else 0
        # MLIR gives no value a name that starts with `$`; `with_plain_names` drops it.
        variables = [f"%$i{position}" for position in range(count)]
        remaining = iter(views)
        subscripts = ", ".join(
            f"ind({next(remaining)}[{applied}])" if kind == "true" else f"({applied})"
            for kind, each in zip(kinds, maps, strict=True)
            for applied in [_applied(each, [*captured, *variables])]
        )
        place = f"{base}[{subscripts}]{_symbols(symbols)}"
        types = f"{', '.join(self.types[: 1 + len(views)])} -> {self.results}"
        return f" intermediate_variables({', '.join(variables)}) {place}{self.rest()} : {types}"

    def load(self) -> str:
        return f" {self.operands[0]}{self.rest()} : {self.types[0]} -> {self.results}"

    def operands_only(self) -> str:
        return f" {', '.join(self.operands)}{self.rest()} : {', '.join(self.types)}"

    def runtime_arg_extract(self) -> str:
        kind = self.take("kind").strip('"')
        return f" {kind} from{self.load()}"

    def inter_tile_produce(self) -> str:
        producers = self.entries.pop("producer_tiles_per_group")
        return f" {producers}{self.rest()} -> {self.results} {self.region}"

    def inter_tile_reduce(self) -> str:
        head = f"{self.delivery()}, identity({_typed(self.operands[1:], self.types[1:])})"
        return f"{head}{self.rest()} : {self.types[0]} -> {self.results} {self.region}"

    def inter_tile_consume(self) -> str:
        return f"{self.delivery()}{self.rest()} : {self.types[0]} -> {self.results}"

    def intrinsic(self) -> str:
        intrinsic, operands, words = INTRINSICS[self.name], iter(self.operands), []
        for word in intrinsic.words:
            if word == "$predicate":
                word = "<" + self.take("predicate").strip('"') + ">"
            elif word[0] == "$":
                word = self.take(word[1:]).partition(" : ")[0]
            words.append(next(operands) if word == "%" else word)
        end = f" : {self.results.partition(',')[0]}" if len(intrinsic.types) > 1 else "\n"
        if self.name == NUMERIC_CAST:
            end = f" : {self.types[0]} -> {self.results}"
        return f" {' '.join(words).replace(' ,', ',')}{self.rest()}{end}"

    def delivery(self) -> str:
        names = ("consumer_tiles_per_group", "producer_dependency_per_consumer")
        sets = [self.entries.pop(name) for name in names if name in self.entries]
        return f"({self.operands[0]}) {', '.join(sets)}"


def _mixed(entries: Sequence[int], values: Iterator[str]) -> str:
    return ", ".join(next(values) if entry == DYNAMIC else str(entry) for entry in entries)


def _typed(values: Sequence[str], types: Sequence[str]) -> str:
    return f"{', '.join(values)} : {', '.join(types)}"


def _symbols(values: Sequence[str]) -> str:
    return f" symbols({', '.join(values)})" if values else ""


def _applied(affine_map: str, values: Sequence[str]) -> str:
    """A map's results, with values in place of its dims."""
    results = affine_map.partition("-> (")[2].removesuffix(")>")
    return re.sub(r"\bd(\d+)", lambda found: values[int(found[1])], results)


_OP_RULES: dict[str, Callable[[_Op], str]] = {
    "ktdp.construct_access_tile": _Op.construct_access_tile,
    "ktdp.construct_distributed_memory_view": _Op.construct_distributed_memory_view,
    "ktdp.construct_indirect_access_tile": _Op.construct_indirect_access_tile,
    "ktdp.construct_memory_view": _Op.construct_memory_view,
    "ktdp.get_compute_tile_id": _Op.get_compute_tile_id,
    "ktdp.inter_tile_consume": _Op.inter_tile_consume,
    "ktdp.inter_tile_produce": _Op.inter_tile_produce,
    "ktdp.inter_tile_reduce": _Op.inter_tile_reduce,
    "ktdp.load": _Op.load,
    "ktdp.runtime_arg_extract": _Op.runtime_arg_extract,
    "ktdp.store": _Op.operands_only,
    "ktdp.yield_partial": _Op.operands_only,
    "ktdp.yield_reduced": _Op.operands_only,
    **dict.fromkeys(INTRINSICS, _Op.intrinsic),
}
