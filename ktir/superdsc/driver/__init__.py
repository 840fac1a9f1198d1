"""The driver runs an export's steps on a runtime, which is our interpreter or a card.

Everything but the runtime's five calls happens here, on the host: packing and unpacking, host
functions, collectives, and the choice of what to upload again. So the tests cover all of that.
"""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from ktir.errors import Error
from ktir.machine.formats import Array
from ktir.superdsc.driver.card import Card
from ktir.superdsc.driver.plan import Plan
from ktir.superdsc.driver.run import Run
from ktir.superdsc.driver.runtime import Connection, Runtime, connect
from ktir.superdsc.interpreter.arguments import as_array, check_written
from ktir.superdsc.interpreter.fields import Field
from ktir.superdsc.interpreter.library import Library
from ktir.superdsc.interpreter.manifest import MANIFEST, Exchange, Manifest, read_plans
from ktir.superdsc.interpreter.runtime import PlannedMemory


class Driver:
    """A loaded export. Its entry points share the weights and the state, which stay on the cards.

    Calls from several threads take turns.
    """

    def __init__(self, folder: Path, runtime: str) -> None:
        self.folder, self._lock = folder, threading.Lock()
        self._stamp = _stamp(folder / MANIFEST)
        listed = read_plans(folder / MANIFEST)
        self.manifests = [manifest for _, manifest in listed]
        state = {x.stored[0][n].identity for x in self.manifests for n in _stored_and_written(x)}
        self._plans = [(name, Plan(manifest, state)) for name, manifest in listed]
        runtimes, self._gather = _connection(self.manifests[0], runtime)
        self._cards = [Card(number, each) for number, each in runtimes.items()]
        self._written_as: dict[str, object] = {}

    @property
    def is_current(self) -> bool:
        """Whether the folder still holds the export that was loaded."""
        return _stamp(self.folder / MANIFEST) == self._stamp

    def run(self, *args: object, entry: str | None = None) -> list[Array]:
        """Calls an entry point as `ktir.superdsc.run` does, but on the state of earlier calls."""
        with self._lock:
            if not self.is_current:  # files are read when first needed, so two exports could mix
                raise Error(f"{self.folder} has changed since it was loaded; load it again")
            if any(card.is_midway for card in self._cards):
                raise Error("an earlier call failed while it was changing the state; call reset()")
            return self._run(self._select(entry, args), args)

    def reset(self) -> None:
        """Puts the state back to its exported values."""
        with self._lock:
            self._written_as.clear()
            for card in self._cards:
                card.reset()

    def _select(self, entry: str | None, args: Sequence[object]) -> Plan:
        wanted = self._plans[0][0] if entry is None else entry
        if not (plans := [plan for name, plan in self._plans if name == wanted]):
            names = ", ".join(dict(self._plans))
            raise Error(f"{self.folder} has no entry point {entry!r}, only {names}")
        # If no plan takes the arguments, running the first says what is wrong with them.
        return next((plan for plan in plans if _takes(plan.manifest, args)), plans[0])

    def _run(self, plan: Plan, args: Sequence[object]) -> list[Array]:
        """Runs this process's cards a step at a time. Arguments are written once all have run."""
        manifest = plan.manifest
        names = [name.value for name in manifest.arguments]
        if len(args) != len(names):
            manifest.root["inputs"].fail(f"takes the arguments {names}, but got {len(args)}")
        given = {n: as_array(arg, f"argument {n!r}") for n, arg in zip(names, args, strict=True)}
        runs = [Run(plan, card) for card in self._cards]
        for card, run in zip(self._cards, runs, strict=True):
            for name in manifest.arguments:
                part = _part(manifest, name, given[name.value], card.number)
                run.define(name, part.copy() if name.value in manifest.written else part)
        check_written(dict(zip(names, args, strict=True)), manifest.written)
        self._require_one_division(plan)
        for position, step in enumerate(plan.steps):
            if isinstance(step, Exchange):
                sent = self._gather([run.send(step) for run in runs])
                for run in runs:
                    run.receive(step, sent)
            else:
                for run in runs:
                    run.take(step)
            for run in runs:
                run.release(plan.last_used_by[position])
        results = [np.array(runs[0].value(name)) for name in manifest.outputs]
        for name in manifest.arguments:
            if name.value in manifest.written:
                parts, shard = [run.value(name) for run in runs], manifest.shard_of(name)
                given[name.value][...] = shard.join(self._gather(parts)) if shard else parts[0]
        for card in self._cards:
            card.is_midway = False
        return results

    def _require_one_division(self, plan: Plan) -> None:
        """A tensor that two plans divide differently is stored twice, and a write reaches one."""
        manifest = plan.manifest
        for name in manifest.root["parameters"].elements() if manifest.cards > 1 else ():
            if self._written_as.get(name.value, shard := manifest.shard_of(name)) != shard:
                name.fail(f"another plan has written {name.value!r}, and divides it differently")
            if name.value in manifest.written:
                self._written_as[name.value] = shard


def _connection(manifest: Manifest, runtime: str) -> Connection:
    if manifest.lists_buffers:
        return connect(runtime, manifest.cards)
    if runtime != "interpreter":
        manifest.root["version"].fail("runs only on the interpreter; export the model again")
    library = Library()
    memories = {n: cast(Runtime[Any, Any], PlannedMemory(library)) for n in range(manifest.cards)}
    return Connection(memories)


def _stored_and_written(manifest: Manifest) -> set[str]:
    return manifest.written & manifest.stored[0].keys()


def _stamp(file: Path) -> tuple[int, int] | None:
    try:
        status = file.stat()
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_mtime_ns


def _takes(manifest: Manifest, args: Sequence[object]) -> bool:
    """Whether these arguments have the shapes and the dtypes that a plan was made for."""
    for name, arg in zip(manifest.arguments, args, strict=False):
        (shape, dtype), shard = manifest.type_of(name), manifest.shard_of(name)
        array = as_array(arg, f"argument {name.value!r}")
        if (array.shape, array.dtype) != (shard.whole(shape) if shard else shape, dtype):
            return False
    return len(args) == len(manifest.arguments)


def _part(manifest: Manifest, name: Field, whole: Array, card: int) -> Array:
    if (shard := manifest.shard_of(name)) is None:
        return whole
    if whole.shape != (shape := shard.whole(manifest.type_of(name).shape)):
        name.fail(f"{name.value!r} must have shape {shape}, but has {whole.shape}")
    return shard.take(whole, card, manifest.cards)
