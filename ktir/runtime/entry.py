"""An entry point: one table of variants, and the choice of one for each call."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ktir.dialect.context import mlir_context
from ktir.errors import Error
from ktir.runtime.planning import Planner
from ktir.runtime.variant import Args, Kwargs, Variant
from ktir.support.collector import paused_collector

if TYPE_CHECKING:  # a program that came as MLIR does without torch
    from ktir.frontend.calling.calls import Call
    from ktir.runtime.buckets import Buckets, Found, Varying
    from ktir.runtime.tracer import State, Tracer

Key = tuple[object, Hashable]
"""What a variant was made from, which is a model's state or a template, and for which calls."""


@dataclass(eq=False)
class Entry:
    """A model, or none once it has been saved, with the variants that serve its calls."""

    planner: Planner | None = None
    tracer: "Tracer | None" = None
    varying: "Varying | None" = None
    """It traces the model instead, if the user gave `dynamic_shapes`."""
    buckets: "Buckets | None" = None
    """The templates that were saved in the model's place, if its sizes vary."""
    fixed: bool = True
    """Whether every call must be like the first."""
    most: int | None = None
    """How many variants to keep, if there is a limit."""
    admit: Callable[[Variant], None] | None = None
    """It is shown each new variant, and raises if the card has no room for it."""
    variants: OrderedDict[Key, Variant] = field(default_factory=OrderedDict)
    """The one that was chosen last comes last."""

    @classmethod
    def of(cls, variants: Iterable[Variant]) -> "Entry":
        """Makes an entry point that has no model, and only these variants."""
        return cls(variants=OrderedDict(((None, n), each) for n, each in enumerate(variants)))

    @property
    def latest(self) -> Variant | None:
        if self.buckets and not self.variants:
            self._bucket(self.buckets.require(self.buckets.shapes))
        return next(reversed(self.variants.values()), None)

    def select(self, args: Args, kwargs: Kwargs) -> Variant:
        """Gives the variant that does what the model would do now, and compiles it if need be."""
        if self.tracer:
            return self._for_call(self.tracer, self.tracer.call(args, kwargs))
        if self.buckets:
            return self._bucket(self.buckets.choose(args, kwargs))
        for key, variant in reversed(self.variants.items()) if len(self.variants) > 1 else ():
            with suppress(Error):
                variant.signature.flatten(args, kwargs)
                return self._chosen(key)
        return self._chosen(next(reversed(self.variants)))  # whose signature says what is wrong

    def current(self) -> list[Variant]:
        """Gives the variants for the model as it is now, with the latest last.

        They are chosen again, since what leaves the process must have the model's present weights.
        """
        latest = self.latest
        if self.tracer is None or latest is None or latest.call is None:
            return list(self.variants.values())
        origins = _origins(self.tracer.look(latest.call))
        rows = [x for (origin, _), x in self.variants.items() if origin in origins or x is latest]
        calls = [each.call.apart() for each in rows if each.call]
        calls = [each for each in calls if each.precision == calls[-1].precision]
        chosen = [self._for_call(self.tracer, call) for call in calls]
        return list(dict.fromkeys(reversed(chosen)))[::-1]

    def _for_call(self, tracer: "Tracer", call: "Call") -> Variant:
        state = tracer.look(call)
        if self.varying and (found := self.varying.find(call, state)):
            variant = self._bucket(found, call.precision)
        else:
            variant = self._exact(tracer, call, state)
        variant.call = call
        return variant

    def _exact(self, tracer: "Tracer", call: "Call", state: "State") -> Variant:
        for form in tracer.keys(call):
            if (known := self.variants.get((state, form))) and state.adopts(known.signature):
                return self._chosen((state, form))
        if self.fixed and not self.varying and (latest := self.latest):
            tracer.require_same_shapes(latest, call, state.snapshot)
        form, variant = tracer.compile(call, state.snapshot)
        variant.call = call
        return self._add((state, form), variant)

    def _bucket(self, found: "Found", precision: str | None = None) -> Variant:
        from ktir.frontend.varying.bucket import Padded

        assert self.planner is not None
        family, sizes = found
        for form, make in family.choices(sizes):
            if (key := (family, form)) in self.variants:
                break
            with paused_collector(), mlir_context():
                if bucket := make():
                    stages = self.planner.plan(bucket.module().operation, precision)
                    self._add(key, Variant(stages, Padded(bucket), family.weights, family.is_meta))
                    break
        variant = self._chosen(key)
        assert isinstance(variant.signature, Padded)
        variant.signature.sizes = sizes
        return variant

    def _chosen(self, key: Key) -> Variant:
        self.variants.move_to_end(key)
        return self.variants[key]

    def _add(self, key: Key, variant: Variant) -> Variant:
        """Drops the variants that can never be chosen again, which frees their buffers."""
        if self.admit:
            try:
                self.admit(variant)
            except Error:  # the others may hold weights that the model no longer has
                self.variants.clear()
                self.admit(variant)
        self.variants[key] = variant
        self._chosen(key)
        if self.tracer:
            kept = {each for state in self.tracer.states.values() for each in _origins(state)}
            for old in [old for old in self.variants if old[0] not in kept]:
                del self.variants[old]
        if self.most and len(self.variants) > self.most:
            self.variants.popitem(last=False)
        return variant


def _origins(state: "State") -> set[object]:
    return {state, *(family for each in state.buckets.values() for family in each.families)}
