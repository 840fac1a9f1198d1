"""safetensors has a fixed list of devices, so it reads for the CPU and the tensors are moved."""

import sys
from collections.abc import Callable
from functools import wraps

import safetensors
import torch
import wrapt

from ktir.frontend.torch_private import pytree
from ktir.integrations.device.memory import NAME


class _Moving(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """An open file, or a slice of one of its tensors, that gives tensors on the device."""

    def __init__(self, wrapped: object, device: str) -> None:
        super().__init__(wrapped)
        self._self_device = device

    def __enter__(self) -> "_Moving":
        self.__wrapped__.__enter__()
        return self

    def __getitem__(self, index: object) -> object:
        return self._moved(self.__wrapped__[index])

    def get_tensor(self, name: str) -> object:
        return self._moved(self.__wrapped__.get_tensor(name))

    def get_tensors(self) -> object:
        return self._moved(self.__wrapped__.get_tensors())

    def get_slice(self, name: str) -> "_Moving":
        return _Moving(self.__wrapped__.get_slice(name), self._self_device)

    def _moved(self, tree: object) -> object:
        return pytree.tree_map_only(torch.Tensor, lambda x: x.to(self._self_device), tree)


def register() -> None:
    original: Callable[..., object] = safetensors.safe_open

    @wraps(original, updated=())
    def safe_open(
        filename: object, framework: str, device: object = "cpu", **options: object
    ) -> object:
        if str(device).partition(":")[0] != NAME:
            return original(filename, framework, device, **options)
        return _Moving(original(filename, framework, "cpu", **options), str(device))

    for module in list(sys.modules.values()):  # some have imported it by name already
        if (names := getattr(module, "__dict__", {})).get("safe_open") is original:
            names["safe_open"] = safe_open
