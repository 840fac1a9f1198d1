"""A training step without its model: what is saved of the optimiser, and the steps after loading.

Parameters and moments are weights of the program. This adds the settings and the step counts.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ktir.errors import Error
from ktir.frontend.calling import trees
from ktir.frontend.calling.calls import Call, by_name, describe
from ktir.frontend.calling.signature import Input, Signature
from ktir.frontend.tensors import NUMPY_DTYPES
from ktir.integrations.training.optimisers import Group, rates_of
from ktir.integrations.training.stepping import arguments_for, without_overflow
from ktir.program import Program
from ktir.runtime.entry import Entry
from ktir.runtime.variant import Args, Kwargs

_SETTINGS = ("lr", "weight_decay", "decoupled_weight_decay", "momentum", "dampening", "eps")


class Batch(NamedTuple):
    """One kind of batch that a step has been compiled for."""

    entry: str
    call: Call
    cohorts: list[tuple[str, ...]]
    """The names of the parameters that each vector of rates is for."""
    draws: bool
    """Whether the trace holds random numbers that Python drew."""

    def example(self) -> tuple[Args, Kwargs]:
        tensors = [
            torch.zeros(x.shape, dtype=x.dtype, device="meta" if x.is_meta else "cpu")
            for x in self.call.specs
        ]
        args, kwargs = self.call.split(trees.unflatten(self.call.tree, tensors))
        return tuple(args), kwargs

    def signature(self) -> Signature:
        """Gives a signature that takes only batches of this kind, and has no results."""
        call, names = self.call, [NUMPY_DTYPES[spec.dtype].name for spec in self.call.specs]
        inputs = map(Input, call.names, (spec.shape for spec in call.specs), names, names)
        nothing, described = trees.flatten(None)[1], describe(call.tree)
        return Signature(call.parameters, call.tree, (*inputs,), nothing, (), described=described)


def to_json(
    batches: Iterable[Batch], groups: Mapping[str, Group], states: Mapping[str, Group]
) -> dict[str, object]:
    """`groups` and `states` are the optimiser's, by the name of each parameter."""
    described = {}
    for batch in batches:
        if batch.draws:
            raise Error("a saved step cannot draw from Python's or NumPy's generator; use torch's")
        described[batch.entry] = {
            "signature": batch.signature().to_json(),
            "cohorts": batch.cohorts,
        }
    settings = {
        name: {key: float(group[key]) for key in _SETTINGS if key in group}
        | ({"betas": [*map(float, group["betas"])]} if "betas" in group else {})
        for name, group in groups.items()
    }
    # SGD counts no steps, and asks only whether it has taken one.
    steps = {
        name: float(state.get("step", state.get("momentum_buffer") is not None))
        for name, state in states.items()
    }
    return {"batches": described, "settings": settings, "steps": steps}


class SavedStep:
    """Drives a loaded program, which takes further steps on its own parameters and moments."""

    def __init__(self, described: Any, entries: Mapping[str, Entry]) -> None:
        try:
            self._described, self._settings = dict(described), described["settings"]
            self._steps = {name: float(count) for name, count in described["steps"].items()}
            self._batches = [
                (entries[name], Signature.from_json(each["signature"]), each["cohorts"])
                for name, each in described["batches"].items()
            ]
            for *_, cohorts in self._batches[-1], *self._batches:
                list(map(self._rates, cohorts))
        except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
            raise Error(f"the saved optimiser is malformed: {error!r}") from None

    def call(self, program: Program, args: Args, kwargs: Kwargs, check: bool) -> Tensor:
        entry, signature, cohorts = self._batches[self._position_for(args, kwargs)]
        signature.flatten(args, kwargs)  # which says what is wrong with a batch that none takes
        named = by_name(signature.parameters, args, kwargs)
        batch, _ = trees.flatten({name: named[name] for name in signature.arguments.keys})
        arguments, scale = arguments_for(batch, map(self._rates, cohorts))
        variant = program.select(entry, (), arguments)
        loss, changes = without_overflow(partial(program.run, variant, (), arguments, check), scale)
        changes.add(self._steps.update, {n: self._steps[n] + 1 for x in cohorts for n in x})
        changes.apply()
        return loss

    def settle(self, program: Program) -> None:
        """A loaded step has no model to follow, so its entry points are always up to date."""

    def to_json(self) -> object:
        return self._described | {"steps": self._steps}

    def _position_for(self, args: Args, kwargs: Kwargs) -> int:
        for position in reversed(range(len(self._batches))):
            with suppress(Error):
                self._batches[position][1].flatten(args, kwargs)
                return position
        return -1

    def _rates(self, names: Sequence[str]) -> tuple[float, ...]:
        first, *others = (
            rates_of(self._settings[name], {"step": count, "momentum_buffer": count or None})
            for name, count in ((name, self._steps[name]) for name in names)
        )
        if any(each != first for each in others):
            raise Error(
                "steps on other batches have moved only some of the parameters that this plan "
                "updates as one; go on with the model and its optimiser instead"
            )
        return first
