"""Finds every way in which files break the rules that `ktir.machine.backend_rules` lists.

A file that breaks one of these still has a meaning, so a run applies none of them.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ktir.errors import Error
from ktir.superdsc.interpreter.addresses import bind
from ktir.superdsc.interpreter.bundle import read_bundle
from ktir.superdsc.interpreter.consistency import check_consistency
from ktir.superdsc.interpreter.decode import decode
from ktir.superdsc.interpreter.fields import Field
from ktir.superdsc.interpreter.lint import copies, indices, manifests, ops, shuffles, windows
from ktir.superdsc.interpreter.manifest import Manifest
from ktir.superdsc.interpreter.operation import Operation
from ktir.superdsc.interpreter.rules import check_rules

_SEGMENT_BYTES = 2**34
_CHECKS = (*ops.CHECKS, indices.check, *windows.CHECKS, shuffles.check)


class Verifier:
    """Goes on past each fault, to give them all at the end."""

    def __init__(self) -> None:
        self._faults: dict[str, None] = {}
        self._operations: dict[Path, Operation | None] = {}
        self._unsound: set[Path] = set()
        self._named: dict[Field, Path | None] = {}

    def export(self, export: Manifest) -> None:
        for launch in export.launches:
            self.bundle(launch.bundle, launch.addresses)
        for check in manifests.CHECKS:
            self._note(check(export))
        for transfer in export.transfers:
            self._note(copies.check(transfer, export.type_of(transfer.step["value"]).dtype))

    def bundle(self, path: Path, arguments: Sequence[int] | None = None) -> None:
        """Checks every call in a bundle.

        Without `arguments`, each size takes its largest value, and each address a segment's base.
        """
        with self._noting_errors():
            bundle, history = read_bundle(path), shuffles.History()
            if arguments is None:
                arguments = [
                    limits.get("max_value", n % 7 * _SEGMENT_BYTES)
                    for n, limits in enumerate(bundle.parameters.values())
                ]
            for call in bundle.calls(arguments):
                if call.filename not in self._named:
                    self._named[call.filename] = None
                    with self._noting_errors():
                        self._named[call.filename] = call.filename.neighbour()
                if (file := self._named[call.filename]) and (op := self._sound(file)):
                    with self._noting_errors(file):
                        starts = {each: bind(op, each, call.symbols, True) for each in op.operands}
                        self._note(history.check(op, call, starts))

    def file(self, path: Path) -> None:
        if op := self._sound(path):
            with self._noting_errors():
                for operand in op.operands:
                    if not operand.symbolic:
                        bind(op, operand, {}, True)

    def verdict(self) -> list[Path]:
        """The files that were checked, if none has a fault."""
        if len(self._faults) > 1:
            raise Error("\n".join([f"{len(self._faults)} faults:", *self._faults]))
        if self._faults:
            raise Error(*self._faults)
        return list(self._operations)

    def _sound(self, path: Path) -> Operation | None:
        """Checks a file once. Gives its op, unless it is too wrong for addresses to mean much."""
        if path not in self._operations:
            self._operations[path] = None
            with self._noting_errors(path):
                self._operations[path] = op = decode(path)
                for check in _CHECKS:
                    self._note(check(op))
                check_rules(op)
                check_consistency(op)
        return None if path in self._unsound else self._operations[path]

    def _note(self, faults: Iterable[str]) -> None:
        with self._noting_errors():
            for fault in faults:
                self._faults[fault] = None

    @contextmanager
    def _noting_errors(self, file: Path | None = None) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self._faults[str(error)] = None
            if file:
                self._unsound.add(file)
