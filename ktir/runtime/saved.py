"""A saved program: the stages and the signature of each variant, the weights, and checksums.

The files of the latest variant have plain names, and those of the others begin with a number.
"""

import hashlib
import json
import os
import re
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from torch_mlir import ir

from ktir.dialect.context import mlir_context
from ktir.dialect.interface import Argument, model_arguments_of
from ktir.dialect.module import STAGES, options_of, stage_of, target_of
from ktir.dialect.schedule import read_schedule
from ktir.dialect.syntax import read_text, read_upstream
from ktir.errors import Error
from ktir.machine.backend_checks import BrokenRule, broken_rule
from ktir.passes.framework.pipeline import verify_input
from ktir.runtime.compilation import Stages, log
from ktir.runtime.entry import Entry
from ktir.runtime.planning import Planner
from ktir.runtime.saved_weights import ALL_SHARDS, WEIGHTS, read_weights, write_weights
from ktir.runtime.settings import Settings, cache_store
from ktir.runtime.variant import MainSignature, Signature, Variant, Weights
from ktir.support.files import LEDGER, StrPath, atomic_folder, read_ledger, whole_folder
from ktir.support.pool import Pool

FORMAT = "ktir-program"
VERSION = 2
"""Version 1 has one variant and no list of entry points, and gives each result its own memory."""

MANIFEST = "program.json"
SIGNATURE = "signature.json"
ENTRIES = "entries.json"
_OF_A_VARIANT = re.compile(rf"(\d+-)?(signature\.json|({'|'.join(STAGES)})\.mlir)")


class Saved(NamedTuple):
    entries: dict[str, Entry]
    training: object
    """What the host does in a training step, as JSON, or None for any other program."""
    holds_weights: bool
    """This is false for a program that came as MLIR, whose caller passes them."""


class StoredStages(Stages):
    """Stages that an earlier release may have planned."""


class _Record(NamedTuple):
    """One variant in a folder. If sizes vary it is the latest bucket, which states the options."""

    entry: str
    stages: Stages
    described: object
    """The signature, or else the templates, as JSON."""
    keys: Mapping[str, str]
    """Where each weight is stored, if not under its name. Templates say that themselves."""

    @property
    def varies(self) -> bool:
        return isinstance(self.described, dict) and "templates" in self.described

    def held(self) -> dict[str, Argument]:
        """Gives the arguments that the program supplies, each under its stored key."""
        with mlir_context():
            arguments = model_arguments_of(self.stages[self.stages.planned])
        own = (a for a in arguments if a.kind != "input" and self.described is not None)
        return {a.name: a._replace(name=self.keys.get(a.name, a.name)) for a in own}


def write_saved(
    folder: StrPath, entries: Sequence[tuple[str, Entry, list[Variant]]], training: object
) -> None:
    """Writes each entry point with the variants given, of which the last is its latest."""
    pool = Pool()
    records = [record for each in entries for record in _records(*each, pool)]
    listed = [{"entry": record.entry, "keys": record.keys} for record in records]
    with atomic_folder(folder, "a saved program") as fresh:
        for number, record in enumerate(records):
            for stage in record.stages.names:
                text = record.stages.text(stage, locations=True, pretty=False)
                (fresh / f"{_prefix(number)}{stage}.mlir").write_text(text, encoding="utf-8")
            _write_json(fresh / f"{_prefix(number)}{SIGNATURE}", record.described)
        log.info("Saving")
        if listed != [{"entry": "main", "keys": {}}] or training is not None:
            _write_json(fresh / ENTRIES, {"variants": listed, "training": training})
        if not any(variant.is_meta for *_, variants in entries for variant in variants):
            write_weights(fresh, pool.tensors, _held(records), _cards_of(records[0].stages))
        checksums = {file.name: _checksum(file) for file in sorted(fresh.iterdir())}
        manifest = {"format": FORMAT, "version": VERSION, "sha256": checksums}
        (fresh / MANIFEST).write_text(json.dumps(manifest, indent=2), encoding="utf-8")


def _records(name: str, entry: Entry, variants: list[Variant], pool: Pool) -> Iterator[_Record]:
    def store(weights: Weights) -> dict[str, str]:
        return {name: pool.add(name, tensor) for name, tensor in weights.items()}

    latest = variants[-1]
    buckets = (
        entry.varying.completed(latest.call) if entry.varying and latest.call else entry.buckets
    )
    if buckets:
        yield _Record(name, latest.stages, buckets.to_json(store), {})
        return
    for variant in reversed(variants):
        if entry.tracer:
            entry.tracer.require_saveable(variant)
        keys = {own: key for own, key in store(variant.weights).items() if key != own}
        yield _Record(name, variant.stages, variant.signature.to_json(), keys)


def _held(records: Sequence[_Record]) -> list[Argument]:
    """Lists the stored weights. One is stored in shards only if every plan divides it alike."""
    held, varies = dict[str, Argument](), any(record.varies for record in records)
    for argument in (x for record in records if not record.varies for x in record.held().values()):
        if held.setdefault(argument.name, argument).shard != argument.shard or varies:
            held[argument.name] = argument._replace(shard=None)
    return list(held.values())


def _prefix(number: int) -> str:
    return f"{number}-" if number else ""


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
    listed, training = _listed_variants(folder) if ENTRIES in names else ([("main", {})], None)
    records = []
    for number, (entry, keys) in enumerate(listed):
        prefix = _prefix(number)
        if not {prefix + SIGNATURE, f"{prefix}loops.mlir"} <= names.keys():
            raise Error(f"{MANIFEST} lists the wrong files")
        # Read now, in case the folder changes, but parse a stage only if it is needed.
        paths = {s: folder / f"{prefix}{s}.mlir" for s in STAGES if f"{prefix}{s}.mlir" in names}
        stages = StoredStages({s: partial(_parse, s, x, read_text(x)) for s, x in paths.items()})
        records.append(_Record(entry, stages, _read_json(folder / (prefix + SIGNATURE)), keys))
    weights = None
    if WEIGHTS in names:
        weights = read_weights(folder, _held(records), _cards_of(records[0].stages), verify)
    entries = {
        name: _entry([record for record in reversed(records) if record.entry == name], weights)
        for name in dict(listed)
    }
    return Saved(entries, training, holds_weights=records[0].described is not None)


def _listed_variants(folder: Path) -> tuple[list[tuple[str, dict[str, str]]], object]:
    """Gives the entry point and the weights' keys of each variant, and what training needs."""
    match _read_json(folder / ENTRIES):
        case {"variants": [_, *_] as variants, "training": training}:
            with suppress(TypeError, LookupError, AttributeError):
                return [
                    (str(x["entry"]), {n: str(k) for n, k in x["keys"].items()}) for x in variants
                ], training
    raise Error(f"{ENTRIES} does not list the program's variants")


def _entry(records: Sequence[_Record], weights: Weights | None) -> Entry:
    if not records[0].varies:
        return Entry.of(_variant(record, weights) for record in records)
    from ktir.runtime.buckets import Buckets

    with mlir_context():
        module = records[0].stages[records[0].stages.planned]
        settings = Settings(target_of(module), None, vars(options_of(module)), cache_store(None))
    return Entry(Planner(settings), buckets=Buckets.from_json(records[0].described, weights))


def _variant(record: _Record, weights: Weights | None) -> Variant:
    with mlir_context():
        arguments = model_arguments_of(record.stages[record.stages.planned])
    described = record.described
    signature = MainSignature(arguments) if described is None else _signature(described)
    own = {} if weights is None else {name: weights[a.name] for name, a in record.held().items()}
    return Variant(record.stages, signature, own, is_meta=weights is None)


def _cards_of(stages: Stages) -> int:
    with mlir_context():
        return options_of(stages[stages.planned]).cards


class PlannedAgainWarning(UserWarning):
    """An export does not follow the plan that was saved."""


def planned_again(variant: Variant, fault: BrokenRule) -> ir.Operation:
    """Gives a plan that the back end takes, for a stored variant whose own may have this fault."""
    stages = variant.stages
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
    if not all(_OF_A_VARIANT.fullmatch(name) for name in names - {ENTRIES, WEIGHTS, *ALL_SHARDS}):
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


def _signature(described: object) -> Signature:
    from ktir.frontend.calling import signature

    return signature.Signature.from_json(described)


def _write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value), encoding="utf-8")


def _read_json(path: Path) -> object:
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
