"""What `ktir.compile` returns."""

import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from ktir.dialect.context import mlir_context
from ktir.dialect.module import options_of
from ktir.errors import Error
from ktir.machine.backend_checks import BrokenRule
from ktir.report import Report
from ktir.runtime.compilation import log
from ktir.runtime.executable import Executable, Selector
from ktir.runtime.saved import packed, planned_again, unpacked, write_saved
from ktir.support.activity import announce
from ktir.support.files import StrPath

if TYPE_CHECKING:
    from ktir.sim.device import Card


class Program:
    """A compiled model. Call it as you would the model; calls from several threads take turns.

    One that was compiled without example arguments is compiled for each new set of shapes, and
    its other methods describe the shapes of the latest call.
    """

    def __init__(self, executable: Executable | None, specialise: Selector | None = None):
        self._latest, self._specialise = executable, specialise
        self._lock = threading.RLock()
        self.card: Card | None = None
        """One to share with other programs, on which state then stays until it is read back."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the loop nest in the simulator, and return what the model returns."""
        return _untraced(partial(self._in_turn, args, kwargs, check=False))

    def check(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run with poisoned memory and every access checked. A fault raises `ktir.CheckError`."""
        return _untraced(partial(self._in_turn, args, kwargs, check=True))

    def ir(
        self, stage: str = "loops", *, locations: bool | None = None, pretty: bool = True
    ) -> str:
        """The MLIR text of a stage, from which `ktir.compile` and `ktir-opt` can resume.

        Locations are left out unless asked for, or needed to match module paths later on.
        Ops are in their own syntax, or with `pretty=False` in MLIR's generic form.
        """
        stages = self.executable.stages
        if locations is None:
            with mlir_context():
                options = options_of(stages[stage])
            pinned = bool(options.splits) and stage not in ("scratchpad", "loops")
            locations = pinned or (
                stage == "torch" and any((options.quantize_exclude, options.tp_plan))
            )
        return stages.text(stage, locations, pretty)

    def report(self) -> Report:
        """Modelled time, traffic and LX use, op by op. Print it, or write it as a page."""
        return self.executable.report()

    def save(self, folder: StrPath) -> None:
        """Write a folder that `ktir.load` reads back without the model's code."""
        with self._lock:
            executable = self._refreshed()
            write_saved(
                executable, folder, self._specialise.portable() if self._specialise else None
            )

    def export_superdsc(self, folder: StrPath, schema: str = "lean") -> None:
        """Write a SuperDSC bundle for each kernel, in the "lean" or the "classic" schema."""
        from ktir.superdsc.emit import write_export

        with self._lock, mlir_context():
            executable = self._refreshed()
            stages, weights = executable.stages, executable.weights or None
            log.info("Writing SuperDSC")
            try:
                write_export(stages["scratchpad"], folder, schema, weights)
            except BrokenRule as fault:
                write_export(planned_again(stages, fault), folder, schema, weights)

    def export_ktir(
        self,
        folder: StrPath,
        args: Any = None,
        kwargs: dict[str, Any] | None = None,
        *,
        intrinsics: str = "math",
    ) -> None:
        """Write each function in upstream KTIR's syntax, with test vectors if given arguments.

        `intrinsics` is the dialect of `exp` and the like: "math", or "spyreop" for IBM's scheduler.
        """
        from ktir.upstream import write_export

        with self._lock, mlir_context():
            if args is None and kwargs is None:
                write_export(self._refreshed().stages["loops"], folder, intrinsics=intrinsics)
                return
            call = as_call(args, kwargs)
            executable = self._select(*call)
            arguments = executable.rehearsal(executable.signature.flatten(*call))
            module = executable.stages["loops"]
            write_export(module, folder, arguments, executable.simulator_of, intrinsics)

    def __copy__(self) -> "Program":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle or a deep copy is the program as saved and loaded, with weights of its own."""
        if self._specialise is not None and not self._specialise.fixed:
            raise Error(
                "a program that compiles for each new shape needs its model, so it cannot be "
                "pickled or deep-copied; give args to ktir.compile, or copy the model instead"
            )
        return _unpickled, (packed(self.save),)

    @property
    def executable(self) -> Executable:
        if self._latest is None and self._specialise is not None:
            self._latest = self._specialise.again()
        if self._latest is None:
            raise Error("the shapes are not known yet: call the program, or give args to compile")
        self._latest.card = self.card
        return self._latest

    def _in_turn(self, args: tuple[Any, ...], kwargs: dict[str, Any], check: bool) -> Any:
        with self._lock:
            return self._run(args, kwargs, check)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any], check: bool) -> Any:
        executable = self._select(args, kwargs)
        result = executable(args, kwargs, check)
        announce("call", (self, executable))
        return result

    def _refreshed(self) -> Executable:
        """What leaves the process is the model as it is now, not as the latest call found it."""
        if self._specialise is not None:
            self._latest = self._specialise.again()
        self.executable.read_back()
        return self.executable

    def _select(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Executable:
        if self._specialise is not None:
            self._latest = self._specialise(args, kwargs)
        return self.executable


def _untraced(run: Callable[[], object]) -> object:
    """Keeps a call out of PyTorch's tracers, if those have been imported."""
    if "torch._dynamo" not in sys.modules:
        return run()
    from ktir.frontend.capture.nesting import outside_tracers

    return outside_tracers(run)


def _unpickled(files: dict[str, bytes]) -> Program:
    return Program(*unpacked(files))


def as_call(args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Example arguments as a tuple and a dictionary. A lone tensor needs no tuple."""
    if not isinstance(kwargs, dict | None) and not hasattr(kwargs, "keys"):
        raise Error(f"kwargs must be a dictionary, not {type(kwargs).__name__}")
    positional = () if args is None else args if isinstance(args, tuple | list) else (args,)
    return tuple(positional), dict(kwargs or {})
