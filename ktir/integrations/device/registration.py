"""Taking PyTorch's one slot for a device from outside."""

import torch
from torch.library import Library

from ktir.errors import Error
from ktir.frontend.torch_private import backend_name, setup_backend
from ktir.integrations.device import (
    allocator,
    autocast,
    autograd,
    collectives,
    graphs,
    kernels,
    layout,
    loading,
    memory,
    module,
    operators,
    package,
    shards,
)
from ktir.integrations.hugging_face.device_lists import add_device


def register() -> list[Library]:
    if (holder := backend_name()) != "privateuseone":
        whose = "IBM's torch_spyre" if holder == memory.NAME else f"the backend {holder!r}"
        raise Error(
            f"PyTorch has room for one device from outside, and {whose} has taken it; do not "
            "import that, and set TORCH_DEVICE_BACKEND_AUTOLOAD=0 if it loads by itself"
        )
    autograd.register()
    setup_backend(memory.NAME, module, autograd.Guard())
    allocator.register()
    memory.register()
    graphs.register()
    loading.register()
    package.register()
    shards.register()
    add_device(memory.NAME)
    torch.Tensor.device_tensor_layout = layout.device_tensor_layout  # type: ignore[attr-defined]
    return [
        *kernels.register(),
        *autocast.register(),
        *collectives.register(),
        *operators.register(),
    ]
