"""Labels for the recurrent layers that transformers itself provides.

Such a layer sums its terms in another order for each way of cutting the tokens, which labels
cannot follow. So it is taken as one op, as attention is: a scan over its tokens, which resumes from
its state. That holds only for the library's own code, with nothing hooked or replaced inside it.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from ktir.frontend.calling.calls import GLOBAL_HOOKS
from ktir.frontend.torch_private import disable_current_modes
from ktir.integrations.hugging_face.proof.labels import Unproven, joined, number
from ktir.integrations.hugging_face.proof.shadows import Shadow, term_of

_LIBRARIES = ("torch.", "transformers.")


def _is_altered(layer: nn.Module) -> bool:
    return any(GLOBAL_HOOKS) or any(
        not type(each).forward.__module__.startswith(_LIBRARIES)
        or any(callable(x) and hasattr(type(each), name) for name, x in vars(each).items())
        or (each is not layer and bool(each._forward_hooks or each._forward_pre_hooks))
        for each in layer.modules()
    )


class Scans:
    """The recurrent layers of one sequence, with a label for each one's state."""

    def __init__(self, model: nn.Module, paths: Sequence[str]) -> None:
        self._layers = {path: model.get_submodule(path) for path in paths}
        self._altered = {path for path, layer in self._layers.items() if _is_altered(layer)}
        self.states: dict[str, Tensor] = {}
        self.is_real = torch.tensor(True)
        """For each token of the running step, whether it is the user's."""

    @contextmanager
    def in_place(self) -> Iterator[None]:
        with ExitStack() as stack:
            for path, layer in self._layers.items():
                stack.enter_context(patch.dict(vars(layer), forward=partial(self._scan, path)))
            yield

    def _scan(self, path: str, *args: object, **kwargs: Any) -> Tensor:
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        x, *others = (each for each in tensors if isinstance(each, Shadow))
        if others or x.ndim != 3:
            raise Unproven(f"{path} takes more than the hidden states")
        with disable_current_modes():
            mask = kwargs.get("attention_mask")
            mask = torch.tensor(True) if mask is None else mask.bool()
            term = term_of(x).spelled([0, 1]).folded([2])
            salt = number(path, term.shape if path in self._altered else None)
            # Our padding leaves the state alone only if the layer is told of it.
            tokens = joined(salt, term.labels[..., 0] * mask) * (self.is_real | mask)
            seen = tokens.cumsum(1) + self.states.get(path, 0)
            self.states[path] = seen[:, -1:]
            if path in self._altered:
                seen = seen + self.states[path] * 2
            geometry = torch.empty(x.shape, dtype=x.dtype, device="meta")
            return Shadow(geometry, joined(salt, tokens, seen)[..., None])
