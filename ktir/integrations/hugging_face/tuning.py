"""The steps that would fine-tune a model, compiled from its config alone."""

from collections.abc import Hashable, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch_mlir import ir

from ktir.errors import Error, UnsupportedError
from ktir.integrations.hugging_face.loading import loading
from ktir.integrations.hugging_face.skeleton import Adapter, Skeleton
from ktir.training import compile_training

_FEWEST_LAYERS = 3
"""The first layer may need no gradient for its input, and two more are compiled as one function."""


class Planned(NamedTuple):
    """The step of a model that has only its first layers."""

    module: ir.Operation
    first_layer: str
    """The path of the model's first layer."""


class Tuning:
    """Fine-tuning with AdamW. The `method` is "full", or "lora" for the adapters alone."""

    def __init__(self, skeleton: Skeleton, method: str, rank: int, checkpointing: bool) -> None:
        if skeleton.model.main_input_name != "input_ids" or skeleton.format:
            raise UnsupportedError("only a text model that is not quantised can be sized to train")
        self._skeleton, self._checkpointing = skeleton, checkpointing
        own = skeleton.blueprint.adapters
        self._adapters = own or _lora(rank, skeleton) if method == "lora" else {}
        self.depth, self.depths = len(skeleton.kinds), _depths(skeleton.kinds)

    def plan(self, depth: int, batch: int, length: int, options: Mapping[str, Any]) -> Planned:
        """`options` are those of `compile_training`."""
        model, layers = self._skeleton.cut(depth, self._adapters)
        if self._checkpointing:
            with loading(model.config.model_type):
                # Later releases of transformers have renamed the method.
                getattr(
                    model, "activation_checkpointing_enable", model.gradient_checkpointing_enable
                )()
        ids = torch.ones(batch, length, dtype=torch.long, device="meta")
        inputs: dict[str, object] = {"input_ids": ids, "attention_mask": ids.clone()}
        if generates := self._skeleton.generates:
            inputs |= {"labels": ids.clone(), "use_cache": False}
        optimizer = torch.optim.AdamW(x for x in model.train().parameters() if x.requires_grad)
        loss = None if generates else _mean_square
        step = compile_training(model, optimizer, loss, kwargs=inputs, **options)
        return Planned(step.variant.stages["scratchpad"], layers[0] if layers else "")


def _mean_square(result: Sequence[Tensor]) -> Tensor:
    """Stands for the loss of an encoder, whose head the config does not describe."""
    return result[0].float().square().mean()


def _lora(rank: int, skeleton: Skeleton) -> dict[str, Adapter]:
    """peft's "all-linear" would take in experts, whose adapters cannot be traced on `meta`."""
    try:
        from peft import LoraConfig
        from transformers.pytorch_utils import Conv1D
    except ImportError:
        raise Error("sizing LoRA needs peft: pip install peft") from None
    layers = (
        path for path, x in skeleton.core.named_modules() if isinstance(x, nn.Linear | Conv1D)
    )
    names = {path.rpartition(".")[2] for path in layers}
    config = LoraConfig(r=rank, target_modules=sorted(names))
    return {"default": Adapter(config, skeleton.blueprint.dtype)}


def _depths(kinds: Sequence[Hashable]) -> tuple[int, ...]:
    """Gives two numbers of layers, such that the model goes on repeating those between them.

    If planning both would be no less work than planning the model, it gives the model's own.
    """
    whole = len(kinds)
    for period in count(1):
        if 2 * period >= whole:
            break
        repeated = (n for n in range(whole) if kinds[n:-period] == kinds[n + period :])
        least = next(repeated) + max(period, _FEWEST_LAYERS)
        first = least + (whole - least) % period
        if 2 * first + period < whole:
            return first, first + period
    return (whole,)
