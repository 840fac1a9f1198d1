"""Tracing a call with our own tape, which serves every model whose sizes and branches are fixed."""

from collections.abc import Sequence
from itertools import count

import torch
from torch import Tensor, fx, nn

from ktir.errors import Error
from ktir.frontend.capture.aliasing import make_writes_sound
from ktir.frontend.capture.casts import Casts
from ktir.frontend.capture.lines import Lines
from ktir.frontend.capture.recording import recording_on
from ktir.frontend.capture.running import Run, Subject, Trace, global_state_kept
from ktir.frontend.capture.stand_ins import StandIns
from ktir.frontend.capture.tape import NeedsExport, Tape
from ktir.frontend.fx_passes.functional import remove_writes
from ktir.frontend.tensors import cast_dtype
from ktir.frontend.torch_private import below_autograd, compiling_state


def taped(subject: Subject, examples: Sequence[Tensor], casts: Casts | None) -> Trace:
    """Raises `NeedsExport` if the model fails on the tape, for whatever reason."""
    snapshot, owner = subject.snapshot, subject.owner
    own = {} if owner is None else dict([*owner.named_parameters(), *owner.named_buffers()])
    names = {id(tensor): name for name, tensor in own.items()}

    def is_state(tensor: Tensor) -> bool:
        return snapshot.number_of(tensor) is not None

    def dtype_of(tensor: Tensor) -> torch.dtype:
        """Gives the dtype in which a tensor is traced.

        As with `module.to(dtype)`, what a module keeps in plain attributes is not cast. A scalar
        does not change the dtype of what it meets, so it keeps its precision too.
        """
        is_cast = id(tensor) in names or (owner is None and tensor.ndim and is_state(tensor))
        return cast_dtype(tensor, subject.dtype if is_cast else None)

    try:
        with (
            snapshot.restoring(),
            global_state_kept(),
            torch.set_grad_enabled(subject.call.has_gradients),
        ):
            tape = Tape(Lines(_module_paths(subject)), dtype_of, is_state)
            inputs, run = [*map(tape.placeholder, examples)], Run(subject, casts)
            stand_ins = StandIns(tape, subject.device, run.watchers)
            # Dynamo would give up for good on any function that it met under a mode of ours.
            eager = torch.compiler.set_stance("force_eager")
            with eager, compiling_state(), below_autograd(), recording_on(tape):
                outputs = run(examples, stand_ins, first=True)
    except Exception as error:
        if isinstance(error, Error) and not tape.failure:
            raise
        raise NeedsExport(repr([*tape.failure, error][0])) from error
    if tape.failure:
        raise NeedsExport(repr(tape.failure[0]))
    tape.require_all_seen()

    graph = tape.graph
    graph.output(tuple(tape.nodes[id(each)] for each in outputs))
    state = _named(subject, tape, names)
    for node in reversed([*state, *inputs]):
        if node is not (first := next(iter(graph.nodes))):
            first.prepend(node)
    make_writes_sound(graph)
    if (latest := remove_writes(graph)) is None:
        raise NeedsExport("it writes in a way that only PyTorch can turn into values")
    graph.output_node().args = ((*latest.values(), *graph.output_node().args[0]),)  # type: ignore[misc]
    return Trace(graph, list(latest), inputs, state, stand_ins, **run.findings)


def _module_paths(subject: Subject) -> dict[int, str]:
    """A function's modules are named by the way from it to them, as in `model.layers.0`."""
    if subject.owner is not None:
        return {id(module): path for path, module in subject.owner.named_modules()}
    found = enumerate(subject.snapshot.objects)
    return {id(x): subject.snapshot.name(n) for n, x in found if issubclass(type(x), nn.Module)}


def _named(subject: Subject, tape: Tape, own: dict[int, str]) -> dict[fx.Node, tuple[str, Tensor]]:
    """Parameters come first, then buffers, and then the other tensors in the order of their use."""
    order, serial, taken = {key: n for n, key in enumerate(own)}, count(), set(own.values())
    originals = {node: tape.originals[id(twin)] for node, twin in tape.held.items()}
    state = {}
    for node in sorted(originals, key=lambda node: order.get(id(originals[node]), len(order))):
        if (name := own.get(id(originals[node]))) is None:
            number = subject.snapshot.number_of(originals[node])
            name = "" if number is None or subject.owner is None else subject.snapshot.name(number)
            while not name or name in taken:
                name = f"lifted_tensor_{next(serial)}"
            taken.add(name)
        state[node] = name, tape.held[node]
    return state
