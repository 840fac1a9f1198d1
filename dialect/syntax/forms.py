"""How each `ktir` op and attribute is spelled. The reader and the printer share these tables."""

import re
from collections.abc import Callable, Iterable, Sequence
from math import isinf, prod
from typing import NamedTuple

from torch_mlir import ir

from ktir.compute import Choice
from ktir.dialect import attributes
from ktir.dialect.attention import FAR
from ktir.dialect.bindings import from_attribute
from ktir.dialect.syntax.lexer import Lexer, TextError
from ktir.layout import Layout
from ktir.machine.dci import Nest
from ktir.machine.fold import Digits, Fold

Loops = Sequence[str]
"""The names of an op's loops."""


class Form(NamedTuple):
    """What follows an op's name, up to its other attributes and its types.

    In `head`, `%` is an operand, `[%]` an optional one, `(%*)` a list of them, `@` the callee and
    `$name` an attribute. The `optional` attributes come next, in any order.
    """

    head: str
    optional: str = ""
    result: str | None = None
    """The result's type, or `?` if the text gives it."""


FORMS = {
    "ktir.compute": Form("", "mask spread source plan fold memory", "?"),  # its head is its own
    "ktir.attention": Form("$dtype $scale", "steps band safe", "?"),  # after a head like that one
    "ktir.kernel": Form(""),
    "ktir.time_loop": Form("$trips"),
    "ktir.yield": Form("%*"),
    "ktir.empty": Form("", "memory", "?"),
    "ktir.upload": Form("%", "resident table limit fill memory", "?"),
    "ktir.download": Form("%", "", "?"),
    "ktir.write_back": Form("% to % [%]", "dim range"),
    "ktir.all_reduce": Form("%", "fill memory", "?"),
    "ktir.all_gather": Form("%", "fill memory", "?"),
    "ktir.assign": Form("% to %"),
    "ktir.buffer": Form("$size bytes of $format in $space at $address", "resident", "index"),
    "ktir.copy_in": Form("% to % $dci", "limit fill"),
    "ktir.copy_out": Form("% $dci", "", "?"),
    "ktir.copy_back": Form("% to % [%] $dci", "dim range"),
    "ktir.exchange": Form("$collective of $elements on $cards % $dci to % $result_dci", "fill"),
    "ktir.launch": Form("@ (%*) $kernel"),
}
REGIONS = ("ktir.kernel", "ktir.time_loop")

_FLOAT = re.compile(r"\s*+(-?(?:inf|nan|\d++(?:\.\d*+)?(?:[eE][-+]?\d++)?))(?![\w.])")
_SHAPE = re.compile(r"\s*+(\d{1,18}(?:x\d{1,18})*+)(?!\w)")


def listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def number(lexer: Lexer) -> float:
    return float(lexer.matching(_FLOAT, "a number"))


def word(lexer: Lexer) -> str:
    if lexer.peek().kind != "word":
        raise lexer.expected("a name")
    return lexer.next().text


def loop(lexer: Lexer, loops: Loops) -> int:
    if not lexer.at(*loops):
        raise lexer.expected(f"one of the loops ({listed(loops)})")
    return loops.index(lexer.next().text)


def _integers(lexer: Lexer) -> tuple[int, ...]:
    return tuple(lexer.enclosed("[", lexer.integer))


def _read_memory(lexer: Lexer, _: Loops) -> ir.Attribute:
    space = lexer.one_of("lx", "ddr")
    lexer.expect("<")
    address = lexer.integer(least=0)
    lexer.expect(">")
    return attributes.memory_attribute(attributes.Placement(space, address))


def _show_memory(attribute: ir.Attribute, _: Loops) -> str:
    return " {}<{}>".format(*attributes.read_memory(attribute))


def _read_plan(lexer: Lexer, loops: Loops) -> ir.Attribute:
    lexer.expect("(")
    lane = loop(lexer, loops) if lexer.one_of("lane", "sparse") == "lane" else None
    flags = set()
    while lexer.accept(","):
        flags.add(lexer.one_of("staggered", "swap"))
    lexer.expect(")")
    return attributes.plan_attribute(Choice(lane, "staggered" in flags, "swap" in flags))


def _show_plan(attribute: ir.Attribute, loops: Loops) -> str:
    choice = attributes.read_plan(attribute)
    lane = "sparse" if choice.lane is None else f"lane {dict(enumerate(loops)).get(choice.lane)}"
    return f"({lane}{', staggered' * choice.staggered}{', swap' * choice.swap})"


def _read_fold(lexer: Lexer, loops: Loops) -> ir.Attribute:
    def cut() -> tuple[int, int]:
        position = loop(lexer, loops)
        lexer.expect("/")
        return position, lexer.integer(least=1)

    def digits() -> Digits:
        start, cuts = lexer.peek().start, lexer.enclosed("(", cut)
        if len(dict(cuts)) < len(cuts) or prod(factor for _, factor in cuts) >= 2**31:
            raise TextError(start, "expected each loop once at most, and fewer than 2^31 parts")
        return tuple(reversed(cuts))

    fold = Fold(digits(), digits() if lexer.accept("trips") else ())
    return attributes.fold_attribute(fold, len(loops))


def _show_fold(attribute: ir.Attribute, loops: Loops) -> str:
    fold = attributes.read_fold(attribute, len(loops))
    core, time = (
        listed(f"{loops[position]} / {factor}" for position, factor in reversed(digits))
        for digits in (fold.core, fold.time)
    )
    return f"({core}) trips({time})" if time else f"({core})"


def _read_dci(lexer: Lexer, _: Loops) -> ir.Attribute:
    def side(name: str) -> tuple[tuple[int, ...], int]:
        lexer.expect(name)
        return _integers(lexer), lexer.integer() if lexer.accept("+") else 0

    def nest() -> Nest:
        sizes, host, device = _integers(lexer), side("host"), side("device")
        return Nest(sizes, host[0], device[0], host[1], device[1])

    return attributes.dci_attribute(tuple(lexer.enclosed("(", nest)))


def _show_dci(attribute: ir.Attribute, _: Loops) -> str:
    def side(strides: Sequence[int], offset: int) -> str:
        return f"{list(strides)} + {offset}" if offset else str(list(strides))

    nests = (
        f"{list(nest.sizes)} host {side(nest.host_strides, nest.host_offset)}"
        f" device {side(nest.device_strides, nest.device_offset)}"
        for nest in attributes.read_dci(attribute)
    )
    return f"({listed(nests)})"


def _read_band(lexer: Lexer, _: Loops) -> list[int]:
    def limit() -> int:
        start, value = lexer.peek().start, number(lexer)
        if not (value.is_integer() or isinf(value)):
            raise TextError(start, "expected an integer, -inf or inf")
        return int(min(max(value, -FAR), FAR))

    return lexer.enclosed("(", limit)


def _show_band(attribute: ir.Attribute, _: Loops) -> str:
    return f"({listed({-FAR: '-inf', FAR: 'inf'}.get(n, n) for n in from_attribute(attribute))})"


def _read_steps(lexer: Lexer, _: Loops) -> list[list[str | float]]:
    def step() -> list[str | float]:
        fields: list[str | float] = [word(lexer)]
        while not lexer.at(",", ")"):
            fields.append(number(lexer))
        return fields

    return lexer.enclosed("(", step)


def _show_steps(attribute: ir.Attribute, _: Loops) -> str:
    return f"({listed(' '.join(map(str, step)) for step in from_attribute(attribute))})"


def _show_plain(attribute: ir.Attribute, _: Loops) -> str:
    value = from_attribute(attribute)
    return f" {list(value) if isinstance(value, tuple) else value}"


class Clause(NamedTuple):
    """An attribute's keyword, if it has one, and how to read and show what comes after it."""

    keyword: str
    read: Callable[[Lexer, Loops], object]
    show: Callable[[ir.Attribute, Loops], str] = _show_plain


def _plain(keyword: str, read: Callable[[Lexer], object]) -> Clause:
    return Clause(keyword, lambda lexer, _: read(lexer))


CLAUSES = {
    **dict.fromkeys(("trips", "size", "address", "elements", "cards"), _plain("", Lexer.integer)),
    **dict.fromkeys(("format", "space", "collective"), _plain("", word)),
    **{name: _plain(name, Lexer.integer) for name in ("limit", "dim", "kernel")},
    **{name: _plain(name, number) for name in ("mask", "fill", "scale")},
    "range": _plain("range", _integers),
    **{
        name: Clause(name, lambda *_: ir.UnitAttr.get(), lambda *_: "")
        for name in ("resident", "table", "spread", "safe")
    },
    "dtype": _plain("dtype", word),
    "band": Clause("band", _read_band, _show_band),
    "steps": Clause("steps", _read_steps, _show_steps),
    "memory": Clause("in", _read_memory, _show_memory),
    "plan": Clause("plan", _read_plan, _show_plan),
    "fold": Clause("cores", _read_fold, _show_fold),
    "source": Clause("from", _read_fold, _show_fold),
    **dict.fromkeys(("dci", "result_dci"), Clause("dci", _read_dci, _show_dci)),
}


def read_sticks(lexer: Lexer) -> dict[str, object]:
    """The fields of a layout, from `<4x64x32, [1, 0, 1], staggered, padding(1 = 0.0)>`."""

    def padded() -> tuple[int, float]:
        dim = lexer.integer()
        lexer.expect("=")
        return dim, number(lexer)

    lexer.expect("<")
    sizes = [int(size) for size in lexer.matching(_SHAPE, "sizes such as 4x64x64").split("x")]
    lexer.expect(",")
    fields: dict[str, object] = {"device_size": sizes, "dims": _integers(lexer)}
    while lexer.accept(","):
        name = lexer.one_of("staggered", "padding")
        fields[name] = name == "staggered" or lexer.enclosed("(", padded)
    lexer.expect(">")
    return fields


def show_sticks(layout: Layout) -> str:
    parts = ["x".join(map(str, layout.device_size)), str(list(layout.dims))]
    parts += ["staggered"] * layout.staggered
    if layout.padding:
        parts.append(f"padding({listed(f'{dim} = {value}' for dim, value in layout.padding)})")
    return f"<{listed(parts)}>"
