"""From a PyTorch model to the `torch` stage, with its weights kept out of the IR."""

import logging
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from io import IOBase
from types import FunctionType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import fx, nn

from ktir.errors import Error, UnsupportedError
from ktir.frontend.calling import trees
from ktir.frontend.calling.backward import Dependence, KeepsStateOnCard, differentiable_in
from ktir.frontend.calling.calls import Call, Spec
from ktir.frontend.calling.places import Place, dense_strides, order_of
from ktir.frontend.calling.signature import Input, Signature
from ktir.frontend.capture.casts import Casts, Site
from ktir.frontend.capture.exporting import exported, refusal, twin_of
from ktir.frontend.capture.finishing import import_function, tidy
from ktir.frontend.capture.running import Subject, Trace, outputs_of
from ktir.frontend.capture.tape import NeedsExport
from ktir.frontend.capture.taping import taped
from ktir.frontend.libraries import traceable_libraries
from ktir.frontend.python_state import host_rng
from ktir.frontend.python_state.effects import Binding
from ktir.frontend.python_state.mutable_slots import is_library
from ktir.frontend.python_state.snapshot import TRACING, Snapshot
from ktir.frontend.quantised import quantised_layers
from ktir.frontend.quantised.torchao import is_quantised
from ktir.frontend.tensors import NUMPY_DTYPES, ModelTensor, cast_dtype, to_numpy
from ktir.frontend.torch_private import FakeTensorMode, functorch, pytree
from ktir.support.host import HostTensor, refuse_shared_writes
from ktir.target import Target

__all__ = ["Imported", "Signature", "capture", "import_model"]

log = logging.getLogger("ktir")

T = TypeVar("T")


@dataclass(frozen=True)
class Imported:
    module: Any
    """The MLIR module at the `torch` stage, or None if sizes vary."""
    weights: dict[str, HostTensor]
    """The weight and buffer arguments by `ktir.name`, in the model's own memory."""
    meta: bool
    """Whether the weights are on the `meta` device, and so have no values."""
    signature: Signature
    traced: Trace
    held: dict[fx.Node, torch.Tensor]
    """The model's own tensor for each placeholder that is not an input."""


class _Attempt(NamedTuple):
    traced: Trace
    examples: list[torch.Tensor]
    strides: tuple[tuple[int, ...], ...] | None
    """The strides of the examples, if the trace holds for no others."""
    casts: Casts | None


def import_model(
    model: object,
    args: Sequence[object] | None = None,
    kwargs: dict[str, object] | None = None,
    dtype: torch.dtype | None = None,
) -> Imported:
    """Import a module or a function. Call it inside `mlir_context()`."""
    call = Call(model, args or (), kwargs or {})
    return capture(model, call, Snapshot(call.roots), dtype, Target())


def capture(
    model: object,
    call: Call,
    snapshot: Snapshot,
    dtype: torch.dtype | None,
    target: Target,
    varying: Sequence[tuple[int, int]] = (),
) -> Imported:
    """Traces one call to the `torch` stage, and then puts the model back as the snapshot has it."""
    if dtype not in (None, torch.float16, torch.bfloat16, torch.float32):
        raise Error(f"dtype must be torch.float16, torch.bfloat16 or torch.float32, not {dtype!r}")
    if not callable(model) or isinstance(model, torch.jit.ScriptModule):
        raise Error(f"cannot compile a {type(model).__name__}: expected a module or a function")
    args, _ = call.split(trees.unflatten(call.tree, [torch.empty(0)] * len(call.specs)))
    owner, hints = _owner(model), _spotting_keywords(call.parameters, args)
    with TRACING, hints, traceable_libraries(target), quantised_layers(owner):
        _refuse_iterators(snapshot)
        own = [] if owner is None else [*owner.parameters(), *owner.buffers()]
        if any(map(nn.parameter.is_lazy, own)):
            raise Error("the model has lazy parameters; run it once to give them their shapes")
        device = torch.device("meta" if any(each.is_meta for each in own or call.specs) else "cpu")
        dice_before, needs_export = host_rng.state(), bool(varying) or any(map(is_quantised, own))

        def trace(subject: Subject, examples: list[torch.Tensor], casts: Casts | None) -> Trace:
            nonlocal needs_export
            if not needs_export:
                try:
                    host_rng.restore(dice_before)  # so that every attempt draws what one call would
                    return taped(subject, examples, casts)
                except NeedsExport as reason:
                    log.info("Tracing with torch.export, since our own tracer met %s", reason)
                    needs_export = True
            host_rng.restore(dice_before)
            return exported(subject, examples, casts and casts.forget(), varying)

        def attempt(
            dtype: torch.dtype | None, casts: Casts | None, exact: bool = False
        ) -> _Attempt:
            examples = [_example(spec, dtype, exact) for spec in call.specs]
            pairs = zip(examples, call.are_parameters, strict=True)
            examples = [nn.Parameter(x, False) if wraps else x for x, wraps in pairs]
            for example, requires_grad in zip(examples, call.requires_grad, strict=True):
                example.requires_grad_(requires_grad)
            subject = Subject(model, owner, call.apart(), snapshot, dtype, device)
            traced = trace(subject, examples, casts)
            if call.firsts != subject.call.firsts and not varying:
                joined = trace(subject._replace(call=call), examples, casts and casts.forget())
                traced = traced if _are_alike(traced, joined, call.firsts) else joined
            if (
                traced.strides_matter
                and not (exact or varying)
                and call.strides != _strides(examples)
            ):
                return attempt(dtype, casts and casts.forget(), exact=True)
            strides = _strides(examples) if exact or traced.strides_matter else None
            return _Attempt(traced, examples, strides, casts)

        floats = [x.dtype for x in own] + [x.dtype for x in call.specs]
        floats = [each for each in floats if each.is_floating_point]
        (traced, examples, strides, _), uncast = (
            _in_dtype(attempt, dtype, {*floats}) if dtype else (attempt(None, None), None)
        )
    closed_over = traced.originals
    if any(functorch.is_functorch_wrapped_tensor(x) for _, x in traced.state.values()):
        raise UnsupportedError("the model takes a gradient by torch.func; use compile_training")
    dependence = _dependence(traced, call, snapshot)
    if needs_export or isinstance(model, KeepsStateOnCard):
        dependence.state_writes.clear()  # export cannot tell a write that is under `no_grad`
    tidy(traced)
    module = None
    if not varying:
        inputs = dict(zip(traced.inputs, call.names, strict=True))
        names = {node: name for node, (name, _) in traced.state.items()}
        module = import_function(traced.graph, inputs, names, traced.written)
        for node in names.keys() - set(traced.graph.find_nodes(op="placeholder")):
            del traced.state[node]

    held = {node: closed_over.original(tensor) for node, (_, tensor) in traced.state.items()}
    changing = [held[node] for node in traced.written if node in held]
    baked = _baked(snapshot, closed_over.read, changing)
    binding = Binding(snapshot, baked, traced.draws, traced.neighbours, dependence)
    weights = {
        name: _weight(held[node], tensor.dtype, binding, traced.replaced)
        for node, (name, tensor) in traced.state.items()
    }
    is_meta = any(tensor.is_meta for tensor in held.values())
    written = [n for n, node in enumerate(traced.state) if node in traced.written]
    refuse_shared_writes(list(weights), list(weights.values()), () if is_meta else written)

    # Results keep the dtype that they would have had without `dtype`.
    floats += [x.dtype for x in held.values() if x.is_floating_point()]
    restored, returned = {dtype: next(iter(floats), dtype)}, _returned(traced)
    if varying and not all(isinstance(node.meta["val"], torch.Tensor) for node in returned):
        raise UnsupportedError("the model returns a size")
    results = [node.meta["val"].dtype for node in returned]
    wanted = [restored.get(result) or result for result in results]
    if uncast and len(_returned(uncast)) == len(results):
        wanted = [node.meta["val"].dtype for node in _returned(uncast)]
    signature = Signature(
        call.parameters,
        call.tree,
        tuple(
            Input(name, spec.shape, _name(spec.dtype), _name(example.dtype))
            for name, spec, example in zip(call.names, call.specs, examples, strict=True)
        ),
        traced.results,
        tuple(map(_name, wanted)),
        tuple(traced.guards),
        tuple(traced.effects),
        strides,
        traced.returned,
        _places(traced, held, snapshot, results if dtype else None),
        traced.joined,
        binding=binding,
    )
    return Imported(module, weights, is_meta, signature, traced, held)


def _returned(traced: Trace) -> Sequence[fx.Node]:
    nodes: Sequence[fx.Node] = outputs_of(traced.graph)
    return nodes[len(traced.written) : -1 if traced.guards else None]


def _in_dtype(
    attempt: Callable[[torch.dtype | None, Casts], _Attempt],
    dtype: torch.dtype,
    floats: set[torch.dtype],
) -> tuple[_Attempt, Trace | None]:
    """A trace in `dtype` whose writes and views reach what they reach in the model's own dtypes,
    which are `floats`. The trace in those comes with it, if they could tell something."""
    ours = attempt(dtype, Casts({}))
    assert ours.casts is not None
    mixes = len(floats) > 1 or (ours.casts.made and floats != {dtype})
    if not mixes and not ours.casts.doubts() and not any(_reach(ours.traced)):
        return ours, None
    drawn = host_rng.state()
    try:
        theirs = attempt(None, Casts({}))
    except Error:  # it runs only in `dtype`, so there is nothing else to agree with
        host_rng.restore(drawn)
        return ours, None
    assert theirs.casts is not None
    copies, forced = {cast.site: cast.copies for cast in theirs.casts.made}, dict[Site, bool]()
    while ours.casts and (more := ours.casts.corrections(copies)).keys() - forced.keys():
        forced |= more
        ours = attempt(dtype, Casts(forced))
    if _reach(ours.traced) != _reach(theirs.traced):
        raise UnsupportedError(
            f"in {dtype} the model would write to, or return views of, other tensors than in its "
            "own dtypes; convert the model and the arguments yourself, and leave out dtype"
        )
    return ours, theirs.traced


def _are_alike(apart: Trace, joined: Trace, firsts: Sequence[int]) -> bool:
    """Whether a model does the same when one tensor is passed twice, as `f(x, x)`, as when not.

    Then the trace of distinct tensors serves both. `query if query is key else ...` does not.
    """

    def ops(traced: Trace) -> list[Hashable]:
        numbers = {node: n for n, node in enumerate(traced.graph.nodes)}
        numbers |= {
            node: numbers[traced.inputs[n]] for node, n in zip(traced.inputs, firsts, strict=True)
        }
        return [
            (node.op, node.target, repr(fx.map_arg((node.args, node.kwargs), numbers.get)))
            for node in numbers
            if node.op != "placeholder"
        ]

    trees_of = [
        [trees.hashable(x.results), *(trees.hashable(e.content) for e in x.effects)]
        for x in (apart, joined)
    ]
    names = [[name for name, _ in each.state.values()] for each in (apart, joined)]
    return trees_of[0] == trees_of[1] and names[0] == names[1] and ops(apart) == ops(joined)


def _reach(traced: Trace) -> tuple[Hashable, Hashable]:
    """The tensors that a trace writes, and the inputs that it gives views of."""
    names: dict[fx.Node, object] = {node: n for n, node in enumerate(traced.inputs)}
    names |= {node: name for node, (name, _) in traced.state.items()}
    written = frozenset(map(names.get, traced.written))
    return written, frozenset(x.number for x in traced.places if x.kind == "argument")


def _dependence(traced: Trace, call: Call, snapshot: Snapshot) -> Dependence:
    parts = enumerate(
        trees.nodes(trees.unflatten(call.tree, [torch.empty(0)] * len(call.specs)), call.tree)
    )
    arguments = dict(
        zip(traced.inputs, (n for n, (_, _, part) in parts if part.kind == "tensor"), strict=True)
    )
    sources = {node: ("argument", number) for node, number in arguments.items()}
    for node, (_, tensor) in traced.state.items():
        if (number := snapshot.number_of(traced.originals.original(tensor))) is not None:
            sources[node] = "state", number
    reached, count = differentiable_in(traced.graph, list(sources)), len(traced.written)
    writes: dict[str, dict[int, int]] = {"argument": {}, "state": {}}
    for node, bits in zip(traced.written, reached, strict=False):
        if node in sources:
            writes[sources[node][0]][sources[node][1]] = bits
    outputs = reached[count : -1 if traced.guards else None]
    return Dependence([*sources.values()], outputs, writes["argument"], writes["state"])


def _places(
    traced: Trace,
    held: Mapping[fx.Node, torch.Tensor],
    snapshot: Snapshot,
    cast: Sequence[torch.dtype] | None,
) -> tuple[Place, ...]:
    """The places of the results. Under the option `dtype`, `cast` has their traced dtypes."""
    places = list(traced.places)
    dtypes = dict(enumerate(cast or ()))
    for n, place in enumerate(places):
        # Only some tensors are cast back, so the bits of one no longer are those of another.
        is_mixed = place.kind == "new" and dtypes.get(n) not in (None, dtypes.get(place.number))
        if is_mixed or (cast and place.reinterprets):
            places[n] = Place("new", n, 0, place.strides)
        elif place.kind == "state" and (base := snapshot.objects[place.number]).is_contiguous():
            # A saved program has its weights contiguous, and in the dtype that they were traced in.
            found = (traced.state[node] for node, tensor in held.items() if tensor is base)
            names = (name for name, tensor in found if tensor.dtype == base.dtype)
            places[n] = place._replace(weight=next(names, None))
    return tuple(places)


@contextmanager
def without_computing(model: nn.Module, arguments: T) -> Iterator[T]:
    """Gives the arguments without their values, to call the model on. It is left as it was."""
    with TRACING, torch.no_grad(), traceable_libraries(Target()), quantised_layers(model):
        snapshot, device = Snapshot([model]), next(model.parameters()).device
        try:
            with snapshot.restoring(), FakeTensorMode(allow_non_fake_inputs=True) as mode:
                own = (*model.parameters(), *model.buffers())
                plain = (twin_of(each, None) if is_quantised(each) else each for each in own)
                snapshot.restore(
                    {id(a): mode.from_tensor(b) for a, b in zip(own, plain, strict=True)}
                )
                yield pytree.tree_map_only(
                    torch.Tensor, lambda x: x.new_empty(x.shape, device=device), arguments
                )
        except Error:
            raise
        except Exception as error:
            raise Error(refusal(error)) from error


@contextmanager
def _spotting_keywords(parameters: Sequence[str], args: Sequence[object]) -> Iterator[None]:
    """If tracing fails on what looks like a tokenizer's output, say where that belongs."""
    try:
        yield
    except Error as error:
        if len(args) != 1 or not isinstance(args[0], Mapping) or not {*args[0]} & {*parameters}:
            raise
        raise Error(
            f"the model got one {type(args[0]).__name__}, which holds its keyword arguments "
            f"({', '.join(map(str, args[0]))}); pass that as kwargs, not args: "
            "ktir.compile(model, kwargs=inputs), and then program(**inputs)"
        ) from error


def _name(dtype: torch.dtype) -> str:
    return NUMPY_DTYPES[dtype].name


def _owner(model: object) -> nn.Module | None:
    owner = model if isinstance(model, nn.Module) else getattr(model, "__self__", None)
    return owner if isinstance(owner, nn.Module) else None


def _example(spec: Spec, dtype: torch.dtype | None, exact: bool) -> torch.Tensor:
    """A fresh tensor, with the caller's strides if `exact`, and otherwise without their gaps."""
    cast = cast_dtype(torch.empty(0, dtype=spec.dtype), dtype)
    strides = dense_strides(spec.shape, order_of(spec))
    if exact:
        steps = zip(spec.shape, spec.strides, strides, strict=True)
        strides = tuple(own if size > 1 else dense for size, own, dense in steps)
    return torch.empty_strided(spec.shape, strides, dtype=cast, device="meta")


def _strides(tensors: Sequence[torch.Tensor]) -> tuple[tuple[int, ...], ...]:
    return tuple(Spec.of(tensor).strides for tensor in tensors)


def _refuse_iterators(snapshot: Snapshot) -> None:
    """An iterator can be neither watched nor wound back."""
    functions = (each for each in snapshot.objects if isinstance(each, FunctionType))
    if any("next" in f.__code__.co_names and not is_library(f.__module__) for f in functions):
        for number, value in enumerate(snapshot.objects):
            if issubclass(type(value), Iterator) and not isinstance(value, IOBase):
                name = snapshot.name(number)
                raise UnsupportedError(f"the model may advance the iterator {name}; use a list")


def _baked(
    snapshot: Snapshot, read: Iterable[torch.Tensor], written: Iterable[torch.Tensor]
) -> dict[int, bytes]:
    numbers = {n for n in map(snapshot.number_of, read) if n is not None}
    for number in numbers.intersection(map(snapshot.number_of, written)):
        raise UnsupportedError(
            f"the model changes {snapshot.name(number)}, and also reads its value into Python; "
            "keep the value in a tensor"
        )
    return {number: to_numpy(snapshot.objects[number]).tobytes() for number in numbers}


def _weight(
    tensor: torch.Tensor, dtype: torch.dtype, binding: Binding, replaced: Sequence[int]
) -> HostTensor:
    number = binding.snapshot.number_of(tensor)
    if number is None:  # the trace made it, or a library keeps it
        return ModelTensor(lambda: tensor, dtype)
    replace = partial(binding.replace, number) if number in replaced else None
    return ModelTensor(partial(binding.get, number), dtype, replace)
