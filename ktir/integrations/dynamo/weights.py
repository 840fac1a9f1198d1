"""A model's parameters as the weights of programs, which must not keep the model alive.

Dynamo keeps a compiled graph for as long as the code that it came from, and passes it the
parameters at each call. So a program holds an alias of each parameter, and watches a `Lease` that
only the parameter holds. All graphs get the same alias, by which the card knows its copy.
"""

import keyword
import re
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor, fx, nn
from torch.utils.weak import WeakIdKeyDictionary

from ktir.frontend.torch_private import TracingContext, source_names

T = TypeVar("T")

_RESERVED = {*dir(nn.Module()), *keyword.kwlist}


class Lease:
    """Lives while one of the user's tensors has certain elements of memory."""

    alias: nn.Parameter | None = None


_LEASES = WeakValueDictionary[Hashable, Lease]()
_HOLDERS = WeakIdKeyDictionary()


def _place(tensor: Tensor) -> Hashable:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def holding_leases(run: Callable[..., T], positions: Sequence[int], *args: Tensor) -> T:
    """Gives each weight its lease. On the torch device, `run` sees only a passing twin of it."""
    for tensor in (args[n] for n in positions):
        _HOLDERS[tensor] = _LEASES.get(place := _place(tensor)) or _LEASES.setdefault(
            place, Lease()
        )
    return run(*args)


def leased(tensor: Tensor) -> tuple[Lease, nn.Parameter]:
    """Gives the lease on a tensor's memory, and the alias that programs hold."""
    lease = _LEASES.get(place := _place(tensor)) or Lease()
    if lease.alias is None or _place(lease.alias) != place:  # as after `share_memory_`
        lease.alias = nn.Parameter(tensor.detach(), requires_grad=False)
    return lease, lease.alias


def weights_of(module: fx.GraphModule, captured: fx.Graph) -> dict[int, str]:
    """Finds the inputs of a forward graph that the model owns and the graph only reads.

    Each comes with its path in the model, which is taken from the graph that Dynamo `captured`.
    """
    facts, sources = TracingContext.get().fw_metadata, source_names(captured)
    assert facts is not None
    inputs, found = module.graph.find_nodes(op="placeholder"), dict[int, str]()
    taken = {*dir(module), *vars(module)}
    for index in facts.static_input_indices:
        node, use = inputs[position := len(facts.tokens) + index], facts.input_info[index]
        if use.mutates_data or use.mutates_metadata or not _is_plain(node.meta.get("val")):
            continue
        path = path_of(sources.get(getattr(node.meta.get("desc"), "idx", -1), ""))
        parents = [path[: dot.start()] for dot in re.finditer(r"\.", path)]
        is_free = taken.isdisjoint([path, f"{path}.", *parents])
        is_legal = all(re.fullmatch(r"\w+", x) and x not in _RESERVED for x in path.split("."))
        found[position] = path if is_free and is_legal else node.name
        taken |= {found[position], *(f"{parent}." for parent in parents)}
    return found


def _is_plain(value: object) -> bool:
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        return False
    return all(type(size) is int for size in value.shape) and not value.is_conj() | value.is_neg()


def path_of(source: str) -> str:
    """Spells `L['self']._modules['up']._parameters['weight']` as the model does: `up.weight`."""
    dotted = re.sub(r"\['?(\w+)'?\]", r".\1", source)
    dotted = re.sub(r"\.(__dict__|_modules|_parameters|_buffers)(?=\.)", "", dotted)
    return re.sub(r"^[LG]\.\w+\.?", "", dotted) if source[1:2] == "[" else dotted
