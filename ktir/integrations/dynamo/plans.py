"""The back end's plans among the artifacts of `torch.compile`'s own cache.

`torch.compiler.load_cache_artifacts` may run before ktir is imported, so each stage travels as a
kind of artifact that PyTorch knows: a file for its cache folder. It is a file of `cache_dir`.
"""

from contextlib import suppress
from dataclasses import dataclass

import torch

from ktir.frontend.torch_private import compile_cache_folder, record_cache_file
from ktir.runtime.cache import Folder, Store

_FOLDER = "ktir"

MADE: dict[str, bytes] = {}
"""What this process has planned. Two of Dynamo's graphs often come to the same in a bucket."""


@dataclass(frozen=True)
class Artifacts(Store):
    """Records each stage that is made or read, for `torch.compiler.save_cache_artifacts`."""

    own: Store | None
    """The user's `cache_dir`."""

    def read(self, name: str) -> bytes | None:
        kept = self.own and self.own.read(name)
        if data := kept or MADE.get(name) or _loaded(name):
            _record(name, data)
            with suppress(OSError):  # a later write says what is wrong with the folder
                if self.own and not kept:
                    self.own.write(name, data)
        return data

    def write(self, name: str, data: bytes) -> None:
        _record(name, data)
        if self.own:
            self.own.write(name, data)

    def __str__(self) -> str:
        return str(self.own)


def store_for(own: Store | None) -> Store | None:
    return own if torch.compiler.config.force_disable_caches else Artifacts(own)


def _record(name: str, data: bytes) -> None:
    record_cache_file(f"{_FOLDER}/{name}", MADE.setdefault(name, data))


def _loaded(name: str) -> bytes | None:
    with suppress(OSError):  # PyTorch makes its folder when asked where it is
        return Folder(compile_cache_folder() / _FOLDER).read(name)
    return None
