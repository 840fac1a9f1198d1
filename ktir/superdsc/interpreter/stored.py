"""Reads the weights and the literals of an export from its safetensors files."""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from ktir.machine.formats import Array
from ktir.superdsc.interpreter.fields import Field


class HostType(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]

    def __str__(self) -> str:
        return f"{self.dtype} of shape {self.shape}"


class Stored(NamedTuple):
    """A tensor in a file. It is read on each use, so that the host never holds all the weights."""

    file: Field
    key: str

    @property
    def identity(self) -> tuple[str, str]:
        """Gives a key for the tensor that is the same in all plans, whatever name each gives it."""
        return self.file.value, self.key

    def read(self, type: HostType) -> Array:
        value: Array = _read(self.file, lambda tensors: tensors.get_tensor(self.key))
        shape, dtype = type
        if value.dtype not in (dtype, np.uint8) or value.nbytes != prod(shape) * dtype.itemsize:
            self.file.fail(f"{self.key!r} in {self.file.value} is not {type}")
        return value.reshape(-1).view(dtype).reshape(shape)


def tensors_in(*files: Field) -> dict[str, Stored]:
    """Lists the tensors in the files that these fields name, by their keys."""
    return {
        key: Stored(file, key)
        for file in files
        if file.value is not None
        for key in _read(file, lambda tensors: list(tensors.keys()))
    }


def _read(file: Field, read: Callable[[Any], Any]) -> Any:
    path = file.neighbour()
    if not path.is_file():
        file.reject("the name of a file")
    try:
        with safe_open(path, "numpy") as tensors:
            return read(tensors)
    except (SafetensorError, OSError, TypeError) as error:
        file.fail(f"{file.value} cannot be read: {error}")
