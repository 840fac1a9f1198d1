"""SuperDSC, the input of Spyre's back end: run it and verify it without a card."""

import os
from pathlib import Path
from typing import Any

from ktir.errors import Error
from ktir.machine.formats import Array
from ktir.superdsc.interpreter.device import Device
from ktir.superdsc.interpreter.export import MANIFEST, Export
from ktir.superdsc.interpreter.fields import as_path
from ktir.superdsc.interpreter.lint import Verifier
from ktir.support.files import whole_folder

__all__ = ["Device", "run", "verify"]


def run(folder: str | os.PathLike[str], *args: Any) -> list[Array]:
    """Run an exported folder from its files alone, in DL16, on NumPy arrays or torch tensors.

    An argument that the model writes to is updated in place, and may not overlap another. To run a
    bundle that has no manifest, use `Device`.
    """
    return Export(whole_folder(as_path(folder))).run(args)


def verify(path: str | os.PathLike[str]) -> list[Path]:
    """Check an exported folder, a bundle or one JSON file against the back end's rules.

    Returns the JSON files that it checked, or raises one `ktir.Error` that lists the faults.
    """
    path, verifier = whole_folder(as_path(path)), Verifier()
    if path.name == MANIFEST or os.path.exists(path / MANIFEST):
        verifier.export(Export(path.parent if path.name == MANIFEST else path))
    elif path.suffix.lower() == ".json":
        verifier.file(path)
    elif os.path.exists(path):
        verifier.bundle(path)
    else:
        raise Error(f"{path}: no such file or folder")
    return verifier.verdict()
