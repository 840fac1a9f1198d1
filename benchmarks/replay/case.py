"""Short ways to write a case of the replay."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import ktir

Call = tuple[nn.Module, tuple[Tensor, ...], dict[str, Tensor]]


class Case(NamedTuple):
    build: Callable[[], Call]
    options: dict[str, Any]


CASES: dict[str, Case] = {}


def add(name: str, build: Callable[[], Call], **options: Any) -> None:
    """The options are those of `ktir.compile`, and the sizes of its target."""
    assert name not in CASES, name
    sizes = {key: options.pop(key) for key in ("lx_bytes", "span_bytes") if key in options}
    CASES[name] = Case(build, options | {"target": ktir.Target(**sizes)})


def case(*tensors: Tensor, **options: Any) -> Callable[[Callable[..., Any]], None]:
    """Add a function of these tensors. A `Parameter` or a `Buffer` belongs to the model."""

    def register(function: Callable[..., Any]) -> None:
        inputs = tuple(x for x in tensors if not _is_held(x))
        add(function.__name__, lambda: (_Model(function, tensors), inputs, {}), **options)

    return register


class _Model(nn.Module):
    def __init__(self, function: Callable[..., Any], tensors: tuple[Tensor, ...]) -> None:
        super().__init__()
        self.function = function
        self.names = [f"held{n}" if _is_held(x) else None for n, x in enumerate(tensors)]
        for name, tensor in zip(self.names, tensors, strict=True):
            if name:
                setattr(self, name, tensor)

    def forward(self, *inputs: Tensor) -> Any:
        given = iter(inputs)
        return self.function(*(getattr(self, name) if name else next(given) for name in self.names))


def _is_held(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter | nn.Buffer)


def _counting(dtype: torch.dtype, *shape: int) -> Tensor:
    return (torch.arange(torch.Size(shape).numel()) % 7).reshape(shape).to(dtype)


f16, bf16, f32, flags = (
    partial(_counting, dtype)
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.bool)
)


def rows(count: int) -> Tensor:
    return torch.arange(count)


def meta(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float16, device="meta")
