"""`torch.spyre`. There is one card, every op blocks, and random numbers are the CPU's."""

from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch.types import Device

from ktir.integrations.device.allocator import TARGET
from ktir.integrations.device.layout import SpyreTensorLayout as SpyreTensorLayout
from ktir.integrations.device.memory import NAME, is_spyre

memory = torch.accelerator.memory
empty_cache = memory.empty_cache
mem_get_info = memory.get_memory_info
memory_stats = memory.memory_stats
memory_allocated = memory.memory_allocated
max_memory_allocated = memory.max_memory_allocated
memory_reserved = memory.memory_reserved
max_memory_reserved = memory.max_memory_reserved
reset_peak_memory_stats = memory.reset_peak_memory_stats
reset_accumulated_memory_stats = memory.reset_accumulated_memory_stats


_spyre_get_allocator_stats = memory_stats
_spyre_reset_peak_stats = reset_peak_memory_stats
_spyre_reset_accumulated_stats = reset_accumulated_memory_stats

_downcast_warning = True


def get_downcast_warning() -> bool:
    """Torch-Spyre warns that it keeps int64 in 32 bits. Here all 64 are kept, so nothing warns."""
    return _downcast_warning


def set_downcast_warning(enabled: bool) -> None:
    global _downcast_warning
    _downcast_warning = enabled


class DeviceProperties(NamedTuple):
    name: str
    total_memory: int
    multi_processor_count: int


def get_device_properties(device: Device = None) -> DeviceProperties:
    return DeviceProperties("Spyre (simulated)", TARGET.ddr_bytes, TARGET.cores)


def get_device_name(device: Device = None) -> str:
    return get_device_properties(device).name


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def _lazy_init() -> None:
    """The import has started the device."""


def _is_in_bad_fork() -> bool:
    return False


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def set_device(device: torch.device | str | int) -> None:
    if not is_spyre(f"{NAME}:{device}" if isinstance(device, int) else device):
        raise ValueError(f"expected a {NAME} device, but got {device}")


def device(device: Device) -> AbstractContextManager[None]:
    if device is not None and device != -1:
        set_device(device)
    return nullcontext()


def synchronize(device: Device = None) -> None:
    """Nothing is ever left to wait for."""


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def manual_seed(seed: int) -> None:
    torch.default_generator.manual_seed(seed)


manual_seed_all = manual_seed


def initial_seed(device: Device = None) -> int:
    return torch.initial_seed()


def get_rng_state(device: Device = None) -> torch.Tensor:
    return torch.get_rng_state()


def set_rng_state(new_state: torch.Tensor, device: Device = None) -> None:
    torch.set_rng_state(new_state)


class Event:
    """Work is done as it is issued, so every event has happened."""

    def record(self, stream: "Stream | None" = None) -> None:
        """Nothing is ever left to wait for."""

    wait = record

    def synchronize(self) -> None:
        """Nothing is ever left to wait for."""

    def query(self) -> bool:
        return True


class Stream(torch.Stream):
    """Work is done as it is issued, so every stream is in order and idle."""

    def __new__(cls, device: Device = None, priority: int = 0) -> "Stream":
        device = f"{NAME}:{device or 0}" if device is None or isinstance(device, int) else device
        set_device(device)
        return super().__new__(cls, device, priority=priority)

    def __init__(self, device: Device = None, priority: int = 0) -> None:
        self.priority = priority

    def record_event(self, event: Event | None = None) -> Event:  # type: ignore[override]
        return event or Event()

    def wait_event(self, event: Event | torch.Event) -> None:
        """Nothing is ever left to wait for."""


def stream(stream: Stream | None) -> AbstractContextManager[object]:
    return nullcontext(stream)


def default_stream(device: Device = None) -> Stream:
    return Stream(device)


current_stream = default_stream


def set_stream(stream: Stream) -> None:
    """Every stream is in order with every other."""
