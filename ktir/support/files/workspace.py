"""Where a write is prepared. If its process is killed, the next one undoes and removes it."""

import fcntl
import json
import os
import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PREFIX = ".ktir-writing-"

_JOURNAL = "moves.json"
"""Names the files that are changing places. It is there for as long as only some of them have."""


@contextmanager
def workspace(parent: Path, name: str = "") -> Iterator[Path]:
    """A scratch folder for writing `parent / name`. Those who ask for the same one take turns.

    It is on the target's file system, so that renaming is atomic.
    """
    parent.mkdir(parents=True, exist_ok=True)
    for scrap in parent.glob(PREFIX + "?" * 8):
        with suppress(OSError):  # it is in use, or another user's
            _remove_abandoned(scrap, fcntl.LOCK_NB)
    path = _path_of(parent, name)
    while True:
        try:
            path.mkdir(0o700)
        except FileExistsError:
            _remove_abandoned(path)
            continue
        with _locked(path) as is_there:
            if is_there:
                try:
                    yield path
                finally:
                    _remove(path)
                return


def exchange(space: Path, old: list[str], new: list[str]) -> None:
    """Move the `old` files out of the folder that holds `space`, and those of `space/new` in."""
    (space / "draft").write_text(json.dumps({"old": old, "new": new}), encoding="utf-8")
    try:
        (space / "draft").rename(space / _JOURNAL)
        _move(old, space.parent, space / "old")
        _move(new, space / "new", space.parent)
        (space / _JOURNAL).unlink()
    finally:
        _undo(space)


def undo_killed_write(folder: Path) -> None:
    """Put back a folder's old files, if a process was killed while it exchanged them."""
    if os.path.exists(_path_of(folder, "") / _JOURNAL):
        _remove_abandoned(_path_of(folder.resolve(), ""))


def is_inside(folder: Path, name: str) -> bool:
    """Whether a name stays in the folder, with no `..` or symbolic link on the way."""
    path = folder / name
    return "\0" not in name and folder in path.parents and os.path.realpath(path) == str(path)


def _path_of(parent: Path, name: str) -> Path:
    return parent / f"{PREFIX}{zlib.crc32(os.fsencode(name)):08x}"


@contextmanager
def _locked(path: Path, flags: int = 0) -> Iterator[bool]:
    """Whether the folder outlasted the wait for its lock, which a process loses when it dies."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except FileNotFoundError:
        yield False
        return
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
        is_there = False
        with suppress(FileNotFoundError):
            is_there = os.path.samestat(os.fstat(descriptor), path.lstat())
        yield is_there
    finally:
        os.close(descriptor)


def _remove_abandoned(path: Path, flags: int = 0) -> None:
    with _locked(path, flags) as is_there:
        if is_there:
            _remove(path)


def _remove(space: Path) -> None:
    _undo(space)
    for folder, _, _ in os.walk(space):
        os.chmod(folder, 0o700)  # a stand-in may mirror folders that are read-only
    shutil.rmtree(space)


def _undo(space: Path) -> None:
    if not (space / _JOURNAL).is_file():
        return
    folder, journal = space.parent, None
    with suppress(ValueError, RecursionError):
        journal = json.loads((space / _JOURNAL).read_bytes())
    match journal:
        case {"old": [*old], "new": [*new]}:
            _move_back(map(str, new), folder, space / "new")
            _move_back(map(str, old), space / "old", folder)
    (space / _JOURNAL).unlink()


def _move_back(listed: Iterable[str], source: Path, home: Path) -> None:
    names = [name for name in listed if is_inside(source, name) and is_inside(home, name)]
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
