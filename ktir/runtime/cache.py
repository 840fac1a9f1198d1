"""Stages kept on disk, so that no process plans what another has planned.

A file `KEY.STAGE` holds a checksum and then the stage as MLIR bytecode. The key covers the first
stage, which states the options and the target, and all the code that the passes would run.
"""

import hashlib
import io
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from torch_mlir import ir

import ktir.dialect
import ktir.passes
from ktir.dialect.module import stage_of
from ktir.errors import CacheWarning, warn
from ktir.passes.framework.base import Pass
from ktir.runtime.compilation import Maker, log
from ktir.support.fingerprint import Unknowable, fingerprint, version_of

_IMPORTED_AT = time.time()
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def cached_in(
    folder: Path, module: ir.Operation, passes: Sequence[Pass]
) -> Callable[[str, Maker], Maker] | None:
    """What makes a stage's maker use the folder, or None if this compilation has no sound key."""
    try:
        code = _own_source(), fingerprint([list(passes), _foreign_rules(module)])
    except Unknowable as reason:
        log.info("Not using the cache, since the plan may depend on %s", reason)
        return None
    key = hashlib.sha256(repr(code).encode() + bytecode_of(module)).hexdigest()
    return partial(partial, _Entry(folder, key).stage)


class _Entry:
    def __init__(self, folder: Path, key: str) -> None:
        self._folder, self._key = folder, key
        self._is_kept = True

    def stage(self, stage: str, make: Maker) -> ir.Operation:
        path = self._folder / f"{self._key}.{stage}"
        if (module := _read(path)) is not None:
            log.info("Read stage %s from the cache", stage)
            return module
        try:
            with warnings.catch_warnings(record=True, action="always") as raised:
                module = make()
        finally:
            for each in raised:
                warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)
        # A pass that warns has to run each time, so nothing after it is kept either.
        self._is_kept &= not raised
        if self._is_kept:
            try:
                _write(path, bytecode_of(module))
            except OSError as error:
                self._is_kept = False
                warn(f"cannot write to the cache {self._folder}: {error.strerror}", CacheWarning)
        return module


def _read(path: Path) -> ir.Operation | None:
    with suppress(OSError, ir.MLIRError):
        data = path.read_bytes() if path.is_file() else b""
        checksum, bytecode = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
        if checksum == _checksum(path, bytecode):
            return ir.Module.parse(bytecode).operation
    return None


def _write(path: Path, bytecode: bytes) -> None:
    """Writers of one entry write the same bytes, so it does not matter which rename is last."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".writing-", dir=path.parent) as space:
        (fresh := Path(space, path.name)).write_bytes(_checksum(path, bytecode) + bytecode)
        os.replace(fresh, path)


def _checksum(path: Path, bytecode: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + bytecode).digest()


def bytecode_of(module: ir.Operation) -> bytes:
    module.write_bytecode(buffer := io.BytesIO())
    return buffer.getvalue()


def _foreign_rules(module: ir.Operation) -> list[object]:
    """What plugins have changed in the tables of ATen ops. Our own source covers the rest."""
    if stage_of(module) != "torch":
        return []
    from ktir.passes.torch_to_ktir.rules import BUILT_IN, BUILT_IN_IDIOMS
    from ktir.passes.torch_to_ktir.table import IDIOMS, OPS

    changed = (name for name in sorted(OPS | BUILT_IN) if OPS.get(name) is not BUILT_IN.get(name))
    idioms = (name for name in sorted(IDIOMS) if IDIOMS[name] != BUILT_IN_IDIOMS.get(name))
    return [*((name, OPS.get(name)) for name in changed), *((x, IDIOMS[x]) for x in idioms)]


@cache
def _own_source() -> str:
    versions = sys.version, *map(version_of, ("torch_mlir", "numpy", "ml_dtypes"))
    digest = hashlib.sha256(repr(versions).encode())
    for root in (str(Path(__file__).parents[1]), *ktir.dialect.__path__, *ktir.passes.__path__):
        for file in sorted(Path(root).rglob("*.py")):
            if _IMPORTED_AT < file.stat().st_mtime <= time.time():
                raise Unknowable(f"{file}, which has changed since ktir was imported")
            digest.update(f"\0{file.relative_to(root)}\0".encode() + file.read_bytes())
    return digest.hexdigest()
