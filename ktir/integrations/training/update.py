"""The module that is compiled: a traced graph of gradients, and then the update."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ktir.frontend.calling.backward import KeepsStateOnCard
from ktir.integrations.training.gradients import Gradients
from ktir.integrations.training.optimisers import Rule

MASTER = "master"
"""The key of the float32 copy of a narrower parameter."""


class Cohort(NamedTuple):
    """Parameters that have the same rule and the same rates."""

    rule: Rule
    names: tuple[str, ...]


class Update(nn.Module, KeepsStateOnCard):
    """Its buffers are the model's tensors, and the optimiser's as `name:key`."""

    def __init__(
        self, gradients: Gradients, cohorts: Sequence[Cohort], limit: float | None, checks: bool
    ) -> None:
        """With `checks`, a step whose gradients have overflowed changes nothing, and says so."""
        super().__init__()
        self._differentiate, self._names = _opaque(gradients.graph), gradients.names
        self._written = sorted(map(_key, gradients.written))
        self._cohorts, self._limit, self._checks = cohorts, limit, checks

    def hold(self, tensors: Mapping[str, Tensor]) -> None:
        self._buffers.update({_key(name): tensor for name, tensor in tensors.items()})

    def forward(self, batch: list[Tensor], scale: Tensor, rates: list[Tensor]) -> list[Tensor]:
        held: Mapping[str, Tensor] = dict(self.named_buffers(remove_duplicate=False))
        own = {name: x for name, x in held.items() if ":" not in name}
        # What the model writes to its tensors counts only if the step does.
        new = {name: own[name].clone() for name in self._written}
        loss, scale, *scaled = self._differentiate([*(own | new).values()], batch, scale)
        grads, factor, verdict = [each.float() for each in scaled], 1 / scale, []
        if self._limit is not None or self._checks:
            norm = sum((each * factor).square().sum() for each in grads).sqrt()  # type: ignore[union-attr]
            verdict = [norm < torch.inf] * self._checks
        if self._limit is not None:
            factor = factor * (self._limit / (norm + 1e-6)).clamp_max(1)
        for (rule, names), vector in zip(self._cohorts, rates, strict=True):
            numbers = vector.unbind()
            for name in names:
                key, grad = _key(name), grads[self._names.index(name)] * factor
                master = f"{key}:{MASTER}" if f"{key}:{MASTER}" in held else key
                old = {moment: held[f"{key}:{moment}"] for moment in rule.moments}
                value = held[master]
                if key in new:  # the model has written to its parameter
                    value = torch.where(new[key] == held[key], value, new[key].float())
                new[master], moments = rule(value, grad, old, numbers)
                new |= {key: new[master]} | {f"{key}:{m}": x for m, x in moments.items()}
        for name, value in new.items():
            value = value.to(held[name].dtype)
            held[name].copy_(torch.where(verdict[0], value, held[name]) if verdict else value)
        return [loss, *verdict]


def _key(name: str) -> str:
    return name.replace(".", "/")


def _opaque(graph: nn.Module) -> Callable[..., Any]:
    """As a plain function it is no child, so its constants are not among the buffers."""
    return lambda *args: graph(*args)
