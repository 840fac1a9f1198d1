"""The module that is compiled: a traced graph of gradients, and then the update."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from ktir.errors import Error
from ktir.frontend.calling.backward import KeepsStateOnCard
from ktir.integrations.training.gradients import Gradients
from ktir.integrations.training.lengths import holds, sizes_of
from ktir.integrations.training.optimisers import Rule

MASTER = "master"
"""The key of the float32 copy of a narrower parameter."""
ACCUMULATED = "accumulated"
"""The key of the gradients that a parameter has had since its last update, each divided by n."""


class Cohort(NamedTuple):
    """Parameters that have the same rule and the same rates."""

    rule: Rule
    names: tuple[str, ...]


class Update(nn.Module, KeepsStateOnCard):
    """A whole training step as a module.

    Its buffers are the model's tensors, and the optimiser's under the names `name:key`.
    """

    def __init__(
        self,
        gradients: Gradients,
        cohorts: Sequence[Cohort],
        limit: float | None,
        checks: bool,
        accumulate: int,
    ) -> None:
        """With `checks`, a step whose gradients have overflowed changes nothing, and says so."""
        super().__init__()
        self._differentiate, self._names = _opaque(gradients), gradients.names
        self._written = sorted(map(_key, gradients.written))
        self._cohorts, self._limit, self._checks = cohorts, limit, checks
        self._accumulate = accumulate

    def hold(self, tensors: Mapping[str, Tensor]) -> None:
        self._buffers.update({_key(name): tensor for name, tensor in tensors.items()})

    def forward(
        self,
        batch: list[Tensor],
        scale: Tensor,
        rates: list[Tensor],
        draws: Sequence[Tensor] = (),
        is_due: Tensor | None = None,
    ) -> list[Tensor]:
        """`is_due` says whether a step that accumulates also updates, so one plan does both."""
        held: Mapping[str, Tensor] = dict(self.named_buffers(remove_duplicate=False))
        own = {name: x for name, x in held.items() if ":" not in name}
        # What the model writes to its tensors counts only if the step does.
        new = {name: own[name].clone() for name in self._written}
        loss, scale, *scaled = self._differentiate([*(own | new).values()], batch, scale, draws)
        grads = {_key(name): each.float() for name, each in zip(self._names, scaled, strict=True)}
        factor: Tensor | float = 1 / scale
        if is_due is not None:
            share, factor = factor / self._accumulate, 1
            for key in (_key(name) for each in self._cohorts for name in each.names):
                total = held[f"{key}:{ACCUMULATED}"]
                grads[key] = total + grads[key] * share if key in grads else total
                new[f"{key}:{ACCUMULATED}"] = torch.where(is_due, 0, grads[key])
        verdict = []
        if self._limit is not None or self._checks:
            norm = sum(_times(each, factor).square().sum() for each in grads.values()).sqrt()  # type: ignore[union-attr]
            verdict = [norm < torch.inf] * self._checks
        if self._limit is not None:
            factor = factor * (self._limit / (norm + 1e-6)).clamp_max(1)
        if verdict:
            new = {name: torch.where(verdict[0], x, held[name]) for name, x in new.items()}
        conditions = verdict if is_due is None else [*verdict, is_due]
        updates = reduce(torch.logical_and, conditions) if conditions else None
        for (rule, names), vector in zip(self._cohorts, rates, strict=True):
            # To choose the rates costs less than to choose between old and new state.
            if updates is not None:
                vector = torch.where(updates, vector, vector.new_tensor(rule.idle_rates))
            numbers = vector.unbind()
            for key in map(_key, names):
                master = f"{key}:{MASTER}" if f"{key}:{MASTER}" in held else key
                old = {moment: held[f"{key}:{moment}"] for moment in rule.moments}
                value, grad = held[master], _times(grads[key], factor)
                if key in new:  # the model has written to its parameter
                    value = torch.where(new[key] == held[key], value, new[key].float())
                grad = grad if updates is None else torch.where(updates, grad, 0)
                moved, moments = rule(value, grad, old, numbers)
                new |= {master: moved, key: moved} | {f"{key}:{m}": x for m, x in moments.items()}
        for name, value in new.items():
            held[name].copy_(value.to(held[name].dtype))
        return [loss, *verdict]


def _key(name: str) -> str:
    return name.replace(".", "/")


def _times(gradient: Tensor, factor: Tensor | float) -> Tensor:
    return gradient * factor if isinstance(factor, Tensor) else gradient


def _opaque(gradients: Gradients) -> Callable[..., Any]:
    """Wraps the graph in a plain function, so that its constants do not become our buffers."""
    graph, lengths, condition = gradients.graph, gradients.lengths, gradients.condition

    def run(state: list[Tensor], batch: list[Tensor], scale: Tensor, draws: list[Tensor]) -> Any:
        if not holds(condition, sizes_of(lengths, [each.shape for each in batch])):
            raise Error("the model takes another path for these sizes")
        with fx.traceback.preserve_node_meta():  # so that each op keeps its place in the model
            return fx.Interpreter(graph).run(*state, *batch, scale, *draws)

    return run
