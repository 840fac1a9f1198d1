"""SuperDSC, the input of Spyre's back end: run it and verify it without a card."""

import os
from pathlib import Path
from typing import Any

from ktir.errors import Error
from ktir.files import whole_folder
from ktir.formats import Array
from ktir.superdsc.interpreter.device import Device
from ktir.superdsc.interpreter.export import MANIFEST, Export
from ktir.superdsc.interpreter.library import Library

__all__ = ["Device", "run", "verify"]


def run(folder: str | os.PathLike[str], *args: Any) -> list[Array]:
    """Run an exported folder from its files alone, in DL16, on NumPy arrays or torch tensors.

    An argument that the model writes to is updated in place. To run a bundle that has no
    manifest, use `Device`.
    """
    return Export(whole_folder(folder)).run(args)


def verify(path: str | os.PathLike[str]) -> list[Path]:
    """Check an exported folder, a bundle or one JSON file against the device's static rules.

    Returns the JSON files that it checked, or raises `ktir.Error` at the first fault.
    """
    path, library = whole_folder(path), Library()
    if path.name == MANIFEST or os.path.exists(path / MANIFEST):
        export = Export(path.parent if path.name == MANIFEST else path)
        export.verify()
        library = export.library
    elif path.suffix.lower() == ".json":
        library.verify_file(path)
    elif os.path.exists(path):
        library.verify_bundle(path)
    else:
        raise Error(f"{path}: no such file or folder")
    return list(library.operations)
