"""Taking PyTorch's one slot for a device from outside."""

import torch
from torch.library import Library

from ktir.errors import Error
from ktir.frontend.torch_private import backend_name, setup_backend
from ktir.integrations.device import autocast, graphs, kernels, layout, memory, module


def register() -> list[Library]:
    if (holder := backend_name()) != "privateuseone":
        whose = "IBM's torch_spyre" if holder == memory.NAME else f"the backend {holder!r}"
        raise Error(
            f"PyTorch has room for one device from outside, and {whose} has taken it; do not "
            "import that, and set TORCH_DEVICE_BACKEND_AUTOLOAD=0 if it loads by itself"
        )
    setup_backend(memory.NAME, module)
    memory.register()
    graphs.register()
    # Any device from outside is taken to have its nested tensors and fused layers.
    torch.backends.mha.set_fastpath_enabled(False)
    torch.Tensor.device_tensor_layout = layout.device_tensor_layout  # type: ignore[attr-defined]
    return [*kernels.register(), *autocast.register()]
