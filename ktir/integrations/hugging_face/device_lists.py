"""Adds a torch device where Hugging Face's libraries have a fixed list of them."""

import os
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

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
        if device.type == name and arguments.ddp_find_unused_parameters is None:
            arguments.ddp_find_unused_parameters = False  # that search needs pinned memory
        if device.type != "cpu" or state is None or state.device.type != name:
            return device
        return torch.device(name, 0)

    choice.func = choose_again


def _extend_ranks(name: str, module: ModuleType) -> None:
    """Under `torchrun`, accelerate would have each rank train alone, as the device is new to it.

    Its way for CPU ranks suits this one too: gloo, and no device index.
    """
    cls, kinds = module.PartialState, module.DistributedType
    prepare, set_device = cls._prepare_backend, cls.set_device

    def prepare_again(state: Any, cpu: bool = False, *args: object, **kwargs: object) -> object:
        backend, kind = prepare(state, cpu, *args, **kwargs)
        is_rank = int(os.environ.get("LOCAL_RANK", -1)) != -1
        if kind == kinds.NO and is_rank and state.default_device.type == name:
            return "gloo", kinds.MULTI_CPU
        return backend, kind

    def set_device_again(state: Any) -> None:
        if state.device is None and state.distributed_type == kinds.MULTI_CPU and not state._cpu:
            state.device = torch.device(name, 0)
        set_device(state)

    cls._prepare_backend, cls.set_device = prepare_again, set_device_again


def _extend_kernels(name: str, module: ModuleType) -> None:
    """`from_pretrained` looks for the Hub's kernels. It finds none, and keeps the model's code."""
    if validate := vars(module).get(key := "_validate_device_type"):
        setattr(module, key, lambda device_type: device_type == name or validate(device_type))


def add_device(name: str) -> None:
    """Takes effect when each library is imported, or at once if it has been."""
    wrapt.register_post_import_hook(partial(_extend_trainer, name), "transformers.training_args")
    wrapt.register_post_import_hook(partial(_extend_ranks, name), "accelerate.state")
    wrapt.register_post_import_hook(
        partial(_extend_kernels, name), "kernels._internals.layer.kernelize"
    )
