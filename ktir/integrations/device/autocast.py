"""`torch.autocast("spyre")`, on the ops that PyTorch casts for a GPU."""

from functools import partial

import torch
from torch.library import Library, fallthrough_kernel

from ktir.frontend.torch_private import OpOverload, all_operators, has_kernel, pytree
from ktir.integrations.device.memory import NAME

_NARROW = (
    *("conv", "_convolution", "linear", "matmul", "mm", "mv", "bmm", "einsum", "prelu"),
    *("addmm", "addmv", "addr", "addbmm", "baddbmm", "linalg_vecdot", "linalg_multi_dot"),
    *("chain_matmul", "_thnn", "lstm", "gru", "rnn", "scaled_dot_product"),
)
_WIDEST = (
    *("addcdiv", "addcmul", "atan2", "bilinear", "cross.", "dot", "vdot", "grid_sampler"),
    *("index_put", "tensordot", "scatter_add"),
)
"""How the ops' names begin. The others work in float32."""


def _is_eligible(value: object) -> bool:
    if not isinstance(value, torch.Tensor) or value.device.type != NAME:
        return False
    return value.is_floating_point() and value.dtype != torch.float64


def _casting(op: OpOverload, *args: object, **kwargs: object) -> object:
    name, call = str(op).removeprefix("aten."), (args, kwargs)
    has_float32 = any(
        _is_eligible(x) and x.dtype == torch.float32 for x in pytree.tree_leaves(call)
    )
    is_narrow = name.startswith(_NARROW) or (name.startswith(_WIDEST) and not has_float32)
    dtype = torch.get_autocast_dtype(NAME) if is_narrow else torch.float32
    with torch.autocast(NAME, enabled=False):
        args, kwargs = pytree.tree_map_only(_is_eligible, lambda x: x.to(dtype), call)
        return op(*args, **kwargs)


def register() -> list[Library]:
    library, rest = Library("aten", "IMPL"), Library("_", "IMPL")
    for op in all_operators():
        if has_kernel(op, "AutocastCUDA"):
            library.impl(op, torch.compiler.disable(partial(_casting, op)), "AutocastPrivateUse1")
    rest.fallback(fallthrough_kernel, "AutocastPrivateUse1")
    return [library, rest]
