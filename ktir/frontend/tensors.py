"""Torch tensors and NumPy arrays as each other, in the same memory wherever that is possible."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from weakref import WeakValueDictionary

import ml_dtypes
import numpy as np
import torch

from ktir.errors import Error
from ktir.machine.formats import Array
from ktir.support.host import ArrayTensor, HostTensor, Index, digest_in_this_call

# NumPy has these only by way of ml_dtypes, so they cross over as integers of their width.
_EXTENDED: dict[torch.dtype, np.dtype[np.generic]] = {
    getattr(torch, name): np.dtype(getattr(ml_dtypes, name))
    for name in ("bfloat16", "float8_e4m3fn", "float8_e5m2")
}
_NATIVE = "bool uint8 int8 int16 int32 int64 float16 float32 float64 complex64 complex128"
NUMPY_DTYPES = _EXTENDED | {getattr(torch, name): np.dtype(name) for name in _NATIVE.split()}
TORCH_DTYPES = {numpy: dtype for dtype, numpy in NUMPY_DTYPES.items()}

Dtype = torch.dtype
TensorLike = torch.Tensor | np.ndarray | np.generic


def torch_dtype(value: TensorLike) -> torch.dtype:
    dtype = value.dtype if isinstance(value, torch.Tensor) else TORCH_DTYPES.get(value.dtype)
    if dtype not in NUMPY_DTYPES:
        known = ", ".join(map(str, TORCH_DTYPES))
        raise Error(f"tensors of {value.dtype} are not supported; convert them to one of {known}")
    return dtype


def cast_dtype(value: TensorLike, dtype: torch.dtype | None) -> torch.dtype:
    """Returns a tensor's dtype in a model that is compiled with the option `dtype`."""
    own = value.dtype if isinstance(value, torch.Tensor) else torch_dtype(value)
    return dtype if dtype and own.is_floating_point and own.itemsize > 1 else own


def to_numpy(tensor: torch.Tensor) -> Array:
    dtype = NUMPY_DTYPES[torch_dtype(tensor)]
    if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested:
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
    _writes: int = 0
    _view: tuple[Hashable, Array] | None = None
    """The array over the tensor's memory, and the facts that it rests on."""

    def array(self) -> Array:
        if (x := self.tensor).layout != torch.strided or x.is_nested or x.is_conj() or x.is_neg():
            return to_numpy(x)
        facts = x.data_ptr(), x.shape, x.stride(), x.dtype
        if self._view is None or self._view[0] != facts:
            self._view = facts, to_numpy(x)
        return self._view[1]

    def memory(self, written: bool) -> Array:
        return self.array()

    def source(self) -> HostTensor:
        return self

    def version(self) -> Hashable | None:
        """PyTorch counts no write through `.data` or NumPy, so the values are hashed too."""
        x = self.tensor
        writes = self._writes, None if x.is_inference() else x._version
        counted = writes, x.data_ptr(), x.shape, x.stride(), x.dtype
        return counted, id(x) in _PRIVATE or digest_in_this_call(self, counted)

    def write(self, where: Index, rows: Array) -> None:
        self.array()[where] = rows
        self._writes += 1
        torch.autograd.graph.increment_version(self.tensor)


_SOURCES: WeakValueDictionary[int, TorchTensor] = WeakValueDictionary()


_PRIVATE: WeakValueDictionary[int, torch.Tensor] = WeakValueDictionary()


def private(tensor: torch.Tensor) -> torch.Tensor:
    """Marks a tensor that no user can reach, so that calls need not hash it to see a change."""
    _PRIVATE[id(tensor)] = tensor
    return tensor


def source_of(tensor: torch.Tensor) -> HostTensor:
    """The one `HostTensor` by which all programs, and a card, know a model's tensor."""
    return _SOURCES.setdefault(id(tensor), TorchTensor(tensor))


@dataclass(eq=False)
class CastTensor:
    """A host tensor seen in another dtype. What is written to it is cast back."""

    original: HostTensor
    dtype: np.dtype[np.generic]

    def array(self) -> Array:
        with np.errstate(over="ignore"):
            return self.original.array().astype(self.dtype)

    def memory(self, written: bool) -> Array:
        return self.original.memory(written)

    def source(self) -> HostTensor:
        return self.original.source()

    def version(self) -> Hashable | None:
        return self.original.version()

    def write(self, where: Index, rows: Array) -> None:
        """An element that comes back as it was cast keeps its own value, with all of its bits."""
        with np.errstate(all="ignore"):
            old = self.original.array()[where]
            new = np.where(old.astype(self.dtype) == rows, old, rows.astype(old.dtype))
        self.original.write(where, new)


class ModelTensor:
    """A weight or a buffer, looked up at each use since the model may be given a new one.

    If the model assigns a new tensor in its place, `replace` does that, and the old one is spared.
    """

    def __init__(
        self,
        find: Callable[[], torch.Tensor],
        dtype: torch.dtype,
        replace: Callable[[torch.Tensor], None] | None = None,
    ) -> None:
        self._find, self._dtype, self._replace = find, dtype, replace
        self._found: tuple[torch.Tensor, HostTensor] | None = None

    def array(self) -> Array:
        return self._current().array()

    def memory(self, written: bool) -> Array:
        return np.empty(0) if written and self._replace else self._current().memory(written)

    def source(self) -> HostTensor:
        return self._current().source()

    def version(self) -> Hashable | None:
        return self._current().version()

    def write(self, where: Index, rows: Array) -> None:
        if self._replace:
            self._replace(self._find().detach().clone())
        self._current().write(where, rows)

    def _current(self) -> HostTensor:
        tensor = self._find()
        if not self._found or self._found[0] is not tensor:
            host = source_of(tensor)
            if tensor.dtype != self._dtype:
                host = CastTensor(host, NUMPY_DTYPES[self._dtype])
            self._found = tensor, host
        return self._found[1]


def as_host_tensor(value: TensorLike) -> HostTensor:
    return TorchTensor(value) if isinstance(value, torch.Tensor) else ArrayTensor(np.asarray(value))
