"""The card's memory: who holds how much of it, as `torch.accelerator` reports."""

import gc
from dataclasses import asdict, dataclass

import numpy as np
import torch

from ktir.frontend.torch_private import replace_accelerator_functions
from ktir.layout import round_up
from ktir.machine.formats import Array
from ktir.sim.ports import Block
from ktir.target import STICK_BYTES, Target

TARGET = Target()


@dataclass
class _Statistic:
    current: int = 0
    peak: int = 0
    allocated: int = 0
    freed: int = 0

    def add(self, amount: int) -> None:
        self.current += amount
        self.allocated += amount
        if self.current > self.peak:
            self.peak = self.current

    def remove(self, amount: int) -> None:
        self.current -= amount
        self.freed += amount


_bytes, _blocks = _Statistic(), _Statistic()
_failures = _Statistic()


class Allocation(Block):
    """The bytes of one storage. They count as whole sticks until the last view of them is gone."""

    __slots__ = ("_size", "shared")

    def __init__(self, bytes: Array) -> None:
        super().__init__(bytes)
        self._size = round_up(len(bytes), STICK_BYTES)
        self.shared: torch.UntypedStorage | None = None
        """The shared memory that holds the bytes, if other processes may write to them."""
        _bytes.add(self._size)
        _blocks.add(bool(self._size))

    def __del__(self, bytes: _Statistic = _bytes, blocks: _Statistic = _blocks) -> None:
        """The defaults outlive the module's names when Python exits."""
        bytes.remove(self._size)
        blocks.remove(self._size > 0)


def allocate(size: int) -> Allocation:
    if _bytes.current + size > TARGET.ddr_bytes:
        gc.collect()
        if size > (free := memory_info()[0]):
            _failures.add(1)
            raise torch.OutOfMemoryError(
                f"spyre is out of memory: tried to allocate {size:,} bytes, "
                f"but {free:,} of the card's {TARGET.ddr_bytes:,} are free"
            )
    try:
        return Allocation(np.empty(size, np.uint8))
    except MemoryError:
        message = f"this machine has too little memory to simulate {size:,} more bytes of the card"
        raise torch.OutOfMemoryError(message) from None


def over(storage: torch.UntypedStorage) -> Allocation:
    """Makes the memory of a CPU storage part of the card's."""
    allocation = Allocation(torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy())
    if storage.is_shared():
        allocation.shared, allocation.is_private = storage, False
    return allocation


def memory_info(index: int = 0) -> tuple[int, int]:
    """Gives the card's free bytes and all its bytes."""
    return TARGET.ddr_bytes - _bytes.current, TARGET.ddr_bytes


def _statistics(index: int) -> dict[str, object]:
    """Nothing is cached, so what is reserved is what is in use."""
    sizes = dict.fromkeys(("allocated_bytes", "reserved_bytes", "active_bytes"), _bytes)
    counts = dict.fromkeys(("allocation", "segment", "active"), _blocks)
    pools = {name: {"all": asdict(each)} for name, each in (sizes | counts).items()}
    return {**pools, "num_alloc_retries": 0, "num_ooms": _failures.allocated}


def _reset_peaks(index: int) -> None:
    for each in _bytes, _blocks:
        each.peak = each.current


def _reset_totals(index: int) -> None:
    for each in _bytes, _blocks, _failures:
        each.allocated = each.freed = 0


def register() -> None:
    """PyTorch would ask an allocator in C++, and fail an assertion for want of one."""
    replace_accelerator_functions(
        isAllocatorInitialized=lambda: True,
        getDeviceStats=_statistics,
        getMemoryInfo=memory_info,
        resetPeakStats=_reset_peaks,
        resetAccumulatedStats=_reset_totals,
        emptyCache=lambda: None,
        emptyHostCache=lambda: None,
        synchronizeDevice=lambda index: None,
    )
