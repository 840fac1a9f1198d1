"""Finds the ops that a bundle or a single file runs, and reads and checks each file once."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ktir.superdsc.interpreter.bundle import Bundle, read_bundle
from ktir.superdsc.interpreter.consistency import check_consistency
from ktir.superdsc.interpreter.decode import decode
from ktir.superdsc.interpreter.fields import Field
from ktir.superdsc.interpreter.operation import Operation
from ktir.superdsc.interpreter.rules import check_rules


class Library:
    def __init__(self, strict: bool = True) -> None:
        self.strict = strict
        self.operations: dict[Path, Operation] = {}
        self._bundles: dict[Path, Bundle] = {}
        self._named: dict[Field, Operation] = {}

    def operation(self, path: Path) -> Operation:
        if path not in self.operations:
            op = decode(path)
            check_rules(op)
            if self.strict:
                check_consistency(op)
            self.operations[path] = op
        return self.operations[path]

    def bundle(self, path: Path) -> Bundle:
        if path not in self._bundles:
            self._bundles[path] = read_bundle(path)
        return self._bundles[path]

    def calls(
        self, path: Path, arguments: Sequence[int]
    ) -> Iterator[tuple[Operation, Mapping[int, int]]]:
        """A bundle's ops with their symbols. A file is not opened before its turn."""
        for filename, symbols, _ in self.bundle(path).calls(arguments):
            if filename not in self._named:
                self._named[filename] = self.operation(filename.neighbour())
            yield self._named[filename], symbols
