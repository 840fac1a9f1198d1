"""A device function, traced by the time of its first launch and replayed on each one."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import TypeVar

import ktir.sim.ops  # noqa: F401
from ktir.errors import Error
from ktir.machine.formats import Array
from ktir.sim.decode import Op
from ktir.sim.faults import Fault
from ktir.sim.grid import Grid, grids
from ktir.sim.interpreter import Interpreter, Operand
from ktir.sim.memory import Allocation
from ktir.sim.pointers import Binding, Pointer
from ktir.sim.tape import Tape, TooEarly

_MOST_ORDERS = 6
_MOST_TRACES = 8

Walker = TypeVar("Walker", bound=Interpreter)


@dataclass(eq=False)
class Trace:
    tape: Tape
    bindings: list[Binding]
    """A binding for each pointer argument."""
    absolute: dict[bool, Binding]


Argument = Pointer[Allocation] | Array
"""A pointer into a buffer, or a NumPy scalar."""
Absolute = Callable[[bool], Allocation]
"""The buffer that constant addresses point into: that of LX if the argument is true."""
NewTape = Callable[[Grid, Op], Tape]
Launch = Callable[[NewTape, Absolute], Trace]


class CoreFunction:
    def __init__(self, op: Op, functions: Mapping[str, Op], most_cores: int) -> None:
        self.op, self.functions, self.most_cores = op, functions, most_cores
        self._traces: dict[Hashable, Trace] = {}

    @property
    def has_small_ops(self) -> bool:
        """Whether a hot tape would compile ops that some trace leaves to NumPy."""
        return any(trace.tape.has_small_ops for trace in self._traces.values())

    def launch(self, arguments: Sequence[Argument], new_tape: NewTape, absolute: Absolute) -> Trace:
        return self.prepared(arguments)(new_tape, absolute)

    def prepared(self, arguments: Sequence[Argument]) -> Launch:
        """A launch that can be made many times, with all worked out that will be the same."""
        aims = [(each.base, _byte_offset(each)) for each in arguments if type(each) is Pointer]
        return partial(self._launch, arguments, aims, tuple(map(_signature, arguments)))

    def trace_ahead(
        self, arguments: Sequence[Argument], new_tape: NewTape, absolute: Absolute
    ) -> None:
        """Traces a launch that is yet to come, and runs nothing.

        If that takes data or meets an error, it is left to the launch, which traces in its turn.
        """

        def early_tape(grid: Grid, op: Op) -> Tape:
            tape = new_tape(grid, op)
            tape.is_early = True
            return tape

        if not self._traces:
            with suppress(TooEarly, Error):
                trace = self._best_trace(arguments, early_tape, absolute)
                self._traces[new_tape, tuple(map(_signature, arguments))] = trace

    def _launch(
        self,
        arguments: Sequence[Argument],
        aims: Sequence[tuple[Allocation, int]],
        kind: Hashable,
        new_tape: NewTape,
        absolute: Absolute,
    ) -> Trace:
        if trace := self._traces.get(key := (new_tape, kind)):
            for binding, (buffer, offset) in zip(trace.bindings, aims, strict=True):
                binding.aim(buffer, offset)
            for is_lx, binding in trace.absolute.items():
                binding.aim(absolute(is_lx), 0)
        else:
            trace = self._best_trace(arguments, new_tape, absolute)
            if trace.tape.is_whole:
                if len(self._traces) >= _MOST_TRACES:
                    del self._traces[next(iter(self._traces))]
                self._traces[key] = trace
        trace.tape.play()
        return trace

    def _best_trace(
        self, arguments: Sequence[Argument], new_tape: NewTape, absolute: Absolute
    ) -> Trace:
        """Try orders of the core's digits until one makes every address linear."""
        traces = []
        for grid in islice(grids(self.op.attributes.get("grid", ())), _MOST_ORDERS):
            if grid.cores > self.most_cores:
                raise Fault(
                    f"has a grid of {grid.cores} cores, but the target has {self.most_cores}"
                )
            trace = self._trace(arguments, new_tape(grid, self.op), absolute)
            if not trace.tape.irregular or not trace.tape.is_whole:
                return trace
            traces.append(trace)
        return min(traces, key=lambda trace: trace.tape.irregular)

    def _trace(self, arguments: Sequence[Argument], tape: Tape, absolute: Absolute) -> Trace:
        trace, _ = self.interpret(Interpreter, arguments, tape, absolute)
        tape.finish()
        return trace

    def interpret(
        self,
        kind: Callable[..., Walker],
        arguments: Sequence[Argument],
        tape: Tape,
        absolute: Absolute,
    ) -> tuple[Trace, Walker]:
        """Walk the function's ops onto a tape, with an interpreter of this kind."""
        trace, values = Trace(tape, [], {}), list[Operand]()
        for argument in arguments:
            if isinstance(argument, Pointer):
                trace.bindings.append(Binding(argument.base, _byte_offset(argument)))
                values.append(Pointer(trace.bindings[-1]))
            else:
                values.append(argument)

        def origin(is_lx: bool) -> Binding:
            if is_lx not in trace.absolute:
                trace.absolute[is_lx] = Binding(absolute(is_lx))
            return trace.absolute[is_lx]

        interpreter = kind(tape, self.functions, origin)
        interpreter.run(self.op.blocks[0], values)
        return trace, interpreter


def _signature(argument: Argument) -> Hashable:
    """All that a trace assumes about an argument."""
    if isinstance(argument, Pointer):
        return argument.base.element, argument.base.memory.pitch
    return bytes(argument.tobytes())


def _byte_offset(pointer: Pointer[Allocation]) -> int:
    element = pointer.base.element
    return int(pointer.offset) * element.size if element else 0
