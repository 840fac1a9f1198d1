"""Walking a function's ops for all cores at once.

Where cores part ways, all of them still follow the code, and a mask says whose loads and stores
count. Where they disagree on something that must be a single number, such as a size, each group
that agrees finishes the block by itself.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from ktir.errors import Error
from ktir.machine.formats import Array
from ktir.sim.affine import compact
from ktir.sim.decode import Block, Op, Type
from ktir.sim.faults import Fault, Unrunnable
from ktir.sim.pointers import Binding, Pointer
from ktir.sim.tape import Tape
from ktir.sim.tensors import Shape, Strided, Value

Operand = Value | Pointer[Binding]
"""The value of a number or a tensor. An index may turn out to be a pointer."""
Rule = Callable[..., object]
"""Takes the interpreter, the op and its operands' values. Returns a value, or a list of them."""
RULES: dict[str, Rule] = {}
AnyRule = TypeVar("AnyRule", bound=Rule)

DYNAMIC = -(1 << 63)
MAX_OPS = 1 << 24
"""Far beyond any real kernel, so that a loop without end is an error rather than a hang."""


def rule(*names: str) -> Callable[[AnyRule], AnyRule]:
    """Give ops their meaning. A dialect's name stands for those of its ops that have no other."""

    def register(function: AnyRule) -> AnyRule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


class _Disagreement(Exception):
    def __init__(self, table: Array) -> None:
        self.table = table


class Interpreter:
    def __init__(
        self, tape: Tape, functions: Mapping[str, Op], absolute: Callable[[bool], Binding]
    ) -> None:
        self.tape, self.grid, self.functions = tape, tape.grid, functions
        self.absolute = absolute
        """Address 0 of LX if its argument is true, or else of LPDDR5."""
        self.values: dict[int, object] = {}
        self.callers: list[dict[int, object]] = []
        self.active: Array | None = None
        """The cores that are really here, if not all are."""
        self.positions: Sequence[Array] = ()
        """Inside a structured op, the value of each loop."""
        self.budget = MAX_OPS

    def run(self, block: Block, arguments: Sequence[object] = ()) -> list[Any]:
        """The values that a block yields."""
        self.spend(len(block.ops) + 1)
        self.values.update(zip(block.arguments, arguments, strict=False))
        yielded = self._resume(block, 0)
        for value in (*block.arguments, *block.yielded):
            if value not in block.captured:
                self.values.pop(value, None)
        return yielded

    def spend(self, ops: int) -> None:
        self.budget -= ops
        if self.budget < 0:
            raise Error(f"would run more than {MAX_OPS} ops")

    def evaluate(self, op: Op, operands: Sequence[object]) -> object:
        """Give an op's value, or a list of them."""
        apply = RULES.get(op.name) or RULES.get(op.name.partition(".")[0], _unknown)
        return apply(self, op, *operands)

    def _resume(self, block: Block, first: int) -> list[object]:
        values, tape = self.values, self.tape
        for position, op in enumerate(block.ops[first:], first):
            tape.op = op
            try:
                results = self.evaluate(op, [values[n] for n in op.operands])
            except _Disagreement as disagreement:
                return self._resume_in_groups(block, position, disagreement.table)
            except (Fault, Unrunnable) as error:
                error.op = error.op or op
                raise
            except OverflowError:
                raise Unrunnable("has a number that does not fit in 64 bits", op) from None
            except Error as error:
                raise Unrunnable(str(error), op) from None
            if type(results) is list:
                values.update(zip(op.results, results, strict=True))
            elif op.results:
                values[op.results[0]] = results
            del results
            for value in op.last_uses:
                del values[value]
        return [values[value] for value in block.yielded]

    def _resume_in_groups(self, block: Block, first: int, table: Array) -> list[object]:
        if any("inter_tile" in inner.name for op in block.ops[first:] for inner in op.walk()):
            message = "has sizes that differ between cores which go on to exchange data"
            raise Unrunnable(message, block.ops[first])
        shared, merged = dict(self.values), None
        for choice in np.unique(self.among_active(table)):
            self.values.update(shared)
            with self.masked(table == choice):
                yielded = self._resume(block, first)
            merged = self.merge(table == choice, yielded, merged or yielded, block.yielded_types)
        return merged or []

    @contextmanager
    def masked(self, cores: Array) -> Iterator[None]:
        outer = self.active
        cores = compact(np.asarray(cores if outer is None else cores & outer))
        self.active = None if cores.all() else cores
        try:
            yield
        finally:
            self.active = outer

    def among_active(self, table: Array) -> Array:
        """A table's entries for the cores that are here."""
        if self.active is None:
            return table
        table, active = np.broadcast_arrays(table, self.active)
        return np.asarray(table[active])

    def known(self, value: Operand) -> Array:
        if isinstance(value, Pointer):
            raise Error("uses a pointer as a number")
        return self.tape.known(value)

    def uniform(self, value: Operand) -> int:
        """The one number that all the active cores have."""
        table = self.known(value)
        if table.size > 1 and np.ptp(self.among_active(table)):
            raise _Disagreement(table)
        return int(self.among_active(table).flat[0])

    def sizes(self, static: Sequence[int], dynamic: Sequence[Operand]) -> Shape:
        """Fill in the dynamic entries of a list of sizes or strides."""
        remaining = iter(dynamic)
        sizes = tuple(self.uniform(next(remaining)) if n == DYNAMIC else n for n in static)
        if any(size < 0 for size in sizes):
            raise Error(f"has a negative size or stride in {list(sizes)}")
        return sizes

    def shape_of(self, tensor: Strided) -> Shape:
        """A tensor's shape on one core."""
        return tensor.shape[: len(tensor.shape) - len(self.grid.shape)]

    def merge(
        self, cores: Array, these: Sequence[object], those: Sequence[object], types: Sequence[Type]
    ) -> list[object]:
        """Values that are `these` on some cores, and `those` on the others."""
        return [self.choose(cores, *each) for each in zip(these, those, types, strict=True)]

    def choose(self, condition: Value, this: object, that: object, type: Type) -> object:
        if this is that:
            return this
        if isinstance(this, Pointer) and isinstance(that, Pointer) and this.base is that.base:
            return Pointer(this.base, np.where(self.known(condition), this.offset, that.offset))
        if not isinstance(this, Strided | np.ndarray) or not isinstance(that, Strided | np.ndarray):
            return this if self.uniform(self.known(condition).astype(int)) else that
        if type.shape is not None and this.shape != that.shape:
            raise Error("yields tensors whose shapes differ between cores")
        return self.tape.apply(np.where, [condition, this, that], type.element)


def _unknown(interpreter: Interpreter, op: Op, *operands: object) -> None:
    raise Error("cannot be simulated")
