"""Hiding a folder while its files change one by one, so that no reader finds a mixture.

A mirror of hard links takes the folder's name in one step, and gives it back in another. The folder
keeps its identity, and a process that is killed in between leaves the mirror: the old content.
"""

import ctypes
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextmanager
def standing_in(folder: Path, mirror: Path, skip: str, limit: int) -> Iterator[Path]:
    """Yield where the folder is meanwhile. It stays where it is if it cannot be hidden.

    The mirror leaves out the entry named `skip`, and may have no more than `limit` others.
    """
    original = folder.stat()
    linked: set[int] = set()
    try:
        with suppress(OSError):  # a mount point, say, or a file system with no hard links
            if _can_hide(folder, skip, limit):
                _mirror(folder, mirror, skip)
                linked = {path.lstat().st_ino for path in _entries(mirror, skip)}
                _swap(folder, mirror)
        yield folder if os.path.samestat(folder.stat(), original) else mirror
    finally:
        if not os.path.samestat(folder.stat(), original):
            _swap(folder, mirror)
            # Keep what other processes have just written to the mirror.
            for path in list(_entries(mirror, skip)):
                if path.exists() and path.lstat().st_ino not in linked:
                    path.replace(folder / path.relative_to(mirror))


def _can_hide(folder: Path, skip: str, limit: int) -> bool:
    """Not a folder that someone works in, as far as we can tell."""
    entries = [folder, *islice(_entries(folder, skip), limit)]
    ours = all(path.lstat().st_uid == os.geteuid() for path in entries)
    return ours and len(entries) <= limit and not Path.cwd().is_relative_to(folder)


def _entries(folder: Path, skip: str) -> Iterator[Path]:
    for root, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name != skip]
        yield from (Path(root, name) for name in folders + files)


def _mirror(folder: Path, mirror: Path, skip: str) -> None:
    ignore = shutil.ignore_patterns(skip)
    shutil.copytree(folder, mirror, symlinks=True, ignore=ignore, copy_function=os.link)


def _swap(a: Path, b: Path) -> None:
    """Python's `os` has no binding for Linux's renameat2."""
    renameat2 = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if not renameat2 or renameat2(_AT_FDCWD, bytes(a), _AT_FDCWD, bytes(b), _RENAME_EXCHANGE):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
