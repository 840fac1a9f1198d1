"""A training step without its model: what is saved of the optimiser, and the steps after loading.

Parameters and moments are weights of the program. This adds the settings and the step counts.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ktir.errors import Error
from ktir.frontend.calling import trees
from ktir.frontend.calling.calls import Call, by_name, describe
from ktir.frontend.calling.signature import Input, Signature
from ktir.frontend.tensors import NUMPY_DTYPES, TensorLike
from ktir.frontend.varying.ranges import Range
from ktir.integrations.training.draws import Draw
from ktir.integrations.training.gradients import Gradients
from ktir.integrations.training.lengths import Length, Lengths, resized, sizes_of
from ktir.integrations.training.optimisers import Group, rates_of
from ktir.integrations.training.stepping import Inputs, Window, inputs_for, without_overflow
from ktir.program import Program
from ktir.runtime.entry import Entry
from ktir.runtime.variant import Args, Kwargs, Variant

_SETTINGS = ("lr", "weight_decay", "decoupled_weight_decay", "momentum", "dampening", "eps")


class Batch(NamedTuple):
    """One kind of batch that a step has been compiled for."""

    entry: str
    call: Call
    cohorts: list[tuple[str, ...]]
    """The names of the parameters that each vector of rates is for."""
    gradients: Gradients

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
    batches: Iterable[Batch],
    groups: Mapping[str, Group],
    states: Mapping[str, Group],
    window: Window,
) -> dict[str, object]:
    """`groups` and `states` are the optimiser's, by the name of each parameter."""
    described = {}
    for batch in batches:
        if batch.gradients.python_draws:
            raise Error("a saved step cannot draw from Python's or NumPy's generator; use torch's")
        described[batch.entry] = {
            "signature": batch.signature().to_json(),
            "cohorts": batch.cohorts,
            "gradients": batch.gradients.names,
            "lengths": batch.gradients.lengths,
            "draws": [each.to_json() for each in batch.gradients.draws],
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
    return {"batches": described, "settings": settings, "steps": steps, "window": asdict(window)}


class _Kind(NamedTuple):
    """A `Batch` as it is read back."""

    entry: Entry
    signature: Signature
    cohorts: list[list[str]]
    gradients: set[str]
    """The parameters that such a batch gives one."""
    lengths: Lengths
    draws: list[Draw]

    @classmethod
    def from_json(cls, entry: Entry, described: Any) -> "_Kind":
        signature, cohorts = Signature.from_json(described["signature"]), described["cohorts"]
        gradients = set(described.get("gradients", chain(*cohorts)))
        lengths = tuple(Length(Range(*x), dims) for x, dims in described.get("lengths", ()))
        draws = list(map(Draw.from_json, described.get("draws", ())))
        sizes = sizes_of(lengths, shapes := [each.shape for each in signature.inputs])
        # These raise now for a dim that the batch lacks, or for an unknown size.
        resized(shapes, lengths, sizes)
        inputs_for([], [], Window(1), draws, sizes)
        return cls(entry, signature, cohorts, gradients, lengths, draws)

    def flatten(self, args: Args, kwargs: Kwargs) -> tuple[list[TensorLike], list[int]]:
        """Gives the tensors of a batch and its sizes that vary, or raises if it is another kind."""
        signature, named = self.signature, by_name(self.signature.parameters, args, kwargs)
        batch, _ = trees.flatten({x: named[x] for x in signature.arguments.keys if x in named})
        shapes, sizes = [each.shape for each in signature.inputs], []
        if [len(each.shape) for each in batch] == list(map(len, shapes)):
            sizes = sizes_of(self.lengths, [each.shape for each in batch])
            pairs = zip(signature.inputs, resized(shapes, self.lengths, sizes), strict=True)
            inputs = tuple(each._replace(shape=tuple(shape)) for each, shape in pairs)
            signature = replace(signature, inputs=inputs)
        signature.flatten(args, kwargs)
        return batch, sizes


class SavedStep:
    """Drives a loaded program, which takes further steps on its own parameters and moments."""

    def __init__(self, described: Any, entries: Mapping[str, Entry]) -> None:
        try:
            self._described, self._settings = dict(described), described["settings"]
            self._steps = {name: float(count) for name, count in described["steps"].items()}
            self._window = Window(**described.get("window", {"size": 1}))
            self._kinds = [_Kind.from_json(entries[n], x) for n, x in described["batches"].items()]
            for kind in self._kinds[-1], *self._kinds:
                list(map(self._rates, kind.cohorts))
        except (
            TypeError,
            ValueError,
            LookupError,
            AttributeError,
            ArithmeticError,
            RuntimeError,
        ) as error:
            raise Error(f"the saved optimiser is malformed: {error!r}") from None

    def call(self, program: Program, args: Args, kwargs: Kwargs, check: bool) -> Tensor:
        kind, variant, inputs = self._select(program, args, kwargs)
        names = list(chain(*kind.cohorts))
        if kind.gradients.union(self._window.pending) != set(names):
            raise Error(
                "the batches since the last update give gradients to other parameters than this "
                "plan updates; go on with the model and its optimiser instead"
            )
        loss, changes = without_overflow(program, variant, inputs, check)
        if self._window.is_due:
            changes.add(self._steps.update, {name: self._steps[name] + 1 for name in names})
        changes.add(setattr, self, "_window", self._window.after(names))
        changes.apply()
        return loss

    def settle(self, program: Program) -> None:
        """A loaded step has no model to follow, so its entry points are always up to date."""

    def to_json(self) -> object:
        return self._described | {"steps": self._steps, "window": asdict(self._window)}

    def _select(
        self, program: Program, args: Args, kwargs: Kwargs
    ) -> tuple[_Kind, Variant, Inputs]:
        """Takes the latest kind that serves a batch, or else says why the nearest does not."""
        misfits, refusals = list[Error](), list[Error]()
        for kind in reversed(self._kinds):
            errors = misfits
            try:
                batch, sizes = kind.flatten(args, kwargs)
                errors, rates = refusals, map(self._rates, kind.cohorts)
                inputs = inputs_for(batch, rates, self._window, kind.draws, sizes)
                return kind, program.select(kind.entry, (), inputs.arguments), inputs
            except Error as error:
                errors.append(error)
        raise [*refusals, *misfits][0]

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
