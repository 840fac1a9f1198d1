"""Writing files so that a failure leaves what was there, and nothing foreign is ever deleted."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ktir.errors import Error

StrPath = str | os.PathLike[str]

LEDGER = ".ktir-files"
"""A JSON list of the files that ktir wrote in a folder. It may replace those and no others."""


@contextmanager
def atomic_file(path: StrPath) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block succeeds."""
    with _writing(path) as target:
        if target.is_dir():
            raise Error(f"cannot write {path}: it is a folder")
        if Path(path).exists() and not Path(path).is_file():
            yield Path(path)  # a pipe or a device, such as /dev/stdout
            return
        with _workspace(target.parent) as workspace:
            yield workspace / target.name
            if target.exists():
                shutil.copymode(target, workspace / target.name)
            os.replace(workspace / target.name, target)


@contextmanager
def atomic_folder(path: StrPath) -> Iterator[Path]:
    """Yield an empty folder, whose files replace those that ktir last wrote in `path`.

    Other files in `path` stay. If one of them is in the way, nothing is changed.
    """
    with _writing(path) as target:
        if target.exists() and not target.is_dir():
            raise Error(f"cannot write the folder {path}: it is a file")
        with _workspace(target if target.exists() else target.parent) as workspace:
            fresh = workspace / "new"
            fresh.mkdir()
            yield fresh
            files = (file for file in fresh.rglob("*") if not file.is_dir())
            names = sorted({file.relative_to(fresh).as_posix() for file in files} - {LEDGER})
            (fresh / LEDGER).write_text(json.dumps(names, indent=0), encoding="utf-8")
            if target.exists():
                _exchange(fresh, names, target, workspace / "old")
            else:
                fresh.rename(target)


def written_files(folder: Path) -> list[str]:
    """The relative names in a folder's ledger."""
    try:
        names = json.loads((folder / LEDGER).read_bytes())
    except (OSError, ValueError, RecursionError):
        names = None
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise Error(f"{folder / LEDGER} is missing or damaged")
    return names


@contextmanager
def _writing(path: StrPath) -> Iterator[Path]:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in str(path):
        raise Error(f"expected a path to write to, but got {path!r}")
    try:
        yield Path(os.path.realpath(path))
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def _workspace(parent: Path) -> Iterator[Path]:
    """A scratch folder on the same file system as the target, so that renaming is atomic."""
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".ktir-", dir=parent) as name:
        yield Path(name)


def _exchange(fresh: Path, names: list[str], target: Path, attic: Path) -> None:
    """Move our old files out and the new ones in, or else put everything back."""
    old = [name for name in _previous(target) if _is_inside(target, name)]
    old = [name for name in dict.fromkeys([*old, LEDGER]) if (target / name).is_file()]
    for name in sorted(set(names) - set(old)):
        if os.path.lexists(target / name) or not _is_inside(target, name):
            raise Error(
                f"cannot write {target}: ktir did not write the {name} that is in the way; "
                "move it, or choose another folder"
            )
    moves = [(target / name, attic / name) for name in old]
    moves += [(fresh / name, target / name) for name in [LEDGER, *names]]
    started = 0
    try:
        for source, destination in moves:
            destination.parent.mkdir(parents=True, exist_ok=True)
            started += 1
            source.rename(destination)
    except BaseException:
        for source, destination in reversed(moves[:started]):
            if not source.exists():
                destination.rename(source)
        raise
    finally:
        folders = {parent for name in [*old, *names] for parent in Path(name).parents[:-1]}
        for folder in sorted(folders, reverse=True):
            with suppress(OSError):  # only empty folders go
                (target / folder).rmdir()


def _previous(folder: Path) -> list[str]:
    try:
        return written_files(folder)
    except Error:
        return []


def _is_inside(folder: Path, name: str) -> bool:
    """Whether a name stays in the folder, with no `..` or symbolic link on the way."""
    path = folder / name
    return "\0" not in name and folder in path.parents and os.path.realpath(path) == str(path)
