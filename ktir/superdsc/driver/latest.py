"""Keeps the export that last ran loaded, so that running it again decodes and uploads nothing."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from ktir.superdsc.driver import Driver
from ktir.support.host import digest_of

_LATEST: dict[tuple[Path, Path, str], tuple[Driver, object]] = {}


@contextmanager
def fresh_driver(folder: Path, runtime: str) -> Iterator[Driver]:
    """Gives a driver with the exported state, which is the last one if no byte has changed.

    It is taken out while in use, so another thread loads its own, and a failure discards it.
    """
    key = folder, folder.absolute(), str(runtime)
    driver, contents = _LATEST.pop(key, (None, None))
    _LATEST.clear()
    if driver is None or not driver.is_current or contents != _contents(driver):
        driver = None  # which frees the card's memory before the next takes any
        driver = Driver(folder, runtime)
        contents = _contents(driver)
    yield driver
    driver.reset()
    _LATEST[key] = driver, contents


def _contents(driver: Driver) -> dict[Path, bytes]:
    """Hashes the export's files. Their times would miss a change within one tick of the clock."""
    files, bundles = set[Path](), set[Path]()
    for manifest in driver.manifests:
        named = {x.identity[0] for stored in manifest.stored for x in stored.values()}
        named.add(str(manifest.root.get("host").value))
        files |= {manifest.path, *(manifest.path.parent / name for name in named)}
        bundles |= {launch.bundle for launch in manifest.launches}
    for bundle in bundles:
        files.update((bundle.parent if bundle.is_file() else bundle).rglob("*"))
    digests = {}
    for file in files:
        with suppress(OSError, ValueError):  # a file that is missing or empty has no entry
            if file.is_file():
                digests[file] = digest_of(np.memmap(file, mode="r"))
    return digests
