"""A device tensor's storage is host memory under another label.

So PyTorch itself keeps track of strides, aliases and versions, as it does for any device.
"""

import ctypes
import os
from collections.abc import Callable, Iterable, Sequence
from functools import cache, wraps
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch import UntypedStorage
from torch.multiprocessing.reductions import reduce_storage

from ktir.frontend.calling.places import extent
from ktir.frontend.torch_private import cpu_kernel, create_empty_tensor, storage_at
from ktir.integrations.device import allocator
from ktir.integrations.device.allocator import TARGET, Allocation
from ktir.sim.ports import Block, forget_copies
from ktir.support.activity import announce

aten = torch.ops.aten

NAME = "spyre"
CPU = torch.device("cpu")
_LOCAL_RANK = int(os.environ.get("LOCAL_RANK") or 0)
_SET = cpu_kernel(aten.set_.source_Storage_storage_offset)


def is_spyre(device: torch.device | str | int) -> bool:
    """Raises for a second card. Under `torchrun`, the local rank also names this process's one."""
    device = torch.device(device)
    if device.type == NAME and device.index not in (None, 0, _LOCAL_RANK):
        raise RuntimeError(f"invalid device ordinal: there is one card, so {device} does not exist")
    return bool(device.type == NAME)


@cache
def _card() -> torch.device:
    """The name means nothing to PyTorch until the device is registered."""
    return torch.device(NAME, 0)


def _labelled(allocation: Block, device: torch.device | None = None) -> Any:
    storage: Any = storage_at(allocation.address, device or _card(), len(allocation.bytes))
    storage.allocation = allocation  # which lives for as long as any view needs it
    return storage


def _allocate(size: int) -> Any:
    return _labelled(allocator.allocate(size))


def count_copy(direction: str, tensor: torch.Tensor) -> None:
    """Tells a profile that a tensor's values were "uploaded" to the card or "downloaded"."""
    if size := tensor.nbytes:
        announce(f"{direction}_bytes", size)
        announce("copy_us", (TARGET.pcie_latency_ns + size / TARGET.pcie_bytes_per_ns) / 1000)


def fresh(
    dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int], size: int
) -> tuple[torch.Tensor, Allocation]:
    """Gives a new device tensor, and its `size` bytes."""
    tensor, allocation = create_empty_tensor((0,), dtype), allocator.allocate(size)
    _SET(tensor, _labelled(allocation), 0, shape, strides)
    return tensor, allocation


def empty_like(like: torch.Tensor) -> torch.Tensor:
    """A new device tensor with the shape, the strides and the dtype of a `meta` one."""
    size = extent(like.shape, like.stride()) * like.itemsize
    return fresh(like.dtype, like.shape, like.stride(), size)[0]


def allocation_of(tensor: torch.Tensor) -> Block:
    storage: Any = tensor.untyped_storage()
    if (allocation := getattr(storage, "allocation", None)) is None:
        # PyTorch made this storage, as a slice of one that nothing here can name.
        forget_copies()
        allocation = Block(np.ctypeslib.as_array(_bytes_at(storage.data_ptr(), storage.nbytes())))
        allocation.is_private = False
    return allocation


def _bytes_at(address: int, size: int) -> "ctypes.Array[ctypes.c_uint8]":
    return (ctypes.c_uint8 * size).from_address(address)


def to_host(tensor: torch.Tensor, only_reads: bool = False) -> torch.Tensor:
    """A CPU tensor over the same memory. Any write to it must come before the next op."""
    if tensor.device.type != NAME:
        return tensor
    storage: Any = tensor.untyped_storage()
    allocation = allocation_of(tensor)
    if not only_reads:
        allocation.copies.clear()
    if getattr(storage, "on_host", None) is None:
        # All views share it, since PyTorch looks for an overlap only within one storage.
        storage.on_host = _labelled(allocation, CPU)
    host = torch.empty(0, dtype=tensor.dtype, device=CPU)
    host.set_(storage.on_host, tensor.storage_offset(), tensor.shape, tensor.stride())
    host = host.conj() if tensor.is_conj() else host
    return aten._neg_view(host) if tensor.is_neg() else host


def to_device(host: torch.Tensor, like: torch.Tensor | None = None) -> torch.Tensor:
    """A copy, laid out as `like` is if that has its shape and dtype."""
    if host.layout != torch.strided or host.is_quantized or host.is_nested:
        raise NotImplementedError(f"{NAME} holds only dense tensors of plain dtypes")
    if like is None or (like.shape, like.dtype) != (host.shape, host.dtype):
        like = host
    tensor = empty_like(torch.empty_like(like, device="meta"))
    to_host(tensor).copy_(host)
    return tensor


class Adopter:
    """The inverse of `to_host`. Its results share storages with each other, and with `given`."""

    def __init__(self, given: Iterable[torch.Tensor]) -> None:
        self._storages = {x.untyped_storage().data_ptr(): x.untyped_storage() for x in given}
        self._bases: dict[torch.Tensor, torch.Tensor] = {}

    def __call__(self, host: torch.Tensor) -> torch.Tensor:
        storage, offset = host.untyped_storage(), int(host.storage_offset())
        if (base := host._base) is not None and base.dtype == host.dtype:
            if base not in self._bases:
                self._bases[base] = self(base)
            return self._bases[base].as_strided(host.shape, host.stride(), offset)
        if (address := storage.data_ptr()) not in self._storages or not storage.nbytes():
            self._storages[address] = _adopted(storage)
        tensor = create_empty_tensor((0,), host.dtype)
        return set_storage(tensor, self._storages[address], offset, host.shape, host.stride())


def set_storage(
    tensor: torch.Tensor,
    storage: UntypedStorage,
    offset: int,
    shape: Sequence[int],
    strides: Sequence[int] = (),
) -> torch.Tensor:
    """Gives a tensor a storage, and enlarges one that is too small, as `Tensor.set_` does."""
    strides = strides or torch.empty(shape, device="meta").stride()
    if not is_spyre(storage.device):
        raise RuntimeError(f"a tensor on {NAME} cannot take a storage on {storage.device}")
    if (size := extent(shape, strides, offset) * tensor.itemsize) > storage.nbytes():
        _resize(storage, size)
    _SET(tensor, storage, offset, shape, strides)
    return tensor


def _adopted(storage: UntypedStorage) -> Any:
    return _labelled(allocator.over(storage))


def _move(storage: Any, allocation: Allocation) -> Any:
    """In place, so that every view follows. Pointers swap only with an empty storage's."""
    old = storage.allocation.bytes[: len(allocation.bytes)]
    allocation.bytes[: len(old)] = old
    storage._swap_data_ptr_(_allocate(0))
    storage._swap_data_ptr_(_labelled(allocation))
    storage.allocation, storage.on_host = allocation, None
    return storage


def _resize(storage: Any, size: int) -> object:
    if storage.allocation.shared is not None:
        raise RuntimeError("a storage that is shared between processes cannot be resized")
    return _move(storage, allocator.allocate(size))


def _share(storage: Any) -> Any:
    if storage.allocation.shared is None:
        shared = UntypedStorage(storage.nbytes(), device=CPU).share_memory_()
        _move(storage, allocator.over(shared))
    return storage


def _byteswap(storage: Any, element_size: int) -> None:
    bytes = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    to_host(bytes).untyped_storage()._byteswap(element_size)


def _reduce(storage: Any) -> Any:
    """Another process gets the same memory, as it does for the CPU and for a GPU."""
    if storage.device.type != NAME:
        return reduce_storage(storage)
    return _adopted, (_share(storage).allocation.shared,)


def register() -> None:
    """Python cannot give the device an allocator, and these methods crash for want of one."""
    cls: Any = torch.UntypedStorage
    construct = cls.__new__

    def constructing(kind: type[UntypedStorage], *args: object, **options: Any) -> object:
        if options.get("device") is None or not is_spyre(options["device"]):
            return construct(kind, *args, **options)
        return _adopted(construct(kind, *args))

    def replace(name: str, ours: Callable[..., object]) -> None:
        theirs = getattr(cls, name)

        @wraps(theirs)
        def method(self: UntypedStorage, *args: object, **kwargs: object) -> object:
            return (ours if self.device.type == NAME else theirs)(self, *args, **kwargs)

        setattr(cls, name, method)

    cls.__new__ = staticmethod(constructing)
    replace("new", lambda storage: _allocate(0))
    replace("_byteswap", _byteswap)
    replace("resize_", _resize)
    replace("share_memory_", _share)
    ForkingPickler.register(cls, _reduce)
