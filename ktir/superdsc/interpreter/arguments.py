"""Takes a caller's tensors as arrays, and checks those that a run will write."""

from collections.abc import Collection, Mapping
from typing import Any

import ml_dtypes
import numpy as np

from ktir.errors import Error
from ktir.machine.formats import Array

_MAX_WORK = 10**6
"""How hard NumPy tries to prove that two views are apart, which in general is NP-complete."""


def as_array(value: Any, name: str) -> Array:
    """A NumPy array or a torch tensor as an array in the same memory, without importing torch."""
    try:
        if hasattr(value, "detach"):
            value = value.detach()
            kind = str(value.dtype).removeprefix("torch.")
            if hasattr(ml_dtypes, kind):  # NumPy has no such type, so its bits cross as integers
                like = value.new_empty(0)
                bits = like.short() if value.element_size() == 2 else like.byte()
                value = value.view(bits.dtype).numpy().view(getattr(ml_dtypes, kind))
            else:
                value = value.numpy()
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise Error(f"{name} cannot be read as an array: {error}") from None
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise Error(f"{name} must hold real numbers, but has dtype {array.dtype}")
    return array


def check_written(given: Mapping[str, object], written: Collection[str]) -> None:
    """Refuses an argument that the model writes, unless it can be written by itself.

    On the device each argument has a buffer of its own, so a write to one would not show in another
    that shares its memory.
    """
    arrays = {name: as_array(value, f"argument {name!r}") for name, value in given.items()}
    for name, array in arrays.items():
        if name not in written:
            continue
        refusal = f"the model writes to {name!r}, which"
        if not isinstance(given[name], np.ndarray) and not hasattr(given[name], "detach"):
            raise Error(f"{refusal} must be an array or a tensor, not {type(given[name]).__name__}")
        if not array.flags.writeable:
            raise Error(f"{refusal} is read-only")
        if _overlaps_itself(array):
            raise Error(f"{refusal} has elements that share memory; pass a copy")
        for other in arrays:
            if other != name and _overlap(array, arrays[other]):
                raise Error(f"{refusal} shares memory with {other!r}; pass a copy of one")


def _overlap(a: Array, b: Array) -> bool:
    try:
        return np.shares_memory(a, b, max_work=_MAX_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _overlaps_itself(array: Array) -> bool:
    """Strides are the same everywhere, so if any two slices of an axis meet, the first does."""
    if array.ndim == 0 or array.size == 0:
        return False
    return _overlap(array[:1], array[1:]) or _overlaps_itself(array[0, ...])
