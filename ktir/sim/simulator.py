"""A module at the `loops` stage, decoded once and loaded on a card for any number of runs."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import groupby
from math import prod

import numpy as np
from torch_mlir import ir

from ktir.dialect.bindings import body, functions, ops_in
from ktir.dialect.derivations import Derivation, derivations_of
from ktir.dialect.layers import layers_of
from ktir.dialect.module import main_of, options_of, stage_of, target_of
from ktir.dialect.ops import (
    AssignOp,
    BufferOp,
    CopyBackOp,
    CopyInOp,
    LaunchOp,
)
from ktir.errors import Error
from ktir.machine.formats import Array
from ktir.sim.check import CheckedTape, ProgramObserver
from ktir.sim.decode import Op, Type, decode_function
from ktir.sim.device import Card, Writes
from ktir.sim.function import CoreFunction
from ktir.sim.host_values import LITERAL, HostValues
from ktir.sim.layers import with_layers_inlined
from ktir.sim.links import LockStep, Steps, run_together
from ktir.sim.loading import Loaded
from ktir.sim.memory import Workspace
from ktir.sim.native.pages import committing
from ktir.sim.run import LaunchHook, Run, kind_of, no_buffer
from ktir.sim.tape import Tape
from ktir.support.changes import Changes
from ktir.support.host import HostCall, HostTensor


class Simulator:
    """A module at the `loops` stage, ready to run. Build it inside `mlir_context()`."""

    def __init__(self, module: ir.Operation, host_call: HostCall) -> None:
        module = module.operation
        if (stage := stage_of(module)) != "loops":
            raise Error(f"the simulator runs the loops stage, but this module is at {stage}")
        main, known = decode_function(main_of(module)), functions(module)
        layers = {name: decode_function(layer) for name, layer in layers_of(module).items()}
        self.main = with_layers_inlined(main, layers)
        ops = list(self.main.walk())
        launched = {op.attributes["callee"] for op in ops if op.name == LaunchOp.OPERATION_NAME}
        defined = {name for name, function in known.items() if len(function.regions[0].blocks)}
        if missing := launched - defined:
            raise Error(f"@main launches @{min(missing)}, which has no body")
        self.target = target_of(module)
        decoded = {name: decode_function(known[name]) for name in launched}
        self.functions = {
            name: CoreFunction(op, decoded, self.target.cores) for name, op in decoded.items()
        }
        launches = (
            op for op in reversed(self.main.blocks[0].ops) if op.name == LaunchOp.OPERATION_NAME
        )
        self._untraced = list({op.attributes["callee"]: op for op in launches}.values())
        """The first launch of each function, leaving out those in loops."""
        self._host = HostValues(self.main, _derivations(module, main), host_call)
        targets = {
            op.operands[1]
            for op in ops
            if op.name in (CopyBackOp.OPERATION_NAME, AssignOp.OPERATION_NAME)
        }
        self.written = [n for n, x in enumerate(self.main.blocks[0].arguments) if x in targets]
        """The positions of the arguments that a run changes."""
        self._kept = sorted(_arguments_behind_residents(ops, self._host.derivations))
        self._heavy = _worth_hashing_ahead(self._kept, main.blocks[0].types)
        self._own, self._loaded_for = Card(shared=False), list[HostTensor]()
        self._loaded: Loaded | None = None
        chose_dl16 = options_of(module).numerics == "dl16"
        self._observer, workspace = ProgramObserver(self.target, chose_dl16), Workspace()
        self._plain_tape = partial(Tape, workspace)
        self._hot_tape = partial(Tape, workspace, is_hot=True)
        # A buffer depends on nothing, and would only cut a stretch of the host's ops in two.
        acting = (op for op in self.main.blocks[0].ops if op.name != LITERAL)
        ordered = sorted(acting, key=lambda op: op.name != BufferOp.OPERATION_NAME)
        self._stretches = [(kind, list(ops)) for kind, ops in groupby(ordered, kind_of)]
        self._checked_tape = partial(CheckedTape, self._observer, workspace)
        self._lock = threading.Lock()

    def run(
        self,
        arguments: Sequence[HostTensor],
        check: bool = False,
        before_launch: LaunchHook | None = None,
        accept: Callable[[list[Array]], None] = lambda results: None,
        card: Card | None = None,
        changes: Changes | None = None,
        writes: Writes = Writes.HOST,
    ) -> list[Array]:
        """Takes all of `main`'s arguments in order. With `check`, a fault raises `CheckError`.

        No argument is written until the run has ended and `accept` has seen its results. Given
        `changes`, the writes wait there. Without a `card` to share, the program has one of its own.
        """
        own = Changes()
        steps = self.steps(arguments, check, before_launch, accept, card, changes or own, writes)
        results = run_together([steps], LockStep(1))
        own.apply()
        return results

    def steps(
        self,
        arguments: Sequence[HostTensor],
        check: bool,
        before_launch: LaunchHook | None,
        accept: Callable[[list[Array]], None],
        card: Card | None,
        changes: Changes,
        writes: Writes,
    ) -> Steps:
        """Runs as one of several cards, which wait for each other at collectives and at the end."""
        card = card or self._own
        with self._lock, card.lock:
            try:
                self._host.begin(arguments, card)
                self._observer.begin()
                tape = self._checked_tape if check else self._plain_tape
                observer = self._observer if check else None
                loaded = self._load(card, defers=writes is not Writes.HOST)
                run = Run(loaded, self.functions, self._host, tape, observer, writes)
                run.before_launch = before_launch
                if not check and not before_launch:
                    run.replays, run.hot_tape = loaded.replays, self._hot_tape
                    run.replays.begin(self.functions)
                    run.values |= run.replays.values
                run.begin(self.written)
                if self._heavy:
                    self._host.hash_ahead(self._heavy)
                unfilled, loaded.unfilled = loaded.unfilled, []
                with committing(unfilled):
                    if not check:  # the checker follows each op as it is traced
                        self._trace_ahead(loaded)
                    results = yield from run.main(self._stretches, self.main.blocks[0].yielded)
                accept(results)
                yield np.empty(0)
                run.commit(changes)
                return results
            except MemoryError:
                raise Error("this machine has too little memory to simulate the program") from None
            finally:
                self._host.end()

    def _trace_ahead(self, loaded: Loaded) -> None:
        """Traces the functions before any runs, so that their kernels are compiled in one batch."""
        while self._untraced:
            op = self._untraced.pop()
            function = self.functions[op.attributes["callee"]]
            pointers = [loaded.pointers[n] for n in op.operands if n in loaded.pointers]
            if len(pointers) == len(op.operands) == len(function.op.blocks[0].arguments):
                function.trace_ahead(pointers, self._plain_tape, no_buffer)

    def _load(self, card: Card, defers: bool) -> Loaded:
        """Resident buffers are found by their host tensors, so they follow one that is replaced."""
        kept = [*self._kept, *(self.written if defers else ())] if card.shared else []
        sources = [self._host.sources[n] for n in kept]
        if self._loaded is None or sources != self._loaded_for or not self._loaded.is_on(card):
            self._loaded = Loaded(card, self.main, self.target, self._host.identify, defers)
            self._loaded_for = sources
        return self._loaded


def _derivations(module: ir.Operation, main: Op) -> dict[int, Derivation]:
    function, (block,) = main_of(module), main.blocks
    numbers = dict(zip(body(function).arguments, block.arguments, strict=True))
    for op, decoded in zip(ops_in(function), block.ops, strict=False):
        if op.name in ("func.call", "torch.vtensor.literal"):
            numbers.update(zip(op.results, decoded.results, strict=True))
    return {numbers[value]: each for value, each in derivations_of(module).items()}


def _arguments_behind_residents(ops: list[Op], derivations: Mapping[int, Derivation]) -> set[int]:
    resident = {op.results[0] for op in ops if "resident" in op.attributes and op.results}
    copies = (op for op in ops if op.name == CopyInOp.OPERATION_NAME and op.operands[1] in resident)
    values = [op.operands[0] for op in copies]
    return {n for value in values if value in derivations for n in derivations[value].arguments}


def _worth_hashing_ahead(arguments: Sequence[int], types: Sequence[Type]) -> list[int]:
    """Gives the large arguments with the largest first, if they are worth waking a thread for."""
    sizes = {n: prod(types[n].shape or ()) * types[n].element.size for n in arguments}
    large = sorted((n for n in sizes if sizes[n] >= 1 << 17), key=lambda n: -sizes[n])
    return large if sum(sizes[n] for n in large[1:]) >= 1 << 21 else []
