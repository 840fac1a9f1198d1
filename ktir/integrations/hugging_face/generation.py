"""The entry points of a generator's program, and which of them each call runs."""

import logging
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from transformers.modeling_outputs import (
    BaseModelOutput,
    BaseModelOutputWithPooling,
    CausalLMOutputWithPast,
    Seq2SeqLMOutput,
)

from ktir.errors import Error, RecompileWarning, UnsupportedError, warn
from ktir.frontend.calling.backward import refusing_backward
from ktir.frontend.python_state.snapshot import Snapshot
from ktir.frontend.varying.family import bucket_for
from ktir.integrations.hugging_face.cache import RECURRENT, ROWS, attention_groups
from ktir.integrations.hugging_face.cutting import Cutter, Steps
from ktir.integrations.hugging_face.lending import Lender, forms_of
from ktir.integrations.hugging_face.media import Media, Tower, as_output
from ktir.integrations.hugging_face.pages import SHORT_CHUNK, SMALLEST_BUCKET, Paging, Step
from ktir.integrations.hugging_face.request import CACHES, Reader, Request, refuse_others
from ktir.integrations.hugging_face.sequence import CardCache, Extent, Home
from ktir.integrations.hugging_face.steps import Arguments, Decoder, Needs, Stateful, kept
from ktir.integrations.hugging_face.whole import Whole
from ktir.layout import round_up
from ktir.program import Program
from ktir.runtime.entry import Entry
from ktir.runtime.tracer import traced
from ktir.runtime.variant import Variant

_KEPT_SIZES = 8
"""How many variants an entry point keeps, if each is for one exact size."""

log = logging.getLogger("ktir")


@dataclass(frozen=True)
class Setup:
    """What all the engines of a generator share."""

    program: Program
    new_entry: Callable[..., Entry]
    """Makes an entry point for a module, with the user's options."""
    lender: Lender
    cache_dtype: str | None = None


class Engine:
    """Runs a model while it stays in one state, and lends state to its sequences.

    A call runs as padded steps, whose variants serve any length, if those are proven to do what
    the call would. Otherwise it runs whole, by a variant for its exact size.
    """

    def __init__(self, model: Any, setup: Setup) -> None:
        if type(max_length := setup.lender.max_length) is not int or max_length < 1:
            raise Error(f"max_length must be a positive whole number, but is {max_length!r}")
        if max_length > setup.lender.memory_bytes:
            raise Error(f"no cache for a max_length of {max_length:,} could fit on the card")
        if not model._supports_default_dynamic_cache():
            raise UnsupportedError(f"{type(model).__name__} has a cache of a kind of its own")
        self.model, self.max_length, self._setup = model, max_length, setup
        self._paging = Paging(attention_groups(model.config), cache_dtype=setup.cache_dtype)
        self._decoder = decoder = Decoder(model, self._paging)
        self.recurs, self.takes_positions = decoder.recurs, decoder.takes_positions
        self.capacity = round_up(max_length, SHORT_CHUNK)
        self.groups = decoder.paging.groups
        self._reader = Reader(decoder, max_length, self.capacity)
        self._cutter = Cutter(decoder, self.capacity)
        self.request = self._reader.request
        self.next_step, self.call_for = self._cutter.next_step, self._cutter.call_for
        self._home = Home(
            setup.program.cards.read_back,
            setup.lender,
            model.device,
            self.groups,
            self.capacity,
            len(decoder.kinds),
            self.recurs,
            decoder.storage,
        )
        self._needs: dict[Hashable, Needs] = {}
        self._callers: dict[tuple[type[Stateful], Hashable], Stateful] = {}
        self.entries: dict[str, Entry] = {}
        """The program's entry points, for as long as the model is in this engine's state."""
        self._vetted = weakref.WeakSet[Variant]()

    def follow(self, snapshot: Snapshot) -> None:
        """Takes the model's latest snapshot. All that one engine is given have equal keys."""
        self.snapshot = snapshot
        self._cutter.follow(snapshot)
        self.has_own_code = self._cutter.prover.has_own_code

    def bucket_for(self, rows: int) -> int:
        return bucket_for(rows, SMALLEST_BUCKET, self.capacity)

    def new_cache(self) -> CardCache:
        return CardCache(self._home)

    def encode(self, given: dict[str, object]) -> BaseModelOutput:
        refuse_others({name: x for name, x in given.items() if not isinstance(x, Tensor)})
        tensors = {name: x for name, x in given.items() if isinstance(x, Tensor)}
        sizes = None
        if "input_ids" in tensors:
            self._reader.require_room(tensors["input_ids"].shape[1])
            length = torch.export.Dim("length", max=self.capacity)
            sizes = {name: {1: length} for name in tensors}
        # Each set of arguments has sizes of its own to vary, and so is an entry point of its own.
        others = sorted(tensors.keys() - {self.model.main_input_name, "attention_mask"})
        name = "_".join(["encoder", *["unmasked"] * ("attention_mask" not in tensors), *others])
        if self.model.main_input_name not in tensors:
            name += "_only"
        if name not in self.entries:
            self.entries[name] = self._setup.new_entry(self.model.get_encoder(), sizes)
        program, call = self._setup.program, dict[str, object](tensors)
        return BaseModelOutput(
            program.run(program.select(self.entries[name], (), call), (), call)[0]
        )

    def features(self, given: dict[str, Any], modality: str) -> BaseModelOutputWithPooling:
        """Runs the model's `get_image_features`, or its like for another modality."""
        if modality not in self.entries:
            self.entries[modality] = self._setup.new_entry(Tower(self.model, modality))
            self.entries[modality].most = _KEPT_SIZES
        program, call = self._setup.program, Media.of(given)._asdict()
        return as_output(program.run(program.select(self.entries[modality], (), call), (), call))

    def forward(self, given: dict[str, Any]) -> Any:
        caches = [given.pop(name) for name in CACHES if name in given]
        cache = caches[0] if caches else self.new_cache()
        if not isinstance(cache, CardCache) or cache.home.lender is not self._home.lender:
            kind = type(cache).__name__
            raise UnsupportedError(f"pass no cache, or one that this generator gave, not a {kind}")
        cache.settle()
        request = self._reader.read(given, cache, bool(caches), self.encode)
        logits = self._run(cache, request)
        if logits.requires_grad:
            cache.has_gradient = True
        elif cache.has_gradient:  # in PyTorch, one would reach what the earlier tokens came from
            source = {0: torch.empty(0, requires_grad=True)}
            logits = cast(Tensor, refusing_backward([logits], source, (), None)[0])
        output: Any = Seq2SeqLMOutput if self._decoder.prefix else CausalLMOutputWithPast
        return output(logits=logits, cache=cache if request.own["keeps_cache"] else None)

    def _example(self, start: int, count: int) -> tuple[CardCache, Request]:
        """Gives a cache with no tensors, and a call for one sequence as `generate` makes it."""
        cache, tokens = self.new_cache(), {"input_ids": torch.zeros(1, count, dtype=torch.long)}
        cache.advance(Extent().after(start))
        if self.takes_positions:
            tokens["position_ids"] = torch.arange(start, start + count)[None]
        return cache, self.request(tokens, torch.ones(1, start + count, dtype=torch.bool), cache)

    def needs_of_one(self) -> Needs:
        """Gives what the model keeps for one sequence."""
        return self._needs_for(next(self._cutter.ways(*self._example(0, 2)))[0][1])

    def objection_to(self, start: int, count: int) -> str | None:
        """Gives the proof's verdict on `count` tokens after `start` others, and runs nothing."""
        example = self._example(start, count)
        steps, whole = next(self._cutter.ways(*example)), self._cutter.whole(*example)
        return self._cutter.prover.objection(*self._needs_for(steps[0][1]), whole, steps)

    def _run(self, cache: CardCache, request: Request) -> Tensor:
        whole, objections = self._cutter.whole(cache, request), []
        for steps in self._cutter.ways(cache, request):
            needs = self.lend_state(cache, steps[0][1])
            if not (objection := self._cutter.objection(needs, whole, steps)):
                return self._run_steps(cache, request, steps)
            objections.append(objection)
        return self._run_whole(cache, whole, objections[0])

    def _run_steps(self, cache: CardCache, request: Request, steps: Steps) -> Tensor:
        pieces, took_chunks = list[Tensor](), self._cutter.takes_chunks
        for step, call in steps:
            call = call | {"order": _order_of(cache)}
            try:
                variant = self._variant_for(cache, step, call)
            except Error as error:
                if not pieces and self._does_without_start(cache, request, steps):
                    return self._run(cache, request)
                if pieces or step.size == 1 or not isinstance(error, UnsupportedError):
                    raise
                whole = self._cutter.whole(cache, request)
                return self._run_whole(cache, whole, "a chunk of it cannot be compiled")
            if took_chunks and not self._cutter.takes_chunks and not pieces:
                return self._run(cache, request)  # its program has shown that it takes none
            logits = self._setup.program.run(variant, (), call)
            pieces.append(logits if request.only_last else logits[:, step.real])
            cache.advance(cache.extent.after(step.count))
        return pieces[-1] if request.only_last else kept(torch.cat(pieces, 1), request.own["keep"])

    def _variant_for(self, cache: CardCache, step: Step, call: Arguments) -> Variant:
        name = "decode" if step.size == 1 else "prefill"
        return self._variant(self._entry(name, Decoder, cache), call)

    def _does_without_start(self, cache: CardCache, request: Request, steps: Steps) -> bool:
        """Whether steps that failed to compile succeed if the cache's length is a plain number.

        A model may use that length in Python, where no tensor will do. It is then told how many
        rows come before the step's own, padding included, as in any left-padded batch.
        """
        if not (self._cutter.tells_start and self._decoder.ends_with_step):
            return False
        steps = [(step, call | {"start": None}) for step, call in steps]
        (step, call), whole = steps[0], self._cutter.whole(cache, request)
        if self._cutter.objection(self._needs_for(call), whole, steps):
            return False
        try:
            self._variant_for(cache, step, call | {"order": _order_of(cache)})
        except Error:
            return False
        self._cutter.tells_start = False
        return True

    def _run_whole(self, cache: CardCache, whole: Arguments, objection: str) -> Tensor:
        log.info("Running the call at its exact size, since %s", objection)
        call = whole | {"order": _order_of(cache)}
        entry = self._entry("whole", Whole, cache)
        entry.most, known = _KEPT_SIZES, list(entry.variants.values())
        if (variant := self._variant(entry, call)) not in known and len(known) == entry.most:
            warn(f"a generator compiles for each new length, since {objection}", RecompileWarning)
        logits: Tensor = self._setup.program.run(variant, (), call)
        cache.advance(cache.extent.after(whole["count"]))
        return logits

    def _needs_for(self, call: Arguments) -> Needs:
        if (key := _size_of(call)) not in self._needs:
            state, scans = self._decoder.needs(**call)
            self._needs[key] = Needs(self.new_cache().shapes_for(state, key[0]), scans)
        return self._needs[key]

    def lend_state(self, cache: CardCache, call: Arguments) -> Needs:
        """Gives a cache its tensors, if it has none."""
        if cache.key not in (None, key := _size_of(call)):
            raise Error("this cache belongs to a batch, or an encoder's output, of another size")
        needs = self._needs_for(call)
        if cache.key is None:
            cache.home = self._home
            cache.borrow(needs.state, key)
        if forms_of(cache.state) != forms_of(needs.state) or cache.home.groups != self.groups:
            raise Error("the model has changed since this cache was made, and no longer fits it")
        return needs

    def caller(self, kind: type[Stateful], cache: CardCache) -> Stateful:
        """Gives the module of this kind whose buffers are the cache's tensors."""
        if (key := (kind, cache.key)) not in self._callers:
            self._callers[key] = kind(self.model, self._paging)
        for (_, size), caller in self._callers.items():
            if size == cache.key:
                caller._buffers.update(cache.state)
        return self._callers[key]

    def _entry(self, name: str, kind: type[Stateful], cache: CardCache) -> Entry:
        """Gives the entry point for a cache. Each size of cache is other state, and has its own."""
        caller, (batch, encoded) = self.caller(kind, cache), cache.key or (1, None)
        name += f"_batch{batch}" * (batch > 1)
        name += f"_over{'x'.join(map(str, encoded))}" if encoded else ""
        if name not in self.entries:
            self.entries[name] = self._setup.new_entry(caller)
        return self.entries[name]

    def _variant(self, entry: Entry, call: Arguments) -> Variant:
        variant = self._setup.program.select(entry, (), call)
        if variant not in self._vetted:
            caller = entry.tracer and entry.tracer.model
            assert isinstance(caller, Stateful)
            require_own_state(variant, caller)
            if isinstance(caller, Decoder):
                recurrent = (name for name in caller._buffers if name.startswith(RECURRENT))
                self._cutter.takes_chunks &= all(map(variant.reads, recurrent))
            self._vetted.add(variant)
        return variant


def _size_of(call: Arguments) -> tuple[int, torch.Size | None]:
    return len(call["mask"]), call["encoded"] and call["encoded"][0].shape


def _order_of(cache: CardCache) -> Tensor | None:
    """Gives the beams' new order, if some of the state is not paged and so must be moved."""
    return None if all(name.startswith(ROWS) for name in cache.state) else cache.extent.order


def require_own_state(variant: Variant, decoder: Stateful) -> None:
    written = [a.name for a in variant.arguments if a.kind == "buffer"]
    changed = [effect.name for effect in traced(variant.signature).effects if effect.is_on_model]
    if others := [name for name in written + changed if name not in decoder._buffers]:
        raise UnsupportedError(f"the model keeps state outside its cache, in {others[0]}")
