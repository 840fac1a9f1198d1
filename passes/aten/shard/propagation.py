"""From the modules that a `tp_plan` names to a division of every op and argument."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from ktir.dialect.aten import AtenFunction, Call, Slot, leaves
from ktir.dialect.locations import source_of
from ktir.errors import Error
from ktir.machine.options import STYLES
from ktir.machine.shards import Shard
from ktir.passes.aten.shard.division import (
    Division,
    Misfit,
    Unsummable,
    divide,
    is_reshape,
    regrouped,
)
from ktir.passes.aten.shard.labels import dims_of, labels_of, tensors_of
from ktir.passes.torch_to_ktir.dims import (
    Cast,
    Gather,
    Index,
    Lookup,
    Paged,
    Permutation,
    Product,
    Unbind,
)
from ktir.passes.torch_to_ktir.dtypes import DEVICE_FLOATS, FLOAT8

_PICKS = Index | Gather | Permutation | Cast
"""Ops whose result still counts as the parameter that it comes from."""


class Indivisible(Error):
    """The plan does not work for this number of cards."""


@dataclass
class Seed:
    """An op whose weight the plan divides."""

    module: str
    position: int
    shard: Shard
    gathers: bool
    is_revised: bool = False


@dataclass
class Sharding:
    divisions: dict[int, Division] = field(default_factory=dict)
    """By the op's number. Every card does the whole of any other op."""
    arguments: dict[Slot, Shard] = field(default_factory=dict)


def seeds_of(
    calls: Sequence[Call], names: Mapping[Slot, str], plan: Sequence[tuple[str, str]], cards: int
) -> dict[int, Seed]:
    """A pattern names a module, or a parameter such as one that holds every expert's weight."""
    seeds, origins = {}, dict(names)
    for number, call in enumerate(calls):
        tensors, labels = tensors_of(call), labels_of(call)
        if isinstance(dims_of(call), _PICKS) and tensors[0] in origins:
            origins[tensors[-1]] = origins[tensors[0]]
        if not isinstance(kind := dims_of(call), Product | Lookup) or not labels:
            continue
        usual = (
            len(list(leaves(call.args[: kind.left + 1], Slot))) if isinstance(kind, Product) else 0
        )
        named = [(origins[x], n) for n, x in enumerate(tensors[:-1]) if x in origins]
        own = [(source_of(call.location).module, usual)] * (len(labels[usual]) == 2)
        for path, position in (*named, *own):
            style = next((style for pattern, style in plan if fnmatchcase(path, pattern)), None)
            wanted = {"colwise": ("m", "n"), "rowwise": ("k",)}.get(
                STYLES.get(style or "") or "", ()
            )
            if dims := [dim for dim, label in enumerate(labels[position]) if label in wanted]:
                shard = Shard(dims[-1], tensors[position].shape[dims[-1]], cards)
                seeds[number] = Seed(path, position, shard, "gather_output" in (style or ""))
                break
    return seeds


def propagate(
    function: AtenFunction, mutates: Mapping[int, int], seeds: dict[int, Seed], cards: int
) -> Sharding:
    """`mutates` has, for each result that replaces an argument, that argument's position."""
    while (forward := _Forward(function.calls, seeds, cards)).revised:
        pass
    wanted = defaultdict[Slot, set[Shard | None]](set)
    for position, slot in enumerate(function.results):
        wanted[slot].add(forward.shard(slot) if position in mutates else None)
    _backward(function.calls, forward.divisions, wanted, cards)
    for result, argument in mutates.items():
        if own := forward.shard(function.results[result]):
            wanted[function.arguments[argument]].add(own)
    agreed = {slot: _agreed(wanted[slot]) for slot in function.arguments}
    return Sharding(forward.divisions, {slot: shard for slot, shard in agreed.items() if shard})


class _Forward:
    """Values stay divided for as long as the ops that read them allow.

    A later op may show that a weight is better divided in another way, as when its features turn
    out to be two heads. That revises its seed, and the walk must then be made again.
    """

    def __init__(self, calls: Sequence[Call], seeds: dict[int, Seed], cards: int) -> None:
        self.divisions: dict[int, Division] = {}
        self.revised, self._cards = False, cards
        self._divided: dict[Slot, tuple[Shard, Seed]] = {}
        self._readers = defaultdict[Slot, list[Call]](list)
        for call in calls:
            for slot in leaves(call.args, Slot):
                self._readers[slot].append(call)
        for number, call in enumerate(calls):
            found = self._seeded(call, seeds[number]) if number in seeds else self._follow(call)
            if found is not None:
                self.divisions[number], seed = found
                pairs = zip(tensors_of(call), found[0].shards, strict=True)
                for slot, shard in () if seed.gathers else pairs:
                    if shard and slot in call.results:
                        self._divided[slot] = shard, seed

    def shard(self, slot: Slot) -> Shard | None:
        return self._divided[slot][0] if slot in self._divided else None

    def _seeded(self, call: Call, seed: Seed) -> tuple[Division, Seed] | None:
        """A row-wise weight follows the parts and blocks in which its input arrives."""
        labels = labels_of(call)
        assert labels is not None
        label = labels[seed.position][seed.shard.dim]
        for position, slot in enumerate(leaves(call.args, Slot)):
            if (shard := self.shard(slot)) and labels[position][shard.dim] == label:
                return self._divide(call, position, shard, seed, is_planned=True)
        return self._divide(call, seed.position, seed.shard, seed, is_planned=True)

    def _follow(self, call: Call) -> tuple[Division, Seed] | None:
        operands = enumerate(leaves(call.args, Slot))
        given = [(n, *self._divided[slot]) for n, slot in operands if slot in self._divided]
        if given and all(self._may_divide(slot, call) for slot in call.results if slot):
            for position, shard, seed in sorted(given, key=lambda each: -each[1].parts):
                if found := self._divide(call, position, shard, seed):
                    return found
        return None

    def _may_divide(self, result: Slot, call: Call) -> bool:
        """Floats and booleans can be gathered later, as can float8 that is paged or widened."""
        if result.dtype != FLOAT8:
            return bool(result.dtype in DEVICE_FLOATS or result.dtype == bool)
        readers = self._readers[result]
        is_paged = any(isinstance(dims_of(each), Paged) for each in (call, *readers))
        return is_paged or (bool(readers) and all(map(_widens, readers)))

    def _divide(
        self, call: Call, position: int, shard: Shard, seed: Seed, is_planned: bool = False
    ) -> tuple[Division, Seed] | None:
        try:
            self._require_blocks(call, shard)
            division = divide(call, position, shard, self._cards) if shard.parts > 1 else None
        except Misfit as misfit:
            if isinstance(misfit, Unsummable) and not is_planned:
                return None
            if (better := misfit.better) is None:
                raise Indivisible(f"cannot divide {seed.module}: {misfit}") from None
            if not seed.is_revised:
                blocks = better.blocks // shard.blocks
                wanted = seed.shard._replace(parts=better.parts, blocks=blocks)
                seed.shard = seed.shard if wanted.is_padded else wanted
                seed.is_revised = self.revised = True
            return self._divide(call, position, better, seed) if self.revised else None
        return division and (division, seed)

    def _require_blocks(self, call: Call, shard: Shard) -> None:
        """The 3 in `qkv.reshape(tokens, 3, heads, width).unbind(1)` counts blocks, not heads."""
        x, *_, result = tensors_of(call)
        if is_reshape(call) and (groups := regrouped(shard, x.shape, result.shape)):
            better = shard._replace(blocks=shard.blocks * groups.size // groups.blocks)
            if not better.is_padded and self._is_taken_apart(result, groups.dim):
                raise Misfit(f"its features are {groups.size} tensors", better)

    def _is_taken_apart(self, slot: Slot, dim: int) -> bool:
        """Whether a dim is only moved about, until single positions are picked from it."""
        size = slot.shape[dim]

        def picks(call: Call) -> bool:
            if isinstance(dims_of(call), Unbind) and call.args[1] % len(slot.shape) == dim:
                return True
            with suppress(Misfit):
                _, *results = tensors_of(call)
                if len(results) == 1 and (found := divide(call, 0, Shard(dim, size, size), size)):
                    moved = found.shards[1]
                    if moved and moved.size == size:
                        return self._is_taken_apart(results[0], moved.dim)
            return False

        return bool(self._readers[slot]) and all(map(picks, self._readers[slot]))


def _widens(call: Call) -> bool:
    return isinstance(dims_of(call), Cast) and tensors_of(call)[-1].dtype in DEVICE_FLOATS


def _backward(
    calls: Sequence[Call],
    divisions: dict[int, Division],
    wanted: defaultdict[Slot, set[Shard | None]],
    cards: int,
) -> None:
    """If all who read a value want the same part of it, then no card need make the rest."""
    # A card cannot take its part of float8 rows until it has widened them.
    paged = (call.results[0] for call in calls if isinstance(dims_of(call), Paged))
    narrow = {slot for slot in paged if slot and slot.dtype == FLOAT8}
    for number, call in reversed(list(enumerate(calls))):
        tensors = tensors_of(call)
        if number not in divisions and len(call.results) == 1 and narrow.isdisjoint(tensors):
            with suppress(Misfit):
                shard = _agreed(wanted[tensors[-1]])
                if division := shard and divide(call, len(tensors) - 1, shard, cards):
                    divisions[number] = division
        shards = divisions[number].shards if number in divisions else [None] * len(tensors)
        for slot, shard in zip(leaves(call.args, Slot), shards, strict=False):
            wanted[slot].add(shard)


def _agreed(wanted: set[Shard | None]) -> Shard | None:
    return next(iter(wanted)) if len(wanted) == 1 else None
