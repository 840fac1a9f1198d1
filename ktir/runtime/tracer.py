"""A PyTorch model behind an entry point: the states that it has been in, and their traces."""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from ktir.dialect.context import mlir_context
from ktir.errors import Error, RecompileWarning, warn
from ktir.frontend.calling.calls import Call
from ktir.frontend.calling.places import order_of
from ktir.frontend.calling.signature import Signature
from ktir.frontend.capture.model import Imported, capture
from ktir.frontend.capture.precision import one_precision
from ktir.frontend.python_state.effects import Binding
from ktir.frontend.python_state.saveability import require_settled
from ktir.frontend.python_state.snapshot import TRACING, Key, Snapshot
from ktir.frontend.tensors import Dtype
from ktir.passes.verifiers.sizes import require_tensor
from ktir.runtime.cache import bytecode_of
from ktir.runtime.compilation import log
from ktir.runtime.planning import Planner
from ktir.runtime.variant import Args, Kwargs, Variant
from ktir.support.collector import paused_collector
from ktir.target import TENSOR_BYTES

if TYPE_CHECKING:
    from ktir.runtime.buckets import Buckets

MANY_COMPILATIONS = 8
KEPT_STATES = 8
"""A model that counts its calls is in a new state each time, so the oldest ones are forgotten."""


@dataclass(eq=False)
class State:
    """Stands for all the snapshots of a model that have one key, and so trace alike."""

    snapshot: Snapshot
    """The latest of them."""
    buckets: "dict[Hashable, Buckets]" = field(default_factory=dict)
    """The traces with sizes that vary, for each kind of call."""

    def adopts(self, signature: object) -> bool:
        """Whether a trace still holds. If so, it uses the model's present tensors from now on."""
        binding = _binding(signature)
        if fits := binding.fits(self.snapshot):
            binding.snapshot = self.snapshot
        return fits


class Tracer:
    """Looks over a model at each call, and traces it when its entry point has no variant."""

    def __init__(
        self, model: Callable[..., object], dtype: Dtype | None, planner: Planner, warns: bool
    ) -> None:
        """With `warns`, many compilations draw the advice to use `dynamic_shapes`."""
        self.model, self.planner, self._dtype, self._warns = model, planner, dtype, warns
        self._target = planner.settings.target_for(None)
        self.states: dict[Key, State] = {}
        self._state: State | None = None
        self._planned = WeakValueDictionary[Hashable, Variant]()
        """By their graphs, which often stay the same when the model or the call does not."""
        self._compilations = 0

    def call(self, args: Args, kwargs: Kwargs) -> Call:
        return Call(self.model, args, kwargs)

    def look(self, call: Call) -> State:
        """Gives the state that the model is in now."""
        with TRACING:
            if self._state and self._state.snapshot.is_current(call.roots):
                return self._state
            with paused_collector():
                self._state, snapshot = None, Snapshot(call.roots)
        state = self.states[snapshot.key] = self.states.pop(snapshot.key, State(snapshot))
        state.snapshot = snapshot
        if len(self.states) > KEPT_STATES:
            del self.states[next(iter(self.states))]
        self._state = state  # last, so that an interrupt leaves no state half entered
        return state

    def keys(self, call: Call) -> tuple[Hashable, Hashable]:
        """Gives a call's key for a trace that holds for any strides, and for one that does not."""
        key = call.key, call.circumstances, tuple(map(order_of, call.specs))
        return key, (key, call.strides)

    def require_saveable(self, variant: Variant) -> None:
        """Raises unless a variant for exact sizes would stay right without the model."""
        assert variant.call is not None
        if _binding(variant.signature).draws:
            raise Error(
                "a saved program cannot draw from Python's or NumPy's generator; use torch's"
            )
        if any(effect.is_on_model for effect in traced(variant.signature).effects):
            with mlir_context():
                require_settled(self.model, variant.call, self._dtype)

    def capture(
        self, call: Call, snapshot: Snapshot, varying: Sequence[tuple[int, int]] = ()
    ) -> Imported:
        for name, spec in zip(call.names, call.specs, strict=True):
            require_tensor(name, spec.shape, spec.dtype.itemsize, TENSOR_BYTES)
        try:
            with one_precision():
                return capture(self.model, call, snapshot, self._dtype, self._target, varying)
        except RuntimeError as error:
            if "can't allocate memory" not in str(error):  # which has no class of its own
                raise
            raise Error(
                "this computer has too little memory for tensors of these sizes; to plan "
                "without running, put the model and its arguments on the meta device"
            ) from error

    def compile(self, call: Call, snapshot: Snapshot) -> tuple[Hashable, Variant]:
        """Gives a variant for the exact sizes of a call, and which of the call's keys it has."""
        log.info("Tracing the model")
        with paused_collector(), mlir_context():
            model = self.capture(call, snapshot)
            module, signature = model.module.operation, model.signature
            graph = hashlib.sha256(bytecode_of(module)).digest(), call.precision
            if known := self._planned.get(graph):
                variant = replace(
                    known, signature=signature, weights=model.weights, is_meta=model.meta
                )
            else:
                stages = self.planner.plan(module, call.precision)
                variant = Variant(stages, signature, model.weights, model.meta)
        self._planned[graph] = variant
        self._compilations += not known
        if not known and self._compilations == MANY_COMPILATIONS and self._warns:
            advice = "if its sizes vary, give ktir.compile dynamic_shapes, to pad them to buckets"
            warn(f"a program has compiled {MANY_COMPILATIONS} times; {advice}", RecompileWarning)
        return self.keys(call)[signature.strides is not None], variant

    def require_same_shapes(self, variant: Variant, call: Call, snapshot: Snapshot) -> None:
        """Raises unless a call, and the model's weights, have the shapes that a variant has."""
        signature = traced(variant.signature)
        signature.match(call.tree, call.specs)
        if not any(effect.is_on_model for effect in signature.effects):
            _require_same_weights(variant, snapshot)  # else it may have reshaped its own state


def traced(signature: object) -> Signature:
    """Narrows the signature of a variant that was traced for exact sizes."""
    assert isinstance(signature, Signature)
    return signature


def _binding(signature: object) -> Binding:
    binding = traced(signature).binding
    assert binding is not None
    return binding


def _require_same_weights(variant: Variant, snapshot: Snapshot) -> None:
    shapes = snapshot.shapes()
    for argument in variant.arguments:
        shape = argument.info.shape
        if argument.kind == "weight" and shapes.get(argument.name, shape) != shape:
            was = f"a tensor of shape {list(shape)}"
            raise Error(f"the model's {argument.name} is no longer {was}; compile the model again")
