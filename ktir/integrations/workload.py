"""What is sized: the programs that serve a batch, of a language model or of any other."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor, nn
from torch_mlir import ir

from ktir.errors import Error
from ktir.frontend.capture.model import import_model
from ktir.frontend.sources import Example
from ktir.frontend.torch_private import pytree
from ktir.support.collector import paused_collector

Traced: TypeAlias = ir.Operation
"""A program as a module at the `torch` stage, which can be planned for any number of cards."""


class Workload(NamedTuple):
    """The programs that serve a batch of sequences."""

    first: Mapping[Traced, int]
    """The programs that lead to one sequence's first token, with how often each runs."""
    next: Traced | None = None
    """The one that gives every sequence its next token."""
    state: Mapping[str, float] = {}
    """For each cache of `next`, how many times its size the whole model needs."""
    image: Traced | None = None
    """The vision tower, which runs before the first token, and on one card."""


class Outline(Protocol):
    """The part of a model that is planned, and how it stands for the whole."""

    @property
    def model(self) -> object: ...

    generates: bool
    format: str | None
    """The format of the linear layers, if it differs from the dtype that was asked for."""

    def repeats(self, path: str) -> int: ...

    def is_cache(self, name: str) -> bool: ...


class Calls:
    """Traces a model that is called once for each batch, on arguments like those of an example.

    The batch is the first dim of the first tensor, and of each other whose first dim is as long.
    Nothing is left out of the plan, so this is its own `Outline`.
    """

    generates = False

    def __init__(self, example: Example, dtype: str | None = None) -> None:
        is_exported = isinstance(example.model, torch.export.ExportedProgram)
        self.model: Callable[..., object] = example.model.module() if is_exported else example.model
        self.skeleton, self._arguments = self, (example.args, example.kwargs)
        tensors = [x for x in pytree.tree_leaves(self._arguments) if torch.is_tensor(x) and x.ndim]
        if not tensors or not (batch := len(tensors[0])):
            raise Error("the model comes with no example of a batch; give it as (model, args)")
        weights = self.model.parameters() if isinstance(self.model, nn.Module) else ()
        own = next((x.dtype for x in (*weights, *tensors) if x.is_floating_point()), torch.float32)
        self.batch, self._dtype = batch, getattr(torch, dtype) if dtype else None
        self.format: str | None = None
        self.dtype = dtype or str(own).removeprefix("torch.")
        self._traced = cache(self._trace)

    def serving(self, batch: int, _context: int | None) -> Workload:
        return Workload({self._traced(batch): 1})

    def left_out(self, sees_images: bool) -> list[str]:
        return []

    def repeats(self, path: str) -> int:
        return 1

    def is_cache(self, name: str) -> bool:
        return False

    @paused_collector()
    def _trace(self, batch: int) -> Traced:
        def resized(x: Tensor) -> Tensor:
            is_batched = x.shape[:1] == (self.batch,) and batch != self.batch
            return x.new_empty(batch, *x.shape[1:]) if is_batched else x

        args, kwargs = pytree.tree_map_only(Tensor, resized, self._arguments)
        return import_model(self.model, args, kwargs, self._dtype).module.operation
