"""A variant: one static plan, with the signature and the weights by which it serves a call."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Protocol, TypeGuard

import numpy as np
from torch_mlir import ir

from ktir.dialect.bindings import attribute_of, body, children, users
from ktir.dialect.context import mlir_context
from ktir.dialect.interface import Argument, host_functions, model_arguments_of
from ktir.dialect.module import main_of, options_of
from ktir.errors import Error
from ktir.machine.formats import Array
from ktir.report import Report, build_report
from ktir.runtime.cards import Cards, Team
from ktir.runtime.compilation import Stages, log
from ktir.sim.links import LockStep
from ktir.sim.simulator import Simulator
from ktir.support.changes import Changes
from ktir.support.collector import paused_collector
from ktir.support.host import ArrayTensor, HostCall, HostTensor, one_look, refuse_shared_writes

if TYPE_CHECKING:
    from ktir.frontend.calling.calls import Call
    from ktir.frontend.tensors import TensorLike

Args = tuple[object, ...]
Kwargs = dict[str, object]
Weights = Mapping[str, HostTensor]


class Signature(Protocol):
    """How a Python call maps to the tensors of `main`, and back."""

    def flatten(self, args: Args, kwargs: Kwargs) -> list[HostTensor]: ...

    def accept(self, arrays: Sequence[Array]) -> None:
        """Raise if these results show that the call is not one that the program can serve."""

    def unflatten(
        self,
        arrays: Sequence[Array],
        like_torch: bool,
        call: tuple[Args, Kwargs] | None = None,
        changes: Changes | None = None,
        weights: Weights | None = None,
    ) -> object: ...

    def to_json(self) -> object: ...


@dataclass(frozen=True)
class MainSignature:
    """For a program that came as MLIR: every argument of `main`, by position or by name."""

    arguments: list[Argument]

    def flatten(self, args: Args, kwargs: Kwargs) -> list[HostTensor]:
        names = [argument.name for argument in self.arguments]
        if len(args) > len(names) or sorted(kwargs) != sorted(names[len(args) :]):
            raise Error(
                f"the program takes {len(names)} tensors ({', '.join(names)}), but got "
                f"{len(args)} by position and {', '.join(kwargs) or 'none'} by name"
            )
        values = [*args, *(kwargs[name] for name in names[len(args) :])]
        return [_checked(*pair) for pair in zip(self.arguments, values, strict=True)]

    def accept(self, arrays: Sequence[Array]) -> None:
        pass

    def unflatten(
        self,
        arrays: Sequence[Array],
        like_torch: bool,
        call: tuple[Args, Kwargs] | None = None,
        changes: Changes | None = None,
        weights: Weights | None = None,
    ) -> object:
        results: Sequence[object] = arrays
        if like_torch:
            from ktir.frontend.calling.backward import refusing_backward
            from ktir.frontend.tensors import to_torch

            given = dict(enumerate([*call[0], *call[1].values()])) if call else {}
            results = refusing_backward([*map(to_torch, arrays)], given, (), None)
        return results[0] if len(results) == 1 else tuple(results)

    def to_json(self) -> None:
        return None


@dataclass(eq=False)
class Variant:
    """A plan with its signature. It is not thread-safe: its `Program` holds the lock."""

    stages: Stages
    signature: Signature
    weights: Weights
    """The arguments that the program supplies itself."""
    is_meta: bool = False
    """Whether the model is on the `meta` device, so that its weights have no values."""
    call: "Call | None" = None
    """The latest call that a model's entry point chose this variant for."""
    keeps_state: bool = False
    """Whether its program leaves the model's state on the card, so that no call copies it back."""
    _built: list[Simulator | Team] = field(default_factory=list)
    """The simulator, once there is one. Copies share the list."""

    def __call__(
        self,
        args: Args,
        kwargs: Kwargs,
        cards: Cards,
        check: bool = False,
        changes: Changes | None = None,
    ) -> object:
        """Given `changes`, this leaves there what the call does to tensors and Python objects."""
        own, call = Changes(), (args, kwargs)
        results = self.run(self.signature.flatten(args, kwargs), cards, check, changes or own)
        result = self.signature.unflatten(
            results, _holds_torch(call), call, changes or own, self.weights
        )
        own.apply()
        return result

    @paused_collector()
    @one_look()
    def run(
        self,
        inputs: Sequence[HostTensor],
        cards: Cards,
        check: bool = False,
        changes: Changes | None = None,
    ) -> list[Array]:
        arguments, simulator = self.bind(inputs), self.simulator
        if simulator.written:
            refuse_shared_writes([x.name for x in self.arguments], arguments, simulator.written)
        if check:
            cards.read_back(self.weights.values())
        log.info("Running under the checker" if check else "Running")
        accept = self.signature.accept
        if isinstance(simulator, Team):
            return simulator.run(arguments, check, None, accept, cards, changes)
        card = cards.connect(LockStep(1))[0]
        return simulator.run(arguments, check, None, accept, card, changes, cards.writes)

    def report(self) -> Report:
        with mlir_context():
            ir_of = partial(self.stages.text, pretty=True)
            return build_report(
                self.stages["scratchpad"], self.stages.names, ir_of, self.keeps_state
            )

    @cached_property
    def launches(self) -> bool:
        """Whether any of it runs on the device."""
        with mlir_context():
            return any(op.name == "ktir.launch" for op in children(main_of(self.stages["loops"])))

    def reads(self, name: str, by: str | None = None) -> bool:
        """Whether an argument's values are used, and not just replaced; or used `by` some op."""
        position = [argument.name for argument in self.arguments].index(name)
        with mlir_context():
            module = self.stages["torch" if by else self.stages.planned]
            readers = users(body(main_of(module)).arguments[position])
            if by:
                return any(attribute_of(user, "name", user.name).endswith(by) for user in readers)
            return any(user.name != "ktir.write_back" for user in readers)

    def bind(self, inputs: Sequence[HostTensor]) -> list[HostTensor]:
        """All the arguments of `main`."""
        if self.is_meta:
            raise Error(
                "the model is on the meta device, so it has no values to run with; "
                "it can still be reported and exported"
            )
        weights, given = self.weights, iter(inputs)
        return [weights[a.name] if self._supplies(a) else next(given) for a in self.arguments]

    def rehearsal(self, inputs: Sequence[HostTensor]) -> list[HostTensor]:
        """All the arguments of `main`, with copies in place of those that a run would change."""
        arguments = self.bind(inputs)
        for n in self.simulator.written:
            arguments[n] = ArrayTensor(arguments[n].array().copy())
        return arguments

    @cached_property
    def arguments(self) -> list[Argument]:
        with mlir_context():
            return model_arguments_of(self.stages[self.stages.planned])

    @property
    def inputs(self) -> list[Argument]:
        """The arguments that the caller supplies."""
        return [argument for argument in self.arguments if not self._supplies(argument)]

    @cached_property
    def host_call(self) -> HostCall:
        with mlir_context():
            module = self.stages["loops"]
            if not host_functions(module):
                return _no_host_call  # which spares a program without them the import of torch
            from ktir.frontend.evaluator import Evaluator

            return Evaluator(module)

    @property
    def simulator(self) -> Simulator | Team:
        if not self._built:
            with mlir_context():
                self._built.append(self.simulator_of(self.stages["loops"]))
        return self._built[0]

    def simulator_of(self, module: ir.Operation) -> Simulator | Team:
        """Builds a simulator for this plan's `loops` stage, or for an edited copy of it."""
        return (Team if options_of(module).cards > 1 else Simulator)(module, self.host_call)

    def _supplies(self, argument: Argument) -> bool:
        return argument.kind != "input" and (self.is_meta or argument.name in self.weights)


def _no_host_call(name: str, arguments: Sequence[Array]) -> Sequence[Array]:
    raise Error(f"@{name} is called as a host function, but has no ktir.kind")


def _checked(argument: Argument, value: object) -> HostTensor:
    tensor: HostTensor
    if isinstance(value, np.ndarray | np.generic):
        tensor = ArrayTensor(np.asarray(value))
    elif _is_torch(value):
        from ktir.frontend.tensors import as_host_tensor

        tensor = as_host_tensor(value)
    else:
        raise Error(f"{argument.name} must be a tensor or an array, not {type(value).__name__}")
    array, (shape, dtype) = tensor.array(), argument.info
    if (array.shape, array.dtype) != (shape, dtype):
        found = f"{array.dtype}{list(array.shape)}"
        raise Error(f"{argument.name} must be {dtype}{list(shape)}, but is {found}")
    return tensor


def _is_torch(value: object) -> "TypeGuard[TensorLike]":
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _holds_torch(tree: object) -> bool:
    """Results are torch tensors unless the call has NumPy arrays and no tensors."""
    if (torch := sys.modules.get("torch")) is None:
        return False
    parts, seen, has_arrays = [tree], set(), False
    for part in parts:  # which grows meanwhile
        if id(part) in seen:  # a container may hold itself
            continue
        seen.add(id(part))
        if isinstance(part, tuple | list):
            parts += part
        elif isinstance(part, torch.Tensor):
            return True
        elif isinstance(part, Mapping):
            parts += part.values()
        else:
            has_arrays |= isinstance(part, np.ndarray | np.generic)
    return not has_arrays
