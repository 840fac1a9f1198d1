"""A saved program: MLIR for each stage, the weights, the signature, and their checksums."""

import hashlib
import json
import os
import tempfile
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from torch_mlir import ir

from ktir.dialect.context import mlir_context
from ktir.dialect.interface import model_arguments_of
from ktir.dialect.module import STAGES, options_of, stage_of, target_of
from ktir.dialect.schedule import read_schedule
from ktir.dialect.syntax import read_text, read_upstream
from ktir.errors import Error
from ktir.machine.backend_checks import BrokenRule, broken_rule
from ktir.passes.framework.pipeline import verify_input
from ktir.runtime.compilation import Stages, log
from ktir.runtime.executable import Executable, MainSignature, Portable, Selector, Signature
from ktir.runtime.planning import plan
from ktir.runtime.saved_weights import ALL_SHARDS, WEIGHTS, read_weights, write_weights
from ktir.runtime.settings import Settings, cache_folder
from ktir.support.arrays import read_arrays
from ktir.support.files import LEDGER, StrPath, atomic_folder, read_ledger, whole_folder
from ktir.support.host import ArrayTensor

FORMAT = "ktir-program"
VERSION = 2
"""Version 1 does not say where results lie in memory, and gives each memory of its own."""

MANIFEST = "program.json"
SIGNATURE = "signature.json"

Saved = tuple[Executable | None, Selector | None]


class StoredStages(Stages):
    """Stages that an earlier release may have planned."""


def write_saved(executable: Executable, folder: StrPath, varying: Portable | None) -> None:
    """If the sizes vary, the stages are those of the latest bucket, and state the options."""
    described, weights = varying or (executable.signature.to_json(), executable.weights)
    with atomic_folder(folder, "a saved program") as fresh:
        for stage in executable.stages.names:
            text = executable.stages.text(stage, locations=True)
            (fresh / f"{stage}.mlir").write_text(text, encoding="utf-8")
        log.info("Saving")
        (fresh / SIGNATURE).write_text(json.dumps(described), encoding="utf-8")
        cards = _cards_of(executable.stages)
        if weights is not None:
            write_weights(fresh, weights, () if varying else executable.arguments, cards)
        checksums = {file.name: _checksum(file) for file in sorted(fresh.iterdir())}
        manifest = {"format": FORMAT, "version": VERSION, "sha256": checksums}
        (fresh / MANIFEST).write_text(json.dumps(manifest, indent=2), encoding="utf-8")


def packed(save: Callable[[StrPath], None]) -> dict[str, bytes]:
    """The files of a saved program, in memory."""
    with tempfile.TemporaryDirectory() as parent:
        save(folder := Path(parent, "program"))
        return {file.name: file.read_bytes() for file in folder.iterdir()}


def unpacked(files: dict[str, bytes]) -> Saved:
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            Path(folder, name).write_bytes(data)
        return read_saved(folder)


def is_saved(folder: Path) -> bool:
    folder = whole_folder(folder)
    return (folder / MANIFEST).exists() or (folder / "loops.mlir").exists()


def read_saved(folder: StrPath) -> Saved:
    if not isinstance(folder, str | os.PathLike):
        raise Error(f"expected the path of a saved program, but got {folder!r}")
    try:
        return _read(whole_folder(folder))
    except OSError as error:
        raise Error(f"cannot load {folder}: {error.filename}: {error.strerror}") from None
    except Error as error:
        raise Error(f"cannot load {folder}: {error}") from None


def _read(folder: Path) -> Saved:
    names = _listed_files(folder)
    verify = partial(_verify, folder, names)
    verify(name for name in names if name not in ALL_SHARDS)
    # Read now, in case the folder changes, but parse a stage only if it is needed.
    paths = {stage: folder / f"{stage}.mlir" for stage in STAGES if f"{stage}.mlir" in names}
    stages = StoredStages(
        {s: partial(_parse, s, path, read_text(path)) for s, path in paths.items()}
    )
    with mlir_context():
        arguments = model_arguments_of(stages[stages.planned])
    described = _read_json(folder / SIGNATURE)
    if isinstance(described, dict) and "templates" in described:
        return None, _buckets(described, stages, folder / WEIGHTS if WEIGHTS in names else None)
    signature = MainSignature(arguments) if described is None else _signature(described)
    if WEIGHTS not in names:
        return Executable(stages, signature, None), None
    held = [a for a in arguments if a.kind != "input" and described is not None]
    return Executable(
        stages, signature, read_weights(folder, held, _cards_of(stages), verify)
    ), None


def _buckets(described: Any, stages: Stages, file: Path | None) -> Selector:
    from ktir.runtime.buckets import LoadedBuckets

    with mlir_context():
        module = stages[stages.planned]
        settings = Settings(target_of(module), None, vars(options_of(module)), cache_folder(None))
    weights = None
    if file is not None:
        weights = {name: ArrayTensor(x, private=True) for name, x in read_arrays(file).items()}
    return LoadedBuckets(described, weights, partial(plan, settings=settings, passes=()))


def _cards_of(stages: Stages) -> int:
    with mlir_context():
        return options_of(stages[stages.planned]).cards


class PlannedAgainWarning(UserWarning):
    """An export does not follow the plan that was saved."""


def planned_again(stages: Stages, fault: BrokenRule) -> ir.Operation:
    """A plan that the back end takes, for a stored program whose own has this fault."""
    for start in ("graph", "torch") if isinstance(stages, StoredStages) else ():
        if start in stages.names:
            module = Stages.starting_at(stages[start])["scratchpad"]
            ops = read_schedule(module).as_run().device_ops
            if not any(broken_rule(op.geometry, op.in_lx) for op in ops):
                advice = "without any passes of your own that ran after it"
                message = f"{fault}; planned again from stage {start}, {advice}"
                warnings.warn(message, PlannedAgainWarning, stacklevel=3)
                return module
    raise fault


def _listed_files(folder: Path) -> dict[str, str]:
    """Each with its checksum."""
    if not folder.is_dir():
        raise Error("there is no such folder")
    match _read_json(folder / MANIFEST):
        case {"format": "ktir-program", "version": int(version)} if version > VERSION:
            raise Error(f"it has format version {version}, newer than this ktir's {VERSION}")
        case {"format": "ktir-program", "version": 1 | 2, "sha256": dict(checksums)}:
            names = set(checksums)
        case _:
            raise Error(f"{MANIFEST} does not describe a saved program")
    known = {SIGNATURE, WEIGHTS, *ALL_SHARDS, *(f"{stage}.mlir" for stage in STAGES)}
    if not {SIGNATURE, "loops.mlir"} <= names <= known:
        raise Error(f"{MANIFEST} lists the wrong files")
    # Some ways of copying a folder leave out hidden files, so the ledger may be absent.
    if (folder / LEDGER).exists() and set(read_ledger(folder)[1]) != {MANIFEST, *names}:
        raise Error(f"{MANIFEST} does not list the files that were saved")
    return checksums


def _verify(folder: Path, checksums: dict[str, str], names: Iterable[str]) -> None:
    for name in names:
        if _checksum(folder / name) != checksums.get(name):
            raise Error(f"{name} is truncated or altered: its checksum does not match")


def _parse(stage: str, path: Path, text: str) -> ir.Operation:
    module = read_upstream(text, str(path)).operation
    if stage_of(module) != stage:
        raise Error(f"{path} holds stage {stage_of(module)}")
    verify_input(module)
    return module


def _signature(described: Any) -> Signature:
    from ktir.frontend.calling import signature

    return signature.Signature.from_json(described)


def _read_json(path: Path) -> Any:
    try:
        return json.loads(_regular(path).read_bytes())
    except (ValueError, RecursionError):
        raise Error(f"{path.name} is truncated or is not JSON") from None


def _checksum(path: Path) -> str:
    with _regular(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _regular(path: Path) -> Path:
    """Reading a pipe or a device might never end."""
    if not path.is_file():
        raise Error(f"{path.name} is missing")
    return path
