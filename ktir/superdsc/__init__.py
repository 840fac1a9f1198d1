"""SuperDSC, the input of Spyre's back end: verify it, and run it with or without a card."""

import os
from pathlib import Path

from ktir.errors import Error
from ktir.machine.formats import Array
from ktir.superdsc.driver import Driver
from ktir.superdsc.driver.latest import fresh_driver
from ktir.superdsc.interpreter.device import Device
from ktir.superdsc.interpreter.fields import as_path
from ktir.superdsc.interpreter.lint import Verifier
from ktir.superdsc.interpreter.manifest import MANIFEST, read_plans
from ktir.support.files import whole_folder

__all__ = ["Device", "Driver", "load", "run", "verify"]


def run(
    folder: str | os.PathLike[str],
    *args: object,
    entry: str | None = None,
    runtime: str = "interpreter",
) -> list[Array]:
    """Run an exported folder from its files alone, in DL16, on NumPy arrays or torch tensors.

    `entry` names an entry point, and the default is that of the program's latest call. Of its
    plans, the first that takes these shapes runs. `runtime` is "interpreter", or "torch-spyre" for
    a card, which nobody has tried yet.

    An argument that the model writes to is updated in place, and may not overlap another. The
    model's own state starts from its exported values at every call; `load` keeps it. To run a
    bundle that has no manifest, use `Device`.
    """
    with fresh_driver(whole_folder(as_path(folder)), runtime) as driver:
        return driver.run(*args, entry=entry)


def load(folder: str | os.PathLike[str], runtime: str = "interpreter") -> Driver:
    """Open an exported folder for a series of calls, each of which sees the state of the last."""
    return Driver(whole_folder(as_path(folder)).absolute(), runtime)


def verify(path: str | os.PathLike[str]) -> list[Path]:
    """Check an exported folder, a bundle or one JSON file against the back end's rules.

    Returns the JSON files that it checked, or raises one `ktir.Error` that lists the faults.
    """
    path, verifier = whole_folder(as_path(path)), Verifier()
    if path.name == MANIFEST or os.path.exists(path / MANIFEST):
        for _, manifest in read_plans(path if path.name == MANIFEST else path / MANIFEST):
            verifier.export(manifest)
    elif path.suffix.lower() == ".json":
        verifier.file(path)
    elif os.path.exists(path):
        verifier.bundle(path)
    else:
        raise Error(f"{path}: no such file or folder")
    return verifier.verdict()
