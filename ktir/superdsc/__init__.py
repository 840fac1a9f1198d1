"""SuperDSC, the input of Spyre's back end: run it and verify it without a card."""

import os
from itertools import chain
from pathlib import Path

from ktir.errors import Error
from ktir.machine.formats import Array
from ktir.superdsc.interpreter.device import Device
from ktir.superdsc.interpreter.export import MANIFEST, Export
from ktir.superdsc.interpreter.fields import as_path
from ktir.superdsc.interpreter.lint import Verifier
from ktir.support.files import whole_folder

__all__ = ["Device", "run", "verify"]


def run(folder: str | os.PathLike[str], *args: object, entry: str | None = None) -> list[Array]:
    """Run an exported folder from its files alone, in DL16, on NumPy arrays or torch tensors.

    `entry` names an entry point, and the default is that of the program's latest call. Of its
    plans, the first that takes these shapes runs.

    An argument that the model writes to is updated in place, and may not overlap another. To run a
    bundle that has no manifest, use `Device`.
    """
    first = Export(whole_folder(as_path(folder)) / MANIFEST)
    entries = first.entries()
    wanted = next((name for name, _ in entries), None) if entry is None else entry
    if not (paths := [path for name, path in entries if name == wanted]):
        raise Error(f"{folder} has no entry point {entry!r}, only {', '.join(dict(entries))}")
    exports = (first if path == first.path else Export(path) for path in paths)
    latest = next(exports)  # which says what is wrong with arguments that no plan takes
    return next((each for each in chain([latest], exports) if each.takes(args)), latest).run(args)


def verify(path: str | os.PathLike[str]) -> list[Path]:
    """Check an exported folder, a bundle or one JSON file against the back end's rules.

    Returns the JSON files that it checked, or raises one `ktir.Error` that lists the faults.
    """
    path, verifier = whole_folder(as_path(path)), Verifier()
    if path.name == MANIFEST or os.path.exists(path / MANIFEST):
        verifier.export(first := Export(path if path.name == MANIFEST else path / MANIFEST))
        for other in {each: None for _, each in first.entries() if each != first.path}:
            verifier.export(Export(other))
    elif path.suffix.lower() == ".json":
        verifier.file(path)
    elif os.path.exists(path):
        verifier.bundle(path)
    else:
        raise Error(f"{path}: no such file or folder")
    return verifier.verdict()
