"""Reads and evaluates `bundle.mlir`, which is address arithmetic and loops around calls.

The format allows so few ops that a pattern for each reads them, without MLIR.
"""

import ast
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, NoReturn

from ktir.errors import Error
from ktir.superdsc.interpreter.fields import Field, read_text
from ktir.superdsc.interpreter.memory import HBM_BYTES, SCRATCH_BASE, STICK_BYTES

_MAX_ITERATIONS = 2**20
_MAX_DEPTH = 32

_VALUE = r"%[\w.$-]+"
_INTEGER = r"-?(?:0x[0-9a-fA-F]{1,16}|[0-9]{1,19})\b"
_MAP = r"affine_map\s*<\s*\(([^()]*)\)\s*(?:\[([^\[\]]*)\]\s*)?->([^<>]*)>"
_ATTRIBUTES = r"(?:attributes\s*\{[^{}]*\}\s*)?"
_SPACE = re.compile(r"(?:\s+|//[^\n]*)*+")

_ARITH: dict[str, Callable[[int, int], int]] = {
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "divsi": lambda a, b: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1),
    "ceildivsi": lambda a, b: -(-a // b),
}

# An affine expression is Python once its three words become operators of the same precedence.
_WORDS = {"floordiv": "//", "mod": "%", "ceildiv": "@"}
_AFFINE: dict[type[ast.AST], Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.MatMult: _ARITH["ceildivsi"],
}


class Call(NamedTuple):
    """One execution of a JSON file."""

    filename: Field
    symbols: dict[int, int]
    in_loop: bool


class _Assign(NamedTuple):
    line: int
    result: str
    function: Callable[..., int]
    operands: Sequence[str]


class _Execute(NamedTuple):
    line: int
    filename: Field
    symbols: dict[int, str]
    in_loop: bool


class _Loop(NamedTuple):
    line: int
    counter: str
    bounds: Sequence[str]
    body: list["_Assign | _Execute | _Loop"]


_Statement = _Assign | _Execute | _Loop


@dataclass
class Bundle:
    path: Path
    parameters: dict[str, dict[str, int]] = field(default_factory=dict)
    """Each parameter's `granularity` and `max_value`, where it has them."""
    body: list[_Statement] = field(default_factory=list)

    def calls(self, arguments: Sequence[int]) -> Iterator[Call]:
        """The calls in order of execution."""
        if len(arguments) != len(self.parameters):
            wanted = len(self.parameters)
            raise Error(f"{self.path}: takes {wanted} arguments, but got {len(arguments)}")
        values = dict(zip(self.parameters, arguments, strict=True))
        first_bindings: dict[int, int] = {}
        seen = set()
        for statement in self._run(self.body, values, 1):
            symbols = {id: values[name] for id, name in statement.symbols.items()}
            if statement.filename not in seen:  # a call in a loop keeps its ids as values change
                seen.add(statement.filename)
                for id, value in symbols.items():
                    if first_bindings.setdefault(id, value) != value:
                        self.fail(statement.line, f"symbol_ids: {id} already has another value")
            yield Call(statement.filename, symbols, statement.in_loop)

    def _run(self, body: list[_Statement], values: dict[str, int], runs: int) -> Iterator[_Execute]:
        for statement in body:
            match statement:
                case _Execute():
                    yield statement
                case _Assign(line, result, function, operands):
                    try:
                        values[result] = function(*(values[name] for name in operands))
                    except (ArithmeticError, RecursionError) as error:
                        self.fail(line, f"cannot compute {result}: {error}")
                    if abs(values[result]) >= 2**62:
                        self.fail(line, f"{result} is too large to be an address")
                case _Loop(line, counter, bounds, inner):
                    start, stop, step = (values[name] for name in bounds)
                    if step < 1:
                        self.fail(line, f"scf.for needs a positive step, but has {step}")
                    trips = range(start, stop, step)
                    if runs * len(trips) > _MAX_ITERATIONS:
                        self.fail(line, f"scf.for runs more than {_MAX_ITERATIONS} times")
                    for values[counter] in trips:
                        yield from self._run(inner, values, runs * len(trips))

    def fail(self, line: int, message: str) -> NoReturn:
        raise Error(f"{self.path}:{line}: {message}")


def read_bundle(path: Path) -> Bundle:
    """`path` is a bundle's folder or its MLIR file."""
    return _Reader(path if path.suffix.lower() == ".mlir" else path / "bundle.mlir").read()


class _Reader:
    def __init__(self, path: Path) -> None:
        self.bundle = Bundle(path)
        self.text = read_text(path)
        self.position = 0
        self.line = 1
        self.maps: dict[str, tuple[Callable[..., int], int]] = {}
        self.scratch = SCRATCH_BASE

    def read(self) -> Bundle:
        self.read_maps()
        in_module = self.accept(rf"module\s*(?:@[\w.$]+\s*)?{_ATTRIBUTES}\{{")
        header = self.expect(
            rf"func\.func\s+@[\w.$]+\s*\(([^()]*)\)\s*{_ATTRIBUTES}\{{", "a function"
        )
        for name, type in re.findall(rf"({_VALUE})([^%]*)", header[1]):
            limits = re.findall(r"\b(granularity|max_value)\s*=\s*([0-9]{1,19})", type)
            self.bundle.parameters[name] = {key: int(value) for key, value in limits}
        self.bundle.body = self.read_block(set(self.bundle.parameters), 0)
        if in_module:
            self.expect(r"\}", "the end of the module")
        self.expect(r"\Z", "the end of the file")
        return self.bundle

    def read_maps(self) -> None:
        while alias := self.accept(r"(#[\w.$]+)\s*="):
            self.maps[alias[1]] = self.read_map()

    def read_map(self) -> tuple[Callable[..., int], int]:
        """An affine map with one result, as a function and its arity."""
        if alias := self.accept(r"#[\w.$]+"):
            return self.maps.get(alias[0]) or self.fail(f"{alias[0]} is not defined")
        dims, symbols, source = self.expect(_MAP, "an affine map").groups("")
        names = re.findall(r"\w+", f"{dims} {symbols}")
        python = re.sub(r"\w+", lambda word: _WORDS.get(word[0], word[0]), source).strip()
        try:
            return _affine(ast.parse(python, mode="eval").body, names), len(names)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            self.fail(f"{source.strip()[:60]!r} is not one affine expression of {names}")

    def read_block(self, scope: set[str], depth: int) -> list[_Statement]:
        if depth > _MAX_DEPTH:
            self.fail(f"loops are nested more than {_MAX_DEPTH} deep")
        body: list[_Statement] = []
        while not self.accept(r"(?:(?:func\.)?return|scf\.yield)\b|(?=\})"):
            if result := self.accept(rf"({_VALUE})\s*="):
                body.append(_Assign(self.line, result[1], *self.read_value(scope, depth)))
                self.define(result[1], scope)
            elif call := self.accept(r"sdscbundle\.sdsc_execute\s*\(([^()]*)\)\s*\{([^{}]*)\}"):
                body.append(self.read_call(self.uses(call[1], scope), call[2], depth > 0))
            elif loop := self.accept(rf"scf\.for\s+({_VALUE})\s*=([^{{}}()]*)\{{"):
                line, bounds, inner = self.line, self.uses(loop[2], scope), set(scope)
                if len(bounds) != 3:
                    self.fail("scf.for needs two bounds and a step")
                self.define(loop[1], inner)
                body.append(_Loop(line, loop[1], bounds, self.read_block(inner, depth + 1)))
            else:
                self.unexpected("an op that a bundle may hold")
        self.expect(r"\}", "the end of the block")
        return body

    def read_value(self, scope: set[str], depth: int) -> tuple[Callable[..., int], list[str]]:
        if found := self.accept(rf"arith\.constant\s+({_INTEGER})\s*:\s*index\b"):
            return _constant(int(found[1], 16 if "x" in found[1] else 10)), []
        if found := self.accept(
            rf"arith\.({'|'.join(_ARITH)})\s+({_VALUE}\s*,\s*{_VALUE})\s*:\s*index\b"
        ):
            return _ARITH[found[1]], self.uses(found[2], scope)
        if self.accept(r"affine\.apply\b"):
            function, arity = self.read_map()
            operands = self.uses(self.expect(r"\([^()]*\)(?:\s*\[[^\]]*\])?", "operands")[0], scope)
            if len(operands) != arity:
                self.fail(f"the map takes {arity} operands, but has {len(operands)}")
            return function, operands
        if depth == 0 and (
            found := self.accept(
                rf"sdscbundle\.input_arg_extract\s+(\w+)\s+from\s+({_VALUE})"
                r"\s*:\s*!sdscbundle\.input_arg\s*<[^<>]*>\s*->\s*index\b"
            )
        ):
            what, name = found.groups()
            limits = self.bundle.parameters.get(name)
            if limits is None or what not in ("value", *limits):
                self.fail(f"{name} is not a parameter that has a {what}")
            return (int, [name]) if what == "value" else (_constant(limits[what]), [])
        if depth == 0 and (
            found := self.accept(
                r"sdscbundle\.device_mem_allocate\s+([0-9]{1,19})\s+bytes\s*:\s*index"
            )
        ):
            address = self.scratch
            self.scratch += -(-int(found[1]) // STICK_BYTES) * STICK_BYTES
            if self.scratch > HBM_BYTES:
                self.fail(f"allocates more than {HBM_BYTES - SCRATCH_BASE} bytes")
            return _constant(address), []
        return self.unexpected("an op that may compute an address here")

    def read_call(self, operands: list[str], attributes: str, in_loop: bool) -> _Execute:
        name = re.search(r'sdsc_filename"?\s*=\s*"([^"]*)"', attributes)
        if not name:
            self.fail("sdsc_filename: is missing")
        listed = re.search(r'symbol_ids"?\s*=\s*\[([^\]]*)\]', attributes)
        ids = [int(id) for id in re.findall(r"(?<!\w)-?[0-9]{1,19}", listed[1])] if listed else []
        if not len(set(ids)) == len(ids) == len(operands) or any(id >= 0 for id in ids):
            self.fail(f"symbol_ids: must be {len(operands)} distinct negative ids, one per operand")
        filename = Field(name[1], self.bundle.path, f"line {self.line}: sdsc_filename")
        return _Execute(self.line, filename, dict(zip(ids, operands, strict=True)), in_loop)

    def uses(self, text: str, scope: set[str]) -> list[str]:
        names: list[str] = re.findall(_VALUE, text)
        for name in names:
            if name not in scope:
                self.fail(f"{name} is not defined")
        return names

    def define(self, name: str, scope: set[str]) -> None:
        if name in scope:
            self.fail(f"{name} is defined twice")
        scope.add(name)

    def accept(self, pattern: str) -> re.Match[str] | None:
        self.advance(_SPACE.match(self.text, self.position))
        found = re.compile(pattern).match(self.text, self.position)
        self.advance(found)
        return found

    def advance(self, found: re.Match[str] | None) -> None:
        if found:
            self.line += found[0].count("\n")
            self.position = found.end()

    def expect(self, pattern: str, what: str) -> re.Match[str]:
        return self.accept(pattern) or self.unexpected(what)

    def unexpected(self, what: str) -> NoReturn:
        found = self.text[self.position : self.position + 40].partition("\n")[0]
        self.fail(f"expected {what}, but found {found!r}")

    def fail(self, message: str) -> NoReturn:
        self.bundle.fail(self.line, message)


def _constant(value: int) -> Callable[..., int]:
    return lambda *_: value


def _affine(node: ast.expr, names: list[str]) -> Callable[..., int]:
    match node:
        case ast.Constant(int(value)):
            return _constant(value)
        case ast.Name(name):
            position = names.index(name)
            return lambda *values: values[position]
        case ast.UnaryOp(ast.USub(), operand):
            return _affine(ast.BinOp(ast.Constant(0), ast.Sub(), operand), names)
        case ast.BinOp(left, op, right) if type(op) in _AFFINE:
            apply, a, b = _AFFINE[type(op)], _affine(left, names), _affine(right, names)
            return lambda *values: apply(a(*values), b(*values))
    raise ValueError(node)
