"""A model and its optimiser as the state of a program, before and after each step."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import partial
from itertools import count
from math import inf
from typing import NamedTuple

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
from ktir.integrations.training import optimisers, saved_step
from ktir.integrations.training.gradients import (
    Gradients,
    Loss,
    hooks_of,
    tensors_of,
    trace_gradients,
)
from ktir.integrations.training.saved_step import Batch
from ktir.integrations.training.stepping import arguments_for, without_overflow
from ktir.integrations.training.update import MASTER, Cohort, Update
from ktir.machine.formats import DL16
from ktir.program import Program
from ktir.runtime.entry import Entry
from ktir.runtime.variant import Args, Kwargs, Variant
from ktir.support.host import one_look

KEPT_TRACES = 16
WIDE_STATE = "float32_state"
"""A key of each parameter group. `load_state_dict` rounds the optimiser's state to its
parameter's dtype, but keeps what a group holds."""


States = dict[Tensor, optimisers.Group]
"""The optimiser's state for each parameter, as it will be once a step has been taken."""


class _Trace(NamedTuple):
    gradients: Gradients
    versions: list[Hashable]
    """Those of the tensors that the trace had real values of, which Python may have read."""
    entries: dict[Hashable, tuple[Update, Entry]]
    """One for each division of the parameters into cohorts."""


class _Step(NamedTuple):
    variant: Variant
    arguments: Kwargs
    scale: Tensor
    states: States


class Trainer:
    """Drives a program that takes steps. Each kind of batch is an entry point of that program."""

    def __init__(
        self,
        model: object,
        optimizer: object,
        loss: Loss | None,
        limit: float | None,
        dtype: torch.dtype | None,
        new_entry: Callable[..., Entry],
    ) -> None:
        if not isinstance(model, nn.Module):
            raise Error(f"expected a module to train, but got a {type(model).__name__}")
        if loss is not None and not callable(loss):
            raise Error(f"loss must be a function of the model's result, but is {loss!r}")
        if limit is not None and not (type(limit) in (int, float) and 0 < limit < inf):
            raise Error(f"max_grad_norm must be a positive number, but is {limit!r}")
        self._model, self._optimizer, self._loss = model, optimisers.require_known(optimizer), loss
        self._limit, self._dtype, self._new_entry = limit, dtype, new_entry
        self._snapshot: Snapshot | None = None
        self._traces: dict[Hashable, _Trace] = {}
        self._batches: dict[Hashable, Batch] = {}
        self._names = (f"step_{n}" if n > 1 else "step" for n in count(1))
        self._trained()

    @one_look()
    def call(self, program: Program, args: Args, kwargs: Kwargs, check: bool) -> Tensor:
        variant, arguments, scale, states = self.prepare(program, args, kwargs)
        if variant.is_meta:
            return torch.empty((), device="meta")
        loss, changes = without_overflow(partial(program.run, variant, (), arguments, check), scale)
        for parameter, state in states.items():
            if "exp_avg" in state:
                taken = state["step"] = torch.as_tensor(state.get("step", 0.0))
                changes.add(taken.fill_, float(taken) + 1)
            if state:
                changes.add(self._keep, parameter, state)
        # Without this, a scheduler warns that no step was taken.
        changes.add(setattr, self._optimizer, "_opt_called", True)
        changes.apply()
        return loss

    def settle(self, program: Program) -> None:
        # Before its first step a parameter's moments are new tensors, which all batches must share.
        states: States = {}
        for batch in list(self._batches.values()):
            self.prepare(program, *batch.example(), states)

    def to_json(self) -> object:
        groups, own = self._trained(), tensors_of(self._model)
        states = {name: self._optimizer.state.get(own[name], {}) for name in groups}
        return saved_step.to_json(self._batches.values(), groups, states)

    def _keep(self, parameter: Tensor, state: optimisers.Group) -> None:
        self._optimizer.state[parameter].update(state)

    def prepare(
        self, program: Program, args: Args, kwargs: Kwargs, states: States | None = None
    ) -> _Step:
        """Compiles the step for a batch if need be, and works out its arguments."""
        call, states = Call(self._model, args, kwargs), {} if states is None else states
        own, groups = tensors_of(self._model), self._trained()
        gradients, _, entries = self._traced(call, list(groups))
        cohorts = defaultdict[tuple[int, optimisers.Rule, tuple[float, ...]], list[str]](list)
        held = dict(own)
        for name in gradients.names:
            group, parameter = groups[name], own[name]
            rule = optimisers.rule_of(group)
            rates = optimisers.rates_of(group, self._optimizer.state.get(parameter, {}))
            cohorts[id(group), rule, rates].append(name)
            if parameter not in states:
                states[parameter] = self._state_of(parameter, group, rule.moments)
            held |= {
                f"{name}:{k}": x
                for k, x in states[parameter].items()
                if k in (*rule.moments, MASTER)
            }
        key = tuple(Cohort(rule, tuple(names)) for (_, rule, _), names in cohorts.items())
        batch, _ = trees.flatten(_ordered(by_name(call.parameters, args, kwargs), call))
        arguments, scale = arguments_for(batch, [rates for _, _, rates in cohorts])
        if key not in entries:
            overflows = torch.float16 in (self._dtype, *(x.dtype for x in own.values()))
            update = Update(gradients, key, self._limit, overflows)
            entries[key] = update, self._new_entry(update, fixed=True)
        update, entry = entries[key]
        update.hold(held)
        variant = program.select(entry, (), arguments)
        known = self._batches.pop(call.key, None)
        name = known.entry if known else next(self._names)
        self._batches[call.key] = Batch(name, call, [x.names for x in key], gradients.draws)
        if len(self._batches) > KEPT_TRACES:
            del self._batches[next(iter(self._batches))]
        listed = program.entries | {name: entry}
        program.entries = {
            x.entry: listed[x.entry] for x in self._batches.values() if x.entry in listed
        }
        return _Step(variant, arguments, scale, states)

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

    def _state_of(
        self, parameter: Tensor, group: optimisers.Group, moments: tuple[str, ...]
    ) -> optimisers.Group:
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


def _ordered(named: Kwargs, call: Call) -> Kwargs:
    return {name: named[name] for name in call.tree.keys}
