"""What scripts for the card import from IBM's package `torch_spyre`, which this stands in for."""

import sys
from contextlib import AbstractContextManager, nullcontext
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

import torch

from ktir.errors import HostOpWarning
from ktir.integrations.device import module
from ktir.integrations.device.layout import SpyreTensorLayout, device_tensor_layout


def spyre_hint(**hints: object) -> AbstractContextManager[None]:
    """Takes Torch-Spyre's hints on tiling and on dividing work, which the planner decides here."""
    return nullcontext()


def declare_tensor_dim(name: str, size: int) -> None:
    """Does nothing, since only hints use a dim's name, and ktir ignores them."""


def name_tensor_dims(tensor: torch.Tensor, named_dims: list[str]) -> torch.Tensor:
    """Names nothing, since only hints use a dim's name, and ktir ignores them."""
    return tensor


_STREAMS = "Stream", "stream", "current_stream", "default_stream", "synchronize"
_MODULES: dict[str, dict[str, object]] = {
    "torch_spyre": {name: getattr(module, name) for name in _STREAMS},
    "torch_spyre._C": {
        "SpyreTensorLayout": SpyreTensorLayout,
        "get_spyre_tensor_layout": device_tensor_layout,
    },
    "torch_spyre._inductor": {"spyre_hint": spyre_hint},
    "torch_spyre._inductor.wsr": {},
    "torch_spyre._inductor.wsr.propagate_named_dims": {
        "declare_tensor_dim": declare_tensor_dim,
        "name_tensor_dims": name_tensor_dims,
    },
    "torch_spyre.ops": {},
    "torch_spyre.ops.fallbacks": {"FallbackWarning": HostOpWarning},
}


def register() -> None:
    for name, members in _MODULES.items():
        made = sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
        vars(made).update(members)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, made)
