"""Named arrays in `.npz` and `.safetensors` files. Neither is ever unpickled."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import DTypeLike

from ktir.errors import Error
from ktir.machine.formats import Array
from ktir.support.files import StrPath, atomic_file

SUFFIXES = (".npz", ".safetensors")

_DTYPES: dict[str, DTypeLike] = {
    "BOOL": np.bool_,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "C64": np.complex64,
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def suffix_of(path: StrPath) -> str:
    if (suffix := Path(path).suffix.lower()) not in SUFFIXES:
        raise Error(f"{path} must end in {' or '.join(SUFFIXES)}")
    return suffix


def converted(array: Array, dtype: np.dtype[np.generic], name: str) -> Array:
    """A file's array in the dtype that a model takes. Floats may be rounded, but nothing is lost.

    NumPy saves float64 unless told otherwise, and an `.npz` file cannot hold bfloat16.
    """
    if array.dtype == dtype:
        return array
    if not np.can_cast(array.dtype, np.complex128 if dtype.kind == "c" else np.float64):
        raise Error(f"{name} must be {dtype}, but is {array.dtype}")
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
        if _is_float(array.dtype) and dtype.kind not in "biu":
            lost = np.isfinite(array) & ~np.isfinite(result)
        else:
            lost = (result.real.astype(array.dtype) != array) | ((result.real < 0) != (array < 0))
    if lost.any():
        raise Error(f"{name} must be {dtype}, which cannot hold its value {array[lost][0]}")
    return result


def _is_float(dtype: np.dtype[np.generic]) -> bool:
    return dtype.kind in "fc" or "float" in dtype.name


def read_arrays(path: StrPath) -> dict[str, Array]:
    try:
        if suffix_of(path) == ".npz":
            with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
                found = {name: np.asarray(array) for name, array in arrays.items()}
            return {n: x.astype(x.dtype.newbyteorder("="), copy=False) for n, x in found.items()}
        # safetensors.numpy cannot read the dtypes that NumPy lacks.
        entries = safetensors.deserialize(Path(path).read_bytes())  # type: ignore[no-untyped-call]
        return {
            name: np.frombuffer(entry["data"], _DTYPES[entry["dtype"]]).reshape(entry["shape"])
            for name, entry in entries
        }
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror or error}") from None
    except KeyError as error:
        raise Error(f"cannot read {path}: the dtype {error} is not supported") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error, safetensors.SafetensorError) as e:
        raise Error(f"cannot read {path}: {e}") from None


def write_arrays(path: StrPath, arrays: Mapping[str, Array]) -> None:
    """An `.npz` file gets float32 in place of the floats that NumPy lacks."""
    suffix = suffix_of(path)
    with atomic_file(path) as file:
        if suffix == ".npz":
            with zipfile.ZipFile(file, "w") as archive:
                for name, array in arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        is_native = array.dtype.isbuiltin != 2
                        np.save(member, array if is_native else array.astype(np.float32))
        else:
            dense = {name: np.require(array, requirements="C") for name, array in arrays.items()}
            if "__metadata__" in dense:
                raise Error("safetensors cannot hold a tensor named __metadata__")
            file.touch()
            mode = file.stat().st_mode
            try:
                safetensors.numpy.save_file(dense, file)
                file.chmod(mode)  # safetensors leaves a file that only its owner can read
            except safetensors.SafetensorError as error:
                raise Error(f"cannot write {path}: {error}") from None
