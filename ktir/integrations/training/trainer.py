"""A model and its optimiser as the state of a program, before and after each step."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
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
from ktir.frontend.python_state import host_rng
from ktir.frontend.python_state.snapshot import Snapshot, is_dense
from ktir.frontend.tensors import source_of, to_numpy, to_torch
from ktir.frontend.torch_private import GLOBAL_BACKWARD_HOOKS
from ktir.frontend.varying.disguise import sizes_as_integers
from ktir.integrations.training import optimisers, saved_step
from ktir.integrations.training.gradients import (
    Gradients,
    Objective,
    hooks_of,
    tensors_of,
    trace_gradients,
)
from ktir.integrations.training.lengths import (
    Lengths,
    dynamic_shapes,
    holds,
    lengths_of,
    resized,
    sizes_of,
)
from ktir.integrations.training.saved_step import Batch
from ktir.integrations.training.stepping import Inputs, Window, inputs_for, without_overflow
from ktir.integrations.training.update import ACCUMULATED, MASTER, Cohort, Update
from ktir.machine.formats import DL16
from ktir.program import Program
from ktir.runtime.compilation import log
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
    key: Hashable
    """The state of the model, and the kind of batch."""
    gradients: Gradients
    versions: list[Hashable]
    """The versions of the tensors that had real values in the trace, which Python may have read."""
    entries: dict[Hashable, tuple[Update, Entry]]
    """An update and its entry point for each way of dividing the parameters into cohorts."""


class _Step(NamedTuple):
    variant: Variant
    inputs: Inputs
    names: list[str]
    """The parameters that have a gradient, from this batch or from one since the last update."""


class Trainer:
    """Drives a program that takes steps. Each kind of batch is an entry point of that program."""

    def __init__(
        self,
        objective: Objective,
        optimizer: object,
        limit: float | None,
        accumulate: int,
        dynamic_shapes: object,
        new_entry: Callable[..., Entry],
    ) -> None:
        model, loss, *_ = objective
        if not isinstance(model, nn.Module):
            raise Error(f"expected a module to train, but got a {type(model).__name__}")
        if loss is not None and not callable(loss):
            raise Error(f"loss must be a function of the model's result, but is {loss!r}")
        if limit is not None and not (type(limit) in (int, float) and 0 < limit < inf):
            raise Error(f"max_grad_norm must be a positive number, but is {limit!r}")
        self._objective, self._model, self._limit = objective, model, limit
        self._optimizer, self._window = optimisers.require_known(optimizer), Window(accumulate)
        self._dynamic_shapes, self._new_entry = dynamic_shapes, new_entry
        self._snapshot: Snapshot | None = None
        self._traces: list[_Trace] = []
        self._inflexible: set[Hashable] = set()
        """The kinds of batch for which the model could not be traced with sizes that vary."""
        self._batches: dict[Hashable, Batch] = {}
        self._zeros: dict[tuple[Tensor, str], Tensor] = {}
        """State that the optimiser lacks: accumulated gradients, and moments before an update."""
        self._names = (f"step_{n}" if n > 1 else "step" for n in count(1))
        self._trained()

    @one_look()
    def call(self, program: Program, args: Args, kwargs: Kwargs, check: bool) -> Tensor:
        states: States = {}
        variant, inputs, names = self.prepare(program, args, kwargs, states)
        if variant.is_meta:
            return torch.empty((), device="meta")
        loss, changes = without_overflow(program, variant, inputs, check)
        for parameter, state in states.items() if self._window.is_due else ():
            if "exp_avg" in state:
                taken = state["step"] = torch.as_tensor(state.get("step", 0.0))
                changes.add(taken.fill_, float(taken) + 1)
            if state:
                changes.add(self._keep, parameter, state)
        # Without this, a scheduler warns that no step was taken.
        changes.add(setattr, self._optimizer, "_opt_called", True)
        changes.add(setattr, self, "_window", self._window.after(names))
        changes.apply()
        return loss

    def settle(self, program: Program) -> None:
        states: States = {}
        for batch in list(self._batches.values()):
            self.prepare(program, *batch.example(), states)

    def to_json(self) -> object:
        groups, own = self._trained(), tensors_of(self._model)
        states = {name: self._optimizer.state.get(own[name], {}) for name in groups}
        return saved_step.to_json(self._batches.values(), groups, states, self._window)

    def _keep(self, parameter: Tensor, state: optimisers.Group) -> None:
        self._optimizer.state[parameter].update(state)
        for key in state:
            self._zeros.pop((parameter, key), None)

    def prepare(self, program: Program, args: Args, kwargs: Kwargs, states: States) -> _Step:
        """Compiles the step for a batch if need be, and works out its arguments and `states`."""
        call, own, groups = (
            Call(self._model, args, kwargs),
            tensors_of(self._model),
            self._trained(),
        )
        _, gradients, _, entries = self._traced(call, list(groups))
        for name in set(self._window.pending) - groups.keys():
            raise Error(f"{name} has accumulated a gradient; freeze it only after an update")
        names = list(filter({*gradients.names, *self._window.pending}.__contains__, groups))
        cohorts = defaultdict[tuple[int, optimisers.Rule, tuple[float, ...]], list[str]](list)
        held = dict(own)
        for name in names:
            group, parameter = groups[name], own[name]
            rule = optimisers.rule_of(group, sparse=name if name in gradients.sparse else None)
            rates = optimisers.rates_of(group, self._optimizer.state.get(parameter, {}))
            cohorts[id(group), rule, rates].append(name)
            if parameter not in states:
                states[parameter] = self._state_of(parameter, group, rule.moments)
            held |= {
                f"{name}:{k}": x
                for k, x in states[parameter].items()
                if k in (*rule.moments, MASTER)
            }
            if self._window.size > 1:
                held[f"{name}:{ACCUMULATED}"] = self._zeros_for(parameter, ACCUMULATED)
        key = tuple(Cohort(rule, tuple(names)) for (_, rule, _), names in cohorts.items())
        batch, _ = trees.flatten(_ordered(by_name(call.parameters, args, kwargs), call))
        sizes = sizes_of(gradients.lengths, [spec.shape for spec in call.specs])
        inputs = inputs_for(batch, [x for _, _, x in cohorts], self._window, gradients.draws, sizes)
        if key not in entries:
            entries[key] = self._compiled(gradients, key, len(batch))
        update, entry = entries[key]
        update.hold(held)
        variant = program.select(entry, (), inputs.arguments)
        self._list(program, entry, Batch("", call, [x.names for x in key], gradients))
        return _Step(variant, inputs, names)

    def _compiled(
        self, gradients: Gradients, cohorts: Sequence[Cohort], tensors: int
    ) -> tuple[Update, Entry]:
        dtypes = self._objective.dtype, *(x.dtype for x in tensors_of(self._model).values())
        overflows = torch.float16 in dtypes
        update = Update(gradients, cohorts, self._limit, overflows, self._window.size)
        varying = None
        if gradients.lengths:
            varying = dynamic_shapes(gradients.lengths, tensors, [x.shape for x in gradients.draws])
        return update, self._new_entry(update, varying, fixed=True, planned_as=self._model)

    def _list(self, program: Program, entry: Entry, batch: Batch) -> None:
        """Makes an entry point the program's own for a kind of batch."""
        kind = _kind(batch.call, batch.gradients.lengths), batch.gradients.condition
        known = self._batches.pop(kind, None)
        name = known.entry if known else next(self._names)
        self._batches[kind] = batch._replace(entry=name)
        if len(self._batches) > KEPT_TRACES:
            del self._batches[next(iter(self._batches))]
        listed = program.entries | {name: entry}
        program.entries = {
            x.entry: listed[x.entry] for x in self._batches.values() if x.entry in listed
        }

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
        roots = [*call.roots, GLOBAL_BACKWARD_HOOKS, self._objective.loss, *(x for _, x in hooks)]
        if self._snapshot is None or not self._snapshot.is_current(roots):
            self._snapshot = Snapshot(roots)
        # Any tensor that is neither a parameter nor a buffer is a constant of the graph.
        held = set(map(id, own.values()))
        others = [x for x in self._snapshot.objects if is_dense(x) and id(x) not in held]
        state = self._snapshot.key, *trained, *map(id, others), *(n for n, _ in hooks)
        versions: list[Hashable] = [source_of(x).version() for x in others if x.is_cpu]
        lengths = lengths_of(self._dynamic_shapes, self._model, call)
        if lengths and (key := (state, _kind(call, lengths))) not in self._inflexible:
            undrawn = host_rng.state()
            try:
                return self._trace_for(key, call, lengths, trained, versions)
            except Error as error:
                host_rng.restore(undrawn)
                self._inflexible.add(key)
                log.info("Compiling for exact sizes: %s", error)
        return self._trace_for((state, _kind(call, ())), call, (), trained, versions)

    def _trace_for(
        self,
        key: Hashable,
        call: Call,
        lengths: Lengths,
        trained: list[str],
        versions: list[Hashable],
    ) -> _Trace:
        sizes = sizes_of(lengths, [spec.shape for spec in call.specs])
        fitting = (x for x in self._traces if x.key == key and holds(x.gradients.condition, sizes))
        known = next(fitting, None)
        if known and not known.gradients.python_draws and known.versions == versions:
            return known
        assert self._snapshot is not None
        with one_precision(), sizes_as_integers() if lengths else nullcontext():
            gradients = trace_gradients(self._objective, call, lengths, trained, self._snapshot)
        trace = _Trace(key, gradients, versions, {})
        if known and gradients.is_like(known.gradients):
            trace = known._replace(versions=versions)
        self._traces = [*(x for x in self._traces if x is not known), trace][-KEPT_TRACES:]
        return trace

    def _zeros_for(self, parameter: Tensor, key: str) -> Tensor:
        """Gives a moment's zeros: the same tensor each time, so that entry points share it."""
        known = self._zeros.get((parameter, key))
        if known is None or known.shape != parameter.shape:
            known = self._zeros[parameter, key] = torch.zeros_like(parameter, dtype=torch.float32)
        return known

    def _state_of(
        self, parameter: Tensor, group: optimisers.Group, moments: tuple[str, ...]
    ) -> optimisers.Group:
        """Gives a parameter's state in the optimiser, or what it will start with, in float32."""
        state, wide = dict(self._optimizer.state.get(parameter, {})), {}
        is_narrow = parameter.dtype != torch.float32
        if is_narrow:
            position = next(n for n, each in enumerate(group["params"]) if each is parameter)
            wide = group.setdefault(WIDE_STATE, {}).setdefault(position, {})
        for key in moments:
            if state.get(key) is None:
                state[key] = wide[key] = self._zeros_for(parameter, key)
            elif state[key].dtype != torch.float32 or state[key].is_sparse:
                state[key] = wide[key] = _widened(state[key].to_dense(), wide.get(key))
        if is_narrow:
            state[MASTER] = wide[MASTER] = _widened(parameter.detach(), wide.get(MASTER))
        return state


def _widened(narrow: Tensor, wide: Tensor | None) -> Tensor:
    """The float32 values that `narrow` was rounded from, except where the user has changed it."""
    if wide is None or wide.shape != narrow.shape:
        return narrow.float()
    if narrow.is_meta or torch.equal(narrow, rounded := wide.to(narrow.dtype)):
        return wide
    on_card = to_torch(np.asarray(DL16.decode(DL16.encode(to_numpy(wide)))))
    is_same = (narrow == rounded) | (narrow == on_card.to(narrow.dtype))
    return wide if is_same.all() else torch.where(is_same, wide, narrow.float())


def _kind(call: Call, lengths: Lengths) -> Hashable:
    """Equal for batches that differ only in those lengths."""
    shapes = resized((spec.shape for spec in call.specs), lengths, [-1] * len(lengths))
    return call.resized(dict(zip(call.names, shapes, strict=True))).key, lengths


def _ordered(named: Kwargs, call: Call) -> Kwargs:
    return {name: named[name] for name in call.tree.keys}
