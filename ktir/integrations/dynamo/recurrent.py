"""Recurrent layers, which Dynamo would leave to the CPU.

It never captures one that is given a packed sequence, whose shapes depend on its lengths. So the
layer's kernel gives way to a function that pads the sequence, and calls one that Dynamo captures.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ktir.frontend.operators import packed_recurrence
from ktir.frontend.torch_private import builtin_functions, dynamo_config
from ktir.frontend.varying.family import bucket_for

FEWEST_STEPS = 16
"""Shorter sequences are padded to this length, and so share a plan."""


def _kernel(kind: str) -> Callable[..., object]:
    own = getattr(torch, kind)

    def run(*args: Any) -> object:
        is_packed = isinstance(args[3], list | tuple)  # the weights come after the `batch_sizes`
        if is_packed and args[0].is_cpu and not torch.is_grad_enabled():
            return _over_packed(kind, *args)
        return own(*args)

    return run


@torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
def _over_packed(
    kind: str,
    data: Tensor,
    sizes: Tensor,
    state: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    *settings: object,
) -> Sequence[Tensor]:
    steps = bucket_for(len(sizes), FEWEST_STEPS, None)
    sizes = torch.constant_pad_nd(sizes, (0, steps - len(sizes)))
    is_real = torch.arange(int(sizes[0])) < sizes.unsqueeze(1)
    padded = data.new_zeros(*is_real.shape, data.shape[1])
    padded[is_real] = data
    states = [state] if isinstance(state, Tensor) else [*state]
    output, *last = _over_padded(padded, states, [*weights], is_real, kind, *settings)
    return output[is_real], *last


def _over_padded(*args: object) -> Sequence[Tensor]:
    """Dynamo captures this frame."""
    return tuple(packed_recurrence(*args))


class _Kernels:
    """Stands in for the table behind `builtin_functions`, while any thread is in a call.

    A trace in another thread may patch that module itself meanwhile.
    """

    def __init__(self) -> None:
        vars(self).update({kind: _kernel(kind) for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu")})
        self._own, self._lock, self._calls = vars(builtin_functions)["vf"], threading.Lock(), 0

    def __getattr__(self, name: str) -> object:
        return getattr(self._own, name)

    def __enter__(self) -> None:
        self._count(1)

    def __exit__(self, *_: object) -> None:
        self._count(-1)

    def _count(self, change: int) -> None:
        with self._lock:
            self._calls += change
            vars(builtin_functions)["vf"] = self if self._calls else self._own


_KERNELS = _Kernels()


@contextmanager
def with_recurrent_layers() -> Iterator[None]:
    """Lets Dynamo capture recurrent layers, unless gradients may be needed."""
    if torch.is_grad_enabled():
        yield
        return
    with dynamo_config.patch(allow_rnn=True), _KERNELS:
        yield
