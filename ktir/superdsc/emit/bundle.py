"""A kernel as a bundle: `bundle.mlir`, and one JSON file for each op that it runs.

Every buffer in LPDDR5 is an argument, so kernels that differ only in those addresses are equal.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import NamedTuple

from torch_mlir import ir

from ktir.dialect.attributes import digit_exprs
from ktir.dialect.schedule import Buffer, DeviceOp, Kernel, TimeLoop
from ktir.errors import Error
from ktir.superdsc.emit.describe import describe
from ktir.superdsc.emit.document import document
from ktir.superdsc.emit.model import Motion, Sdsc
from ktir.support.memo import memoized

_ARGUMENT = "!sdscbundle.input_arg<index>"


class Call(NamedTuple):
    sdsc: Sdsc
    places: tuple[int, ...]
    """For each operand, its address in LX or the number of the argument that points to it."""


class Loop(NamedTuple):
    trips: int
    body: tuple["Call | Loop", ...]


@dataclass(frozen=True)
class Bundle:
    arguments: int
    body: tuple[Call | Loop, ...]

    def write(self, folder: Path, schema: str) -> None:
        folder.mkdir()
        function, numbers = _Function(self.arguments), count()

        def write_all(steps: tuple[Call | Loop, ...]) -> None:
            for step in steps:
                if isinstance(step, Loop):
                    with function.loop(step.trips):
                        write_all(step.body)
                    continue
                name = f"sdsc_{(number := next(numbers))}.json"
                content = document(step.sdsc, number, function.execute(name, step), schema)
                (folder / name).write_text(json.dumps(content, check_circular=False) + "\n")

        write_all(self.body)
        (folder / "bundle.mlir").write_text(function.text())


def bundle_of(kernel: Kernel) -> tuple[Bundle, list[Buffer]]:
    """The kernel's bundle, and the buffers to launch it with."""
    arguments: dict[Buffer, int] = {}

    def place(buffer: Buffer) -> int:
        if buffer.memory.in_lx:
            return buffer.memory.address
        return arguments.setdefault(buffer, len(arguments))

    def translated(step: DeviceOp | TimeLoop) -> Call | Loop:
        if isinstance(step, TimeLoop):
            return Loop(step.trips, tuple(map(translated, step.body)))
        places = [place(buffer) for buffer in step.buffers]
        if step.geometry.index is not None:
            places.insert(0, places.pop(-2))
        return Call(_describe(step), tuple(places))

    body = tuple(map(translated, kernel.body))
    return Bundle(len(arguments), body), list(arguments)


def _describe(op: DeviceOp) -> Sdsc:
    try:
        return describe(op.geometry, op.in_lx)
    except Error as error:
        opfunc, source = op.geometry.compute.opfunc, op.source
        raise type(error)(f"{opfunc} at {source} {error}") from None


class _Function:
    """The text of `@sdsc_bundle`. Whatever no time loop changes is computed once, at the top."""

    def __init__(self, arguments: int) -> None:
        self.arguments = arguments
        self.entry = [
            f"%base{n} = sdscbundle.input_arg_extract value from %arg{n} : {_ARGUMENT} -> index"
            for n in range(arguments)
        ]
        self.body: list[str] = []
        self.trips: list[str] = []
        """The counter of each open loop."""
        self.constants: set[int] = set()
        self.fixed: dict[tuple[int, int], int] = {}
        """The symbol of each (argument, offset) that is the same on every trip."""
        self.symbols = 0

    @property
    def indent(self) -> str:
        return "  " * len(self.trips)

    @contextmanager
    def loop(self, trips: int) -> Iterator[None]:
        start, stop, step = map(self._constant, (0, trips, 1))
        trip = f"%trip{len(self.trips) or ''}"
        self.body.append(f"{self.indent}scf.for {trip} = {start} to {stop} step {step} {{")
        self.trips.append(trip)
        yield
        self.trips.pop()
        self.body.append(f"{self.indent}}}")

    def execute(self, filename: str, call: Call) -> list[list[int]]:
        """Add a call, and return each operand's address or symbol id on each core."""
        starts: list[list[int]] = []
        used: dict[int, None] = {}
        for operand, place in zip(call.sdsc.operands, call.places, strict=True):
            if operand.in_lx:
                starts.append([place] * len(operand.starts))
                continue
            symbols = self._symbols(place, operand.starts, operand.motion)
            used |= dict.fromkeys(symbols)
            starts.append([-symbol for symbol in symbols])
        values = ", ".join(f"%sym{symbol}" for symbol in used)
        attributes = f'sdsc_filename="{filename}", symbol_ids={[-symbol for symbol in used]}'
        self.body.append(f"{self.indent}sdscbundle.sdsc_execute ({values}) {{{attributes}}}")
        return starts

    def text(self) -> str:
        arguments = ", ".join(f"%arg{n}: {_ARGUMENT}" for n in range(self.arguments))
        lines = "\n    ".join((*self.entry, *self.body, "return"))
        return f"module {{\n  func.func @sdsc_bundle({arguments}) {{\n    {lines}\n  }}\n}}\n"

    def _symbols(self, argument: int, offsets: tuple[int, ...], motion: Motion | None) -> list[int]:
        """Gives each distinct address a symbol, numbered on through the bundle."""
        base, known, lines, indent = f"%base{argument}", self.fixed, self.entry, ""
        if motion is not None:
            shift, moved = f"%shift{self.symbols + 1}", f"%moved{self.symbols + 1}"
            known, lines, indent = {}, self.body, self.indent
            applied = f"affine_map<{_map(motion, len(self.trips))}>({', '.join(self.trips)})"
            lines.append(f"{indent}{shift} = affine.apply {applied}")
            lines.append(f"{indent}{moved} = arith.addi {base}, {shift} : index")
            base = moved
        for offset in offsets:
            if (argument, offset) not in known:
                known[argument, offset] = self.symbols = self.symbols + 1
                sum = f"arith.addi {base}, {self._constant(offset)} : index"
                lines.append(f"{indent}%sym{self.symbols} = {sum}")
        return [known[argument, offset] for offset in offsets]

    def _constant(self, value: int) -> str:
        if value not in self.constants:
            self.constants.add(value)
            self.entry.append(f"%c{value} = arith.constant {value} : index")
        return f"%c{value}"


@memoized
def _map(motion: Motion, depth: int) -> str:
    """The affine map from the counters of the open loops to an offset in bytes."""
    digits = digit_exprs(motion.digits, ir.AffineExpr.get_dim(depth - 1)).values()
    terms = [digit * step for digit, step in zip(digits, motion.steps, strict=True)]
    terms += [ir.AffineExpr.get_dim(loop) * step for loop, step in motion.advances]
    return str(ir.AffineMap.get(depth, 0, [sum(terms, ir.AffineExpr.get_constant(0))]))
