"""Whether a program can do without its effects on the model, as a saved one has to.

Many models set something up on their first call, or keep a result only for others to look at.
"""

from collections.abc import Hashable
from contextlib import ExitStack

import torch
from torch import fx

from ktir.errors import Error
from ktir.frontend.calling import trees
from ktir.frontend.calling.calls import Call, Spec
from ktir.frontend.capture.model import Imported, capture
from ktir.frontend.capture.running import outputs_of
from ktir.frontend.python_state import effects
from ktir.frontend.python_state.snapshot import TRACING, Snapshot
from ktir.frontend.tensors import to_numpy
from ktir.target import Target


def require_settled(model: object, call: Call, dtype: torch.dtype | None) -> None:
    """Raise unless a second call would compute as the first does, and leave the same state."""
    with TRACING, ExitStack() as undoing:
        snapshots, imports = [Snapshot(call.roots)], list[Imported]()
        for _ in range(2):
            undoing.enter_context(snapshots[-1].restoring())
            imports.append(capture(model, call, snapshots[-1], dtype, Target()))
            _pretend_to_run(imports[-1], call)
            snapshots.append(Snapshot(call.roots))
    first, second = imports
    known: dict[Hashable, int] = {}
    if snapshots[1].key != snapshots[2].key or _essence(first, known) != _essence(second, known):
        names = [effect.name for effect in first.signature.effects if effect.is_on_model]
        raise Error(
            f"the model changes {', '.join(names[:3])} as it runs, which a saved program cannot "
            "do; keep state in buffers, or if this is set up only once, run the model first"
        )


def _pretend_to_run(imported: Imported, call: Call) -> None:
    """Carries out a trace's effects on the model, with zeros for the tensors that it computes."""

    def blank(like: Spec | torch.Tensor) -> torch.Tensor:
        return torch.zeros(like.shape, dtype=like.dtype)

    signature, traced = imported.signature, imported.traced
    outputs = [blank(node.meta["val"]) for node in outputs_of(traced.graph)[len(traced.written) :]]
    given = trees.nodes(trees.unflatten(call.tree, [*map(blank, call.specs)]), call.tree)
    effects.apply(signature.effects, [value for _, value, _ in given], signature.binding, outputs)


def _essence(imported: Imported, known: dict[Hashable, int]) -> tuple[object, ...]:
    """Sums up what a caller can see of a program, so that two traces can be compared.

    `known` numbers each distinct computation, so equal computations get one number in both traces.
    """
    signature, traced, numbers = imported.signature, imported.traced, dict[fx.Node, int]()
    assert signature.binding is not None
    snapshot = signature.binding.snapshot
    for node in traced.graph.nodes:
        key: Hashable = node.target, str(fx.map_arg((node.args, node.kwargs), numbers.get))
        if (tensor := imported.held.get(node)) is not None:
            number = snapshot.number_of(tensor)
            key = _values(tensor) if number is None else id(snapshot.objects[number])
        numbers[node] = known.setdefault(key, len(known))
    values = outputs_of(traced.graph)
    successors, outputs = (
        dict(zip(traced.written, values, strict=False)),
        values[len(traced.written) :],
    )
    visible = [e.content for e in signature.effects if not e.is_on_model]
    leaves = [leaf for tree in (signature.results, *visible) for _, leaf in tree.paths()]
    seen = outputs[: sum(leaf.kind == "tensor" for leaf in leaves)]
    seen = [*seen, *(outputs[leaf.value] for leaf in leaves if leaf.kind == "output")]
    seen += [successors[node] for node in traced.inputs if node in successors]
    # A write to the model matters if what is seen depends on it.
    needed, pending = set[fx.Node](), [*seen, *(outputs[-1:] if traced.guards else ())]
    while pending:
        if (node := pending.pop()) not in needed:
            needed.add(node)
            pending += [*node.all_input_nodes, successors.get(node, node)]
    constants = [repr(leaf.value) for leaf in leaves if leaf.kind == "constant"]
    return [numbers[node] for node in seen], {numbers[node] for node in needed}, constants


def _values(tensor: torch.Tensor) -> Hashable:
    return tensor.shape, tensor.dtype, tensor.is_meta or to_numpy(tensor).tobytes()
