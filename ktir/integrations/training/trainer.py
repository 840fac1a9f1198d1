"""A model and its optimiser as the state of a program, before and after each step."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import partial
from math import inf
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ktir.errors import Error, UnsupportedError
from ktir.frontend.calling import trees
from ktir.frontend.calling.calls import Call, by_name
from ktir.frontend.capture.precision import one_precision
from ktir.frontend.python_state.snapshot import Snapshot, is_dense
from ktir.frontend.tensors import source_of, to_numpy, to_torch
from ktir.frontend.torch_private import GLOBAL_BACKWARD_HOOKS
from ktir.integrations.training import optimisers
from ktir.integrations.training.gradients import (
    Gradients,
    Loss,
    hooks_of,
    tensors_of,
    trace_gradients,
)
from ktir.integrations.training.update import MASTER, Cohort, Update
from ktir.machine.formats import DL16
from ktir.support.changes import Changes
from ktir.support.host import one_look

LOSS_SCALE, SMALLEST_SCALE = 2.0**10, 2.0**-40
KEPT_TRACES = 16
WIDE_STATE = "float32_state"
"""A key of each parameter group. `load_state_dict` rounds the optimiser's state to its
parameter's dtype, but keeps what a group holds."""


class _Trace(NamedTuple):
    gradients: Gradients
    versions: list[Hashable]
    """Those of the tensors that the trace had real values of, which Python may have read."""
    programs: dict[Hashable, Any]


class Trainer:
    def __init__(
        self,
        model: Any,
        optimizer: Any,
        loss: Loss | None,
        limit: float | None,
        dtype: torch.dtype | None,
        compile: Callable[..., Any],
    ) -> None:
        if not isinstance(model, nn.Module):
            raise Error(f"expected a module to train, but got a {type(model).__name__}")
        if loss is not None and not callable(loss):
            raise Error(f"loss must be a function of the model's result, but is {loss!r}")
        if limit is not None and not (type(limit) in (int, float) and 0 < limit < inf):
            raise Error(f"max_grad_norm must be a positive number, but is {limit!r}")
        self._model, self._optimizer, self._loss = model, optimizer, loss
        self._limit, self._dtype, self._compile = limit, dtype, compile
        self._snapshot: Snapshot | None = None
        self._traces: dict[Hashable, _Trace] = {}
        self._trained()

    def program_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The one that takes a step on this batch."""
        return self._prepare(args, kwargs)[0]

    @one_look()
    def step(self, args: tuple[Any, ...], kwargs: dict[str, Any], run: Callable[..., Any]) -> Any:
        """`run` takes a program, its arguments, and the `Changes` in which to leave its writes."""
        program, arguments, states = self._prepare(args, kwargs)
        if program.executable.weights is None:
            run(program, arguments, Changes())
            return torch.empty((), device="meta")
        loss, changes = _without_overflow(partial(run, program, arguments), arguments["scale"])
        for parameter, state in states.items():
            if "exp_avg" in state:
                count = state["step"] = torch.as_tensor(state.get("step", 0.0))
                changes.add(count.fill_, float(count) + 1)
            if state:
                changes.add(self._keep, parameter, state)
        # Without this, a scheduler warns that no step was taken.
        changes.add(setattr, self._optimizer, "_opt_called", True)
        changes.apply()
        return loss

    def _keep(self, parameter: Tensor, state: dict[str, Any]) -> None:
        self._optimizer.state[parameter].update(state)

    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        call, own, groups = (
            Call(self._model, args, kwargs),
            tensors_of(self._model),
            self._trained(),
        )
        gradients, _, programs = self._traced(call, list(groups))
        cohorts, states, held = defaultdict[Any, list[str]](list), {}, dict(own)
        for name in gradients.names:
            group, parameter = groups[name], own[name]
            rule = optimisers.rule_of(group)
            rates = optimisers.rates_of(group, self._optimizer.state.get(parameter, {}))
            cohorts[id(group), rule, rates].append(name)
            states[parameter] = self._state_of(parameter, group, rule.moments)
            held |= {
                f"{name}:{k}": x
                for k, x in states[parameter].items()
                if k in (*rule.moments, MASTER)
            }
        key = tuple(Cohort(rule, tuple(names)) for (_, rule, _), names in cohorts.items())
        batch, _ = trees.flatten(_ordered(by_name(call.parameters, args, kwargs), call))
        if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in batch):
            raise UnsupportedError(
                "the batch requires a gradient, which a step does not give; detach it, or make "
                "what computes it a part of the model"
            )
        arguments = {
            "batch": [x if isinstance(x, Tensor) else to_torch(x) for x in batch],
            "scale": torch.tensor(LOSS_SCALE, dtype=torch.float32),
            "rates": [torch.tensor(rates, dtype=torch.float32) for _, _, rates in cohorts],
        }
        if key not in programs:
            overflows = torch.float16 in (self._dtype, *(x.dtype for x in own.values()))
            (update := Update(gradients, key, self._limit, overflows)).hold(held)
            programs[key] = update, self._compile(update, kwargs=arguments)
        update, program = programs[key]
        update.hold(held)
        return program, arguments, states

    def _trained(self) -> dict[str, optimisers.Group]:
        """The group of each parameter that is not frozen."""
        optimisers.require_known(self._optimizer)
        names, groups = {p: name for name, p in self._model.named_parameters()}, {}
        for parameter, name in names.items():
            if nn.parameter.is_lazy(parameter):
                raise Error(f"{name} has no shape yet; run the model once first")
            if not (parameter.is_cpu or parameter.is_meta):
                raise Error(f"{name} is on {parameter.device}; a step takes a model on the CPU")
        for group in self._optimizer.param_groups:
            for parameter in group["params"]:
                if parameter not in names:
                    raise Error("the optimiser has a parameter that is not the model's")
                if parameter.requires_grad:
                    if parameter.is_complex() or parameter.dtype == torch.float64:
                        raise UnsupportedError(
                            f"{names[parameter]} is {parameter.dtype}, but a step computes in "
                            "float32; convert the model, or freeze that parameter"
                        )
                    groups[names[parameter]] = group
        return groups

    def _traced(self, call: Call, trained: list[str]) -> _Trace:
        own = tensors_of(self._model)
        hooks = [(name, hook) for name in trained for hook in hooks_of(own[name])]
        roots = [*call.roots, GLOBAL_BACKWARD_HOOKS, self._loss, *(hook for _, hook in hooks)]
        if self._snapshot is None or not self._snapshot.is_current(roots):
            self._snapshot = Snapshot(roots)
        # Any tensor that is neither a parameter nor a buffer is a constant of the graph.
        held = set(map(id, own.values()))
        others = [x for x in self._snapshot.objects if is_dense(x) and id(x) not in held]
        key = self._snapshot.key, call.key, *trained, *map(id, others), *(n for n, _ in hooks)
        versions: list[Hashable] = [source_of(x).version() for x in others if x.is_cpu]
        known = self._traces.get(key)
        if known is None or known.gradients.draws or known.versions != versions:
            given = self._model, self._loss, call, trained, self._dtype, self._snapshot
            with one_precision():
                gradients = trace_gradients(*given)
            if known is None or not gradients.is_like(known.gradients):
                known = _Trace(gradients, versions, {})
            self._traces[key] = known._replace(versions=versions)
            if len(self._traces) > KEPT_TRACES:
                del self._traces[next(iter(self._traces))]
        return self._traces[key]

    def _state_of(self, parameter: Tensor, group: Any, moments: tuple[str, ...]) -> dict[str, Any]:
        """Its state in the optimiser, or what that will be after its first step, in float32."""
        state, wide = dict(self._optimizer.state.get(parameter, {})), {}
        is_narrow = parameter.dtype != torch.float32
        if is_narrow:
            position = next(n for n, each in enumerate(group["params"]) if each is parameter)
            wide = group.setdefault(WIDE_STATE, {}).setdefault(position, {})
        for key in moments:
            if state.get(key) is None:
                state[key] = wide[key] = torch.zeros_like(parameter, dtype=torch.float32)
            elif state[key].dtype != torch.float32:
                state[key] = wide[key] = _widened(state[key], wide.get(key))
        if is_narrow:
            state[MASTER] = wide[MASTER] = _widened(parameter.detach(), wide.get(MASTER))
        return state


def _without_overflow(
    run: Callable[[Changes], list[Tensor]], scale: Tensor
) -> tuple[Tensor, Changes]:
    """Takes a step with the largest loss scale that does not overflow, and the same dropout.

    Each step begins at the full scale, so that one outlier costs later steps no precision.
    """
    dice = torch.get_rng_state()
    while True:
        loss, *verdict = run(changes := Changes())
        if all(verdict):
            return loss, changes
        torch.set_rng_state(dice)
        if not loss.isfinite() or scale < SMALLEST_SCALE:
            raise Error(f"the gradients are not finite, with a loss of {loss:g}; nothing changed")
        scale /= 16


def _widened(narrow: Tensor, wide: Tensor | None) -> Tensor:
    """The float32 values that `narrow` was rounded from, except where the user has changed it."""
    if wide is None or wide.shape != narrow.shape:
        return narrow.float()
    if narrow.is_meta:
        return wide
    if not (is_same := narrow == wide.to(narrow.dtype)).all():
        on_card = to_torch(np.asarray(DL16.decode(DL16.encode(to_numpy(wide)))))
        is_same |= narrow == on_card.to(narrow.dtype)
    return wide if is_same.all() else torch.where(is_same, wide, narrow.float())


def _ordered(named: dict[str, Any], call: Call) -> dict[str, Any]:
    return {name: named[name] for name in call.tree.keys}
