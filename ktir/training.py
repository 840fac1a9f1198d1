"""`ktir.compile_training`: one optimiser step as one program."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ktir.api import sharing_a_card
from ktir.errors import Error
from ktir.program import Program, as_call
from ktir.runtime.executable import Executable
from ktir.support.activity import announce
from ktir.support.changes import Changes
from ktir.support.files import StrPath


class TrainingStep(Program):
    """Calling it takes a step. Its other methods describe the latest one."""

    def __init__(self, trainer: Any) -> None:
        super().__init__(None)
        self._trainer = trainer

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._latest = self._trainer.program_for(args, kwargs).executable

    def save(self, folder: StrPath) -> None:
        raise Error("a training step needs its optimiser; save both state dictionaries instead")

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any], check: bool) -> Any:
        return self._trainer.step(args, kwargs, partial(self._attempt, check))

    def _attempt(
        self, check: bool, program: Program, arguments: dict[str, Any], changes: Changes
    ) -> Any:
        self._latest = executable = program._select((), arguments)
        if executable.weights is None:
            return None
        results = executable((), arguments, check, changes)
        announce("call", (self, executable))
        return results

    def _select(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Executable:
        raise Error("a training step has no test vectors; export it without arguments")


def compile_training(
    model: Any,
    optimizer: Any,
    loss: Callable[[Any], Any] | None = None,
    *,
    max_grad_norm: float | None = None,
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    dtype: Any = None,
    **options: Any,
) -> Program:
    """A program that takes one step on the batch that it is called with, and returns the loss.

    Args:
        model: An `nn.Module`, in the mode that it is to be trained in.
        optimizer: A `torch.optim.SGD`, `Adam` or `AdamW` over the model's parameters.
        loss: Maps the model's result to a scalar. The default is its `.loss`, or the result itself.
        max_grad_norm: Clips the gradients, as `torch.nn.utils.clip_grad_norm_` does.
        args: An example batch, to compile for now. Other shapes are compiled when they come.
        kwargs: Its keyword arguments.
        dtype: A 16-bit dtype to compute in, as under `torch.autocast`.
        options: Those of `ktir.compile`.
    """
    from ktir.integrations.training.trainer import Trainer

    compile, card = sharing_a_card(model, options, mirrored=True)
    step = TrainingStep(Trainer(model, optimizer, loss, max_grad_norm, dtype, compile))
    step.card = card
    if args is not None or kwargs is not None:
        step.prepare(*as_call(args, kwargs))
    return step
