"""Writing files so that a failure leaves what was there, and nothing foreign is ever deleted.

A write is prepared in a workspace. A file or a new folder then takes its name in one rename. In a
folder that exists, files are renamed one by one, under a journal from which that can be undone.
"""

import ctypes
import fcntl
import json
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from pathlib import Path

from ktir.errors import Error

StrPath = str | os.PathLike[str]

LEDGER = ".ktir-files"
"""Says in JSON what ktir wrote in a folder. It may replace those files and no others."""

PREFIX, _JOURNAL = ".ktir-writing-", "moves.json"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_FOREIGN_ENTRIES = 1000
"""A folder with more entries than this, such as a home folder, gets no stand-in."""


@contextmanager
def atomic_file(path: StrPath) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block succeeds."""
    with _writing(path) as target:
        if target.is_dir():
            raise Error(f"cannot write {path}: it is a folder")
        if Path(path).exists() and not Path(path).is_file():
            yield Path(path)  # a pipe or a device, such as /dev/stdout
            return
        with _workspace(target.parent, target.name) as space:
            yield (fresh := space / "new" / target.name)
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
                beside = stack.enter_context(_workspace(target.parent, target.name))
        space = stack.enter_context(_workspace(target)) if target.exists() or not beside else beside
        old = _replaceable(target, holds)
        yield (fresh := space / "new")
        files = (file for file in fresh.rglob("*") if not file.is_dir())
        names = sorted({file.relative_to(fresh).as_posix() for file in files} - {LEDGER})
        (fresh / LEDGER).write_text(json.dumps({"holds": holds, "files": names}, indent=0))
        if space is beside:
            fresh.rename(target)
            return
        for name in sorted(set(names) - set(old)):
            if os.path.lexists(target / name) or not _is_inside(target, name):
                raise Error(
                    f"cannot write {target}: ktir did not write the {name} that is in the way; "
                    "move it, or choose another folder"
                )
        if beside:
            limit = 2 * len(old) + _FOREIGN_ENTRIES
            target = stack.enter_context(_standing_in(target, beside / "mirror", limit))
        _exchange(_workspace_path(target), old, [LEDGER, *names])


def whole_folder(path: StrPath) -> Path:
    """Returns a folder to read, as it was before any write that was killed halfway."""
    try:
        if os.path.exists(_workspace_path(Path(path)) / _JOURNAL):
            _remove_abandoned(_workspace_path(Path(path).resolve()))
    except OSError as error:
        raise Error(f"cannot undo the unfinished write in {path}: {error.strerror}") from error
    return Path(path)


def read_ledger(folder: Path) -> tuple[str, list[str]]:
    """Returns what a folder holds, and the relative names of its files."""
    with suppress(OSError):
        match _read_json(folder / LEDGER):
            case {"holds": str(holds), "files": [*names]}:
                return holds, list(map(str, names))
    raise Error(f"{folder / LEDGER} is missing or damaged")


def _read_json(file: Path) -> object:
    with suppress(ValueError, RecursionError):
        return json.loads(file.read_bytes()) if file.is_file() else None
    return None


@contextmanager
def _writing(path: StrPath) -> Iterator[Path]:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in str(path):
        raise Error(f"expected a path to write to, but got {path!r}")
    try:
        yield Path(os.path.realpath(path))
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror or error}") from error


def _replaceable(folder: Path, holds: str) -> list[str]:
    """Lists the files that ktir last wrote in a folder, and its ledger."""
    held, names = holds, list[str]()
    with suppress(Error):
        held, names = read_ledger(folder)
    if held != holds and any(os.path.exists(folder / name) for name in names):
        raise Error(f"cannot write {holds} to {folder}: it holds {held}; choose another folder")
    names = [name for name in names if _is_inside(folder, name)]
    return [name for name in dict.fromkeys([*names, LEDGER]) if (folder / name).is_file()]


def _is_inside(folder: Path, name: str) -> bool:
    """Tells whether a name stays in the folder, with no `..` or symbolic link on the way."""
    path = folder / name
    return "\0" not in name and folder in path.parents and os.path.realpath(path) == str(path)


def _workspace_path(parent: Path, name: str = "") -> Path:
    return parent / f"{PREFIX}{zlib.crc32(os.fsencode(name)):08x}"


@contextmanager
def _workspace(parent: Path, name: str = "") -> Iterator[Path]:
    """Yield a scratch folder for writing `parent / name`. Writers of one name take turns."""
    parent.mkdir(parents=True, exist_ok=True)
    for scrap in parent.glob(PREFIX + "?" * 8):
        with suppress(OSError):  # it is in use, or another user's
            _remove_abandoned(scrap, fcntl.LOCK_NB)
    space = _workspace_path(parent, name)
    while True:
        try:
            space.mkdir(0o700)
        except FileExistsError:
            _remove_abandoned(space)
            continue
        with _owning(space) as is_there:
            if is_there:
                (space / "new").mkdir()
                yield space
                return


@contextmanager
def _owning(space: Path, flags: int = 0) -> Iterator[bool]:
    """Lock a workspace, and undo and remove it at the end. Yields false if it is gone already."""
    with ExitStack() as stack:
        is_there = False
        with suppress(FileNotFoundError):
            descriptor = os.open(space, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | flags)  # a process that dies loses its lock
            if is_there := os.path.samestat(os.fstat(descriptor), space.lstat()):
                stack.callback(_remove, space)
        yield is_there


def _remove_abandoned(space: Path, flags: int = 0) -> None:
    with _owning(space, flags):
        pass


def _remove(space: Path) -> None:
    _undo(space)
    for folder, _, _ in os.walk(space):
        os.chmod(folder, 0o700)  # a stand-in may mirror folders that are read-only
    shutil.rmtree(space)


def _exchange(space: Path, old: list[str], new: list[str]) -> None:
    """Move the `old` files out of the folder that holds `space`, and those of `space/new` in."""
    try:
        (space / _JOURNAL).write_text(json.dumps({"old": old, "new": new}))
        _move(old, space.parent, space / "old")
        _move(new, space / "new", space.parent)
        (space / _JOURNAL).unlink()
    finally:
        _undo(space)


def _undo(space: Path) -> None:
    """Take back an unfinished exchange. If its journal is torn, no file has moved yet."""
    match _read_json(space / _JOURNAL):
        case {"old": [*old], "new": [*new]}:
            _move_back(new, space.parent, space / "new")
            _move_back(old, space / "old", space.parent)
            (space / _JOURNAL).unlink()


def _move_back(listed: list[object], source: Path, home: Path) -> None:
    names = [n for n in map(str, listed) if _is_inside(source, n) and _is_inside(home, n)]
    _move([n for n in names if (source / n).is_file() and not (home / n).is_file()], source, home)
    _prune(source, names)


def _move(names: list[str], source: Path, destination: Path) -> None:
    for name in names:
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).rename(destination / name)
    _prune(source, names)


def _prune(root: Path, names: list[str]) -> None:
    for folder in sorted({up for name in names for up in Path(name).parents[:-1]}, reverse=True):
        with suppress(OSError):  # only empty folders go
            (root / folder).rmdir()


@contextmanager
def _standing_in(folder: Path, mirror: Path, limit: int) -> Iterator[Path]:
    """Hide a folder behind a mirror of hard links, if possible, and yield where it is meanwhile.

    Other programs know nothing of the journal, and would find files missing after a kill. No plain
    rename replaces a folder that has files, so the two swap names.
    """
    original, linked = folder.stat(), set[int]()
    try:
        with suppress(OSError):  # a mount point, say, or a file system with no hard links
            entries = [path.lstat() for path in (folder, *islice(_entries(folder), limit))]
            is_ours = all(entry.st_uid == os.geteuid() for entry in entries)
            if is_ours and len(entries) <= limit and not Path.cwd().is_relative_to(folder):
                skip = shutil.ignore_patterns(_workspace_path(folder).name)
                shutil.copytree(folder, mirror, symlinks=True, ignore=skip, copy_function=os.link)
                linked = {path.lstat().st_ino for path in _entries(mirror)}
                _swap(folder, mirror)
        yield folder if os.path.samestat(folder.stat(), original) else mirror
    finally:
        if not os.path.samestat(folder.stat(), original):
            _swap(folder, mirror)
            # Keep what other processes have just written to the mirror.
            for path in list(_entries(mirror)):
                if path.exists() and path.lstat().st_ino not in linked:
                    path.replace(folder / path.relative_to(mirror))


def _entries(folder: Path) -> Iterator[Path]:
    for root, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name != _workspace_path(folder).name]
        yield from (Path(root, name) for name in folders + files)


def _swap(a: Path, b: Path) -> None:
    """Python's `os` has no binding for Linux's renameat2."""
    renameat2 = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if not renameat2 or renameat2(_AT_FDCWD, bytes(a), _AT_FDCWD, bytes(b), _RENAME_EXCHANGE):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
