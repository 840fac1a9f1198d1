"""The executables of one PyTorch model: one for each kind of call and each state of the model."""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any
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
from ktir.passes.verifiers.sizes import require_tensor
from ktir.runtime.cache import bytecode_of
from ktir.runtime.compilation import Stages, log
from ktir.runtime.executable import Executable, Portable
from ktir.support.collector import paused_collector
from ktir.target import TENSOR_BYTES, Target

MANY_COMPILATIONS = 8
KEPT_STATES = 8
"""A model that counts its calls is in a new state each time, so the oldest ones are forgotten."""


class Specialiser:
    """Gives the executable that does what the model would do now, and compiles it if need be."""

    def __init__(
        self,
        model: Any,
        dtype: Any,
        target: Target,
        plan: Callable[..., Stages],
        fixed: bool,
    ) -> None:
        """With `fixed`, every call must have the shapes and constants of the first."""
        self.fixed = self._keeps_shapes = fixed
        self._model, self._dtype, self._target, self._plan = model, dtype, target, plan
        self._states: dict[Key, dict[Hashable, Any]] = {}
        self._executables: dict[Hashable, Any] = {}
        """Those for the state that the model is in."""
        self._planned = WeakValueDictionary[Hashable, Executable]()
        """By their graphs, which often stay the same when the model or the call does not."""
        self._compilations = 0
        self._snapshot: Snapshot | None = None
        self._latest: tuple[Call, Executable] | None = None

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Executable:
        return self._select(Call(self._model, args, kwargs))

    def again(self) -> Executable | None:
        """The executable for a call like the latest one."""
        return self._select(self._latest[0].apart()) if self._latest else None

    def portable(self) -> Portable | None:
        """Raise unless the latest executable would stay right without the model."""
        assert self._latest is not None
        call, executable = self._latest
        if _binding(executable).draws:
            raise Error(
                "a saved program cannot draw from Python's or NumPy's generator; use torch's"
            )
        if any(effect.is_on_model for effect in _signature(executable).effects):
            with mlir_context():
                require_settled(self._model, call, self._dtype)
        return None

    def _capture(
        self, call: Call, snapshot: Snapshot, varying: Sequence[tuple[int, int]] = ()
    ) -> Imported:
        for name, spec in zip(call.names, call.specs, strict=True):
            require_tensor(name, spec.shape, spec.dtype.itemsize, TENSOR_BYTES)
        try:
            with one_precision():
                return capture(self._model, call, snapshot, self._dtype, self._target, varying)
        except RuntimeError as error:
            if "can't allocate memory" not in str(error):  # which has no class of its own
                raise
            raise Error(
                "this computer has too little memory for tensors of these sizes; to plan "
                "without running, put the model and its arguments on the meta device"
            ) from error

    def _compile(self, call: Call, snapshot: Snapshot) -> Executable:
        log.info("Tracing the model")
        with paused_collector(), mlir_context():
            model = self._capture(call, snapshot)
            module, weights = model.module.operation, None if model.meta else model.weights
            key = hashlib.sha256(bytecode_of(module)).digest(), call.precision
            if known := self._planned.get(key):
                self._planned[key] = known = known.bound_to(model.signature, weights)
                return known
            stages = self._plan(module, precision=call.precision)
        self._compilations += 1
        if self._compilations == MANY_COMPILATIONS and not self._keeps_shapes:
            advice = "if its sizes vary, give ktir.compile dynamic_shapes, to pad them to buckets"
            warn(f"a program has compiled {MANY_COMPILATIONS} times; {advice}", RecompileWarning)
        self._planned[key] = executable = Executable(stages, model.signature, weights)
        return executable

    def _select(self, call: Call) -> Executable:
        snapshot = self._look(call)
        key = call.key, call.circumstances, tuple(map(order_of, call.specs))
        executable: Executable | None = self._executables.get((key, None))
        executable = executable or self._executables.get((key, call.strides))
        if executable is None or not _binding(executable).fits(snapshot):
            if self._keeps_shapes and self._latest:
                _require_same_shapes(self._latest[1], call, snapshot)
                log.info("Compiling again, since the model has changed")
            executable = self._compile(call, snapshot)
            strides = _signature(executable).strides
            self._executables[key, None if strides is None else call.strides] = executable
        _binding(executable).snapshot = snapshot
        self._latest = call, executable
        return executable

    def _look(self, call: Call) -> Snapshot:
        with TRACING, paused_collector():
            if self._snapshot and self._snapshot.is_current(call.roots):
                return self._snapshot
            self._snapshot, snapshot = None, Snapshot(call.roots)
        self._executables = self._states[snapshot.key] = self._states.pop(snapshot.key, {})
        if len(self._states) > KEPT_STATES:
            del self._states[next(iter(self._states))]
        self._snapshot = snapshot  # last, so that an interrupt leaves no state half entered
        return snapshot


def _signature(executable: Executable) -> Signature:
    assert isinstance(executable.signature, Signature)
    return executable.signature


def _binding(executable: Executable) -> Binding:
    binding = _signature(executable).binding
    assert binding is not None
    return binding


def _require_same_shapes(executable: Executable, call: Call, snapshot: Snapshot) -> None:
    signature = _signature(executable)
    signature.match(call.tree, call.specs)
    if any(effect.is_on_model for effect in signature.effects):
        return  # the model may have reshaped its state by itself
    shapes = snapshot.shapes()
    for argument in executable.arguments:
        shape = argument.info.shape
        if argument.kind == "weight" and shapes.get(argument.name, shape) != shape:
            was = f"a tensor of shape {list(shape)}"
            raise Error(f"the model's {argument.name} is no longer {was}; compile the model again")
