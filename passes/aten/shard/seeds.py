"""A division starts from the ops that a `tp_plan` names, or else from every linear layer."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from math import prod

from ktir.dialect.aten import Call, Slot, leaves
from ktir.dialect.locations import source_of
from ktir.machine.options import STYLES
from ktir.machine.shards import Shard
from ktir.passes.aten.shard.labels import Labels, dims_of, labels_of, tensors_of
from ktir.passes.torch_to_ktir.dims import Cast, Gather, Index, Lookup, Permutation, Product, Routed

_PICKS = Index | Gather | Permutation | Cast
"""Ops whose result still counts as the parameter that it comes from."""

WORTH_A_GATHER = 2**21
"""Reading half of a weight of this many elements takes longer than a collective's latency."""
NARROWEST = 32
"""A layer with this many inputs for each output, such as a router, starts no division."""


@dataclass
class Seed:
    """An op whose weight is divided."""

    position: int
    shard: Shard
    gathers: bool = False
    is_planned: bool = True
    """Whether a `tp_plan` names the op. If not, it is row-wise when its input arrives divided."""
    starts: bool = True
    """Whether the op's weight is divided even if its input arrives whole."""
    may_be_gathered: bool = True
    revisions: int = 0


def planned_seeds(
    calls: Sequence[Call], names: Mapping[Slot, str], plan: Sequence[tuple[str, str]], cards: int
) -> dict[int, Seed]:
    """Returns a seed for each op that the plan names, by the op's number.

    A pattern names a module, or a parameter such as one that holds every expert's weight.
    """
    seeds = {}
    for number, labels, usual, origins in _layers(calls, names):
        tensors = tensors_of(call := calls[number])
        named = [(origins[x], n) for n, x in enumerate(tensors[:-1]) if x in origins]
        own = [(source_of(call.location).module, usual)] * (len(labels[usual]) == 2)
        for path, position in (*named, *own):
            style = next((style for pattern, style in plan if fnmatchcase(path, pattern)), "")
            wanted = {"colwise": ("m", "n"), "rowwise": ("k",)}.get(STYLES.get(style) or "", ())
            if dims := [dim for dim, label in enumerate(labels[position]) if label in wanted]:
                shard = Shard(dims[-1], tensors[position].shape[dims[-1]], cards)
                seeds[number] = Seed(position, shard, "gather_output" in style)
                break
    return seeds


def candidate_seeds(
    calls: Sequence[Call], weights: Mapping[Slot, str], cards: int
) -> dict[int, Seed]:
    """Returns a seed for every product with a weight. Propagation finds out which pair up.

    Nothing here depends on the number of tokens, so all the plans of a model agree on its shards.
    """
    seeds = {}
    for number, labels, usual, origins in _layers(calls, weights):
        kind, weight = dims_of(calls[number]), tensors_of(calls[number])[usual]
        is_layer = len(weight.shape) == 2 or isinstance(kind, Routed)
        if isinstance(kind, Product) and is_layer and weight in origins and all(weight.shape):
            dim, inputs = labels[usual].index("n"), weight.shape[labels[usual].index("k")]
            seeds[number] = Seed(
                usual,
                Shard(dim, weight.shape[dim], cards),
                is_planned=False,
                starts=weight.shape[dim] * NARROWEST > inputs,
                may_be_gathered=prod(weight.shape) >= WORTH_A_GATHER,
            )
    return seeds


def _layers(
    calls: Sequence[Call], names: Mapping[Slot, str]
) -> Iterator[tuple[int, list[Labels], int, Mapping[Slot, str]]]:
    """Gives each product and look-up, its labels, where its weight is, and each tensor's name."""
    origins = dict(names)
    for number, call in enumerate(calls):
        kind, tensors = dims_of(call), tensors_of(call)
        if isinstance(kind, _PICKS) and tensors[0] in origins:
            origins[tensors[-1]] = origins[tensors[0]]
        if isinstance(kind, Product | Lookup) and (labels := labels_of(call)):
            before = call.args[: kind.left + 1] if isinstance(kind, Product) else ()
            yield number, labels, len(list(leaves(before, Slot))), origins


def batch_shards(inputs: Sequence[Slot], replicas: int) -> dict[Slot, Shard]:
    """Divides the batch, which is the first dim of the first input and of any other as long."""
    size = next((x.shape[0] for x in inputs if x.shape), 1)
    shard = Shard(0, size, replicas).with_run(-(-size // replicas))
    return {x: shard for x in inputs if size > 1 and x.shape[:1] == (size,)}
