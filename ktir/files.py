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
"""Says in JSON what ktir wrote in a folder. It may replace those files and no others."""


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
def atomic_folder(path: StrPath, holds: str = "an export") -> Iterator[Path]:
    """Yield an empty folder, whose files replace those that ktir last wrote in `path`.

    Other files in `path` stay. If one of them is in the way, or if ktir last wrote something
    other than what this folder `holds`, nothing is changed.
    """
    with _writing(path) as target:
        if target.exists() and not target.is_dir():
            raise Error(f"cannot write the folder {path}: it is a file")
        try:
            held, previous = read_ledger(target)
        except Error:
            held, previous = holds, []
        if held != holds and any(os.path.exists(target / name) for name in previous):
            raise Error(f"cannot write {holds} to {path}: it holds {held}; choose another folder")
        with _workspace(target if target.exists() else target.parent) as workspace:
            fresh = workspace / "new"
            fresh.mkdir()
            yield fresh
            files = (file for file in fresh.rglob("*") if not file.is_dir())
            names = sorted({file.relative_to(fresh).as_posix() for file in files} - {LEDGER})
            (fresh / LEDGER).write_text(json.dumps({"holds": holds, "files": names}, indent=0))
            if target.exists():
                _exchange(fresh, names, target, previous)
            else:
                fresh.rename(target)


def read_ledger(folder: Path) -> tuple[str, list[str]]:
    """What a folder holds, and the relative names of its files."""
    with suppress(OSError, ValueError, RecursionError):
        match (folder / LEDGER).is_file() and json.loads((folder / LEDGER).read_bytes()):
            case {"holds": str(holds), "files": [*names]}:
                return holds, list(map(str, names))
    raise Error(f"{folder / LEDGER} is missing or damaged")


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


def _exchange(fresh: Path, names: list[str], target: Path, previous: list[str]) -> None:
    """Move our old files out and the new ones in, or else put everything back."""
    old = [name for name in previous if _is_inside(target, name)]
    old = [name for name in dict.fromkeys([*old, LEDGER]) if (target / name).is_file()]
    for name in sorted(set(names) - set(old)):
        if os.path.lexists(target / name) or not _is_inside(target, name):
            raise Error(
                f"cannot write {target}: ktir did not write the {name} that is in the way; "
                "move it, or choose another folder"
            )
    moves = [(target / name, fresh.with_name("old") / name) for name in old]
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


def _is_inside(folder: Path, name: str) -> bool:
    """Whether a name stays in the folder, with no `..` or symbolic link on the way."""
    path = folder / name
    return "\0" not in name and folder in path.parents and os.path.realpath(path) == str(path)
