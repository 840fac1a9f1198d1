"""`torch.spyre`. There is one card, every op blocks, and random numbers are the CPU's."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch.types import Device

from ktir.integrations.device.memory import NAME, is_spyre


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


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


def empty_cache() -> None:
    """Memory is freed with its tensor."""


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


class Stream:
    """Work is done as it is issued, so every stream is in order and idle."""

    def __init__(self, device: Device = None, priority: int = 0) -> None:
        self.device, self.priority = torch.device(NAME, 0), priority

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        """Nothing is ever left to wait for."""

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *exception: object) -> None:
        pass


def stream(stream: Stream | None) -> AbstractContextManager[Stream | None]:
    return stream or nullcontext()


def default_stream(device: Device = None) -> Stream:
    return Stream(device)


current_stream = default_stream
