"""From the seeds of a division to a division of every op and argument."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import repeat

from ktir.dialect.aten import AtenFunction, Call, Slot, leaves
from ktir.machine.shards import Shard
from ktir.passes.aten.shard.card import is_finer
from ktir.passes.aten.shard.division import Division, Misfit, divide, is_reshape, regrouped, scaled
from ktir.passes.aten.shard.labels import dims_of, labels_of, tensors_of
from ktir.passes.aten.shard.seeds import Seed
from ktir.passes.torch_to_ktir.dims import After, Attention, Cast, Paged, Product, Unbind
from ktir.passes.torch_to_ktir.dtypes import DEVICE_FLOATS, FLOAT8

MOST_REVISIONS = 3
"""A seed is revised at most this often, as a fused projection is: for blocks, heads and groups."""


@dataclass
class Sharding:
    divisions: dict[int, Division] = field(default_factory=dict)
    """The division of each op that has one, by its number. Every card does all of any other op."""
    arguments: dict[Slot, Shard] = field(default_factory=dict)


def propagate(
    function: AtenFunction,
    mutates: Mapping[int, int],
    seeds: dict[int, Seed],
    cards: int,
    batch: Mapping[Slot, Shard],
) -> Sharding:
    """Decides how the cards divide each op and each argument.

    A division starts from the weights of the `seeds`, or from the inputs in `batch`. It spreads
    forwards until no seed changes, and then backwards to ops of whose result only a part is read.
    `mutates` has, for each result that replaces an argument, that argument's position.
    """
    whole = [slot for position, slot in enumerate(function.results) if position not in mutates]
    walk = partial(_Forward, function.calls, seeds, cards, batch)
    while (forward := walk()).revised or forward.prune(whole):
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
    """One walk through the ops, in which values stay divided as long as their readers allow.

    A later op may show that a weight is better divided in another way, as when its features turn
    out to be two heads. That revises its seed, and the walk must then be made again.
    """

    def __init__(
        self, calls: Sequence[Call], seeds: dict[int, Seed], cards: int, batch: Mapping[Slot, Shard]
    ) -> None:
        self.divisions: dict[int, Division] = {}
        self.revised, self._cards = False, cards
        self._divided = {
            slot: (shard, Seed(0, shard, revisions=MOST_REVISIONS)) for slot, shard in batch.items()
        }
        self._at_hand = set(batch)
        """The inputs, and integers made from them. Every card can have these whole for nothing."""
        self._gathered: list[Slot] = []
        self._readers = defaultdict[Slot, list[Call]](list)
        for call in calls:
            for slot in leaves(call.args, Slot):
                self._readers[slot].append(call)
        for number, call in enumerate(calls):
            found = self._seeded(call, seeds[number]) if number in seeds else self._follow(call)
            self._compare(call, found)
            if found is not None:
                division, seed = found
                if self._is_at_hand(call):
                    self._at_hand.update(filter(None, call.results))
                else:
                    self.divisions[number] = division
                pairs = zip(tensors_of(call), division.shards, strict=True)
                for slot, shard in () if seed.gathers else pairs:
                    if shard and slot in call.results:
                        self._divided[slot] = shard, seed

    def shard(self, slot: Slot) -> Shard | None:
        return self._divided[slot][0] if slot in self._divided else None

    def prune(self, results: Sequence[Slot]) -> bool:
        """Lets a layer that no plan names stay whole, if dividing it only led to a gather."""
        seeds = [self._divided[x][1] for x in (*self._gathered, *results) if x in self._divided]
        useless = [seed for seed in seeds if seed.starts and not seed.may_be_gathered]
        for seed in useless:
            seed.starts = False
        return bool(useless)

    def _seeded(self, call: Call, seed: Seed) -> tuple[Division, Seed] | None:
        """Divides an op that has a seed, in the runs and blocks in which its input arrives.

        If the input arrives whole, the seed's own shard starts a new division.
        """
        labels = labels_of(call)
        assert labels is not None
        label = labels[seed.position][seed.shard.dim] if seed.is_planned else "k"
        for position, slot in enumerate(leaves(call.args, Slot)):
            if (shard := self.shard(slot)) and labels[position][shard.dim] == label:
                if label == "k" and shard.parts < self._cards:
                    shard = shard._replace(parts=self._cards, pitch=0)
                return self._divide(call, position, shard, seed)
        if not seed.is_planned and (found := self._follow(call)):
            return found
        return self._divide(call, seed.position, seed.shard, seed) if seed.starts else None

    def _compare(self, call: Call, found: tuple[Division, Seed] | None) -> None:
        """Notes the operands that an op would have to gather, and revises seeds to spare that.

        Nine heads on two cards are runs of five. But their three key-value heads are runs of two,
        which serve six, so the longer run wins. A lone key-value head is best left whole.
        """
        shards = found[0].shards if found else repeat(None)
        for slot, wanted in zip(leaves(call.args, Slot), shards, strict=False):
            held = self.shard(slot)
            if not held or held == wanted or (wanted and is_finer(wanted, held)):
                continue
            self._gathered.append(slot)
            if not found or found[0].is_partial or (seed := self._divided[slot][1]) is found[1]:
                continue
            if wanted and (wanted.dim, wanted.blocks) == (held.dim, held.blocks):
                if held.run < wanted.run:
                    self._revise(seed, held, wanted)
                else:
                    self._revise(found[1], wanted, held)
            elif isinstance(dims_of(call), Attention | Product):
                self._revise(seed, held, held._replace(parts=1, pitch=0))

    def _revise(self, seed: Seed, shard: Shard, better: Shard) -> None:
        """Changes a seed so that the value which got `shard` from it gets `better`."""
        blocks = seed.shard.blocks * better.blocks // shard.blocks
        wanted = scaled(better, seed.shard._replace(blocks=blocks))
        if wanted and wanted != seed.shard and seed.revisions < MOST_REVISIONS:
            seed.shard, self.revised = wanted, True
            seed.revisions += 1

    def _follow(self, call: Call) -> tuple[Division, Seed] | None:
        """Divides an op in the way that one of its operands is divided, if it can be."""
        operands = enumerate(leaves(call.args, Slot))
        given = [(n, *self._divided[slot]) for n, slot in operands if slot in self._divided]
        if given and isinstance(dims_of(call), After):
            shards = list(map(self.shard, leaves(call.args, Slot)))
            return Division([*shards, shards[0]]), given[0][2]
        may_divide = (self._may_divide(slot, call) for slot in call.results if slot)
        if given and (self._is_at_hand(call) or all(may_divide)):
            for position, shard, seed in sorted(given, key=lambda each: -each[1].parts):
                if found := self._divide(call, position, shard, seed):
                    return found
        return None

    def _is_at_hand(self, call: Call) -> bool:
        divided = (slot for slot in leaves(call.args, Slot) if slot in self._divided)
        are_integers = all(slot.dtype.kind in "biu" for slot in call.results if slot)
        return bool(self._at_hand) and are_integers and self._at_hand.issuperset(divided)

    def _may_divide(self, result: Slot, call: Call) -> bool:
        """Tells whether a result may be divided, which needs a way to gather it later.

        Floats and booleans can be gathered, as can float8 that is paged or widened. The positions
        of a pool's maxima need no gather, if only the pool's gradient reads them.
        """
        if result.dtype != FLOAT8:
            is_paired = {each.name for each in self._readers[result]} == {f"{call.name}_backward"}
            return bool(result.dtype in DEVICE_FLOATS or result.dtype == bool or is_paired)
        readers = self._readers[result]
        is_paged = any(isinstance(dims_of(each), Paged) for each in (call, *readers))
        return is_paged or (bool(readers) and all(map(_widens, readers)))

    def _divide(
        self, call: Call, position: int, shard: Shard, seed: Seed
    ) -> tuple[Division, Seed] | None:
        try:
            self._require_blocks(call, shard)
            division = divide(call, position, shard, self._cards) if shard.parts > 1 else None
        except Misfit as misfit:
            self._revise(seed, shard, misfit.better)
            return None
        return division and (division, seed)

    def _require_blocks(self, call: Call, shard: Shard) -> None:
        """Raises `Misfit` if a reshape shows that the divided dim is made of several blocks.

        The 3 in `qkv.reshape(tokens, 3, heads, width).unbind(1)` counts blocks, and not heads.
        """
        x, *_, result = tensors_of(call)
        if is_reshape(call) and (groups := regrouped(shard, x.shape, result.shape)):
            divides = groups.block > 1 and shard.block % groups.block == 0
            if divides and shard.block > groups.block and self._is_taken_apart(result, groups.dim):
                raise Misfit(shard._replace(blocks=shard.blocks * groups.block, pitch=0))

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
    """Divides each op whose readers all want the same part of its result, from the last op back."""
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
