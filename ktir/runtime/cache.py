"""Stages kept on disk, so that no process plans what another has planned.

A file `KEY.STAGE` holds a checksum and then the stage as MLIR bytecode. The key covers the first
stage, which states the options and the target, and all the code that the passes would run.
"""

import hashlib
import io
import os
import re
import sys
import tempfile
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from torch_mlir import ir

import ktir.dialect
import ktir.passes
from ktir.dialect.module import STAGES, stage_of
from ktir.errors import CacheWarning, warn
from ktir.passes.framework.base import Pass
from ktir.runtime.compilation import Maker, log
from ktir.support.fingerprint import Unknowable, fingerprint, version_of

DEFAULT_BYTES = 1 << 30

_NAME = re.compile(rf"[0-9a-f]{{64}}\.({'|'.join(STAGES)})")
_IMPORTED_AT = time.time()
_CHECKSUM_BYTES = hashlib.sha256().digest_size


class Store(ABC):
    """Keeps bytes under names."""

    @abstractmethod
    def read(self, name: str) -> bytes | None:
        """Gives what was written, or None if that is absent or damaged."""

    @abstractmethod
    def write(self, name: str, data: bytes) -> None:
        """Raises `OSError` if it cannot."""


@dataclass(frozen=True)
class Folder(Store):
    """It holds at most `limit` bytes of stages, and drops those that were used longest ago."""

    path: Path
    limit: int = DEFAULT_BYTES

    def read(self, name: str) -> bytes | None:
        file, data = self.path / name, b""
        with suppress(OSError):
            if file.is_file():
                data = file.read_bytes()
                os.utime(file)
        return data if data[:_CHECKSUM_BYTES] == _checksum(name, data[_CHECKSUM_BYTES:]) else None

    def write(self, name: str, data: bytes) -> None:
        """Writers of one entry write the same bytes, so it does not matter which rename is last."""
        if len(data) <= self.limit:
            self.path.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".writing-", dir=self.path) as space:
                (fresh := Path(space, name)).write_bytes(data)
                os.replace(fresh, self.path / name)
        self._trim()

    def _trim(self) -> None:
        """Other processes may be removing the same files. Those that are not stages stay."""
        found = []
        for file in self.path.glob("*.*"):
            with suppress(OSError):
                if _NAME.fullmatch(file.name):
                    found.append(((status := file.stat()).st_mtime_ns, status.st_size, file))
        excess = sum(size for _, size, _ in found) - self.limit
        for _, size, file in sorted(found):
            if excess > 0:
                file.unlink(missing_ok=True)
                excess -= size

    def __str__(self) -> str:
        return str(self.path)


def cached_in(store: Store, module: ir.Operation, passes: Sequence[Pass]) -> "Cached | None":
    """Gives a compilation's stages in a store, or None if it has no sound key."""
    try:
        code = _own_source(), fingerprint([list(passes), _foreign_rules(module)])
    except Unknowable as reason:
        log.info("Not using the cache, since the plan may depend on %s", reason)
        return None
    return Cached(store, hashlib.sha256(repr(code).encode() + bytecode_of(module)).hexdigest())


class Cached:
    """Call it with a stage and its maker, for a maker that uses the store."""

    def __init__(self, store: Store, key: str) -> None:
        self._store, self._key = store, key
        self._is_kept = True
        self.found: set[str] = set()
        """The stages that were read, and so not made."""

    def __call__(self, stage: str, make: Maker) -> Maker:
        return partial(self._stage, stage, make)

    def _stage(self, stage: str, make: Maker) -> ir.Operation:
        if data := self._store.read(name := f"{self._key}.{stage}"):
            with suppress(ir.MLIRError):
                module = ir.Module.parse(data[_CHECKSUM_BYTES:]).operation
                log.info("Read stage %s from the cache", stage)
                self.found.add(stage)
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
                self._store.write(name, _checksum(name, code := bytecode_of(module)) + code)
            except OSError as error:
                self._is_kept = False
                warn(f"cannot write to the cache {self._store}: {error.strerror}", CacheWarning)
        return module


def _checksum(name: str, bytecode: bytes) -> bytes:
    return hashlib.sha256(name.encode() + bytecode).digest()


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
