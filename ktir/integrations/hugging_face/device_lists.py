"""Adds a torch device where Hugging Face's libraries have a fixed list of them."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING

import torch
import wrapt

if TYPE_CHECKING:
    from transformers import TrainingArguments


def _extend_trainer(name: str, module: ModuleType) -> None:
    """`TrainingArguments` would choose the CPU, although accelerate has found the device."""
    choice = vars(module.TrainingArguments)["_setup_devices"]
    choose: Callable[[TrainingArguments], torch.device] = choice.func

    def choose_again(arguments: "TrainingArguments") -> torch.device:
        device, state = choose(arguments), arguments.distributed_state
        if device.type != "cpu" or state is None or state.device.type != name:
            return device
        return torch.device(name, 0)

    choice.func = choose_again


def _extend_kernels(name: str, module: ModuleType) -> None:
    """`from_pretrained` looks for the Hub's kernels. It finds none, and keeps the model's code."""
    if validate := vars(module).get(key := "_validate_device_type"):
        setattr(module, key, lambda device_type: device_type == name or validate(device_type))


def add_device(name: str) -> None:
    """Takes effect when each library is imported, or at once if it has been."""
    wrapt.register_post_import_hook(partial(_extend_trainer, name), "transformers.training_args")
    wrapt.register_post_import_hook(
        partial(_extend_kernels, name), "kernels._internals.layer.kernelize"
    )
