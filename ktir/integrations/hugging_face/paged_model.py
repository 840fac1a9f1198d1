"""A model over one paged cache, which takes steps for any sequences that a scheduler chooses.

The scheduler owns the pages. It says for each sequence which ones hold its tokens, so sharing a
prefix, or dropping a sequence, is nothing that this module needs to know of.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple, cast

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ktir.api import empty_program, memory_of_cards
from ktir.errors import Error, UnsupportedError
from ktir.frontend.python_state.snapshot import TRACING, Snapshot
from ktir.frontend.tensors import private
from ktir.integrations.hugging_face.batching import Batching, Launch, Shape
from ktir.integrations.hugging_face.cache import RECURRENT, ROWS, State, layer_of
from ktir.integrations.hugging_face.generation import Engine, Setup, require_own_state
from ktir.integrations.hugging_face.lending import Lender, Loan
from ktir.integrations.hugging_face.pages import (
    BLANK,
    FIRST_SLOT,
    LONG_CHUNK,
    SHORT_CHUNK,
    WASTE,
    Group,
    Paging,
    Step,
    Tables,
)
from ktir.integrations.hugging_face.rotary import fixed_length
from ktir.integrations.hugging_face.steps import Arguments, Decoder
from ktir.runtime.variant import Variant
from ktir.sim.device import Writes


class Work(NamedTuple):
    """The next tokens of one sequence."""

    tokens: Sequence[int]
    start: int
    """How many tokens come before them."""
    pages: Sequence[Sequence[int]]
    """For each group of layers, the sequence's pages in order, up to that of its last token.

    Page 0 is nobody's, and stands for one that a sliding window has left behind. A recurrent group
    has two instead: the page to read the state from, with 0 for a new one, and that to write it to.
    """


class Footprint(NamedTuple):
    """What a model takes of all its cards together, according to a plan."""

    weight_bytes: int
    growth: float
    """The cards' bytes for each byte of the pools. Padding and copies of heads make it over 1."""


class PagedModel:
    """Takes a decoder over, which nothing else may change afterwards. Call `allocate` first."""

    def __init__(
        self,
        model: PreTrainedModel,
        max_length: int,
        max_batch: int,
        options: Mapping[str, object] = {},
    ) -> None:
        """`options` are those of `ktir.compile_generator`."""
        if model.config.is_encoder_decoder:
            raise UnsupportedError("an encoder-decoder cannot share steps among sequences")
        if (limit := fixed_length(model)) and max_length > limit:
            raise UnsupportedError(
                f"the model's rotary embedding changes after {limit} tokens, so sequences that "
                f"share steps can have at most that many, but the limit is {max_length}"
            )
        self.model = model
        options = dict(options)
        self.cache_dtype = cast(str | None, options.pop("cache_dtype", None))
        self.program, self._new_entry = empty_program(model, options, Writes.CARD)
        self.memory_bytes = memory_of_cards(model, options)
        self._cards = cast(int, options.get("cards") or 1)
        self._lender = Lender(max_length, self.memory_bytes)
        setup = Setup(self.program, self._new_entry, self._lender, self.cache_dtype)
        self._engine = Engine(model, setup)
        self._decoder, self._loan, self._page = Decoder(model), Loan(), SHORT_CHUNK
        self._pages = 0
        self._needs, self._scans = self._engine.needs_of_one()
        self.batching = Batching(
            max_length,
            max_batch,
            self._decoder.recurs,
            self._decoder.attends,
            longer=self._decoder.longer,
        )
        self._variants: dict[Shape, Variant] = {}
        for weight in model.parameters():
            private(weight)

    @property
    def groups(self) -> list[Group]:
        """The layers that keep something, by their kinds. `allocate` may divide them further."""
        rows, states = ({*map(layer_of, self._names(kind))} for kind in (ROWS, RECURRENT))
        groups = [
            group._replace(layers=tuple(n for n in group.layers if n in rows))
            for group in self._engine.groups
        ]
        return [x for x in (*groups, Group(tuple(sorted(states)), recurs=True)) if x.layers]

    def layer_bytes(self, layer: int, recurs: bool) -> int:
        """Gives what a layer keeps for one token, or for one sequence if it recurs."""
        names = [x for x in self._names(RECURRENT if recurs else ROWS) if layer_of(x) == layer]
        return sum(prod(_slot_shape(x, self._needs[x])) * self._needs[x].itemsize for x in names)

    def page_bytes(self, groups: Sequence[Group], page: int) -> int:
        """Gives what one more page adds to the pools, without the padding of sticks."""
        pools = self._pools(groups)[0]
        return sum(x.nbytes * (page if name.startswith(ROWS) else 1) for name, x in pools.items())

    @property
    def pool_bytes(self) -> int:
        return sum(pool.nbytes for pool in self._loan.state.values())

    @property
    def smallest_shape(self) -> Shape:
        return self.batching.shape_of([Step(0, 1, 1)])

    def footprint(self, groups: Sequence[Group], page: int) -> Footprint:
        """Plans a step over the smallest pools, so call it before `allocate`."""
        self.allocate(groups, 2, page)
        card = self.variant(self.smallest_shape).report().card
        cards = self._cards
        return Footprint(cards * card.weight_bytes, cards * card.state_bytes / self.pool_bytes)

    def allocate(self, groups: Sequence[Group], pages: int, page: int = SHORT_CHUNK) -> None:
        """Makes pools of so many pages, each of `page` tokens or of one recurrent state.

        No page may be in use by two groups at once, since their layers take turns in the pools.
        """
        self.make_pools(groups, pages, page)
        self.program.entries = {x: self._new_entry(self._decoder) for x in ("prefill", "decode")}
        self._variants.clear()
        # A model that asks its cache for one length cannot have sequences of several in a batch.
        probe = self.variant(self.smallest_shape)
        self.batching = replace(self.batching, is_ragged=not probe.reads("start"))

    def make_pools(self, groups: Sequence[Group], pages: int, page: int = SHORT_CHUNK) -> None:
        """Does enough of `allocate` for `decoder` to be traced, and compiles nothing."""
        pools, shared = self._pools(groups)
        slots = {True: FIRST_SLOT + (pages - 1) * page, False: self._first_state + pages - 1}
        shapes = {
            name: x.new_empty(len(x), slots[name.startswith(ROWS)], *x.shape[2:])
            for name, x in pools.items()
        }
        self._loan, self._page = self._lender.lend(shapes, self.model.device), page
        self._pages = pages
        paging = Paging(tuple(groups), shared, tuple(self._scans), self.cache_dtype)
        self._decoder = Decoder(self.model, paging)
        self._decoder._buffers.update(self._loan.state)

    @property
    def decoder(self) -> Decoder:
        """The module that each program is a trace of."""
        return self._decoder

    def prove(self) -> None:
        """Raises unless steps do what whole calls would, for each way of cutting and padding.

        A server cannot run a call whole, nor wait for a proof of each one. So the model must be
        the library's own code, which treats all lengths alike between those that are tried here.
        """
        with TRACING:
            self._engine.follow(Snapshot([self.model]))
        kind, most = type(self.model).__name__, self.batching.max_length
        if self._engine.has_own_code:
            raise UnsupportedError(f"{kind} runs code from outside transformers, or has hooks")
        calls = [(0, SHORT_CHUNK + 6), (SHORT_CHUNK + 6, 1), (3, LONG_CHUNK + 2), (most - 1, 1)]
        calls += [(0, size + SHORT_CHUNK) for size in self.batching.longer if size <= most]
        calls += [(x.window + 1, n) for x in self.groups if x.window for n in (1, SHORT_CHUNK)]
        for start, count in calls:
            if (count := min(count, most - start)) > 0 and (
                why := self._engine.objection_to(start, count)
            ):
                raise UnsupportedError(f"{kind} cannot take a prompt in padded steps, since {why}")

    def variant(self, shape: Shape) -> Variant:
        """Gives the plan for a shape, and compiles it if need be."""
        if shape not in self._variants:
            entry = self.program.entries["decode" if shape.size == 1 else "prefill"]
            variant = self.program.select(entry, (), self.arguments(Launch(shape, []), []))
            require_own_state(variant, self._decoder)
            states = (name for name in self._decoder._buffers if name.startswith(RECURRENT))
            if not all(variant.reads(name, by="paged_read") for name in states):
                kind = type(self.model).__name__
                raise UnsupportedError(f"{kind} cannot resume from its state with several tokens")
            self._variants[shape] = variant
        return self._variants[shape]

    def run(self, work: Sequence[Work]) -> Tensor:
        """Takes the steps, in order, and gives the logits after each sequence's last token."""
        logits: dict[int, Tensor] = {}
        if not work:
            raise Error("there must be work for at least one sequence")
        for each in work:
            self._require_valid(each)
        launches = self.batching.launches([(x.start, len(x.tokens)) for x in work])
        for launch in (part for each in launches for part in self._in_turn(each, work)):
            with torch.no_grad():
                rows = self.program.run(
                    self.variant(launch.shape), (), self.arguments(launch, work)
                )
            logits |= {
                number: row[-1] for (number, _), row in zip(launch.steps, rows, strict=False)
            }
        return torch.stack([logits[number] for number in range(len(work))])

    def _require_valid(self, work: Work) -> None:
        stop, groups = work.start + len(work.tokens), self._decoder.paging.groups
        if not 0 <= work.start < stop <= self.batching.max_length:
            raise Error(f"a sequence must have 1 to {self.batching.max_length} tokens")
        for group, listed in zip(groups, work.pages, strict=True):
            first, last = group.first_seen(work.start) // self._page, (stop - 1) // self._page
            if group.recurs:
                first, last = int(not work.start), 1
                if not work.start and listed[0]:
                    raise Error(f"a new sequence cannot begin with the state in page {listed[0]}")
            used = listed[first : last + 1]
            if last >= len(listed) or not all(0 < page < self._pages for page in used):
                raise Error("a sequence has no page for tokens that its next step needs")

    def _in_turn(self, launch: Launch, work: Sequence[Work]) -> list[Launch]:
        """Cuts a launch before a sequence that goes on from a state which one of its steps makes.

        A step writes its keys before it reads any, but it reads all recurrent states first.
        """
        parts: list[list[tuple[int, Step]]] = [[]]
        written: set[int] = set()
        for number, step in launch.steps:
            pairs = zip(self._decoder.paging.groups, work[number].pages, strict=True)
            states = [pages for group, pages in pairs if group.recurs]
            if any(written.intersection(pages) for pages in states):
                parts.append([])
                written.clear()
            parts[-1].append((number, step))
            written.update(new for _, new in states)
        return [Launch(self.batching.shape_of([step for _, step in x]), x) for x in parts]

    def arguments(self, launch: Launch, work: Sequence[Work]) -> Arguments:
        """Gives those of a `Decoder`. Rows that only fill the batch use nobody's slots."""
        (batch, size, bucket), groups = launch.shape, self._decoder.paging.groups
        calls = [self._row(work[number], step, bucket) for number, step in launch.steps]
        for row in range(len(calls), batch):
            step = Step(0, size, size)
            state = Tables(torch.tensor([[BLANK]]), torch.tensor([[WASTE + row % self._wasted]]))
            slots = [state if x.recurs else torch.full((1, size), WASTE) for x in groups]
            calls.append(self._call(step, bucket, [0] * size, slots))
        tables = zip(*(call["tables"] for call in calls), strict=True)
        return calls[0] | {
            "tokens": {n: torch.cat([x["tokens"][n] for x in calls]) for n in calls[0]["tokens"]},
            "tables": [Tables(*map(torch.cat, zip(*each, strict=True))) for each in tables],
            "mask": torch.cat([call["mask"] for call in calls]),
        }

    def _row(self, work: Work, step: Step, bucket: int) -> Arguments:
        slots: list[Tensor | Tables] = []
        for group, listed in zip(self._decoder.paging.groups, work.pages, strict=True):
            pages = torch.tensor([listed])
            if group.recurs:
                old, new = torch.where(pages > 0, self._first_state + pages - 1, BLANK).split(1, 1)
                slots.append(Tables(old if step.start == work.start else new, new))
            else:
                at = torch.arange(step.stop)
                pages = pages[:, at // self._page]
                slots.append(FIRST_SLOT + (pages - 1) * self._page + at % self._page)
        return self._call(step, bucket, work.tokens[step.start - work.start :][: step.count], slots)

    def _call(
        self, step: Step, bucket: int, ids: Sequence[int], slots: Sequence[Tensor | Tables]
    ) -> Arguments:
        tokens, mask = (
            {"input_ids": torch.tensor([ids])},
            torch.ones(1, step.stop, dtype=torch.bool),
        )
        if self._decoder.takes_positions:
            tokens["position_ids"] = torch.arange(step.start, step.stop)[None]
        return self._decoder.arguments(step, bucket, tokens, mask, slots)

    @property
    def _wasted(self) -> int:
        """The waste slots for states, of which each row that fills a batch needs its own."""
        return max(self.batching.max_batch // 2, 1)

    @property
    def _first_state(self) -> int:
        return WASTE + self._wasted

    def _names(self, kinds: tuple[str, ...]) -> list[str]:
        return [name for name in self._needs if name.startswith(kinds)]

    def _pools(self, groups: Sequence[Group]) -> tuple[State, dict[str, str]]:
        """Gives each pool with one slot, and the names of the tensors that lie in another's pool.

        The first layers of all groups share their pools where their shapes agree, and so on.
        """
        for recurs in False, True:
            given, wanted = (
                sorted((n, x.window) for x in each if x.recurs == recurs for n in x.layers)
                for each in (groups, self.groups)
            )
            if given != wanted:
                raise Error(f"the groups must have the layers and windows {wanted}, not {given}")
        pools, shared, first = State(), dict[str, str](), dict[object, str]()
        for group in groups:
            for name in self._names(RECURRENT if group.recurs else ROWS):
                if (layer := layer_of(name)) in group.layers:
                    x, role = self._needs[name], name.replace(f"_{layer}", "", 1)
                    heads, *rest = _slot_shape(name, x)
                    key = role, group.layers.index(layer), x.shape, x.dtype
                    if (pool := first.setdefault(key, name)) == name:
                        pools[name] = x.new_empty(heads, 1, *rest)
                    else:
                        shared[name] = pool
        return pools, shared


def _slot_shape(name: str, tensor: Tensor) -> tuple[int, ...]:
    """Gives the shape of a token's row in a pool, or of one sequence's state."""
    return (len(tensor), *tensor.shape[2:]) if name.startswith(ROWS) else tuple(tensor.shape[1:])
