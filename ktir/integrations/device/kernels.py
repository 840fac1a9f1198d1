"""What the dispatcher calls for the device. Views touch no data, and arithmetic goes to `eager`."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch.library import Library, fallthrough_kernel

from ktir.frontend.fx_passes.functional import out_of_place
from ktir.frontend.torch_private import (
    CPU_KEYS,
    OpOverload,
    all_operators,
    cpu_kernel,
    fresh_dispatch,
    has_kernel,
    hidden_from_dynamo,
    schema_of,
)
from ktir.integrations.device import eager, memory
from ktir.integrations.device.memory import count_copy, is_spyre, set_storage, to_device, to_host
from ktir.integrations.device.optimisers import FUSED
from ktir.passes.torch_to_ktir.table import op_named

aten = torch.ops.aten

KEY = "PrivateUse1"
_METADATA = "as_strided view _reshape_alias unfold view_as_real view_as_complex is_set_to"


def _empty(
    op: OpOverload,
    *args: object,
    device: torch.device,
    pin_memory: object = None,
    **options: object,
) -> torch.Tensor:
    is_spyre(device)
    return memory.empty_like(op(*args, device="meta", **options))


def _resize(
    tensor: torch.Tensor, shape: Sequence[int], memory_format: torch.memory_format | None = None
) -> torch.Tensor:
    if tuple(shape) == tensor.shape and memory_format is None:
        return tensor
    strides = torch.empty(shape, device="meta", memory_format=memory_format).stride()
    return set_storage(
        tensor, tensor.untyped_storage(), int(tensor.storage_offset()), shape, strides
    )


def _set(
    tensor: torch.Tensor, source: torch.Tensor | torch.UntypedStorage | None = None
) -> torch.Tensor:
    source = tensor.new_empty(0) if source is None else source
    if not isinstance(source, torch.Tensor):
        return set_storage(tensor, source, 0, [source.nbytes() // tensor.itemsize])
    offset = int(source.storage_offset())
    return set_storage(tensor, source.untyped_storage(), offset, source.shape, source.stride())


def _copy(source: torch.Tensor, target: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    """A copy to or from the host converts as it goes. On the device, a cast is an op."""
    if source.device == target.device and source.dtype != target.dtype:
        source = eager.run(aten._to_copy.default, source, dtype=target.dtype)
    to_host(target).copy_(to_host(source, only_reads=True))
    if source.device != target.device:
        count_copy(*(("downloaded", source) if target.is_cpu else ("uploaded", target)))
    return target


def _to_copy(tensor: torch.Tensor, **options: object) -> object:
    """Every copy blocks, and so needs no pinned memory."""
    return aten._to_copy.default.redispatch(CPU_KEYS, tensor, **options | {"non_blocking": False})


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> tuple[torch.Tensor, torch.Tensor]:
    """The mask is drawn as it would be for a CPU tensor."""
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    mask = to_device(torch.empty_like(to_host(x), dtype=torch.bool).bernoulli_(1 - p))
    count_copy("uploaded", mask)
    return aten.native_dropout_backward(x, mask, 0.0 if p == 1 else 1 / (1 - p)), mask


def _equal(x: torch.Tensor, y: torch.Tensor) -> bool:
    return x.shape == y.shape and bool(torch.eq(x, y).all())


def _scaled_mm(a: torch.Tensor, b: torch.Tensor, *rest: Any, **options: object) -> object:
    """The card's takes float16 scales and a bias with no dims. The CPU's does not."""
    scales = (x.float() if x.dtype == torch.float16 else x for x in rest[:2])
    bias = [x if x is None or x.ndim else x.expand(b.shape[1]) for x in rest[2:3]]
    return eager.kernel_of(aten._scaled_mm.default).run(a, b, *scales, *bias, *rest[3:], **options)


def _biased(gates: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(
    x: torch.Tensor,
    hidden: torch.Tensor,
    cell: torch.Tensor,
    x_bias: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
) -> tuple[torch.Tensor, ...]:
    keep, forget, new, out = (_biased(x, x_bias) + _biased(hidden, bias)).chunk(4, 1)
    cell = forget.sigmoid() * cell + keep.sigmoid() * new.tanh()
    return out.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def _gru_cell(
    x: torch.Tensor,
    hidden: torch.Tensor,
    state: torch.Tensor,
    x_bias: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
) -> tuple[torch.Tensor, ...]:
    given, kept = _biased(x, x_bias).chunk(3, 1), _biased(hidden, bias).chunk(3, 1)
    new = (given[2] + (given[0] + kept[0]).sigmoid() * kept[2]).tanh()
    return new + (given[1] + kept[1]).sigmoid() * (state - new), state.new_empty(0)


def _shares_type(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    """`Module.to` then keeps each parameter's identity, and so its ties."""
    return all(x.layout == torch.strided and not x.is_meta for x in (tensor, other))


_OWN: dict[str, Callable[..., object]] = {
    "empty.memory_format": partial(_empty, aten.empty.memory_format),
    "empty_strided": partial(_empty, aten.empty_strided.default),
    "resize_": _resize,
    **dict.fromkeys(("set_", "set_.source_Tensor", "set_.source_Storage"), _set),
    "set_.source_Storage_storage_offset": set_storage,
    "_copy_from": _copy,
    "_to_copy": _to_copy,
    "native_dropout": _dropout,
    "_scaled_mm": _scaled_mm,
    "equal": _equal,
    "record_stream": lambda tensor, stream: None,
}
_COMPOSITE: dict[str, Callable[..., object]] = {
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_gru_cell": _gru_cell,
    "_has_compatible_shallow_copy_type": _shares_type,
}
"""Ops that autograd sees into. PyTorch expects any accelerator to have the recurrent cells."""


def _whole_ops() -> Iterator[OpOverload]:
    """Yields the ops that we want whole, but PyTorch would take apart before the fallback."""
    for op in all_operators():
        if op.is_view or has_kernel(op, "CompositeImplicitAutograd"):
            continue
        if has_kernel(op, "CPU"):
            yield op
        elif has_kernel(op, "CompositeExplicitAutogradNonFunctional") and op.name().count("_copy"):
            continue
        else:
            pure = out_of_place(op) if schema_of(op).is_mutable else op
            rule = op_named(str(pure))
            if rule.lower and not rule.lazy and not str(op).endswith(("Scalar", "out")):
                yield op


def _kernel(function: Callable[..., object]) -> Callable[..., object]:
    """Compiling needs the dispatcher in its ordinary state, and Dynamo to look away."""

    def kernel(*args: object, **kwargs: object) -> object:
        with fresh_dispatch():
            return function(*args, **kwargs)

    hidden: Callable[..., object] = torch.compiler.disable(kernel)
    return hidden


def _fallback(op: OpOverload, *args: object, **kwargs: object) -> object:
    return eager.kernel_of(op).run(*args, **kwargs)


def register() -> list[Library]:
    library, rest = Library("aten", "IMPL"), Library("_", "IMPL")
    kernels = {
        op.name().removeprefix("aten::"): hidden_from_dynamo(eager.kernel_of(op).run)
        for op in _whole_ops()
    }
    for name in _METADATA.split():
        kernels[name] = cpu_kernel(getattr(aten, name).default)
    kernels |= {name: torch.compiler.disable(function) for name, function in _OWN.items()}
    kernels |= {name: _kernel(function) for name, function in FUSED.items()}
    kernels["_copy_from"] = _kernel(_copy)
    for name, kernel in kernels.items():
        library.impl(name, kernel, KEY)
    for name, kernel in _COMPOSITE.items():
        library.impl(name, kernel, KEY)
        library.impl(name, kernel, f"Autograd{KEY}")
    for key in "Conjugate", "Negative":  # these resolve a lazy view by copying it, without end
        library.impl("_copy_from", fallthrough_kernel, key)
    # With an accelerator present, a DataLoader pins its batches, which here means nothing.
    library.impl("_pin_memory", lambda tensor, device=None: tensor.clone(), "CPU")
    rest.fallback(hidden_from_dynamo(_fallback), KEY)
    return [library, rest]
