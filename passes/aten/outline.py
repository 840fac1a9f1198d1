"""`ktir-outline`: finding the layers of a model, which are its runs of equal ops."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cache
from itertools import count, groupby
from math import prod
from typing import NamedTuple

from torch_mlir import ir

from ktir.dialect.aten import (
    LAYER_CALL,
    AtenFunction,
    Call,
    Slot,
    build_calls,
    leaves,
    read_function,
    substitute,
)
from ktir.dialect.attributes import host_type
from ktir.dialect.bindings import body, functions
from ktir.dialect.layers import build_function, build_layer, finish_function, layers_of
from ktir.dialect.locations import source_of
from ktir.dialect.module import main_of, options_of
from ktir.machine.options import Options, is_within
from ktir.passes.framework.base import Pass
from ktir.passes.torch_to_ktir.macs import macs_of
from ktir.passes.torch_to_ktir.placement import is_random

LEAST_OPS, MANY_OPS = 3, 16
WEIGHTS_PER_CUT = 200
"""What enters and leaves a layer passes through LPDDR5. The planner would cut a long run of ops
there anyway, but a short one must have this many times more bytes of weights to hide the cost."""


class Outline(Pass):
    """Make one function of each run of ops that the model repeats, such as a transformer's layer.

    Before:  the ops of `layers.0`, and then the same ops of `layers.1` on other weights
    After:   a function `@layer_0` with those ops, and two calls of it
    Leaves alone: a run that differs in any op, constant, shape or line; one with no product or
    with random numbers; and a short one, whose results are better kept in LX.

    Module paths only say where a run may begin and end. The ops decide which runs are equal.
    """

    name = "ktir-outline"
    accepts = ("torch",)

    def run(self, module: ir.Operation) -> None:
        if layers_of(module):
            return
        function = read_function(main := main_of(module))
        if groups := _Finder(function, options_of(module)).groups():
            _rewrite(module, main, function, groups)


class _Run(NamedTuple):
    """Adjacent calls of `main` within one module, as a function."""

    positions: range
    path: str
    function: AtenFunction


class _Finder:
    """Finds the groups of equal runs among the ops of `main`."""

    def __init__(self, function: AtenFunction, options: Options) -> None:
        self._calls, self._given = function.calls, set(function.arguments)
        self._reads = [list(leaves(call.args, Slot)) for call in self._calls]
        self._last_read = {slot: n for n, slots in enumerate(self._reads) for slot in slots}
        self._last_read |= dict.fromkeys(function.results, len(self._calls))
        sources = [source_of(call.location) for call in self._calls]
        self._paths = [source.module.split(".") for source in sources]

        @cache
        def settings(path: str) -> Hashable:
            """Tells which options apply to a path, since layers that differ in them differ."""
            pins = (fnmatchcase(path, pattern) for pattern, _ in options.splits)
            return *pins, *(is_within(path, pattern) for pattern in options.quantize_exclude)

        numbers: dict[Hashable, int] = {}
        self._kinds = [
            numbers.setdefault((_kind(call), file, line, settings(path)), len(numbers))
            for call, (path, file, line) in zip(self._calls, sources, strict=True)
        ]

    def groups(self) -> list[list[_Run]]:
        """Returns the groups of runs that are each to become one layer.

        The search starts with the whole model, and goes one level of modules deeper in each round.
        It does not look inside a run that has joined a group, so layers are as large as possible.
        """
        found, pending, depth = [], [range(len(self._calls))], 0
        while pending:
            pieces = [piece for each in pending for piece in self._periods(each)]
            alike = defaultdict[Hashable, list[range]](list)
            for piece in pieces:
                alike[tuple(self._kinds[piece.start : piece.stop])].append(piece)
            taken: set[range] = set()
            for candidates in alike.values():
                if len(candidates) > 1 and len(candidates[0]) >= LEAST_OPS:
                    groups = list(self._equal_among(candidates, depth))
                    taken.update(run.positions for group in groups for run in group)
                    found += groups
            rest = (piece for piece in pieces if piece not in taken)
            pending = [child for piece in rest for child in self._children(piece, depth)]
            depth += 1
        return found

    def _children(self, positions: range, depth: int) -> Iterator[range]:
        for name, run in groupby(positions, lambda n: self._paths[n][depth : depth + 1]):
            if name and len(inside := list(run)) >= LEAST_OPS:
                yield range(inside[0], inside[-1] + 1)

    def _periods(self, positions: range) -> list[range]:
        """Cuts apart the calls of a module that is called several times in a row."""
        start, stop, size = positions.start, positions.stop, len(positions)
        marks = list(zip(self._kinds[start:stop], self._paths[start:stop], strict=True))
        sizes = (n for n in range(1, size // 2 + 1) if size % n == 0 and marks[n] == marks[0])
        period = next((n for n in sizes if marks[n:] == marks[:-n]), size)
        return [positions[n : n + period] for n in range(0, size, period or 1)]

    def _equal_among(self, candidates: Sequence[range], depth: int) -> Iterator[list[_Run]]:
        groups = defaultdict[Hashable, list[_Run]](list)
        for positions in candidates:
            path = ".".join(self._paths[positions.start][:depth])
            run = _Run(positions, path, self._function(positions))
            inner_paths = tuple(tuple(self._paths[n][depth:]) for n in positions)
            groups[_wiring(run.function), inner_paths].append(run)
        for group in groups.values():
            if len(group) > 1 and self._pays(group):
                yield group

    def _function(self, positions: range) -> AtenFunction:
        calls = self._calls[positions.start : positions.stop]
        made = dict.fromkeys(slot for call in calls for slot in call.results if slot)
        read = dict.fromkeys(slot for n in positions for slot in self._reads[n])
        arguments = [slot for slot in read if slot not in made and slot.literal is None]
        results = [slot for slot in made if self._last_read.get(slot, 0) >= positions.stop]
        return AtenFunction(arguments, calls, results)

    def _pays(self, group: Sequence[_Run]) -> bool:
        """Tells whether a group may become a layer, and is worth its traffic through LPDDR5."""
        arguments, calls, results, _ = group[-1].function
        if any(map(is_random, calls)) or not any(map(macs_of, calls)):
            return False
        weights = [slot for slot in arguments if slot in self._given]
        crossing = [*results, *(slot for slot in arguments if slot not in self._given)]
        return len(calls) >= MANY_OPS or _bytes(weights) >= WEIGHTS_PER_CUT * _bytes(crossing)


def _bytes(slots: Sequence[Slot]) -> int:
    return sum(prod(slot.shape) * slot.dtype.itemsize for slot in slots)


def _kind(call: Call) -> Hashable:
    """Returns all that a call says, apart from which tensors it reads. `repr` tells 1 from 1.0."""
    constants = repr(
        substitute(call.args, Slot, lambda x: x.literal is None or x.literal.tobytes())
    )
    results = tuple(slot and (slot.shape, slot.dtype) for slot in call.results)
    bodies = tuple((_wiring(each), *map(_kind, each.calls)) for each in call.bodies)
    return call.name, constants, results, bodies


def _wiring(function: AtenFunction) -> Hashable:
    """Describes which tensor each call reads and each result is, and the arguments' types."""
    made = (slot for call in function.calls for slot in call.results)
    numbers = {slot: n for n, slot in enumerate([*function.arguments, *made])}
    read = [*leaves(tuple(call.args for call in function.calls), Slot), *function.results]
    types = tuple((slot.shape, slot.dtype) for slot in function.arguments)
    return types, tuple(numbers.get(x, (x.shape, x.dtype)) for x in read)


def _rewrite(
    module: ir.Operation, main: ir.Operation, function: AtenFunction, groups: list[list[_Run]]
) -> None:
    taken = functions(module)
    names = (name for n in count() if (name := f"layer_{n}") not in taken)
    replacements: dict[range, Call] = {}
    for group, name in zip(sorted(groups, key=lambda g: g[0].positions.start), names, strict=False):
        first = group[0].function
        with ir.InsertionPoint(body(module)), _location(group[0]):
            layer = build_layer(name, [host_type(x.shape, x.dtype) for x in first.arguments])
            _fill(layer, first)
        for run in group:
            arguments, _, results, _ = run.function
            replacements[run.positions] = Call(
                LAYER_CALL + name, tuple(arguments), results, _location(run)
            )
    calls = list(function.calls)
    for positions in sorted(replacements, key=lambda each: -each.start):
        calls[positions.start : positions.stop] = [replacements[positions]]
    with ir.InsertionPoint(main), main.location:
        kept = {name: main.attributes.get(name) for name in ("arg_attrs", "res_attrs")}
        built = build_function("main", list(body(main).arguments.types), **kept)
        _fill(built, function._replace(calls=calls))
    main.erase()


def _fill(built: ir.Operation, function: AtenFunction) -> None:
    with ir.InsertionPoint(body(built)):
        results = build_calls(function, body(built).arguments)
    finish_function(built, results)


def _location(run: _Run) -> ir.Location:
    """Returns a location with the path of the run's module, and the lines of its first op."""
    first = run.function.calls[0].location
    lines = first.child_loc if isinstance(first, ir.NameLoc) else first
    return ir.Location.name(run.path, lines) if run.path else lines
