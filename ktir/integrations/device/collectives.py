"""`torch.distributed` for device tensors. Each rank has a card, and gloo carries the bytes."""

import warnings
from collections.abc import Callable
from datetime import timedelta
from functools import partial, wraps
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import BackendConfig, Store
from torch.library import Library

from ktir.frontend.torch_private import OpOverload, all_operators, has_kernel, pytree
from ktir.integrations.device.memory import NAME, to_host

BACKEND = "spyreccl"
"""Torch-Spyre's name for it."""
_REDUCTIONS = (
    "allreduce",
    "allreduce_coalesced",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_single",
)


def _by_the_cpu_backend(op: OpOverload, *args: object, **kwargs: object) -> object:
    """Every collective blocks, so the tensors that it writes are ready when it returns."""
    tensors = _tensors((args, kwargs))
    hosts = {id(x): to_host(x) for x in tensors}
    given = {id(hosts[id(x)]): x for x in tensors}
    args, kwargs = pytree.tree_map_only(torch.Tensor, lambda x: hosts[id(x)], (args, kwargs))
    results = op(*args, **kwargs)
    work = results[-1] if isinstance(results, tuple) else results
    # Two ranks may each send before they receive, so those ops are left for the caller to await.
    waits = work is not None and not op.name().startswith(("c10d::send", "c10d::recv"))
    if waits and (work := dist.Work.unbox(work)) is not None:
        work.wait()
    return pytree.tree_map_only(torch.Tensor, lambda x: given.get(id(x), x), results)


def _with_premultiplied_sums(method: Callable[..., object]) -> Callable[..., object]:
    """FSDP asks for `PREMUL_SUM`, which gloo lacks, so the card multiplies and gloo adds."""

    @wraps(method)
    def reduce(group: dist.ProcessGroup, *args: Any, **kwargs: object) -> object:
        asked = getattr(args[-1], "reduceOp", None) if args else None
        is_ours = asked is not None and all(x.device.type == NAME for x in _tensors(args))
        if not is_ours or asked != dist.ReduceOp.PREMUL_SUM:
            return method(group, *args, **kwargs)
        *outputs, inputs, options = args
        scale = torch.mul if outputs else torch.Tensor.mul_
        inputs = pytree.tree_map_only(
            torch.Tensor, lambda x: scale(x, options.reduceOp.factor), inputs
        )
        options.reduceOp = dist.ReduceOp.SUM
        return method(group, *outputs, inputs, options, **kwargs)

    return reduce


def _tensors(tree: object) -> list[torch.Tensor]:
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, torch.Tensor)]


def _gloo(store: Store, rank: int, size: int, timeout: timedelta) -> object:
    return dist.ProcessGroupGloo(store, rank, size, timeout)


def register() -> list[Library]:
    dist.Backend.register_backend(BACKEND, _gloo, devices=["cpu", NAME])
    configure = BackendConfig.__init__

    def with_the_cpu(self: BackendConfig, backend: dist.Backend) -> None:
        """Lets a process group take CPU tensors too. By default it would take the card's alone."""
        configure(self, dist.Backend("gloo") if backend == dist.Backend.UNDEFINED else backend)
        if NAME in self.device_backend_map:
            self.device_backend_map.setdefault("cpu", self.device_backend_map[NAME])

    BackendConfig.__init__ = with_the_cpu  # type: ignore[method-assign]
    for name in _REDUCTIONS:
        if method := getattr(dist.ProcessGroup, name, None):
            setattr(dist.ProcessGroup, name, _with_premultiplied_sums(method))
    library = Library("c10d", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # these replace kernels that ask for a C++ class
        for op in all_operators("c10d"):
            if has_kernel(op, "PrivateUse1"):
                kernel = torch.compiler.disable(partial(_by_the_cpu_backend, op))
                library.impl(op, kernel, "PrivateUse1")
    return [library]
