"""`ktir.compile_training`: one optimiser step as one program."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from ktir.api import empty_program
from ktir.program import Program, as_call
from ktir.sim.device import Writes

if TYPE_CHECKING:
    from ktir.frontend.tensors import Dtype
    from ktir.integrations.training.gradients import Loss, Model


def compile_training(
    model: "Model",
    optimizer: object,
    loss: "Loss | None" = None,
    *,
    accumulate: int = 1,
    replicas: int = 1,
    dynamic_shapes: object = None,
    max_grad_norm: float | None = None,
    args: object = None,
    kwargs: Mapping[str, object] | None = None,
    dtype: "Dtype | None" = None,
    **options: object,
) -> Program:
    """A program that takes one step on the batch that it is called with, and returns the loss.

    Args:
        model: An `nn.Module`, in the mode that it is to be trained in.
        optimizer: A `torch.optim.SGD`, `Adam` or `AdamW` over the model's parameters.
        loss: Maps the model's result to a scalar. The default is its `.loss`, or the result itself.
        accumulate: How many calls make up one update, which uses the mean of their gradients.
        replicas: How many copies of the model divide the batch. Each has `cards` cards.
        dynamic_shapes: The dims of the batch that vary, as for `ktir.compile`.
        max_grad_norm: Clips the gradients, as `torch.nn.utils.clip_grad_norm_` does.
        args: An example batch, to compile for now. Other shapes are compiled when they come.
        kwargs: Its keyword arguments.
        dtype: A 16-bit dtype to compute in, as under `torch.autocast`.
        options: Those of `ktir.compile`.
    """
    from ktir.integrations.training.gradients import Objective
    from ktir.integrations.training.trainer import Trainer

    program, new_entry = empty_program(model, options, Writes.MIRRORED, replicas)
    is_divided = replicas > 1 or options.get("cards") not in (None, 1)
    objective = Objective(model, loss, dtype, is_divided)
    trainer = Trainer(objective, optimizer, max_grad_norm, accumulate, dynamic_shapes, new_entry)
    program.driver = trainer
    if args is not None or kwargs is not None:
        trainer.prepare(program, *as_call(args, kwargs), {})
    return program
