"""A program's simulated cards, each with its own part of the weights and the state."""

import os
import sys
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
from torch_mlir import ir

from ktir.dialect.interface import arguments_of
from ktir.dialect.module import options_of
from ktir.errors import Error
from ktir.machine.formats import Array
from ktir.machine.shards import CARD, Shard
from ktir.runtime.parts import OwnShard, Part, Whole
from ktir.sim.device import Card, Writes
from ktir.sim.links import Link, LockStep, SharedError, run_together
from ktir.sim.run import LaunchHook
from ktir.sim.simulator import Simulator
from ktir.support.changes import Changes
from ktir.support.host import ArrayTensor, HostCall, HostTensor, digest_of


def own_card(cards: int) -> int | None:
    """This process's card, if it is one of that many ranks of `torch.distributed`."""
    if cards == 1 or not ("WORLD_SIZE" in os.environ or "torch.distributed" in sys.modules):
        return None
    from ktir.frontend.distributed import rank_among

    return rank_among(cards)


def link_of(cards: int) -> Link:
    if (card := own_card(cards)) is None:
        return LockStep(cards)
    from ktir.frontend.distributed import Ranks

    return Ranks(cards, card)


class Cards:
    """The cards that this process runs for a program, and which part of each tensor they hold."""

    def __init__(
        self, writes: Writes = Writes.HOST, shared: bool = True, card: Card | None = None
    ) -> None:
        """`card` is one that other programs use too. Otherwise the first run makes the cards."""
        self.writes, self._shared, self.lock = writes, shared, threading.RLock()
        self.cards = [card] if card else []
        self.link: Link = LockStep(1)
        self._wholes: WeakValueDictionary[int, Whole] = WeakValueDictionary()

    def __getitem__(self, number: int) -> Card:
        return self.cards[number]

    def connect(self, link: Link) -> "Cards":
        if not self.cards:
            self.link, self.cards = link, [Card(self._shared) for _ in link.own]
        if self.link != link:
            raise Error("all of a program must run on the same cards, in the same processes")
        return self

    def parts(self, tensor: HostTensor, shard: Shard | None, writes: bool) -> Sequence[HostTensor]:
        """Gives each card's part of a tensor."""
        if isinstance(tensor, OwnShard):
            return [tensor.part]
        whole = self._whole(tensor.source())
        if whole.written_as - {shard}:
            self.read_back([tensor])
            whole.changes += 1
            whole.written_as.clear()
        whole.look()
        if writes:
            whole.written_as.add(shard)
        return [Part(tensor, shard, n, self.link, self._whole, whole) for n in self.link.own]

    def read_back(self, tensors: Iterable[HostTensor] | None = None) -> None:
        """Brings these host tensors up to date, or else all of them."""
        if self.link.cards == 1:
            for card in self.cards:
                card.read_back(tensors)
            return
        with self.lock:
            sources = None if tensors is None else [id(tensor.source()) for tensor in tensors]
            for key in [*self._wholes] if sources is None else sources:
                if (whole := self._wholes.get(key)) and whole.written_as:
                    whole.look()
                    for number, card in zip(self.link.own, self.cards, strict=True):
                        card.read_back([p for p in whole.parts.values() if p.card == number])

    def _whole(self, source: HostTensor) -> Whole:
        if (whole := self._wholes.get(id(source))) is None:
            whole = self._wholes[id(source)] = Whole(source)
        return whole


class Team:
    """Runs a plan for several cards on whole tensors. Build it in `mlir_context()`."""

    def __init__(self, module: ir.Operation, host_call: HostCall) -> None:
        self._count, self._arguments = options_of(module).cards, arguments_of(module)
        self._own = Cards(shared=False).connect(link := link_of(self._count))
        self._simulators = [Simulator(module, host_call) for _ in link.own]
        self.written = self._simulators[0].written
        self._numbers = ArrayTensor(np.arange(self._count, dtype=np.int64), private=True)
        self._digest: Array | None = None
        """For ranks that must agree. Those of a model that came divided have their own programs."""
        if len(link.own) < self._count and any(each.shard for each in self._arguments):
            self._digest = _digest([module.get_asm(assume_verified=True).encode()])
        self._hashed = WeakKeyDictionary[HostTensor, tuple[Hashable, bytes]]()
        self._held: list[Sequence[HostTensor]] = []
        """The parts of the latest run, by which the cards know their resident buffers."""

    def run(
        self,
        arguments: Sequence[HostTensor],
        check: bool = False,
        before_launch: LaunchHook | None = None,
        accept: Callable[[list[Array]], None] = lambda results: None,
        cards: Cards | None = None,
        changes: Changes | None = None,
    ) -> list[Array]:
        """Runs as a `Simulator` does. Without `cards`, the plan has cards of its own."""
        group, own = (cards or self._own).connect(self._own.link), Changes()
        numbers = [self._numbers] * sum(each.name == CARD for each in self._arguments)
        with group.lock:
            try:
                if self._digest is not None:
                    self._agree(group.link, self._digest, arguments)
                given = enumerate(zip([*arguments, *numbers], self._arguments, strict=True))
                self._held = [group.parts(x, a.shard, n in self.written) for n, (x, a) in given]
                hooks = check, before_launch, accept
                runs = [
                    simulator.steps(
                        [x[n] for x in self._held], *hooks, each, changes or own, group.writes
                    )
                    for n, (simulator, each) in enumerate(
                        zip(self._simulators, group.cards, strict=True)
                    )
                ]
                results = run_together(runs, group.link)
                own.apply()
                return results
            except BaseException as error:
                group.link.abandon(error)
                raise

    def _agree(self, link: Link, program: Array, arguments: Sequence[HostTensor]) -> None:
        """Sums over ranks that run different things would be wrong without a sign."""
        values: dict[bool, list[bytes]] = {True: [], False: []}
        for tensor, argument in zip(arguments, self._arguments, strict=False):
            if not isinstance(tensor, OwnShard):
                values[argument.kind == "input"].append(self._values_of(tensor.source()))
        own = np.stack([program, _digest(values[False]), _digest(values[True])])
        first, *others = link.gather([own])
        for card, theirs in enumerate(others, start=1):
            for what, a, b in zip(_DISAGREEMENTS, first, theirs, strict=True):
                if (a != b).any():
                    raise SharedError(f"ranks 0 and {card} {what}")

    def _values_of(self, source: HostTensor) -> bytes:
        """Hashes a tensor in a way that does not depend on its strides, if it has changed."""
        version, known = source.version(), self._hashed.get(source)
        if version is None or known is None or known[0] != version:
            known = self._hashed[source] = version, digest_of(source.array().ravel())
        return known[1]


_DISAGREEMENTS = (
    "run different programs; give every rank the same model, options and shapes",
    "have different weights or state; load the same checkpoint, or set the same seed",
    "were given different inputs; give every rank the same ones, and the same seed to sample with",
)


def _digest(chunks: Iterable[bytes]) -> Array:
    return np.frombuffer(digest_of(np.frombuffer(b"".join(chunks), np.uint8)), np.uint8)
