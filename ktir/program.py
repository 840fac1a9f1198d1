"""What `ktir.compile` returns."""

import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any, Protocol

from torch_mlir import ir as mlir

from ktir.dialect.context import mlir_context
from ktir.dialect.layers import layers_of
from ktir.dialect.module import options_of
from ktir.errors import Error
from ktir.machine.backend_checks import BrokenRule
from ktir.report import Report
from ktir.runtime.cards import Cards
from ktir.runtime.compilation import log
from ktir.runtime.entry import Entry
from ktir.runtime.footprint import figures_of, memory_of
from ktir.runtime.saved import Saved, packed, planned_again, unpacked, write_saved
from ktir.runtime.variant import Args, Kwargs, Variant
from ktir.sim.device import Writes
from ktir.support.activity import announce
from ktir.support.changes import Changes
from ktir.support.files import StrPath


class Driver(Protocol):
    """The host's part of a call that is more than one run of one plan, as a training step is."""

    def call(self, program: "Program", args: Args, kwargs: Kwargs, check: bool) -> object: ...

    def settle(self, program: "Program") -> None:
        """Brings the program's entry points up to date, before they are saved or exported."""

    def to_json(self) -> object:
        """Gives what a loaded program needs to do the same, or raises if nothing would do."""


class Program:
    """A compiled model. Call it as you would the model; calls from several threads take turns.

    It has named entry points, which share one copy of the weights on its cards. `save` and
    `export_superdsc` write all of them, and the other methods describe the latest call.
    """

    def __init__(self, entries: dict[str, Entry], cards: Cards, driver: Driver | None = None):
        self.entries, self.cards, self.driver = entries, cards, driver
        self._latest: Entry | None = None
        self._lock = threading.RLock()

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        """Run the loop nest in the simulator, and return what the model returns."""
        return _untraced(partial(self._call, args, kwargs, check=False))

    def check(self, /, *args: object, **kwargs: object) -> Any:
        """Run with poisoned memory and every access checked. A fault raises `ktir.CheckError`."""
        return _untraced(partial(self._call, args, kwargs, check=True))

    def entry(self, name: str) -> "Program":
        """Gives one entry point as a program, with the same cards, weights and state."""
        if name not in self.entries:
            raise Error(
                f"there is no entry point {name!r}, only {', '.join(self.entries) or 'none'}"
            )
        program = Program({name: self.entries[name]}, self.cards, self.driver)
        program._lock = self._lock
        return program

    def frozen(self) -> "Program":
        """Gives the latest variant as a program that does not look over its model at each call."""
        if self.driver or any(each.varying or each.buckets for each in self.entries.values()):
            raise Error("a training step, or a program whose sizes vary, cannot be frozen")
        return Program({"main": Entry.of([self.variant])}, self.cards)

    def ir(
        self, stage: str = "loops", *, locations: bool | None = None, pretty: bool = True
    ) -> str:
        """The MLIR text of a stage, from which `ktir.compile` and `ktir-opt` can resume.

        Locations are left out unless asked for, or needed later on for their module paths.
        Ops are in their own syntax, or with `pretty=False` in MLIR's generic form.
        """
        stages = self.variant.stages
        if locations is None:
            with mlir_context():
                options = options_of(stages[stage])
                has_layers = stage == "torch" and bool(layers_of(stages["graph"]))
            pinned = bool(options.splits) and stage not in ("scratchpad", "loops")
            locations = pinned or (
                stage == "torch" and any((options.quantize_exclude, options.tp_plan, has_layers))
            )
        return stages.text(stage, locations, pretty)

    def report(self) -> Report:
        """Modelled time, traffic and LX use, op by op. Print it, or write it as a page."""
        with self._lock:
            report = self.variant.report()
            latest = {name: x for name, entry in self.entries.items() if (x := entry.latest)}
            if len(latest) < 2:
                return report
            entries = tuple(figures_of(*each) for each in latest.items())
            return replace(report, entries=entries, program_bytes=memory_of(latest.values()))

    def save(self, folder: StrPath) -> None:
        """Write a folder that `ktir.load` reads back without the model's code."""
        with self._lock:
            current = [(name, self.entries[name], x) for name, x in self._current().items()]
            write_saved(folder, current, self.driver and self.driver.to_json())

    def export_superdsc(self, folder: StrPath, schema: str = "classic") -> None:
        """Write a SuperDSC bundle for each kernel, in the "classic" or the "lean" schema."""
        from ktir.superdsc.emit import Plan, write_plans

        with self._lock, mlir_context():
            listed = [(name, x) for name, each in self._current().items() for x in each[::-1]]
            log.info("Writing SuperDSC")

            def write(module_of: Callable[[Variant], mlir.Operation]) -> None:
                plans = [
                    Plan(n, module_of(x), None if x.is_meta else x.weights or None)
                    for n, x in listed
                ]
                write_plans(plans, folder, schema)

            try:
                write(lambda variant: variant.stages["scratchpad"])
            except BrokenRule as fault:
                write(partial(planned_again, fault=fault))

    def export_ktir(
        self,
        folder: StrPath,
        args: object = None,
        kwargs: Mapping[str, object] | None = None,
        *,
        intrinsics: str = "math",
    ) -> None:
        """Write each function in upstream KTIR's syntax, with test vectors if given arguments.

        `intrinsics` chooses the form: "math" for ktir-cpu, or "spyreop" for IBM's scheduler.
        """
        from ktir.upstream import write_export

        with self._lock, mlir_context():
            if args is None and kwargs is None:
                self._current()
                write_export(self.variant.stages["loops"], folder, intrinsics=intrinsics)
                return
            if self.driver:
                raise Error("a training step has no test vectors; export it without arguments")
            call = as_call(args, kwargs)
            variant = self.select(self._only_entry(), *call)
            self.cards.read_back(variant.weights.values())
            arguments = variant.rehearsal(variant.signature.flatten(*call))
            module = variant.stages["loops"]
            write_export(module, folder, arguments, variant.simulator_of, intrinsics)

    def __copy__(self) -> "Program":
        return self

    def __reduce__(self) -> tuple[object, ...]:
        """A pickle or a deep copy is the program as saved and loaded, with weights of its own."""
        if not all(entry.fixed for entry in self.entries.values()):
            raise Error(
                "a program that compiles for each new shape needs its model, so it cannot be "
                "pickled or deep-copied; give args to ktir.compile, or copy the model instead"
            )
        return _unpickled, (packed(self.save),)

    @property
    def is_compiled(self) -> bool:
        return any(entry.latest for entry in self.entries.values())

    @property
    def variant(self) -> Variant:
        """The plan that served the latest call."""
        for entry in self._by_recency().values():
            if latest := entry.latest:
                return latest
        raise Error("the shapes are not known yet: call the program, or give args to compile")

    def select(self, entry: Entry, args: Args, kwargs: Kwargs) -> Variant:
        """Gives an entry point's variant for a call, and compiles it if need be."""
        with self._lock:
            variant, self._latest = entry.select(args, kwargs), entry
            variant.keeps_state = self.cards.writes is Writes.CARD
            return variant

    def run(
        self,
        variant: Variant,
        args: Args,
        kwargs: Kwargs,
        check: bool = False,
        changes: Changes | None = None,
    ) -> Any:
        """Runs the variant that `select` gave. Given `changes`, its writes wait there."""
        with self._lock:
            result = variant(args, kwargs, self.cards, check, changes)
            announce("call", (self, variant))
            return result

    def _call(self, args: Args, kwargs: Kwargs, check: bool) -> object:
        with self._lock:
            if self.driver:
                return self.driver.call(self, args, kwargs, check)
            return self.run(self.select(self._only_entry(), args, kwargs), args, kwargs, check)

    def _only_entry(self) -> Entry:
        if len(self.entries) != 1:
            names = ", ".join(self.entries) or "none so far"
            raise Error(f"choose an entry point with program.entry(name); this program has {names}")
        return next(iter(self.entries.values()))

    def _by_recency(self) -> dict[str, Entry]:
        """Gives the entry points, with that of the latest call first."""
        return dict(sorted(self.entries.items(), key=lambda item: item[1] is not self._latest))

    def _current(self) -> dict[str, list[Variant]]:
        """What leaves the process is the model as it is now, not as the latest call found it."""
        if self.driver:
            self.driver.settle(self)
        found = {name: x for name, entry in self._by_recency().items() if (x := entry.current())}
        for variant in {self.variant, *(x for variants in found.values() for x in variants)}:
            self.cards.read_back(variant.weights.values())
        return found


def loaded(saved: Saved) -> Program:
    """Makes the program that a folder describes."""
    driver = None
    if saved.training is not None:
        from ktir.integrations.training.saved_step import SavedStep

        driver = SavedStep(saved.training, saved.entries)
    return Program(saved.entries, Cards(shared=saved.holds_weights), driver)


def _untraced(run: Callable[[], object]) -> object:
    """Keeps a call out of PyTorch's tracers, if those have been imported."""
    return _outside_tracers()(run) if "torch._dynamo" in sys.modules else run()


@cache
def _outside_tracers() -> Callable[[Callable[[], object]], object]:
    """An import statement takes a twentieth of a small call, even when it has nothing to load."""
    from ktir.frontend.capture.nesting import outside_tracers

    return outside_tracers  # type: ignore[no-any-return]


def _unpickled(files: dict[str, bytes]) -> Program:
    return loaded(unpacked(files))


def as_call(args: object, kwargs: Mapping[str, object] | None) -> tuple[Args, Kwargs]:
    """Gives example arguments as a tuple and a dictionary. A lone tensor needs no tuple."""
    if kwargs is not None and not hasattr(kwargs, "keys"):
        raise Error(f"kwargs must be a dictionary, not {type(kwargs).__name__}")
    positional = () if args is None else args if isinstance(args, tuple | list) else (args,)
    return tuple(positional), dict(kwargs or {})
