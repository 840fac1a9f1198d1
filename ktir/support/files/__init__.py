"""Writing files so that a failure leaves what was there, and nothing foreign is ever deleted."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ktir.errors import Error
from ktir.support.files.stand_in import standing_in
from ktir.support.files.workspace import exchange, is_inside, undo_killed_write, workspace

StrPath = str | os.PathLike[str]

LEDGER = ".ktir-files"
"""Says in JSON what ktir wrote in a folder. It may replace those files and no others."""

_FOREIGN_ENTRIES = 1000
"""A folder with more than these, such as a home folder, gets no stand-in."""


@contextmanager
def atomic_file(path: StrPath) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block succeeds."""
    with _writing(path) as target:
        if target.is_dir():
            raise Error(f"cannot write {path}: it is a folder")
        if Path(path).exists() and not Path(path).is_file():
            yield Path(path)  # a pipe or a device, such as /dev/stdout
            return
        with workspace(target.parent, target.name) as space:
            (fresh := space / "new" / target.name).parent.mkdir()
            yield fresh
            if target.exists():
                shutil.copymode(target, fresh)
            os.replace(fresh, target)


@contextmanager
def atomic_folder(path: StrPath, holds: str = "an export") -> Iterator[Path]:
    """Yield an empty folder, whose files replace those that ktir last wrote in `path`.

    Other files in `path` stay. If one of them is in the way, or if ktir last wrote something
    other than what this folder `holds`, nothing is changed.
    """
    with _writing(path) as target, ExitStack() as stack:
        if target.exists() and not target.is_dir():
            raise Error(f"cannot write the folder {path}: it is a file")
        beside = None
        with suppress(OSError):  # a folder that exists can be written although its parent cannot
            if target != target.parent:
                beside = stack.enter_context(workspace(target.parent, target.name))
        space = stack.enter_context(workspace(target)) if target.exists() or not beside else beside
        old = _replaceable(target, holds)
        (fresh := space / "new").mkdir()
        yield fresh
        files = (file for file in fresh.rglob("*") if not file.is_dir())
        names = sorted({file.relative_to(fresh).as_posix() for file in files} - {LEDGER})
        (fresh / LEDGER).write_text(json.dumps({"holds": holds, "files": names}, indent=0))
        if space is beside:
            fresh.rename(target)
            return
        _refuse_obstacles(target, set(names) - set(old))
        if beside:
            limit = 2 * len(old) + _FOREIGN_ENTRIES
            target = stack.enter_context(standing_in(target, beside / "mirror", space.name, limit))
        exchange(target / space.name, old, [LEDGER, *names])


def whole_folder(path: StrPath) -> Path:
    """A folder to read, as it was before any write that was killed halfway."""
    try:
        undo_killed_write(Path(path))
    except OSError as error:
        raise Error(f"cannot undo the unfinished write in {path}: {error.strerror}") from error
    return Path(path)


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


def _replaceable(folder: Path, holds: str) -> list[str]:
    """The files that ktir last wrote there, and its ledger."""
    try:
        held, names = read_ledger(folder)
    except Error:
        held, names = holds, []
    if held != holds and any(os.path.exists(folder / name) for name in names):
        raise Error(f"cannot write {holds} to {folder}: it holds {held}; choose another folder")
    names = [name for name in names if is_inside(folder, name)]
    return [name for name in dict.fromkeys([*names, LEDGER]) if (folder / name).is_file()]


def _refuse_obstacles(folder: Path, names: set[str]) -> None:
    for name in sorted(names):
        if os.path.lexists(folder / name) or not is_inside(folder, name):
            raise Error(
                f"cannot write {folder}: ktir did not write the {name} that is in the way; "
                "move it, or choose another folder"
            )
