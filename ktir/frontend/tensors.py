"""Torch tensors and NumPy arrays as each other, in the same memory wherever that is possible."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import torch

from ktir.errors import Error
from ktir.formats import Array
from ktir.host import ArrayTensor, HostTensor

# NumPy has these only by way of ml_dtypes, so they cross over as integers of their width.
_EXTENDED: dict[torch.dtype, np.dtype[Any]] = {
    getattr(torch, name): np.dtype(getattr(ml_dtypes, name))
    for name in ("bfloat16", "float8_e4m3fn", "float8_e5m2")
}
_NATIVE = "bool uint8 int8 int16 int32 int64 float16 float32 float64 complex64 complex128"
NUMPY_DTYPES = _EXTENDED | {getattr(torch, name): np.dtype(name) for name in _NATIVE.split()}
TORCH_DTYPES = {numpy: dtype for dtype, numpy in NUMPY_DTYPES.items()}

TensorLike = torch.Tensor | np.ndarray | np.generic


def torch_dtype(value: TensorLike) -> torch.dtype:
    dtype = value.dtype if isinstance(value, torch.Tensor) else TORCH_DTYPES.get(value.dtype)
    if dtype not in NUMPY_DTYPES:
        known = ", ".join(map(str, TORCH_DTYPES))
        raise Error(f"tensors of {value.dtype} are not supported; convert them to one of {known}")
    return dtype


def to_numpy(tensor: torch.Tensor) -> Array:
    dtype = NUMPY_DTYPES[torch_dtype(tensor)]
    if tensor.device.type != "cpu" or tensor.layout != torch.strided or tensor.is_nested:
        found = f"one on {tensor.device} with layout {tensor.layout}"
        raise Error(f"expected a dense tensor with its values on the CPU, but got {found}")
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.dtype in _EXTENDED:
        return tensor.view(torch.int16 if dtype.itemsize == 2 else torch.int8).numpy().view(dtype)
    return tensor.numpy()


def to_torch(array: Array) -> torch.Tensor:
    array = np.asarray(array)
    dtype = torch_dtype(array)
    if not array.flags.writeable or any(s < 0 or s % array.itemsize for s in array.strides):
        array = array.copy()
    if dtype in _EXTENDED:
        return torch.from_numpy(array.view(f"int{8 * array.itemsize}")).view(dtype)
    return torch.from_numpy(array)


@dataclass(eq=False)
class TorchTensor:
    """A torch tensor as a `HostTensor`."""

    tensor: torch.Tensor

    def array(self) -> Array:
        return to_numpy(self.tensor)

    def version(self) -> Hashable | None:
        # Assigning to `.data` moves the values without counting as a write.
        tensor = self.tensor
        return None if tensor.is_inference() else (tensor._version, tensor.data_ptr())

    def mark_written(self) -> None:
        torch.autograd.graph.increment_version(self.tensor)


@dataclass(eq=False)
class CastTensor:
    """A host tensor seen in another dtype. What is written to the copy is cast back."""

    original: HostTensor
    dtype: np.dtype[Any]
    is_state: bool = True
    """Whether it may be written, and so must keep its copy."""
    _copy: Array | None = None

    def array(self) -> Array:
        with np.errstate(over="ignore"):
            copy = self.original.array().astype(self.dtype)
        self._copy = copy if self.is_state else None
        return copy

    def version(self) -> Hashable | None:
        return self.original.version()

    def mark_written(self) -> None:
        if self._copy is not None:
            self.original.array()[...] = self._copy
        self.original.mark_written()


def as_host_tensor(value: TensorLike) -> HostTensor:
    return TorchTensor(value) if isinstance(value, torch.Tensor) else ArrayTensor(np.asarray(value))
